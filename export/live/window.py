"""Find how many tokens a model was trained to take at once. Logits cannot show it: past it they agree, and are junk."""

import bisect
import contextlib
import inspect
import io
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .author import Author
from .borrow import list_held_tensors
from .refusal import ForwardFails
from .trace import Done, Probe, Trace, address

WINDOW_NAMES = re.compile(
    r"(max_?|train_)?(block|context|ctx|seq|sequence)_?(len|length|size|window|window_size)"
    r"|n_?(ctx|context|positions)|max_(context|ctx|seq|pos|positions?|position_embeddings)|bptt"
)
VAGUE_NAMES = re.compile(r"max_?(len|length|tokens)|(window|input)_(len|length)|window(_size)?|context|ctx|num_steps|t")
SETTINGS = re.compile(r"(?!.*(generation|quant|_parameters))\w*(conf|cfg|arg|param|hp|opt|setting|model)\w*", re.I)
TUTORIALS_TABLE = 5000  # copied along with torch's PositionalEncoding, and never a length that was trained
LONGEST = 8192  # the proof runs a full window


class Length(NamedTuple):
    value: int
    source: str
    only_bounds: bool = False
    may_grow: bool = False  # it may be a cache's, and follow the longest input so far
    is_a_table: bool = False
    may_be_a_reach: bool = False  # of local attention, which is called a window too


def list_named_lengths(model: nn.Module) -> list[Length]:
    """What the model, its parts and their configs state. A vague name gives way to a plain one, and most only bound."""
    plain: list[Length] = []
    vague: list[Length] = []
    total = sum(p.numel() for p in model.parameters())
    for prefix, module in model.named_modules():
        is_a_part = 2 * sum(p.numel() for p in module.parameters()) <= total
        for path, value in list_stated_numbers(module, depth=2):
            name = path[-1].lower().lstrip("_")
            is_vague = not WINDOW_NAMES.fullmatch(name) or (is_a_part and len(path) == 1 and name.startswith("max"))
            source = "its " + ".".join([prefix, *path]).lstrip(".")
            only_bounds = is_vague and name not in ("context", "ctx")
            length = Length(value, source, only_bounds, may_grow=len(path) == 1, may_be_a_reach="window" in name)
            (vague if is_vague else plain).append(length)
    return plain or vague


def list_stated_numbers(holder: Any, depth: int) -> Iterator[tuple[list[str], int]]:
    held = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
    for name in list(holder) if isinstance(holder, Mapping) else dir(holder):
        if not isinstance(name, str) or name.startswith("__"):
            continue
        is_a_length = any(names.fullmatch(name.lower().lstrip("_")) for names in (WINDOW_NAMES, VAGUE_NAMES))
        is_a_config = SETTINGS.fullmatch(name) or (len(name) < 3 and name in held)
        if not is_a_length and not (depth and is_a_config):
            continue
        try:
            value = holder[name] if isinstance(holder, Mapping) else getattr(holder, name)
            if is_a_length and operator.index(value) > 2:
                yield [name], operator.index(value)
        except Exception:  # it is no integer, or a property that fails
            continue
        is_only_defaults = isinstance(value, type) and name not in held  # as transformers' config_class
        if not (
            is_a_length or is_only_defaults or isinstance(value, nn.Module | Tensor | str) or inspect.isroutine(value)
        ):
            yield from (([name, *path], number) for path, number in list_stated_numbers(value, depth - 1))


def list_table_lengths(model: nn.Module, trace: Trace, T: int) -> list[Length]:
    """The tables that it reads by position. A computed one is often made far too long, and a mask sized to match."""
    tables: list[Length] = []
    masks: list[Length] = []
    for name, tensor in list_held_tensors(model):
        table = tensor.squeeze()
        if address(tensor) in trace.used - trace.learned and table.dim() > 1 and len(table) >= T:
            is_learned = isinstance(tensor, nn.Parameter) and not is_sinusoids(table)
            length = Length(
                len(table), f"the length of {name}", not is_learned, may_grow=not is_learned, is_a_table=True
            )
            is_a_mask = not is_learned and not table.is_complex() and len(table[:2].cpu().unique()) <= 2
            (masks if is_a_mask else tables).append(length)
    bounds = {length.value for length in (*tables, *list_named_lengths(model)) if length.only_bounds}
    return tables + [mask._replace(only_bounds=mask.value in bounds) for mask in masks]


