"""A checkpoint's settings, with each way of recording an activation turned into our name for it."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from modeling_tinyllm import ACTIVATIONS, Record, Sources, find_near_misses, find_settings, is_key_of, walk_dicts

from .plain import Fields

UNREADABLE = "unreadable"  # a setting that holds an activation of which no name can be made
ALIASES = dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "newgelu", "newgeluactivation"), "gelu_tanh")
ALIASES |= {"swish": "silu", "swiglu": "silu"}
TORCH_ACTIVATIONS = {name.lower() for name in nn.modules.activation.__all__} - {"multiheadattention", "softmax"}


def read_settings(content: Any) -> Sources:
    sources: Sources = {}
    for where, found in find_settings(content).items():
        settings: dict[str, Any] = Record() if isinstance(found, Record) else {}
        sources[where] = settings
        for key, value in found.items():
            if value is not None and value is not False and is_activation_key(key):
                name = name_activation(value)
                if name is None and isinstance(value, str) and re.fullmatch(r"\w*(lu|tanh)\w*", value.lower()):
                    name = value  # one that we lack, such as quick_gelu
                if name or value is not True or not find_near_misses({"": {key: key}}):  # log_activation=True is none
                    settings[key if name else UNREADABLE] = name or key
            elif not isinstance(value, dict | list) or key in ("eos_token_id", "layer_types"):
                settings[key] = value
    for where, value in list_nameless_values(content):
        if name := name_activation(value):
            sources[f"{where}, a namedtuple or the like"] = {"activation": name}
    return sources


def is_activation_key(key: str) -> bool:
    return is_key_of("activation", key) or bool(find_near_misses({"": {key: key}}))


def list_nameless_values(content: Any) -> Iterator[tuple[str, Any]]:
    """The values of objects whose field names are not in the pickle."""
    for path, place in walk_dicts(content):
        if isinstance(place, Fields) and len(place) > 1 and "partial" not in place.kind:
            where = ".".join(map(str, path))
            yield from ((f"{where}[{key}]", value) for key, value in place.items() if isinstance(key, int))


def name_activation(value: Any) -> str | None:
    """From a string, an Enum, a function, a class, a module, a partial or a dict that names one. None if unknown."""
    names = {ALIASES.get(word, word) for word in list_words(value, set())}
    names = {name for name in names if name in ACTIVATIONS or name.replace("_", "") in TORCH_ACTIVATIONS}
    if names == {"gelu", "tanh"}:
        return "gelu_tanh"
    return names.pop() if len(names) == 1 else None


def list_words(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, Fields):
        yield from list_words(value.kind, seen)
    if isinstance(value, str):
        yield re.sub(r"\(\)$", "", value).rpartition(".")[2].lower()
    elif isinstance(value, dict | list) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from list_words(item, seen)
