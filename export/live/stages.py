"""Sort a trace's linear layers into blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from modeling_tinyllm import MOST_PADDING, USUAL_EPSILONS

from ..convert import Part, Scale
from .records import Affine, Linear, Sum
from .refusal import Refusal
from .trace import Trace

ROLES = {
    "qkv": "the input of its attention",
    "out": "its attention",
    "up": "the input of its MLP",
    "down": "its activation",
}


class Stage(list[Linear]):
    """Linear layers in a row that read the same input, taken as one."""

    @property
    def input(self) -> Tensor:
        return self[0].input

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(linear.weight) for linear in self), self[0].weight.size(1)

    @property
    def gains(self) -> list[Tensor]:
        return [gain for linear in self for gain in linear.gains]

    def join(self) -> Part:
        weight = (self[0].weight if len(self) == 1 else torch.cat([linear.weight for linear in self])).cpu()
        if all(linear.bias is None for linear in self):
            return Part(weight)
        return Part(weight, torch.cat([torch.zeros(len(x.weight)) if x.bias is None else x.bias.cpu() for x in self]))

    def output(self) -> Tensor:
        return torch.cat([linear.output() for linear in self], 1)


def get_branch_scale(block: dict[str, Stage], role: str) -> Scale:
    """What the result of "out" or "down" is multiplied by. Without "out", attention's own result is."""
    return block.get(role, block["qkv"])[-1].branch_scale


@dataclass(frozen=True)
class Stages:
    table: Tensor
    blocks: list[dict[str, Stage]]  # by role; a block may lack "out"
    head: Stage

    @property
    def first_sum(self) -> Sum | None:
        """Where the first block's attention joins the residual stream."""
        block = self.blocks[0]
        return next(iter(block.get("out", block["qkv"])[-1].sums), None)

    @property
    def embedding_affine(self) -> Affine | None:
        """The parameters of a norm that the stream itself has been through before the first block."""
        sources = self.first_sum.other_flow.sources if self.first_sum else frozenset()
        return next((affine for affine in self.blocks[0]["qkv"][0].affines if affine.sources <= sources), None)


def find_stages(trace: Trace) -> Stages:
    if trace.table is None or trace.embedded is None:
        raise Refusal("it looks up no embedding for the token ids")
    rows, width = trace.table.shape
    stages: list[Stage] = []
    for linear in trace.linears:
        if not (stages and stages[-1].input.equal(linear.input)):
            stages.append(Stage())
        stages[-1].append(linear)
    heads = [(n, x) for n, stage in enumerate(stages) for x in stage if abs(len(x.weight) - rows) <= MOST_PADDING]
    if not heads or heads[-1][1].weight.size(1) != width:
        raise Refusal(f"it ends in no linear layer from its width, {width}, to its {rows} tokens")
    last, head = min(reversed(heads), key=lambda found: (-found[0], abs(len(found[1].weight) - rows)))
    head.affines = stages[last][0].affines
    head.epsilons = stages[last][0].epsilons

    body = stages[:last]
    for roles in (list(ROLES), ["qkv", "up", "down"]):
        blocks = [dict(zip(roles, body[n:], strict=False)) for n in range(0, len(body), len(roles))]
        shapes = [{role: stage.shape for role, stage in block.items()} for block in blocks]
        if shapes and all(own == shapes[0] for own in shapes) and is_a_block(shapes[0], width):
            return Stages(trace.table.cpu(), blocks, Stage([head]))
    seen = ", ".join("{1} to {0}".format(*stage.shape) for stage in body[:9]) or "none"
    raise Refusal(
        f"from block 0 on, its linear layers ({seen}{', ...' if len(body) > 9 else ''}) are not equal blocks of "
        f"attention and then one MLP, of width {width}. An adapter that is not merged looks like this"
    )


def is_a_block(shapes: dict[str, tuple[int, int]], width: int) -> bool:
    if "down" not in shapes:
        return False
    back, hidden = shapes["down"]
    return (
        shapes["qkv"][1] == shapes["up"][1] == back == shapes.get("out", (width,))[0] == width
        and shapes["up"][0] in (hidden, 2 * hidden)
        and shapes["qkv"][0] > shapes.get("out", (width, width))[1]
    )


def measure_gap(theirs: Tensor, ours: Tensor) -> float:
    """The largest difference, relative to the largest value or to 1. Infinite if they cannot be compared."""
    if theirs.shape != ours.shape:
        return torch.inf
    return float(((theirs - ours).abs().max() / theirs.abs().max().clamp(min=1)).nan_to_num(torch.inf))


def fit_factor(theirs: Tensor, ours: Tensor, *likely: float) -> float:
    """What `ours` is best multiplied by to give `theirs`, as one of the likely values if it is that near one."""
    return snap(float((theirs.double() * ours).sum() / ours.double().square().sum()), *likely)


def round_epsilon(epsilon: float) -> float:
    """It may have passed through float32."""
    return epsilon if epsilon == USUAL_EPSILONS["rmsnorm"] else float(f"{epsilon:.6g}")


def snap(fitted: float, *likely: float) -> float:
    nearest = min(likely, key=lambda value: abs(fitted / value - 1))
    return nearest if abs(fitted / nearest - 1) < 1e-4 else fitted
