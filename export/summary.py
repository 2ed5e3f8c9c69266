"""A model in words, for the report and the card."""

from modeling_tinyllm import Config, TinyLM

from .report import Facts, count_parameters

NORMS = {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm", "none": "none"}
IN_WORDS = {"gelu": "GELU", "gelu_tanh": "the tanh GELU", "relu": "ReLU", "relu2": "ReLU squared", "silu": "SiLU"}


def describe_model(model: TinyLM) -> Facts:
    parts = [f"{part}: {text}" for part, text in describe_parts(model.config).items()]
    return {"model": "\n".join([f"{count_parameters(model):,} parameters: {describe_size(model.config)}", *parts])}


def describe_size(config: Config) -> str:
    layers = f"{count(config.n_layer, 'layer')} of width {config.d_model}"
    return f"{layers}, a vocabulary of {config.vocab_size:,} tokens and a window of {config.block_size:,}"


def describe_parts(config: Config) -> Facts:
    """Only the settings that this model uses."""
    attention = f"{count(config.n_head, 'head')} of size {config.d_head}"
    if config.n_kv_head:
        attention += f", sharing {count(config.n_kv_head, 'set')} of keys and values"
    if config.qk_norm:
        attention += ", with an RMSNorm on queries and keys"

    mlp = f"{'gated, ' if config.gated_mlp else ''}{config.d_ff:,} wide"
    mlp += f", with {IN_WORDS.get(config.activation, config.activation)}"

    norms = f"{NORMS[config.norm]} {'before' if config.norm_first else 'after'} each attention and MLP"
    norms += f", and {NORMS[config.final_norm]} at the end"
    if config.norm_eps is not None:
        norms += f" (epsilon {config.norm_eps:g})"

    output = "shares the embedding's weights" if config.tie_word_embeddings else "has its own weights"
    if config.head_bias:
        output += ", and a bias"
    if config.logit_cap:
        output += f", with logits capped at {config.logit_cap:g}"

    positions = (
        f"rotary, with theta {config.rope_theta:,.10g}"
        if config.positions == "rope"
        else "a table, with a row for each"
    )
    return {"positions": positions, "attention": attention, "MLP": mlp, "norms": norms, "output layer": output}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
