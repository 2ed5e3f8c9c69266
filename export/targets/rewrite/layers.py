"""Folds that leave the residual stream as it is: of heads, MLPs, the last norm and the tables."""

import torch
from torch import Tensor

from modeling_tinyllm import ACTIVATIONS, TinyLM

from ...convert import Part
from .parts import (
    absorb_norm,
    change_outputs,
    change_parts,
    change_weight,
    has_bias,
    list_shared_rows,
    make_idle_block,
    pad_columns,
    pad_rows,
    rebuild,
    take_parts,
)

NEVER = -6e4  # the logit of a row that is never drawn. It fits float16


def spread_heads(model: TinyLM, n_head: int) -> TinyLM:
    """Every head gets keys and values of its own, and empty heads make up the count."""
    config = model.config
    if config.head_counts == [n_head] * 3:
        return model
    shared = list_shared_rows(config.n_head, config.head_counts[1], config.d_head)
    width = n_head * config.d_head

    def spread(qkv: Tensor) -> Tensor:
        q, k, v = qkv.split([count * config.d_head for count in config.head_counts])
        return torch.cat([pad_rows(rows, width) for rows in (q, k[shared], v[shared])])

    widen = change_weight(lambda weight: pad_columns(weight, width))
    parts = change_parts(take_parts(model), qkv=change_outputs(spread), out=widen)
    return rebuild(model, parts, n_head=n_head, n_kv_head=None)


def widen_mlps(model: TinyLM, d_ff: int) -> TinyLM:
    """Empty units make up the count."""
    config = model.config
    if config.d_ff >= d_ff:
        return model
    up = change_outputs(lambda rows: torch.cat([pad_rows(half, d_ff) for half in rows.split(config.d_ff)]))
    down = change_weight(lambda weight: pad_columns(weight, d_ff))
    return rebuild(model, change_parts(take_parts(model), up=up, down=down))


def replace_relu(model: TinyLM, activation: str, sharpness: float) -> TinyLM:
    """ReLU is `activation(kx) / k` for a large k. In a gated MLP only the gate is scaled."""
    d_ff = model.config.d_ff
    up = change_outputs(lambda rows: torch.cat([rows[:d_ff] * sharpness, rows[d_ff:]]))
    down = change_weight(lambda weight: weight / sharpness)
    return rebuild(model, change_parts(take_parts(model), up=up, down=down), activation=activation)


def gate_mlps(model: TinyLM) -> TinyLM:
    """ReLU squared is `relu(x) * x`. Any other activation gates a constant 1, which takes a bias."""
    config = model.config
    if config.gated_mlp:
        return model
    if config.activation == "relu2":
        parts = change_parts(take_parts(model), up=change_outputs(lambda rows: torch.cat([rows, rows])))
        return rebuild(model, parts, gated_mlp=True, activation="relu")

    def add_ones(up: Part) -> Part:
        assert up.bias is not None
        return Part(pad_rows(up.weight, 2 * config.d_ff), torch.cat([up.bias, torch.ones(config.d_ff)]))

    return rebuild(model, change_parts(take_parts(model), up=add_ones), gated_mlp=True)


def make_linear_mlp(model: TinyLM, reads: Tensor, writes: Tensor) -> dict[str, Part]:
    """The parts of an MLP that gives `writes @ reads @ x`."""
    config = model.config
    if config.gated_mlp:  # a constant gate
        gate = torch.full([config.d_ff], 16.0)
        up = torch.cat([torch.zeros(config.d_ff, reads.size(1)), pad_rows(reads, config.d_ff)])
        down = pad_columns(writes, config.d_ff) / ACTIVATIONS[config.activation](gate)
        return {"up": Part(up, pad_rows(gate, len(up))), "down": Part(down)}
    steep = 32  # act(x) - act(-x) = x, and llama.cpp's GELU is exact only far from 0
    up = pad_rows(torch.cat([reads, -reads]) * steep, config.d_ff)
    down = pad_columns(torch.cat([writes, -writes], 1) / steep, config.d_ff)
    return {"up": Part(up), "down": Part(down)}


def fold_head_bias(model: TinyLM) -> TinyLM:
    """A LayerNorm's output sums to zero. With a bias of 1 it sums to the width, and so can carry the head's bias."""
    config = model.config
    if not config.head_bias:
        return model
    parts = take_parts(model)
    head = Part(parts[None, "head"].weight)
    if has_bias(parts, "head"):
        last = (config.n_layer - 1, "norm2") if config.final_norm == "none" else (None, "final_norm")
        weight, bias, _ = absorb_norm(parts[last], parts[None, "head"])
        assert bias is not None
        head = Part(weight - weight.mean(1, keepdim=True) + bias[:, None] / config.d_model)
        parts[last] = Part(torch.ones(config.d_model), torch.ones(config.d_model))
    return rebuild(model, parts | {(None, "head"): head})


def fold_final_norm(model: TinyLM) -> TinyLM:
    """After post-norm blocks, it becomes the second norm of one more block, which does nothing else."""
    if model.config.final_norm == "none":
        return model
    parts = take_parts(model)
    parts |= make_idle_block(parts, model.config.n_layer)
    parts[model.config.n_layer, "norm2"] = parts.pop((None, "final_norm"))
    return rebuild(model, parts, final_norm="none")


def resize_vocabulary(model: TinyLM, rows: int) -> TinyLM:
    if rows == model.vocab_size:
        return model
    resize = change_outputs(lambda table: pad_rows(table[:rows], rows))
    return rebuild(model, change_parts(take_parts(model), tok=resize, head=resize))


def mute_by_bias(model: TinyLM, muted: list[int]) -> TinyLM:
    if not muted:
        return model
    parts = take_parts(model)
    weight, bias, _ = parts[None, "head"]
    bias = torch.zeros(len(weight)) if bias is None else bias
    return rebuild(model, parts | {(None, "head"): Part(weight, bias.index_fill(0, torch.tensor(muted), NEVER))})


def extend_positions(model: TinyLM, rows: int) -> TinyLM:
    """Past the window, the table's second half comes round again."""
    window = model.block_size
    if rows == window:
        return model
    repeated = window // 2 + torch.arange(rows - window) % (window - window // 2)
    extend = change_weight(lambda table: torch.cat([table, table[repeated]]))
    return rebuild(model, change_parts(take_parts(model), pos=extend))
