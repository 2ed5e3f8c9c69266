"""Run someone's model in float32 and eval mode, and give it back exactly as it was."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

TORCHS_OWN = set(vars(nn.Module()))


def unwrap(model: nn.Module) -> nn.Module:
    """The network inside DDP, torch.compile, or a training module that has no forward of its own."""
    children = [child for child in model.children() if any(True for _ in child.parameters())]
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    is_wrapper = isinstance(model, wrappers) or "_orig_mod" in model._modules
    has_no_forward = type(model).forward.__module__.startswith(("torch.nn.modules.module", "lightning", "pytorch_lig"))
    if is_wrapper or (has_no_forward and len(children) == 1):
        return unwrap(children[0])
    return model


def in_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor.detach()


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Inside, the model's parameters are stand-ins whose `data` may be replaced. Its own tensors are never written."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("the model has weights on the meta device: load them first")
    saved = [(m, dict(vars(m)), dict(m._parameters), dict(m._buffers), dict(m._modules)) for m in model.modules()]
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            stand_ins = {p: nn.Parameter(in_float32(p), requires_grad=False) for p in model.parameters()}
            for module in model.modules():
                module.training = False
                module._parameters.update({k: stand_ins[p] for k, p in module._parameters.items() if p is not None})
                for holder in (module._buffers, vars(module)):  # a forward pass may write into these
                    holder.update({k: in_float32(t).clone() for k, t in holder.items() if isinstance(t, Tensor)})
                own = {k: v for k, v in vars(module).items() if type(v) in (list, dict) and k not in TORCHS_OWN}
                vars(module).update({name: container.copy() for name, container in own.items()})
            yield
        finally:
            for module, *contents in saved:
                holders: list[Any] = [vars(module), module._parameters, module._buffers, module._modules]
                for holder, content in zip(holders, contents, strict=True):
                    holder.clear()
                    holder.update(content)
