"""Bits per character, and what int8 costs: python -m benchmarks.quality FOLDER FILE

Each document of FILE is scored after <|endoftext|>, cut at the window.
"""

import argparse
import math
from unittest.mock import patch

import modeling_tinyllm
from modeling_tinyllm import END_OF_TEXT, Row, Score, TinyLM, read_text


def token_by_token(model: TinyLM, documents: list[list[int]]) -> list[float]:
    """Log-probabilities from the one-token steps that generation takes, which use other kernels than `score`."""
    engine, logprobs = model._engine(), []
    with engine.running():
        for ids in documents:
            row = Row(ids[:1], model.block_size)
            engine.open(1, len(ids))
            for token in ids[1:]:
                logprobs.append(float(engine.next_logits([row])[0].log_softmax(0)[token]))
                row.tokens, row.cached = [*row.tokens, token], True
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("file")
    parser.add_argument("--documents", type=int, help="use only the first few")
    options = parser.parse_args()
    model, int8 = (TinyLM.from_pretrained(options.folder, quantize=quantize) for quantize in (None, "int8"))
    tokenizer = model._required_tokenizer()
    stories = [story.strip() for story in read_text(options.file).split(END_OF_TEXT) if story.strip()]
    documents = [
        tokenizer.encode(END_OF_TEXT + story)[: model.block_size + 1] for story in stories[: options.documents]
    ]
    texts = [tokenizer.decode(ids) for ids in documents]
    characters = sum(len(text) - len(END_OF_TEXT) for text in texts)

    def scored(model: TinyLM) -> list[float]:
        return [logprob for score in model.score(texts) for logprob in score.logprobs]

    results = {
        "float32": scored(model),
        "int8, generation": token_by_token(int8, documents),
        "int8, score": scored(int8),
    }
    with patch.object(modeling_tinyllm, "has_vnni", lambda: True):
        results["int8, score with the VNNI kernel"] = scored(int8)
    print(f"{len(documents)} documents, {len(results['float32']):,} tokens")
    exact = Score.of(results["float32"], characters)
    for name, logprobs in results.items():
        score = Score.of(logprobs, characters)
        change = math.expm1(score.loss - exact.loss)
        print(
            f"{name:<33} perplexity {score.perplexity:.3f} ({change:+.2%}), {score.bits_per_char:.4f} bits a character"
        )


if __name__ == "__main__":
    main()
