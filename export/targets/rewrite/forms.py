"""Which of another runtime's architectures can hold a model, and the folds that get it there."""

import contextlib
import math
from typing import NamedTuple, NoReturn

import torch

from modeling_tinyllm import USUAL_EPSILONS, Config, TinyLM

from .layers import (
    extend_positions,
    fold_final_norm,
    fold_head_bias,
    gate_mlps,
    mute_by_bias,
    replace_relu,
    spread_heads,
)
from .parts import get_epsilon, has_bias, rebuild, strip_norms, take_parts
from .stream import SPARE, mute_by_channel, recast_norms

BLOCK = 32  # Q8_0 takes rows whose length is a multiple of this
LLAMA_CPP_CONTEXT = 256  # it rounds its context up to a multiple of this, and aborts past a table of positions
SHARPNESS = 256  # of a stand-in for ReLU. Float16 sets the limit, also for a float32 file: a GPU may compute in it


class Form(NamedTuple):
    family: str  # transformers' model_type
    model: TinyLM


class NoForm(ValueError):
    """Its text names what the runtime cannot compute."""


def refuse(obstacle: str) -> NoReturn:
    raise NoForm(obstacle)


def fit_transformers(model: TinyLM) -> Form:
    config = model.config
    if not config.norm_first:
        return Form("opt", fit_opt(model))
    if config.positions == "learned":
        return Form("gpt2", fit_layernorms(model))
    if config.logit_cap:
        return Form("nanochat", fit_nanochat(model))
    if config.qk_norm:
        with contextlib.suppress(NoForm):
            return Form("nanochat", fit_nanochat(model))
        return Form("qwen3", check_unbiased(fit_rmsnorms(gate_mlps(model), config.n_head), "up", "down"))
    if config.gated_mlp or config.activation == "relu2":
        return Form("llama", fit_rmsnorms(gate_mlps(model), config.n_head, is_step_required=True))
    return Form("gpt_neox", fit_layernorms(model))


