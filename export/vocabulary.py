"""Find or rebuild the tokenizer that a checkpoint was trained with."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from modeling_tinyllm import TinyLM, Tokenizer, check_fit, read_text

from .hub_tokenizers import from_folder
from .options import Options
from .read import Checkpoint


def find_tokenizer(options: Options, rows: int, checkpoint: Checkpoint) -> tuple[Tokenizer | None, str]:
    """The tokenizer and a line about it. It comes from the user, else the checkpoint, else the checkpoint's folder."""
    found = {} if options.no_tokenizer else candidates(options, rows, checkpoint)
    if not found:
        return None, "none, so the folder takes token ids. For text, pass tokenizer= or chars=, or add tokenizer.json"
    source, tokenizer = next(iter(found.items()))
    for other, rival in found.items():
        if any(tokenizer.vocab.get(token) != i for token, i in rival.vocab.items()):
            raise ValueError(f"the vocabulary from {source} differs from the one from {other}")
    try:
        check_fit(tokenizer, rows, presumed=not options.allow_padding and source != "the folder")
    except ValueError as error:
        ways_out = "allow_padding=True or no_tokenizer=True" if tokenizer.vocab_size < rows else "no_tokenizer=True"
        raise ValueError(f"{source}: {error}, or pass {ways_out}") from None
    return tokenizer, f"{tokenizer.kind}, {tokenizer.vocab_size} tokens, from {source}"


def candidates(options: Options, rows: int, checkpoint: Checkpoint) -> dict[str, Tokenizer]:
    found = {}
    if options.tokenizer is not None:
        found["tokenizer="] = given_tokenizer(options.tokenizer)
    if options.chars is not None:
        found["chars="] = from_lesson_text(Path(options.chars), rows)
    found |= held_tokenizers(checkpoint.vocabularies, rows)
    if found:
        return found
    if checkpoint.own_tokenizer:
        return {"the folder": tokenizer} if (tokenizer := checkpoint.own_tokenizer()) else {}
    return {"beside the checkpoint": tokenizer} if (tokenizer := from_folder(checkpoint.files[0].parent)) else {}


def given_tokenizer(given: Any) -> Tokenizer:
    if isinstance(given, Tokenizer):
        return given
    path = Path(given)
    folder = path.parent if path.name == "tokenizer.json" and path.is_file() else path
    return (from_folder(folder) if folder.is_dir() else None) or Tokenizer.from_file(path)


def attach_tokenizer(model: TinyLM, tokenizer: Tokenizer | None, eos_token: str | None) -> None:
    """The end token is the one named, else those recorded, else the tokenizer's."""
    recorded = model.config.eos_token_id
    ends = recorded if isinstance(recorded, list) else [] if recorded is None else [recorded]
    if eos_token is not None:
        if tokenizer is None or eos_token not in tokenizer.vocab:
            raise ValueError(f"the end token {eos_token!r} is not a token of the tokenizer")
        ends = [tokenizer.vocab[eos_token]]
    if tokenizer:
        if not ends and tokenizer.eos_token_id is not None:
            ends = [tokenizer.eos_token_id]
        ends = ends[:1] + [i for i in ends[1:] if i not in tokenizer.end_ids]  # so that format 1 will often do
    model.tokenizer = tokenizer
    model.config = replace(model.config, eos_token_id=ends if len(ends) > 1 else next(iter(ends), None))


def from_lesson_text(path: Path, rows: int) -> Tokenizer:
    """sorted(set(text)), read as the MiniGPT lesson reads it. The lesson counts a BOM, so the size settles that."""
    text = read_text(path, "utf-8")
    readings = [Tokenizer.from_text(reading) for reading in (text.removeprefix("\ufeff"), text)]
    for tokenizer in readings:
        if tokenizer.vocab_size == rows:
            return tokenizer
    sizes = f"{path} has {readings[0].vocab_size} different characters, but the checkpoint has {rows}"
    raise ValueError(f"{sizes}: pass the very text that it was trained on")


def held_tokenizers(held: dict[str, Any], rows: int) -> dict[str, Tokenizer]:
    """The checkpoint's character vocabularies that are sure to give the ids of training."""
    found = {}
    for where, value in held.items():
        tokenizer = from_held(value)
        if tokenizer is None and isinstance(value, dict):
            return {}  # the real table has more than characters, so no list of characters gives its ids
        if tokenizer and (isinstance(value, dict) or tokenizer.vocab_size == rows):  # a list may have been shifted
            found[where] = tokenizer
    return found


def from_held(value: Any) -> Tokenizer | None:
    """A tokenizer from a string or list of characters, a character-to-id dict or its inverse; None for other things."""
    if isinstance(value, dict):
        by_id = value if 0 in value else {i: c for c, i in value.items() if isinstance(i, int)}
        value = [by_id.get(i) for i in range(len(value))]
    try:
        return Tokenizer.from_characters(value)
    except (TypeError, ValueError):
        return None
