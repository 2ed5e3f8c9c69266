"""Time TinyLM beside its peers, in turns, and print medians and ratios: python -m benchmarks.compare"""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .contestants import CONTESTANTS, Contestant
from .workloads import WORKLOADS, generation

SIZES = ("vocab_size", "d_model", "n_head", "n_layer", "d_ff", "block_size")
SHAPES = {
    "demo": (2048, 192, 6, 4, 768, 256),
    "17M": (16000, 384, 6, 6, 1536, 384),
    "29M": (8000, 512, 8, 8, 2048, 512),
    "GPT-2": (50257, 768, 12, 12, 3072, 1024),
    "SmolLM2": (49152, 576, 9, 30, 1536, 512),  # its own weights, with a shorter window
}
contestant: Contestant  # each process has one: the libraries' thread pools would get in each other's way


def enter(name: str, folder: Path, threads: int) -> None:
    global contestant
    kind, precision = CONTESTANTS[name]
    contestant = kind(folder, precision, threads)
    contestant.load()
    generation(contestant, [16], 16)  # long enough for the add-on to make its draft


def run(workload: str) -> float:
    return WORKLOADS[workload].run(contestant)


def prepare(folder: Path, shape: str) -> None:
    from .models import write_models

    write_models(folder, dict(zip(SIZES, SHAPES[shape], strict=True)), shape == "SmolLM2")


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def medians(workload: str, workers: dict[str, ProcessPoolExecutor], options: argparse.Namespace) -> dict[str, float]:
    figures: dict[str, list[float]] = {name: [] for name in workers if re.search(WORKLOADS[workload].contestants, name)}
    spent = dict.fromkeys(figures, 0.0)
    for _ in range(options.rounds):
        for name in figures:
            if spent[name] < options.seconds:
                time.sleep(0.05)  # let the last contestant's threads stop spinning
                started = time.perf_counter()
                figures[name].append(workers[name].submit(run, workload).result())
                spent[name] += time.perf_counter() - started
    return {name: statistics.median(values) for name, values in figures.items()}


def cell(name: str, figures: dict[str, float], unit: str) -> str:
    """A figure and how many times better ours is at the same precision: the add-on, or for a baseline the file."""
    if name not in figures:
        return ""
    precision = "int8" if re.search("int8|Q8", name) else "float32"
    ours = figures.get(f"ours {precision}" if name.startswith("baseline") else f"ours ONNX {precision}")
    text = f"{figures[name]:,.{int(figures[name] < 30)}f}"
    if name.startswith("ours") or not ours:
        return text
    return f"{text} ({ours / figures[name] if unit == 'tokens/s' else figures[name] / ours:.2f}x)"


def conditions(options: argparse.Namespace) -> dict[str, Any]:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    features = [name for name in ("avx2", "avx512f", "avx512_vnni") if name in cpu.get("flags", "").split()]
    packages = ("torch", "onnxruntime", "transformers", "ctranslate2", "llama-cpp-python")
    return {
        "cpu": f"{cpu.get('model name')}, family {cpu.get('cpu family')}, {', '.join(features)}",
        "threads": options.threads,
        "versions": {name: importlib.metadata.version(name) for name in packages},
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contestants", default="", metavar="PATTERN", help="such as 'ours|llama'")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5, help="the most runs of a cell")
    parser.add_argument("--seconds", type=float, default=8, help="a cell that has taken this long is not run again")
    parser.add_argument("--baseline", type=Path, metavar="FILE", help="another modeling_tinyllm.py to time as well")
    parser.add_argument(
        "--save",
        type=Path,
        metavar="FILE",
        help="write every figure to this JSON file, over those of the same shape and workload",
    )
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(options.threads)
    names = [name for name in CONTESTANTS if re.search(options.contestants, name)]
    names = [name for name in names if options.baseline or not name.startswith("baseline")]
    results = json.loads(options.save.read_bytes()) if options.save and options.save.exists() else {}
    results |= conditions(options)
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            with process() as writer:
                writer.submit(prepare, Path(folder), shape).result()
            if options.baseline:
                shutil.copy(options.baseline, Path(folder, "baseline.py"))
            able = [name for name in names if shape != "SmolLM2" or not name.startswith(("uncached", "baseline"))]
            workers = {name: stack.enter_context(process()) for name in able}
            for name, worker in workers.items():
                worker.submit(enter, name, Path(folder), options.threads).result()
            print(f"\n| {shape} | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
            for workload in options.workloads:
                figures = medians(workload, workers, options)
                unit = WORKLOADS[workload].unit
                results.setdefault(shape, {})[f"{workload}, {unit}"] = {k: round(v, 1) for k, v in figures.items()}
                print(f"| {workload}, {unit} | {' | '.join(cell(name, figures, unit) for name in names)} |", flush=True)
        if options.save:
            options.save.write_text(json.dumps(results, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
