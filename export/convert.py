"""From their tensors by role and a recipe to a TinyLM. Whatever folds into the weights is folded here."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tinyllm import USUAL_EPSILONS, TinyLM, assemble_model, infer_config

# How our tensors' names start, by role.
OUTER = {"tok": "tok.", "pos": "pos.", "final_norm": "blocks.norm.", "head": "head."}
INNER = {
    "norm1": "norm1.",
    "qkv": "self_attn.in_proj_",
    "q_norm": "self_attn.q_norm.",
    "k_norm": "self_attn.k_norm.",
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


PartsByRole = dict[tuple[int | None, str], Part]  # by the block's number, if it is in one, and the role


class Norm(NamedTuple):
    kind: str
    epsilon: float
    factor: float = 1.0  # on the gain: a hand-written norm may use the unbiased variance

    def apply(self, x: Tensor) -> Tensor:
        function: Any = F.layer_norm if self.kind == "layernorm" else F.rms_norm
        return function(x, x.shape[-1:], eps=self.epsilon) * self.factor


@dataclass(frozen=True)
class Heads:
    """`queries`, `keys` and `values` say which of their rows each head's channels are. Heads may share the last two."""

    n_head: int
    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float = 1.0  # of the scores, over TinyLM's own

    @property
    def head_size(self) -> int:
        return len(self.queries) // self.n_head

    @property
    def n_kv_head(self) -> int:
        """How many are stored: one for each run of heads that share them, if the runs are equally long."""
        rows = torch.cat([self.keys.view(self.n_head, -1), self.values.view(self.n_head, -1)], 1)
        _, runs = rows.unique_consecutive(dim=0, return_counts=True)
        return len(runs) if (runs == runs[0]).all() else self.n_head

    def arrange(self, theirs: Tensor, query_scale: float = 1, key_scale: float = 1) -> Tensor:
        """A matrix or a bias of theirs as ours."""
        keys, values = (own.view(self.n_kv_head, -1)[:, : self.head_size].flatten() for own in (self.keys, self.values))
        rows = torch.cat([self.queries, keys, values])
        if query_scale == key_scale == 1 and rows.equal(torch.arange(len(rows))):
            return theirs
        if len(theirs) != rows.max() + 1:
            raise ValueError(f"the queries, keys and values have {len(theirs)} rows, and their heads {rows.max() + 1}")
        ours = theirs[rows]
        if query_scale != 1 or key_scale != 1:
            ours = ours.float()
            ours[: len(self.queries)] *= query_scale
            ours[len(self.queries) : -len(values)] *= key_scale
        return ours

    def arrange_gain(self, theirs: Tensor) -> Tensor:
        """A head's channels in our order."""
        order = self.queries[: self.head_size].argsort().argsort()
        return theirs[order] if theirs.shape == order.shape else theirs


@dataclass(frozen=True)
class Recipe:
    heads: Heads
    switches: dict[str, Any]  # Config's fields, where shapes do not show them
    scales: dict[str, float] = field(default_factory=dict)  # by role, in every block. A norm's is on its gain alone
    gate_and_up: Tensor | None = None  # which of their rows each of ours is, in a gated MLP
    embedding_norm: Norm | None = None  # its parameters, if any, have the role "embedding_norm"
    qk_epsilon: float | None = None  # of the norm on queries and keys, if it is not the other norms'
    fills_biases: bool = True  # with zeros; otherwise a missing one is an error
    fills_gains: bool = True  # with ones, likewise


def make_model(parts: PartsByRole, recipe: Recipe) -> TinyLM:
    parts = fold_embedding_norm(parts, recipe)
    if recipe.fills_gains:
        parts = list_bare_norms(parts, recipe) | parts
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
    heads = recipe.heads
    sizes = {"n_head": heads.n_head, "n_kv_head": heads.n_kv_head, "head_size": heads.head_size}
    return assemble_model(TinyLM, state, infer_config(state, recipe.switches | sizes))


def fold_embedding_norm(parts: PartsByRole, recipe: Recipe) -> PartsByRole:
    """Where no positions are added first, it makes a new table. A tied head keeps the old one."""
    if not recipe.embedding_norm:
        return parts
    parts = dict(parts)
    table = parts[None, "tok"].weight
    gain, bias, _ = parts.pop((None, "embedding_norm"), Part(1))
    scale = recipe.scales.get("tok", 1)
    normed = recipe.embedding_norm.apply(table.float() * scale) * gain + (0 if bias is None else bias)
    parts[None, "tok"] = Part(normed, scale=1 / scale)  # it has had its scale
    parts.setdefault((None, "head"), Part(table))
    return parts


def list_bare_norms(parts: PartsByRole, recipe: Recipe) -> PartsByRole:
    width = parts[None, "tok"].weight.size(1)
    sizes = {"norm1": width, "norm2": width}
    if recipe.switches["qk_norm"]:
        sizes |= {"q_norm": recipe.heads.head_size, "k_norm": recipe.heads.head_size}
    blocks = [block for block, role in parts if role == "qkv"]
    norms: PartsByRole = {(block, role): Part(torch.ones(size)) for block in blocks for role, size in sizes.items()}
    if recipe.switches["final_norm"] != "none":
        norms[None, "final_norm"] = Part(torch.ones(width))
    return norms


def needs_bias(role: str, recipe: Recipe) -> bool:
    if role in ("norm1", "norm2", "final_norm"):
        return recipe.switches["final_norm" if role in OUTER else "norm"] == "layernorm"
    return role in ("qkv", "out", "up", "down")


def fold(tensor: Tensor, role: str, scale: Scale, recipe: Recipe) -> Tensor:
    heads = recipe.heads
    if role in ("tok", "head"):  # the logits may leave out the table's padding
        tensor = tensor[: recipe.switches.get("vocab_size")]
    elif role == "up" and recipe.gate_and_up is not None:
        tensor = tensor[recipe.gate_and_up]
    elif role == "qkv" and not recipe.switches["qk_norm"]:
        tensor = heads.arrange(tensor, heads.scale)
    elif role == "qkv":  # the norm takes any scale out again, so one can make up for another epsilon
        ours = recipe.switches["norm_eps"] or USUAL_EPSILONS["rmsnorm"]
        growth = (ours / (recipe.qk_epsilon or ours)) ** 0.5
        tensor = heads.arrange(tensor, growth, growth)
    elif role in ("q_norm", "k_norm"):
        tensor = heads.arrange_gain(tensor)
        scale = heads.scale if role == "q_norm" else 1
    if isinstance(scale, Tensor):
        return tensor * (scale[:, None] if tensor.dim() == 2 else scale)
    return tensor if scale == 1 else tensor * scale


def pair_halves(rows: Tensor, head_size: int) -> Tensor:
    """Queries or keys whose rotary pairs are neighbours, reordered so that the pairs lie half a head apart."""
    check_even(head_size)
    return rows.view(-1, head_size // 2, 2).transpose(1, 2).flatten()


def swap_halves(rows: Tensor, head_size: int) -> Tensor:
    """Queries or keys whose rotary pairs turn the other way, reordered so that they turn ours."""
    check_even(head_size)
    return rows.view(-1, 2, head_size // 2).flip(1).flatten()


def check_even(head_size: int) -> None:
    if head_size % 2:
        raise ValueError(f"rotary positions need an even head size, not {head_size}")
