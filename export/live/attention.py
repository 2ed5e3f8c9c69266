"""Find how the first block attends, by giving it chosen queries, keys and values and reading what comes out."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from modeling_tinyllm import attention, rotation

from ..fold import pairs_to_halves
from .author import Author, Refusal
from .stages import Stage, factor, gap
from .trace import Probe

Mix = Callable[[Tensor], Tensor]  # the projections' outputs (T, rows) to attention's (T, width)


@dataclass(frozen=True)
class Attention:
    """`queries`, `keys` and `values` say which of their rows each of ours is."""

    n_head: int
    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float  # of the scores, over TinyLM's own
    rope_theta: float | None = None

    @property
    def head_size(self) -> int:
        return len(self.values) // self.n_head

    def arrange(self, theirs: Tensor) -> Tensor:
        """A matrix or a bias of theirs as ours."""
        rows = torch.cat([self.queries, self.keys, self.values])
        if self.scale == 1 and rows.equal(torch.arange(len(theirs))):
            return theirs
        ours = theirs[rows]
        ours[: len(self.queries)] *= self.scale
        return ours

    def mix(self, outputs: Tensor) -> Tensor:
        qkv = self.arrange(outputs.T).T.reshape(1, len(outputs), 3, self.n_head, -1)
        if self.rope_theta:
            qkv = rotation(torch.arange(len(outputs)), self.head_size, self.rope_theta)(qkv)
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind()
        return attention(queries, keys, values).reshape(len(outputs), -1)


def first_attention(author: Author, ids: Tensor, block: dict[str, Stage]) -> Mix:
    qkv = block["qkv"]

    def mix(outputs: Tensor) -> Tensor:
        outputs = outputs.where(outputs != 0, 1e-9)  # some models take a score of exactly 0 to be masked
        forced = dict(enumerate(outputs.split([len(linear.weight) for linear in qkv], 1)))
        trace = author.trace(ids, Probe(outputs=forced, until=lambda trace: len(trace.linears) > len(qkv)))
        mixed = trace.linears[-1].input if "out" in block else trace.first_branch
        if mixed is None or len(mixed) != len(ids):
            raise Refusal("in block 0, attention's result is not added to each token")
        return mixed

    return mix


def find_attention(mix: Mix, T: int, rows: int, width: int, generator: torch.Generator) -> Attention:
    values = find_values(mix, T, rows, width)
    check_causal(mix, T, rows, values)
    outputs = torch.randn(T, rows, generator=generator) / 2
    expected = mix(outputs)
    for plain in fitting_heads(mix, T, rows, values, generator):
        for candidate in itertools.chain([plain], rotary_readings(mix, T, rows, plain)):
            if gap(expected, candidate.mix(outputs)) < 1e-5:
                return candidate
    raise Refusal(
        "in block 0, attention's scores are not the products of queries and keys, plain or with rotary positions on "
        "whole heads. Normalised queries or keys, a cap on the scores and partial rotation look like this"
    )


def find_values(mix: Mix, T: int, rows: int, width: int) -> Tensor:
    """If every token has the same values, any mixture of them is those values. So let each say its row."""
    said = mix(torch.arange(rows).expand(T, rows) / rows)[-1] * rows
    if len(said) != width:
        raise Refusal(f"in block 0, the heads together are {len(said)} wide, and the model {width}")
    if not ((said - said.round()).abs().max() < 0.05 and said.round().min() >= 0 and said.round().max() < rows):
        raise Refusal("in block 0, attention is no weighted mean of its values, as with a softmax over the queries")
    return said.round().long()


def check_causal(mix: Mix, T: int, rows: int, values: Tensor) -> None:
    """With no queries or keys, each token takes the plain mean of itself and the tokens before it."""
    places = torch.arange(T, dtype=torch.float32)[:, None]
    outputs = torch.zeros(T, rows)
    outputs[:, values] = places
    means = mix(outputs)
    if gap(means, places.expand_as(means)) < 1e-4:
        raise Refusal("in block 0, attention does not look at other tokens")
    if means[0].abs().max() > 1e-4:
        raise Refusal("in block 0, attention sees later tokens: it has no causal mask")
    if gap(means, places.expand_as(means) / 2) > 1e-4:
        raise Refusal("in block 0, attention weighs tokens by their distance, as ALiBi and local attention do")


def second_tokens_score(mix: Mix, T: int, values: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """For each channel, the second token's score for itself less its score for the first, given their outputs."""
    outputs = torch.zeros(T, len(first))
    outputs[0] = first
    outputs[1] = second
    outputs[0, values] = 0
    outputs[1, values] = 1
    return mix(outputs)[1].double().logit()


def fitting_heads(mix: Mix, T: int, rows: int, values: Tensor, generator: torch.Generator) -> Iterator[Attention]:
    """The readings that explain a token's score for itself, which no rotation changes."""
    width = len(values)
    trials = torch.randn(4, rows, generator=generator) / 3
    scores = torch.stack([second_tokens_score(mix, T, values, torch.zeros(rows), trial) for trial in trials])
    for n_head in (count for count in range(1, width + 1) if width % count == 0):
        size = width // n_head
        for queries, keys in arrangements(rows, values, size):
            products = (trials[:, queries] * trials[:, keys]).view(4, n_head, size).sum(2).repeat_interleave(size, 1)
            scale = factor(scores, products / size**0.5, 1, n_head**-0.5, size**0.5, size**-0.5)
            if gap(scores, products / size**0.5 * scale) < 1e-3:
                yield Attention(n_head, queries, keys, values, scale)


def arrangements(rows: int, values: Tensor, head_size: int) -> Iterator[tuple[Tensor, Tensor]]:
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


def rotary_readings(mix: Mix, T: int, rows: int, plain: Attention) -> Iterator[Attention]:
    """For each way of pairing channels: theta, from how far a pair turns between the first two tokens."""
    size = plain.head_size
    if size % 2:
        return
    half = size // 2
    halves = torch.arange(len(plain.values))
    for order in (halves, pairs_to_halves(halves, size)):
        pair = min(1, half - 1)
        query = torch.zeros(rows).index_fill_(0, plain.queries[order[pair]], size**0.5 / plain.scale)
        key = torch.zeros(rows).index_fill_(0, plain.keys[order[pair + half]], 1)
        sine = float(second_tokens_score(mix, T, plain.values, key, query)[0])
        if not 1e-6 < abs(sine) < 0.99:
            continue
        if sine > 0:  # it turns the other way
            order = order.view(-1, 2, half).flip(1).flatten()
        theta = math.asin(abs(sine)) ** -half if pair else 1e4
        for digits in (2, 3, 4, 6):
            rounded = float(f"{theta:.{digits}g}")
            if abs(rounded / theta - 1) < 2e-3:
                yield replace(plain, queries=plain.queries[order], keys=plain.keys[order], rope_theta=rounded)
