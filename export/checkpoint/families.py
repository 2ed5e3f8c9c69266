"""Our config's switches, from the settings of each family that needs some."""

from typing import Any

import torch

from modeling_tinyllm import Settings, Sources, check_integer, find_claims, look_up

# What transformers takes for a key that a config.json leaves out, where shapes and the layouts do not say it.
TRANSFORMERS_DEFAULTS = {
    "gpt2": {"n_head": 12, "eos_token_id": 50256},
    "llama": {"num_attention_heads": 32, "max_position_embeddings": 2048, "eos_token_id": 2},
    "mistral": {"num_attention_heads": 32, "max_position_embeddings": 131072, "eos_token_id": 2},
    "qwen2": {"num_attention_heads": 32, "max_position_embeddings": 32768},
    "qwen3": {"num_attention_heads": 32, "max_position_embeddings": 32768},
    "nanochat": {"num_attention_heads": 6, "max_position_embeddings": 2048, "eos_token_id": 1},
}
LLAMA_TYPES = ("llama", "mistral", "qwen2", "qwen3")
NANOCHAT_STYLE = {"gated_mlp": False, "qk_norm": True}


def add_defaults(config: dict[str, Any]) -> dict[str, Any]:
    defaults = TRANSFORMERS_DEFAULTS.get(config["model_type"], {})
    config = {key: value for key, value in defaults.items() if not find_claims(key, {"": config})} | config
    return ({"final_logit_softcapping": 15.0} if config["model_type"] == "nanochat" else {}) | config  # null is none


def find_sliding_window(settings: Settings) -> int | None:
    """How far back some block looks, by the rule of this family in transformers."""
    family = settings.get("model_type")
    reach = settings.get("sliding_window", 4096 if family in ("mistral", "qwen2", "qwen3") else None)
    kinds = settings.get("layer_types")
    if family in ("llama", "nanochat", "gpt2"):
        return None
    if family in ("qwen2", "qwen3") or (family != "mistral" and "use_sliding_window" in settings):
        if not settings.get("use_sliding_window"):
            return None
        if not kinds and get_count(settings, "max_window_layers", 28) >= get_count(settings, "num_hidden_layers", 32):
            return None
    if family != "mistral" and isinstance(kinds, list) and "sliding_attention" not in kinds:
        return None
    return get_count(settings, "sliding_window", reach) if reach else None


def get_count(settings: Settings, name: str, default: int) -> int:
    check_integer(name, settings.get(name, default), 0)
    return settings.get(name, default)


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
    check_fixed(sources, fixed | {"is_causal": True})
    epsilon = require_setting(sources, "layer_norm_eps", 1e-5)
    return {} if epsilon == 1e-5 else {"norm_eps": epsilon}


def read_llama_switches(sources: Sources) -> dict[str, Any]:
    """The defaults are transformers'."""
    family = require_setting(sources, "model_type", "llama")
    if family not in LLAMA_TYPES:
        raise ValueError(f"the checkpoint has model_type {family!r}, which TinyLM cannot reproduce")
    window = require_setting(sources, "max_position_embeddings")
    return read_llama_style(sources, window, usual_epsilon=1e-6) | {"qk_norm": family == "qwen3"}


def read_nanochat_switches(sources: Sources) -> dict[str, Any]:
    """Its own files record sizes alone; all else is as its code had it in 2025."""
    if not find_claims("sequence_len", sources):  # modded-nanogpt has the same names, and computes otherwise
        raise ValueError(
            "these names are nanochat's, but its meta_STEP.json is not beside model_STEP.pt: put it there. "
            "For another project with these names, export the live model"
        )
    switches = read_llama_style(sources, look_up("sequence_len", sources), torch.finfo(torch.float32).eps)
    return switches | NANOCHAT_STYLE | {"logit_cap": 15.0, "tie_word_embeddings": False}


def read_transformers_nanochat_switches(sources: Sources) -> dict[str, Any]:
    check_fixed(sources, {"model_type": "nanochat"})
    switches = read_llama_style(sources, require_setting(sources, "max_position_embeddings"), usual_epsilon=1e-6)
    return switches | NANOCHAT_STYLE | {"logit_cap": look_up("final_logit_softcapping", sources)}


def read_llama2c_switches(sources: Sources) -> dict[str, Any]:
    sources = {where: settings for where, settings in sources.items() if "init_from" not in settings}
    return read_llama_style(sources, require_setting(sources, "max_seq_len"), usual_epsilon=1e-5)


def read_llama_style(sources: Sources, window: int, usual_epsilon: float) -> dict[str, Any]:
    check_fixed(sources, {"is_causal": True})
    return {
        "norm": "rmsnorm",
        "final_norm": "rmsnorm",
        "gated_mlp": True,
        "positions": "rope",
        "block_size": window,
        "norm_eps": require_setting(sources, "layer_norm_eps", usual_epsilon),
        "rope_theta": require_setting(sources, "rope_theta", 1e4),
    }
