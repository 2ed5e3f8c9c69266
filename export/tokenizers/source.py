"""An author's own tokenizer, called in whichever way it wants, and the data that lies within its reach."""

import functools
import inspect
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .check import attempt

LIBRARY_MARKS = ("backend_tokenizer", "to_str", "_mergeable_ranks", "serialized_model_proto")
ROLE_ATTRIBUTE = re.compile(r"_?(bos|sos|eos|eot|pad|unk)(_token)?(_id|_idx|_index)?", re.IGNORECASE)
ROLES = {"sos": "bos", "eot": "eos"}


class Source:
    def __init__(self, encode: Callable[..., Any], decode: Callable[..., Any] | None, rows: int) -> None:
        self.rows = rows
        self.their_encode = encode
        self.their_decode = decode
        self.switches = {name: False for name, p in parameters(encode).items() if is_required_switch(name, p)}
        self.encode = functools.cache(self.call_encode)
        self.held = list(list_reachable([encode, decode]))
        forms: list[Callable[[list[int]], Any]] = [
            list,
            torch.tensor,
            lambda ids: [ids],
            lambda ids: torch.tensor([ids]),
        ]
        for self.form in forms:
            if any(self.decode([i, i]) for i in range(0, rows, max(1, rows // 16))):
                break

    def call_encode(self, text: str, **switches: bool) -> list[int]:
        """It may take a batch of texts, or return a batch, a tensor or an object with the ids in it."""
        encode = functools.partial(self.their_encode, **self.switches | switches)
        rows: Any = attempt(lambda text: as_rows(encode(text)), text)
        if rows is None or len(rows) > 1:
            batch = attempt(lambda text: as_rows(encode([text]), is_batch=True), text)
            rows = batch if batch and len(batch) == 1 else as_rows(encode(text))
        return [int(i) for row in rows for i in row]

    def decode(self, ids: list[int]) -> str | None:
        """None where it fails."""
        try:
            text = self.their_decode(self.form(ids))  # type: ignore[misc]
            return text.decode(errors="replace") if isinstance(text, bytes) else "".join(text)
        except Exception:  # the author's code may fail in any way
            return None

    def frame(self, sample: str) -> tuple[list[int], list[int]]:
        """The ids that it puts before and after every text."""
        around = attempt(self.encode, "") or []
        ids = attempt(self.encode, sample) or []
        for n in reversed(range(len(around) + 1)):
            if len(ids) > len(around) and ids[:n] + ids[len(ids) - len(around) + n :] == around:
                return around[:n], around[n:]
        return [], []

    def declared(self, sample: str) -> dict[str, int | str]:
        """Tokens or ids by their role, as in `eos_token`: from its attributes, and from what `eos=True` appends."""
        owner = getattr(self.their_encode, "__self__", None)
        found: dict[str, int | str] = {}
        for name in dir(owner):
            if role := ROLE_ATTRIBUTE.fullmatch(name):
                for value in attempt(lambda name: [getattr(owner, name)], name) or ():
                    if type(value) in (int, str):
                        found[f"{ROLES.get(role[1].lower(), role[1].lower())}_token"] = value
        plain = attempt(self.encode, sample) or []
        for name, (word, place) in itertools.product(parameters(self.their_encode), [("bos", 0), ("eos", -1)]):
            switch: Any = {name: True}
            ids = attempt(functools.partial(self.call_encode, **switch), sample) if word in name else None
            if ids and len(ids) == len(plain) + 1:
                found[f"{word}_token"] = ids[place]
        return found


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # one written in C may have no signature
        return {}


def is_required_switch(name: str, parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and bool(re.search("bos|eos|special", name))


def as_rows(result: Any, is_batch: bool = False) -> Any:
    result = result["input_ids"] if isinstance(result, Mapping) else getattr(result, "ids", result)
    items = result.tolist() if hasattr(result, "tolist") else list(result)
    items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    if items and isinstance(items[0], list | tuple):
        return items
    return [] if is_batch else [items]


def is_a_library(value: Any) -> bool:
    return not isinstance(value, type) and any(
        hasattr(type(value), mark) or mark in getattr(value, "__dict__", ()) for mark in LIBRARY_MARKS
    )


def list_reachable(roots: list[Any]) -> Iterator[Any]:
    """What these functions can see: attributes, closures, globals and constants. These are hints, whatever their names;
    only what the functions do decides."""
    queue = [(root, 0) for root in roots]
    seen: set[int] = set()
    for value, depth in queue:
        if id(value) not in seen and len(seen) < 5000:
            seen.add(id(value))
            yield value
            if depth < 6:
                queue += [(part, depth + 1) for part in list_parts(value)]


def list_parts(value: Any) -> list[Any]:
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.CodeType):
        return list(value.co_consts)
    package = str(getattr(value, "__module__", None) or "builtins").partition(".")[0]
    if is_a_library(value) or package in {*sys.stdlib_module_names, "torch", "numpy", "regex"} - {"types"}:
        return []
    if isinstance(value, types.FunctionType):
        codes = [value.__code__, *filter(inspect.iscode, value.__code__.co_consts)]
        names = [name for code in codes for name in code.co_names if name in value.__globals__]
        cells = [item for cell in value.__closure__ or () for item in attempt(lambda c: [c.cell_contents], cell) or ()]  # type: ignore
        return [*cells, *map(value.__globals__.get, names), *(value.__defaults__ or ()), value.__code__]
    classes = () if isinstance(value, type) else type(value).__mro__[:-1]
    return [part for holder in (value, *classes) for part in getattr(holder, "__dict__", {}).values()]
