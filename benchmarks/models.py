"""Write one shape, with random weights, in every contestant's format. The peers run a GPT-2 of that shape."""

from pathlib import Path
from typing import Any

import ctranslate2.converters
import gguf
import torch
import transformers

from modeling_tinyllm import TinyLM, Tokenizer

from .contestants import spell


def write_models(folder: Path, shape: dict[str, int]) -> None:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ours = TinyLM(**shape)  # type: ignore[arg-type]
    ours.tokenizer = Tokenizer.from_text(spell(range(shape["vocab_size"])))  # no end token, so no run stops early
    ours.save_pretrained(folder / "tinyllm")

    names = {"n_embd": "d_model", "n_inner": "d_ff", "n_positions": "block_size"}
    sizes = {name: shape[names.get(name, name)] for name in (*names, "vocab_size", "n_head", "n_layer")}
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
    gpt2.save_pretrained(folder / "gpt2")
    marks = dict.fromkeys(("bos_token", "eos_token", "unk_token"), spell([0]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tinyllm/tokenizer.json"), **marks)
    tokenizer.save_pretrained(folder / "gpt2")
    for precision in ("float32", "int8"):
        converter = ctranslate2.converters.TransformersConverter(str(folder / "gpt2"))
        converter.convert(str(folder / f"ct2-{precision}"), quantization=precision)
    for precision in ("F32", "Q8_0"):
        write_gguf(folder / f"{precision}.gguf", gpt2, shape, gguf.GGMLQuantizationType[precision])


def write_gguf(path: Path, gpt2: Any, shape: dict[str, int], precision: Any) -> None:
    writer, names = gguf.GGUFWriter(path, "gpt2"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, shape["n_layer"])
    writer.add_block_count(shape["n_layer"])
    writer.add_context_length(shape["block_size"])
    writer.add_embedding_length(shape["d_model"])
    writer.add_feed_forward_length(shape["d_ff"])
    writer.add_head_count(shape["n_head"])
    writer.add_layer_norm_eps(1e-5)
    writer.add_vocab_size(shape["vocab_size"])
    writer.add_tokenizer_model("none")
    for name, parameter in gpt2.named_parameters():
        array = (parameter.t() if ".h." in name else parameter).detach().contiguous().numpy()
        kind = precision if array.ndim == 2 and "wpe" not in name else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
