"""A TinyLM taken apart by role, and put together again."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tinyllm import USUAL_EPSILONS, Config, TinyLM

from ...convert import INNER, OUTER, Heads, Part, PartsByRole, Recipe, make_model

READERS = {"norm1": "qkv", "norm2": "up", "final_norm": "head"}  # of each norm on the stream


def name_part(block: int | None, role: str) -> str:
    """How the names of its tensors start."""
    return OUTER[role] if block is None else f"blocks.layers.{block}.{INNER[role]}"


def take_parts(model: TinyLM) -> PartsByRole:
    state = dict(model.named_parameters(remove_duplicate=False))
    places: list[tuple[int | None, str]] = [(None, role) for role in OUTER]
    places += [(block, role) for block in range(model.config.n_layer) for role in INNER]
    names = {place: name_part(*place) for place in places}
    return {
        place: Part(state[name + "weight"], state.get(name + "bias"))
        for place, name in names.items()
        if name + "weight" in state
    }


def rebuild(model: TinyLM, parts: PartsByRole, **switches: Any) -> TinyLM:
    """Sizes follow the tensors. A norm that is left out has gains of 1, and a missing bias is 0."""
    old = model.config
    settings = vars(old) | {"vocab_size": len(parts[None, "tok"].weight)} | switches
    n_head = settings["n_head"]
    n_kv_head = settings["n_kv_head"] or n_head
    queries = torch.arange(n_head * old.d_head)
    keys = len(queries) + list_shared_rows(n_head, n_kv_head, old.d_head)
    heads = Heads(n_head, queries, keys, keys + n_kv_head * old.d_head)
    return make_model(parts, Recipe(heads, settings, qk_epsilon=get_epsilon(old, "rmsnorm")))


def list_shared_rows(n_head: int, n_kv_head: int, head_size: int) -> Tensor:
    """For each row of the queries, the row of the keys that it meets."""
    return torch.arange(n_kv_head * head_size).view(n_kv_head, -1).repeat_interleave(n_head // n_kv_head, 0).flatten()


def get_epsilon(config: Config, kind: str) -> float:
    return USUAL_EPSILONS[kind] if config.norm_eps is None else config.norm_eps


def change_parts(parts: PartsByRole, **changes: Callable[[Part], Part]) -> PartsByRole:
    """Each keyword is a role, and says what becomes of it in every block."""
    return {(block, role): changes[role](part) if role in changes else part for (block, role), part in parts.items()}


def change_outputs(change: Callable[[Tensor], Tensor]) -> Callable[[Part], Part]:
    """The same change to the rows of a matrix and to its bias."""
    return lambda part: Part(change(part.weight), None if part.bias is None else change(part.bias))


def change_weight(change: Callable[[Tensor], Tensor]) -> Callable[[Part], Part]:
    return lambda part: Part(change(part.weight), part.bias)


def pad_rows(tensor: Tensor, count: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(count - len(tensor), *tensor.shape[1:])])


def pad_columns(tensor: Tensor, count: int) -> Tensor:
    return F.pad(tensor, (0, count - tensor.size(-1)))


def has_bias(parts: PartsByRole, *roles: str) -> bool:
    return any(part.bias is not None and part.bias.any() for (_, role), part in parts.items() if role in roles)


def absorb_norm(norm: Part, reader: Part) -> Part:
    """The reader, with the norm's gain and bias."""
    bias = reader.bias
    if norm.bias is not None and norm.bias.any():
        bias = reader.weight @ norm.bias + (0 if bias is None else bias)
    return Part(reader.weight * norm.weight, bias)


def strip_norms(parts: PartsByRole) -> PartsByRole:
    """Without the norms before the branches and the head, whose readers take over their parameters."""
    stripped = {place: part for place, part in parts.items() if place[1] not in READERS}
    for block, role in parts.keys() - stripped.keys():
        stripped[block, READERS[role]] = absorb_norm(parts[block, role], parts[block, READERS[role]])
    return stripped


def make_idle_block(parts: PartsByRole, block: int) -> PartsByRole:
    """A block that adds nothing to the stream."""
    zero = change_outputs(torch.zeros_like)
    return {(block, role): zero(parts[0, role]) for role in ("qkv", "out", "up", "down")}
