"""`export`: read, convert, prove, write."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .convert import convert
from .exact import exact_arithmetic
from .live import convert_live
from .options import AnyPath, Options
from .read import fetch, read
from .report import Report
from .write import check_targets, write


def export(source: nn.Module | AnyPath, out: AnyPath, **options: Any) -> Report:
    """Write the model folder `out` from a live model, a checkpoint file, a model's folder or a Hub id.

    The keywords are the fields of `Options`. A refusal raises ValueError and writes nothing. Nothing is printed.
    """
    if unknown := sorted(options.keys() - Options.__dataclass_fields__.keys()):
        raise TypeError(f"export has no option {unknown[0]!r}; it has {', '.join(Options.__dataclass_fields__)}")
    default_device = torch.empty(0).device  # which the author's forward may rely on
    with exact_arithmetic():
        return run(source, Path(out), Options(**options), default_device)


def run(source: nn.Module | AnyPath, out: Path, chosen: Options, default_device: torch.device) -> Report:
    if isinstance(source, nn.Module):
        refuse(chosen, ("weights", "sample_text", "attention_scale"), "a checkpoint: a live model shows it")
        check_targets(out, [], chosen)
        return write(convert_live(source, chosen, default_device), out, [], chosen)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"export takes an nn.Module or a path, not a {type(source).__name__}: pass the model itself")
    refuse(chosen, ("block_size", "logits"), "a live model")
    checkpoint = read(fetch(source), chosen.trust_checkpoint)
    check_targets(out, checkpoint.files, chosen)
    return write(convert(checkpoint, chosen), out, checkpoint.files, chosen)


def refuse(options: Options, names: tuple[str, ...], purpose: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise ValueError(f"{name}= is only for {purpose}")
