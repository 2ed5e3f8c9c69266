"""Find or rebuild the tokenizer that a checkpoint was trained with."""

import contextlib
from pathlib import Path
from typing import Any

from modeling_tinyllm import TinyLM, Tokenizer, check_fit, read_text

from ..options import Options
from ..read import Checkpoint
from .kinds import from_symbols, given_tokenizer, in_folder

Found = dict[str, Tokenizer | None]  # by where each is from
OWN = "the model"
GPT2_ROWS = (50257, 50304)


def checkpoint_tokenizer(options: Options, rows: int, checkpoint: Checkpoint) -> tuple[Tokenizer | None, str]:
    """The tokenizer and a line about it. It comes from the user, else the checkpoint, else the checkpoint's folder."""
    if options.no_tokenizer:
        return choose({}, options, rows)
    found = stated_tokenizers(options, rows) | held_tokenizers(checkpoint.vocabularies, rows)
    if not found and checkpoint.own_tokenizer:
        found = {OWN: checkpoint.own_tokenizer()}
    elif not found:
        found = {"beside the checkpoint": in_folder(checkpoint.files[0].parent)}
    return choose(found, options, rows)


def live_tokenizer(options: Options, rows: int, model: Any) -> tuple[Tokenizer | None, str]:
    """The user's, else a TinyLM's own."""
    found = stated_tokenizers(options, rows)
    if not found and not options.no_tokenizer and hasattr(getattr(model, "tokenizer", None), "encode_prompt"):
        found = {OWN: given_tokenizer(model.tokenizer, rows)}
    return choose(found, options, rows)


def stated_tokenizers(options: Options, rows: int) -> Found:
    if options.tokenizer is not None:
        return {"tokenizer=": given_tokenizer(options.tokenizer, rows, options.allow_padding)}
    return {} if options.chars is None else {"chars=": from_lesson_text(Path(options.chars), rows)}


def choose(found: Found, options: Options, rows: int) -> tuple[Tokenizer | None, str]:
    """The first, if the others agree with it and it fits the embedding."""
    source, tokenizer = next(iter(found.items()), ("", None))
    if tokenizer is None:
        advice = f"tokenizer=gpt2, which {rows:,} rows suggest" if rows in GPT2_ROWS else "tokenizer= or chars="
        return None, f"none, so the folder takes token ids. For text, pass {advice}, or add a tokenizer.json"
    for other, rival in found.items():
        if rival and any(tokenizer.vocab.get(token) != i for token, i in rival.vocab.items()):
            raise ValueError(f"the vocabulary from {source} differs from the one from {other}")
    try:
        check_fit(tokenizer, rows, presumed=not options.allow_padding and source != OWN)
    except ValueError as error:
        ways_out = "allow_padding=True or no_tokenizer=True" if tokenizer.vocab_size < rows else "no_tokenizer=True"
        raise ValueError(f"{source}: {error}, or pass {ways_out}") from None
    return tokenizer, f"{tokenizer.kind}, {tokenizer.vocab_size} tokens, from {source}"


def attach_tokenizer(model: TinyLM, tokenizer: Tokenizer | None, options: Options) -> None:
    config = model.config
    model.tokenizer = tokenizer
    model.config = config  # with the source's end tokens, and not yet the tokenizer's
    if options.chat_template is not None:
        if tokenizer is None:
            raise ValueError("chat_template= needs a tokenizer: pass tokenizer= or chars=")
        tokenizer.chat_template = read_text(options.chat_template)
        model.chat([{"role": "user", "content": ""}], 0)  # so that a template that fails does so now


def from_lesson_text(path: Path, rows: int) -> Tokenizer:
    """sorted(set(text)), read as the MiniGPT lesson reads it. The lesson counts a BOM, so the size settles that."""
    text = read_text(path, "utf-8")
    readings = [Tokenizer.from_text(reading) for reading in (text.removeprefix("\ufeff"), text)]
    for tokenizer in readings:
        if tokenizer.vocab_size == rows:
            return tokenizer
    sizes = f"{path} has {readings[0].vocab_size} different characters, but the checkpoint has {rows}"
    raise ValueError(f"{sizes}: pass the very text that it was trained on")


def held_tokenizers(held: dict[str, Any], rows: int) -> Found:
    """The checkpoint's character vocabularies that are sure to give the ids of training."""
    tables = {where: value for where, value in held.items() if isinstance(value, dict)}
    found: Found = {}
    for where, value in (tables or held).items():  # a list of characters may have been shifted to make the table
        with contextlib.suppress(TypeError, ValueError):
            if (tokenizer := from_symbols(value)).vocab_size == rows or tables:
                found[where] = tokenizer
    return found
