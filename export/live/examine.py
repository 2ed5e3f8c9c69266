"""From a live model to a TinyLM that is known to give its logits.

An untrained model hides mistakes: its gains are all 1, and both GELUs give it the same logits. So the recipe is found
and tested with random stand-ins for the weights, and only then applied to the real ones and tested again.
"""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor, nn

from modeling_tinyllm import TinyLM

from ..convert import make_model
from ..found import Found
from ..obstacles import Obstacles, list_obstacles
from ..options import Options
from ..proof import Evidence
from ..report import Facts
from ..tokenizers.find import find_modules_tokenizer
from .attention import Mix, check_causal
from .borrow import borrow_model, release_copies, unwrap
from .compare import Pair
from .declared import find_declared_ends, find_generation_settings
from .evidence import ROW, check_own_precision, check_padding_is_no_text, check_shapes, gather_evidence
from .identify import embed, identify
from .precision import HALVES, narrow_afterwards
from .refusal import Blocked, ForwardFails, NoLogits, Refusal, ShortReach, WrongCall
from .roles import TracedRecipe, assign_roles
from .rotary import find_departure, measure_turns
from .stages import find_stages, get_branch_scale
from .subject import Subject, list_working_calls, scramble, study
from .survey import survey
from .window import (
    Length,
    find_generating_methods,
    find_generation_crops,
    find_longest_taken,
    find_window,
    list_named_lengths,
)


def examine_module(model: nn.Module, options: Options, default_device: torch.device) -> Found:
    network = unwrap(model)
    if not any(True for _ in network.parameters()):
        raise ValueError("the model has no parameters")
    try:
        converted, facts, evidence = convert_weights(model, options, default_device)
    except Refusal as refusal:
        raise ValueError(explain(refusal, model, options, default_device)) from None
    for name in ("n_head", "activation"):
        if getattr(options, name) not in (None, getattr(converted.config, name)):
            raise ValueError(f"{name} is {getattr(converted.config, name)!r} in this model: leave {name}= out")
    tokenizer, facts["tokenizer"] = find_modules_tokenizer(options, converted.vocab_size, network)
    if tokenizer:
        check_padding_is_no_text(evidence.padding, tokenizer)
    return Found(converted, tokenizer, find_declared_ends(network), find_generation_settings(network), facts, evidence)


def explain(refusal: Refusal, model: nn.Module, options: Options, default_device: torch.device) -> str:
    """Every obstacle that has a name, or else where the two first differ."""
    obstacles = {} if isinstance(refusal, WrongCall) else find_obstacles(model, options, default_device)
    named = {refusal.obstacle: refusal.detail} if isinstance(refusal, Blocked) else {}
    if obstacles.keys() - named:
        return list_obstacles(obstacles | named)
    return f"TinyLM cannot express this model: {refusal}{advise(refusal, model, options, default_device)}"


def find_obstacles(model: nn.Module, options: Options, default_device: torch.device) -> Obstacles:
    stated = [length.value for length in list_named_lengths(model) if not length.may_be_a_reach]
    with narrow_afterwards(), borrow_model(model), contextlib.suppress(ValueError):
        halves = find_halves(model)
        for author, length, plainer in list_working_calls(model, options, default_device):
            return survey(study(author, length, plainer, halves), options.block_size or min(stated, default=None))
    return {}


def find_halves(model: nn.Module) -> list[torch.dtype]:
    """The dtypes that all its weights fit, as after `.half().float()`."""
    return [half for half in HALVES if all(p.to(half).float().equal(p) for p in model.parameters())]


def advise(refusal: Refusal, model: nn.Module, options: Options, default_device: torch.device) -> str:
    """A shorter window is advised only once it has been seen to work."""
    if isinstance(refusal, NoLogits):
        return (
            ": have it return them alone" if options.logits else ": pass logits=lambda ids: ... to say how to get them"
        )
    while isinstance(refusal, ShortReach) and refusal.reach >= 3:
        reach = refusal.reach
        try:
            convert_weights(model, replace(options, block_size=reach), default_device)
            return f": block_size={reach} would do"
        except Refusal as further:
            refusal = further
            if not isinstance(further, ShortReach):
                return f"; and {further}"
        except ValueError:  # such as a forward that takes only full windows
            break
    return ""


def convert_weights(model: nn.Module, options: Options, default_device: torch.device) -> tuple[TinyLM, Facts, Evidence]:
    with narrow_afterwards():
        crops = []
        if not options.block_size and find_generating_methods(unwrap(model)):
            with borrow_model(model):
                crops = find_generation_crops(unwrap(model), default_device)
        with borrow_model(model):
            subject, recipe, window, turns = find_recipe(model, options, default_device, crops)
        with borrow_model(model):
            pair = make_pair(subject, recipe, turns)
            facts = describe_conversion(subject, recipe, window)
            evidence = gather_evidence(subject, pair)
    release_copies(pair.model, model)
    if subject.dtypes:
        with borrow_model(model, in_float32=False):
            evidence = check_own_precision(subject, pair, evidence)
    return pair.model, facts | describe_padding(evidence), evidence


