"""Name every obstacle that a checkpoint's settings and its tensors' names show."""

import itertools
import re
from collections.abc import Iterable

from modeling_tinyllm import Sources, find_claims, look_up

from ..obstacles import Obstacle, Obstacles, list_obstacles
from ..options import name_option
from .families import find_sliding_window

TELLING_NAMES = {
    Obstacle.BRANCH_NORM: r"post_feedforward_layernorm|post_mlp_layernorm",
    Obstacle.VALUE_EMBEDDINGS: r"value_embeds",
    Obstacle.STREAM_SCALE: r"resid_lambdas",
    Obstacle.EMBEDDING_AGAIN: r"x0_lambdas",
    Obstacle.TOKEN_MIXING: r"smear_(gate|lambda)",
    Obstacle.SKIP_CONNECTION: r"backout_lambda|skip_weights",
    Obstacle.EXPERTS: r"\bexperts\b",
}
TELLING_SETTINGS = {  # each with the values that do no harm
    Obstacle.PARALLEL_BLOCKS: ("use_parallel_residual|parallel_attn", (False,)),
    Obstacle.PARTIAL_ROTATION: ("partial_rotary_factor|rotary_pct", (1,)),
    Obstacle.ROPE_SCALING: ("rope_type|use_scaled_rope", ("default", False)),
    Obstacle.SCORE_CAP: ("attn_logit_softcapping", (0,)),
    Obstacle.DISTANCE_WEIGHTS: ("alibi", (False,)),
}
ROTARY = (Obstacle.PARTIAL_ROTATION, Obstacle.ROPE_SCALING, Obstacle.LOCAL_ATTENTION)  # what a known layout may have
PARALLEL_FAMILIES = ("gptj", "codegen", "phi", "cohere", "cohere2")


def survey_checkpoint(names: Iterable[str], sources: Sources, block_size: int | None = None) -> Obstacles:
    found = survey_settings(sources)
    for name, (obstacle, pattern) in itertools.product(names, TELLING_NAMES.items()):
        if telling := re.search(pattern, name):
            found.setdefault(obstacle, telling[0])
    reach = find_reach(sources)
    window = block_size or look_up("max_position_embeddings|max_seq_len|sequence_len", sources) if reach else None
    if reach and not (isinstance(window, int) and window <= reach):
        found[Obstacle.LOCAL_ATTENTION] = f"over the last {reach} tokens"
    return found


def check_rotary_layout(sources: Sources, block_size: int | None) -> None:
    """Its names rule the other obstacles out, and settings that speak of them are unused."""
    found = {one: detail for one, detail in survey_checkpoint([], sources, block_size).items() if one in ROTARY}
    if list(found) == [Obstacle.LOCAL_ATTENTION] and (reach := find_reach(sources)):
        found[Obstacle.LOCAL_ATTENTION] += f": {name_option('block_size', str(reach))} would do"
    refuse_obstacles(found)


def refuse_obstacles(found: Obstacles) -> None:
    if found:
        raise ValueError(list_obstacles(found)) from None


def survey_settings(sources: Sources) -> Obstacles:
    found: Obstacles = {}
    for where, settings in sources.items():
        is_ropes = where.endswith(("rope_scaling", "rope_parameters"))
        for key, value in settings.items():
            name = "rope_type" if is_ropes and key == "type" else key
            for obstacle, (pattern, harmless) in TELLING_SETTINGS.items():
                if re.fullmatch(pattern, name) and value not in (None, *harmless):
                    found.setdefault(obstacle, f"{key} {value!r}")
        if settings.get("model_type") in PARALLEL_FAMILIES:
            found[Obstacle.PARALLEL_BLOCKS] = f"as every {settings['model_type']} has"
        if "S" in str(settings.get("window_pattern", "")).upper():  # nanochat's short windows
            found[Obstacle.LOCAL_ATTENTION] = f"window_pattern {settings['window_pattern']!r}"
    thetas = dict.fromkeys(theta for theta, _ in find_claims("rope_theta|rope_local_base_freq", sources))
    if len(thetas) > 1 and find_reach(sources):
        found[Obstacle.MIXED_THETAS] = " and ".join(f"theta {theta}" for theta in thetas)
    return found


def find_reach(sources: Sources) -> int | None:
    return min(filter(None, map(find_sliding_window, sources.values())), default=None)
