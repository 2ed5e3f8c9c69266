"""Write one shape in every contestant's format: a GPT-2 with random weights for the peers, or SmolLM2 for all."""

from pathlib import Path

import ctranslate2.converters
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
    for precision, dtype in (("F32", "float32"), ("Q8_0", "q8_0")):  # with an end token, it needs no row more
        export(folder / "hf", folder / f"{precision}.gguf", tokenizer=characters, eos_token=spell([0]), dtype=dtype)
