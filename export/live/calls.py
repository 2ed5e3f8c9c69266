"""The ways in which a forward may want to be called."""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .author import Author, Call


def past(ids: Tensor) -> Tensor:
    return torch.ones(ids.size(1), ids.size(1), dtype=torch.bool, device=ids.device).tril()


MASKS: dict[str, Call] = {
    "a causal mask, true on the past": past,
    "a causal mask, true on the future": lambda ids: ~past(ids),
    "a causal mask of -inf": lambda ids: torch.where(past(ids), 0.0, -math.inf),
    "a causal mask of four dimensions": lambda ids: past(ids)[None, None],
    "ones": torch.ones_like,
}
POSITIONS: dict[str, Call] = {
    "0": lambda ids: 0,
    "0, 1, 2 and so on": lambda ids: torch.arange(ids.size(1), device=ids.device),
    "0, 1, 2 and so on in each row": lambda ids: torch.arange(ids.size(1), device=ids.device).expand_as(ids),
}
WAYS = MASKS | POSITIONS | {"zeros": torch.zeros_like}


def list_usual_calls(model: nn.Module, default_device: torch.device) -> Iterator[Author]:
    """The plainest first."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    others = [p for p in inspect.signature(model.forward).parameters.values() if p.kind in kinds][1:]
    masks = [p for p in others if "mask" in p.name and (p.default is p.empty or may_be_causal(model, p.name))][:1]
    others = [p for p in others if p not in masks]
    required = [p.name for p in others if p.default is p.empty]
    targets = [p.name for p in others if p.name.startswith(("target", "label", "y", "tgt"))][:1]
    places = [name for name in required if re.search("pos|offset|start", name)]
    plain = {name: "ones" for name in required if name not in places}

    choices = [plain] if set(targets) <= set(required) else [plain, plain | dict.fromkeys(targets, "ones")]
    if places:
        choices = [extras | dict.fromkeys(places, way) for way in POSITIONS for extras in choices]
    for mask in masks:
        with_masks = [extras | {mask.name: way} for way in MASKS for extras in choices]
        choices = with_masks if mask.default is mask.empty else choices + with_masks
    for is_time_first, extras in itertools.product((False, True), choices):
        arguments = "".join(f", {name}: {way}" for name, way in extras.items())
        yield Author(
            model,
            functools.partial(call, model, extras, is_time_first),
            f"forward({'ids.T' if is_time_first else 'ids'}{arguments})",
            default_device,
            arguments=frozenset(extras.items()),
            is_time_first=is_time_first,
            has_our_mask=any(mask.name in extras for mask in masks),
            has_position_0="0" in extras.values(),
            rival=functools.partial(call, model, extras | dict.fromkeys(plain, "zeros"), is_time_first)
            if plain
            else None,
        )


def call(model: nn.Module, extras: dict[str, str], is_time_first: bool, ids: Tensor) -> Any:
    given = ids.T.contiguous() if is_time_first else ids
    others = {name: WAYS[way](ids if "mask" in name or way in POSITIONS else given) for name, way in extras.items()}
    return model(given, **others)


def may_be_causal(model: nn.Module, mask: str) -> bool:
    """Whether an optional mask may be how the author makes the model causal, and not just a mask for padding."""
    holders = (model, getattr(model, "config", None))
    says_no = any(getattr(holder, name, None) is False for holder in holders for name in ("is_causal", "causal"))
    return not (says_no or "pad" in mask or type(model).forward.__module__.startswith("transformers."))
