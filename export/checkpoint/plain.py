"""A checkpoint's stand-ins as the plain dicts and values that they stood for."""

import struct
from collections import OrderedDict
from typing import Any

from torch import Tensor

from modeling_tinyllm import walk_dicts

from .standins import StandIn

NUMPY_FORMATS = {"b1": "?", "f2": "e", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q"}
NUMPY_FORMATS |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}


class Fields(dict[Any, Any]):
    """An object's attributes, and what its class is called. A namedtuple's have numbers: pickles omit their names."""

    kind = ""


def make_plain(value: Any, done: dict[int, Any] | None = None) -> Any:
    done = {} if done is None else done  # objects may hold each other
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, type) and issubclass(value, StandIn):
        return make_fields(value.__name__)  # a class or a function
    if isinstance(value, list | tuple):
        items = done[id(value)] = []
        items += [make_plain(item, done) for item in value]
        return items
    result: Any
    if isinstance(value, dict):
        fields = value
        result = OrderedDict()
        if hasattr(value, "_metadata"):
            result._metadata = value._metadata
    elif isinstance(value, StandIn):
        fields = read_attributes(value)
        if (scalar := read_numpy_scalar(value)) is not None:
            return scalar
        for wrapped in ("_content", "_val"):  # OmegaConf's containers and nodes
            if wrapped in fields:
                return make_plain(fields[wrapped], done)
        if "_modules" in fields:
            return summarise_module(value)
        result = make_fields(type(value).__name__)
    else:
        return value
    done[id(value)] = result
    result.update((key, make_plain(item, done)) for key, item in fields.items())
    return result


def make_fields(kind: str) -> Fields:
    fields = Fields()
    fields.kind = kind
    return fields


def read_attributes(value: StandIn) -> dict[Any, Any]:
    state = value.state
    if isinstance(state, dict):
        return state.get("__dict__", state)  # pydantic nests them
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # __dict__ and __slots__
        return {**(state[0] or {}), **state[1]}
    return dict(enumerate(state if isinstance(state, list | tuple) else value.args))


def summarise_module(module: StandIn) -> Fields:
    """A pickled nn.Module, of which only an activation's setting matters."""
    fields = make_fields(type(module).__name__)
    fields["approximate"] = module.state.get("approximate")
    fields["has_parts"] = bool(module.state["_modules"])
    return fields


def read_numpy_scalar(value: StandIn) -> Any:
    match value.args:
        case (StandIn(args=(str(code), *_)), bytes(raw)) if type(value).__name__.endswith("multiarray.scalar"):
            if code.startswith("U"):
                return raw.decode("utf-32-le")
            if code in NUMPY_FORMATS:
                (number,) = struct.unpack("<" + NUMPY_FORMATS[code], raw)
                return float(f"{number:.6g}") if code in ("f2", "f4") else number  # 1e-5 stays 1e-5
    return None


def find_tensor_sets(content: Any) -> dict[str, dict[str, Tensor]]:
    """Each dict's tensors, by the keys that lead to it. Lists and numbered entries hold optimizers' state."""
    found = {}
    for path, place in walk_dicts(content):
        tensors = {key: value for key, value in place.items() if isinstance(key, str) and isinstance(value, Tensor)}
        if tensors and all(isinstance(key, str) for key in path):
            found[".".join(path)] = tensors
    return found
