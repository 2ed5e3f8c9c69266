"""Open a pickled checkpoint without running it: each object that it names is replaced by an inert stand-in."""

import contextlib
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from modeling_tinyllm import read_checkpoint

from ..options import name_option


class StandIn:
    """Takes whatever the real class or function would have been given, and only remembers it."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any) -> Any:
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


def make_stand_in(name: str, container: type | None = None) -> type:
    members: dict[str, Any] = {"__module__": "standin"}
    if container:
        members["__new__"] = lambda *args: container()
    return type(name, (StandIn,), members)


def open_inertly(path: Path, trust: bool) -> tuple[Any, list[str]]:
    """The checkpoint, and the names of the objects that were replaced.

    Torch says only one at a time what else it needs, so each such failure adds a stand-in and tries again.
    """
    stand_ins: dict[str, Any] = {}
    containers: set[str] = set()

    def get_attribute(owner: Any, attribute: str) -> Any:
        """A pickle reaches a nested class, a method or a function of torch's through getattr."""
        name = f"{getattr(owner, '__name__', 'object')}.{attribute}"
        return stand_ins.setdefault(name, make_stand_in(name))

    def add(name: str) -> None:
        stand_ins[name] = get_attribute if name == "builtins.getattr" else make_stand_in(name)

    with contextlib.suppress(Exception):  # it lists only zip files
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
            add(name)
    while True:
        allowed: list[Any] = [(stand_in, name) for name, stand_in in stand_ins.items()]
        try:
            with torch.serialization.safe_globals(allowed):
                return read_checkpoint(path, trust, name_option("trust_checkpoint", True)), sorted(stand_ins)
        except ValueError as error:
            cause = str(error.__cause__)
            unknown = re.search(r"GLOBAL ([\w.]+) was not", cause)
            unfilled = re.search(r"Can only (SETITEM|append|extend).*? got <class 'standin\.(.+?)'>", cause)
            if unknown:
                add(unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}")
            if unfilled and unfilled[2] not in containers:  # torch fills only real dicts and lists
                containers.add(unfilled[2])
                stand_ins[unfilled[2]] = make_stand_in(unfilled[2], OrderedDict if unfilled[1] == "SETITEM" else list)
            elif len(stand_ins) == len(allowed):
                raise
