"""Check that the author's forward treats every id as TinyLM does, or else as pure padding."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from modeling_tinyllm import MOST_PADDING

from .compare import Comparison, Pair
from .identify import embed
from .refusal import Refusal
from .stages import measure_gap
from .trace import Probe, Trace

BUDGET = 3e10  # ids times parameters, within which every id goes through the whole model in any case
ENDS = 4  # ids at each end of the vocabulary, where special ones usually lie
MOST_PADDING_IDS = 4


def pick_ordinary_ids(rows: int, trace: Trace) -> Tensor:
    """Ids that are unlikely to be special: from the middle of the table, and never compared with."""
    ids = [i for i in range(max(min(rows, 4), rows - MOST_PADDING)) if i not in trace.compared_ids] or [0]
    return torch.tensor(ids[len(ids) // 3 : len(ids) * 2 // 3 + 1])


@dataclass
class Sweep:
    pair: Pair
    filler: Tensor  # a row of ordinary ids, on which the two agree
    batch: int
    padding: list[int]

    def run(self, trace: Trace, generator: torch.Generator) -> Iterator[Comparison]:
        """Every id goes through the whole model if forward reads the ids anywhere, or if that costs little. Otherwise
        only the embedding can tell ids apart: every id goes through that, and a sample through the rest."""
        model = self.pair.model
        ids = torch.randperm(model.vocab_size, generator=generator)
        compared = [i for i in sorted(trace.compared_ids) if 0 <= i < model.vocab_size]
        ends = torch.arange(model.vocab_size).roll(ENDS)[: 2 * ENDS].tolist()
        count = max(512, int(BUDGET / sum(p.numel() for p in model.parameters())))
        if not trace.reads_ids and count < model.vocab_size:
            self.check_embedding(ids)
            unusual = model.tok.weight.norm(dim=1).argsort().roll(32)[:64]  # the largest rows and the smallest
            ids = torch.cat([torch.tensor(ends), unusual, ids[:count]])
        rows = list(self.rows_of(ids))
        for i in dict.fromkeys(compared + ends) if trace.reads_ids else ():  # also first, and twice running
            rows.append(self.filler.index_fill(0, torch.tensor([0, len(self.filler) // 2, -2, -3]), i))
        for batch in torch.stack(rows).split(self.batch):
            while not (comparison := self.pair.compare(self.without(batch, self.padding))).agrees:
                self.excuse(comparison.sample.ids[comparison.errors.amax(1).argmax()])
            yield comparison

    def rows_of(self, ids: Tensor) -> Iterator[Tensor]:
        """Each id with tokens before and after it."""
        for part in ids.split(len(self.filler) - 2):
            yield torch.cat([self.filler[:1], part, self.filler[len(part) + 1 :]])

    def without(self, rows: Tensor, ids: list[int]) -> Tensor:
        return torch.where(torch.isin(rows, torch.tensor(ids, dtype=torch.int64)), self.filler, rows)

    def check_embedding(self, ids: Tensor) -> None:
        model = self.pair.model
        for row in self.rows_of(ids):
            ours = model.tok(row) if model.pos is None else model.tok(row) + model.pos.weight[: len(row)]
            if measure_gap(theirs := self.enter_first_block(row), ours) > 1e-5:
                culprit = row[(theirs - ours).abs().amax(1).argmax()]
                raise Refusal(f"what enters block 0 for the id {culprit} is not its row of the table of tokens")

    def enter_first_block(self, row: Tensor) -> Tensor:
        if not self.pair.recipe.embedding_norm:
            return embed(self.pair.author, row, None)
        trace = self.pair.author.trace(row, Probe(until=lambda trace: any(linear.sums for linear in trace.linears)))
        return trace.linears[-1].sums[0].other

    def excuse(self, row: Tensor) -> None:
        """Find the id that makes the two differ on this row, and leave it out from now on if it is pure padding."""
        ids = row.unique().tolist()
        kept = bisect.bisect_left(range(len(ids) + 1), True, key=lambda n: self.differs(self.without(row, ids[n:])))
        if not 0 < kept <= len(ids):
            self.pair.require_agreement(row.expand(self.batch, -1))
            raise Refusal("a row's logits depend on the other rows of its batch")
        culprit = ids[kept - 1]
        if culprit in self.padding or len(self.padding) == MOST_PADDING_IDS or not self.is_padding(culprit):
            raise Refusal(
                f"forward treats the id {culprit} unlike the others, and not as padding that attention skips. A "
                "separator that restarts positions or opens a segment, and an id mapped to another, look like this"
            )
        self.padding.append(culprit)

    def differs(self, row: Tensor) -> bool:
        return not self.pair.compare(row).agrees

    def is_padding(self, token: int) -> bool:
        """Whether the other tokens' logits are ours with this one unseen: either in its place, or closed up."""
        T = len(self.filler)
        unseen = torch.isin(torch.arange(T), torch.tensor([1, T // 2, T // 2 + 1]))
        unseen[-1] = False
        theirs, positions = self.pair.author.logits(self.filler.masked_fill(unseen, token), self.pair.table)
        in_place = self.pair.run(self.filler, unseen)
        closed_up = self.pair.run(self.filler[~unseen])[(~unseen).cumsum(0) - 1]
        real = ~unseen[positions]
        return any(measure_gap(theirs[real], ours[positions][real]) < 2e-5 for ours in (in_place, closed_up))
