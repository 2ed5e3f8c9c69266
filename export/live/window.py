"""Find how many tokens a model was trained to take at once. Logits cannot show it: past it they agree, and are junk."""

import bisect
import contextlib
import inspect
import io
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .author import Author
from .borrow import held_tensors
from .trace import Probe, Trace, address

WINDOW_NAMES = re.compile(
    r"(max_?|train_)?(block_?size|(context|ctx|seq|sequence)_?(len|length|size|window)|context|ctx)"
    r"|n_?(ctx|positions)|max_(seq|positions|position_embeddings)|bptt|window(_size)?|max_?len(gth)?"
)
SETTINGS = re.compile(r"(?!.*(generation|quant|_parameters))\w*(conf|cfg|arg|param|hp|opt|setting|model)\w*", re.I)
TUTORIALS_TABLE = 5000  # copied along with torch's PositionalEncoding, and never a length that was trained
LONGEST = 8192  # the proof runs a full window


class Length(NamedTuple):
    value: int
    source: str
    only_bounds: bool = False
    may_grow: bool = False  # it may be a cache's, and follow the longest input so far


def named_lengths(model: nn.Module) -> list[Length]:
    """What the model, its parts and their configs state."""
    found = {}
    total = sum(p.numel() for p in model.parameters())
    for prefix, module in model.named_modules():
        is_a_part = 2 * sum(p.numel() for p in module.parameters()) <= total
        for name, value in stated_numbers(module, depth=2):
            last = name.rpartition(".")[2].lower()
            is_own = "." not in name
            only_bounds = last.replace("_", "").startswith("max" if is_a_part and is_own else "maxlen")
            found[prefix, name] = Length(value, "its " + f"{prefix}.{name}".lstrip("."), only_bounds, is_own)
    return list(found.values())


def stated_numbers(holder: Any, depth: int) -> Iterator[tuple[str, int]]:
    for name in list(holder) if isinstance(holder, Mapping) else dir(holder):
        if not isinstance(name, str) or name.startswith("__"):
            continue
        is_a_window = WINDOW_NAMES.fullmatch(name.lower().lstrip("_"))
        if not is_a_window and not (depth and SETTINGS.fullmatch(name)):
            continue
        try:
            value = holder[name] if isinstance(holder, Mapping) else getattr(holder, name)
        except Exception:  # a property may fail in any way
            continue
        if is_a_window and isinstance(value, numbers.Integral) and int(value) > 2:
            yield name, int(value)
        elif not isinstance(value, nn.Module | Tensor | str) and not inspect.isroutine(value) and depth:
            yield from ((f"{name}.{inner}", number) for inner, number in stated_numbers(value, depth - 1))


def table_lengths(model: nn.Module, trace: Trace, T: int) -> list[Length]:
    """The tables that it reads by position. A computed one is often made far too long, and a mask sized to match."""
    tables: list[Length] = []
    masks: list[Length] = []
    for name, tensor in held_tensors(model):
        table = tensor.squeeze()
        if address(tensor) in trace.used - trace.learned and table.dim() > 1 and len(table) >= T:
            is_learned = isinstance(tensor, nn.Parameter) and not is_sinusoids(table)
            length = Length(len(table), f"the length of {name}", not is_learned, may_grow=not is_learned)
            is_a_mask = not is_learned and not table.is_complex() and len(table[:2].unique()) <= 2
            (masks if is_a_mask else tables).append(length)
    bounds = {length.value for length in (*tables, *named_lengths(model)) if length.only_bounds}
    return tables + [mask._replace(only_bounds=mask.value in bounds) for mask in masks]


def is_sinusoids(table: Tensor) -> bool:
    return table[0].round(decimals=4).abs().unique().tolist() == [0, 1]


def tokens_read(author: Author, length: int, until: Callable[[Trace], bool]) -> int:
    """How many of so many tokens reach the first block: 0 if forward fails."""
    try:
        linears = author.trace(torch.ones(length, dtype=torch.int64), Probe(until=until)).linears
    except Exception:  # the author's code may fail in any way
        return 0
    return len(linears[0].input) if linears else 0


def takes(author: Author, length: int) -> bool:
    return tokens_read(author, length, lambda trace: trace.branch is not None) == length


def longest_taken(author: Author, limit: int) -> int:
    if takes(author, limit):
        return limit
    return bisect.bisect_left(range(1, limit), True, key=lambda length: not takes(author, length))


def cropped_length(author: Author, length: int) -> list[Length]:
    read = tokens_read(author, length, lambda trace: bool(trace.linears))
    return [Length(read, f"the length that {author.how} crops to")] if 2 < read < length - 1 else []


def generation_crop(network: nn.Module, default_device: torch.device) -> list[Length]:
    """What the model's own `generate` crops a long prompt to. It is stopped at the first layer."""
    generate = getattr(network, "generate", None)
    if not inspect.ismethod(generate) or generate.__module__.startswith(("transformers.", "peft.")):
        return []
    parameters = list(inspect.signature(generate).parameters.values())[1:]
    ones = [1 for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return cropped_length(
            Author(network, lambda ids: generate(ids, *ones), "generate", default_device), LONGEST + 2
        )


def find_window(
    model: nn.Module, author: Author, trace: Trace, crops: list[Length], is_local: Callable[[int], bool]
) -> Length:
    """The smallest length that is stated or cropped to, unless something that only bounds is smaller still."""

    def measure() -> list[Length]:
        return named_lengths(model) + table_lengths(author.model, trace, len(trace.linears[0].input))

    def holds(length: Length) -> bool:
        if length.value > LONGEST:
            return True
        if length.source.endswith(("window", "window_size")) and is_local(length.value):
            return False
        is_a_table = length.source.startswith("the length")
        return not (length.may_grow and takes(author, length.value + 1) and (is_a_table or length not in measure()))

    lengths = sorted(measure())
    while lengths and not holds(lengths[0]):
        del lengths[0]
    crops = [crop for crop in crops if crop.value + 1 not in {length.value for length in lengths}]  # room for a token
    crops += cropped_length(author, min(LONGEST, lengths[0].value if lengths else LONGEST) + 2)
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
    if (taken := longest_taken(author, window.value)) < window.value:  # as when positions have an offset
        return Length(taken, "the most that forward takes")
    return window
