"""Check a written folder through its own copy of the model file: against the conversion, and the author's logits."""

import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling_tinyllm import TinyLM

from .report import Facts

ROUNDING = 1e-5  # of the largest logit, in float32
ROUNDINGS = 12  # of weights to half precision: so many times its machine epsilon


class Sample(NamedTuple):
    """What the author's forward gave for one input."""

    ids: Tensor  # (B, T)
    positions: slice
    columns: Tensor | slice
    logits: Tensor  # (B, positions, columns)
    tolerance: float

    def run(self, model: TinyLM) -> Tensor:
        return model(self.ids)[:, self.positions, self.columns]


@dataclass(frozen=True)
class Evidence:
    """What a live model was compared on."""

    samples: list[Sample]
    scope: str
    notes: list[str]
    padding: list[int]  # ids that its attention skips, and ours does not
    own_error: float = 0.0  # against its logits in its own precision, where that is not float32


@dataclass(frozen=True)
class Conversion:
    model: TinyLM
    facts: Facts
    evidence: Evidence | None = None
    generation: dict[str, Any] | None = None  # the source's generation_config.json


class Proof(NamedTuple):
    text: str
    max_error: float | None = None  # against the author's own forward
    tolerance: float | None = None


def rounding_tolerance(logits: Tensor, dtype: torch.dtype, roundings: int = ROUNDINGS) -> float:
    return max(ROUNDING * 10, roundings * torch.finfo(dtype).eps) * max(1, float(logits.abs().max()))


def is_within_rounding(exact: Tensor, rounded: Tensor, dtype: torch.dtype, roundings: int = ROUNDINGS) -> bool:
    """Also without what all of a position's logits share, which changes no probability and could excuse any error."""
    pairs = [(exact, rounded), (exact - exact.mean(-1, keepdim=True), rounded - rounded.mean(-1, keepdim=True))]
    return all((a - b).abs().max() <= rounding_tolerance(a, dtype, roundings) for a, b in pairs)


def load_through_own_file(folder: Path) -> Any:
    path = folder / "modeling_tinyllm.py"
    module = types.ModuleType("exported")  # an import would leave __pycache__ in the folder
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module.TinyLM.from_pretrained(folder)


def differences(loaded: TinyLM, model: TinyLM, dtype: torch.dtype) -> list[str]:
    tensors = dict(loaded.named_parameters())
    faults = [name for name, ours in model.named_parameters() if not ours.to(dtype).float().equal(tensors[name])]
    if vars(loaded.config) != vars(model.config):
        faults.append("config.json")
    if getattr(loaded.tokenizer, "source", None) != getattr(model.tokenizer, "source", None):
        faults.append("the tokenizer")
    return faults


def prove(folder: Path, conversion: Conversion, dtype: torch.dtype) -> Proof:
    """Raise unless the folder is the converted model; else say what was compared."""
    model = conversion.model
    loaded = load_through_own_file(folder)
    if faults := differences(loaded, model, dtype):
        raise ValueError(f"the written folder differs from the checkpoint in {', '.join(faults[:8])}; it was discarded")
    ids = torch.randint(model.vocab_size, (1, min(32, model.block_size)), generator=torch.Generator().manual_seed(0))
    logits = loaded(ids)
    if not logits.isfinite().all():
        raise ValueError("the checkpoint's logits are not finite: training diverged, or the file is damaged")
    lines = ["the folder loads through its own file, and holds exactly the converted tensors and settings"]
    if dtype != torch.float32:
        lines.append(f"after rounding, which moves a logit by up to {(logits - model(ids)).abs().max():.2g}")
    if not (evidence := conversion.evidence):
        return Proof("\n".join([*lines, "not compared with your model's own forward, which a file does not hold"]))

    errors = []
    tolerances = []
    for sample in evidence.samples:
        ours = sample.run(loaded)
        errors.append(float((ours - sample.logits).abs().max()))
        tolerances.append(sample.tolerance)
        if dtype != torch.float32:
            exact = sample.run(model)
            tolerances[-1] += rounding_tolerance(exact, dtype)
            if not is_within_rounding(exact, ours, dtype):
                raise ValueError(f"rounding to {dtype} moves this model's logits by {errors[-1]:.2g}: leave dtype= out")
        if not errors[-1] <= tolerances[-1]:
            raise ValueError(
                f"the written folder's logits differ from the model's by {errors[-1]:.2g}; it was discarded"
            )
    lines.append(
        f"proved: its logits are within {max(errors):.2g} of your forward's (tolerance {max(tolerances):.2g}),"
    )
    return Proof("\n".join([*lines, evidence.scope, *evidence.notes]), max(errors), max(tolerances))
