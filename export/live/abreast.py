"""Run the author's forward and ours on one long row, block by block abreast, for much less than the cost of both.

Both heads compute only the columns that are compared. Where their attention has just been given the very numbers that
ours is given, ours takes its result.
"""

import contextlib
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tinyllm import bind_float

from ..narrow import Attended, NarrowBackend
from .author import Author, Logits
from .refusal import ForwardFails, NoLogits

SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
QUESTIONS = {"__get__", "size", "dim", "is_floating_point"}
RESHAPES = {"view", "view_as", "reshape", "flatten", "transpose", "contiguous", "detach", "float", "to"}
SCALINGS = {"mul", "__mul__", "__rmul__", "div", "__truediv__"}


class Follower(torch.overrides.TorchFunctionMode):
    """Watches their forward, and runs a block of ours after each of its plain causal attentions."""

    def __init__(self, ours: NarrowBackend, ids: Tensor) -> None:
        super().__init__()
        self.ours = ours
        self.x = ours.embed(ids)
        self.waiting = list(enumerate(ours.parts.blocks))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention and result.is_cpu and self.waiting:
            call = dict(zip(SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
            usual_scale = call["query"].size(-1) ** -0.5
            is_plain = call.get("attn_mask") is None and call.get("scale") in (None, usual_scale)
            if is_plain and call.get("is_causal") and not call.get("dropout_p"):
                self.ours.attended = Attended(call["query"], call["key"], call["value"], result)
                self.x = self.ours.run_block(*self.waiting.pop(0), self.x)
                self.ours.attended = None
        return result

    def finish(self) -> Tensor:
        for layer, block in self.waiting:
            self.x = self.ours.run_block(layer, block, self.x)
        return self.ours.run_head(self.x)


class Narrowing(torch.overrides.TorchFunctionMode):
    """Runs their linear layers on our kernels. One with so many `rows` is the head, and gives only these columns."""

    def __init__(self, rows: range, columns: Tensor) -> None:
        super().__init__()
        self.rows = rows
        self.columns = columns
        self.is_past_the_head = False
        self.is_faithful = False  # whether it met a head, and nothing after that could tell one column from another

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_past_the_head:
            name = getattr(func, "__name__", "")
            is_scaling = name in SCALINGS and isinstance(args[-1], int | float)
            self.is_faithful &= is_scaling or name in {*QUESTIONS, *RESHAPES, "tanh", "cross_entropy"}
        if func is not F.linear or kwargs or args[1].dim() != 2:
            return func(*args, **kwargs or {})
        x, weight = args[:2]
        bias = args[2] if len(args) > 2 and args[2] is not None else weight.new_zeros(len(weight))
        if len(weight) in self.rows and not self.is_past_the_head:
            weight, bias = weight[self.columns], bias[self.columns]
            self.is_past_the_head = self.is_faithful = True
        return bind_float(weight, bias, weight.dtype, pack=False)(x.reshape(-1, x.size(-1))).view(*x.shape[:-1], -1)

    def run(self, author: Author, table: torch.Size, ids: Tensor) -> Logits:
        """Their logits in these columns. With no `rows`, they are picked from the whole head's."""

        def call(ids: Tensor) -> Any:
            output = call_without_cache(author, ids)
            self.is_past_the_head = False
            return output

        shape = torch.Size([len(self.columns), table[1]]) if self.rows else table
        with self:
            values, positions = replace(author, call=call).logits(ids, shape)
        if self.rows and not self.is_faithful:
            raise NoLogits("forward needs its whole head")
        return Logits(values if self.rows else values[:, self.columns], positions)


def call_without_cache(author: Author, ids: Tensor) -> Any:
    """transformers would keep every block's keys and values, which nothing reads."""
    config: Any = getattr(author.model, "config", None)
    is_theirs = type(author.model).forward.__module__.startswith("transformers.")
    with contextlib.ExitStack() as stack:
        if is_theirs and getattr(config, "use_cache", False):
            stack.callback(setattr, config, "use_cache", True)
            config.use_cache = False
        return author.call(ids)


def run_abreast(author: Author, table: torch.Size, ours: NarrowBackend, ids: Tensor) -> tuple[Logits, Tensor]:
    """Their logits and ours, in the columns that ours has."""
    rows = range(ours.config.vocab_size, table[0] + 1)
    try:
        Narrowing(rows, ours.columns).run(author, table, ids[:, :7])
    except (ForwardFails, NoLogits):
        rows = range(0)
    with Follower(ours, ids) as follower:
        theirs = Narrowing(rows, ours.columns).run(author, table, ids)
    return theirs, follower.finish()
