"""Our logits for one long row, in a few columns: all of them would take gigabytes."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tinyllm import CHUNK, Block, TinyLM, TorchBackend, bind_kernels

LONG = 2**24  # logits


def is_long(ids: Tensor, model: TinyLM) -> bool:
    return len(ids) == 1 and ids.numel() * model.vocab_size > LONG


class Attended(NamedTuple):
    """A causal attention that has been computed already."""

    q: Tensor
    k: Tensor
    v: Tensor
    result: Tensor


class NarrowBackend(TorchBackend):
    attended: Attended | None = None

    def __init__(self, model: TinyLM, T: int, columns: Any) -> None:
        super().__init__(bind_kernels(model), torch.arange(T)[None])
        self.columns = columns
        weight = model.head.weight[columns]
        bias = None if model.head.bias is None else model.head.bias[columns]
        self.parts.head = lambda x: F.linear(x, weight, bias)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        known = self.attended
        if known and q.equal(known.q) and is_the_same(k, known.k) and is_the_same(v, known.v):
            return known.result.transpose(1, 2).reshape(self.T, -1)
        return super().attend(layer, q, k, v)

    def run_mlp(self, block: Block, x: Tensor) -> Tensor:
        run = super().run_mlp
        return torch.cat([run(block, rows) for rows in x.split(2 * CHUNK)])


def is_the_same(ours: Tensor, theirs: Tensor) -> bool:
    """Theirs may repeat the keys and values that heads share."""
    if theirs.dim() != 4 or theirs.size(1) % ours.size(1):
        return False
    return all(ours.equal(copy) for copy in theirs.unflatten(1, (ours.size(1), -1)).unbind(2))
