"""Check a written folder against the checkpoint, through the folder's own copy of the model file."""

import types
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from modeling_tinyllm import MODEL_FILE, TinyLM


@dataclass
class Expected:
    """What the folder must give. It is small, so the checkpoint's model can be freed before the folder's is loaded."""

    ids: Tensor
    logits: Tensor
    checksums: dict[str, int]
    vocab: dict[str, int] | None
    rounding: float  # the most that the stored precision moves a logit


def checksums(model: nn.Module) -> dict[str, int]:
    return {name: zlib.crc32(tensor.numpy().data) for name, tensor in model.state_dict().items()}


@torch.no_grad()
def round_and_record(model: TinyLM, dtype: torch.dtype) -> Expected:
    """Round the model's weights to `dtype`, in place, and record what it gives then."""
    ids = torch.randint(model.vocab_size, (1, min(32, model.block_size)), generator=torch.Generator().manual_seed(0))
    exact = logits = model(ids)
    if dtype != torch.float32:
        for parameter in model.parameters():
            parameter.copy_(parameter.to(dtype))
        logits = model(ids)
    if not logits.isfinite().all():
        raise ValueError("the checkpoint's logits are not finite: training diverged, or the file is damaged")
    vocab = model.tokenizer.vocab if model.tokenizer else None
    return Expected(ids, logits, checksums(model), vocab, float((logits - exact).abs().max()))


@torch.no_grad()
def check_folder(folder: Path, expected: Expected) -> str:
    """Raise unless the folder gives what was expected; else say what held."""
    copy = types.ModuleType("exported")  # an import would leave __pycache__ in the folder
    exec(compile((folder / MODEL_FILE).read_bytes(), MODEL_FILE, "exec"), vars(copy))
    model = copy.TinyLM.from_pretrained(folder)
    faults = [name for name, checksum in checksums(model).items() if checksum != expected.checksums.get(name)]
    if not model(expected.ids).equal(expected.logits):
        faults.append("the logits")
    if (model.tokenizer.vocab if model.tokenizer else None) != expected.vocab:
        faults.append("the tokenizer")
    if faults:
        raise ValueError(f"the written folder differs from the checkpoint in {', '.join(faults[:8])}; it was discarded")
    rounding = f", but for rounding, which moves a logit by up to {expected.rounding:.2g}" if expected.rounding else ""
    return f"loaded through the copied file; tensors and logits are identical{rounding}"
