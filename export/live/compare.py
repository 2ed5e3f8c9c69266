"""Compare a TinyLM with the author's forward on one input, and say where the two first differ."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modeling_tinyllm import TinyLM, attend

from ..narrow import NarrowBackend, is_long
from ..proof import ROUNDING, Sample
from .abreast import run_abreast
from .attention import Mix, check_causal, turn
from .author import Author
from .refusal import ForwardFails, NoLogits, Refusal
from .roles import TracedRecipe
from .stages import ROLES, find_stages, measure_gap

MOST_LOGITS = 2**20  # kept of one input, to bound memory


@dataclass(frozen=True)
class Comparison:
    sample: Sample
    errors: Tensor  # (B, positions): the largest difference in a logit, but for the rounding of rotary positions
    tolerance: float  # for those
    max_error: float  # at most, with that rounding

    @property
    def agrees(self) -> bool:
        return bool((self.errors <= self.tolerance).all())


class Alike(NarrowBackend):
    """Ours on one row, with their rotary positions if those are given, and with no attention paid to some places."""

    def __init__(self, pair: "Pair", T: int, unseen: Tensor | None, keep: slice, columns: Any = slice(None)) -> None:
        super().__init__(pair.model, T, columns)
        self.mask = None if unseen is None else (torch.ones(T, T).tril().bool() & ~unseen)
        self.wanted = keep
        if pair.rounded_turns is not None:
            norms = pair.recipe.head_norms
            rotate = turn_keeping_length if norms and norms.is_after_rotation else turn
            self.rotate = functools.partial(rotate, turns=pair.rounded_turns)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return super().attend(layer, q, k, v) if self.mask is None else attend(q, k, v, self.mask)

    def linear(self, kernel: Any, x: Tensor) -> Tensor:
        return kernel(x[self.wanted] if kernel is self.parts.head else x)


def choose_columns(positions: int, vocab_size: int) -> Any:
    if positions * vocab_size <= MOST_LOGITS:
        return slice(None)
    order = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(positions))
    return order[: MOST_LOGITS // positions].sort().values


def turn_keeping_length(x: Tensor, turns: Tensor) -> Tensor:
    """A rounded turn changes a length a little, and a norm after it changes that back."""
    turned = turn(x, turns)
    return turned * x.norm(dim=-1, keepdim=True) / turned.norm(dim=-1, keepdim=True).clamp(min=1e-30)


@dataclass(frozen=True)
class Pair:
    """The author's model and ours."""

    author: Author
    table: torch.Size  # the shape of their table of tokens
    recipe: TracedRecipe
    model: TinyLM
    rounded_turns: Tensor | None  # their rotary positions, where those are not exact

    def compare(self, ids: Tensor) -> Comparison:
        """If a long row differs, it is run again plainly, so that no shortcut can be the cause."""
        ids = torch.atleast_2d(ids)
        if is_long(ids, self.model):
            with contextlib.suppress(ForwardFails, NoLogits):
                if (comparison := self.compare_long(ids)).agrees:
                    return comparison
        theirs, positions = self.author.logits(ids, self.table)
        columns = choose_columns(*theirs.shape)
        theirs = theirs[:, columns].contiguous()
        ours = alike = self.model(ids)[:, positions, columns]
        if self.rounded_turns is not None:
            alike = torch.stack([self.run(row)[positions, columns] for row in ids])
        return self.judge(Sample(ids, positions, columns, theirs, ours), alike)

    def compare_long(self, ids: Tensor) -> Comparison:
        T = ids.size(1)
        columns = torch.arange(self.model.vocab_size)[choose_columns(T, self.model.vocab_size)]
        (theirs, positions), found = run_abreast(
            self.author, self.table, Alike(self, T, None, slice(None), columns), ids
        )
        if len(theirs) < T - 1:
            raise NoLogits("so few positions need more columns")
        ours = alike = found[None, positions]
        if self.rounded_turns is not None:
            ours = NarrowBackend(self.model, T, columns).run(ids)[None, positions]
        return self.judge(Sample(ids, positions, columns, theirs, ours), alike)

    def judge(self, sample: Sample, alike: Tensor) -> Comparison:
        """`alike` is ours with their rotary positions."""
        ours = sample.ours
        B, T, _ = ours.shape
        theirs = sample.logits.view(B, T, -1)
        errors = measure_distances(theirs, alike)
        if (
            B > 1
            and (other := measure_distances(time_first := theirs.view(T, B, -1).transpose(0, 1), alike)).max()
            < errors.max()
        ):
            theirs = time_first
            errors = other
        span = 256 if self.rounded_turns is None else 16  # float32 rounds rotary angles too, and measured ones more
        reach = 1 + sample.ids.size(1) / span if self.model.pos is None else 1
        tolerance = ROUNDING * max(1, float(alike.abs().max())) * reach
        explained = 0.0 if ours is alike else float(measure_distances(ours, alike).max())
        sample = sample._replace(logits=theirs, tolerance=tolerance + 4 * explained)  # other inputs may move further
        return Comparison(sample, errors, tolerance, float(errors.max()) + explained)

    def run(self, ids: Tensor, unseen: Tensor | None = None, keep: slice = slice(None)) -> Tensor:
        with torch.inference_mode():
            return Alike(self, len(ids), unseen, keep).run(ids[None])

    def require_agreement(self, ids: Tensor) -> Comparison:
        comparison = self.compare(ids)
        if comparison.agrees:
            return comparison
        if not comparison.sample.logits.isfinite().all():
            raise ValueError("the model's logits are not finite: training diverged, or forward masks some tokens")
        row = comparison.sample.ids[comparison.errors.amax(1).argmax()]
        if len(comparison.errors) > 1 and self.compare(row).agrees:
            raise Refusal("a row's logits depend on its batch, as when positions are indexed by the batch's dimension")
        first = int((comparison.errors <= comparison.tolerance).all(0).cumprod(0).sum())
        where = self.locate_difference(row[: max(1024, first + 64)])
        raise Refusal(
            f"the two first differ {where}, and on {len(row)} tokens the logits by {comparison.errors.max():.2g}"
        )

    def locate_difference(self, ids: Tensor) -> str:
        theirs = find_stages(self.author.trace(ids))
        ours = find_stages(Author(self.model, self.model, "TinyLM").trace(ids))
        close = 2e-5 if self.rounded_turns is None else 0.05

        def departure(expected: Tensor, actual: Tensor) -> str:
            errors = measure_distances(expected, actual[-len(expected) :]) / expected.abs().max().clamp(min=1)
            return f"from token {int((errors <= close).cumprod(0).sum()) + len(ids) - len(expected)} on"

        for n, (block, own) in enumerate(zip(theirs.blocks, ours.blocks, strict=True)):
            for role, stage in block.items():
                if measure_gap(stage.input, own[role].input[-len(stage.input) :]) > close:
                    if role in ("out", "up"):  # its mask may be the cause
                        check_causal(Mix(self.author, ids, block), self.recipe.heads.values, n)
                    return f"in block {n}, at {ROLES[role]}, {departure(stage.input, own[role].input)}"
        if measure_gap(theirs.head.input, ours.head.input[-len(theirs.head.input) :]) > close:
            return f"at the input of the head, {departure(theirs.head.input, ours.head.input)}"
        return "after the head"


def measure_distances(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).abs_().amax(-1).nan_to_num(torch.inf)
