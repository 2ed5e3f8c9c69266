"""Compute in float32 whatever a model's own precision is, while its code goes on seeing the dtypes that it expects."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

HALVES = (torch.float16, torch.bfloat16)  # the finer first
CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}
AUTOCAST = ("linear", "matmul", "__matmul__", "bmm", "einsum", "scaled_dot_product_attention")
ANY_KERNEL = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LARGEST = torch.finfo(torch.float32).max
SEEMS: Any = WeakIdKeyDictionary()  # for a float32 tensor, the dtype that the model takes it to have


def list_leaves(value: Any) -> list[Any]:
    """Of an operation's arguments or results. Torch's own would take a fifth of an export's time."""
    if not isinstance(value, tuple | list | dict):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in list_leaves(item)]


def widen(tensor: Any) -> None:
    """Make it float32 in place, and remember what it was."""
    if tensor.is_floating_point() and tensor.dtype != torch.float32:
        SEEMS[tensor] = tensor.dtype
        tensor.data = tensor.data.float()


def get_seeming_dtype(tensor: Tensor) -> torch.dtype:
    return SEEMS.get(tensor, tensor.dtype)


@contextlib.contextmanager
def narrow_afterwards() -> Iterator[None]:
    """What the model has put in a global cache meanwhile gets the dtype that it expects to find there."""
    try:
        yield
    finally:
        for tensor, dtype in list(SEEMS.items()):
            if not isinstance(tensor, torch.nn.Parameter):  # those are copies, and about to go
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.data.to(dtype)
        SEEMS.clear()


class InFloat32(torch.overrides.TorchFunctionMode):
    """Leaves out every cast to half precision, autocast's too. `met` collects the dtypes that were left out."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.device_type = weights.device.type
        self.replaced = {*HALVES, get_seeming_dtype(weights)} - {torch.float32}  # float64 only in a float64 model
        self.met: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return get_seeming_dtype(args[0])
        name = getattr(func, "__name__", "")
        if name in CASTS:
            func = Tensor.to
            args = (args[0], CASTS[name])
        values = list_leaves((args, kwargs))
        dtype = infer_dtype(name, values)
        is_autocast = torch.is_autocast_enabled(self.device_type)
        if is_autocast and name in AUTOCAST:
            dtype = torch.get_autocast_dtype(self.device_type)
        if any(self.replace(value) is not value for value in values):
            args, kwargs = tree_map(self.replace, (args, kwargs))
        torch.set_autocast_enabled(self.device_type, False)
        try:
            if func is F.scaled_dot_product_attention:  # the model may allow only kernels for half precision
                func = sdpa_kernel(ANY_KERNEL)(func)
            result = func(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(self.device_type, is_autocast)
        if args and result is args[0] and isinstance(result, Tensor):
            if name not in (*CASTS, "to", "type", "type_as") or dtype == get_seeming_dtype(result):
                return result
            result = result.view_as(result)  # a cast gives another tensor
        for output in list_leaves(result) if dtype in self.replaced else ():
            if isinstance(output, Tensor) and output.dtype == torch.float32:
                SEEMS[output] = dtype
                self.met.add(dtype)
        return result

    def replace(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in self.replaced:  # one that no module holds
            return value.float()
        if type(value) is float and LARGEST < abs(value) < torch.inf:  # such as float64's least, for a mask
            return max(-LARGEST, min(value, LARGEST))
        return torch.float32 if isinstance(value, torch.dtype) and value in self.replaced else value


def infer_dtype(name: str, values: list[Any]) -> Any:
    """What the result's dtype would have been, if it is floating."""
    if named := [value for value in values if isinstance(value, torch.dtype)]:
        return named[0]
    floats = [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
    floats = floats[-1:] if name in ("to", "type_as") else [tensor for tensor in floats if tensor.dim()] or floats
    return functools.reduce(torch.promote_types, map(get_seeming_dtype, floats)) if floats else None
