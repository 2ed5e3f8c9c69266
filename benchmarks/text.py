"""Tokenizer throughput, and how time and memory grow with the input: python -m benchmarks.text FILE..."""

import argparse
import multiprocessing
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from modeling_tinyllm import TinyLM, Tokenizer, read_text

from .workloads import peak_megabytes, seconds

ROOT = Path(__file__).parent.parent
JOBS: dict[str, tuple[int, Callable[[Any, str, int], object]]] = {
    "encode, characters": (500_000, lambda model, text, n: model.tokenizer.encode(text[:n])),
    "encode without spaces, characters": (
        100_000,
        lambda m, t, n: m.tokenizer.encode("".join(filter(str.isalpha, t[: 2 * n]))[:n]),
    ),
    "score, characters": (50_000, lambda model, text, n: model.score(text[:n])),
    "complete 16 tokens, prompts": (1000, lambda m, t, n: m.complete([t[i : i + 20 + i % 60] for i in range(n)], 16)),
}


def grow(job: str, path: Path, size: int) -> tuple[float, float]:
    """Seconds, and the rise in peak memory, in a new process."""
    model, text = TinyLM.from_pretrained(ROOT), read_text(path)
    text *= 5_000_000 // len(text) + 1
    model.complete("Once", 2)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = peak_megabytes()
    return seconds(lambda: JOBS[job][1](model, text, size)), peak_megabytes() - before


def throughput(path: Path, text: str) -> list[float]:
    """Megabytes a second for ours and for `tokenizers`, each newly loaded so that no word is remembered."""
    times = []
    for _ in range(3):
        theirs = tokenizers.Tokenizer.from_file(str(path))
        encoders = (Tokenizer.from_file(path), theirs.compile() if hasattr(theirs, "compile") else theirs)
        times.append([seconds(partial(encoder.encode, text)) for encoder in encoders])
    return [len(text.encode()) / 1e6 / statistics.median(column) for column in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.text", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="UTF-8 text; the first is used for growth too")
    parser.add_argument("--tokenizer", type=Path, default=ROOT / "tokenizer.json")
    parser.add_argument("--no-growth", action="store_true")
    options = parser.parse_args()
    print(f"| MB/s | ours | tokenizers {tokenizers.__version__} |\n|---|--:|--:|")
    for path in options.files:
        print("| {} | {:.1f} | {:.1f} |".format(path.name, *throughput(options.tokenizer, read_text(path))), flush=True)
    if options.no_growth:
        return
    print("\n| job | size | seconds | MB | at ten times: seconds | MB |\n|---|--:|--:|--:|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for job, (size, _) in JOBS.items():
            cells = ["{:.2f} | {:.0f}".format(*pool.apply(grow, (job, options.files[0], n))) for n in (size, 10 * size)]
            print(f"| {job} | {size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
