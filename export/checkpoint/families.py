"""Our config's switches, from the settings of each family that needs some."""

from typing import Any

from modeling_tinyllm import Sources, find_claims, look_up

# What transformers takes for a key that a config.json leaves out, where shapes and the layouts do not say it.
TRANSFORMERS_DEFAULTS = {
    "gpt2": {"n_head": 12, "eos_token_id": 50256},
    "llama": {"num_attention_heads": 32, "max_position_embeddings": 2048, "eos_token_id": 2},
}


def add_defaults(config: dict[str, Any]) -> dict[str, Any]:
    defaults = TRANSFORMERS_DEFAULTS[config["model_type"]]
    return {key: value for key, value in defaults.items() if not find_claims(key, {"": config})} | config


def require_setting(sources: Sources, name: str, default: Any = None) -> Any:
    value = look_up(name, sources, default)
    if value is None:
        raise ValueError(f"the checkpoint does not record {name}: export the folder or file that has its settings too")
    return value


def check_fixed(sources: Sources, fixed: dict[str, Any]) -> None:
    """Settings that change the logits, with the one value that TinyLM reproduces."""
    for name, only in fixed.items():
        for value, source in find_claims(name, sources):
            if value != only:
                raise ValueError(f"{source} has {name} {value!r}, which TinyLM cannot reproduce")


def read_gpt2_switches(sources: Sources) -> dict[str, Any]:
    fixed = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    check_fixed(sources, fixed)
    epsilon = require_setting(sources, "layer_norm_eps", 1e-5)
    return {} if epsilon == 1e-5 else {"norm_eps": epsilon}


def read_llama_switches(sources: Sources) -> dict[str, Any]:
    """The defaults are transformers'."""
    window = require_setting(sources, "max_position_embeddings")
    for where, settings in sources.items():
        if where.endswith(("rope_scaling", "rope_parameters")):
            kind = settings.get("rope_type", settings.get("type", "default"))
            if kind != "default":
                raise ValueError(f"{where} asks for {kind!r} rope scaling, which TinyLM cannot reproduce")
    check_fixed(sources, {"model_type": "llama", "partial_rotary_factor": 1})
    return read_llama_style(sources, window, usual_epsilon=1e-6)


def read_llama2c_switches(sources: Sources) -> dict[str, Any]:
    sources = {where: settings for where, settings in sources.items() if "init_from" not in settings}
    check_fixed(sources, {"use_scaled_rope": False})
    return read_llama_style(sources, require_setting(sources, "max_seq_len"), usual_epsilon=1e-5)


def read_llama_style(sources: Sources, window: int, usual_epsilon: float) -> dict[str, Any]:
    return {
        "norm": "rmsnorm",
        "final_norm": "rmsnorm",
        "gated_mlp": True,
        "positions": "rope",
        "block_size": window,
        "norm_eps": require_setting(sources, "layer_norm_eps", usual_epsilon),
        "rope_theta": require_setting(sources, "rope_theta", 1e4),
    }
