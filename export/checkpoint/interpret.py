"""From what a checkpoint holds, and the user's options, to a model and the facts about how it was found."""

from dataclasses import replace
from typing import Any

import torch

from modeling_tinyllm import (
    Config,
    Record,
    Sources,
    TinyLM,
    as_list,
    check_agreement,
    check_integer,
    find_claims,
    find_switches,
    look_up,
    read_text,
)

from ..convert import Heads, Norm, Part, Recipe, make_model
from ..ends import Declared
from ..found import Found
from ..options import Options, name_option, name_tokenizer_options
from ..report import Facts
from ..tokenizers.find import find_checkpoints_tokenizer
from .choices import CHOICES, Choices, check_known, find_recorded_choices, measure_choices
from .files import Checkpoint
from .layouts import NANOCHAT
from .match import Match, UnknownLayout, find_match, has_head
from .measure import encode_sample
from .survey import check_rotary_layout, refuse_obstacles, survey_checkpoint

TOPICS = {"n_head": "heads", "activation": "activation", "attention_scale": "scale"}


def interpret_checkpoint(checkpoint: Checkpoint, options: Options) -> Found:
    match = match_or_refuse(checkpoint, options)
    layout = match.layout
    sources: Sources = {"you": {name: getattr(options, name) for name in CHOICES}, **checkpoint.settings}
    sources[f"the {layout.name} layout"] = Record(match.facts | layout.read_switches(checkpoint.settings))
    table = match.parts[None, "tok"].weight
    switches = find_switches(sources, match.has_final_bias)
    if layout is NANOCHAT:  # whose logits leave out the table's padding
        switches["vocab_size"] = look_up("vocab_size", sources, len(table))
    if options.block_size:
        match, switches = shorten_window(match, switches, options.block_size)
    tokenizer, about_tokenizer = find_checkpoints_tokenizer(options, switches.get("vocab_size", len(table)), checkpoint)

    def build(choices: Choices) -> TinyLM:
        return make_model(match.parts, make_recipe(match, switches, choices))

    measured = ""
    choices = find_recorded_choices(match, sources)
    if options.sample_text:
        if tokenizer is None:
            ways = name_tokenizer_options()
            raise ValueError(f"{name_option('sample_text')} needs a tokenizer: pass {ways}")
        ids = encode_sample(tokenizer, read_text(options.sample_text))
        choices, measurements = measure_choices(choices, count_queries(match, switches), build, ids)
        measured = "\n".join(measurement.tabulate() for measurement in measurements)
    check_known(choices)
    model = build({name: choice.value for name, choice in choices.items()})
    if layout.may_group_keys:
        check_stated_sizes(model.config, sources)

    is_ours = checkpoint.own_tokenizer and not options.sample_text  # then nothing was left to be found out
    facts = {} if is_ours else describe_reading(checkpoint, match, measured, choices, model)
    facts["tokenizer"] = about_tokenizer
    ends = Declared(as_list(model.config.eos_token_id), layout.ends_at_bos)
    return Found(model, tokenizer, ends, checkpoint.generation, facts)


def describe_reading(checkpoint: Checkpoint, match: Match, measured: str, choices: Choices, model: TinyLM) -> Facts:
    layout = match.layout
    place = "" if match.label == "top" else f", under the key {match.label}"
    facts = {"layout": f"the tensors have the {layout.name} layout's names{place}"}
    if measured:
        facts["measured"] = measured
    facts |= {TOPICS[name]: f"{choice.value}, {choice.grounds}" for name, choice in choices.items()}
    if not any(isinstance(settings, Record) for settings in checkpoint.settings.values()):
        facts["assumed"] = f"from the {layout.name} layout: each tensor's role, and all else that is not listed here"
    if dropped := list_dropped(checkpoint, match, model):
        facts["dropped"] = f"{', '.join(dropped)}, which the model does not need"
    if checkpoint.replaced_objects:
        facts["not run"] = f"{', '.join(checkpoint.replaced_objects)}: export runs no code that a pickle names"
    return facts


