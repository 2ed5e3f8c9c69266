"""Work out a model's recipe from what it computes. Each choice is settled by itself, inside the first block."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from modeling_tinyllm import ACTIVATIONS, USUAL_EPSILONS, Config

from ..convert import Heads, Norm, make_model
from ..obstacles import Obstacle
from .attention import Mix, check_causal, find_values, fit_heads, is_capped, mix_as_ours
from .author import Author
from .head_norms import HeadNorms, fit_head_norms
from .precision import HALVES
from .records import Affine
from .refusal import Blocked, Refusal
from .roles import TracedRecipe, assign_roles, place_affines, unpack_affine
from .rotary import count_still_channels, fit_theta, list_rotary_readings
from .stages import Stage, Stages, find_stages, fit_factor, get_branch_scale, measure_gap, round_epsilon
from .trace import Probe, Trace

CLOSE = 3e-5  # the two GELUs differ by over 1e-4 on this scale, and rounding by under 1e-6


class Attending(NamedTuple):
    heads: Heads
    theta: float | None  # of rotary positions
    norms: HeadNorms | None


def embed(author: Author, ids: Tensor, lookup: float | None) -> Tensor:
    """The sum of a token's embedding and its position's, when the first is always this number, or else its own."""
    embedded = author.trace(ids, Probe(lookup, until=lambda trace: trace.embedded is not None)).embedded
    assert embedded is not None
    return embedded


def identify(author: Author, ids: Tensor, dtypes: Sequence[torch.dtype], generator: torch.Generator) -> TracedRecipe:
    """The recipe, with the length of `ids` for its window. The weights must be such that every step shows."""
    trace = author.trace(ids)
    stages = find_stages(trace)
    width = stages.table.size(1)
    block = stages.blocks[0]
    embedded = trace.embedded
    assert embedded is not None

    mix = Mix(author, ids, block)
    heads, theta, head_norms = find_heads(mix, dtypes, generator)
    positions = embed(author, ids, 0)
    if theta and positions.any():
        raise Refusal("before block 0 it adds a table of positions, and then uses rotary positions too")
    embedding_scale = fit_factor(embedded - positions, stages.table[ids], 1, width**0.5)

    embedding_norm = fit_embedding_norm(author, ids, trace, stages)
    before = stages.first_sum.other if embedding_norm and stages.first_sum else embedded
    norm_first = not block["qkv"].input.equal(before)
    if not norm_first:
        branch = block["out"].output() if "out" in block else replace(mix, is_plain=False)(block["qkv"].output())
        before = before + branch * get_branch_scale(block, "out")
    affines = place_affines(stages, norm_first)
    norm, error = fit_reader(before, block["qkv" if norm_first else "up"], affines.get((0, "norm1")))
    if error > 30 * CLOSE and stages.first_sum and not embedding_norm and not stages.first_sum.other.equal(embedded):
        raise Refusal("before block 0, its embedding goes through more than a scale and the adding of positions")
    if error > 30 * CLOSE:
        raise Refusal("in block 0, the first norm is missing, out of place, or neither LayerNorm nor RMSNorm")

    logits = author.logits(ids, stages.table.shape)
    vocab_size = min(logits.values.size(1), stages.head.shape[0])
    logit_scale, logit_cap = fit_logits(logits.values[-1], stages.head, vocab_size)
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
        "qk_norm": head_norms is not None,
        "logit_cap": logit_cap,
    }
    scales = {"tok": embedding_scale, "norm1": norm.factor, "norm2": norm.factor, "head": logit_scale}
    qk_epsilon = head_norms.epsilon if head_norms else None
    recipe = TracedRecipe(heads, switches, scales, gate_and_up, embedding_norm, qk_epsilon, head_norms=head_norms)

    if not (final := fit_final_norm(recipe, stages, positions, ids)):
        return recipe
    if final.epsilon == norm.epsilon != USUAL_EPSILONS[final.kind]:
        switches["norm_eps"] = norm.epsilon
    return replace(recipe, switches=switches | {"final_norm": final.kind}, scales=scales | {"final_norm": final.factor})


def find_heads(mix: Mix, dtypes: Sequence[torch.dtype], generator: torch.Generator) -> Attending:
    """`dtypes` are those that its rotary positions may have been rounded to."""
    values = find_values(mix)
    check_causal(mix, values)
    if is_capped(mix, values):
        raise Blocked(Obstacle.SCORE_CAP)
    outputs = torch.randn(mix.zeros().shape, generator=generator) / 2
    expected = mix(outputs)
    plains = list(fit_heads(mix, values, generator))
    for plain in plains:
        for reading, turns in itertools.chain([(plain, None)], list_rotary_readings(mix, plain)):
            if measure_gap(expected, mix_as_ours(reading, outputs, turns)) >= 1e-5:
                continue
            theta = None if turns is None else fit_theta(turns, dtypes)
            if turns is not None and not theta:
                check_whole_rotation(mix, plain)
                raise Blocked(Obstacle.ROUNDED_TABLES if fit_theta(turns, HALVES) else Obstacle.ROPE_SCALING)
            heads, norms = fit_head_norms(mix, reading, turns, outputs)
            return Attending(heads, theta, norms)
    for plain in plains:
        check_whole_rotation(mix, plain)
    raise Refusal(
        "in block 0, attention's scores are not the products of queries and keys, plain, normalised or rotated"
    )


def check_whole_rotation(mix: Mix, heads: Heads) -> None:
    if still := count_still_channels(mix, heads):
        raise Blocked(Obstacle.PARTIAL_ROTATION, f"{heads.head_size - still} of a head's {heads.head_size} channels")


def fit_embedding_norm(author: Author, ids: Tensor, trace: Trace, stages: Stages) -> Norm | None:
    """A norm that the residual stream itself goes through before the first block."""
    epsilons = stages.blocks[0]["qkv"][0].epsilons
    if not stages.first_sum or trace.embedded is None or stages.first_sum.other.equal(trace.embedded):
        return None
    norm, error = fit_norm(trace.embedded, stages.first_sum.other, epsilons[:1], stages.embedding_affine)
    if error > CLOSE:
        return None
    if embed(author, ids, 0).any():
        raise Blocked(Obstacle.POSITIONS_NORM)
    return norm


def fit_logits(logits: Tensor, head: Stage, vocab_size: int) -> tuple[float, float | None]:
    """The scale on the head's output and the cap on that, from the last position's logits."""
    outputs = head.output()[-1, :vocab_size]
    likely = (1, head.shape[1] ** -0.5)
    if outputs.shape != logits.shape:
        return 1, None
    scale = fit_factor(logits, outputs, *likely)
    squashed = head[0].tanh_input
    if squashed is None or squashed.size(1) < vocab_size or measure_gap(logits, outputs * scale) < 1e-6:
        return scale, None
    squashed = squashed[-1, :vocab_size]
    cap = fit_factor(logits, squashed.tanh(), 1)
    cap = rounded if abs((rounded := float(f"{cap:.4g}")) / cap - 1) < 5e-7 else cap
    return fit_factor(squashed * cap, outputs, *likely), cap


def fit_reader(before: Tensor, reader: Stage, affine: Affine | None) -> tuple[Norm, float]:
    return fit_norm(before, reader.input, reader[0].epsilons[-1:], affine)


def fit_norm(before: Tensor, after: Tensor, epsilons: list[float], affine: Affine | None) -> tuple[Norm, float]:
    """The norm that best turns one into the other, and how far off that is. `epsilons` holds its own, if it has one."""
    width = before.size(1)
    gain, bias = unpack_affine(affine, width)
    target = after - bias
    epsilon = round_epsilon(epsilons[0]) if epsilons else 1e-12
    unbiased = (1 - 1 / width) ** 0.5
    fits = []
    for kind in USUAL_EPSILONS:
        for own in (epsilon, epsilon * unbiased**2):
            plain = Norm(kind, own).apply(before[-len(target) :]) * gain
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
    if block["down"][0].epsilons:
        raise Blocked(Obstacle.MLP_NORM, "in block 0")
    raise Blocked(Obstacle.ACTIVATION, f"in block 0, the MLP's is not one of {', '.join(ACTIVATIONS)}, plain or gated")


def fit_final_norm(recipe: TracedRecipe, stages: Stages, positions: Tensor, ids: Tensor) -> Norm | None:
    without = make_model(assign_roles(stages, recipe, positions), recipe)
    before = Author(without, without, "TinyLM").trace(ids).linears[-1].input
    affine = place_affines(stages, recipe.switches["norm_first"]).get((None, "final_norm"))
    if affine is None and measure_gap(stages.head.input[-1], before[-1]) < CLOSE:
        return None
    return fit_reader(before, stages.head, affine)[0]
