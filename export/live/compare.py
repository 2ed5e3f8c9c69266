"""Compare a TinyLM with the author's forward, and say where the two first differ."""

import torch
from torch import Tensor

from modeling_tinyllm import TinyLM

from ..prove import Sample
from .author import Author, Refusal
from .stages import ROLES, find_stages, gap

MOST_LOGITS = 2**22  # kept of one input, to bound memory


def take_sample(author: Author, ids: Tensor, rows: int, generator: torch.Generator) -> Sample:
    values, positions = author.logits(ids, rows)
    if not values.sum().isfinite():
        raise ValueError("the model's logits are not finite: training diverged, or forward masks some tokens")
    columns = torch.randperm(values.size(1), generator=generator)[: MOST_LOGITS // len(values)]
    return Sample(ids, positions, columns, values[:, columns])


def require_agreement(author: Author, model: TinyLM, sample: Sample) -> None:
    if (error := sample.error(model)) <= sample.tolerance(model):
        return
    ids = sample.ids[:1024]
    theirs = find_stages(author.trace(ids))
    ours = find_stages(Author(model, model, "TinyLM").trace(ids))
    places = []
    for n, (block, own) in enumerate(zip(theirs.blocks, ours.blocks, strict=True)):
        places += [(f"in block {n}, at {ROLES[role]}", stage.input, own[role].input) for role, stage in block.items()]
    places.append(("at the input of the head", theirs.head.input, ours.head.input))
    where = "after the head, as with a soft cap on the logits"
    for place, expected, actual in places:
        actual = actual[-len(expected) :]
        if gap(expected, actual) > 2e-5:
            token = next(t for t in range(len(expected)) if gap(expected[: t + 1], actual[: t + 1]) > 2e-5)
            where = f"{place}, from token {token + len(ids) - len(expected)} on"
            break
    raise Refusal(f"the two first differ {where}, and on {len(sample.ids)} tokens the logits by {error:.2g}")
