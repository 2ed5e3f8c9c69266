"""What is timed. Each workload runs once in a contestant's process and returns its figure."""

import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .contestants import Contestant, spell


def tokens(count: int) -> list[int]:
    return random.choices(range(1, 2000), k=count)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_growth(work: Callable[[], object]) -> tuple[float, float]:
    """Its seconds, and how many MB its peak is above the memory in use before it."""
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_megabytes()
    return seconds(work), peak_megabytes() - before


def rate(write: Callable[[], list], rows: int, count: int) -> float:
    """New tokens a second, once it is known that all were written."""
    written: list = []
    elapsed = seconds(lambda: written.extend(write()))
    if list(map(len, written)) != [count] * rows:
        raise RuntimeError(f"expected {rows} rows of {count} tokens, got {list(map(len, written))}")
    return rows * count / elapsed


def generation(c: Contestant, lengths: list[int], count: int) -> float:
    prompts = list(map(tokens, lengths))
    return rate(lambda: c.generate(prompts, count), len(prompts), count)


def chat(c: Contestant) -> str:
    marker = spell(range(2030, 2040))  # which a reply is not likely to hold
    c.model.tokenizer.chat_template = "{% for message in messages %}{{ message.content }}" + marker + "{% endfor %}"
    return c.model.chat([{"role": "user", "content": spell(tokens(6))}], 128)


def fresh_load(c: Contestant, count: int) -> float:
    c.model = None
    loading = seconds(c.load)
    return 1000 * (loading + (count / generation(c, [16], count) if count else 0))


class Workload(NamedTuple):
    run: Callable[[Contestant], float]
    unit: str = "tokens/s"
    contestants: str = ""  # a pattern for their names


CACHED = "^(?!uncached)"  # the uncached loop would take minutes
WORKLOADS = {
    "one": Workload(lambda c: generation(c, [16], 128)),
    "peak memory": Workload(lambda c: peak_megabytes(), "MB"),
    "complete": Workload(
        lambda c: rate(lambda: [c.model.complete(spell(tokens(16)), 128)], 1, 128), contestants="ours"
    ),
    "stream": Workload(lambda c: rate(lambda: [[*c.model.stream(spell(tokens(16)), 128)]], 1, 128), contestants="ours"),
    "chat": Workload(lambda c: rate(lambda: [chat(c)], 1, 128), contestants="ours"),
    "batch": Workload(lambda c: generation(c, [16] * 16, 128), contestants=CACHED),
    "64 prompts": Workload(lambda c: generation(c, [16] * 64, 32), contestants="ours|llama"),
    "top_p alone": Workload(
        lambda c: rate(lambda: [c.sample_nucleus(tokens(16), 128)], 1, 128), contestants="ours|llama"
    ),
    "score": Workload(lambda c: min(512, c.window) / seconds(lambda: c.score(tokens(min(512, c.window))))),
    "ragged batch": Workload(lambda c: generation(c, list(range(4, 128, 8)), 64), contestants=CACHED),
    "long prompt": Workload(lambda c: generation(c, [min(448, c.window - 32)], 32), contestants=CACHED),
    "past the window": Workload(
        lambda c: rate(lambda: [c.past_the_window(tokens(c.window), 1000)], 1, 1000), contestants=CACHED
    ),
    "slide=1": Workload(lambda c: generation(c, [c.window], 4), contestants="ours|uncached"),
    "first token": Workload(lambda c: 1000 / generation(c, [16], 1), "ms"),
    "load": Workload(lambda c: fresh_load(c, 0), "ms"),
    "load + 5 tokens": Workload(lambda c: fresh_load(c, 5), "ms"),
}