def match_or_refuse(checkpoint: Checkpoint, options: Options) -> Match:
    settings = checkpoint.settings
    try:
        match = find_match(checkpoint.tensor_sets, options.weights, look_up("tie_word_embeddings", settings))
    except UnknownLayout:
        names = [name for tensors in checkpoint.tensor_sets.values() for name in tensors]
        refuse_obstacles(survey_checkpoint(names, settings, options.block_size))
        raise
    if "pos" not in match.layout.outer:
        check_rotary_layout(settings, options.block_size)
    return match


def check_stated_sizes(config: Config, sources: Sources) -> None:
    """A wrong head count shows here, and so does a config that would leave layers out."""
    sizes = {"head_dim": config.d_head, "num_hidden_layers": config.n_layer}
    sizes |= dict.fromkeys(("n_kv_head", "num_key_value_heads"), config.head_counts[1])
    for name, size in sizes.items():
        check_agreement(name, [*find_claims(name, sources), (size, "the tensors")])


def make_recipe(match: Match, switches: dict[str, Any], choices: Choices) -> Recipe:
    """The choices may contradict the checkpoint while they are being measured."""
    n_head = choices["n_head"]
    check_integer("n_head", n_head, 1)
    scale = n_head**-0.5 if choices.get("attention_scale") == "width" else 1
    queries, keys, values = order_rows(match, switches, n_head)
    heads = Heads(n_head, queries, keys, values, scale)
    switches = switches | {"activation": choices["activation"]}
    layout = match.layout
    return Recipe(
        heads,
        switches,
        embedding_norm=Norm("rmsnorm", switches["norm_eps"]) if layout.has_bare_norms else None,
        fills_biases=layout.optional_biases,
        fills_gains=layout.has_bare_norms,
    )


def count_queries(match: Match, switches: dict[str, Any]) -> int:
    """The rows of all heads together."""
    if match.layout.may_group_keys and match.projections:
        return match.projections[0]
    if switches["head_size"] and (0, "out") in match.parts:
        return match.parts[0, "out"].weight.size(-1)
    return match.parts[None, "tok"].weight.size(1)


def order_rows(match: Match, switches: dict[str, Any], n_head: int) -> list[torch.Tensor]:
    """Which of their rows each head's queries, keys and values are."""
    width = count_queries(match, switches)
    if width % n_head:
        raise ValueError(f"n_head must divide the width of the queries, and {n_head} does not divide {width}")
    head_size = width // n_head
    sizes = [width, *[(switches["n_kv_head"] or n_head) * head_size] * 2]
    if match.layout.may_group_keys and match.projections:
        sizes = match.projections
    queries, keys, values = torch.arange(sum(sizes)).split(sizes)
    if len(keys) % head_size or width % len(keys) or len(keys) != len(values):
        raise ValueError(f"{n_head} heads do not fit {width} queries and {len(keys)} keys")
    keys, values = (rows.view(-1, head_size).repeat_interleave(width // len(rows), 0) for rows in (keys, values))
    return [*(match.layout.order_pairs(rows.flatten(), head_size) for rows in (queries, keys)), values.flatten()]


def shorten_window(match: Match, switches: dict[str, Any], block_size: int) -> tuple[Match, dict[str, Any]]:
    table = match.parts.get((None, "pos"))
    longest = switches.get("block_size") or (len(table.weight) if table else block_size)
    if block_size > longest:
        raise ValueError(f"the checkpoint's window is {longest} tokens: {name_option('block_size')} can be up to that")
    if table:
        match = replace(match, parts=match.parts | {(None, "pos"): Part(table.weight[:block_size])})
    return match, switches | {"block_size": block_size}


def list_dropped(checkpoint: Checkpoint, match: Match, model: TinyLM) -> list[str]:
    names = [key for key in checkpoint.other_keys if key != match.label.partition(".")[0]] + match.dropped
    if model.config.tie_word_embeddings and has_head(match.parts):
        names.append("head.weight (equal to tok.weight)")
    return names
