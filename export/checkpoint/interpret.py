"""From what a checkpoint holds, and the user's options, to a model and the facts about how it was found."""

from typing import Any

import torch

from modeling_tinyllm import Record, Sources, TinyLM, as_list, check_integer, find_switches, look_up, read_text

from ..convert import Heads, Recipe, make_model, pair_halves
from ..ends import Declared
from ..found import Found
from ..options import Options, name_option
from ..tokenizers.find import find_checkpoints_tokenizer
from .choices import CHOICES, Choices, check_known, find_recorded_choices, measure_choices
from .files import Checkpoint
from .match import Match, find_match, has_head
from .measure import encode_sample

TOPICS = {"n_head": "heads", "activation": "activation", "attention_scale": "scale"}


def interpret_checkpoint(checkpoint: Checkpoint, options: Options) -> Found:
    match = find_match(checkpoint.tensor_sets, options.weights, look_up("tie_word_embeddings", checkpoint.settings))
    layout = match.layout
    sources: Sources = {"you": {name: getattr(options, name) for name in CHOICES}, **checkpoint.settings}
    sources[f"the {layout.name} layout"] = Record(match.facts | layout.read_switches(checkpoint.settings))
    table = match.parts[None, "tok"].weight
    if table.dim() != 2:
        raise ValueError(f"the table of tokens has the shape {tuple(table.shape)}, and must be a matrix")
    tokenizer, about_tokenizer = find_checkpoints_tokenizer(options, len(table), checkpoint)
    switches = find_switches(sources, match.has_final_bias)

    def build(choices: Choices) -> TinyLM:
        return make_model(match.parts, make_recipe(match, switches, choices))

    facts = {"layout": layout.name + ("" if match.label == "top" else f", under {match.label}")}
    choices = find_recorded_choices(match, sources)
    if options.sample_text:
        if tokenizer is None:
            ways = f"{name_option('tokenizer')} or {name_option('chars')}"
            raise ValueError(f"{name_option('sample_text')} needs a tokenizer: pass {ways}")
        ids = encode_sample(tokenizer, read_text(options.sample_text))
        choices, measurements = measure_choices(choices, table.size(1), build, ids)
        facts["measured"] = "\n".join(measurement.tabulate() for measurement in measurements)
    check_known(choices)
    model = build({name: choice.value for name, choice in choices.items()})

    facts["tokenizer"] = about_tokenizer
    facts |= {TOPICS[name]: f"{choice.value}, {choice.grounds}" for name, choice in choices.items()}
    if not any(isinstance(settings, Record) for settings in checkpoint.settings.values()):
        facts["assumed"] = f"from the {layout.name} layout: each tensor's role, and all else that is not listed here"
    facts["dropped"] = ", ".join(list_dropped(checkpoint, match, model)) or "nothing"
    if checkpoint.replaced_objects:
        facts["not run"] = ", ".join(checkpoint.replaced_objects)
    ends = Declared(as_list(model.config.eos_token_id), layout.ends_at_bos)
    return Found(model, tokenizer, ends, checkpoint.generation, facts)


def make_recipe(match: Match, switches: dict[str, Any], choices: Choices) -> Recipe:
    """The choices may contradict the checkpoint while they are being measured."""
    n_head = choices["n_head"]
    check_integer("n_head", n_head, 1)
    scale = n_head**-0.5 if choices.get("attention_scale") == "width" else 1
    queries, keys, values = order_rows(match, n_head)
    heads = Heads(n_head, queries, keys, values, scale)
    switches = switches | {"activation": choices["activation"]}
    return Recipe(heads, switches, fills_biases=match.layout.optional_biases and not match.has_uneven_biases)


def order_rows(match: Match, n_head: int) -> list[torch.Tensor]:
    """Which of their rows our queries, keys and values are. Heads that share keys and values each get them."""
    width = match.parts[None, "tok"].weight.size(1)
    if not match.layout.may_group_keys or not match.projections:
        return list(torch.arange(3 * width).chunk(3))
    queries, keys, values = torch.arange(sum(match.projections)).split(match.projections)
    if len(queries) != width:
        raise ValueError(f"the head size is not the width over the head count: the queries are {len(queries), width}")
    head_size = max(1, width // n_head)
    if width % n_head or len(keys) % head_size or width % len(keys) or len(keys) != len(values):
        raise ValueError(f"{n_head} heads do not fit {width} queries and {len(keys)} keys")
    keys, values = (rows.view(-1, head_size).repeat_interleave(width // len(rows), 0) for rows in (keys, values))
    if match.layout.is_interleaved:
        queries, keys = pair_halves(queries, head_size), pair_halves(keys, head_size)
    return [queries, keys.flatten(), values.flatten()]


def list_dropped(checkpoint: Checkpoint, match: Match, model: TinyLM) -> list[str]:
    names = [key for key in checkpoint.other_keys if key != match.label.partition(".")[0]] + match.dropped
    if model.config.tie_word_embeddings and has_head(match.parts):
        names.append("head.weight (equal to tok.weight)")
    return names
