"""Check a written folder, through the folder's own copy of the model file."""

import types
from pathlib import Path
from typing import Any

import torch

from modeling_tinyllm import TinyLM

from .convert import Conversion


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


@torch.no_grad()
def prove(folder: Path, conversion: Conversion, dtype: torch.dtype) -> str:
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
    lines.append("not compared with your model's own forward, which a checkpoint does not hold")
    return "\n".join(lines)
