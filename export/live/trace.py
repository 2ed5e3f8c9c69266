"""Watch a forward pass at the level of torch's kernels, where neither names nor classes matter.

A tensor is *varying* if it depends on the token ids. A matrix product of a varying tensor and one made from parameters
is a linear layer; a varying tensor times or plus a vector made from parameters is a norm's gain or a bias.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

COPIES = {"clone", "_to_copy", "native_dropout"}
PRODUCTS = {"mm", "addmm", "bmm"}
FUSED_NORMS = {"native_layer_norm", "_fused_rms_norm"}
ROOTS = {"sqrt", "std", "linalg_vector_norm"}  # an epsilon added to these stands outside the root


@dataclass
class Affine:
    """A norm's parameters."""

    gain: Tensor | None
    bias: Tensor | None = None


@dataclass
class Linear:
    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None
    input: Tensor  # (tokens, inputs), on the CPU
    affines: list[Affine]  # those applied since the last linear layer
    epsilons: list[float]  # likewise

    def output(self) -> Tensor:
        y = self.input @ self.weight.cpu().T
        return y if self.bias is None else y + self.bias.cpu()


class Done(BaseException):
    """Ends a forward pass early. It is no Exception, so that the model's own code does not catch it."""


@dataclass
class Probe:
    """How to interfere with a forward pass."""

    lookup: float | None = None  # every token's embedding becomes this number
    outputs: dict[int, Tensor] = field(default_factory=dict)  # by a linear layer's number, what its output becomes
    until: Callable[["Trace"], bool] = lambda trace: False


