"""A checkpoint's settings, with each way of recording an activation turned into our name for it."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from modeling_tinyllm import ACTIVATIONS, find_settings, near_misses, settle

from .plain import Record

Sources = dict[str, dict[str, Any]]  # settings, by where they stand
UNREADABLE = "unreadable"  # a setting that holds an activation of which no name can be made
ALIASES = dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "newgelu", "newgeluactivation"), "gelu_tanh")
ALIASES |= {"swish": "silu", "swiglu": "silu"}
TORCH_ACTIVATIONS = {name.lower() for name in nn.modules.activation.__all__} - {"multiheadattention", "softmax"}


def read_settings(content: Any) -> Sources:
    sources: Sources = {}
    for where, found in find_settings(content).items():
        settings = sources[where] = {}
        for key, value in found.items():
            if value is not None and value is not False and is_activation_key(key):
                name = activation_name(value)
                if name is None and isinstance(value, str) and re.fullmatch(r"\w*(lu|tanh)\w*", value.lower()):
                    name = value  # one that we lack, such as quick_gelu
                if name or value is not True or not near_misses({"": {key: key}}):  # log_activation=True is none
                    settings[key if name else UNREADABLE] = name or key
            elif not isinstance(value, dict | list) or key == "eos_token_id":
                settings[key] = value
    for where, value in nameless_values(content, "", set()):
        if name := activation_name(value):
            sources[f"{where}, a namedtuple or the like"] = {"activation": name}
    return sources


def is_activation_key(key: str) -> bool:
    return settle("activation", {"": {key: key}})[0] is not None or bool(near_misses({"": {key: key}}))


def nameless_values(place: Any, where: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The values of objects whose field names are not in the pickle."""
    if isinstance(place, dict) and id(place) not in seen:
        seen.add(id(place))
        for key, value in place.items():
            if isinstance(place, Record) and isinstance(key, int) and len(place) > 1 and "partial" not in place.kind:
                yield f"{where}[{key}]", value
            yield from nameless_values(value, f"{where}.{key}".lstrip("."), seen)


def activation_name(value: Any) -> str | None:
    """From a string, an Enum, a function, a class, a module, a partial or a dict that names one. None if unknown."""
    names = {ALIASES.get(word, word) for word in words(value, set())}
    names = {name for name in names if name in ACTIVATIONS or name.replace("_", "") in TORCH_ACTIVATIONS}
    if names == {"gelu", "tanh"}:
        return "gelu_tanh"
    return names.pop() if len(names) == 1 else None


def words(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, Record):
        yield from words(value.kind, seen)
    if isinstance(value, str):
        yield re.sub(r"\(\)$", "", value).rpartition(".")[2].lower()
    elif isinstance(value, dict | list) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from words(item, seen)