def fit_llama_cpp(model: TinyLM, muted: list[int]) -> Form:
    """It cannot ban a token, so the `muted` rows get logits that are never drawn."""
    config = model.config
    if not config.norm_first:
        refuse("post-norm blocks")
    if config.logit_cap:
        refuse("a cap on the logits")
    is_plain = not (config.gated_mlp or config.qk_norm)
    if config.positions == "learned" or (is_plain and config.activation in ("gelu", "gelu_tanh", "relu")):
        check_plain(config)
        model = fit_layernorms(mute_by_bias(fit_activation(model, "gelu_tanh"), muted))
        if config.positions == "rope":
            return Form("gpt_neox", model)
        return Form("gpt2", extend_positions(model, round_up(config.block_size, LLAMA_CPP_CONTEXT)))

    model = fit_rmsnorms(fit_activation(gate_mlps(model), "silu"), BLOCK)
    wider = round_up(model.config.d_model, BLOCK) + BLOCK
    heads = config.n_head * config.d_head
    if not config.qk_norm and has_bias(take_parts(model), "qkv") and (muted or heads != model.config.d_model):
        wider = round_up(max(wider, heads), math.lcm(BLOCK, config.d_head))  # with biases, Ollama's heads must fill it
        return Form("llama", spread_heads(mute_by_channel(model, muted, wider), wider // config.d_head))
    if muted:
        model = mute_by_channel(model, muted, wider)
    return Form("qwen3", check_unbiased(model, "out", "up", "down")) if config.qk_norm else Form("llama", model)


def round_up(number: int, step: int) -> int:
    return number + -number % step


def describe_positions(config: Config) -> str:
    return "learned positions" if config.positions == "learned" else "rotary positions"


def check_plain(config: Config) -> None:
    """GPT-2, GPT-NeoX and OPT have none of these."""
    switches = {"a gated MLP": config.gated_mlp, "a norm on queries and keys": config.qk_norm}
    switches["a cap on the logits"] = bool(config.logit_cap)
    if found := [name for name in switches if switches[name]]:
        refuse(f"{' and '.join(found)} with {describe_positions(config) if config.norm_first else 'post-norm blocks'}")


def check_unbiased(model: TinyLM, *roles: str) -> TinyLM:
    """Qwen3 lacks these biases, which the folds may have brought."""
    if has_bias(take_parts(model), *roles):
        refuse("a norm on queries and keys, unless the MLP is gated or ReLU squared and the model has no biases")
    return model


def fit_activation(model: TinyLM, theirs: str) -> TinyLM:
    """llama.cpp has one for each architecture. Its GELU is the tanh one, and the check measures what that costs."""
    config = model.config
    if config.activation == theirs:
        return model
    if config.activation == "relu":
        return replace_relu(model, theirs, SHARPNESS)
    if (config.activation, theirs) != ("gelu", "gelu_tanh"):
        where = "in a gated MLP, or with a norm on queries and keys" if theirs == "silu" else "with learned positions"
        refuse(f"the activation {config.activation} {where}")
    return rebuild(model, take_parts(model), activation=theirs)


def fit_layernorms(model: TinyLM) -> TinyLM:
    """GPT-2 and GPT-NeoX: LayerNorms throughout, heads that fill the width, and no head bias."""
    config = model.config
    check_plain(config)
    if config.activation == "relu2" and config.final_norm not in (config.norm, "none"):
        refuse("ReLU squared with learned positions and a final norm of another kind than the blocks'")
    is_ready = config.norm == config.final_norm == "layernorm"
    n_head = max(config.n_head, math.ceil((config.d_model + (0 if is_ready else SPARE)) / config.d_head))
    model = spread_heads(model, n_head)
    if n_head * config.d_head > config.d_model:
        model = recast_norms(model, "layernorm", n_head * config.d_head)
    return fold_head_bias(model)


def fit_rmsnorms(model: TinyLM, step: int, is_step_required: bool = False) -> TinyLM:
    """Llama and Qwen3: RMSNorms throughout, and no head bias. A width that has to grow becomes a multiple of `step`."""
    config = model.config
    parts = take_parts(model)
    is_biased = has_bias(parts, "final_norm", "head")
    if is_biased and config.final_norm not in (config.norm, "none"):
        refuse("a gated MLP, a bias before the logits and a final norm of another kind than the blocks'")
    needs_spare = is_biased or config.norm != config.final_norm or (is_step_required and config.d_model % step)
    if needs_spare or config.norm == "layernorm":
        return recast_norms(model, "rmsnorm", round_up(config.d_model + SPARE, step) if needs_spare else config.d_model)
    head = parts[None, "head"]._replace(bias=None)
    return rebuild(model, parts | {(None, "head"): head}) if config.head_bias else model


def fit_opt(model: TinyLM) -> TinyLM:
    config = model.config
    check_plain(config)
    obstacles = {
        "rotary positions": config.positions == "rope",
        "an RMSNorm": "rmsnorm" in (config.norm, config.final_norm),
        "an epsilon other than 1e-5": get_epsilon(config, config.norm) != USUAL_EPSILONS["layernorm"],
        "heads that do not fill the width": config.head_size,
    }
    if found := [name for name in obstacles if obstacles[name]]:
        refuse(f"post-norm blocks with {' and '.join(found)}")
    return fold_head_bias(fold_final_norm(spread_heads(model, config.n_head)))


def fit_nanochat(model: TinyLM) -> TinyLM:
    """It has no gains, and normalises the embedding, so that must have been done to the table."""
    config = model.config
    parts = strip_norms(take_parts(model))
    gains = torch.stack([part.weight for (_, role), part in parts.items() if role[1:] == "_norm"] or [torch.zeros(1)])
    needs = {
        "RMSNorms": config.norm == config.final_norm == "rmsnorm",
        "a norm without gains on queries and keys": gains.allclose(torch.ones(1)),
        "a normalised embedding": model.tok.weight.square().mean(1).max() < 1 + 1e-4,
        "an MLP without a gate": not config.gated_mlp,
        "no biases": not has_bias(parts, "qkv", "out", "up", "down", "head"),
    }
    if missing := [name for name in needs if not needs[name]]:
        refuse(f"a cap on the logits, except as in NanoChat, with {' and '.join(missing)}")
    parts[None, "head"] = parts[None, "head"]._replace(bias=None)
    return rebuild(model, parts, tie_word_embeddings=False)
