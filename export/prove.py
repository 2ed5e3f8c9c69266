"""Check a written folder through its own copy of the model file: against the conversion, and the author's logits."""

import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling_tinyllm import TinyLM

from .report import Facts

ROUNDING = 1e-5  # of the largest logit


class Sample(NamedTuple):
    """What the author's forward gave for one input."""

    ids: Tensor
    positions: slice
    columns: Tensor
    logits: Tensor

    def error(self, model: TinyLM) -> float:
        ours = model(self.ids[None])[0, self.positions][:, self.columns]
        return float((ours - self.logits).abs().max().nan_to_num(torch.inf))

    def tolerance(self, model: TinyLM) -> float:
        """Rotary angles are rounded too, and more so the further on they are."""
        reach = 1 + len(self.ids) / 256 if model.config.positions == "rope" else 1
        return ROUNDING * max(1, float(self.logits.abs().max())) * reach


@dataclass(frozen=True)
class Conversion:
    model: TinyLM
    facts: Facts
    samples: list[Sample] = field(default_factory=list)  # only a live model has any


class Proof(NamedTuple):
    text: str
    max_error: float | None  # against the author's own forward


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
    if not conversion.samples:
        return Proof(
            "\n".join([*lines, "not compared with your model's own forward, which a file does not hold"]), None
        )

    errors = [sample.error(loaded) for sample in conversion.samples]
    for sample, error in zip(conversion.samples, errors, strict=True):
        if dtype == torch.float32 and not error <= sample.tolerance(loaded):
            raise ValueError(f"the written folder's logits differ from the model's by {error:.2g}; it was discarded")
    lengths = ", ".join(str(len(sample.ids)) for sample in conversion.samples)
    lines.append(f"proved: its logits are within {max(errors):.2g} of your forward's, on inputs of {lengths} tokens")
    return Proof("\n".join(lines), max(errors))
