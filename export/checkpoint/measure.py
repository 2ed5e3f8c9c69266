"""Measure what tensors do not show, such as the head count: the true value predicts real text best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_tinyllm import TinyLM, Tokenizer

from ..options import name_option

MOST_TOKENS = 8192
FIRST_LOOK = 2048  # a landslide on this many tokens ends the measurement
WINDOW = 256
STRETCH = 64  # tokens a sample of the spread
FEWEST_STRETCHES = 8
SMALLEST_GAP = 0.01  # nats a token
CLEAR = 4  # standard errors
LANDSLIDE = 10


@dataclass
class Measurement:
    name: str
    losses: dict[Any, Tensor]  # by candidate: the mean loss of each stretch
    chance: float

    @property
    def best(self) -> Any:
        return min(self.losses, key=lambda value: float(self.losses[value].mean()))

    def measure_gap(self, value: Any) -> tuple[float, float]:
        """How far a candidate is behind the best, and the standard error of that."""
        behind = self.losses[value] - self.losses[self.best]
        return float(behind.mean()), float(behind.std()) / math.sqrt(len(behind))

    def loses(self, value: Any, errors: float = CLEAR) -> bool:
        """A model that does no better than chance has learned nothing that could tell candidates apart."""
        gap, error = self.measure_gap(value)
        return gap > max(SMALLEST_GAP, errors * error) and float(self.losses[self.best].mean()) < self.chance - 0.1

    def find_winner(self, errors: float = CLEAR) -> Any:
        return self.best if all(self.loses(value, errors) for value in self.losses if value != self.best) else None

    def tabulate(self) -> str:
        lines = [f"{self.name:>15}    loss  behind the best, on {len(self.losses[self.best]) * STRETCH:,} tokens"]
        for value, losses in self.losses.items():
            behind = "best" if value == self.best else "{:.3f} +- {:.3f}".format(*self.measure_gap(value))
            lines.append(f"{value!s:>15} {losses.mean():7.3f}  {behind}")
        return "\n".join(lines)


def encode_sample(tokenizer: Tokenizer, text: str) -> Tensor:
    ids = tokenizer.encode_prompt(text[: MOST_TOKENS * 16])[: MOST_TOKENS + 1]
    if len(ids) <= FEWEST_STRETCHES * STRETCH:
        advice = f"give more than {FEWEST_STRETCHES * STRETCH}"
        raise ValueError(f"{name_option('sample_text')} has {len(ids)} tokens: {advice}")
    return torch.tensor(ids)


def compute_losses(model: TinyLM, ids: Tensor) -> list[Tensor]:
    window = min(WINDOW, model.block_size)
    pairs = zip(ids[:-1].split(window), ids[1:].split(window), strict=True)
    return [F.cross_entropy(model(inputs[None])[0], targets, reduction="none") for inputs, targets in pairs]


def measure(name: str, candidates: Sequence[Any], build: Callable[[Any], TinyLM], ids: Tensor) -> Measurement:
    losses: dict[Any, list[Tensor]] = {value: [] for value in candidates}
    for part in (ids[: FIRST_LOOK + 1], ids[FIRST_LOOK:]):
        if len(part) < 2:
            break
        for value in candidates:
            model = build(value)
            losses[value] += compute_losses(model, part)
        stretches = {value: torch.cat(own).unfold(0, STRETCH, STRETCH).mean(1) for value, own in losses.items()}
        measurement = Measurement(name, stretches, math.log(model.vocab_size))
        if measurement.find_winner(LANDSLIDE) is not None:
            break
    return measurement
