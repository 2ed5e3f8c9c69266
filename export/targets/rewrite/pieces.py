"""Where another runtime keeps each of our tensors."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from modeling_tinyllm import Config, TinyLM

from .parts import name_part, take_parts


class Piece(NamedTuple):
    """One tensor of theirs."""

    name: str
    ours: str
    rows: Tensor | slice


def list_rows(config: Config) -> dict[str, tuple[str, Tensor]]:
    """The layers that others keep apart, each with the role and the rows that it has here."""
    sizes = [count * config.d_head for count in config.head_counts]
    q, k, v = torch.arange(sum(sizes)).split(sizes)
    gate, gated = torch.arange(2 * config.d_ff).chunk(2)
    return {"q": ("qkv", q), "k": ("qkv", k), "v": ("qkv", v), "gate": ("up", gate), "gated": ("up", gated)}


def list_pieces(model: TinyLM, names: Mapping[str, str], rows: Mapping[str, tuple[str, Tensor]]) -> Iterator[Piece]:
    """`names` gives their name for each role or each key of `rows`, with {} for a block's number."""
    parts = take_parts(model)
    for key, name in names.items():
        role, chosen = rows.get(key, (key, slice(None)))
        for block in range(model.config.n_layer) if "{}" in name else [None]:
            if part := parts.get((block, role)):
                for end in ("weight",) if part.bias is None else ("weight", "bias"):
                    yield Piece(f"{name.format(block)}.{end}", name_part(block, role) + end, chosen)
