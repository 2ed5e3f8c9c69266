"""Decide the end tokens, once, from all that the source declares. They are written to config.json."""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

from modeling_tinyllm import ChatFormat, TinyLM, as_list, pack_ends

from .options import Options
from .tokenizers.pieces import spell


class Declared(NamedTuple):
    ids: list[Any]
    ends_at_bos: bool  # a text ends where the next one starts


def decide_ends(model: TinyLM, options: Options, declared: Declared) -> None:
    """The one that the user names, else the model's, else the tokenizer's. And with those, what ends a chat's turn."""
    tokenizer = model.tokenizer
    ends = as_list(pack_ends(declared.ids, model.vocab_size))
    if (named := options.eos_token) is not None:
        tokens = tokenizer.vocab if tokenizer else {}
        ends = [tokens[spelling] for spelling in (named, spell(named.encode())) if spelling in tokens][:1]
        if not ends or (tokenizer and named not in tokens and tokenizer.decode(ends) != named):
            raise ValueError(f"the end token {named!r} is not a token of the tokenizer")
    if tokenizer:
        ends = ends or as_list(tokenizer.eos_token_id)
        others = ["<s>"] if declared.ends_at_bos and named is None else []
        with contextlib.suppress(ValueError):  # it may not chat
            others += ChatFormat(tokenizer).end_tokens
        ends += [tokenizer.vocab[token] for token in others if token in tokenizer.vocab]
        ends[1:] = [i for i in ends[1:] if i not in tokenizer.end_ids]  # so that format 1 will often do
    model.config = replace(model.config, eos_token_id=pack_ends(ends, model.vocab_size))
