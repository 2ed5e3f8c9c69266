"""Run someone's model in eval mode on copies of all that it holds, and give it back exactly as it was."""

import contextlib
import copy
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .precision import widen

TORCHS_OWN = set(vars(nn.Module())) - {"_parameters", "_buffers"}
NOT_THE_MODELS = {*sys.stdlib_module_names, "torch", "lightning", "pytorch_lightning"} - {"types", "argparse"}


def unwrap(model: nn.Module) -> nn.Module:
    """The network inside DDP, torch.compile, or a training module that has no forward of its own."""
    children = [child for child in model.children() if any(True for _ in child.parameters())]
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    is_wrapper = isinstance(model, wrappers) or "_orig_mod" in model._modules
    has_no_forward = type(model).forward.__module__.startswith(("torch.nn.modules.module", "lightning", "pytorch_lig"))
    if is_wrapper or (has_no_forward and len(children) == 1):
        return unwrap(children[0])
    return model


@contextlib.contextmanager
def borrow_model(model: nn.Module, in_float32: bool = True) -> Iterator[None]:
    """The modules stay the same objects, as `logits=` and hooks refer to them. Their contents are copies."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("the model has weights on the meta device: load them first")
    saved = [(module, dict(vars(module)), dict(module._modules)) for module in model.modules()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in {parameter.device for parameter in model.parameters() if not parameter.is_cpu}:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            copy_contents(model)
            for module in model.modules():
                if module.training:
                    module.eval()  # which may do work, such as merging a LoRA
                module.training = False
            for _, tensor in list_held_tensors(model) if in_float32 else ():
                widen(tensor)
            yield
        finally:
            for module, attributes, children in saved:
                vars(module).clear()
                vars(module).update(attributes)
                module._modules.clear()
                module._modules.update(children)


def copy_contents(model: nn.Module) -> None:
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name in vars(module).keys() - TORCHS_OWN:
            vars(module)[name] = duplicate(vars(module)[name], copies)


def duplicate(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy of data that a forward pass might write to. Modules, code, trainers and open files are shared."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        twin: Any = value.detach().clone()
        copies[id(value)] = nn.Parameter(twin, requires_grad=False) if isinstance(value, nn.Parameter) else twin
        return copies[id(value)]
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return tuple.__new__(type(value), [duplicate(item, copies) for item in value])
    if not is_plain_data(value):
        return value
    twin = copies[id(value)] = shallow_copy(value)
    if twin is value:
        return value
    if isinstance(twin, dict):
        items = [(duplicate(key, copies) if isinstance(key, Tensor) else key, item) for key, item in dict.items(twin)]
        base: Any = OrderedDict if isinstance(twin, OrderedDict) else dict  # a subclass may be frozen
        base.clear(twin)
        for key, item in items:
            base.__setitem__(twin, key, duplicate(item, copies))
    elif isinstance(twin, list | deque):
        for n in range(len(twin)):
            twin[n] = duplicate(twin[n], copies)
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    for name in [*getattr(twin, "__dict__", ()), *slots]:
        with contextlib.suppress(AttributeError):  # a slot may be empty
            if not name.startswith("__"):
                object.__setattr__(twin, name, duplicate(object.__getattribute__(twin, name), copies))
    return twin


def shallow_copy(value: Any) -> Any:
    try:
        twin = copy.copy(value)
    except Exception:  # an object may refuse in any way
        return value
    getattr(twin, "__dict__", {}).update(getattr(value, "__dict__", {}))  # what it leaves out of a pickle
    return twin


def is_plain_data(value: Any) -> bool:
    if isinstance(value, dict | list | set | deque | torch.optim.Optimizer):  # eval() may swap weights with one
        return True
    if isinstance(value, nn.Module | type) or hasattr(type(value), "__del__"):
        return False
    has_attributes = type(value).__dictoffset__ != 0 or hasattr(type(value), "__slots__")
    return has_attributes and type(value).__module__.partition(".")[0] not in NOT_THE_MODELS


def release_copies(converted: nn.Module, model: nn.Module) -> None:
    """Where a converted weight equals one of the model's, let it lie there, so that the copy's memory is free."""
    originals = [
        p.detach() for p in model.parameters() if p.is_cpu and p.dtype == torch.float32 and not p.is_inference()
    ]
    originals += [matrix.T for matrix in originals if matrix.dim() == 2]
    for parameter in converted.parameters():
        parameter.data = next(filter(parameter.equal, originals), parameter.data)


def list_held_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers, and tensors kept as plain attributes."""
    for prefix, module in model.named_modules():
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, Tensor):
                yield f"{prefix}.{name}".lstrip("."), value
