"""An author's own tokenizer, taken by what it does: each guess at it is checked, and the first that agrees is kept."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from modeling_tinyllm import Tokenizer

from ..optional import is_for_want_of_a_package
from .check import Difference, attempt, reads_whole, verify_tokenizer
from .guesses import END, LOWERCASE, STRIP, list_guesses
from .pieces import Pieces, find_held_marks, read_pieces
from .source import Source, is_a_library
from .spec import MARK, Spec, build_tokenizer, make_added_token, make_frame, make_sequence

ROLE_NAMES = {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"}
ROLE_OF = {form.format(name[1:-1]): role for role, name in ROLE_NAMES.items() for form in ("<{}>", "[{}]", "<|{}|>")}
WRAPPERS_STEPS: list[list[Spec]] = [[], [STRIP], [LOWERCASE], [LOWERCASE, STRIP]]


def from_behaviour(source: Source, convert: Callable[[Any], Tokenizer]) -> Tokenizer:
    """`convert` takes a library's tokenizer or a table of characters, which the source may only wrap."""
    differences: list[Difference] = []
    failures: list[ValueError] = []
    for guess in list_all_guesses(source, remember_results(convert)):
        try:
            return verify_tokenizer(guess(), source.encode)
        except Difference as difference:
            differences.append(difference)
        except ValueError as error:  # such as a string within its reach that is no pattern
            failures.append(error)
    missing = [error for error in failures if is_for_want_of_a_package(error)]
    nearest = sorted(differences, key=lambda difference: -difference.agreed)
    raise [*missing, *nearest, *failures, ValueError("it needs a decode that gives text for single ids")][0]


def remember_results(convert: Callable[[Any], Tokenizer]) -> Callable[[Any], Tokenizer]:
    done: dict[int, Tokenizer] = {}
    return lambda held: done.get(id(held)) or done.setdefault(id(held), convert(held))


def list_all_guesses(source: Source, convert: Callable[[Any], Tokenizer]) -> Iterator[Callable[[], Tokenizer]]:
    for library in filter(is_a_library, source.held):
        yield from (functools.partial(convert_wrapped, source, convert, library, first) for first in WRAPPERS_STEPS)
    if source.their_decode is not None and (pieces := read_pieces(source)):
        check_size(pieces)
        named = find_roles(pieces)
        vocab = make_vocab(pieces, named)
        named = {role: i for token, i in vocab.items() if (role := ROLE_OF.get(token.lower()))} | named
        yield from (functools.partial(complete_spec, spec, pieces, named) for spec in list_guesses(pieces, vocab))
    for table in (value for value in source.held if isinstance(value, dict)):
        yield functools.partial(convert_wrapped, source, convert, table, [])


def complete_spec(spec: Spec, pieces: Pieces, named: dict[str, int]) -> Tokenizer:
    """A mark is an added token only if the source finds it in a text. With a role, it is special in any case."""
    model = spec["model"]
    merged = {a + b for a, b in model.get("merges", ())}
    has_only_merges = model["type"] == "BPE" and "ignore_merges" not in model
    marks = {}
    for token, i in model["vocab"].items():
        if len(token) > 1 and token not in merged and (MARK.fullmatch(token) or (has_only_merges and END not in token)):
            text = pieces.source.decode([i]) or token
            if reads_whole(pieces.source.encode, text, i):
                marks[i] = text
    token_of = {i: token for token, i in model["vocab"].items()} | marks
    vocab = {token: i for i, token in token_of.items()}
    spec["model"] = model | {"vocab": vocab}
    spec["added_tokens"] = [make_added_token(text, i) for i, text in marks.items()]
    spec["post_processor"] = make_frame(vocab, pieces.prefix, pieces.suffix)
    return build_tokenizer(spec, {role: token_of[i] for role, i in named.items()})


def convert_wrapped(source: Source, convert: Callable[[Any], Tokenizer], held: Any, first: list[Spec]) -> Tokenizer:
    """The wrapper may change a text `first`, put other ids around it, and have an end token of its own."""
    inner = convert(held)
    settings = json.loads(inner.files.get("tokenizer_config.json", "{}"))
    token_of = {i: token for token, i in inner.vocab.items()}
    for role, token in source.declared("a").items():
        settings[role] = token_of.get(token, token) if isinstance(token, int) else token
    spec = json.loads(inner.source)
    spec["normalizer"] = make_sequence("normalizers", [*first, spec.get("normalizer")])
    if hasattr(held, "_mergeable_ranks"):  # tiktoken finds special tokens in a text only if it is told to
        spelled = [own for own in spec["added_tokens"] if len(attempt(source.encode, own["content"]) or ()) > 3]
        spec["added_tokens"] = [own for own in spec["added_tokens"] if own not in spelled]
    prefix, suffix = source.frame("a")
    if (prefix, prefix + suffix) != (inner.encode_prompt(""), inner.encode("")):
        with contextlib.suppress(KeyError):  # then the check says where the two differ
            spec["post_processor"] = make_frame(inner.vocab, prefix, suffix)
    return build_tokenizer(spec, settings, inner.chat_template)


def check_size(pieces: Pieces) -> None:
    rows = pieces.source.rows
    text = pieces.source.decode([rows])
    if text and text != chr(rows) and rows in (attempt(pieces.source.encode, text) or ()):
        raise ValueError(f"it has more tokens than the embedding's {rows} rows, so it is probably another model's")


def find_roles(pieces: Pieces) -> dict[str, int]:
    """The ids of `eos_token` and the like."""
    id_of = {token: i for i, token in (find_held_marks(pieces.source) | pieces.texts).items()}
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
    for i, name in (names | find_held_marks(pieces.source)).items():
        if i not in taken and 0 <= i < pieces.source.rows:
            vocab[f"<{i}>" if name in vocab else name] = i
    return dict(sorted(vocab.items(), key=lambda item: item[1]))
