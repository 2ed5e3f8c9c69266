"""What each option and each size of batch costs, on a trained model: python -m benchmarks.options FOLDER

The prompts are starts that the model has written, and each text ends when the model ends it, or at `--length`.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from .compare import process

OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "top_p alone": {"top_k": None, "top_p": 0.9},
    "top_p": {"top_p": 0.9},
    "min_p": {"min_p": 0.05},
    "no top_k": {"top_k": None},
    "penalty": {"repetition_penalty": 1.2},
    "stop": {"stop": ["\n\n\n", "The End"]},
    "details": {"details": True},
}


def measure(module: str, folder: Path, sizes: list[int], length: int, rounds: int) -> None:
    model = __import__(module).TinyLM.from_pretrained(folder)
    prompts = ["One day" + text for text in model.complete(["One day"] * max(sizes), 8, temperature=1.2, seed=0)]

    def rate(rows: int, options: dict[str, Any], seed: int, count: int) -> float:
        started = time.perf_counter()
        model.complete(prompts[:rows], length, seed=seed, **options)
        return count / (time.perf_counter() - started)

    for rows in sizes:
        rates: dict[str, list[float]] = {name: [] for name in OPTIONS}
        for seed in range(rounds):
            for name, options in OPTIONS.items():  # the same seed draws the same tokens, which this first call counts
                counted = model.complete(prompts[:rows], length, seed=seed, **options | {"details": True})
                rates[name].append(rate(rows, options, seed, sum(len(text.ids) for text in counted)))
        plain, *others = map(statistics.median, rates.values())
        print(f"| {module}, {rows} | {plain:,.0f} | {' | '.join(f'{x / plain:.2f}' for x in others)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.options", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 300])
    parser.add_argument("--length", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"| Prompts | {' | '.join(OPTIONS)} |\n|---|{'--:|' * len(OPTIONS)}")
    for module in ("modeling_tinyllm", "onnx_tinyllm"):
        with process() as worker:
            worker.submit(measure, module, options.folder, options.rows, options.length, options.rounds).result()


if __name__ == "__main__":
    main()
