"""From a checkpoint and the user's options to a model in memory, saying what was found on the way."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch

from modeling_tinyllm import (
    MOST_PADDING,
    TOKENIZER,
    TinyLM,
    Tokenizer,
    check_fit,
    check_fixed,
    checked_weights,
    describe,
    read_text,
    settle,
)

from . import heads
from .layouts import FIXED_SETTINGS
from .read import Checkpoint
from .rename import find_weights
from .vocabulary import find_tokenizer


def say(topic: str, text: str) -> None:
    print(f"{topic:<11} {text}", flush=True)


def convert(checkpoint: Checkpoint, options: Namespace) -> TinyLM:
    weights = find_weights(checkpoint.tensor_sets, options.weights)
    say("layout", weights.layout.name + ("" if weights.label == "top" else f", under {weights.label}"))
    sources: dict[str, Any] = {"the command line": {"n_head": options.n_head, "activation": options.activation}}
    sources |= checkpoint.settings | {f"the {weights.layout.name} layout": weights.layout.settings}
    check_fixed(FIXED_SETTINGS, sources)

    n_head, grounds = settle("n_head", sources)
    if n_head is None and not options.sample_text:
        raise ValueError(
            "the checkpoint does not record its head count, nor do shapes show it: "
            "pass --n-head N, or --sample-text FILE to measure it"
        )
    if n_head is None:
        sources["a placeholder until it is measured"] = {"n_head": 1}
    config = describe(weights.state, sources, weights.layout.activation)
    tokenizer = choose_tokenizer(checkpoint, options, config.vocab_size)
    model = TinyLM._from_state(checked_weights(weights.state, config, getattr(torch, options.dtype)), config)

    dropped = [key for key in checkpoint.other_keys if key != weights.label.partition(".")[0]] + weights.dropped
    dropped += ["head.weight (equal to tok.weight)"] * (config.tie_word_embeddings and "head.weight" in weights.state)
    checkpoint.tensor_sets.clear()  # unmaps the file
    del weights

    if options.sample_text:
        if tokenizer is None:
            raise ValueError("--sample-text needs a tokenizer: pass --tokenizer or --chars")
        measurement = heads.measure(model, tokenizer, read_text(options.sample_text))
        print(measurement.table(), flush=True)
        n_head, grounds = heads.judge(measurement, n_head, grounds)
        model = TinyLM._from_state(model.state_dict(), replace(config, n_head=n_head))
    model.tokenizer = tokenizer
    model.config = replace(model.config, eos_token_id=end_token(options.eos_token, tokenizer, config.eos_token_id))

    say("heads", f"{n_head}, from {grounds}")
    say("activation", f"{config.activation}, from {settle('activation', sources)[1] or 'the layout'}")
    say("shape", ", ".join(f"{name} {value}" for name, value in vars(model.config).items() if value is not None))
    say("dropped", ", ".join(dropped) or "nothing")
    if checkpoint.replaced_objects:
        say("not run", ", ".join(checkpoint.replaced_objects))
    return model


def choose_tokenizer(checkpoint: Checkpoint, options: Namespace, rows: int) -> Tokenizer | None:
    folder, tokenizer, source = checkpoint.files[0].parent, None, ""
    if not options.no_tokenizer:
        tokenizer, source = find_tokenizer(options.tokenizer, options.chars, checkpoint.vocabularies, folder, rows)
    if tokenizer is None:
        say(
            "tokenizer",
            f"none, so the folder takes token ids. For text, pass --tokenizer or --chars, or add {TOKENIZER}",
        )
        return None
    try:
        check_fit(tokenizer, rows, rows if options.allow_padding else MOST_PADDING)
    except ValueError as error:
        ways_out = "--allow-padding or --no-tokenizer" if tokenizer.vocab_size < rows else "--no-tokenizer"
        raise ValueError(f"{source}: {error}, or pass {ways_out}") from None
    say("tokenizer", f"{tokenizer.kind}, {tokenizer.vocab_size} tokens, from {source}")
    return tokenizer


def end_token(named: str | None, tokenizer: Tokenizer | None, recorded: int | None) -> int | None:
    if named is None:
        return tokenizer.eos_token_id if tokenizer and recorded is None else recorded
    if tokenizer is None or named not in tokenizer.vocab:
        raise ValueError(f"--eos-token {named!r} is not a token of the tokenizer")
    return tokenizer.vocab[named]
