"""A trace's tensors by role."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..convert import Part, PartsByRole, Recipe
from .head_norms import HeadNorms, pick_gains
from .records import Affine
from .stages import Stages, get_branch_scale

READERS = {"norm1": "qkv", "norm2": "up", "final_norm": "head"}  # of a norm that stands first


@dataclass(frozen=True)
class TracedRecipe(Recipe):
    head_norms: HeadNorms | None = None


def assign_roles(stages: Stages, recipe: TracedRecipe, positions: Tensor) -> PartsByRole:
    switches = recipe.switches
    width = stages.table.size(1)
    parts: PartsByRole = {(None, "tok"): Part(stages.table), (None, "head"): stages.head.join()}
    if recipe.embedding_norm:
        parts[None, "embedding_norm"] = Part(*unpack_affine(stages.embedding_affine, width))
    if switches["positions"] == "learned":
        parts[None, "pos"] = Part(positions)
    for n, block in enumerate(stages.blocks):
        for role in ("qkv", "out", "up", "down"):
            part = block[role].join() if role in block else Part(torch.eye(width))
            parts[n, role] = part._replace(scale=get_branch_scale(block, role)) if role in ("out", "down") else part
        if recipe.head_norms:
            gains = pick_gains(block["qkv"], recipe.head_norms.gains, recipe.heads.head_size)
            parts[n, "q_norm"], parts[n, "k_norm"] = map(Part, gains)

    for (place, role), affine in place_affines(stages, switches["norm_first"]).items():
        kind = switches["final_norm" if place is None else "norm"]
        if kind == "none":
            continue
        gain, bias = unpack_affine(affine, width)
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
                affines = [affine for affine in stage[0].affines if affine is not stages.embedding_affine]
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
