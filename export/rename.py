"""Find the model among a checkpoint's tensors and give its tensors the harness's names."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from modeling_tinyllm import State

from .layouts import LAYOUTS, Layout

WRAPPERS = re.compile(r"\b(module|_orig_mod|_forward_module|_checkpoint_wrapped_module|transformer)\.")
MASKS = re.compile(r"(attn\.bias|mask|tril)$")
BOOKKEEPING = re.compile(r"(masked_bias|n_averaged)$")
QKV = "blocks.layers.0.self_attn.in_proj_weight"


@dataclass
class Weights:
    label: str  # where in the checkpoint they stood
    layout: Layout
    state: State
    dropped: list[str]


def find_weights(tensor_sets: dict[str, State], choice: str | None) -> Weights:
    """A model is whatever shares a prefix with a position table."""
    anchors = "|".join(re.escape(next(iter(layout.outer))) for layout in LAYOUTS)
    found: dict[str, tuple[State, State]] = {}  # by label: a model's tensors, and those beside it of no model
    loose: State = {}  # tensors in dicts that hold no model
    for where, wrapped in tensor_sets.items():
        tensors = {WRAPPERS.sub("", name): tensor for name, tensor in wrapped.items()}
        if len(tensors) < len(wrapped):
            raise ValueError("some tensors differ only by a wrapper such as `module.`: save one model's state_dict")
        prefixes = [match[1] for name in tensors if (match := re.fullmatch(rf"(|.*\.)(?:{anchors})weight", name))]
        owners = {name: max((p for p in prefixes if name.startswith(p)), default=None) for name in tensors}
        strays = {name: tensor for name, tensor in tensors.items() if owners[name] is None}
        loose |= {} if prefixes else {f"{where}.{name}".strip("."): tensor for name, tensor in tensors.items()}
        for prefix in prefixes:
            own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if owners[name] == prefix}
            found[f"{where}.{prefix}".strip(".") or "top"] = own, strays
    if not found:
        raise unknown_layout(max(([*tensors] for tensors in tensor_sets.values()), key=len))
    if choice not in found and (choice or len(found) > 1):
        raise ValueError(f"the checkpoint holds these sets of weights: {', '.join(found)}. Choose with --weights NAME")

    label = choice or next(iter(found))
    own, strays = found[label]
    buffers = [name for name, tensor in (own | strays).items() if is_buffer(name, tensor)]
    layout, state = rename({name: tensor for name, tensor in own.items() if name not in buffers})

    # A head, or any layer, that was trained outside the model must not be dropped.
    table = state["tok.weight"].shape if "tok.weight" in state else ()
    outside = [name for name, t in strays.items() if name not in buffers and (t.dim() > 1 or t.shape == table[:1])]
    outside += [name for name, tensor in loose.items() if "head.weight" not in state and tensor.shape == table]
    if outside:
        raise unknown_layout(outside)
    return Weights(label, layout, state, sorted({*buffers, *strays}))


def is_buffer(name: str, tensor: Tensor) -> bool:
    """Whether a tensor can go: a counter, or a mask that is plainly causal."""
    if not MASKS.search(name) or tensor.dim() < 2 or tensor.numel() != tensor.size(-1) ** 2:
        return bool(BOOKKEEPING.search(name))
    square = tensor.reshape(tensor.shape[-2:])
    return (square == square[0, 0]).equal(torch.ones(square.shape, dtype=torch.bool).tril())


def our_name(layout: Layout, name: str) -> str | None:
    table, start = layout.outer, ""
    if block := re.fullmatch(rf"{re.escape(layout.block)}(\d+)\.(.+)", name):
        table, start, name = layout.inner, f"blocks.layers.{block[1]}.", block[2]
    known = (start + ours + end for theirs, ours in table.items() for end in ("weight", "bias") if name == theirs + end)
    return next(known, None)


def rename(tensors: State) -> tuple[Layout, State]:
    unmatched = []
    for layout in LAYOUTS:
        names = {name: our_name(layout, name) for name in tensors}
        unmatched.append([name for name, ours in names.items() if not ours])
        state = {ours: tensors[name] for name, ours in names.items() if ours}
        is_transposed = QKV in state and state[QKV].dim() == 2 and state[QKV].size(0) < state[QKV].size(1)
        if not unmatched[-1] and is_transposed == layout.transposed:
            return layout, adapt(layout, state)
    raise unknown_layout(min(unmatched, key=len) or list(tensors))


def adapt(layout: Layout, state: State) -> State:
    if layout.transposed:
        state = {name: tensor.t() if name.startswith("blocks.") else tensor for name, tensor in state.items()}
    if layout.optional_biases and not any(name.endswith("bias") for name in state):
        blocks = {name: tensor for name, tensor in state.items() if name.startswith("blocks.")}
        state |= {name.removesuffix("weight") + "bias": t.new_zeros(t.shape[:1]) for name, t in blocks.items()}
    return state


def unknown_layout(names: list[str]) -> ValueError:
    shown = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
    known = ", ".join(layout.name for layout in LAYOUTS)
    return ValueError(f"the layout is not one of {known}. These tensors did not match: {shown}")
