"""What a model may have that TinyLM cannot express, each by the name under which a refusal lists it."""

import enum
from collections.abc import Mapping


class Obstacle(enum.Enum):
    POSITIONS_NORM = "a norm after adding positions"
    TOKEN_MIXING = "each embedding is mixed with earlier tokens' before the first block"
    VALUE_EMBEDDINGS = "value embeddings"
    VALUE_RESIDUAL = "an earlier block's values are added to a later one's"
    OTHER_TABLE = "a second table of tokens"
    PARALLEL_BLOCKS = "parallel blocks, whose MLP does not see their attention"
    BRANCH_NORM = "a norm on a branch's output"
    MLP_NORM = "a norm inside the MLP"
    STREAM_SCALE = "a scale on the residual stream"
    EMBEDDING_AGAIN = "the embedding is added to the stream again"
    SKIP_CONNECTION = "an earlier block's output is added to the stream again"
    EXPERTS = "a mixture of experts"
    ACTIVATION = "an activation that TinyLM lacks"
    LOCAL_ATTENTION = "local attention"
    DISTANCE_WEIGHTS = "attention weighs tokens by their distance or place, as ALiBi and sparse masks do"
    SCORE_CAP = "a cap on attention's scores"
    QK_NORM_KIND = "a norm on queries and keys that is not one RMSNorm for each head"
    VALUE_NORM = "a norm on the values"
    CLIPPING = "clipped queries, keys or values"
    QK_GAINS_AFTER = "gains on queries and keys after their rotation"
    PARTIAL_ROTATION = "partial rotation"
    ROPE_SCALING = "rope scaling, or other rotary speeds that follow no theta"
    ROUNDED_TABLES = "rotary tables that are rounded to half precision, in a model that shows none elsewhere"
    MIXED_THETAS = "rotary positions that differ from block to block"


Obstacles = dict[Obstacle, str]  # and where or how large each is


def list_obstacles(obstacles: Mapping[Obstacle, str]) -> str:
    lines = [
        f"\n- {one.value}" + (f" ({obstacles[one]})" if obstacles[one] else "") for one in Obstacle if one in obstacles
    ]
    return "TinyLM cannot express this model, which has:" + "".join(lines)
