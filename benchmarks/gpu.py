"""Tokens a second on a GPU, beside transformers with the same random weights.

python -m benchmarks.gpu --device cuda
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers

from export import export
from modeling_tinyllm import TinyLM

from .compare import SHAPES
from .workloads import rate, tokens

NO_ENDS = {"bos_token_id": None, "eos_token_id": None}
NEW_TOKENS = 128


def make_config(name: str) -> Any:
    vocab_size, width, heads, layers, inner, window = SHAPES[name]
    shared = {"vocab_size": vocab_size, "hidden_size": width, "num_attention_heads": heads, **NO_ENDS}
    shared |= {"num_hidden_layers": layers, "max_position_embeddings": window, "tie_word_embeddings": True}
    if name == "SmolLM2":
        return transformers.LlamaConfig(intermediate_size=inner, num_key_value_heads=3, **shared)
    return transformers.GPT2Config(n_inner=inner, **shared)


def measure(generators: list[Callable[[torch.Tensor], Any]], rows: int, device: str) -> list[float]:
    """They take turns. The first round warms up, and is left out."""

    def run(generate: Callable[[torch.Tensor], Any]) -> float:
        ids = torch.tensor([tokens(16) for _ in range(rows)], device=device)
        return rate(lambda: generate(ids)[:, 16:].tolist(), rows, NEW_TOKENS)

    rounds = [[run(generate) for generate in generators] for _ in range(4)]
    return [statistics.median(rates) for rates in zip(*rounds[1:], strict=True)]


def compare(name: str, device: str) -> None:
    theirs = transformers.AutoModelForCausalLM.from_config(make_config(name)).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(f"{folder}/theirs")
        export(f"{folder}/theirs", f"{folder}/ours", no_tokenizer=True)
        ours = TinyLM.from_pretrained(f"{folder}/ours", device)
    theirs.to(device)
    sampling = {"max_new_tokens": NEW_TOKENS, "do_sample": True, "temperature": 0.8, "top_k": 40, "pad_token_id": 0}
    generators = [
        lambda ids: ours.generate(ids, NEW_TOKENS),
        lambda ids: theirs.generate(ids, attention_mask=torch.ones_like(ids), **sampling),
    ]
    cells = [measure(generators, rows, device) for rows in (1, 16)]
    print(f"| {name} |", *(f"{a:,.0f} / {b:,.0f} ({a / b:.2f}) |" for a, b in cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n| | One prompt | 16 prompts |")
    for shape in args.shapes:
        compare(shape, args.device)
