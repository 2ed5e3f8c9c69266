"""From a live model to a TinyLM that is known to give its logits.

An untrained model hides mistakes: its gains are all 1, and both GELUs give it the same logits. So the recipe is found
and tested with random stand-ins for the weights, and only then applied to the real ones and tested again.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from modeling_tinyllm import TinyLM, as_list

from ..options import Options
from ..prove import Conversion, Sample
from ..report import Facts
from ..vocabulary import attach_tokenizer, live_tokenizer
from .author import Author, Refusal, usual_calls
from .borrow import borrowed, unwrap
from .compare import require_agreement, take_sample
from .identify import embed, identify
from .recipe import Recipe, make_model
from .stages import find_stages
from .trace import Trace, address, held_tensors
from .window import find_window, named_windows

SHORT = 6  # tokens, for finding things out


@dataclass(frozen=True)
class Subject:
    """A way of calling the model that works, and what one pass over its real weights showed."""

    author: Author
    trace: Trace
    length: int  # which is SHORT unless it takes only full windows
    generator: torch.Generator

    def ids(self, length: int, vocab_size: int) -> Tensor:
        allowed = torch.tensor([i for i in range(vocab_size) if i not in self.trace.padding_ids])
        return allowed[torch.randint(len(allowed), (length,), generator=self.generator)]


def convert_live(model: nn.Module, options: Options) -> Conversion:
    network = unwrap(model)
    if not any(True for _ in network.parameters()):
        raise ValueError("the model has no parameters")
    with borrowed(model):
        try:
            subject, recipe, about_window = find_recipe(network, options)
            converted = convert(subject, recipe)
            samples = proof(subject, converted, recipe.block_size)
        except Refusal as refusal:
            raise ValueError(f"TinyLM cannot express this model: {refusal}") from None
        facts = describe_conversion(subject, recipe, about_window)
    for name in ("n_head", "activation"):
        if getattr(options, name) not in (None, getattr(converted.config, name)):
            raise ValueError(f"{name} is {getattr(converted.config, name)!r} in this model: leave {name}= out")
    tokenizer, facts["tokenizer"] = live_tokenizer(options, recipe.vocab_size, network)
    attach_tokenizer(converted, tokenizer, options, recorded_ends(network))
    return Conversion(converted, facts, samples)


def recorded_ends(network: nn.Module) -> list[int]:
    configs = [getattr(network, name, None) for name in ("config", "generation_config")]
    return [i for config in configs for i in as_list(getattr(config, "eos_token_id", None))]


def find_recipe(network: nn.Module, options: Options) -> tuple[Subject, Recipe, str]:
    """Try each way of calling the model. If none fits, the plainest that ran says why."""
    refusals = []
    for subject in working_calls(network, options):
        try:
            with scrambled(subject):
                rows = len(find_stages(subject.trace).table)
                ids = subject.ids(subject.length, max(min(rows, 4), rows - 128))
                recipe = identify(subject.author, ids, subject.generator)
                window, source = choose_window(subject, options)
                recipe = replace(recipe, block_size=window)
                trial = convert(subject, recipe, subject.author.trace(ids))
                proof(subject, trial, min(window, max(128, subject.length)))
            return subject, recipe, f"{window}, from {source}"
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


def working_calls(network: nn.Module, options: Options) -> Iterator[Subject]:
    """Those that give only the last position's logits come last."""
    authors = [Author(network, options.logits, "your logits=")] if options.logits else list(usual_calls(network))
    sizes = {size for _, tensor in held_tensors(network) for size in tensor.shape if 2 < size <= 2048}
    lengths = [options.block_size] if options.block_size else [*named_windows(network).values(), *sorted(sizes)]
    errors = []
    for length in dict.fromkeys([min(SHORT, options.block_size or SHORT), *lengths]):
        ran = False
        last_only = []
        for author in authors:
            ids = torch.ones(length, dtype=torch.int64)
            try:
                trace = author.trace(ids)
            except Exception as error:  # the author's code may fail in any way
                errors.append(error)
                continue
            ran = True
            subject = Subject(author, trace, length, torch.Generator().manual_seed(0))
            if trace.linears and len(trace.linears[-1].input) < length:
                last_only.append(subject)
            else:
                yield subject
        yield from last_only
        if ran:
            return
    raise ValueError(
        f"{authors[0].how} fails on ids of the shape (1, {SHORT}) with {errors[0]!r}: pass logits=lambda ids: ... "
        "to say how the model is called"
    ) from errors[0]


def choose_window(subject: Subject, options: Options) -> tuple[int, str]:
    if options.block_size:
        return options.block_size, "you"
    if subject.length > SHORT:
        return subject.length, "the only length that forward takes"
    return find_window(subject.author, subject.trace, subject.length)


@contextlib.contextmanager
def scrambled(subject: Subject) -> Iterator[None]:
    """Random values for the weights that have a role, of a size at which every step shows in the logits."""
    width = find_stages(subject.trace).table.size(1)
    real = {p: p.data for p in subject.author.model.parameters() if address(p) in subject.trace.learned}
    gains = {address(a.gain) for linear in subject.trace.linears for a in linear.affines if a.gain is not None}
    inputs = {address(linear.weight): linear.weight.size(1) for linear in subject.trace.linears}
    try:
        for parameter, data in real.items():
            noise = torch.randn(data.shape, generator=subject.generator).to(data.device)
            if data.numel() > max(data.shape, default=1):
                parameter.data = noise.div_(inputs.get(address(data), width) ** 0.5)
            else:
                parameter.data = noise.div_(4).add_(address(data) in gains)
        yield
    finally:
        for parameter, data in real.items():
            parameter.data = data


def convert(subject: Subject, recipe: Recipe, trace: Trace | None = None) -> TinyLM:
    try:
        positions = embed(subject.author, subject.ids(recipe.block_size, recipe.vocab_size), 0)
    except Exception as error:
        raise ValueError(f"forward fails on {recipe.block_size} tokens with {error!r}: pass block_size=N") from error
    return make_model(recipe, find_stages(trace or subject.trace), positions)


def proof(subject: Subject, model: TinyLM, longest: int) -> list[Sample]:
    lengths = [longest] * 3 if subject.length > SHORT else [n for n in (2, 3, 9, 20, 47) if n < longest] + [longest]
    rows = len(find_stages(subject.trace).table)
    samples = []
    for length in lengths:
        try:
            sample = take_sample(subject.author, subject.ids(length, model.vocab_size), rows, subject.generator)
        except (AssertionError, IndexError, RuntimeError) as error:
            raise ValueError(f"forward fails on {length} tokens with {error!r}: pass block_size=N") from error
        require_agreement(subject.author, model, sample)
        samples.append(sample)
    return samples


def describe_conversion(subject: Subject, recipe: Recipe, about_window: str) -> Facts:
    folded = {
        "the attention scale": recipe.attention.scale,
        "the embedding's scale": recipe.embedding_scale,
        "the norms' scale": recipe.norm.factor,
        "the logits' scale": recipe.logit_scale,
    }
    unused = [name for name, p in subject.author.model.named_parameters() if address(p) not in subject.trace.used]
    facts = {
        "called": subject.author.how,
        "window": about_window,
        "folded": ", ".join(f"{name} ({value:.4g})" for name, value in folded.items() if value != 1) or "no scale",
        "dropped": ", ".join(unused) or "nothing",
    }
    if subject.trace.padding_ids:
        ids = ", ".join(map(str, sorted(subject.trace.padding_ids)))
        facts["padding"] = f"forward looks for the id {ids}, which the folder reads as any other; the proof left it out"
    return facts
