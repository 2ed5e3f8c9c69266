"""A trace's tensors by role."""

from typing import Any

import torch
from torch import Tensor

from ..convert import Part, Parts, Recipe
from .stages import Stages, get_branch_scale
from .trace import Affine

READERS = {"norm1": "qkv", "norm2": "up", "final_norm": "head"}  # of a norm that stands first


def assign_roles(stages: Stages, recipe: Recipe, positions: Tensor) -> Parts:
    switches = recipe.switches
    rows = switches["vocab_size"]  # the logits may leave out the table's padding
    width = stages.table.size(1)
    head = stages.head.join()
    parts: Parts = {
        (None, "tok"): Part(stages.table[:rows]),
        (None, "head"): Part(head.weight[:rows], None if head.bias is None else head.bias[:rows]),
    }
    if switches["positions"] == "learned":
        parts[None, "pos"] = Part(positions)
    for n, block in enumerate(stages.blocks):
        for role in ("qkv", "out", "up", "down"):
            part = block[role].join() if role in block else Part(torch.eye(width))
            parts[n, role] = part._replace(scale=get_branch_scale(block, role)) if role in ("out", "down") else part

    affines = place_affines(stages, switches["norm_first"])
    norms: dict[tuple[int | None, str], str] = {
        (n, role): switches["norm"] for n in range(len(stages.blocks)) for role in ("norm1", "norm2")
    }
    if switches["final_norm"] != "none":
        norms[None, "final_norm"] = switches["final_norm"]
    for (place, role), kind in norms.items():
        gain, bias = unpack_affine(affines.get((place, role)), width)
        parts[place, role] = Part(gain, bias if kind == "layernorm" else None)
        if kind == "rmsnorm" and bias.any() and (switches["norm_first"] or place is None):
            reader = parts[place, READERS[role]]  # an RMSNorm has no bias, so it passes into the layer that reads it
            passed = reader.weight @ bias
            parts[place, READERS[role]] = reader._replace(bias=passed if reader.bias is None else reader.bias + passed)
    return {place: Part(*map(leave_inference_mode, part)) for place, part in parts.items()}


def leave_inference_mode(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def place_affines(stages: Stages, norm_first: bool) -> dict[tuple[int | None, str], Affine]:
    """Each norm's parameters, by its block and role. A norm without any is left out."""
    followers = [*(block["qkv"] for block in stages.blocks[1:]), stages.head]
    found: dict[tuple[int | None, str], Affine] = {}
    final = list(stages.head[0].affines)
    for n, (block, follower) in enumerate(zip(stages.blocks, followers, strict=True)):
        places = (block["qkv"], block["up"]) if norm_first else (block["up"], follower)
        for role, stage in zip(("norm1", "norm2"), places, strict=True):
            if stage is not stages.head:
                affines = stage[0].affines
            else:  # the last block's norm and the final one both stand here
                affines = [final.pop(0)] if final and block["up"][0].affines else []
            if affines:
                found[n, role] = affines[0]
    if final:
        found[None, "final_norm"] = final[0]
    return found


def unpack_affine(affine: Affine | None, width: int) -> tuple[Tensor, Tensor]:
    """Its gain and bias, which default to ones and zeros."""
    gain = torch.ones(width) if affine is None or affine.gain is None else affine.gain.cpu()
    bias = torch.zeros(width) if affine is None or affine.bias is None else affine.bias.cpu()
    return (gain, bias) if len(gain) == len(bias) == width else unpack_affine(None, width)
