"""Run the author's forward and ours on one long row, block by block abreast, for little more than the cost of one.

Both heads compute only the columns that are compared. Where their attention has just been given the very numbers that
ours is given, ours takes its result.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tinyllm import bind_float

from ..narrow import NarrowBackend
from .author import Author, Logits
from .refusal import ForwardFails, NoLogits
from .stages import measure_gap

SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Follower(torch.overrides.TorchFunctionMode):
    """Watches their forward, and runs a block of ours after each of its attentions."""

    def __init__(self, ours: NarrowBackend, ids: Tensor) -> None:
        super().__init__()
        self.ours = ours
        self.x = ours.embed(ids)
        self.blocks = enumerate(ours.parts.blocks)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention and result.is_cpu:
            call = dict(zip(SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
            usual_scale = call["query"].size(-1) ** -0.5
            is_plain = call.get("attn_mask") is None and call.get("scale") in (None, usual_scale)
            if is_plain and call.get("is_causal") and not call.get("dropout_p"):
                self.ours.known = (call["query"], call["key"], call["value"], result)
                self.run_block()
        return result

    def run_block(self) -> bool:
        """Whether one was left."""
        if found := next(self.blocks, None):
            self.x = self.ours.run_block(*found, self.x)
        self.ours.known = None
        return bool(found)

    def finish(self) -> Tensor:
        while self.run_block():
            pass
        return self.ours.run_head(self.x)


class Narrowing(torch.overrides.TorchFunctionMode):
    """Runs linear layers on our kernels. One as long as the vocabulary gives only these columns, if there are any."""

    def __init__(self, rows: range, columns: Tensor | None) -> None:
        super().__init__()
        self.rows = rows
        self.columns = columns

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or args[1].dim() != 2:
            return func(*args, **kwargs or {})
        x, weight = args[:2]
        bias = args[2] if len(args) > 2 and args[2] is not None else weight.new_zeros(len(weight))
        if self.columns is not None and len(weight) in self.rows:
            weight, bias = weight[self.columns], bias[self.columns]
        return bind_float(weight, bias, weight.dtype, pack=False)(x.reshape(-1, x.size(-1))).view(*x.shape[:-1], -1)


def can_narrow(author: Author, table: torch.Size, rows: range, ids: Tensor, columns: Tensor) -> bool:
    """Whether a narrow head gives those columns of the whole one's logits, on a few tokens."""
    with contextlib.suppress(ForwardFails, NoLogits):
        whole = author.logits(ids[:, :7], table).values[:, columns]
        with Narrowing(rows, columns):
            part = author.logits(ids[:, :7], torch.Size([len(columns), table[1]])).values
        return part.shape == whole.shape and measure_gap(whole, part) < 1e-5
    return False


def run_abreast(author: Author, table: torch.Size, ours: NarrowBackend, ids: Tensor) -> tuple[Logits, Tensor]:
    """Their logits and ours, in the columns that ours has."""
    rows = range(ours.config.vocab_size, table[0] + 1)
    columns = ours.columns
    is_narrow = can_narrow(author, table, rows, ids, columns)
    with Follower(ours, ids) as follower, Narrowing(rows, columns if is_narrow else None):
        values, positions = author.logits(ids, torch.Size([len(columns), table[1]]) if is_narrow else table)
    return Logits(values if is_narrow else values[:, columns], positions), follower.finish()
