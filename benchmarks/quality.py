"""Bits per character, and what int8 costs: python -m benchmarks.quality FOLDER FILE

Each document of FILE is scored after <|endoftext|>, cut at the window.
"""

import argparse
import math

import onnx_tinyllm
from modeling_tinyllm import Options, Row, Score, TinyLM, read_text

END = "<|endoftext|>"


def token_by_token(model: TinyLM, documents: list[list[int]]) -> list[float]:
    """Log-probabilities from the one-token steps that generation takes, which use other kernels than `score`."""
    logprobs = []
    for ids in documents:
        row = Row(ids[:1], model.block_size)
        step = model._step([row], Options(len(ids), slide=1))
        for token in ids[1:]:
            logprobs.append(float(step([row])[0].log_softmax(0)[token]))
            row.append(token, slide=1)
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("file")
    parser.add_argument("--documents", type=int, help="use only the first few")
    options = parser.parse_args()
    model = TinyLM.from_pretrained(options.folder)
    tokenizer = model._required_tokenizer()
    stories = [story.strip() for story in read_text(options.file).split(END) if story.strip()]
    documents = [tokenizer.encode(END + story)[: model.block_size + 1] for story in stories[: options.documents]]
    texts = [tokenizer.decode(ids) for ids in documents]
    characters = sum(len(text) - len(END) for text in texts)

    def scored(model: TinyLM) -> list[float]:
        return [logprob for score in model.score(texts) for logprob in score.logprobs]

    def show(name: str, logprobs: list[float]) -> None:
        score = Score.of(logprobs, characters)
        change = math.expm1(score.loss - exact.loss)
        print(
            f"{name:<28} perplexity {score.perplexity:.3f} ({change:+.2%}), {score.bits_per_char:.4f} bits a character",
            flush=True,
        )

    exact = Score.of(scored(model), characters)
    print(f"{len(documents)} documents, {len(exact.logprobs):,} tokens")
    show("float32", exact.logprobs)
    for name, kind in (("ONNX", onnx_tinyllm.TinyLM), ("torch", TinyLM)):
        int8 = kind.from_pretrained(options.folder, quantize="int8")
        show(f"{name} int8, score", scored(int8))
        show(f"{name} int8, token by token", token_by_token(int8, documents))


if __name__ == "__main__":
    main()
