"""The proof: a written model against the logits of the author's own forward, within stated tolerances."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from modeling_tinyllm import TinyLM

from .narrow import NarrowBackend, is_long
from .options import name_option
from .report import Facts

ROUNDING = 1e-5  # of the largest logit, in float32
ROUNDINGS = 12  # of weights to half precision: so many times its machine epsilon


class Sample(NamedTuple):
    """What the author's forward gave for one input."""

    ids: Tensor  # (B, T)
    positions: slice
    columns: Tensor | slice
    logits: Tensor  # (B, positions, columns)
    ours: Tensor  # what the converted model gave there
    tolerance: float = 0.0

    def run(self, model: TinyLM) -> Tensor:
        if is_long(self.ids, model):
            return NarrowBackend(model, self.ids.size(1), self.columns).run(self.ids)[None, self.positions]
        return model(self.ids)[:, self.positions, self.columns]


@dataclass(frozen=True)
class Evidence:
    """What a live model was compared on."""

    samples: list[Sample]
    scope: str
    notes: list[str]
    padding: list[int]  # ids that its attention skips, and ours does not
    own_error: float = 0.0  # against its logits in its own precision, where that is not float32


class Proof(NamedTuple):
    """What checks have shown."""

    facts: Facts
    max_error: float | None = None  # against the author's own forward
    tolerance: float | None = None
    claim: str = ""  # for the card
    divergence: float | None = None  # of another runtime's files from the model

    def join(self, later: "Proof") -> "Proof":
        facts = dict(self.facts)
        for topic, text in later.facts.items():
            facts[topic] = f"{facts[topic]}\n{text}" if topic in facts else text
        return (later if later.claim else self)._replace(facts=facts)


def compute_tolerance(logits: Tensor, dtype: torch.dtype, roundings: int = ROUNDINGS) -> float:
    return max(ROUNDING * 10, roundings * torch.finfo(dtype).eps) * max(1, float(logits.abs().max()))


def is_within_rounding(exact: Tensor, rounded: Tensor, dtype: torch.dtype, roundings: int = ROUNDINGS) -> bool:
    """Also without what all of a position's logits share, which changes no probability and could excuse any error."""
    pairs = [(exact, rounded), (exact - exact.mean(-1, keepdim=True), rounded - rounded.mean(-1, keepdim=True))]
    return all((a - b).abs().max() <= compute_tolerance(a, dtype, roundings) for a, b in pairs)


def prove(loaded: TinyLM, evidence: Evidence | None, dtype: torch.dtype) -> Proof:
    """`loaded` is the converted model as written in this dtype. The caller has compared their tensors."""
    if not evidence:
        return Proof({"check": "not compared with your model's own forward this time: only a live model brings that"})
    errors = []
    tolerances = []
    for sample in evidence.samples:
        is_known = dtype == torch.float32 and is_long(sample.ids, loaded)
        ours = sample.ours if is_known else sample.run(loaded)
        errors.append(float((ours - sample.logits).abs().max()))
        tolerances.append(sample.tolerance)
        if dtype != torch.float32:
            tolerances[-1] += compute_tolerance(sample.ours, dtype)
            if not is_within_rounding(sample.ours, ours, dtype):
                advice = f"leave {name_option('dtype')} out"
                raise ValueError(f"rounding to {dtype} moves this model's logits by {errors[-1]:.2g}: {advice}")
        if not errors[-1] <= tolerances[-1]:
            raise ValueError(
                f"the written folder's logits differ from the model's by {errors[-1]:.2g}; it was discarded"
            )
    verdict = f"proved: its logits are within {max(errors):.2g} of your forward's (tolerance {max(tolerances):.2g}),"
    claim = f"As exported, its logits were within {max(*errors, evidence.own_error):.2g} of the trained model's."
    if ids := ", ".join(map(str, evidence.padding)):
        claim += f" That model skipped the id {ids} as padding, which this one reads as a token: leave it out."
    return Proof({"check": "\n".join([verdict, evidence.scope, *evidence.notes])}, max(errors), max(tolerances), claim)
