"""Measure a model's rotary positions. Half precision rounds them, so they are compared with theta's within that."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..convert import Heads, pair_halves, swap_halves
from .attention import Mix, list_likely_scales, measure_own_score
from .stages import snap


def compute_angles(theta: float, T: int, half: int) -> Tensor:
    return torch.arange(T).double().outer(theta ** -(torch.arange(half).double() / half))


def compute_turns(theta: float, T: int, half: int) -> Tensor:
    angles = compute_angles(theta, T, half)
    return torch.stack([angles.cos(), angles.sin()])


def measure_turns(mix: Mix, heads: Heads) -> Tensor:
    """The cosines and sines, (2, T, head size / 2)."""
    first_half = (torch.arange(heads.head_size) < heads.head_size // 2).float()
    cos, negated_sin = measure_turned_key(mix, heads, first_half).chunk(2, 1)
    return torch.stack([cos, -negated_sin])


def measure_turned_key(mix: Mix, heads: Heads, key: Tensor) -> Tensor:
    """The first token's key as each token sees it, (T, head size). Only that token has a key and a value, so each later
    one's result shows its score for it. Each head asks with another channel."""
    T = len(mix.ids)
    size = heads.head_size
    scores = []
    for channels in torch.arange(size).split(heads.n_head):
        starts = torch.arange(len(channels)) * size
        outputs = mix.zeros()
        outputs[0, heads.keys.view(-1, size)] = key
        outputs[0, heads.values] = 1
        outputs[:, heads.queries[starts + channels]] = size**0.5 / heads.scale
        scores.append(mix(outputs)[:, starts].double().logit() + torch.arange(T).double().log()[:, None])
    seen = torch.cat(scores, 1)
    seen[0] = key
    return seen


def count_still_channels(mix: Mix, heads: Heads) -> int:
    """How many of a head's channels do not turn while others do. Slow ones leave no such gap to their neighbours."""
    seen = measure_turned_key(mix, heads, torch.ones(heads.head_size))[1:]
    movement = (seen - seen[0]).abs().amax(0)
    is_still = movement < 5e-6
    return int(is_still.sum()) if not is_still.all() and movement[~is_still].min() > 2e-4 else 0


def list_rotary_readings(mix: Mix, plain: Heads) -> Iterator[tuple[Heads, Tensor]]:
    """Each way of pairing channels, with its turns."""
    size = plain.head_size
    halves = torch.arange(len(plain.values))
    for order in () if size % 2 else (halves, pair_halves(halves, size)):
        for own in (order, swap_halves(order, size)):  # it may turn the other way
            reading = replace(plain, queries=plain.queries[own], keys=plain.keys[own])
            turns = measure_turns(mix, reading)
            if turns[1, 1, 0] > 1e-3:
                scale = fit_exact_scale(mix, reading, turns)
                turns[:, 1:] *= plain.scale / scale
                yield replace(reading, scale=scale), turns


def fit_exact_scale(mix: Mix, heads: Heads, turns: Tensor) -> float:
    """A rounded turn is no pure rotation. It enters a score for the first token once, and one for itself twice."""
    second = mix.zeros()[0]
    second[heads.queries[0]] = heads.head_size**0.5 / heads.scale
    second[heads.keys[0]] = 1
    own_score = measure_own_score(mix, heads.values, second)[0]
    return snap(heads.scale * float(turns[:, 1, 0].square().sum() / own_score), *list_likely_scales(heads))


def fit_theta(turns: Tensor, dtypes: Sequence[torch.dtype]) -> float | None:
    """The roundest theta that gives these turns, up to rounding to one of the dtypes."""
    speeds = torch.atan2(turns[1, 1], turns[0, 1]).tolist()
    half = len(speeds)
    slowest = max((pair for pair in range(1, half) if speeds[pair] > 1e-3), default=1)
    for digits, dtype in itertools.product(range(1, 8), dtypes):
        pair = 1 if dtype == torch.float32 else slowest  # which rounding misleads least
        if half > 1 and not 1e-7 < speeds[pair] < 1:
            return None
        estimate = speeds[pair] ** (-half / pair) if half > 1 else 1e4
        theta = float(f"{estimate:.{digits}g}")
        is_near = abs(theta / estimate - 1) < max(2e-3, torch.finfo(dtype).eps * half / pair)
        if is_near and find_departure(turns, theta, dtype) is None:
            return theta
    return None


def find_departure(turns: Tensor, theta: float, dtype: torch.dtype) -> int | None:
    """The first position at which the turns are further from theta's than rounding to the dtype explains."""
    _, T, half = turns.shape
    exact = compute_turns(theta, T, half)
    noise = 1e-5 + 1e-7 * torch.arange(T)[:, None]  # of the measurement, and of speeds too small for float16
    allowed = noise + torch.finfo(dtype).eps * (exact.abs() + 2 * compute_angles(theta, T, half))
    is_near = ((turns - exact).abs() <= allowed).all(2).all(0)
    return None if is_near.all() else int(is_near.cumprod(0).sum())
