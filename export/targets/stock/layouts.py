"""The config and the tensors of each of transformers' classes. Keys are those that its older releases read too."""

from typing import Any

import torch
from torch import Tensor

from modeling_tinyllm import Config, State

from ...convert import swap_halves
from ..rewrite.forms import Form
from ..rewrite.parts import get_epsilon, has_bias, take_parts
from ..rewrite.pieces import list_pieces, list_rows

ACTIVATIONS = {"gelu_tanh": "gelu_new"}  # the others have our names
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "gpt_neox": "GPTNeoXForCausalLM",
    "opt": "OPTForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "nanochat": "NanoChatForCausalLM",
}


def name_layers(start: str, **names: str) -> dict[str, str]:
    return {key: f"{start}.{{}}.{name}" for key, name in names.items()}


PROJECTIONS = {"q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj"}
NORMS = {"norm1": "input_layernorm", "norm2": "post_attention_layernorm"}
ATTENTION = {"tok": "model.embed_tokens"} | name_layers("model.layers", **PROJECTIONS, out="self_attn.o_proj")
LLAMA = ATTENTION | {"final_norm": "model.norm"}
LLAMA |= name_layers("model.layers", **NORMS, gate="mlp.gate_proj", gated="mlp.up_proj", down="mlp.down_proj")
NAMES = {
    "gpt2": {"tok": "transformer.wte", "pos": "transformer.wpe", "final_norm": "transformer.ln_f"}
    | name_layers("transformer.h", norm1="ln_1", qkv="attn.c_attn", out="attn.c_proj")
    | name_layers("transformer.h", norm2="ln_2", up="mlp.c_fc", down="mlp.c_proj"),
    "gpt_neox": {"tok": "gpt_neox.embed_in", "final_norm": "gpt_neox.final_layer_norm"}
    | name_layers("gpt_neox.layers", **NORMS, by_head="attention.query_key_value", out="attention.dense")
    | name_layers("gpt_neox.layers", up="mlp.dense_h_to_4h", down="mlp.dense_4h_to_h"),
    "opt": {"tok": "model.decoder.embed_tokens", "pos": "model.decoder.embed_positions"}
    | name_layers("model.decoder.layers", **PROJECTIONS, out="self_attn.out_proj", norm1="self_attn_layer_norm")
    | name_layers("model.decoder.layers", up="fc1", down="fc2", norm2="final_layer_norm"),
    "llama": LLAMA,
    "qwen3": LLAMA | name_layers("model.layers", q_norm="self_attn.q_norm", k_norm="self_attn.k_norm"),
    "nanochat": ATTENTION | name_layers("model.layers", up="mlp.fc1", down="mlp.fc2"),
}


def make_config(form: Form) -> dict[str, Any]:
    family, model = form
    config = model.config
    activation = ACTIVATIONS.get(config.activation, config.activation)
    epsilon = get_epsilon(config, config.norm)
    settings: dict[str, Any] = {"architectures": [CLASSES[family]], "model_type": family}
    settings |= {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tie_word_embeddings}
    if family == "gpt2":
        sizes = {"n_embd": config.d_model, "n_head": config.n_head, "n_layer": config.n_layer, "n_inner": config.d_ff}
        others = {"n_positions": config.block_size, "activation_function": activation, "layer_norm_epsilon": epsilon}
        return settings | sizes | others | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)

    sizes = {"hidden_size": config.d_model, "num_attention_heads": config.n_head, "num_hidden_layers": config.n_layer}
    sizes |= {"max_position_embeddings": config.block_size}
    if family == "opt":
        sizes |= {"ffn_dim": config.d_ff, "word_embed_proj_dim": config.d_model}
        return settings | sizes | {"activation_function": activation, "do_layer_norm_before": False, "dropout": 0.0}

    others = {"intermediate_size": config.d_ff, "hidden_act": activation}
    if family == "gpt_neox":
        others |= {"rotary_pct": 1.0, "rotary_emb_base": config.rope_theta}
        return settings | sizes | others | {"layer_norm_eps": epsilon, "use_parallel_residual": False}

    parts = take_parts(model)
    sizes |= {"num_key_value_heads": config.head_counts[1], "head_dim": config.d_head}
    others |= {"rope_theta": config.rope_theta, "rms_norm_eps": epsilon}
    others["attention_bias"] = has_bias(parts, "qkv", "out")
    if family == "llama":
        others["mlp_bias"] = has_bias(parts, "up", "down")
    if family == "nanochat":
        others["final_logit_softcapping"] = config.logit_cap
    return settings | sizes | others


def make_tensors(form: Form, settings: dict[str, Any]) -> State:
    family, model = form
    config = model.config
    names = dict(NAMES[family])
    if not config.tie_word_embeddings:
        names["head"] = "embed_out" if family == "gpt_neox" else "lm_head"
    rows = list_rows(config)
    if family == "gpt_neox":
        by_head = torch.arange(3 * config.d_model).view(3, config.n_head, -1).transpose(0, 1)
        rows["by_head"] = ("qkv", by_head.flatten())
    if family == "nanochat":  # it rotates the other way
        rows |= {key: ("qkv", swap_halves(rows[key][1], config.d_head)) for key in "qk"}

    state = dict(model.named_parameters())
    tensors = {}
    for piece in list_pieces(model, names, rows):
        switch = "mlp_bias" if ".mlp." in piece.name else "attention_bias"
        if piece.name.endswith(".bias") and config.norm == "rmsnorm" and not settings.get(switch):
            continue
        tensor = state[piece.ours].detach()[piece.rows]
        tensors[piece.name] = tensor.t() if piece.name.startswith("transformer.h.") else tensor
    if family == "opt":  # its positions start at 2
        name = f"{names['pos']}.weight"
        tensors[name] = torch.cat([torch.zeros(2, config.d_model), tensors[name]])
    if family == "nanochat":
        name = f"{names['tok']}.weight"
        tensors[name] = undo_norm(tensors[name], config)
    return tensors


def undo_norm(table: Tensor, config: Config) -> Tensor:
    """The rows that an RMSNorm turns into these."""
    epsilon = max(get_epsilon(config, "rmsnorm"), 1e-12)
    shortfall = 1 - table.double().square().mean(1, keepdim=True)
    return table * (epsilon / shortfall.clamp(min=epsilon)).sqrt().float()
