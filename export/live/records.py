"""What a trace records of linear layers, norms and the tensors between them."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..convert import Scale


@dataclass(eq=False)
class Affine:
    """A norm's parameters."""

    gain: Tensor | None
    bias: Tensor | None = None
    sources: frozenset[int] = frozenset()


class Sum(NamedTuple):
    """An addition to what has come through the latest linear layer."""

    other: Tensor  # (tokens, width), on the CPU: in a block, the residual stream
    other_flow: "Flow"
    is_own_scaled: bool


class Normalising(NamedTuple):
    size: int
    epsilon: float
    is_centred: bool


@dataclass(eq=False)
class Linear:
    number: int
    product: int  # counting idle ones too
    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None
    input: Tensor  # (tokens, inputs), on the CPU
    flow: "Flow"  # of the input
    affines: list[Affine]  # those applied since the last linear layer
    epsilons: list[float]  # likewise
    branch_scale: Scale = 1.0  # if it is a residual branch's last: what the branch is multiplied by
    sums: list[Sum] = field(default_factory=list)
    norms: list[Normalising] = field(
        default_factory=list
    )  # on its output, before that meets other tokens or the stream
    gains: list[Tensor] = field(default_factory=list)  # likewise
    added: set[int] = field(default_factory=set)  # the layers whose outputs are added to its own
    routes: bool = False  # its output goes straight into a choice
    tanh_input: Tensor | None = None  # the last row that a tanh took before the next linear layer

    def output(self) -> Tensor:
        y = self.input @ self.weight.cpu().T
        return y if self.bias is None else y + self.bias.cpu()


class Kind(enum.Enum):
    IDS = enum.auto()
    EMBEDDING = enum.auto()  # on its way to the first block
    ROOT = enum.auto()  # an epsilon added to it stands outside the root


@dataclass(frozen=True)
class Flow:
    """What is known about a tensor's memory, which its views share."""

    sources: frozenset[int] = frozenset()  # the addresses of the constants that it was made from
    varies: bool = False
    layers: frozenset[int] = frozenset()  # the numbers of the linear layers that it has come through
    kind: Kind | None = None
    linear: Linear | None = None  # whose output it is
    scales: tuple[Scale, ...] = ()  # the constants that it has just been multiplied by
    origin: Linear | None = None  # from whose output it is made, token by token, without the residual stream
