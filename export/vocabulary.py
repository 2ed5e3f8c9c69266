"""Find or rebuild the tokenizer that a checkpoint was trained with."""

import json
from pathlib import Path
from typing import Any

from modeling_tinyllm import END_OF_TEXT, TOKENIZER, Tokenizer, read_text

from .read import read_json


def find_tokenizer(
    file: Path | None, chars: Path | None, held: dict[str, Any], folder: Path, rows: int
) -> tuple[Tokenizer | None, str]:
    """The tokenizer and where it came from: the user, else the checkpoint, else the checkpoint's folder."""
    found = held_tokenizers(held, rows)
    if file:
        found = {"--tokenizer": Tokenizer.from_file(file / TOKENIZER if file.is_dir() else file)} | found
    if chars:
        found = {"--chars": from_lesson_text(chars, rows)} | found
    if found:
        source, tokenizer = next(iter(found.items()))
        for other, rival in found.items():
            if any(tokenizer.vocab.get(token) != i for token, i in rival.vocab.items()):
                raise ValueError(f"the vocabulary from {source} differs from the one from {other}")
        return tokenizer, source
    if (folder / TOKENIZER).exists():
        return Tokenizer.from_file(folder / TOKENIZER), f"{TOKENIZER} beside the checkpoint"
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return from_gpt2_files(folder), "vocab.json and merges.txt beside the checkpoint"
    return None, ""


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
    for key, value in held.items():
        tokenizer = from_held(value)
        if tokenizer is None and isinstance(value, dict):
            return {}  # the real table has more than characters, so no list of characters gives its ids
        if tokenizer and (isinstance(value, dict) or tokenizer.vocab_size == rows):  # a list may have been shifted
            found[f"the checkpoint's {key}"] = tokenizer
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


def from_gpt2_files(folder: Path) -> Tokenizer:
    vocab = read_json(folder / "vocab.json")
    merges = [line for line in read_text(folder / "merges.txt").split("\n") if line and not line.startswith("#version")]
    added, config = (
        read_json(folder / name) if (folder / name).exists() else {}
        for name in ("added_tokens.json", "tokenizer_config.json")
    )
    added |= {END_OF_TEXT: vocab[END_OF_TEXT]} if END_OF_TEXT in vocab else {}
    flags = {"special": True} | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(config.get("add_prefix_space")), "trim_offsets": True}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": added[token], "content": token, **flags} for token in sorted(added, key=added.__getitem__)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    return Tokenizer(json.dumps(spec).encode())
