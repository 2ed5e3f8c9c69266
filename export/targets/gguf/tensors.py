"""A model's settings and tensors in a GGUF file, and the model that such a file holds."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from modeling_tinyllm import TinyLM, assemble_model

from ...convert import pair_halves
from ..rewrite.forms import BLOCK, Form
from ..rewrite.parts import get_epsilon
from ..rewrite.pieces import Piece, list_pieces, list_rows

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"gpt2": "gpt2", "gpt_neox": "gptneox", "llama": "llama", "qwen3": "qwen3"}
FILE_TYPES = {"float32": "ALL_F32", "float16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}
NAMES = {
    "tok": "token_embd",
    "pos": "position_embd",
    "norm1": "blk.{}.attn_norm",
    "q_norm": "blk.{}.attn_q_norm",
    "k_norm": "blk.{}.attn_k_norm",
    "out": "blk.{}.attn_output",
    "norm2": "blk.{}.ffn_norm",
    "down": "blk.{}.ffn_down",
    "final_norm": "output_norm",
}
FUSED = {"qkv": "blk.{}.attn_qkv", "up": "blk.{}.ffn_up"}
APART = {"q": "blk.{}.attn_q", "k": "blk.{}.attn_k", "v": "blk.{}.attn_v"}
APART |= {"gate": "blk.{}.ffn_gate", "gated": "blk.{}.ffn_up"}


def list_tensors(form: Form) -> Iterator[tuple[Piece, Tensor]]:
    family, model = form
    names = NAMES | (APART if model.config.gated_mlp else FUSED)
    if family == "gpt_neox" or not model.config.tie_word_embeddings:
        names["head"] = "output"
    rows = list_rows(model.config)
    if family == "llama":  # its rotary pairs are neighbours
        for key in "qk":
            role, halves = rows[key]
            rows[key] = (role, halves[pair_halves(halves, model.config.d_head).argsort()])
    state = dict(model.named_parameters(remove_duplicate=False))
    for piece in list_pieces(model, names, rows):
        tensor = state[piece.ours].detach()[piece.rows]
        if not (model.config.gated_mlp and piece.name.endswith(".bias")) or tensor.any():  # there they are optional
            yield piece, tensor


def choose_type(name: str, tensor: Tensor, dtype: str, delicate: tuple[str, ...]) -> gguf.GGMLQuantizationType:
    if dtype == "float32" or tensor.dim() == 1 or name.startswith(NAMES["pos"]):
        return Type.F32
    return Type.Q8_0 if dtype == "q8_0" and tensor.size(1) % BLOCK == 0 and not name.startswith(delicate) else Type.F16


def add_network(writer: gguf.GGUFWriter, form: Form, dtype: str, delicate: tuple[str, ...]) -> None:
    """Tensors whose names start as one of `delicate` are kept from Q8_0."""
    config = form.model.config
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.block_size)
    writer.add_embedding_length(config.d_model)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_block_count(config.n_layer)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.head_counts[1])
    writer.add_key_length(config.d_head)
    writer.add_value_length(config.d_head)
    add_epsilon = writer.add_layer_norm_eps if config.norm == "layernorm" else writer.add_layer_norm_rms_eps
    add_epsilon(get_epsilon(config, config.norm))
    if config.positions == "rope":
        writer.add_rope_dimension_count(config.d_head)
        writer.add_rope_freq_base(float(config.rope_theta))
    if form.family == "gpt_neox":
        writer.add_parallel_residual(False)
    for piece, tensor in list_tensors(form):
        kind = choose_type(piece.name, tensor, dtype, delicate)
        writer.add_tensor(piece.name, gguf.quantize(tensor.contiguous().numpy(), kind), raw_dtype=kind)


def read_network(path: Path, form: Form) -> TinyLM:
    """The form's settings, with the tensors that the file holds."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    state = {name: torch.zeros_like(parameter) for name, parameter in form.model.named_parameters()}
    for piece, _ in list_tensors(form):
        values = gguf.dequantize(stored[piece.name].data, stored[piece.name].tensor_type)
        state.get(piece.ours, state["tok.weight"])[piece.rows] = torch.from_numpy(np.array(values, np.float32))
    return assemble_model(TinyLM, state, form.model.config)
