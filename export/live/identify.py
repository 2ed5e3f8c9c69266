"""Work out a model's recipe from what it computes. Each choice is settled by itself, inside the first block."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tinyllm import ACTIVATIONS, Config

from ..convert import Heads, Recipe, make_model
from .attention import Mix, check_causal, find_values, fit_heads, mix_as_ours
from .author import Author
from .refusal import Refusal
from .roles import assign_roles, place_affines, unpack_affine
from .rotary import fit_theta, list_rotary_readings
from .stages import Stage, Stages, find_stages, fit_factor, get_branch_scale, measure_gap
from .trace import Affine, Probe

CLOSE = 3e-5  # the two GELUs differ by over 1e-4 on this scale, and rounding by under 1e-6
USUAL_EPSILONS = {"layernorm": 1e-5, "rmsnorm": torch.finfo(torch.float32).eps}


class Norm(NamedTuple):
    kind: str
    epsilon: float
    factor: float = 1.0  # on the gain: a hand-written norm may use the unbiased variance


def embed(author: Author, ids: Tensor, lookup: float | None) -> Tensor:
    """What enters the first block when every token's embedding is this number, or else is its own."""
    embedded = author.trace(ids, Probe(lookup, until=lambda trace: trace.embedded is not None)).embedded
    assert embedded is not None
    return embedded


def identify(author: Author, ids: Tensor, dtypes: Sequence[torch.dtype], generator: torch.Generator) -> Recipe:
    """The recipe, with the length of `ids` for its window. The weights must be such that every step shows."""
    trace = author.trace(ids)
    stages = find_stages(trace)
    width = stages.table.size(1)
    block = stages.blocks[0]
    embedded = trace.embedded
    assert embedded is not None

    mix = Mix(author, ids, block)
    heads, theta = find_heads(mix, width, dtypes, generator)
    positions = embed(author, ids, 0)
    if theta and positions.any():
        raise Refusal("before block 0 it adds a table of positions, and then uses rotary positions too")
    embedding_scale = fit_factor(embedded - positions, stages.table[ids], 1, width**0.5)

    norm_first = not block["qkv"].input.equal(embedded)
    before = embedded
    if not norm_first:
        branch = block["out"].output() if "out" in block else mix(block["qkv"].output())
        before = embedded + branch * get_branch_scale(block, "out")
    affines = place_affines(stages, norm_first)
    norm, error = fit_norm(before, block["qkv" if norm_first else "up"], affines.get((0, "norm1")))
    if error > 30 * CLOSE:
        raise Refusal("in block 0, the first norm is missing, out of place, or neither LayerNorm nor RMSNorm")

    logits = author.logits(ids, stages.table.shape)
    vocab_size = min(logits.values.size(1), stages.head.shape[0])
    activation, gate_and_up = fit_activation(block)
    switches = {
        "vocab_size": vocab_size,
        "block_size": len(ids),
        "activation": activation,
        "gated_mlp": gate_and_up is not None,
        "norm": norm.kind,
        "norm_first": norm_first,
        "norm_eps": None if norm.epsilon == USUAL_EPSILONS[norm.kind] else norm.epsilon,
        "final_norm": "none",
        "positions": "rope" if theta else "learned",
        "rope_theta": theta or Config.rope_theta,
    }
    scales = {"tok": embedding_scale, "norm1": norm.factor, "norm2": norm.factor, "head": 1.0}
    if measure_gap(logits.values[-1], last := stages.head.output()[-1, :vocab_size]) < torch.inf:
        scales["head"] = fit_factor(logits.values[-1], last, 1, width**-0.5)
    recipe = Recipe(heads, switches, scales, gate_and_up)

    if not (final := fit_final_norm(recipe, stages, positions, ids)):
        return recipe
    if final.epsilon == norm.epsilon != USUAL_EPSILONS[final.kind]:
        switches["norm_eps"] = norm.epsilon
    return replace(recipe, switches=switches | {"final_norm": final.kind}, scales=scales | {"final_norm": final.factor})


