"""Name every obstacle that a checkpoint's settings and its tensors' names show."""

import re
from collections.abc import Iterable
from typing import Any

from modeling_tinyllm import Sources, find_claims

from ..obstacles import Obstacle, Obstacles, list_obstacles
from ..options import name_option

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


def check_expressible(names: Iterable[str], sources: Sources, block_size: int | None) -> None:
    found = find_in_settings(sources)
    for name in names:
        for obstacle, pattern in TELLING_NAMES.items():
            if telling := re.search(pattern, name):
                found.setdefault(obstacle, telling[0])
    reach = find_reach(sources)
    window = block_size or max(list_values("max_position_embeddings|sequence_len", sources), default=None)
    if reach and (not window or reach < window):
        would_do = "" if found else f": {name_option('block_size', str(reach))} would do"
        found[Obstacle.LOCAL_ATTENTION] = f"over the last {reach} tokens{would_do}"
    if found:
        raise ValueError(list_obstacles(found))


def list_values(key: str, sources: Sources) -> list[Any]:
    return [value for value, _ in find_claims(key, sources)]


def find_in_settings(sources: Sources) -> Obstacles:
    found: Obstacles = {}
    for where, settings in sources.items():
        is_ropes = where.endswith(("rope_scaling", "rope_parameters"))
        for key, value in settings.items():
            for obstacle, (pattern, harmless) in TELLING_SETTINGS.items():
                name = "rope_type" if is_ropes and key == "type" else key
                if re.fullmatch(pattern, name) and value not in (None, *harmless):
                    found.setdefault(obstacle, f"{key} {value!r}")
    for family in set(map(str, list_values("model_type", sources))) & {"gptj", "codegen", "phi", "cohere", "cohere2"}:
        found[Obstacle.PARALLEL_BLOCKS] = f"as every {family} has"
    thetas = list(dict.fromkeys(list_values("rope_theta|rope_local_base_freq", sources)))
    if len(thetas) > 1 and find_reach(sources):
        found[Obstacle.MIXED_THETAS] = " and ".join(f"theta {theta:g}" for theta in thetas)
    if any("s" in str(pattern) for pattern in list_values("window_pattern", sources)):  # nanochat's short windows
        found[Obstacle.LOCAL_ATTENTION] = "window_pattern"
    return found


def find_reach(sources: Sources) -> int | None:
    return min(
        (reach for reach in list_values("sliding_window", sources) if type(reach) is int and reach > 0), default=None
    )
