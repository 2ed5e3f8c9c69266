"""Find how a block normalises its queries and keys. The rest of its attention was found with that left out."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from modeling_tinyllm import attend

from ..convert import Heads, Norm
from ..obstacles import Obstacle
from .attention import Mix, list_likely_scales, split_as_ours, turn
from .refusal import Blocked
from .stages import Stage, fit_factor, measure_gap, round_epsilon


class HeadNorms(NamedTuple):
    epsilon: float
    gains: tuple[int | None, int | None]  # which of the projections' gains are the queries' and the keys'
    is_after_rotation: bool
    plain_scale: float  # of the scores, with the norms left out


def pick_gains(qkv: Stage, picks: tuple[int | None, int | None], size: int) -> list[Tensor]:
    gains = qkv.gains
    return [gains[n].cpu() if n is not None and n < len(gains) else torch.ones(size) for n in picks]


def fit_head_norms(mix: Mix, heads: Heads, turns: Tensor | None, outputs: Tensor) -> tuple[Heads, HeadNorms | None]:
    """Also the heads with their scale as it is after the norm. `outputs` are random ones of the projections."""
    qkv = mix.block["qkv"]
    norms = [norm for linear in qkv for norm in linear.norms]
    if not norms:
        return heads, None
    as_it_is = replace(mix, is_plain=False)
    expected = as_it_is(outputs)
    if expected.equal(mix(outputs)):  # the norm is only a statistic on the side
        return heads, None
    only_values = mix.zeros().index_copy(1, heads.values.unique(), outputs[:, heads.values.unique()])
    if measure_gap(as_it_is(only_values)[0], mix(only_values)[0]) > 1e-5:
        raise Blocked(Obstacle.VALUE_NORM)
    if any(norm.is_centred or norm.size != heads.head_size for norm in norms):
        raise Blocked(Obstacle.QK_NORM_KIND, "LayerNorm" if norms[0].is_centred else f"over {norms[0].size} channels")
    for reading in list_readings(qkv, heads, round_epsilon(norms[0].epsilon)):
        q, k, v = split_as_ours(heads, outputs)
        q_gain, k_gain = map(heads.arrange_gain, pick_gains(qkv, reading.gains, heads.head_size))
        q, k = prepare(q, q_gain, reading, turns), prepare(k, k_gain, reading, turns)
        scale = fit_scale(as_it_is, heads, outputs, q, k)
        if measure_gap(expected, attend(q * scale, k, v)) < 1e-5:
            if reading.is_after_rotation and reading.gains != (None, None):
                raise Blocked(Obstacle.QK_GAINS_AFTER)
            return replace(heads, scale=scale), reading
    raise Blocked(Obstacle.QK_NORM_KIND)


def list_readings(qkv: Stage, heads: Heads, epsilon: float) -> Iterator[HeadNorms]:
    firsts = {gain.data_ptr(): n for n, gain in reversed(list(enumerate(qkv.gains))) if len(gain) == heads.head_size}
    picks = [None, *sorted(firsts.values())[:2]]
    for is_after_rotation, queries, keys in itertools.product((False, True), picks, picks):
        yield HeadNorms(epsilon, (queries, keys), is_after_rotation, heads.scale)


def prepare(x: Tensor, gain: Tensor, reading: HeadNorms, turns: Tensor | None) -> Tensor:
    norm = Norm("rmsnorm", reading.epsilon)
    if turns is None:
        return norm.apply(x) * gain
    return norm.apply(turn(x, turns)) * gain if reading.is_after_rotation else turn(norm.apply(x) * gain, turns)


def fit_scale(mix: Mix, heads: Heads, outputs: Tensor, q: Tensor, k: Tensor) -> float:
    """The second token's share for itself shows how far its two scores differ."""
    outputs = outputs.clone()
    outputs[:, heads.values] = (torch.arange(len(outputs)) == 1).float()[:, None]
    shares = mix(outputs)[1, :: heads.head_size].double()
    keys = k[0].repeat_interleave(heads.n_head // k.size(1), 0)
    differences = (q[0, :, 1] * (keys[:, 1] - keys[:, 0])).sum(1) / heads.head_size**0.5
    weights = shares * (1 - shares)  # a share near 0 or 1 keeps few digits
    likely = (*list_likely_scales(heads), heads.scale, heads.scale / heads.head_size)
    return fit_factor(shares.logit(1e-9) * weights, differences * weights, *likely)
