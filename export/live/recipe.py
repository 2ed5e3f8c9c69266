"""What was found out about a model, and the TinyLM that follows from it and a trace of the model's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modeling_tinyllm import Config, TinyLM, assemble

from .attention import Attention
from .stages import Stage, Stages, branch_scale
from .trace import Affine

USUAL_EPSILONS = {"layernorm": 1e-5, "rmsnorm": torch.finfo(torch.float32).eps}


@dataclass(frozen=True)
class Norm:
    kind: str
    epsilon: float
    factor: float = 1.0  # on the gain: a hand-written norm may use the unbiased variance


@dataclass(frozen=True)
class Recipe:
    vocab_size: int
    block_size: int
    embedding_scale: float
    attention: Attention
    norm: Norm
    norm_first: bool
    activation: str
    gate_and_up: Tensor | None  # which of their rows each of ours is, in a gated MLP
    final_norm: Norm | None = None
    logit_scale: float = 1.0


def scaled(tensor: Tensor, scale: Any) -> Tensor:
    """By a number, or by a vector with one for each row."""
    if isinstance(scale, Tensor):
        return tensor * (scale[:, None] if tensor.dim() == 2 else scale)
    return tensor if scale == 1 else tensor * scale


def place_affines(stages: Stages, norm_first: bool) -> dict[str, Affine]:
    """Each norm's parameters, by our name for it. A norm without any is left out."""
    followers = [*(block["qkv"] for block in stages.blocks[1:]), stages.head]
    found = {}
    final = list(stages.head[0].affines)
    for n, (block, follower) in enumerate(zip(stages.blocks, followers, strict=True)):
        places = (block["qkv"], block["up"]) if norm_first else (block["up"], follower)
        for name, stage in zip(("norm1", "norm2"), places, strict=True):
            if stage is not stages.head:
                affines = stage[0].affines
            else:  # the last block's norm and the final one both stand here
                affines = [final.pop(0)] if final and block["up"][0].affines else []
            if affines:
                found[f"blocks.layers.{n}.{name}"] = affines[0]
    return found | ({"blocks.norm": final[0]} if final else {})


def gain_and_bias(affine: Affine | None, width: int) -> tuple[Tensor, Tensor]:
    gain = torch.ones(width) if affine is None or affine.gain is None else affine.gain.cpu()
    bias = torch.zeros(width) if affine is None or affine.bias is None else affine.bias.cpu()
    return (gain, bias) if len(gain) == len(bias) == width else gain_and_bias(None, width)


def make_state(recipe: Recipe, stages: Stages, positions: Tensor) -> dict[str, Tensor]:
    width = stages.table.size(1)
    affines = place_affines(stages, recipe.norm_first)
    state = {"tok.weight": scaled(stages.table[: recipe.vocab_size], recipe.embedding_scale)}
    if not recipe.attention.rope_theta:
        state["pos.weight"] = positions

    def add_linear(name: str, stage: Stage | None, arrange: Callable[[Tensor], Tensor]) -> None:
        parts = (stage.weight(), stage.bias()) if stage else (torch.eye(width), torch.zeros(width))
        for end, tensor in zip(("weight", "bias"), parts, strict=True):
            state[name + end] = arrange(tensor)

    def add_norm(name: str, norm: Norm, reader: str | None) -> None:
        gain, bias = gain_and_bias(affines.get(name), width)
        state[f"{name}.weight"] = scaled(gain, norm.factor)
        if norm.kind == "layernorm":
            state[f"{name}.bias"] = bias
        elif reader and bias.any():  # an RMSNorm's bias passes into the layer that reads it
            state[f"{reader}bias"] = state[f"{reader}bias"] + state[f"{reader}weight"] @ bias

    for n, block in enumerate(stages.blocks):
        layer = f"blocks.layers.{n}."
        add_linear(layer + "self_attn.in_proj_", block["qkv"], recipe.attention.arrange)
        add_linear(layer + "self_attn.out_proj.", block.get("out"), partial(scaled, scale=branch_scale(block, "out")))
        add_linear(
            layer + "linear1.", block["up"], lambda t: t if recipe.gate_and_up is None else t[recipe.gate_and_up]
        )
        add_linear(layer + "linear2.", block["down"], partial(scaled, scale=branch_scale(block, "down")))
        add_norm(layer + "norm1", recipe.norm, layer + "self_attn.in_proj_" if recipe.norm_first else None)
        add_norm(layer + "norm2", recipe.norm, layer + "linear1." if recipe.norm_first else None)
    add_linear("head.", stages.head, lambda tensor: scaled(tensor[: recipe.vocab_size], recipe.logit_scale))
    if recipe.final_norm:
        add_norm("blocks.norm", recipe.final_norm, "head.")
    if stages.head[0].bias is None and not state["head.bias"].any():
        del state["head.bias"]
    return state


def make_model(recipe: Recipe, stages: Stages, positions: Tensor) -> TinyLM:
    state = make_state(recipe, stages, positions)
    state = {name: tensor.clone() if tensor.is_inference() else tensor for name, tensor in state.items()}
    is_usual = recipe.norm.epsilon == USUAL_EPSILONS[recipe.norm.kind]
    final = recipe.final_norm
    if final and final.epsilon == recipe.norm.epsilon != USUAL_EPSILONS[final.kind]:
        is_usual = False
    config = Config(
        vocab_size=recipe.vocab_size,
        d_model=stages.table.size(1),
        n_head=recipe.attention.n_head,
        n_layer=len(stages.blocks),
        d_ff=stages.blocks[0]["down"].shape[1],
        block_size=recipe.block_size,
        activation=recipe.activation,
        final_norm=final.kind if final else "none",
        tie_word_embeddings=state["head.weight"].equal(state["tok.weight"]),
        head_bias="head.bias" in state,
        norm=recipe.norm.kind,
        norm_first=recipe.norm_first,
        norm_eps=None if is_usual else recipe.norm.epsilon,
        gated_mlp=recipe.gate_and_up is not None,
        positions="rope" if recipe.attention.rope_theta else "learned",
        rope_theta=recipe.attention.rope_theta or Config.rope_theta,
    )
    return assemble(TinyLM, state, config)
