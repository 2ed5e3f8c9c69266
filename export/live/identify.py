"""Work out a model's recipe from what it computes. Each choice is settled by itself, inside the first block."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tinyllm import ACTIVATIONS

from .attention import Attention, Mix, check_causal, find_values, fitting_heads
from .author import Author
from .recipe import USUAL_EPSILONS, Norm, Recipe, gain_and_bias, make_model, place_affines
from .refusal import Refusal
from .rotary import fit_theta, rotary_readings
from .stages import Stage, Stages, branch_scale, factor, find_stages, gap
from .trace import Affine, Probe

CLOSE = 3e-5  # the two GELUs differ by over 1e-4 on this scale, and rounding by under 1e-6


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
    attention = find_attention(mix, width, dtypes, generator)
    positions = embed(author, ids, 0)
    if attention.rope_theta and positions.any():
        raise Refusal("before block 0 it adds a table of positions, and then uses rotary positions too")
    embedding_scale = factor(embedded - positions, stages.table[ids], 1, width**0.5)

    norm_first = not block["qkv"].input.equal(embedded)
    before = embedded
    if not norm_first:
        branch = block["out"].output() if "out" in block else mix(block["qkv"].output())
        before = embedded + branch * branch_scale(block, "out")
    affines = place_affines(stages, norm_first)
    norm, error = fit_norm(before, block["qkv" if norm_first else "up"], affines.get("blocks.layers.0.norm1"))
    if error > 30 * CLOSE:
        raise Refusal("in block 0, the first norm is missing, out of place, or neither LayerNorm nor RMSNorm")

    logits = author.logits(ids, stages.table.shape)
    vocab_size = min(logits.values.size(1), stages.head.shape[0])
    recipe = Recipe(vocab_size, len(ids), embedding_scale, attention, norm, norm_first, *fit_activation(block))
    if gap(logits.values[-1], last := stages.head.output()[-1, :vocab_size]) < torch.inf:
        recipe = replace(recipe, logit_scale=factor(logits.values[-1], last, 1, width**-0.5))
    return replace(recipe, final_norm=fit_final_norm(recipe, stages, positions, ids))


def find_attention(mix: Mix, width: int, dtypes: Sequence[torch.dtype], generator: torch.Generator) -> Attention:
    """`dtypes` are those that its rotary positions may have been rounded to."""
    values = find_values(mix, width)
    check_causal(mix, values)
    outputs = torch.randn(mix.zeros().shape, generator=generator) / 2
    expected = mix(outputs)
    for plain in fitting_heads(mix, values, generator):
        if gap(expected, plain.mix(outputs)) < 1e-5:
            return plain
        for reading, turns in rotary_readings(mix, plain):
            if gap(expected, reading.mix(outputs, turns)) < 1e-5:
                if theta := fit_theta(turns, dtypes):
                    return replace(reading, rope_theta=theta)
                raise Refusal("in block 0, its rotary speeds follow no theta: they are scaled, learned or partly zero")
    raise Refusal(
        "in block 0, attention's scores are not the products of queries and keys, plain or with rotary positions on "
        "whole heads. Normalised queries or keys, a cap on the scores and partial rotation look like this"
    )


def fit_norm(before: Tensor, reader: Stage, affine: Affine | None) -> tuple[Norm, float]:
    """The norm that best turns `before` into what the stage reads, and how far off that is."""
    width = before.size(1)
    gain, bias = gain_and_bias(affine, width)
    target = reader.input - bias
    epsilon = reader[0].epsilons[-1] if reader[0].epsilons else 1e-12
    if epsilon != USUAL_EPSILONS["rmsnorm"]:
        epsilon = float(f"{epsilon:.6g}")  # it may have passed through float32
    unbiased = (1 - 1 / width) ** 0.5
    fits = []
    for kind, function in (("layernorm", F.layer_norm), ("rmsnorm", F.rms_norm)):
        for own in (epsilon, epsilon * unbiased**2):
            plain = function(before[-len(target) :], (width,), gain, eps=own)  # type: ignore[operator]
            scale = factor(target, plain, 1, unbiased, width**-0.5)
            if (own == epsilon) != (scale == unbiased):
                fits.append((Norm(kind, own, scale), gap(target, plain * scale)))
    return min(fits, key=lambda fit: fit[1], default=(Norm("layernorm", epsilon), torch.inf))


def fit_activation(block: dict[str, Stage]) -> tuple[str, Tensor | None]:
    """The activation and, for a gated MLP, the order of its rows that puts the gate first."""
    outputs = block["up"].output()
    expected = block["down"].input
    hidden = expected.size(1)
    rows = torch.arange(2 * hidden)
    orders = [rows, rows.roll(hidden), rows.view(-1, 2).T.flatten(), rows.view(-1, 2).T.flatten().roll(hidden)]
    for name, activation in ACTIVATIONS.items():
        if gap(expected, activation(outputs)) < CLOSE / 3:
            return name, None
        for order in orders if outputs.size(1) == 2 * hidden else ():
            gate, up = outputs[:, order].chunk(2, 1)
            if gap(expected, activation(gate) * up) < CLOSE / 10:
                return name, order
    raise Refusal(f"in block 0, the MLP's activation is not one of {', '.join(ACTIVATIONS)}, plain or gated")


def fit_final_norm(recipe: Recipe, stages: Stages, positions: Tensor, ids: Tensor) -> Norm | None:
    without = make_model(recipe, stages, positions)
    before = Author(without, without, "TinyLM").trace(ids).linears[-1].input
    affine = place_affines(stages, recipe.norm_first).get("blocks.norm")
    if affine is None and gap(stages.head.input[-1], before[-1]) < CLOSE:
        return None
    return fit_norm(before, stages.head, affine)[0]
