"""Measure the head count: the true one predicts real text best."""

import math
import sys
from dataclasses import dataclass

import torch

from modeling_tinyllm import CachedEngine, TinyLM, Tokenizer, log_probabilities

MOST_TOKENS = 8192
FIRST_LOOK = 2048  # a landslide on this many tokens ends the measurement
WINDOW = 256
STRETCH = 64  # tokens a sample of the spread
FEWEST_STRETCHES = 8
SMALLEST_GAP = 0.01  # nats a token
CLEAR, LANDSLIDE = 4, 10  # standard errors


@dataclass
class Measurement:
    losses: dict[int, torch.Tensor]  # by head count: the mean loss of each stretch
    chance: float

    @property
    def best(self) -> int:
        return min(self.losses, key=lambda count: float(self.losses[count].mean()))

    def gap(self, count: int) -> tuple[float, float]:
        """How far a count is behind the best, and the standard error of that."""
        behind = self.losses[count] - self.losses[self.best]
        return float(behind.mean()), float(behind.std()) / math.sqrt(len(behind))

    def loses(self, count: int, errors: float = CLEAR) -> bool:
        """A model that does no better than chance has learned nothing that could tell counts apart."""
        gap, error = self.gap(count)
        return gap > max(SMALLEST_GAP, errors * error) and float(self.losses[self.best].mean()) < self.chance - 0.1

    def winner(self, errors: float = CLEAR) -> int | None:
        return self.best if all(self.loses(count, errors) for count in self.losses if count != self.best) else None

    def table(self) -> str:
        lines = [f"heads    loss  behind the best, on {len(self.losses[self.best]) * STRETCH:,} tokens"]
        for count, losses in self.losses.items():
            behind = "best" if count == self.best else "{:.3f} +- {:.3f}".format(*self.gap(count))
            lines.append(f"{count:>5} {losses.mean():7.3f}  {behind}")
        return "\n".join(lines)


def measure(model: TinyLM, tokenizer: Tokenizer, text: str) -> Measurement:
    ids = tokenizer.encode_prompt(text[: MOST_TOKENS * 16])[: MOST_TOKENS + 1]
    if len(ids) <= FEWEST_STRETCHES * STRETCH:
        raise ValueError(f"--sample-text has {len(ids)} tokens: give more than {FEWEST_STRETCHES * STRETCH}")
    engine, window, width = CachedEngine(model, None), min(WINDOW, model.block_size), model.config.d_model
    logprobs: dict[int, list[float]] = {count: [] for count in range(1, width + 1) if width % count == 0}
    for part in (ids[: FIRST_LOOK + 1], ids[FIRST_LOOK:]):
        windows = [part[start : start + window + 1] for start in range(0, len(part) - 1, window)]
        for engine.heads, values in logprobs.items():
            if sys.stderr.isatty():
                print(f"trying {engine.heads} heads ", end="\r", file=sys.stderr)
            values += [value for scores in log_probabilities(engine, windows, window) for value in scores]
        losses = {count: -torch.tensor(v).unfold(0, STRETCH, STRETCH).mean(1) for count, v in logprobs.items()}
        measurement = Measurement(losses, math.log(tokenizer.vocab_size))
        if measurement.winner(LANDSLIDE):
            break
    return measurement


def judge(measurement: Measurement, stated: int | None, source: str) -> tuple[int, str]:
    """The head count to use, and the grounds for it."""
    winner = measurement.winner()
    if stated is None:
        if winner is None:
            raise ValueError("--sample-text shows no clear winner: pass --n-head, or more text like the training text")
        return winner, "a measurement on --sample-text"
    if measurement.loses(stated):
        raise ValueError(
            f"{stated} heads (from {source}) clearly lose to {measurement.best} on --sample-text, by "
            f"{measurement.gap(stated)[0]:.3f} nats a token: correct the count, or leave --sample-text out to keep it"
        )
    return stated, f"{source}; --sample-text {'agrees' if winner else 'shows no clear winner'}"
