"""Whole jobs on SmolLM2 with its full window, beside llama.cpp with its prefix reuse: python -m benchmarks.jobs"""

import argparse
import functools
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from .compare import SHAPES, SIZES, process
from .contestants import CONTESTANTS, Contestant
from .workloads import generation, measure_growth, seconds, tokens

NAMES = ("ours float32", "ours ONNX float32", "llama.cpp F32")
WINDOW = 8192


def time_turns(c: Contestant) -> tuple[float, float]:
    """The first token of turn 1 and of turn 11. Each turn adds 160 tokens to the history."""
    history = tokens(11 * 160)
    times = [seconds(functools.partial(c.answer, history[: turn * 160])) for turn in range(1, 12)]
    return times[0], times[-1]


def time_options(c: Contestant, length: int) -> tuple[float, float]:
    one, five = ([tokens(3) for _ in range(count)] for count in (1, 5))
    context = tokens(length)
    return seconds(lambda: c.score_options(context, one)), seconds(lambda: c.score_options(context, five))


def time_samples(c: Contestant, own: int, count: int) -> tuple[float, float]:
    """Each prompt is a start of 1,500 tokens, and so many of its `own`."""
    start = tokens(1500)
    ends = [tokens(own) for _ in range(6)]
    return seconds(lambda: c.branch(start, ends[:1], count)), seconds(lambda: c.branch(start, ends, count))


TIMED: dict[str, Callable[[Contestant], tuple[float, float]]] = {
    "First token of turn 1, and of turn 11": time_turns,
    "1 option and 5, after 500 tokens": lambda c: time_options(c, 500),
    "1 option and 5, after 100 tokens": lambda c: time_options(c, 100),
    "1 sample and 6, 8 new tokens": lambda c: time_samples(c, 0, 8),
    "1 prompt and 6 that share a start, likewise": lambda c: time_samples(c, 8, 8),
}
WEIGHED: dict[str, Callable[[Contestant], object]] = {
    "Reading 8,192 tokens": lambda c: c.generate([tokens(WINDOW)], 1),
    "Scoring them": lambda c: c.score(tokens(WINDOW)),
}


def prepare(folder: Path) -> None:
    from .models import write_models

    write_models(folder, dict(zip(SIZES, SHAPES["SmolLM2"], strict=True)) | {"block_size": WINDOW}, is_smollm2=True)


def run_job(job: str, name: str, folder: Path, rounds: int) -> str:
    kind, precision = CONTESTANTS[name]
    c = kind(folder, precision, len(os.sched_getaffinity(0)))
    c.load()
    generation(c, [16], 2)
    if job in WEIGHED:
        c.forget()
        elapsed, growth = measure_growth(lambda: WEIGHED[job](c))
        return f"{elapsed:.0f} s, {growth:,.0f} MB"
    one, many = map(statistics.median, zip(*(TIMED[job](c) for _ in range(rounds)), strict=True))
    return f"{one:.2f} s, {many:.2f} s ({many / one:.2f}x)"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="leave out the full windows")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with process() as writer:
            writer.submit(prepare, Path(folder)).result()
        print(f"| | {' | '.join(NAMES)} |\n|---|{'--:|' * len(NAMES)}")
        for job in TIMED if options.quick else TIMED | WEIGHED:
            cells = []
            for name in NAMES:
                with process() as worker:  # a new one, whose memory no earlier job has grown
                    cells.append(worker.submit(run_job, job, name, Path(folder), options.rounds).result())
            print(f"| {job} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