def find_recipe(
    model: nn.Module, options: Options, default_device: torch.device, crops: list[Length]
) -> tuple[Subject, TracedRecipe, Length, Tensor | None]:
    """The first call under which the model is causal decides. A mask of ours never replaces one of the model's."""
    refusals: list[ValueError] = []
    halves = find_halves(model)
    for author, length, plainer in list_working_calls(model, options, default_device):
        try:
            subject = study(author, length, plainer, halves)
            scramble(subject)
            recipe = identify(subject.author, subject.ids(length), subject.roundings, subject.generator)
            if author.has_position_0 and recipe.switches["positions"] != "rope" and not has_positions(subject):
                raise NoLogits(f"under {author.how} every token has the same position")
            break
        except (Refusal, ForwardFails) as refusal:
            if not (isinstance(refusal, WrongCall) or author.has_our_mask):
                raise
            refusals.append(refusal)
    else:
        raise min(refusals, key=rank_refusal)
    window = choose_window(model, subject, recipe, options, crops)
    recipe = replace(recipe, switches=recipe.switches | {"block_size": window.value})
    turns = check_full_window(subject, recipe)
    check_shapes(subject, make_pair(subject, recipe, turns), min(window.value, max(ROW, length)))
    return subject, recipe, window, turns


def rank_refusal(refusal: ValueError) -> int:
    if isinstance(refusal, NoLogits):
        return 2
    return 3 if isinstance(refusal, ForwardFails) else int(isinstance(refusal, WrongCall))


def has_positions(subject: Subject) -> bool:
    return bool(embed(subject.author, subject.ids(subject.length), 0).diff(dim=0).any())


def make_mixes(subject: Subject, length: int) -> list[Mix]:
    return [Mix(subject.author, subject.ids(length), block) for block in find_stages(subject.trace()).blocks]


def choose_window(
    model: nn.Module, subject: Subject, recipe: TracedRecipe, options: Options, crops: list[Length]
) -> Length:
    def is_local(length: int) -> bool:
        try:
            for mix in make_mixes(subject, length + 2):
                check_causal(mix, recipe.heads.values)
        except Exception as error:  # forward may not take so many
            return isinstance(error, ShortReach)
        return False

    if subject.takes_one_length:
        if options.block_size not in (None, subject.length):
            raise ValueError(f"forward takes only windows of {subject.length} tokens: leave block_size= out")
        return Length(subject.length, "the only length that forward takes")
    if not options.block_size:
        return find_window(model, subject.author, subject.trace(), crops, is_local)
    if (taken := find_longest_taken(subject.author, options.block_size)) < options.block_size:
        raise ValueError(
            f"forward fails on {options.block_size} tokens, or crops them: block_size can be up to {taken}"
        )
    return Length(options.block_size, "you")


def check_full_window(subject: Subject, recipe: TracedRecipe) -> Tensor | None:
    """Check the first block's mask and rotary positions on a full window. Return the latter if they are rounded."""
    mix = make_mixes(subject, recipe.switches["block_size"])[0]
    check_causal(mix, recipe.heads.values)
    if recipe.switches["positions"] != "rope":
        return None
    plain = replace(recipe.heads, scale=recipe.head_norms.plain_scale) if recipe.head_norms else recipe.heads
    turns = measure_turns(mix, plain)
    departures = [find_departure(turns, recipe.switches["rope_theta"], dtype) for dtype in subject.roundings]
    if None not in departures:
        raise Refusal(f"the two first differ in block 0, at its rotary angles, from token {departures[-1]} on")
    return None if departures[0] is None else turns


def make_pair(subject: Subject, recipe: TracedRecipe, rounded_turns: Tensor | None) -> Pair:
    positions = embed(subject.author, subject.ids(recipe.switches["block_size"]), 0)
    stages = find_stages(subject.trace())
    model = make_model(assign_roles(stages, recipe, positions), recipe)
    return Pair(subject.author, stages.table.shape, recipe, model, rounded_turns)


def describe_conversion(subject: Subject, recipe: TracedRecipe, window: Length) -> Facts:
    scales = {
        "the attention scale": recipe.heads.scale,
        "the embedding's scale": recipe.scales["tok"],
        "the norms' scale": recipe.scales["norm1"],
        "the logits' scale": recipe.scales["head"],
    }
    folded = [f"{name} ({value:.4g})" for name, value in scales.items() if value != 1]
    blocks = find_stages(subject.trace()).blocks
    branches = [get_branch_scale(block, role) for block in blocks for role in ("out", "down")]
    if any((torch.as_tensor(scale) != 1).any() for scale in branches):
        folded.append("the residual branches' scales")
    if recipe.embedding_norm:
        folded.append("the norm on the embedding")
    facts = {"called": subject.author.how, "window": f"{window.value:,} tokens, from {window.source}"}
    if folded:
        facts["folded"] = f"into the weights: {', '.join(folded)}"
    if subject.author.unused:
        facts["dropped"] = f"{', '.join(sorted(subject.author.unused))}, which the logits do not depend on"
    return facts


def describe_padding(evidence: Evidence) -> Facts:
    ids = ", ".join(map(str, evidence.padding))
    return {"padding": f"forward skips the id {ids}, which the folder reads as any other token"} if ids else {}
