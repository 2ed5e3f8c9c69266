"""Find the model among a checkpoint's tensors, and make our tensors from them."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modeling_tinyllm import apply_pruning

from .layouts import LAYOUTS, Choices, Layout, Rule
from .read import MERGE_FIRST

State = dict[str, Tensor]
TABLES = tuple(layout.outer["tok."].theirs[0] + "weight" for layout in LAYOUTS)
WRAPPERS = re.compile(r"\b(module|_orig_mod|_forward_module|_checkpoint_wrapped_module|transformer)\.")
MASKS = re.compile(r"(attn\.bias|mask|tril)$")
BOOKKEEPING = re.compile(r"(masked_bias|n_averaged|_extra_state|rotary_emb\.inv_freq)$")
EXPORT_IT_LIVE = """Export the model itself instead, which needs no layout. Where it is trained or loaded, add:
  from tinyllm_export import export
  export(model, "my-model", tokenizer=chars)  # or whichever tokenizer you used"""


@dataclass(frozen=True)
class Weights:
    label: str  # where in the checkpoint they stood
    layout: Layout
    parts: dict[str, tuple[Rule, list[Tensor]]]  # by our name
    dropped: list[str]

    def state(self, choices: Choices) -> State:
        state = {name: rule.transform(parts, choices) for name, (rule, parts) in self.parts.items()}
        if self.layout.optional_biases:
            has_layer_norms = self.layout.facts.get("final_norm") == "layernorm"
            kinds = {without_number(name) for name in state}
            for name, weight in list(state.items()):
                bias = name.removesuffix("weight") + "bias"
                needs_one = re.fullmatch(r"blocks\..*weight", name) and (weight.dim() == 2 or has_layer_norms)
                if needs_one and without_number(bias) not in kinds:
                    state[bias] = weight.new_zeros(weight.shape[:1])
        return state

    @property
    def facts(self) -> dict[str, Any]:
        """What the names prove. Where each head is a layer of its own, that includes their count."""
        rule, parts = self.parts.get("blocks.layers.0.self_attn.in_proj_weight", (Rule(""), []))
        return self.layout.facts | ({"n_head": len(parts) // 3} if "*" in rule.theirs[0] else {})


def without_number(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def with_tied_table(tensors: State, is_tied: bool | None) -> State:
    """A tied pair may be stored under the head's name alone."""
    for layout in (layout for layout in LAYOUTS if (layout.is_usually_tied if is_tied is None else is_tied)):
        table, head = (layout.outer[role].theirs[0] + "weight" for role in ("tok.", "head."))
        for prefix in [name.removesuffix(head) for name in tensors if name.endswith(head)]:
            has_blocks = any(name.startswith(f"{prefix}{layout.block}0.") for name in tensors)
            if has_blocks and not any(name.endswith(TABLES) for name in tensors):
                return tensors | {prefix + table: tensors[prefix + head]}
    return tensors


def find_weights(tensor_sets: dict[str, State], choice: str | None, is_tied: bool | None) -> Weights:
    """A model is whatever shares a prefix with a table of tokens."""
    anchors = "|".join(map(re.escape, TABLES))
    found: dict[str, tuple[State, State]] = {}  # by label: a model's tensors, and those beside it of no model
    loose: State = {}  # tensors in dicts that hold no model
    for where, wrapped in tensor_sets.items():
        tensors = with_tied_table(unwrap(wrapped), is_tied)
        prefixes = [match[1] for name in tensors if (match := re.fullmatch(rf"(|.*?\.)(?:{anchors})", name))]
        owners = {name: max((p for p in prefixes if name.startswith(p)), default=None) for name in tensors}
        strays = {name: tensor for name, tensor in tensors.items() if owners[name] is None}
        if not prefixes:
            loose |= {f"{where}.{name}".strip("."): tensor for name, tensor in tensors.items()}
        for prefix in prefixes:
            own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if owners[name] == prefix}
            found[f"{where}.{prefix}".strip(".") or "top"] = (own, strays)
    if not found:
        raise unknown_layout(max(([*tensors] for tensors in tensor_sets.values()), key=len))
    if choice not in found and (choice or len(found) > 1):
        raise ValueError(f"the checkpoint holds these sets of weights: {', '.join(found)}. Choose with weights=NAME")

    label = choice or next(iter(found))
    own, strays = found[label]
    buffers = [name for name, tensor in (own | strays).items() if is_buffer(name, tensor)]
    layout, parts = match_layout({name: tensor for name, tensor in own.items() if name not in buffers})

    # A head, or any layer, that was trained outside the model must not be dropped.
    table = parts["tok.weight"][1][0].shape
    outside = [name for name, t in strays.items() if name not in buffers and (t.dim() > 1 or t.shape == table[:1])]
    if "head.weight" not in parts:
        outside += [name for name, tensor in loose.items() if tensor.shape == table]
    if outside:
        raise unknown_layout(outside)
    return Weights(label, layout, parts, sorted({*buffers, *strays}))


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


def match_layout(tensors: State) -> tuple[Layout, dict[str, tuple[Rule, list[Tensor]]]]:
    qkv = tensors.get("h.0.attn.c_attn.weight", torch.empty(0))
    is_transposed = qkv.dim() == 2 and qkv.size(0) < qkv.size(1)
    leftovers = []
    for layout in (layout for layout in LAYOUTS if layout.is_transposed == is_transposed):
        unused = dict(tensors)
        parts = {}
        for ours, start, rule in places(layout, tensors):
            for end, their_end in zip(("weight", "bias"), rule.ends, strict=True):
                names = [name for theirs in rule.theirs for name in expand(start + theirs + their_end, tensors)]
                if all(name in unused for name in names):
                    parts[ours + end] = (rule, [unused.pop(name) for name in names])
        if not unused:
            return layout, parts
        leftovers.append(list(unused))
    raise unknown_layout(min(leftovers, key=len))


def expand(pattern: str, tensors: State) -> list[str]:
    """The name, or for one with a * the name of each head that there is."""
    names = [pattern.replace("*", "0")]
    while "*" in pattern and (name := pattern.replace("*", str(len(names)))) in tensors:
        names.append(name)
    return names


def places(layout: Layout, tensors: State) -> list[tuple[str, str, Rule]]:
    """For each layer: the start of our name, what stands before theirs, and the rule."""
    numbers = {int(found[1]) for name in tensors if (found := re.match(rf"{re.escape(layout.block)}(\d+)\.", name))}
    layers = [(ours, "", rule) for ours, rule in layout.outer.items()]
    for n in sorted(numbers):
        layers += [(f"blocks.layers.{n}.{ours}", f"{layout.block}{n}.", rule) for ours, rule in layout.inner.items()]
    return layers


def unknown_layout(names: list[str]) -> ValueError:
    if any("lora_" in name for name in names):
        return ValueError(f"the checkpoint holds a LoRA adapter. {MERGE_FIRST}")
    shown = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
    known = ", ".join(layout.name for layout in LAYOUTS)
    return ValueError(f"the layout is not one of {known}. These tensors did not match: {shown}\n{EXPORT_IT_LIVE}")
