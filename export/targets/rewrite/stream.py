"""Folds that rewrite the residual stream of pre-norm blocks, in a wider one.

A vector whose channels sum to zero gets the same from a LayerNorm as from an RMSNorm. So the stream is kept centred,
with its mean in a pair of spare channels, as +mean and -mean. Its norms may then be of either kind.
"""

import math

import torch
from torch import Tensor

from modeling_tinyllm import Config, TinyLM

from ...convert import Part, PartsByRole
from .layers import NEVER, make_linear_mlp, widen_mlps
from .parts import (
    change_outputs,
    change_parts,
    change_weight,
    get_epsilon,
    has_bias,
    make_idle_block,
    pad_columns,
    pad_rows,
    rebuild,
    strip_norms,
    take_parts,
)

SPARE = 4  # channels: the mean's pair, and then a pair that holds a constant
FAINT = 1 / 128  # the share at which the mean is carried past LayerNorms, which must not notice it
SWAMP = 2048  # how much more than the stream a readout writes. The error goes as 1 / SWAMP, and float16 sets the limit
BALLAST = 32768  # a constant beside which the stream is so small that a norm is linear


def has_readout(old: Config, new: Config) -> bool:
    """Whether the last block is one that `recast_norms` has added."""
    return old.norm_first and new.n_layer > old.n_layer


def make_basis(d: int, width: int, share: float) -> Tensor:
    """(width, d), from the old stream to the new. At a share of 1 it keeps the mean square, and so the epsilon."""
    basis = pad_rows(torch.eye(d) - 1 / d, width)
    if share:
        basis[d] = share / math.sqrt(2 * d)
        basis[d + 1] = -basis[d]
    return basis * math.sqrt(width / d)


def make_inverse(d: int, width: int, share: float) -> Tensor:
    """(d, width), from the new stream to the old. At a share of 0 the mean is left out."""
    return make_basis(d, width, share and 1 / share).T * (d / width)


def recast_norms(model: TinyLM, kind: str, width: int) -> TinyLM:
    """All norms become this kind, the final one included. Only a LayerNorm may leave the head a bias."""
    config = model.config
    d = config.d_model
    needs_constant = kind == "rmsnorm" and has_bias(take_parts(model), "final_norm", "head")
    needs_readout = config.final_norm != "none" and (config.final_norm != config.norm or needs_constant)
    if needs_readout:
        model = widen_mlps(model, d if config.gated_mlp else 2 * d)
    shares = {"rmsnorm": 1.0, "layernorm": 0.0}  # of the mean, as each kind of norm sees it
    share = shares[config.norm] or (0.0 if config.final_norm == "layernorm" else FAINT)

    shrink = min(1.0, 0.5 / measure_stream(model)) if needs_readout else 1.0  # so that it is swamped the more
    basis = make_basis(d, width, share) * shrink
    inverse = make_inverse(d, width, shares[config.norm])
    table = change_weight(lambda weight: weight @ basis.T)
    writer = change_outputs(lambda rows: basis @ rows)
    reader = change_weight(lambda weight: weight @ inverse)
    parts = strip_norms(take_parts(model))
    parts = change_parts(parts, tok=table, pos=table, qkv=reader, out=writer, up=reader, down=writer)

    head = parts[None, "head"]
    if config.final_norm == "none":
        parts |= add_ballast(parts, config.n_layer - 1, head.weight @ make_inverse(d, width, share))
    else:
        final_share = shares[config.final_norm]
        parts[None, "head"] = Part(head.weight @ make_inverse(d, width, final_share), head.bias)
        if needs_readout:
            mlp = make_linear_mlp(model, make_inverse(d, width, share), SWAMP * make_basis(d, width, final_share))
            parts |= make_idle_block(parts, config.n_layer) | {(config.n_layer, role): mlp[role] for role in mlp}
        if needs_constant:
            parts |= carry_head_bias(parts, config.n_layer)
    if not has_bias(parts, "head"):
        parts[None, "head"] = Part(parts[None, "head"].weight)
    return rebuild(model, parts, norm=kind, final_norm=kind, norm_eps=get_epsilon(config, config.norm) * shrink**2)


def measure_stream(model: TinyLM) -> float:
    """Its root mean square before the final norm, on a fixed run of ids."""
    seen = []
    ids = torch.arange(min(32, model.block_size)) * 7919 % model.vocab_size
    with model.get_submodule("blocks.norm").register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(ids[None])
    return float(seen[0].square().mean(2).sqrt().median().clamp(min=1e-9))


def write_constant(down: Part, value: float) -> Part:
    """The MLP also adds +value and -value to the last two channels."""
    bias = torch.zeros(len(down.weight)) if down.bias is None else down.bias.clone()
    bias[-2:] = torch.tensor([value, -value])
    return Part(down.weight, bias)


def read_constant(weight: Tensor, bias: Tensor | None, value: float) -> Part:
    """The head gets its bias from that pair, which reaches it as +value and -value."""
    if bias is not None:
        weight[:, -2:] = bias[:, None] * torch.tensor([0.5, -0.5]) / value
    return Part(weight)


def add_ballast(parts: PartsByRole, last: int, head: Tensor) -> PartsByRole:
    """For a model without a final norm: the one that it gets only divides by a constant."""
    constant = math.sqrt(head.size(1) / 2)  # what the norm makes of the ballast
    gain = torch.full(head.shape[1:], BALLAST / constant)
    gain[-2:] = 1 / constant
    return {
        (last, "down"): write_constant(parts[last, "down"], BALLAST),
        (None, "final_norm"): Part(gain),
        (None, "head"): read_constant(head, parts[None, "head"].bias, 1),
    }


def carry_head_bias(parts: PartsByRole, readout: int) -> PartsByRole:
    """What a readout writes is normalised already, so a constant beside it passes the final norm as a constant."""
    weight, bias, _ = parts[None, "head"]
    width = weight.size(1)
    return {
        (readout, "down"): write_constant(parts[readout, "down"], SWAMP),
        (None, "final_norm"): Part(torch.full([width], math.sqrt(1 + 2 / width))),
        (None, "head"): read_constant(weight, bias, 1),
    }


def mute_by_channel(model: TinyLM, muted: list[int], width: int) -> TinyLM:
    """For RMSNorms and no biases. The last channel holds a small positive constant, which only these rows read.

    The stream's mean square is doubled, and the constant adds one epsilon more, so each norm gives what it did.
    """
    config = model.config
    growth = math.sqrt(width / config.d_model)
    constant = math.sqrt(width * get_epsilon(config, "rmsnorm"))
    writer = change_outputs(lambda rows: pad_rows(rows * growth * math.sqrt(2), width))
    reader = change_weight(lambda weight: pad_columns(weight, width))
    norm = change_weight(lambda gain: pad_rows(gain / growth, width))
    parts = change_parts(take_parts(model), norm1=norm, norm2=norm, final_norm=norm, out=writer, down=writer)
    parts = change_parts(parts, tok=reader, qkv=reader, up=reader, head=reader)
    parts[None, "tok"].weight.mul_(growth * math.sqrt(2))[:, -1] = constant
    parts[None, "final_norm"].weight[-1] = 100 / constant
    parts[None, "head"].weight[muted, -1] = NEVER
    return rebuild(model, parts)
