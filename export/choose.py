"""Settle what tensors do not show. Each such choice is stated, measured or assumed from the layout, and says which."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from modeling_tinyllm import ACTIVATIONS, TinyLM, near_misses, settle

from .layouts import Choices
from .measure import Measurement, measure
from .options import SCALES
from .rename import EXPORT_IT_LIVE, Weights
from .settings import UNREADABLE, Sources

HOW_TO_STATE = {
    "n_head": "n_head=N",
    "activation": f"activation={'|'.join(ACTIVATIONS)}",
    "attention_scale": "attention_scale=head|width (whose root divides the scores: the head size's, or n_embd's)",
}


class Choice(NamedTuple):
    value: Any  # None while it is unknown
    grounds: str  # for an unknown value, what is recorded instead
    is_assumed: bool = False


def recorded_choices(weights: Weights, sources: Sources) -> dict[str, Choice]:
    choices = {}
    for name in HOW_TO_STATE:
        value, source = settle(name, {"you": sources["you"]} if name == "attention_scale" else sources)
        if name != "attention_scale" or name in weights.layout.usual:
            choices[name] = Choice(value, source and f"from {source}")
        elif value not in (None, "head"):
            raise ValueError(f"the {weights.layout.name} layout has one attention scale. {EXPORT_IT_LIVE}")
    if choices["n_head"].value == 1 and "attention_scale" in choices:
        choices["attention_scale"] = Choice("head", "which with one head is the width")
    usual = dict(weights.layout.usual)
    if weights.layout.name == "harness" and "blocks.norm.bias" not in weights.parts:
        usual["activation"] = "gelu"
    if choices["activation"].value is None and any(UNREADABLE in settings for settings in sources.values()):
        # a measurement would only find the nearest of ours
        raise ValueError(f"the checkpoint's activation has no readable name: pass {HOW_TO_STATE['activation']}")
    doubts = {name: value for name, value in near_misses(sources).items() if value != usual.get("activation")}
    if choices["activation"].value is None and doubts:
        choices["activation"] = Choice(None, ", ".join(f"{name} {value!r}" for name, value in doubts.items()))
        usual.pop("activation", None)
    for name, value in usual.items():
        if value and choices[name].value is None:
            choices[name] = Choice(value, f"assumed from the {weights.layout.name} layout", is_assumed=True)
    return choices


def check_known(choices: dict[str, Choice]) -> None:
    for name, choice in choices.items():
        if choice.value is None:
            setting = "head count" if name == "n_head" else name.replace("_", " ")
            doubt = f" ({choice.grounds} may be another part's)" if choice.grounds else ""
            raise ValueError(
                f"the checkpoint does not record its {setting}{doubt}, nor do shapes show it: "
                f"pass {HOW_TO_STATE[name]}, or sample_text=FILE to measure it"
            )


def measured_choices(
    choices: dict[str, Choice], width: int, build: Callable[[Choices], TinyLM], ids: Tensor
) -> tuple[dict[str, Choice], list[Measurement]]:
    """Measure one setting at a time with the others at their best so far, until none of them moves."""
    gelu = "gelu_tanh" if choices["activation"].value == "gelu_tanh" else "gelu"  # no loss tells the two apart
    candidates: dict[str, list[Any]] = {
        "n_head": [count for count in range(1, width + 1) if width % count == 0],
        "activation": [gelu, *(name for name in ACTIVATIONS if not name.startswith("gelu"))],
        "attention_scale": list(SCALES),
    }
    best = {name: choice.value or candidates[name][0] for name, choice in choices.items()}
    candidates["n_head"] = [count for count in candidates["n_head"] if is_possible(build, best | {"n_head": count})]
    best["n_head"] = choices["n_head"].value or next(iter(candidates["n_head"]), 1)
    build(best)  # a stated value that is impossible fails here
    measurements: dict[str, Measurement] = {}
    measured_at: dict[str, Choices] = {}
    for name in [*choices] * 3:
        others = {other: value for other, value in best.items() if other != name}
        if measured_at.get(name) != others:
            measured_at[name] = others
            measurements[name] = measure(name, candidates[name], lambda v, n=name: build(best | {n: v}), ids)  # type: ignore[misc]
            if choices[name].value is None or measurements[name].loses(best[name]):
                best[name] = measurements[name].best
    return {name: judge(choice, measurements[name]) for name, choice in choices.items()}, [*measurements.values()]


def is_possible(build: Callable[[Choices], TinyLM], choices: Choices) -> bool:
    try:
        build(choices)
    except ValueError:  # such as an odd head size with rotary positions
        return False
    return True


def judge(choice: Choice, measurement: Measurement) -> Choice:
    name = measurement.name
    winner = measurement.winner()
    if choice.value is not None and not measurement.loses(choice.value):
        verdict = "shows no clear winner" if winner is None else "agrees"
        return choice._replace(grounds=f"{choice.grounds}; the sample text {verdict}")
    if choice.value is not None and not choice.is_assumed:
        raise ValueError(
            f"{name} {choice.value} ({choice.grounds}) clearly loses to {measurement.best} on the sample text: correct "
            f"it, or leave sample_text= out to keep it\n{measurement.table()}"
        )
    if winner is None:
        raise ValueError(
            f"the sample text shows no clear winner: pass {HOW_TO_STATE[name]}, or more text like the training text\n"
            + measurement.table()
        )
    caveat = ", which cannot tell it from gelu_tanh" if winner == "gelu" else ""
    return Choice(winner, f"from a measurement on the sample text{caveat}")
