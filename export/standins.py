"""Open a pickled checkpoint without running it: each object that it names is replaced by an inert stand-in."""

import contextlib
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from modeling_tinyllm import check_pickle_is_safe, read_checkpoint


class StandIn:
    """Takes whatever the real class or function would have been given, and only remembers it."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def stand_in_for(name: str, container: type | None = None) -> type:
    members: dict[str, Any] = {"__module__": "standin"}
    if container:
        members["__new__"] = lambda *args: container()
    return type(name, (StandIn,), members)


def attributes(value: Any) -> dict[Any, Any]:
    """The contents of a dict or of a replaced object, such as a Namespace or a dataclass."""
    value = value.state if isinstance(value, StandIn) else value
    return value if isinstance(value, dict) else {}


def plain_value(value: Any) -> Any:
    """A replaced NumPy integer as an int; anything else as it is."""
    match getattr(value, "args", None):
        case (StandIn(args=("i4" | "i8", *_)), bytes(raw)):
            return int.from_bytes(raw, "little", signed=True)
    return value


def is_module(value: Any) -> bool:
    return isinstance(value, StandIn) and "_modules" in attributes(value)


def open_inertly(path: Path, trust: bool) -> tuple[Any, list[str]]:
    """The checkpoint, and the names of the objects that were replaced."""
    check_pickle_is_safe(path, trust)
    names: list[str] = []
    with contextlib.suppress(Exception):  # an old torch cannot list them, and read_checkpoint explains a bad file
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    stand_ins = {name: stand_in_for(name) for name in names}
    while names:
        try:
            with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in stand_ins.items()]):
                return read_checkpoint(path, trust), names
        except ValueError as error:
            # Torch fills only real dicts and lists, and a name does not show that its class is one.
            found = re.search(r"Can only (\w+) .*? got <class 'standin\.(.+?)'>", str(error.__cause__))
            if not found:
                raise
            stand_ins[found[2]] = stand_in_for(found[2], OrderedDict if found[1].startswith("SETITEM") else list)
    return read_checkpoint(path, trust), names
