"""Find how a block attends, by giving it chosen queries, keys and values and reading what comes out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from modeling_tinyllm import attend, split_heads

from ..convert import Heads
from ..obstacles import Obstacle
from .author import Author
from .refusal import Blocked, Refusal, ShortReach, WrongCall
from .stages import Stage, fit_factor, measure_gap
from .trace import Probe


@dataclass(frozen=True)
class Mix:
    """One block's attention on these ids, as a function from the projections' outputs (T, rows) to (T, width)."""

    author: Author
    ids: Tensor
    block: dict[str, Stage]
    is_plain: bool = True  # without any norm on the queries and keys

    def zeros(self) -> Tensor:
        return torch.zeros(len(self.ids), self.block["qkv"].shape[0])

    def __call__(self, outputs: Tensor) -> Tensor:
        qkv = self.block["qkv"]
        outputs = outputs.where(outputs != 0, 1e-9)  # some models take a score of exactly 0 to be masked
        parts = outputs.split([len(linear.weight) for linear in qkv], 1)
        forced = {linear.number: part for linear, part in zip(qkv, parts, strict=True)}
        probe = Probe(None, forced, lambda trace: len(trace.linears) > max(forced) + 1, self.is_plain)
        trace = self.author.trace(self.ids, probe)
        mixed = trace.linears[-1].input if "out" in self.block else trace.branch
        if mixed is None or len(mixed) != len(self.ids):
            raise Refusal("in block 0, attention's result is not added to each token")
        return mixed


def list_likely_scales(heads: Heads) -> tuple[float, ...]:
    return 1, heads.n_head**-0.5, heads.head_size**0.5, heads.head_size**-0.5


def split_as_ours(heads: Heads, outputs: Tensor) -> Sequence[Tensor]:
    """The projections' outputs as our queries, keys and values, not yet scaled."""
    counts = [heads.n_head, heads.n_kv_head, heads.n_kv_head]
    return split_heads(heads.arrange(outputs.T).T.contiguous(), 1, len(outputs), counts)


def mix_as_ours(heads: Heads, outputs: Tensor, turns: Tensor | None = None) -> Tensor:
    """What a plain `Mix` would give if these were its heads."""
    q, k, v = split_as_ours(heads, outputs)
    if turns is not None:
        q, k = turn(q, turns), turn(k, turns)
    return attend(q * heads.scale, k, v)


def turn(x: Tensor, turns: Tensor) -> Tensor:
    """Rotate queries or keys by measured cosines and sines, (2, T, head size / 2)."""
    cos, sin = turns[:, : x.size(2)].float()
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def find_values(mix: Mix) -> Tensor:
    """If every token has the same values, any mixture of them is those values. So let each say its row."""
    rows = mix.zeros().size(1)
    said = mix(mix.zeros() + torch.arange(rows) / rows)[-1] * rows
    if not ((said - said.round()).abs().max() < 0.05 and said.round().min() >= 0 and said.round().max() < rows):
        kind = WrongCall if mix.author.has_our_mask else Refusal
        raise kind("in block 0, attention is no weighted mean of its values, as with a softmax over the queries")
    return said.round().long()


def check_causal(mix: Mix, values: Tensor, block: int = 0) -> None:
    """With no queries or keys, each token takes the plain mean of itself and the tokens before it."""
    T = len(mix.ids)
    places = torch.arange(T, dtype=torch.float32)[:, None]
    outputs = mix.zeros()
    outputs[:, values] = places
    means = mix(outputs)

    def is_near(expected: Tensor | float) -> Tensor:
        return (means - expected).abs() < 1e-3 + 2e-5 * places

    if is_near(places / 2).all():
        return
    if is_near(places).all():
        raise WrongCall(f"in block {block}, attention does not look at other tokens")
    if is_near((T - 1) / 2).all():
        raise WrongCall(f"in block {block}, attention sees later tokens: it has no causal mask")
    if not is_near(0)[0].all():
        kind = WrongCall if mix.author.has_our_mask else Refusal
        raise kind(f"in block {block}, attention sees later tokens: its mask is not causal")
    reach = int(is_near(places / 2).all(1).cumprod(0).sum())
    if is_near(torch.maximum(places / 2, places - (reach - 1) / 2)).all():
        raise ShortReach(block, reach)
    small_means = mix(outputs / (10 * T)) * (10 * T)
    if ((small_means - places / 2).abs() < 0.01 + 1e-4 * places).all():
        raise Blocked(Obstacle.CLIPPING, f"in block {block}")
    raise Blocked(Obstacle.DISTANCE_WEIGHTS, f"in block {block}")


def measure_own_score(mix: Mix, values: Tensor, second: Tensor) -> Tensor:
    """For each channel, the second token's score for itself, given its projections' outputs."""
    outputs = mix.zeros()
    outputs[1] = second
    outputs[1, values] = 1
    return mix(outputs)[1].double().logit()


def is_capped(mix: Mix, values: Tensor) -> bool:
    """Whether a tanh keeps large scores from growing as small ones do."""
    if all(linear.tanh_input is None for linear in mix.block["qkv"]):
        return False
    trial = torch.randn(mix.zeros().size(1), generator=torch.Generator().manual_seed(0)) / 3
    small = measure_own_score(mix, values, trial)
    growth = 8 / float(small.abs().max())
    return measure_gap(small * growth, measure_own_score(mix, values, trial * growth**0.5)) > 3e-4


def fit_heads(mix: Mix, values: Tensor, generator: torch.Generator) -> Iterator[Heads]:
    """The readings that explain a token's score for itself, which a rotation changes only by its rounding."""
    width = len(values)
    rows = mix.zeros().size(1)
    trials = torch.randn(4, rows, generator=generator) / 3
    scores = torch.stack([measure_own_score(mix, values, trial) for trial in trials])
    for n_head in (count for count in range(1, width + 1) if width % count == 0):
        size = width // n_head
        for queries, keys in list_arrangements(rows, values, size):
            products = (trials[:, queries] * trials[:, keys]).view(4, n_head, size).sum(2).repeat_interleave(size, 1)
            likely = list_likely_scales(Heads(n_head, queries, keys, values))
            scale = fit_factor(scores, products / size**0.5, *likely)
            if (scores - products / size**0.5 * scale).abs().max() < 0.03 * scores.abs().max():
                yield Heads(n_head, queries, keys, values, scale)


def list_arrangements(rows: int, values: Tensor, head_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Where the queries and keys may lie among the other rows: in one run each, head by head, or row by row."""
    width = len(values)
    distinct = values.unique()
    others = torch.arange(rows)[~torch.isin(torch.arange(rows), distinct)]
    if len(others) != width + len(distinct) or len(distinct) % head_size or width % len(distinct):
        return
    shared = torch.searchsorted(distinct, values)  # heads share keys as they share values
    for runs in dict.fromkeys([1, len(distinct) // head_size, len(distinct)]):
        parts = others.view(runs, -1)
        yield parts[:, : width // runs].flatten(), parts[:, width // runs :].flatten()[shared]
        yield parts[:, -width // runs :].flatten(), parts[:, : -width // runs].flatten()[shared]
