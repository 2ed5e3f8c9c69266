"""Name every obstacle that a refused model shows. Each is looked for by itself, so that one does not hide another."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..obstacles import Obstacle, Obstacles
from .attention import Mix, check_causal, find_values
from .identify import find_heads, fit_activation, fit_embedding_norm
from .records import Linear
from .refusal import Blocked
from .stages import Stages, find_stages
from .subject import Subject, scramble
from .trace import Trace

BLOCKS = 6  # whose attention is examined: patterns repeat within so many
LONGEST = 2050  # tokens, on which local attention is looked for


def survey(subject: Subject, window: int | None) -> Obstacles:
    """It leaves the weights scrambled."""
    found: Obstacles = {}
    subject = ignore_gates(subject)
    trace = subject.trace()
    if any(linear.routes for linear in trace.linears[:-1]):
        found[Obstacle.EXPERTS] = ""
    with contextlib.suppress(ValueError):  # its blocks cannot be told apart
        scramble(subject)
        trace = subject.trace()
        stages = find_stages(trace)
        for obstacle, detail in (*survey_tables(trace, stages), *survey_stream(stages)):
            found.setdefault(obstacle, detail)
        with note_obstacle(found):
            fit_activation(stages.blocks[0])
        with note_obstacle(found):
            survey_embedding(subject, trace, stages)
        survey_attention(subject, stages, min(window or subject.length, LONGEST), found)
    return found


@contextlib.contextmanager
def note_obstacle(found: Obstacles) -> Iterator[None]:
    try:
        yield
    except Blocked as blocked:
        found.setdefault(blocked.obstacle, blocked.detail)
    except ValueError:  # it has no name
        pass


def ignore_gates(subject: Subject) -> Subject:
    """They would hide the blocks."""
    trace = subject.trace()
    gates = {linear.product for linear in trace.linears if trace.is_a_gate(linear)}
    return replace(subject, author=replace(subject.author, idle=subject.author.idle | gates))


def survey_tables(trace: Trace, stages: Stages) -> Iterator[tuple[Obstacle, str]]:
    for table in trace.other_tables:
        for n, block in enumerate(stages.blocks):
            before, after = block["qkv"][0], block.get("out", block["up"])[0]
            if table in after.flow.sources:
                yield (
                    Obstacle.OTHER_TABLE if table in before.flow.sources else Obstacle.VALUE_EMBEDDINGS,
                    f"in block {n}",
                )
                break


def survey_stream(stages: Stages) -> Iterator[tuple[Obstacle, str]]:
    for n, block in enumerate(stages.blocks):
        where = f"in block {n}"
        attention: Linear = block.get("out", block["qkv"])[-1]
        mlp = block["down"][-1]
        if mlp.norms or ("out" in block and attention.norms):
            yield Obstacle.BRANCH_NORM, where
        if any(norm.is_centred for linear in block["qkv"] for norm in linear.norms):
            yield Obstacle.QK_NORM_KIND, "LayerNorm"
        if any(number < block["qkv"][0].number for linear in block["qkv"] for number in linear.added):
            yield Obstacle.VALUE_RESIDUAL, where
        if attention.number not in block["up"][0].flow.layers:
            yield Obstacle.PARALLEL_BLOCKS, where
            continue
        for branch in (attention, mlp):
            if branch.sums and branch.sums[0].other_flow.scales:
                yield Obstacle.STREAM_SCALE, where
            for further in branch.sums[1:]:
                kind = Obstacle.SKIP_CONNECTION if further.other_flow.layers else Obstacle.EMBEDDING_AGAIN
                yield kind, f"after block {n}"
                if further.is_own_scaled:
                    yield Obstacle.STREAM_SCALE, f"after block {n}"


def survey_embedding(subject: Subject, trace: Trace, stages: Stages) -> None:
    if trace.shifts_tokens:
        raise Blocked(Obstacle.TOKEN_MIXING)
    fit_embedding_norm(subject.author, subject.ids(subject.length), trace, stages)


def survey_attention(subject: Subject, stages: Stages, window: int, found: Obstacles) -> None:
    thetas = {}
    for n, block in enumerate(stages.blocks[:BLOCKS]):
        mix = Mix(subject.author, subject.ids(subject.length), block)
        with note_obstacle(found):
            values = find_values(mix)
            if n < 2 and Obstacle.LOCAL_ATTENTION not in found:
                with note_obstacle(found):
                    check_causal(replace(mix, ids=subject.ids(window)), values, n)
            thetas[find_heads(mix, subject.roundings, torch.Generator().manual_seed(0)).theta] = n
    if len(thetas) > 1:
        found[Obstacle.MIXED_THETAS] = " and ".join(f"theta {theta:g}" if theta else "none" for theta in thetas)
