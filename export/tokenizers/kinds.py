"""Tokenizers as people have them, each turned into a tokenizer.json and checked against its source."""

import contextlib
import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modeling_tinyllm import BYTE_OF, Tokenizer, fetch_folder, read_json

from ..options import name_option
from .check import verify_tokenizer
from .hub import from_auto_tokenizer, from_folder, from_transformers
from .libraries import from_tiktoken, from_tokenizers
from .nanochat import EncodingUnpickler, PickledEncoding, from_pickled_encoding
from .own import from_behaviour
from .source import Source
from .spec import BYTE_LEVEL, FUSE, MARK, build_tokenizer, make_added_token
from .spm import from_sentencepiece

KINDS = "characters, 'bytes', a Hub name such as 'gpt2', a file, an object with encode and decode, or that pair"
SHORT_NAMES = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}
SHORT_NAMES |= {"distilgpt2": "distilbert/distilgpt2"}
SHORT_NAMES |= {name: f"google-bert/{name}" for name in ("bert-base-uncased", "bert-base-cased", "bert-base-chinese")}
TOKENIZER_FILES = ["tokenizer*.json", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja"]
TOKENIZER_FILES += ["tokenizer.model", "spiece.model", "tokenizer.pkl"]


def convert_tokenizer(given: Any, rows: int, allow_padding: bool = False) -> Tokenizer:
    if hasattr(given, "encode_prompt"):  # ours, from any copy of the model file
        return Tokenizer(given.source, given.files)
    if isinstance(given, str):
        return from_string(given, rows, allow_padding)
    if isinstance(given, Path):
        return from_path(given)
    if isinstance(given, list | tuple) and len(given) == 2 and all(map(callable, given)):
        return from_own(given[0], given[1], rows, "these two functions")
    if isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(table, Mapping) for table in given):
        return from_symbols(given[0])  # stoi and itos
    if isinstance(given, list | tuple):
        return require_full_table(from_symbols(given), rows, allow_padding)
    if isinstance(given, Mapping):
        return from_symbols(given)
    if hasattr(given, "backend_tokenizer"):
        return verify_tokenizer(from_transformers(given), lambda text: given(text, verbose=False).input_ids)
    if hasattr(given, "to_str"):
        return from_tokenizers(given)
    if hasattr(given, "_mergeable_ranks"):
        return from_tiktoken(given)
    if hasattr(given, "serialized_model_proto"):
        return from_sentencepiece(given.serialized_model_proto())
    with contextlib.suppress(Exception):  # encoding may change it, as where it learns each new word
        given = copy.deepcopy(given)
    encode, decode = (getattr(given, name, getattr(given, f"{name}r", None)) for name in ("encode", "decode"))
    if not callable(encode):
        raise ValueError(f"cannot convert a {type(given).__name__} into a tokenizer.json. tokenizer= takes {KINDS}")
    return from_own(encode, decode if callable(decode) else None, rows, f"a {type(given).__name__}")


