"""Other projects' names for our tensors. A layout is a table; `rename` holds the code that applies one."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Layout:
    name: str
    outer: dict[str, str]  # the start of their name -> the start of ours; the first entry is the position table
    block: str  # what stands before a block's number
    inner: dict[str, str]  # the same as `outer`, after a block's number
    activation: str | None = None  # unless the checkpoint or the user says otherwise
    transposed: bool = False  # a block's matrices are (inputs, outputs)
    optional_biases: bool = False  # a model with no bias at all gets zeros
    settings: dict[str, Any] = field(default_factory=dict)


def unchanged(*names: str) -> dict[str, str]:
    return {name: name for name in names}


HARNESS = Layout(
    "harness",
    unchanged("pos.", "tok.", "blocks.norm.", "head."),
    "blocks.layers.",
    unchanged("norm1.", "self_attn.in_proj_", "self_attn.out_proj.", "norm2.", "linear1.", "linear2."),
)

MINIGPT = Layout(
    "MiniGPT",
    {"pos_emb.": "pos.", "tok_emb.": "tok.", "ln.": "blocks.norm.", "head.": "head."},
    "blocks.",
    {
        "ln1.": "norm1.",
        "attn.in_proj_": "self_attn.in_proj_",
        "attn.out_proj.": "self_attn.out_proj.",
        "ln2.": "norm2.",
        "ff.0.": "linear1.",
        "ff.2.": "linear2.",
    },
    activation="relu",
    settings={"tie_word_embeddings": False, "final_norm": "layernorm"},
)

NANOGPT = Layout(
    "nanoGPT",
    {"wpe.": "pos.", "wte.": "tok.", "ln_f.": "blocks.norm.", "lm_head.": "head."},
    "h.",
    {
        "ln_1.": "norm1.",
        "attn.c_attn.": "self_attn.in_proj_",
        "attn.c_proj.": "self_attn.out_proj.",
        "ln_2.": "norm2.",
        "mlp.c_fc.": "linear1.",
        "mlp.c_proj.": "linear2.",
    },
    activation="gelu",
    optional_biases=True,
    settings={"final_norm": "layernorm"},
)

GPT2 = replace(NANOGPT, name="GPT-2", activation="gelu_tanh", transposed=True, optional_biases=False)

LAYOUTS = (HARNESS, MINIGPT, NANOGPT, GPT2)

# Settings of other projects that change the logits, with the one value that TinyLM reproduces.
FIXED_SETTINGS = {
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
