"""Find the model among a checkpoint's tensors, and each tensor's role."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modeling_tinyllm import State, apply_pruning, as_list

from ..convert import Part, PartsByRole
from ..options import name_option
from .files import MERGE_FIRST
from .layouts import LAYOUTS, Layout

TABLES = tuple(layout.outer["tok"] + "weight" for layout in LAYOUTS)
WRAPPERS = re.compile(r"\b(module|_orig_mod|_forward_module|_checkpoint_wrapped_module|transformer)\.")
MASKS = re.compile(r"(attn\.bias|mask|tril)$")
BOOKKEEPING = re.compile(r"(masked_bias|n_averaged|_extra_state|rotary_emb\.inv_freq)$")
EXPORT_IT_LIVE = """Export the model itself instead, which needs no layout. Where it is trained or loaded, add:
  from tinyllm_export import export
  export(model, "my-model", tokenizer=chars)  # or whichever tokenizer you used"""

Pieces = dict[tuple[int | None, str], tuple[State, State]]  # the weights and the biases that make each part


class UnknownLayout(ValueError):
    pass


@dataclass(frozen=True)
class Match:
    label: str  # where in the checkpoint the model stood
    layout: Layout
    parts: PartsByRole
    projections: list[int]  # the rows of each layer that makes the first block's queries, keys and values
    dropped: list[str]

    @property
    def facts(self) -> dict[str, Any]:
        """What the names prove. Where each head is a layer of its own, that includes their count."""
        has_a_layer_a_head = self.projections and "*" in as_list(self.layout.inner["qkv"])[0]
        return self.layout.facts | ({"n_head": len(self.projections) // 3} if has_a_layer_a_head else {})

    @property
    def has_final_bias(self) -> bool:
        return (None, "final_norm") in self.parts and self.parts[None, "final_norm"].bias is not None


def add_tied_table(tensors: State, is_tied: bool | None) -> State:
    """A tied pair may be stored under the head's name alone."""
    for layout in (layout for layout in LAYOUTS if (layout.is_usually_tied if is_tied is None else is_tied)):
        table, head = (layout.outer[role] + "weight" for role in ("tok", "head"))
        for prefix in [name.removesuffix(head) for name in tensors if name.endswith(head)]:
            has_blocks = any(name.startswith(f"{prefix}{layout.block}0.") for name in tensors)
            if has_blocks and not any(name.endswith(TABLES) for name in tensors):
                return tensors | {prefix + table: tensors[prefix + head]}
    return tensors


def find_match(tensor_sets: dict[str, State], choice: str | None, is_tied: bool | None) -> Match:
    """A model is whatever shares a prefix with a table of tokens."""
    anchors = "|".join(map(re.escape, TABLES))
    found: dict[str, tuple[State, State]] = {}  # by label: a model's tensors, and those beside it of no model
    loose: State = {}  # tensors in dicts that hold no model
    for where, wrapped in tensor_sets.items():
        tensors = add_tied_table(unwrap(wrapped), is_tied)
        prefixes = [match[1] for name in tensors if (match := re.fullmatch(rf"(|.*?\.)(?:{anchors})", name))]
        owners = {name: max((p for p in prefixes if name.startswith(p)), default=None) for name in tensors}
        strays = {name: tensor for name, tensor in tensors.items() if owners[name] is None}
        if not prefixes:
            loose |= {f"{where}.{name}".strip("."): tensor for name, tensor in tensors.items()}
        for prefix in prefixes:
            own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if owners[name] == prefix}
            found[f"{where}.{prefix}".strip(".") or "top"] = (own, strays)
    if not found:
        raise explain_unknown_layout(max(([*tensors] for tensors in tensor_sets.values()), key=len))
    if choice not in found and (choice or len(found) > 1):
        advice = f"Choose with {name_option('weights', 'NAME')}"
        raise ValueError(f"the checkpoint holds these sets of weights: {', '.join(found)}. {advice}")

    label = choice or next(iter(found))
    own, strays = found[label]
    buffers = [name for name, tensor in (own | strays).items() if is_buffer(name, tensor)]
    layout, pieces = match_layout({name: tensor for name, tensor in own.items() if name not in buffers})
    check_pieces(pieces)
    parts = {place: join_pieces(*pieces[place], layout.is_transposed and place[0] is not None) for place in pieces}

    # A head, or any layer, that was trained outside the model must not be dropped.
    table = parts[None, "tok"].weight.shape
    outside = [name for name, t in strays.items() if name not in buffers and (t.dim() > 1 or t.shape == table[:1])]
    if not has_head(parts):
        outside += [name for name, tensor in loose.items() if tensor.shape == table]
    if outside:
        raise explain_unknown_layout(outside)
    projections = [len(weight) for weight in pieces.get((0, "qkv"), ({}, {}))[0].values()]
    return Match(label, layout, parts, projections, sorted({*buffers, *strays}))


def has_head(parts: PartsByRole) -> bool:
    return (None, "head") in parts and parts[None, "head"].weight is not None


def unwrap(wrapped: State) -> State:
    """Take wrappers out of the names, and apply the masks of torch's pruning."""
    tensors = {WRAPPERS.sub("", name): tensor for name, tensor in wrapped.items()}
    if len(tensors) < len(wrapped):
        raise ValueError("some tensors differ only by a wrapper such as `module.`: save one model's state_dict")
    apply_pruning(tensors)
    return tensors


def is_buffer(name: str, tensor: Tensor) -> bool:
    """Whether a tensor can go: a counter, or a mask that is plainly causal."""
    if not MASKS.search(name) or tensor.dim() < 2 or tensor.numel() != tensor.size(-1) ** 2:
        return bool(BOOKKEEPING.search(name))
    square = tensor.reshape(tensor.shape[-2:])
    return (square == square[0, 0]).equal(torch.ones(square.shape, dtype=torch.bool).tril())


def match_layout(tensors: State) -> tuple[Layout, Pieces]:
    """The first layout that has a role for every tensor."""
    qkv = tensors.get("h.0.attn.c_attn.weight", torch.empty(0))
    is_transposed = qkv.dim() == 2 and qkv.size(0) < qkv.size(1)  # which tells GPT-2 from nanoGPT
    leftovers = []
    for layout in (layout for layout in LAYOUTS if layout.is_transposed == is_transposed):
        unused = dict(tensors)
        pieces: Pieces = {}
        for block, role, starts in list_layers(layout, tensors):
            weight, bias = layout.norm_ends if "norm" in role else ("weight", "bias")
            weights = take_tensors(unused, starts, weight)
            biases = take_tensors(unused, starts, bias)
            if weights or biases:
                pieces[block, role] = (weights, biases)
        if not unused:
            return layout, pieces
        leftovers.append(list(unused))
    raise explain_unknown_layout(min(leftovers, key=len))


def list_layers(layout: Layout, tensors: State) -> Iterator[tuple[int | None, str, list[str]]]:
    """For each layer that the model may have: its block, its role, and how the names of its pieces start."""
    numbers = {int(found[1]) for name in tensors if (found := re.match(rf"{re.escape(layout.block)}(\d+)\.", name))}
    for role, start in layout.outer.items():
        yield None, role, [start]
    for n in sorted(numbers):
        for role, starts in layout.inner.items():
            yield n, role, [f"{layout.block}{n}.{start}" for start in as_list(starts)]


def take_tensors(unused: State, starts: list[str], end: str) -> State:
    """All of them or none."""
    names = [name for start in starts for name in expand_heads(start + end, unused)]
    return {name: unused.pop(name) for name in names} if unused.keys() >= set(names) else {}


def expand_heads(pattern: str, tensors: State) -> list[str]:
    """The name, or for one with a * the name of each head that there is."""
    names = [pattern.replace("*", "0")]
    while "*" in pattern and (name := pattern.replace("*", str(len(names)))) in tensors:
        names.append(name)
    return names


def check_pieces(pieces: Pieces) -> None:
    """Once they are joined and reordered, a wrong shape would no longer show, or not by its name."""
    firsts: dict[str, tuple[State, State]] = {}
    for (block, role), (weights, biases) in pieces.items():
        if not weights and role != "head":
            raise ValueError(f"the checkpoint has {', '.join(biases)}, and no weight beside that")
        for own, dimensions in ((weights, 1 if "norm" in role else 2), (biases, 1)):
            for name, tensor in own.items():
                if tensor.dim() != dimensions or tensor.shape[1:] != next(iter(own.values())).shape[1:]:
                    raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, which does not fit its layer")
        for own, first in zip((weights, biases), firsts.setdefault(role, (weights, biases)), strict=True):
            if bool(own) != bool(first):
                names = [re.sub(r"\d+", str(0 if own else block), name, count=1) for name in own or first]
                raise ValueError(f"the weights lack tensors ({len(names)}): {', '.join(names)}")
            if [tensor.shape for tensor in own.values()] != [tensor.shape for tensor in first.values()]:
                shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in (first | own).items())
                raise ValueError(f"the blocks' shapes differ: {shapes}")


def join_pieces(weights: State, biases: State, is_transposed: bool) -> Part:
    def join(tensors: list[Tensor]) -> Any:
        return torch.cat(tensors) if len(tensors) > 1 else next(iter(tensors), None)

    return Part(
        join([weight.t() if is_transposed else weight for weight in weights.values()]), join([*biases.values()])
    )


def explain_unknown_layout(names: list[str]) -> ValueError:
    if any("lora_" in name for name in names):
        return ValueError(f"the checkpoint holds a LoRA adapter. {MERGE_FIRST}")
    shown = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
    known = ", ".join(layout.name for layout in LAYOUTS)
    return UnknownLayout(f"the layout is not one of {known}. These tensors did not match: {shown}\n{EXPORT_IT_LIVE}")
