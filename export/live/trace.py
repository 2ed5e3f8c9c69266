"""Watch a forward pass at the level of torch's kernels, where neither names nor classes matter.

A tensor *varies* if it depends on the token ids. A matrix product of a varying tensor and one made from parameters is a
linear layer; a varying tensor times or plus a vector made from parameters is a norm's gain or a bias.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..convert import Scale
from .precision import list_leaves
from .records import Affine, Flow, Kind, Linear, Normalising, Sum

COPIES = {"clone", "_to_copy", "native_dropout"}
UNWATCHED = {"_unsafe_view", "embedding_renorm"}
LOOKUPS = {"embedding", "index", "index_select"}
PRODUCTS = {"mm", "addmm", "bmm"}
FUSED_NORMS = {"native_layer_norm", "_fused_rms_norm"}
CHOICES = {"topk", "argmax", "_softmax"}
ROOTS = {"sqrt", "std", "linalg_vector_norm"}


class Done(BaseException):
    """Ends a forward pass early. It is no Exception, so that the model's own code does not catch it."""


@dataclass
class Probe:
    """How to interfere with a forward pass."""

    lookup: float | None = None  # every token's embedding becomes this number
    outputs: dict[int, Tensor] = field(default_factory=dict)  # by a linear layer's number, what its output becomes
    until: Callable[["Trace"], bool] = lambda trace: False
    is_plain: bool = False  # norms and gains on those outputs are left out