def is_sinusoids(table: Tensor) -> bool:
    """At position 0 each sine is 0 and each cosine 1, at whatever scale."""
    values = table[0].cpu().round(decimals=4).unique().tolist()
    return len(values) == 2 and 0 in values


def count_tokens_read(author: Author, length: int, until: Callable[[Trace], bool]) -> int:
    """How many of so many tokens reach the first block: 0 if forward fails."""
    try:
        linears = author.trace(torch.ones(length, dtype=torch.int64), Probe(until=until)).linears
    except ForwardFails:
        return 0
    return len(linears[0].input) if linears else 0


def takes(author: Author, length: int) -> bool:
    return count_tokens_read(author, length, lambda trace: trace.branch is not None) == length


def find_longest_taken(author: Author, limit: int) -> int:
    if takes(author, limit):
        return limit
    return bisect.bisect_left(range(1, limit), True, key=lambda length: not takes(author, length))


def find_crop(author: Author, length: int) -> list[Length]:
    read = count_tokens_read(author, length, lambda trace: bool(trace.linears))
    return [Length(read, f"the length that {author.how} crops to")] if 2 < read < length - 1 else []


class FirstLookup(torch.overrides.TorchFunctionMode):
    length = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding:
            self.length = args[0].numel()
            raise Done
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def silence() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def find_generating_methods(network: nn.Module) -> dict[str, Any]:
    found = {name: getattr(type(network), name) for name in dir(type(network)) if re.match("generat|sample", name)}
    found = {name: function for name, function in found.items() if inspect.isfunction(function)}
    return {name: f for name, f in found.items() if not f.__module__.startswith(("transformers.", "peft."))}


def find_generation_crops(network: nn.Module, default_device: torch.device) -> list[Length]:
    """What the model's own `generate` and the like crop a long prompt to. They are stopped at the first layer."""
    crops = []
    ids = torch.ones(1, LONGEST + 2, dtype=torch.int64, device=next(network.parameters()).device)
    for (name, method), prompt in itertools.product(find_generating_methods(network).items(), (ids, ids[0].tolist())):
        others = [p for p in inspect.signature(method).parameters.values() if "*" not in str(p)][2:]
        ones = {p.name: 1 for p in others if p.default is p.empty}
        lookup = FirstLookup()
        with silence(), default_device, contextlib.suppress(Exception, Done), lookup:
            next(iter(method(network, prompt, **ones)))  # it may be a generator
        if 2 < lookup.length <= LONGEST:
            crops.append(Length(lookup.length, f"the length that {name} crops to"))
    return crops


def find_window(
    model: nn.Module, author: Author, trace: Trace, crops: list[Length], is_local: Callable[[int], bool]
) -> Length:
    """The smallest length that is stated or cropped to, unless something that only bounds is smaller still."""

    def measure() -> list[Length]:
        return list_named_lengths(model) + list_table_lengths(author.model, trace, len(trace.linears[0].input))

    def holds(length: Length) -> bool:
        if length.value > LONGEST:
            return True
        if length.only_bounds and length.may_be_a_reach and is_local(length.value):
            return False
        if not (length.may_grow and takes(author, length.value + 1)):
            return True
        return not length.is_a_table and length in measure()

    lengths = sorted(measure())
    while lengths and not holds(lengths[0]):
        del lengths[0]
    crops = [crop for crop in crops if crop.value + 1 not in {length.value for length in lengths}]  # room for a token
    crops += find_crop(author, min(LONGEST, lengths[0].value if lengths else LONGEST) + 2)
    lengths = [own._replace(only_bounds=own.only_bounds or own.value == TUTORIALS_TABLE) for own in lengths + crops]
    advice = "pass block_size=N, the length that it was trained on"
    if not lengths:
        raise ValueError(f"the model does not state its window: {advice}")
    window = min(lengths, key=lambda length: (length.value, length.only_bounds))
    if window.only_bounds:
        raise ValueError(f"{window.source}, {window.value:,}, only bounds the model's window: {advice}")
    if window.value > LONGEST:
        raise ValueError(
            f"{window.source} is {window.value:,}, too long to prove: pass block_size=N, up to {LONGEST:,}"
        )
    if (taken := find_longest_taken(author, window.value)) < window.value:  # as when positions have an offset
        return Length(taken, "the most that forward takes")
    return window
