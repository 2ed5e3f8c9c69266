"""A device other than the CPU, for a machine that has none: torch's spare backend, run by the CPU's kernels.

Like a GPU, it refuses tensors and generators of another device. Like MPS, it has `linear` as one kernel and no float64.
Like CUDA, it never recovers from an index that is out of range. A backend stays for good, so use a process of its own.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
RANDOM = torch.Generator()
LIBRARIES = []  # a kernel lasts as long as its library
BAD_INDICES = []


class Spare:
    """torch.spare, as torch.cuda."""

    def __getattr__(self, name):
        answers = {"is_available": True, "is_initialized": True, "_is_in_bad_fork": False, "current_device": 0}
        answers |= {"device_count": 1, "get_amp_supported_dtype": [torch.float16, torch.bfloat16]}
        if name not in answers:
            raise AttributeError(name)
        return lambda: answers[name]

    def manual_seed_all(self, seed):
        RANDOM.manual_seed(seed)

    def get_rng_state(self, device=None):
        return RANDOM.get_state()

    def set_rng_state(self, state, device=None):
        RANDOM.set_state(state)


def relabel(source, device, into=None):
    """The same memory, as a tensor of this device."""
    if into is None and device == "cpu":
        into = torch.empty(0, dtype=source.dtype, device="cpu")
        if not source.numel():  # a kernel may want to resize it
            return into.resize_(source.shape)
    elif into is None:
        if source.dtype == torch.float64:
            raise TypeError("the spare device has no float64")
        into = torch._C._acc.create_empty_tensor((0,), source.dtype)
    bytes_ = source.untyped_storage()
    labelled = torch._C._construct_storage_from_data_pointer(bytes_.data_ptr(), torch.device(device), bytes_.nbytes())
    labelled.keeps_alive = bytes_
    layout = (source.storage_offset(), source.shape, source.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, into, labelled, *layout)


def refuse_strangers(op, args, kwargs):
    indexes = op.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
    for value in tree_leaves((args[:1] + args[2:] if indexes else args, kwargs)):
        if isinstance(value, torch.Generator) or (isinstance(value, torch.Tensor) and value.is_cpu and value.dim()):
            raise RuntimeError(f"{op} was given a {type(value).__name__} of the CPU beside the spare device's")
    if BAD_INDICES:
        raise RuntimeError(f"the device is dead since {BAD_INDICES[0]}")


def kernel(op, *args, **kwargs):
    refuse_strangers(op, args, kwargs)
    twins = []

    def lower(value, declared=""):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            twins.append((relabel(value, "cpu"), value))
            return twins[-1][0]
        if declared == "Tensor" and isinstance(value, int | float):
            return torch.tensor(value, dtype=torch.float64 if type(value) is float else None, device="cpu")
        if isinstance(value, list | tuple):
            return [lower(item) for item in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def lift(value):
        for twin, given in twins:
            if value is twin:
                return given if given.shape == twin.shape else relabel(twin, "spare:0", given)
        return relabel(value, "spare:0") if isinstance(value, torch.Tensor) else value

    schema = op._schema.arguments
    with torch._C.DisableTorchFunction():
        args = [lower(value, str(argument.type)) for value, argument in zip(args, schema, strict=False)]
        kwargs = {name: lower(value) for name, value in kwargs.items()}
        kwargs |= {argument.name: RANDOM for argument in schema if argument.name == "generator" and argument.kwarg_only}
        try:
            return tree_map(lift, op(*args, **kwargs))
        except IndexError as error:
            BAD_INDICES.append(error)
            raise


def copy(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        torch.Tensor.copy_(*(t if t.is_cpu else relabel(t, "cpu") for t in (target, source)))
    return target


def resize(tensor, size, memory_format=None):
    with torch._C.DisableTorchFunction():
        return relabel(relabel(tensor, "cpu").clone().resize_(size), "spare:0", tensor)


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("spare", Spare())
    LIBRARIES[:] = [torch.library.Library(space, "IMPL") for space in ("_", "aten")]
    LIBRARIES[0].fallback(kernel, "PrivateUse1")
    kernels = {"_copy_from": copy, "resize_": resize}
    for name in ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"):
        kernels[name] = lambda *args, name=name: getattr(aten, name).default.redispatch(ON_CPU, *args)
    for op in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.native_layer_norm.default,
        aten.linear.default,
    ):
        kernels[op] = lambda *args, op=op, **kwargs: kernel(op, *args, **kwargs)
    for op, function in kernels.items():
        LIBRARIES[1].impl(op, function, "PrivateUse1")
    return torch.device("spare", 0)
