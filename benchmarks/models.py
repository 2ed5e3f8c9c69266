"""Write one shape in every contestant's format: a GPT-2 with random weights for the peers, or SmolLM2 for all."""

from pathlib import Path
from typing import Any

import ctranslate2.converters
import gguf
import torch
import transformers

from export import export
from modeling_tinyllm import TinyLM, Tokenizer

from .contestants import spell

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_ENDS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}  # so that no run stops early


def write_models(folder: Path, shape: dict[str, int], is_smollm2: bool) -> None:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    characters = Tokenizer.from_text(spell(range(shape["vocab_size"])))
    if is_smollm2:
        settings = {"max_position_embeddings": shape["block_size"], **NO_ENDS}
        theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, **settings)
        theirs.generation_config = transformers.GenerationConfig()
        theirs.save_pretrained(folder / "hf")
        export(folder / "hf", folder / "tinyllm", tokenizer=characters)
    else:
        ours = TinyLM(**shape)
        ours.tokenizer = characters
        ours.save_pretrained(folder / "tinyllm")
        names = {"n_embd": "d_model", "n_inner": "d_ff", "n_positions": "block_size"}
        sizes = {name: shape[names.get(name, name)] for name in (*names, "vocab_size", "n_head", "n_layer")}
        theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **NO_ENDS))
        theirs.save_pretrained(folder / "hf")

    marks = dict.fromkeys(("bos_token", "eos_token", "unk_token"), spell([0]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tinyllm/tokenizer.json"), **marks)
    tokenizer.save_pretrained(folder / "hf")
    for precision in ("float32", "int8"):
        converter = ctranslate2.converters.TransformersConverter(str(folder / "hf"))
        converter.convert(str(folder / f"ct2-{precision}"), quantization=precision)
    for precision in ("F32", "Q8_0"):
        write_gguf(folder / f"{precision}.gguf", theirs, shape, gguf.GGMLQuantizationType[precision])


def write_gguf(path: Path, model: Any, shape: dict[str, int], precision: Any) -> None:
    """For timing only: a Llama's rotary pairs are left in transformers' order."""
    family = model.config.model_type
    writer = gguf.GGUFWriter(path, family)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], shape["n_layer"])
    writer.add_block_count(shape["n_layer"])
    writer.add_context_length(shape["block_size"])
    writer.add_embedding_length(shape["d_model"])
    writer.add_feed_forward_length(shape["d_ff"])
    writer.add_head_count(shape["n_head"])
    writer.add_head_count_kv(getattr(model.config, "num_key_value_heads", shape["n_head"]))
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape["vocab_size"])
    writer.add_tokenizer_model("none")
    for name, parameter in model.named_parameters():
        array = (parameter.t() if ".h." in name else parameter).detach().contiguous().numpy()
        kind = precision if array.ndim == 2 and "wpe" not in name else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
