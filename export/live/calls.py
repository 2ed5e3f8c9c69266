"""The ways in which a forward may want to be called."""

import inspect
import math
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


def usual_calls(model: nn.Module, default_device: torch.device) -> Iterator[Author]:
    """The plainest first."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    others = [p for p in inspect.signature(model.forward).parameters.values() if p.kind in kinds][1:]
    masks = [p for p in others if "mask" in p.name and (p.default is p.empty or may_be_causal(model, p.name))][:1]
    others = [p for p in others if p not in masks]
    targets = [p.name for p in others if p.name.startswith(("target", "label", "y", "tgt"))][:1]
    with_targets: dict[str, tuple[str, Call]] = dict.fromkeys(targets, ("ones", torch.ones_like))
    required: dict[str, tuple[str, Call]] = {}
    for name in (p.name for p in others if p.default is p.empty):
        required[name] = with_targets.get(name, ("0", lambda ids: 0) if "pos" in name else ("ids", torch.clone))

    fillings = [required] if with_targets.keys() <= required.keys() else [required, required | with_targets]
    for mask in masks:
        with_masks = [filling | {mask.name: made} for made in MASKS.items() for filling in fillings]
        fillings = with_masks if mask.default is mask.empty else fillings + with_masks
    for is_time_first in (False, True):
        for filling in fillings:

            def call(ids: Tensor, filling: Any = filling, is_time_first: bool = is_time_first) -> Any:
                given = ids.T.contiguous() if is_time_first else ids
                made = {name: make(ids if "mask" in name else given) for name, (_, make) in filling.items()}
                return model(given, **made)

            arguments = "".join(f", {name}: {words}" for name, (words, _) in filling.items())
            how = f"forward({'ids.T' if is_time_first else 'ids'}{arguments})"
            yield Author(model, call, how, default_device, any(mask.name in filling for mask in masks))


def may_be_causal(model: nn.Module, mask: str) -> bool:
    """Whether an optional mask may be how the author makes the model causal, and not just a mask for padding."""
    holders = (model, getattr(model, "config", None))
    says_no = any(getattr(holder, name, None) is False for holder in holders for name in ("is_causal", "causal"))
    return not (says_no or "pad" in mask or type(model).forward.__module__.startswith("transformers."))
