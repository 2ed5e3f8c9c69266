"""Run the author's forward, and find the logits in whatever it returns."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modeling_tinyllm import MOST_PADDING, list_outputs

from .precision import InFloat32
from .records import Flow
from .refusal import ForwardFails, NoLogits
from .trace import Done, Probe, Trace, address

Call = Callable[[Tensor], Any]  # from ids (B, T)
CPU = torch.device("cpu")


class Logits(NamedTuple):
    values: Tensor  # (B * positions, vocabulary), in the order that forward gave them
    positions: slice  # some models give only the last


class Plainly(torch.overrides.TorchFunctionMode):
    """Turns off dropout that ignores eval mode, and keeps what enters a softmax, for a forward that returns no logits.

    Under any such mode torch also leaves out its fused layers, which hide their steps and do not run in training.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scored: list[Tensor] = []  # what went into a loss
        self.last_softmax: tuple[Tensor, Tensor] | None = None  # what went in, and what came out
        self.reads_integers = False  # into Python, where no trace can follow them

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        first: Any = args[0] if args else kwargs.get("input")
        if name == "dropout":
            return first
        if func is F.scaled_dot_product_attention:
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
        if func is F.embedding and kwargs.get("max_norm") is not None:  # it would change a tied head
            args = (args[0], args[1].clone())
        if name in ("tolist", "numpy", "__array__") and not first.is_floating_point():
            self.reads_integers = True
        result = func(*args, **kwargs)
        if name == "cross_entropy":
            self.scored.append(first)
        if name in ("log_softmax", "softmax"):
            self.last_softmax = (first, result)
        return result


@dataclass(frozen=True)
class Author:
    model: nn.Module
    call: Call
    how: str  # the call, in words
    default_device: torch.device = CPU  # torch's, in the author's script
    arguments: frozenset[tuple[str, str]] = frozenset()  # beside the ids: each one's name, and what it is given
    is_time_first: bool = False
    has_our_mask: bool = False
    has_position_0: bool = False  # which it may take for a start, or for every token's position
    rival: Call | None = None  # the same call with other values for the arguments that should make no difference
    unused: frozenset[str] = frozenset()  # the parameters that the logits do not depend on
    idle: frozenset[int] = frozenset()  # and the products with the others whose results do not reach them
    in_float32: bool = True

    def extends(self, other: "Author") -> bool:
        """Whether this is the other call with more arguments."""
        return self.is_time_first == other.is_time_first and self.arguments > other.arguments

    @contextlib.contextmanager
    def running(self, ids: Tensor) -> Iterator[tuple[Plainly, InFloat32]]:
        widening = InFloat32(next(self.model.parameters()))
        precision = widening if self.in_float32 else contextlib.nullcontext()
        device = contextlib.nullcontext() if self.default_device == CPU else self.default_device
        try:
            with device, precision, Plainly() as mode:
                yield mode, widening
        except Exception as error:  # the author's code may fail in any way
            given = f"ids of the shape {tuple(ids.shape)}, up to {int(ids.max())},"
            raise ForwardFails(f"{self.how} fails on {given} with {error!r}") from error

    def on_device(self, ids: Tensor) -> Tensor:
        return torch.atleast_2d(ids).to(next(self.model.parameters()).device, copy=True)

    def new_trace(self, ids: Tensor, probe: Probe) -> Trace:
        used = [parameter for name, parameter in self.model.named_parameters() if name not in self.unused]
        return Trace(used, self.idle, ids, probe)

    def trace(self, ids: Tensor, probe: Probe | None = None) -> Trace:
        ids = self.on_device(ids)
        trace = self.new_trace(ids, probe or Probe())
        with self.running(ids) as (mode, widening), contextlib.suppress(Done), trace:
            self.call(ids)
        trace.reads_ids |= mode.reads_integers
        trace.dtypes = widening.met
        return trace

    def without_side_branches(self, ids: Tensor) -> "Author":
        """Its traces leave out layers that do not lead to the logits, such as an auxiliary head."""
        _, flow = self.trace_logits(ids)
        unused = [name for name, p in self.model.named_parameters() if address(p) not in flow.sources]
        author = replace(self, unused=frozenset(unused))
        trace, flow = author.trace_logits(ids)
        return replace(author, idle=frozenset(range(len(trace.linears))) - flow.layers)

    def trace_logits(self, ids: Tensor) -> tuple[Trace, Flow]:
        ids = self.on_device(ids)
        trace = self.new_trace(ids, Probe())
        with self.running(ids) as (mode, _), trace:
            output = self.call(ids)
        if trace.table is None:
            raise NoLogits(f"what {self.how} returns does not come from the table of tokens")
        return trace, trace.flow(self.find_logits(output, mode, ids, trace.table.shape)[0])

    def logits(self, ids: Tensor, table: torch.Size) -> Logits:
        """`table` is the shape of the table of tokens. The logits may leave out its padding."""
        ids = self.on_device(ids)
        with self.running(ids) as (mode, _):
            output = self.call(ids)
        values, positions = self.find_logits(output, mode, ids, table)
        return Logits(values.detach().flatten(0, -2).to("cpu", torch.float32), positions)

    def find_logits(self, output: Any, mode: Plainly, ids: Tensor, table: torch.Size) -> tuple[Tensor, slice]:
        rows, width = table
        returned = list_outputs(output)
        unreturned = mode.scored
        if mode.last_softmax:
            before, after = mode.last_softmax
            returned = [before if address(tensor) == address(after) else tensor for tensor in returned]
            unreturned = unreturned or [before]
        groups = [[found for t in group for found in read_as_logits(t, ids, rows)] for group in (returned, unreturned)]
        size = max((values.size(-1) for group in groups for values, _ in group), default=0)
        for group in groups:
            found = [(values, positions) for values, positions in group if values.size(-1) == size]
            if len({float(values.sum()) for values, own in found if own == found[0][1]}) > 1 and size != width:
                raise NoLogits(f"{self.how} gives several tensors that could be its logits")
            if found:
                return found[0]
        shapes = [tuple(tensor.shape) for tensor in returned[:4]]
        raise NoLogits(f"{self.how} returns no logits for its {rows} tokens, only the shapes {shapes}")


def read_as_logits(tensor: Tensor, ids: Tensor, rows: int) -> Iterator[tuple[Tensor, slice]]:
    """The tensor with the vocabulary last, and the positions that it covers, if it has such a shape."""
    B, T = ids.shape
    shapes = {B * (T - 1): slice(T - 1), B: slice(-1, None), B * T: slice(T)}
    for values in (tensor, tensor.mT) if tensor.dim() == 3 else (torch.atleast_2d(tensor),):
        size = values.size(-1)
        is_the_vocabulary = max(2, rows - MOST_PADDING) <= size <= rows
        if values.is_floating_point() and is_the_vocabulary and values.numel() // size in shapes:
            yield values, shapes[values.numel() // size]