def find_heads(
    mix: Mix, width: int, dtypes: Sequence[torch.dtype], generator: torch.Generator
) -> tuple[Heads, float | None]:
    """The heads, and any rotary theta. `dtypes` are those that its rotary positions may have been rounded to."""
    values = find_values(mix, width)
    check_causal(mix, values)
    outputs = torch.randn(mix.zeros().shape, generator=generator) / 2
    expected = mix(outputs)
    for plain in fit_heads(mix, values, generator):
        if measure_gap(expected, mix_as_ours(plain, outputs)) < 1e-5:
            return plain, None
        for reading, turns in list_rotary_readings(mix, plain):
            if measure_gap(expected, mix_as_ours(reading, outputs, turns)) < 1e-5:
                if theta := fit_theta(turns, dtypes):
                    return reading, theta
                raise Refusal("in block 0, its rotary speeds follow no theta: they are scaled, learned or partly zero")
    raise Refusal(
        "in block 0, attention's scores are not the products of queries and keys, plain or with rotary positions on "
        "whole heads. Normalised queries or keys, a cap on the scores and partial rotation look like this"
    )


def fit_norm(before: Tensor, reader: Stage, affine: Affine | None) -> tuple[Norm, float]:
    """The norm that best turns `before` into what the stage reads, and how far off that is."""
    width = before.size(1)
    gain, bias = unpack_affine(affine, width)
    target = reader.input - bias
    epsilon = reader[0].epsilons[-1] if reader[0].epsilons else 1e-12
    if epsilon != USUAL_EPSILONS["rmsnorm"]:
        epsilon = float(f"{epsilon:.6g}")  # it may have passed through float32
    unbiased = (1 - 1 / width) ** 0.5
    fits = []
    for kind, function in (("layernorm", F.layer_norm), ("rmsnorm", F.rms_norm)):
        for own in (epsilon, epsilon * unbiased**2):
            plain = function(before[-len(target) :], (width,), gain, eps=own)  # type: ignore[operator]
            scale = fit_factor(target, plain, 1, unbiased, width**-0.5)
            if (own == epsilon) != (scale == unbiased):
                fits.append((Norm(kind, own, scale), measure_gap(target, plain * scale)))
    return min(fits, key=lambda fit: fit[1], default=(Norm("layernorm", epsilon), torch.inf))


def fit_activation(block: dict[str, Stage]) -> tuple[str, Tensor | None]:
    """The activation and, for a gated MLP, the order of its rows that puts the gate first."""
    outputs = block["up"].output()
    expected = block["down"].input
    hidden = expected.size(1)
    rows = torch.arange(2 * hidden)
    orders = [rows, rows.roll(hidden), rows.view(-1, 2).T.flatten(), rows.view(-1, 2).T.flatten().roll(hidden)]
    for name, activation in ACTIVATIONS.items():
        if measure_gap(expected, activation(outputs)) < CLOSE / 3:
            return name, None
        for order in orders if outputs.size(1) == 2 * hidden else ():
            gate, up = outputs[:, order].chunk(2, 1)
            if measure_gap(expected, activation(gate) * up) < CLOSE / 10:
                return name, order
    raise Refusal(f"in block 0, the MLP's activation is not one of {', '.join(ACTIVATIONS)}, plain or gated")


def fit_final_norm(recipe: Recipe, stages: Stages, positions: Tensor, ids: Tensor) -> Norm | None:
    without = make_model(assign_roles(stages, recipe, positions), recipe)
    before = Author(without, without, "TinyLM").trace(ids).linears[-1].input
    affine = place_affines(stages, recipe.switches["norm_first"]).get((None, "final_norm"))
    if affine is None and measure_gap(stages.head.input[-1], before[-1]) < CLOSE:
        return None
    return fit_norm(before, stages.head, affine)[0]