class Trace(TorchDispatchMode):
    def __init__(self, parameters: Iterable[Tensor], idle: frozenset[int], ids: Tensor, probe: Probe) -> None:
        """`idle` numbers the products that are to count as no linear layer."""
        super().__init__()
        self.idle = idle
        self.products = 0
        self.probe = probe
        self.parameters = set(map(address, parameters))
        self.flows = weakref.WeakKeyDictionary({ids.untyped_storage(): Flow(varies=True, kind=Kind.IDS)})
        self.affines: list[Affine] = []
        self.epsilons: list[float] = []

        self.table: Tensor | None = None
        self.embedded: Tensor | None = None  # (tokens, width): what enters the first block
        self.branch: Tensor | None = None  # the latest thing added to the residual stream, before any scale
        self.linears: list[Linear] = []
        self.other_tables: set[int] = set()  # the addresses of further ones that it looks the ids up in
        self.used: set[int] = set()  # the addresses of all constants that were read
        self.learned: set[int] = set()  # those behind the table, the linear layers, the norms and the branches' scales
        self.gains: set[int] = set()  # those of them that multiply channel by channel
        self.shifts_tokens = False  # before the first block, it adds one token's embedding to another's
        self.reads_ids = False  # other than to look them up
        self.compared_ids: set[int] = set()
        self.dtypes: set[torch.dtype] = set()  # other than float32, in which the model would have computed

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would import its compiler only to turn it off."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        if func is torch.ops.aten.addcmul.default:
            with self:
                return args[0] + args[1] * args[2] * kwargs.get("value", 1)
        if name not in ("linear", *FUSED_NORMS):  # under inference_mode, composite operations arrive whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        tensors = [value for value in list_leaves((args, kwargs)) if isinstance(value, Tensor)]
        flows = [self.flow(tensor) for tensor in tensors]
        self.used.update(*(flow.sources for flow in flows if not flow.varies))
        if func.is_view or name in UNWATCHED or name.startswith("new_") or name.endswith("_like"):
            return func(*args, **kwargs)
        if name in LOOKUPS:
            check_indices(name, args)

        had_table = self.table is not None
        varying = [tensor for tensor, flow in zip(tensors, flows, strict=True) if flow.varies]
        origin = self.find_origin(name, varying)
        flow = self.record(name, args, kwargs, varying) if varying else Flow()
        if self.probe.until(self):
            raise Done
        is_left_out = self.note_output_step(name, args, varying) and self.probe.is_plain
        kept = pick_widest(varying).clone() if is_left_out else None
        result = func(*args, **kwargs)
        if kept is not None:
            list_leaves(result)[0].copy_(kept)
        if self.probe.outputs and name in LOOKUPS and had_table and self.is_a_table_lookup(args, varying):
            result = torch.zeros_like(result)  # value embeddings would add to the outputs that were chosen
        if self.probe.lookup is not None and self.table is not None and not had_table:
            result = torch.full_like(result, self.probe.lookup)
        if flow.linear and flow.linear.number in self.probe.outputs and name not in COPIES:
            forced = self.probe.outputs[flow.linear.number]
            is_on_the_left = name in PRODUCTS and not self.flow(args[-2]).varies
            result = result.copy_((forced.T if is_on_the_left else forced).reshape(result.shape))

        sources = frozenset().union(*(own.sources for own in flows))
        layers = frozenset([flow.linear.number] if flow.linear else ()).union(*(own.layers for own in flows))
        flow = replace(flow, sources=sources, varies=bool(varying), layers=layers, origin=flow.linear or origin)
        for output in list_leaves(result):
            if isinstance(output, Tensor):
                is_no_id = flow.kind is Kind.IDS and (output.is_floating_point() or output.dtype == torch.bool)
                self.flows[output.untyped_storage()] = replace(flow, kind=None) if is_no_id else flow
        return result

    def flow(self, tensor: Tensor) -> Flow:
        return self.flows.get(tensor.untyped_storage()) or Flow(frozenset([address(tensor)]))

    def is_a_gate(self, linear: Linear) -> bool:
        """Whether a layer is too small to read the residual stream or to write it."""
        return self.table is not None and max(linear.weight.shape) < self.table.size(-1)

    def is_learned(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        return not self.flow(value).varies and not self.flow(value).sources.isdisjoint(self.parameters)

    def learn(self, constant: Any, is_gain: bool = False) -> Any:
        if not isinstance(constant, Tensor):
            return constant
        self.learned |= self.flow(constant).sources
        if is_gain:
            self.gains.add(address(constant))
        return constant.detach()

    def find_origin(self, name: str, varying: list[Tensor]) -> Linear | None:
        """What the result keeps: it ends where two origins meet, and in attention."""
        origins = {self.flow(tensor).origin for tensor in varying}
        is_attention = name in (*PRODUCTS, "baddbmm") or "attention" in name
        return origins.pop() if len(origins) == 1 and not is_attention else None

    def note_output_step(self, name: str, args: Any, varying: list[Tensor]) -> bool:
        """Note what is done to a linear layer's output. True for a norm or a gain on one that is probed."""
        if name == "tanh" and varying and self.linears:
            self.linears[-1].tanh_input = flatten_rows(varying[0][..., -1:, :] if varying[0].dim() > 1 else varying[0])
        origins = [origin for tensor in varying if (origin := self.flow(tensor).origin)]
        if name == "add" and len(origins) == 2:
            earlier, later = sorted(origins, key=lambda linear: linear.number)
            later.added.add(earlier.number)
        if not (origin := self.find_origin(name, varying)):
            return False
        x = pick_widest(varying)
        origin.routes |= name in CHOICES
        is_division = name in ("mul", "div") and len(varying) == 2 and sum(map(is_one_a_row, varying)) == 1
        if is_division or name in FUSED_NORMS:
            epsilon = self.epsilons[-1] if self.epsilons else 1e-12
            origin.norms.append(Normalising(x.size(-1), epsilon, name == "native_layer_norm"))
        factors = args[2:3] if name in FUSED_NORMS else args[:2] if name == "mul" else ()
        gains = [
            gain.detach().flatten() for gain in factors if self.is_learned(gain) and is_channel_by_channel(gain, x)
        ]
        origin.gains += gains
        return origin.number in self.probe.outputs and bool(is_division or gains or name in FUSED_NORMS)

    def is_a_table_lookup(self, args: Any, varying: list[Tensor]) -> bool:
        return self.is_learned(args[0]) and any(self.flow(tensor).kind is Kind.IDS for tensor in varying)

    def record(self, name: str, args: Any, kwargs: Any, varying: list[Tensor]) -> Flow:
        """Note an operation on varying tensors, and say what its result is."""
        x = varying[0]
        kinds = [self.flow(tensor).kind for tensor in varying]
        if name in COPIES:
            return self.flow(x)
        if name == "add" and len(varying) == 2 and not self.linears and self.table is not None:
            self.shifts_tokens |= any(
                x.storage_offset() and address(self.table) in self.flow(x).sources for x in varying
            )
        if Kind.IDS in kinds:
            return self.record_use_of_ids(name, args)
        if Kind.EMBEDDING in kinds and self.embedded is None:
            if name == "add" or (name in ("mul", "div") and any(map(is_scalar, args[:2]))):
                return Flow(kind=Kind.EMBEDDING)
            self.embedded = flatten_rows(varying[kinds.index(Kind.EMBEDDING)])
        if name == "linear":  # on some devices it is one kernel
            return self.record_product(args[0], args[1].t(), args[2] if len(args) > 2 else None)
        if name in PRODUCTS:
            return self.record_product(args[-2], args[-1], args[0] if name == "addmm" else None)
        if name in FUSED_NORMS:
            self.epsilons += [args[-1] or torch.finfo(torch.float32).eps]
            if self.is_learned(args[2]):
                bias = self.learn(args[3]) if len(args) == 5 else None
                self.affines.append(Affine(self.learn(args[2], True), bias, self.flow(args[2]).sources))
        elif name in ("add", "sub") and len(varying) == 2:
            self.record_branch(x, varying[1], kwargs.get("alpha", 1) * (1 if name == "add" else -1))
        elif name == "add":
            return self.record_sum(x, args[1] if args[0] is x else args[0])
        elif name == "mul" and len(varying) == 1:
            return self.record_scale(x, args[1] if args[0] is x else args[0])
        elif name == "div" and len(varying) == 1 and args[0] is x and is_scalar(args[1]):
            return self.record_scale(x, 1 / float(args[1]))
        return Flow(kind=Kind.ROOT if name in ROOTS else None)

    def record_use_of_ids(self, name: str, args: Any) -> Flow:
        if self.table is None and name in LOOKUPS and self.is_learned(args[0]):
            self.table = self.learn(args[0])
            return Flow(kind=Kind.EMBEDDING)
        if name in LOOKUPS and self.is_learned(args[0]):
            self.other_tables |= self.flow(args[0]).sources
        self.reads_ids = True
        if name in ("eq", "ne", "isin"):
            self.compared_ids.update(torch.as_tensor(args[1], device="cpu").flatten().tolist()[:64])
        return Flow(kind=Kind.IDS)

    def record_product(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Flow:
        if self.is_learned(left):
            left, right = right.mT, left.mT
        if not self.is_learned(right) or (right.dim() == 3 and len(right) > 1 and right.stride(0)):
            return Flow()
        self.products += 1
        if self.products - 1 in self.idle:
            return Flow()
        weight = self.learn(right[0].T if right.dim() == 3 else right.T)
        bias = self.learn(bias.flatten()) if bias is not None and self.is_learned(bias) else None
        place = (len(self.linears), self.products - 1)
        self.linears.append(
            Linear(*place, weight, bias, flatten_rows(left), self.flow(left), self.affines, self.epsilons)
        )
        self.affines = []
        self.epsilons = []
        return Flow(linear=self.linears[-1])

    def record_sum(self, x: Tensor, other: Any) -> Flow:
        """An epsilon, a linear layer's bias, or a norm's."""
        flow = self.flow(x)
        if is_scalar(other) and x.dim() and x.size(-1) == 1 and 0 < float(other) < 0.2:
            self.epsilons.append(1e-12 if flow.kind is Kind.ROOT else float(other))
        if not (self.is_learned(other) and is_channel_by_channel(other, x)):
            return Flow()
        bias = self.learn(other.flatten())
        if flow.linear and flow.linear.bias is None:
            flow.linear.bias = bias
            return Flow(linear=flow.linear)
        if self.affines and self.affines[-1].bias is None:
            self.affines[-1].bias = bias
        else:
            self.affines.append(Affine(None, bias, self.flow(other).sources))
        return Flow()

    def record_scale(self, x: Tensor, other: Any) -> Flow:
        """A norm's gain, unless the result turns out to be a residual branch."""
        if not (is_scalar(other) or is_channel_by_channel(other, x)):
            return Flow()
        if self.is_learned(other) and not is_scalar(other):
            self.affines.append(Affine(self.learn(other.flatten(), True), None, self.flow(other).sources))
        return Flow(scales=(*self.flow(x).scales, other))

    def record_branch(self, first: Tensor, second: Tensor, alpha: float) -> None:
        """Of two tensors that are added, a branch is the one that has come through the latest linear layer."""
        branches = [tensor for tensor in (first, second) if len(self.linears) - 1 in self.flow(tensor).layers]
        if len(branches) != 1:
            return
        (branch,) = branches
        other = second if branch is first else first
        if self.table is not None and other.shape == branch.shape and other.size(-1) == self.table.size(-1):
            self.linears[-1].sums.append(Sum(flatten_rows(other), self.flow(other), bool(self.flow(branch).scales)))
        scales = self.flow(branch).scales
        total: Scale = 1.0
        for scale in scales:
            total = total * (self.learn(scale, True).flatten().cpu() if isinstance(scale, Tensor) else scale)
        self.affines = []  # any gain since that layer was one of the scales
        self.linears[-1].branch_scale = total * (alpha if branch is second else 1)
        self.branch = flatten_rows(branch) / total


def check_indices(name: str, args: Any) -> None:
    """An index out of range would end the author's CUDA session, and on MPS would go unnoticed."""
    indices = args[1] if name == "index" else [None] * args[1] + [args[2]] if name == "index_select" else [args[1]]
    for size, index in zip(args[0].shape, indices, strict=False):
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            return
        if index is not None and index.numel() and int(index.max()) >= size:
            raise IndexError(f"index {int(index.max())} is out of range for a table of {size} rows")


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def pick_widest(tensors: list[Tensor]) -> Tensor:
    return min(tensors, key=is_one_a_row)


def is_one_a_row(x: Tensor) -> bool:
    return not x.dim() or x.size(-1) == 1 or x.stride(-1) == 0


def is_channel_by_channel(vector: Any, x: Tensor) -> bool:
    if not (isinstance(vector, Tensor) and vector.dim() and x.dim()):
        return False
    return 1 < x.size(-1) == vector.size(-1) == vector.numel()


def flatten_rows(x: Tensor) -> Tensor:
    return x.detach().reshape(-1, x.size(-1)).to("cpu", copy=True)
