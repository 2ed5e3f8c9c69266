"""Other projects' tensors as ours. A layout is a table; `rename` holds the code that applies one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

Choices = Mapping[str, Any]  # the head count and the other things that tensors do not show
Transform = Callable[[list[Tensor], Choices], Tensor]


def join(parts: list[Tensor], choices: Choices) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def transpose(parts: list[Tensor], choices: Choices) -> Tensor:
    return parts[0].t()


class Rule:
    """One of our layers from some of theirs. It is applied to the weights, and then to the biases."""

    def __init__(self, *theirs: str, transform: Transform = join) -> None:
        self.theirs = theirs  # each name without its closing "weight" or "bias"
        self.transform = transform


@dataclass(frozen=True)
class Layout:
    name: str
    outer: dict[str, Rule]  # by the start of our name
    block: str  # what stands before a block's number
    inner: dict[str, Rule]  # the same as `outer`, after a block's number
    facts: dict[str, Any] = field(default_factory=dict)  # settings that the names prove
    usual: dict[str, Any] = field(default_factory=dict)  # settings that are assumed unless something states them
    optional_biases: bool = False  # a model with no bias at all gets zeros
    is_transposed: bool = False  # tells GPT-2 from nanoGPT, whose names are the same


OUTER = ("tok.", "pos.", "blocks.norm.", "head.")
INNER = ("norm1.", "self_attn.in_proj_", "self_attn.out_proj.", "norm2.", "linear1.", "linear2.")


def rules(ours: tuple[str, ...], *theirs: str | Rule | None) -> dict[str, Rule]:
    """Their layers, in the order of ours."""
    pairs = zip(ours, theirs, strict=True)
    return {name: Rule(rule) if isinstance(rule, str) else rule for name, rule in pairs if rule}


HARNESS = Layout("harness", rules(OUTER, *OUTER), "blocks.layers.", rules(INNER, *INNER))

MINIGPT = Layout(
    "MiniGPT",
    rules(OUTER, "tok_emb.", "pos_emb.", "ln.", "head."),
    "blocks.",
    rules(INNER, "ln1.", "attn.in_proj_", "attn.out_proj.", "ln2.", "ff.0.", "ff.2."),
    facts={"tie_word_embeddings": False, "final_norm": "layernorm"},
    usual={"activation": "relu"},
)

NANOGPT = Layout(
    "nanoGPT",
    rules(OUTER, "wte.", "wpe.", "ln_f.", "lm_head."),
    "h.",
    rules(INNER, "ln_1.", "attn.c_attn.", "attn.c_proj.", "ln_2.", "mlp.c_fc.", "mlp.c_proj."),
    facts={"final_norm": "layernorm"},
    usual={"activation": "gelu"},
    optional_biases=True,
)

GPT2 = replace(
    NANOGPT,
    name="GPT-2",
    inner={name: Rule(*rule.theirs, transform=transpose) for name, rule in NANOGPT.inner.items()},
    usual={"activation": "gelu_tanh"},
    optional_biases=False,
    is_transposed=True,
)

LAYOUTS = (HARNESS, MINIGPT, NANOGPT, GPT2)

# Settings of other projects that change the logits, with the one value that TinyLM reproduces.
FIXED_SETTINGS = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
