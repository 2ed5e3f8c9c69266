"""From their tensors by role and a recipe to a TinyLM. Whatever folds into the weights is folded here."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling_tinyllm import TinyLM, assemble_model, infer_config

# How our tensors' names start, by role.
OUTER = {"tok": "tok.", "pos": "pos.", "final_norm": "blocks.norm.", "head": "head."}
INNER = {
    "norm1": "norm1.",
    "qkv": "self_attn.in_proj_",
    "out": "self_attn.out_proj.",
    "norm2": "norm2.",
    "up": "linear1.",
    "down": "linear2.",
}

Scale = float | Tensor  # a number, or one for each row


class Part(NamedTuple):
    """A table, a norm or a linear layer. Layers that read the same input are one."""

    weight: Any  # a linear layer's is (outputs, inputs), and a tied head may have none
    bias: Tensor | None = None
    scale: Scale = 1.0  # on its output


Parts = dict[tuple[int | None, str], Part]  # by the block's number, if it is in one, and the role


@dataclass(frozen=True)
class Heads:
    """`queries`, `keys` and `values` say which of their rows each of ours is."""

    n_head: int
    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float = 1.0  # of the scores, over TinyLM's own

    @property
    def head_size(self) -> int:
        return len(self.queries) // self.n_head

    def arrange(self, theirs: Tensor) -> Tensor:
        """A matrix or a bias of theirs as ours."""
        rows = torch.cat([self.queries, self.keys, self.values])
        if self.scale == 1 and rows.equal(torch.arange(len(rows))):
            return theirs
        if len(theirs) != rows.max() + 1:
            raise ValueError(f"one block has {len(theirs)} queries, keys and values, and the first {rows.max() + 1}")
        ours = theirs[rows]
        if self.scale != 1:
            ours = ours.float()
            ours[: len(self.queries)] *= self.scale
        return ours


@dataclass(frozen=True)
class Recipe:
    heads: Heads
    switches: dict[str, Any]  # Config's fields, where shapes do not show them
    scales: dict[str, float] = field(default_factory=dict)  # by role, in every block. A norm's is on its gain alone
    gate_and_up: Tensor | None = None  # which of their rows each of ours is, in a gated MLP
    fills_biases: bool = True  # with zeros; otherwise a missing one is an error


def make_model(parts: Parts, recipe: Recipe) -> TinyLM:
    state = {}
    for (block, role), part in parts.items():
        name = OUTER[role] if block is None else f"blocks.layers.{block}.{INNER[role]}"
        tensors = {"weight": part.weight, "bias": part.bias}
        if part.bias is None and recipe.fills_biases and needs_bias(role, recipe):
            tensors["bias"] = part.weight.new_zeros(part.weight.shape[:1])
        scale = part.scale * recipe.scales.get(role, 1)
        for end, tensor in tensors.items():
            if tensor is not None:
                state[name + end] = fold(tensor, role, 1 if end == "bias" and "norm" in role else scale, recipe)
    return assemble_model(TinyLM, state, infer_config(state, recipe.switches | {"n_head": recipe.heads.n_head}))


def needs_bias(role: str, recipe: Recipe) -> bool:
    if "norm" in role:
        return recipe.switches["final_norm" if role in OUTER else "norm"] == "layernorm"
    return role in INNER


def fold(tensor: Tensor, role: str, scale: Scale, recipe: Recipe) -> Tensor:
    if role == "qkv":
        tensor = recipe.heads.arrange(tensor)
    if role == "up" and recipe.gate_and_up is not None:
        tensor = tensor[recipe.gate_and_up]
    if isinstance(scale, Tensor):
        return tensor * (scale[:, None] if tensor.dim() == 2 else scale)
    return tensor if scale == 1 else tensor * scale


def pair_halves(rows: Tensor, head_size: int) -> Tensor:
    """Queries or keys whose rotary pairs are neighbours, reordered so that the pairs lie half a head apart."""
    if head_size % 2:
        raise ValueError(f"rotary positions need an even head size, not {head_size}")
    return rows.view(-1, head_size // 2, 2).transpose(1, 2).flatten()
