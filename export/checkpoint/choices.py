"""Decide what tensors do not show. Each such choice is stated, measured or assumed from the layout, and says which."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from modeling_tinyllm import ACTIVATIONS, Sources, TinyLM, find_claims, find_near_misses, look_up

from ..options import SCALES, name_option
from .layouts import HARNESS
from .match import EXPORT_IT_LIVE, Match
from .measure import Measurement, measure
from .settings import UNREADABLE

CHOICES = {  # and the values that each takes
    "n_head": "N",
    "activation": "|".join(ACTIVATIONS),
    "attention_scale": "head|width (whose root divides the scores: the head size's, or n_embd's)",
}
Choices = Mapping[str, Any]


class Choice(NamedTuple):
    value: Any  # None while it is unknown
    grounds: str  # for an unknown value, what is recorded instead
    is_assumed: bool = False


def name_choice(name: str) -> str:
    return name_option(name, CHOICES[name])


def find_recorded_choices(match: Match, sources: Sources) -> dict[str, Choice]:
    choices = {}
    for name in CHOICES:
        trusted = {"you": sources["you"]} if name == "attention_scale" else sources
        value = look_up(name, trusted)
        if name != "attention_scale" or name in match.layout.usual:
            choices[name] = Choice(value, "" if value is None else f"from {find_claims(name, trusted)[0][1]}")
        elif value not in (None, "head"):
            raise ValueError(f"the {match.layout.name} layout has one attention scale. {EXPORT_IT_LIVE}")
    if choices["n_head"].value == 1 and "attention_scale" in choices:
        choices["attention_scale"] = Choice("head", "which with one head is the width")
    usual = dict(match.layout.usual)
    if match.layout is HARNESS and not match.has_final_bias:
        usual["activation"] = "gelu"
    if choices["activation"].value is None and any(UNREADABLE in settings for settings in sources.values()):
        # a measurement would only find the nearest of ours
        raise ValueError(f"the checkpoint's activation has no readable name: pass {name_choice('activation')}")
    doubts = {name: value for name, value in find_near_misses(sources).items() if value != usual.get("activation")}
    if choices["activation"].value is None and doubts:
        choices["activation"] = Choice(None, ", ".join(f"{name} {value!r}" for name, value in doubts.items()))
        usual.pop("activation", None)
    for name, value in usual.items():
        if value and choices[name].value is None:
            choices[name] = Choice(value, f"assumed from the {match.layout.name} layout", is_assumed=True)
    return choices


def check_known(choices: dict[str, Choice]) -> None:
    for name, choice in choices.items():
        if choice.value is None:
            setting = "head count" if name == "n_head" else name.replace("_", " ")
            doubt = f" ({choice.grounds} may be another part's)" if choice.grounds else ""
            raise ValueError(
                f"the checkpoint does not record its {setting}{doubt}, nor do shapes show it: "
                f"pass {name_choice(name)}, or {name_option('sample_text', 'FILE')} to measure it"
            )


def measure_choices(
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
    winner = measurement.find_winner()
    if choice.value is not None and not measurement.loses(choice.value):
        verdict = "shows no clear winner" if winner is None else "agrees"
        return choice._replace(grounds=f"{choice.grounds}; the sample text {verdict}")
    if choice.value is not None and not choice.is_assumed:
        raise ValueError(
            f"{name} {choice.value} ({choice.grounds}) clearly loses to {measurement.best} on the sample text: correct "
            f"it, or leave {name_option('sample_text')} out to keep it\n{measurement.tabulate()}"
        )
    if winner is None:
        raise ValueError(
            f"the sample text shows no clear winner: pass {name_choice(name)}, or more text like the training text\n"
            + measurement.tabulate()
        )
    caveat = ", which cannot tell it from gelu_tanh" if winner == "gelu" else ""
    return Choice(winner, f"from a measurement on the sample text{caveat}")
