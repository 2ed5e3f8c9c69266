"""From a checkpoint and the user's options to a model in memory, and the facts about how it was made."""

from dataclasses import replace

from modeling_tinyllm import TinyLM, as_list, assemble, describe, read_text, settle

from .choose import HOW_TO_STATE, check_known, measured_choices, recorded_choices
from .ends import Declared, decide_ends
from .generation import carry
from .layouts import Choices
from .measure import sample_ids
from .options import Options
from .prove import Conversion
from .read import Checkpoint
from .rename import Weights, find_weights
from .settings import Sources
from .tokenizers.find import attach_tokenizer, checkpoint_tokenizer


def convert(checkpoint: Checkpoint, options: Options) -> Conversion:
    weights = find_weights(
        checkpoint.tensor_sets, options.weights, settle("tie_word_embeddings", checkpoint.settings)[0]
    )
    layout = weights.layout
    sources: Sources = {"you": {name: getattr(options, name) for name in HOW_TO_STATE}}
    sources |= checkpoint.settings | {f"the {layout.name} layout": weights.facts}
    is_ours = any(source.startswith("TinyLM") for source in sources)
    sources[f"TinyLM's reading of the {layout.name} settings"] = layout.switches(checkpoint.settings)
    table = weights.parts["tok.weight"][1][0]
    if table.dim() != 2:
        raise ValueError(f"the table of tokens has the shape {tuple(table.shape)}, and must be a matrix")
    tokenizer, about_tokenizer = checkpoint_tokenizer(options, len(table), checkpoint)

    facts = {"layout": layout.name + ("" if weights.label == "top" else f", under {weights.label}")}
    choices = recorded_choices(weights, sources)
    if options.sample_text:
        if tokenizer is None:
            raise ValueError("sample_text= needs a tokenizer: pass tokenizer= or chars=")
        ids = sample_ids(tokenizer, read_text(options.sample_text))
        choices, measurements = measured_choices(choices, table.size(1), lambda c: build(weights, sources, c), ids)
        facts["measured"] = "\n".join(measurement.table() for measurement in measurements)
    check_known(choices)
    model = build(weights, sources, {name: choice.value for name, choice in choices.items()})
    attach_tokenizer(model, tokenizer, options)
    decide_ends(model, options, Declared(as_list(model.config.eos_token_id), layout.ends_at_bos))

    facts["tokenizer"] = about_tokenizer
    facts |= {
        name.replace("n_head", "heads").removeprefix("attention_"): f"{choice.value}, {choice.grounds}"
        for name, choice in choices.items()
    }
    if not is_ours:
        facts["assumed"] = f"from the {layout.name} layout: each tensor's role, and all else that is not listed here"
    facts["dropped"] = ", ".join(dropped(checkpoint, weights, model)) or "nothing"
    if checkpoint.replaced_objects:
        facts["not run"] = ", ".join(checkpoint.replaced_objects)
    return Conversion(model, facts, generation=carry(checkpoint.generation, model, options))


def build(weights: Weights, sources: Sources, choices: Choices) -> TinyLM:
    """The model under these choices, which may contradict the sources while they are being measured."""
    state = weights.state(choices)
    unstated = {name: value for name, value in choices.items() if settle(name, sources)[0] is None}
    config = describe(state, sources | {"the choices": unstated})
    return assemble(TinyLM, state, replace(config, n_head=choices["n_head"], activation=choices["activation"]))


def dropped(checkpoint: Checkpoint, weights: Weights, model: TinyLM) -> list[str]:
    names = [key for key in checkpoint.other_keys if key != weights.label.partition(".")[0]] + weights.dropped
    if model.config.tie_word_embeddings and "head.weight" in weights.parts:
        names.append("head.weight (equal to tok.weight)")
    return names