def from_string(given: str, rows: int, allow_padding: bool) -> Tokenizer:
    if len(given) == len(set(given)) == rows:
        return from_symbols(given)
    if given == "bytes":
        model = {"type": "BPE", "vocab": BYTE_OF, "merges": []}
        return require_full_table(
            build_tokenizer({"pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL, "model": model}), rows, allow_padding
        )
    if os.path.exists(given) or re.fullmatch(r"[\w./\\:~ -]+\.(json|model|pkl)", given):
        return from_path(Path(given))
    if re.fullmatch(r"[\w.-]+/[\w.-]+", given, re.ASCII) or given in SHORT_NAMES:
        return from_path(fetch_folder(SHORT_NAMES.get(given, given), files=TOKENIZER_FILES))
    if len(set(given)) < len(given):
        raise ValueError(
            f"{name_option('tokenizer')} is a string with repeats, and no file or Hub name. It takes {KINDS}"
        )
    return require_full_table(from_symbols(given), rows, allow_padding)


def require_full_table(tokenizer: Tokenizer, rows: int, allow_padding: bool) -> Tokenizer:
    """Characters or bytes that leave rows unused may have had other ids in training, as when 0 is kept for padding."""
    if tokenizer.vocab_size < rows and not allow_padding:
        raise ValueError(
            f"{tokenizer.vocab_size} {tokenizer.kind} do not fill the embedding's {rows} rows: pass "
            f"{name_option('allow_padding', True)} if they do start at 0. "
            f"Otherwise, {name_option('tokenizer')} takes a dict of their ids, {KINDS}"
        )
    return tokenizer


def from_path(path: Path) -> Tokenizer:
    if path.is_dir():
        return find_in_folder(path) or Tokenizer.from_file(path)  # which names what is missing
    if path.is_file() and path.suffix == ".pkl":
        return from_pickle(path)
    if path.is_file() and path.suffix == ".model":
        return from_sentencepiece(path.read_bytes())
    if path.name == "vocab.json" and path.with_name("merges.txt").exists():
        return from_auto_tokenizer(path.parent, has_own_file=False)
    content = read_json(path)
    if all(isinstance(value, int) for value in content.values()):  # a dict of characters
        return from_symbols(content)
    return (from_folder(path.parent) if path.name == "tokenizer.json" else None) or Tokenizer.from_file(path)


def find_in_folder(folder: Path) -> Tokenizer | None:
    names = ("meta.pkl", "tokenizer.model", "spiece.model", "tokenizer.pkl")
    others = [folder / name for name in names if (folder / name).is_file()]
    return from_folder(folder) or (from_path(others[0]) if others else None)


def from_symbols(given: Any) -> Tokenizer:
    """From characters in order, or a dict of them to ids or from ids. Marks such as <pad> may stand among them."""
    first = 0
    if isinstance(given, Mapping):
        by_id = {i: symbol for pair in given.items() for i, symbol in (pair, pair[::-1]) if isinstance(i, int)}
        first = max(0, min(by_id, default=0))
        given = [by_id.get(first + n) for n in range(len(given))]
    if not isinstance(given, str | list | tuple) or not all(isinstance(symbol, str) for symbol in given):
        raise ValueError("a character vocabulary must hold strings in order, under ids with no gap")
    marks = [symbol for symbol in given if len(symbol) != 1]
    if words := [mark for mark in marks if not MARK.fullmatch(mark)]:
        raise ValueError(
            f"the vocabulary holds {words[0]!r}, and does not say how a text is split into such pieces: "
            "in Python, pass your tokenizer itself, or (encode, decode)"
        )
    if not (marks or first) or len(set(given)) < len(given):
        return Tokenizer.from_characters(given)
    vocab = {symbol: i for i, symbol in enumerate(given, first)}
    added = [make_added_token(mark, vocab[mark]) for mark in marks]
    return build_tokenizer(
        {"added_tokens": added, "decoder": FUSE, "model": {"type": "BPE", "vocab": vocab, "merges": []}}
    )


def from_pickle(path: Path) -> Tokenizer:
    """nanoGPT's meta.pkl, or nanochat's tokenizer.pkl."""
    try:
        with path.open("rb") as file:
            content = EncodingUnpickler(file).load()
        table = content.state if isinstance(content, PickledEncoding) else content.get("stoi") or content["itos"]
    except Exception as error:  # a damaged pickle can fail in any way
        raise ValueError(f"cannot read stoi or itos, or a tiktoken Encoding, from {path}: {error}") from None
    return from_pickled_encoding(table, path) if isinstance(content, PickledEncoding) else from_symbols(table)


def from_own(encode: Any, decode: Any, rows: int, what: str) -> Tokenizer:
    try:
        return from_behaviour(Source(encode, decode, rows), lambda held: convert_tokenizer(held, 0))
    except ValueError as error:
        raise ValueError(f"cannot convert {what} into a tokenizer.json: {error}") from None
