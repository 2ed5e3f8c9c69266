"""Call the author's forward, whatever it takes and returns."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .trace import Done, Probe, Trace, address

Call = Callable[[Tensor], Any]  # from ids (1, T)


class Refusal(ValueError):
    """The model computes something that TinyLM does not."""


class Logits(NamedTuple):
    values: Tensor  # (positions, vocabulary), on the CPU
    positions: slice  # some models give only the last


class Plainly(torch.overrides.TorchFunctionMode):
    """Turns off dropout that ignores eval mode, and keeps what enters a softmax, for a forward that returns no logits.

    Under any such mode torch also leaves out its fused layers, which hide their steps and do not run in training.
    """

    def __init__(self) -> None:
        super().__init__()
        self.last_softmax: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "dropout":
            return args[0]
        if func is F.scaled_dot_product_attention:
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
        if func is F.embedding and kwargs.get("max_norm") is not None:  # it would write into the table
            args = (args[0], args[1].clone())
        result = func(*args, **kwargs)
        if name in ("cross_entropy", "log_softmax", "softmax"):
            self.last_softmax = (args[0], result)
        return result


@dataclass(frozen=True)
class Author:
    model: nn.Module
    call: Call
    how: str  # the call, in words

    def on_device(self, ids: Tensor) -> Tensor:
        return ids[None].to(next(self.model.parameters()).device, copy=True)

    def trace(self, ids: Tensor, probe: Probe | None = None) -> Trace:
        ids = self.on_device(ids)
        trace = Trace(self.model, ids, probe or Probe())
        with contextlib.suppress(Done), Plainly(), trace:
            self.call(ids)
        return trace

    def logits(self, ids: Tensor, rows: int) -> Logits:
        """`rows` is the length of the table of tokens. The logits may leave out its padding."""
        with Plainly() as mode:
            found = list(tensors_in(self.call(self.on_device(ids))))
        if mode.last_softmax:
            before, after = mode.last_softmax
            is_returned = any(address(tensor) == address(after) for tensor in found)
            found = [before, *found] if is_returned else [*found, before]
        T = len(ids)
        candidates = []
        for tensor in found:
            for values in (tensor, tensor.mT) if tensor.dim() == 3 else (tensor,):
                size = values.size(-1) if values.dim() else 0
                if values.is_floating_point() and max(2, rows - 128) <= size <= rows:
                    positions = {T - 1: slice(T - 1), 1: slice(-1, None), T: slice(T)}.get(values.numel() // size)
                    if positions:
                        candidates.append(Logits(values.reshape(-1, size).float().cpu(), positions))
        if not candidates:
            raise Refusal(f"{self.how} returns no logits for its {rows} tokens: pass logits=lambda ids: ...")
        return max(candidates, key=lambda logits: logits.values.size(1))


def tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(getattr(output, "logits", None), Tensor):
        yield output.logits
    elif isinstance(output, Mapping | list | tuple):
        for value in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(value)
    elif hasattr(output, "__dataclass_fields__"):
        yield from tensors_in([getattr(output, name) for name in output.__dataclass_fields__])


def past(ids: Tensor) -> Tensor:
    return torch.ones(ids.numel(), ids.numel(), dtype=torch.bool, device=ids.device).tril()


MASKS: dict[str, Call] = {
    "a causal mask, true on the past": past,
    "a causal mask, true on the future": lambda ids: ~past(ids),
    "a causal mask of -inf": lambda ids: torch.where(past(ids), 0.0, -math.inf),
    "a causal mask of four dimensions": lambda ids: past(ids)[None, None],
    "ones": torch.ones_like,
}


def usual_calls(model: nn.Module) -> Iterator[Author]:
    """The ways in which forward may want to be called, the plainest first."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    others = [p for p in inspect.signature(model.forward).parameters.values() if p.kind in kinds][1:]
    masks = [p for p in others if "mask" in p.name][:1]
    others = [p for p in others if p not in masks]
    required: dict[str, tuple[str, Call]] = {}
    for name in (p.name for p in others if p.default is p.empty):
        required[name] = ("0", lambda ids: 0) if "pos" in name else ("ids", torch.clone)
    targets = [p.name for p in others if p.name.startswith(("target", "label", "y", "tgt"))][:1]

    fillings = [required]
    fillings += [required | {name: ("ids", torch.clone)} for name in targets if name not in required]
    for mask in masks:
        with_masks = [filling | {mask.name: made} for made in MASKS.items() for filling in fillings]
        fillings = with_masks if mask.default is mask.empty else fillings + with_masks
    for is_time_first in (False, True):
        for filling in fillings:

            def call(ids: Tensor, filling: Any = filling, is_time_first: bool = is_time_first) -> Any:
                ids = ids.T if is_time_first else ids
                return model(ids, **{name: make(ids) for name, (_, make) in filling.items()})

            arguments = "".join(f", {name}: {words}" for name, (words, _) in filling.items())
            yield Author(model, call, f"forward({'ids.T' if is_time_first else 'ids'}{arguments})")
