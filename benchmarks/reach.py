"""How near llama.cpp and stock transformers come to a model: python -m benchmarks.reach MODEL TEXTFILE"""

import argparse
import random
import tempfile
from pathlib import Path

import llama_cpp
import torch
import transformers

from export import export
from export.options import DTYPES
from export.tokenizers.check import VARIED_TEXT, attempt
from modeling_tinyllm import TinyLM, Tokenizer


def cut_texts(tokenizer: Tokenizer, text: str, count: int) -> list[str]:
    """Stretches of the text, and of one with odd spacing and other scripts, less what the vocabulary lacks."""
    draw = random.Random(0)
    sources = [text, "".join(VARIED_TEXT)]
    sources = ["".join(c for c in source[:50_000] if attempt(tokenizer.encode, c) is not None) for source in sources]
    picks = [[draw.choice(sources) for _ in range(draw.randint(1, 4))] for _ in range(count)]
    return ["".join(source[draw.randrange(len(source)) :][: draw.randint(1, 80)] for source in own) for own in picks]


def measure_llama_cpp(model: TinyLM, path: Path, texts: list[str], windows: list[list[int]]) -> str:
    assert model.tokenizer
    theirs = llama_cpp.Llama(str(path), n_ctx=min(256, model.block_size), logits_all=True, verbose=False)
    equal = sum(theirs.tokenize(text.encode(), special=True) == model.tokenizer.encode_prompt(text) for text in texts)
    rows = model.tokenizer.vocab_size
    divergences = []
    for ids in windows:
        theirs.reset()
        theirs.eval(ids)
        found = torch.tensor(theirs.scores[: len(ids)]).double().log_softmax(1)[:, :rows]
        expected = model(torch.tensor([ids]))[0, :, :rows].double().log_softmax(1)
        divergences.append((expected.exp() * (expected - found)).sum(1))
    return f"mean KL {torch.cat(divergences).mean():.1e}, equal ids on {equal} of {len(texts)} texts"


def measure_transformers(model: TinyLM, folder: Path, windows: list[list[int]]) -> str:
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    theirs.generation_config.eos_token_id = None
    prompts = torch.tensor(windows)[:, :16]
    count = min(64, model.block_size - 16)
    found = theirs.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=count, do_sample=False)
    equal = (found == model.generate(prompts, count, temperature=0)).all(1).sum()
    return f"{type(theirs).__name__}, {count} equal greedy tokens after {equal} of {len(prompts)} prompts"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.reach", description=__doc__)
    parser.add_argument("model", help="a model folder")
    parser.add_argument("text", type=Path, help="text like its training text")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = TinyLM.from_pretrained(options.model)
    assert model.tokenizer
    text = options.text.read_text("utf-8-sig")
    texts = cut_texts(model.tokenizer, text, 500)
    length = min(256, model.block_size)
    windows = torch.tensor(model.tokenizer.encode(text[:20_000])).unfold(0, length, length)[:8].tolist()
    with tempfile.TemporaryDirectory() as folder:
        for dtype in DTYPES["gguf"]:
            export(options.model, path := Path(folder, f"{dtype}.gguf"), dtype=dtype)
            print(f"llama.cpp, {dtype}, {path.stat().st_size / 1e6:.1f} MB:", end=" ")
            print(measure_llama_cpp(model, path, texts, windows), flush=True)
        export(options.model, Path(folder, "hf"), format="hf")
        print(f"transformers: {measure_transformers(model, Path(folder, 'hf'), windows)}")


if __name__ == "__main__":
    main()
