"""Bits per character, and the nats a token that int8 adds: python -m benchmarks.quality FOLDER FILE...

A file is cut at each <|endoftext|>, or else into pieces of 1,000 characters. Each is scored after that token, up to
the window or 512 tokens.
"""

import argparse
import math
from statistics import fmean

import onnx_tinyllm
from modeling_tinyllm import Limits, Memory, Row, Sampler, TinyLM, read_text, require_tokenizer

END = "<|endoftext|>"


def token_by_token(model: TinyLM, documents: list[list[int]]) -> list[float]:
    """Log-probabilities from the one-token steps that generation takes, which use other kernels than `score`."""
    logprobs = []
    for ids in documents:
        row = Row(ids[:1], Limits(model.block_size, 1, len(ids)))
        step = model._choose_reader(Memory(), [row], Sampler()).step
        for token in ids[1:]:
            logprobs.append(float(step([row])[0].log_softmax(0)[token]))
            row.append(token)
    return logprobs


def read_documents(model: TinyLM, path: str, budget: int) -> list[list[int]]:
    text = read_text(path)
    pieces = text.split(END) if END in text else [text[start : start + 1000] for start in range(0, len(text), 1000)]
    tokenizer = require_tokenizer(model)
    documents = []
    for piece in filter(None, map(str.strip, pieces)):
        ids = tokenizer.encode(END + piece)[: min(model.block_size, 512) + 1]
        documents.append(tokenizer.encode(tokenizer.decode(ids).rstrip("\ufffd")))  # so as to end on a whole character
        if (budget := budget - len(ids)) <= 0:
            break
    return documents


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--tokens", type=int, default=10**9, help="use only about so many of each file")
    options = parser.parse_args()
    model = TinyLM.from_pretrained(options.folder)
    kinds = {"add-on": onnx_tinyllm.TinyLM, "model file": TinyLM}
    quantized = {name: kind.from_pretrained(options.folder, quantize="int8") for name, kind in kinds.items()}
    for path in options.files:
        documents = read_documents(model, path, options.tokens)
        texts = [require_tokenizer(model).decode(ids) for ids in documents]
        characters = sum(len(text) - len(END) for text in texts)
        exact = [logprob for score in model.score(texts) for logprob in score.logprobs]
        print(
            f"{path}: {len(exact):,} tokens, {-sum(exact) / math.log(2) / characters:.4f} bits a character in float32"
        )
        for name, int8 in quantized.items():
            scored = [logprob for score in int8.score(texts) for logprob in score.logprobs]
            for way, logprobs in (("score", scored), ("token by token", token_by_token(int8, documents))):
                print(f"  {name}, {way}: {fmean(exact) - fmean(logprobs):+.4f}", flush=True)


if __name__ == "__main__":
    main()
