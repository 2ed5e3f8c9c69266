"""What other projects call each role. A layout is a table; `match` holds the code that applies one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from modeling_tinyllm import Sources

from ..convert import INNER, OUTER, pair_halves, swap_halves
from .families import (
    read_gpt2_switches,
    read_llama2c_switches,
    read_llama_switches,
    read_nanochat_switches,
    read_transformers_nanochat_switches,
)


@dataclass(frozen=True)
class Layout:
    name: str
    outer: dict[str, str]  # by role, how its tensors' names start
    block: str  # what stands before a block's number
    inner: Mapping[str, str | tuple[str, ...]]  # the same after it. Several are joined; a * is each head's number
    facts: dict[str, Any] = field(default_factory=dict)  # settings that the names prove
    usual: dict[str, Any] = field(default_factory=dict)  # assumed unless something states them; None is asked for
    read_switches: Callable[[Sources], dict[str, Any]] = lambda sources: {}  # our config's keys, from their settings
    norm_ends: tuple[str, str] = ("weight", "bias")
    optional_biases: bool = False  # a bias that no block has becomes zeros
    is_usually_tied: bool = False  # so its head alone may stand for its table of tokens
    is_transposed: bool = False  # its blocks' matrices are (inputs, outputs)
    order_pairs: Callable[[Tensor, int], Tensor] = lambda rows, head_size: rows  # its rotary pairs as ours
    has_bare_norms: bool = False  # without gains, and one of them on the embedding
    may_group_keys: bool = False
    ends_at_bos: bool = False  # it is trained on texts that start with <s>, and have no end token


HARNESS = Layout("harness", OUTER, "blocks.layers.", INNER, is_usually_tied=True)

MINIGPT = Layout(
    "MiniGPT",
    {"tok": "tok_emb.", "pos": "pos_emb.", "final_norm": "ln.", "head": "head."},
    "blocks.",
    {"norm1": "ln1.", "qkv": "attn.in_proj_", "out": "attn.out_proj.", "norm2": "ln2.", "up": "ff.0.", "down": "ff.2."},
    facts={"tie_word_embeddings": False, "final_norm": "layernorm"},
    usual={"activation": "relu"},
)

NANOGPT = Layout(
    "nanoGPT",
    {"tok": "wte.", "pos": "wpe.", "final_norm": "ln_f.", "head": "lm_head."},
    "h.",
    {
        "norm1": "ln_1.",
        "qkv": "attn.c_attn.",
        "out": "attn.c_proj.",
        "norm2": "ln_2.",
        "up": "mlp.c_fc.",
        "down": "mlp.c_proj.",
    },
    facts={"final_norm": "layernorm"},
    usual={"activation": "gelu"},
    read_switches=read_gpt2_switches,
    is_usually_tied=True,
    optional_biases=True,
)

GPT2 = replace(NANOGPT, name="GPT-2", usual={"activation": "gelu_tanh"}, optional_biases=False, is_transposed=True)

LLAMA = Layout(
    "Llama",
    {"tok": "model.embed_tokens.", "final_norm": "model.norm.", "head": "lm_head."},
    "model.layers.",
    {
        "norm1": "input_layernorm.",
        "qkv": ("self_attn.q_proj.", "self_attn.k_proj.", "self_attn.v_proj."),
        "q_norm": "self_attn.q_norm.",
        "k_norm": "self_attn.k_norm.",
        "out": "self_attn.o_proj.",
        "norm2": "post_attention_layernorm.",
        "up": ("mlp.gate_proj.", "mlp.up_proj."),
        "down": "mlp.down_proj.",
    },
    usual={"activation": "silu"},
    read_switches=read_llama_switches,
    optional_biases=True,
    may_group_keys=True,
)

LLAMA2C = Layout(
    "llama2.c",
    {"tok": "tok_embeddings.", "final_norm": "norm.", "head": "output."},
    "layers.",
    {
        "norm1": "attention_norm.",
        "qkv": ("attention.wq.", "attention.wk.", "attention.wv."),
        "out": "attention.wo.",
        "norm2": "ffn_norm.",
        "up": ("feed_forward.w1.", "feed_forward.w3."),
        "down": "feed_forward.w2.",
    },
    usual={"activation": "silu"},
    read_switches=read_llama2c_switches,
    optional_biases=True,
    is_usually_tied=True,
    order_pairs=pair_halves,
    may_group_keys=True,
    ends_at_bos=True,
)

VIDEO = Layout(
    "Karpathy's video",
    {"tok": "token_embedding_table.", "pos": "position_embedding_table.", "final_norm": "ln_f.", "head": "lm_head."},
    "blocks.",
    {
        "norm1": "ln1.",
        "qkv": ("sa.heads.*.query.", "sa.heads.*.key.", "sa.heads.*.value."),
        "out": "sa.proj.",
        "norm2": "ln2.",
        "up": "ffwd.net.0.",
        "down": "ffwd.net.2.",
    },
    facts={"final_norm": "layernorm"},
    usual={"activation": "relu", "attention_scale": None},
    optional_biases=True,
)

BOOK = Layout(
    "Raschka's book",
    {"tok": "tok_emb.", "pos": "pos_emb.", "final_norm": "final_norm.", "head": "out_head."},
    "trf_blocks.",
    {
        "norm1": "norm1.",
        "qkv": ("att.W_query.", "att.W_key.", "att.W_value."),
        "out": "att.out_proj.",
        "norm2": "norm2.",
        "up": "ff.layers.0.",
        "down": "ff.layers.2.",
    },
    facts={"final_norm": "layernorm"},
    usual={"activation": "gelu_tanh"},
    norm_ends=("scale", "shift"),
    optional_biases=True,
)

NANOCHAT = Layout(
    "nanochat",
    {"tok": "wte.", "head": "lm_head."},
    "h.",
    {"qkv": ("attn.c_q.", "attn.c_k.", "attn.c_v."), "out": "attn.c_proj.", "up": "mlp.c_fc.", "down": "mlp.c_proj."},
    usual={"activation": "relu2"},
    read_switches=read_nanochat_switches,
    optional_biases=True,
    order_pairs=swap_halves,
    has_bare_norms=True,
    may_group_keys=True,
)

TRANSFORMERS_NANOCHAT = replace(
    NANOCHAT,
    name="transformers' NanoChat",
    outer={"tok": "model.embed_tokens.", "head": "lm_head."},
    block="model.layers.",
    inner={"qkv": LLAMA.inner["qkv"], "out": "self_attn.o_proj.", "up": "mlp.fc1.", "down": "mlp.fc2."},
    read_switches=read_transformers_nanochat_switches,
)

LAYOUTS = (HARNESS, MINIGPT, NANOGPT, GPT2, LLAMA, LLAMA2C, VIDEO, BOOK, NANOCHAT, TRANSFORMERS_NANOCHAT)
