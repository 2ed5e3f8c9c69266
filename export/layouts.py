"""Other projects' tensors as ours. A layout is a table; `rename` holds the code that applies one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .fold import pairs_to_halves, repeat_heads
from .settings import Sources
from .switches import gpt2_switches, llama2c_switches, llama_switches

Choices = Mapping[str, Any]  # the head count and the other things that tensors do not show
Transform = Callable[[list[Tensor], Choices], Tensor]


def join(parts: list[Tensor], choices: Choices) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def transpose(parts: list[Tensor], choices: Choices) -> Tensor:
    return parts[0].t()


def grouped(parts: list[Tensor], choices: Choices, is_interleaved: bool = False) -> Tensor:
    """Queries, keys and values, of which the last two may have fewer heads."""
    queries, keys, values = parts
    if queries.dim() == 2 and queries.size(0) != queries.size(1):
        raise ValueError(f"the head size is not the width over the head count: the queries are {tuple(queries.shape)}")
    head_size = max(1, len(queries) // choices["n_head"])
    if len(queries) % choices["n_head"] or len(keys) % head_size or len(queries) % len(keys):
        raise ValueError(f"{choices['n_head']} heads do not fit {len(queries)} queries and {len(keys)} keys")
    keys = repeat_heads(keys, head_size, len(queries))
    if is_interleaved:
        queries = pairs_to_halves(queries, head_size)
        keys = pairs_to_halves(keys, head_size)
    return torch.cat([queries, keys, repeat_heads(values, head_size, len(queries))])


def scaled(parts: list[Tensor], choices: Choices) -> Tensor:
    """Each head's queries, then each one's keys and values. Scaling by the width becomes smaller queries."""
    qkv = torch.cat(parts)
    if choices["attention_scale"] == "width":
        qkv = qkv.float()
        qkv[: len(qkv) // 3] /= choices["n_head"] ** 0.5
    return qkv


class Rule:
    """One of our layers from some of theirs. It is applied to the weights, and then to the biases."""

    def __init__(self, *theirs: str, transform: Transform = join, ends: tuple[str, str] = ("weight", "bias")) -> None:
        self.theirs = theirs  # each name up to its end; a * stands for each head's number
        self.transform = transform
        self.ends = ends


@dataclass(frozen=True)
class Layout:
    name: str
    outer: dict[str, Rule]  # by the start of our name
    block: str  # what stands before a block's number
    inner: dict[str, Rule]  # the same as `outer`, after a block's number
    facts: dict[str, Any] = field(default_factory=dict)  # settings that the names prove
    usual: dict[str, Any] = field(default_factory=dict)  # assumed unless something states them; None is asked for
    switches: Callable[[Sources], dict[str, Any]] = lambda sources: {}  # our config's keys, from their settings
    optional_biases: bool = False  # a bias that no block has becomes zeros
    is_usually_tied: bool = False  # so its head alone may stand for its table of tokens
    ends_at_bos: bool = False  # it is trained on texts that start with <s>, and have no end token
    is_transposed: bool = False  # tells GPT-2 from nanoGPT, whose names are the same


OUTER = ("tok.", "pos.", "blocks.norm.", "head.")
INNER = ("norm1.", "self_attn.in_proj_", "self_attn.out_proj.", "norm2.", "linear1.", "linear2.")


def rules(ours: tuple[str, ...], *theirs: str | Rule | None) -> dict[str, Rule]:
    """Their layers, in the order of ours."""
    pairs = zip(ours, theirs, strict=True)
    return {name: Rule(rule) if isinstance(rule, str) else rule for name, rule in pairs if rule}


HARNESS = Layout("harness", rules(OUTER, *OUTER), "blocks.layers.", rules(INNER, *INNER), is_usually_tied=True)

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
    switches=gpt2_switches,
    is_usually_tied=True,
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

LLAMA = Layout(
    "Llama",
    rules(OUTER, "model.embed_tokens.", None, "model.norm.", "lm_head."),
    "model.layers.",
    rules(
        INNER,
        "input_layernorm.",
        Rule("self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj.", transform=grouped),
        "self_attn.o_proj.",
        "post_attention_layernorm.",
        Rule("mlp.gate_proj.", "mlp.up_proj."),
        "mlp.down_proj.",
    ),
    usual={"activation": "silu"},
    switches=llama_switches,
    optional_biases=True,
)

LLAMA2C = Layout(
    "llama2.c",
    rules(OUTER, "tok_embeddings.", None, "norm.", "output."),
    "layers.",
    rules(
        INNER,
        "attention_norm.",
        Rule("attention.wq.", "attention.wk.", "attention.wv.", transform=partial(grouped, is_interleaved=True)),
        "attention.wo.",
        "ffn_norm.",
        Rule("feed_forward.w1.", "feed_forward.w3."),
        "feed_forward.w2.",
    ),
    usual={"activation": "silu"},
    switches=llama2c_switches,
    is_usually_tied=True,
    ends_at_bos=True,
    optional_biases=True,
)

VIDEO = Layout(
    "Karpathy's video",
    rules(OUTER, "token_embedding_table.", "position_embedding_table.", "ln_f.", "lm_head."),
    "blocks.",
    rules(
        INNER,
        "ln1.",
        Rule("sa.heads.*.query.", "sa.heads.*.key.", "sa.heads.*.value.", transform=scaled),
        "sa.proj.",
        "ln2.",
        "ffwd.net.0.",
        "ffwd.net.2.",
    ),
    facts={"final_norm": "layernorm"},
    usual={"activation": "relu", "attention_scale": None},
    optional_biases=True,
)

BOOK_NORM = partial(Rule, ends=("scale", "shift"))
BOOK = Layout(
    "Raschka's book",
    rules(OUTER, "tok_emb.", "pos_emb.", BOOK_NORM("final_norm."), "out_head."),
    "trf_blocks.",
    rules(
        INNER,
        BOOK_NORM("norm1."),
        Rule("att.W_query.", "att.W_key.", "att.W_value."),
        "att.out_proj.",
        BOOK_NORM("norm2."),
        "ff.layers.0.",
        "ff.layers.2.",
    ),
    facts={"final_norm": "layernorm"},
    usual={"activation": "gelu_tanh"},
    optional_biases=True,
)

LAYOUTS = (HARNESS, MINIGPT, NANOGPT, GPT2, LLAMA, LLAMA2C, VIDEO, BOOK)
