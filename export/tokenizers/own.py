"""An author's own tokenizer, taken by what it does: each guess at it is checked, and the first that agrees is kept."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from modeling_tinyllm import Tokenizer

from .check import Difference, attempt, checked
from .guesses import guesses
from .pieces import Pieces, held_marks, read_pieces
from .source import Source, is_a_library
from .spec import MARK, added_token, build, framing

ROLE_NAMES = {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"}


def from_behaviour(source: Source, convert: Callable[[Any], Tokenizer]) -> Tokenizer:
    """`convert` takes a library's tokenizer or a table of characters, which the source may only wrap."""
    differences: list[Difference] = []
    failures: list[ValueError] = []
    for guess in all_guesses(source, convert):
        try:
            return checked(guess(), source.encode)
        except Difference as difference:
            differences.append(difference)
        except ValueError as error:  # such as a string within its reach that is no pattern
            failures.append(error)
    missing = [error for error in failures if "pip install" in str(error)]
    nearest = sorted(differences, key=lambda difference: -difference.agreed)
    raise [*missing, *nearest, *failures, ValueError("it needs both encode and decode")][0]


def all_guesses(source: Source, convert: Callable[[Any], Tokenizer]) -> Iterator[Callable[[], Tokenizer]]:
    for value in source.held:
        if is_a_library(value) or (isinstance(value, dict) and source.their_decode is None):
            yield lambda value=value: as_wrapped(source, convert(value))  # type: ignore[misc]
    if source.their_decode is None:
        return
    pieces = read_pieces(source)
    check_size(pieces)
    named = find_roles(pieces)
    vocab = make_vocab(pieces, named)
    token_of = {i: token for token, i in vocab.items()}
    for spec in guesses(pieces, vocab):
        own = spec["model"]["vocab"]
        merged = {a + b for a, b in spec["model"].get("merges", ())}
        marks = [token for token in own if token not in merged and is_a_mark(pieces, token, own[token], named)]
        spec["added_tokens"] = [added_token(mark, own[mark]) for mark in marks]
        spec["post_processor"] = framing(own, pieces.prefix, pieces.suffix)
        yield lambda spec=spec: build(spec, {role: token_of[i] for role, i in named.items()})  # type: ignore[misc]


def as_wrapped(source: Source, inner: Tokenizer) -> Tokenizer:
    """The wrapper may put other ids around a text than the library does, and have an end token of its own."""
    settings = json.loads(inner.files.get("tokenizer_config.json", "{}"))
    token_of = {i: token for token, i in inner.vocab.items()}
    for role, token in source.declared("a").items():
        settings[role] = token_of.get(token, token) if isinstance(token, int) else token
    spec = json.loads(inner.source)
    prefix, suffix = source.frame("a")
    if (prefix, prefix + suffix) != (inner.encode_prompt(""), inner.encode("")):
        with contextlib.suppress(KeyError):  # then the check says where the two differ
            spec["post_processor"] = framing(inner.vocab, prefix, suffix)
    return build(spec, settings, inner.chat_template)


def check_size(pieces: Pieces) -> None:
    rows = pieces.source.rows
    text = pieces.source.decode([rows])
    if text and text != chr(rows) and rows in (attempt(pieces.source.encode, text) or ()):
        raise ValueError(f"it has more tokens than the embedding's {rows} rows, so it is probably another model's")


def find_roles(pieces: Pieces) -> dict[str, int]:
    """The ids of `eos_token` and the like."""
    id_of = {token: i for i, token in (held_marks(pieces.source) | pieces.texts).items()}
    found: dict[str, Any] = {"unk_token": pieces.unknown}
    found |= dict(zip(["bos_token"], pieces.prefix, strict=False)) | dict(
        zip(["eos_token"], pieces.suffix, strict=False)
    )
    for role, token in pieces.source.declared(pieces.sample).items():
        found[role] = id_of.get(pieces.spell(token)) if isinstance(token, str) else token
    return {role: i for role, i in found.items() if i is not None and 0 <= i < pieces.source.rows}


def make_vocab(pieces: Pieces, named: dict[str, int]) -> dict[str, int]:
    """Of ids with the same text, the one that encode gives keeps it. An id that is left without a text gets a name if
    it has a role or a table names it, and is otherwise never written."""
    ids_of: dict[str, list[int]] = {}
    for i, text in pieces.texts.items():
        ids_of.setdefault(text, []).append(i)
    vocab = {}
    for text, ids in ids_of.items():
        preferred = (pieces.encode(text) or []) + list(named.values()) if len(ids) > 1 else []
        vocab[text] = next((i for i in preferred if i in ids), ids[0])
    names = {i: f"<{i}>" for i in pieces.prefix + pieces.suffix} | {i: ROLE_NAMES[role] for role, i in named.items()}
    taken = set(vocab.values())
    for i, name in (names | held_marks(pieces.source)).items():
        if i not in taken and 0 <= i < pieces.source.rows:
            vocab[f"<{i}>" if name in vocab else name] = i
    return dict(sorted(vocab.items(), key=lambda item: item[1]))


def is_a_mark(pieces: Pieces, token: str, i: int, named: dict[str, int]) -> bool:
    return bool(MARK.fullmatch(token)) or (len(token) > 1 and i in named.values() and pieces.kind != "words")