class Trace(TorchDispatchMode):
    def __init__(self, model: nn.Module, ids: Tensor, probe: Probe) -> None:
        super().__init__()
        self.probe = probe
        self.parameters = {address(p) for p in model.parameters()}
        self.varying = weakref.WeakSet([ids.untyped_storage()])
        self.roots: Any = weakref.WeakKeyDictionary()  # what a constant was made from, as addresses
        self.origins: Any = weakref.WeakKeyDictionary()  # "embedding", "root", or the Linear that made a varying tensor
        self.affines: list[Affine] = []
        self.epsilons: list[float] = []

        self.table: Tensor | None = None
        self.embedded: Tensor | None = None  # (tokens, width): what enters the first block
        self.first_branch: Tensor | None = None  # the first thing added to that
        self.linears: list[Linear] = []
        self.used: set[int] = set()  # the addresses of all constants that were read
        self.learned: set[int] = set()  # those behind the table, the linear layers and the norms
        self.padding_ids: set[int] = set()  # which the ids were compared with

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would import its compiler only to turn it off."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        varying = [tensor for tensor in tensors if self.varies(tensor)]
        roots = {root for tensor in tensors if not self.varies(tensor) for root in self.roots_of(tensor)}
        self.used |= roots
        if func.is_view or name == "_unsafe_view" or name.startswith("new_") or name.endswith("_like"):
            return func(*args, **kwargs)
        origin = self.before(name, args, varying) if varying else None
        if self.probe.until(self):
            raise Done
        result = func(*args, **kwargs)
        if origin == "lookup" and self.probe.lookup is not None:
            result = torch.full_like(result, self.probe.lookup)
        forced = self.probe.outputs.get(len(self.linears) - 1)
        if forced is not None and isinstance(origin, Linear) and name not in COPIES:
            is_on_the_left = name in PRODUCTS and not self.varies(args[-2])
            result = (forced.T if is_on_the_left else forced).reshape(result.shape).to(result, copy=True)
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and varying:
                self.varying.add(output.untyped_storage())
                self.origins[output.untyped_storage()] = "embedding" if origin == "lookup" else origin
            elif isinstance(output, Tensor):
                self.roots[output.untyped_storage()] = roots
        return result

    def varies(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage() in self.varying

    def roots_of(self, constant: Tensor) -> set[int]:
        return self.roots.get(constant.untyped_storage(), {address(constant)})

    def origin(self, tensor: Tensor) -> Any:
        return self.origins.get(tensor.untyped_storage())

    def is_learned(self, value: Any) -> bool:
        return isinstance(value, Tensor) and not self.varies(value) and bool(self.roots_of(value) & self.parameters)

    def learn(self, constant: Tensor | None) -> Any:
        if constant is None:
            return None
        self.learned |= self.roots_of(constant)
        return constant.detach()

    def before(self, name: str, args: Any, varying: list[Tensor]) -> Any:
        """Record an operation on varying tensors, and say where its result comes from."""
        x = varying[0]
        if not x.is_floating_point() and name in ("eq", "ne") and isinstance(args[1], int) and x.dtype != torch.bool:
            self.padding_ids.add(args[1])
        if self.table is None and name in ("embedding", "index", "index_select") and self.is_learned(args[0]):
            self.table = self.learn(args[0])
            return "lookup"
        embedded = [tensor for tensor in varying if self.origin(tensor) == "embedding"]
        if embedded and self.embedded is None:
            if name in (*COPIES, "add") or (name in ("mul", "div") and any(map(is_scalar, args[:2]))):
                return "embedding"
            self.embedded = rows(embedded[0])
        if name in COPIES:
            return self.origin(x) if isinstance(self.origin(x), Linear) else None
        if name in PRODUCTS:
            return self.product(args[-2], args[-1], bias=args[0] if name == "addmm" else None)
        if name in FUSED_NORMS:
            self.epsilons += [args[-1] or torch.finfo(torch.float32).eps]
            if args[2] is not None:
                self.affines.append(Affine(self.learn(args[2]), self.learn(args[3]) if len(args) == 5 else None))
        if name == "add" and len(embedded) == 1 and len(varying) == 2 and self.first_branch is None:
            self.first_branch = rows(varying[varying[0] is embedded[0]])
        if name in ("add", "mul") and len(varying) == 1:
            return self.elementwise(name, x, args[1] if args[0] is x else args[0])
        return "root" if name in ROOTS else None

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None) -> Linear | None:
        if self.is_learned(left):
            left, right = right.mT, left.mT
        if not self.is_learned(right) or (right.dim() == 3 and len(right) > 1 and right.stride(0)):
            return None
        weight = self.learn(right[0].T if right.dim() == 3 else right.T)
        bias = self.learn(bias.flatten()) if bias is not None and self.is_learned(bias) else None
        self.linears.append(Linear(weight, bias, rows(left), self.affines, self.epsilons))
        self.affines = []
        self.epsilons = []
        return self.linears[-1]

    def elementwise(self, name: str, x: Tensor, other: Any) -> Linear | None:
        """Record an epsilon, a gain or a bias. A linear layer's own bias returns that layer."""
        if name == "add" and is_scalar(other) and x.dim() and x.size(-1) == 1 and 0 < float(other) < 0.2:
            self.epsilons.append(1e-12 if self.origin(x) == "root" else float(other))
        if not (
            self.is_learned(other) and x.dim() and other.dim() and 1 < x.size(-1) == other.size(-1) == other.numel()
        ):
            return None
        vector = self.learn(other.flatten())
        linear = self.origin(x)
        if name == "mul":
            self.affines.append(Affine(vector))
        elif isinstance(linear, Linear) and linear.bias is None:
            linear.bias = vector
            return linear
        elif self.affines and self.affines[-1].bias is None:
            self.affines[-1].bias = vector
        else:
            self.affines.append(Affine(None, vector))
        return None


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def rows(x: Tensor) -> Tensor:
    return x.detach().reshape(-1, x.size(-1)).to("cpu", copy=True)


def held_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers, and tensors kept as plain attributes."""
    for prefix, module in model.named_modules():
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, Tensor):
                yield f"{prefix}.{name}".lstrip("."), value
