"""What a live model says about ending and sampling its texts."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from modeling_tinyllm import as_list

from ..checkpoint.layouts import LAYOUTS
from ..ends import Declared
from ..generation import pick_sampling_defaults


def find_declared_ends(network: nn.Module) -> Declared:
    holders = [network, *(getattr(network, name, None) for name in ("config", "cfg", "generation_config"))]
    ids = []
    for holder in holders:
        for name in ("eos_token_id", "eos_id"):
            ids += as_list(holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None))
    parts = {f"{name}." for name, _ in network.named_children()}
    layouts = [layout for layout in LAYOUTS if parts >= set(layout.outer.values())]
    return Declared(ids, any(layout.ends_at_bos for layout in layouts))


def find_generation_settings(network: nn.Module) -> dict[str, Any]:
    config = getattr(network, "generation_config", None)
    settings = config.to_diff_dict() if config is not None and hasattr(config, "to_diff_dict") else {}
    return settings if pick_sampling_defaults(settings) else {}
