"""A way of calling the model that runs, and what one pass of it shows."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..options import Options
from .author import Author
from .borrow import list_held_tensors, unwrap
from .calls import list_usual_calls
from .every_id import pick_ordinary_ids
from .precision import HALVES
from .refusal import ForwardFails, NoLogits, Refusal
from .stages import find_stages
from .trace import Trace, address
from .window import list_named_lengths

SHORT = 6  # tokens, for finding things out


@dataclass(frozen=True)
class Subject:
    author: Author
    plainer: list[Author]  # calls that give only the last position's logits
    length: int  # which is SHORT unless it takes only full windows
    takes_one_length: bool
    ordinary: Tensor  # ids
    dtypes: set[torch.dtype]  # other than float32, in which it computes
    roundings: list[torch.dtype]  # what its constants may have been rounded to, the finest first
    generator: torch.Generator

    def ids(self, *shape: int) -> Tensor:
        return self.ordinary[torch.randint(len(self.ordinary), shape, generator=self.generator)]

    def trace(self) -> Trace:
        return self.author.trace(self.ids(self.length))


def list_working_calls(
    model: nn.Module, options: Options, default_device: torch.device
) -> Iterator[tuple[Author, int, list[Author]]]:
    """Each call that runs, with a length that it takes. One that gives only the last position's logits is passed over
    for the same call with targets, if that gives them all, and comes along with it."""
    network = unwrap(model)
    authors = list(list_usual_calls(network, default_device))
    if options.logits:
        authors = [Author(network, options.logits, "your logits=", default_device)]
    sizes = {size for _, tensor in list_held_tensors(network) for size in tensor.shape if 2 < size <= 2048}
    lengths = [options.block_size or SHORT, *(length.value for length in list_named_lengths(model)), *sorted(sizes)]
    errors = []
    for length in dict.fromkeys([min(SHORT, options.block_size or SHORT), *lengths]):
        is_whole = {}
        for n, author in enumerate(authors):
            try:
                trace = author.trace(torch.ones(length, dtype=torch.int64))
            except ForwardFails as error:
                errors.append(error)
                continue
            linears = [linear for linear in trace.linears if not trace.is_a_gate(linear)]
            if not linears or len(linears[0].input) == length:
                is_whole[n] = not linears or len(linears[-1].input) >= length
        for n in is_whole:
            if not is_whole[n] and is_whole.get(n + 1) and authors[n + 1].extends(authors[n]):
                yield authors[n + 1], length, [authors[n]]
            yield authors[n], length, []
        if is_whole:
            return
    advice = "" if options.logits else ": pass logits=lambda ids: ... to say how the model is called"
    if not errors:
        raise Refusal("it gives its first block more tokens or fewer than it is given")
    raise ValueError(f"{errors[0]}{advice}") from errors[0].__cause__


def study(author: Author, length: int, plainer: list[Author], halves: list[torch.dtype]) -> Subject:
    """`halves` are the dtypes that all its weights fit."""
    trace = author.trace(torch.ones(length, dtype=torch.int64))
    if trace.table is None:
        raise Refusal("it looks up no embedding for the token ids")
    ordinary = pick_ordinary_ids(len(trace.table), trace)
    ids = ordinary[torch.arange(length) % len(ordinary)]
    author = author.without_side_branches(ids)
    first, second = (author.logits(ids, trace.table.shape).values for _ in range(2))
    if not torch.allclose(first, second, rtol=1e-5, atol=1e-5, equal_nan=True):
        raise Refusal("forward gives other logits each time: it keeps a state, changes its weights or draws noise")
    if author.rival:
        rival = replace(author, call=author.rival)
        with contextlib.suppress(ForwardFails):
            rival.trace(ids)
            if not torch.allclose(first, rival.logits(ids, trace.table.shape).values, 1e-5, 1e-5, equal_nan=True):
                raise NoLogits(f"the logits of {author.how} depend on an argument that only you can know")
    halves = [half for half in HALVES if half in trace.dtypes or half in halves]
    generator = torch.Generator().manual_seed(0)
    return Subject(author, plainer, length, length > SHORT, ordinary, trace.dtypes, [torch.float32, *halves], generator)


def scramble(subject: Subject) -> None:
    """Give the weights that have a role random values, of a size at which every step shows in the logits."""
    trace = subject.trace()
    width = find_stages(trace).table.size(1)
    inputs = {address(linear.weight): linear.weight.size(1) for linear in trace.linears}
    for parameter in subject.author.model.parameters():
        if address(parameter) in trace.learned:
            noise = torch.randn(parameter.shape, generator=subject.generator)
            if parameter.numel() > max(parameter.shape, default=1):
                parameter.copy_(noise.div_(inputs.get(address(parameter), width) ** 0.5))
            else:
                parameter.copy_(noise.div_(4).add_(address(parameter) in trace.gains))
