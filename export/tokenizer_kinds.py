"""Tokenizers as people have them, each turned into a tokenizer.json and checked against its source."""

import json
import os
import pickle
import random
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from modeling_tinyllm import BYTE_OF, Tokenizer, local_folder, read_json

from .hub_tokenizers import from_auto_tokenizer, from_folder, from_transformers, optional

SPECIAL = re.compile(r"<.+>|\[.+\]")
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
KINDS = "characters, 'bytes', a Hub name such as 'gpt2', a file, or an object of tokenizers, transformers or tiktoken"
SHORT_NAMES = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}
SHORT_NAMES |= {"distilgpt2": "distilbert/distilgpt2"}
SHORT_NAMES |= {name: f"google-bert/{name}" for name in ("bert-base-uncased", "bert-base-cased", "bert-base-chinese")}
TOKENIZER_FILES = ("tokenizer*.json", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja")
VARIED_TEXT = [
    "Once upon a time, there was a little fox. She didn't like the rain; she'd hide in 12,345 boxes!",
    "  two spaces,\ta tab,\r\nCRLF and  gaps  \n\n",
    "I'M SHOUTING, we'll see: x_1 = f(3.14) // 2 @home",
    "고객: 안녕하세요, 배송은 언제 오나요? 你好 こんにちは",
    "café naïve Zoë §5 — “quoted” ½ ﬁ 🦊",
]


def given_tokenizer(given: Any, rows: int, allow_padding: bool = False) -> Tokenizer:
    if hasattr(given, "encode_prompt"):  # ours, from any copy of the model file
        return Tokenizer(given.source, given.files)
    if isinstance(given, str):
        return from_string(given, rows, allow_padding)
    if isinstance(given, Path):
        return from_path(given)
    if isinstance(given, list | tuple):
        return from_symbols(given) if allow_padding else filling(from_symbols(given), rows)
    if isinstance(given, Mapping):
        return from_symbols(given)
    if hasattr(given, "backend_tokenizer"):
        return checked(from_transformers(given), lambda text: given(text, verbose=False).input_ids)
    if hasattr(given, "to_str"):
        return from_tokenizers(given)
    if hasattr(given, "_mergeable_ranks"):
        return checked(from_tiktoken(given), lambda text: given.encode(text, allowed_special="all"))
    if hasattr(given, "serialized_model_proto"):
        return from_sentencepiece(given.serialized_model_proto())
    return from_own_class(given)


def from_string(given: str, rows: int, allow_padding: bool) -> Tokenizer:
    if len(given) == len(set(given)) == rows:
        return from_symbols(given)
    if given == "bytes":
        model = {"type": "BPE", "vocab": BYTE_OF, "merges": []}
        spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL}
        return checked(Tokenizer(json.dumps(spec | {"model": model}).encode()), lambda text: list(text.encode()))
    if os.path.exists(given) or re.fullmatch(r"[\w./\\:~ -]+\.(json|model|pkl)", given):
        return from_path(Path(given))
    if re.fullmatch(r"[\w.-]+/[\w.-]+", given, re.ASCII) or given in SHORT_NAMES:
        return from_path(local_folder(SHORT_NAMES.get(given, given), files=TOKENIZER_FILES))
    if len(set(given)) < len(given):
        raise ValueError(f"tokenizer= is a string with repeats, and no file or Hub name. It takes {KINDS}")
    return from_symbols(given) if allow_padding else filling(from_symbols(given), rows)


def filling(tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """Characters that leave rows unused may have had other ids in training, as when 0 is kept for padding."""
    if tokenizer.vocab_size < rows:
        raise ValueError(
            f"{tokenizer.vocab_size} characters do not fill the embedding's {rows} rows: pass the dict of their ids, "
            f"or allow_padding=True if they do start at 0. Otherwise, tokenizer= takes {KINDS}"
        )
    return tokenizer


def from_path(path: Path) -> Tokenizer:
    if path.is_dir():
        return in_folder(path) or Tokenizer.from_file(path)  # which names what is missing
    if path.is_file() and path.suffix == ".pkl":
        return from_meta(path)
    if path.is_file() and path.suffix == ".model":
        return from_sentencepiece(path.read_bytes())
    if path.name == "vocab.json" and path.with_name("merges.txt").exists():
        return from_auto_tokenizer(path.parent, has_own_file=False)
    content = read_json(path)
    if all(isinstance(value, int) for value in content.values()):  # a dict of characters
        return from_symbols(content)
    return (from_folder(path.parent) if path.name == "tokenizer.json" else None) or Tokenizer.from_file(path)


def in_folder(folder: Path) -> Tokenizer | None:
    others = [folder / name for name in ("meta.pkl", "tokenizer.model") if (folder / name).is_file()]
    return from_folder(folder) or (from_path(others[0]) if others else None)


def from_symbols(given: Any) -> Tokenizer:
    """From characters in order, or a dict of them to ids or from ids. Marks such as <pad> may stand among them."""
    if isinstance(given, Mapping):
        by_id = given if 0 in given else {i: symbol for symbol, i in given.items() if isinstance(i, int)}
        given = [by_id.get(i) for i in range(len(given))]
    if not isinstance(given, str | list | tuple) or not all(isinstance(symbol, str) for symbol in given):
        raise ValueError("a character vocabulary must hold strings in order, under the ids from 0 up with no gap")
    marks = [symbol for symbol in given if len(symbol) != 1]
    if words := [mark for mark in marks if not SPECIAL.fullmatch(mark)]:
        raise ValueError(f"the vocabulary holds {words[0]!r}, and does not say how a text is split into such pieces")
    if not marks or len(set(given)) < len(given):
        return Tokenizer.from_characters(given)
    spec = json.loads(Tokenizer.from_text("a").source)
    spec["model"]["vocab"] = vocab = {symbol: i for i, symbol in enumerate(given)}
    spec["added_tokens"] = [special_token(mark, vocab[mark]) for mark in marks]
    return Tokenizer(json.dumps(spec, ensure_ascii=False).encode())


def special_token(content: str, token_id: int) -> dict[str, Any]:
    flags = dict.fromkeys(("normalized", "single_word", "lstrip", "rstrip"), False)
    return {"id": token_id, "content": content, "special": True, **flags}


class PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it holds a {module}.{name} object, which is not run")


def from_meta(path: Path) -> Tokenizer:
    """nanoGPT's meta.pkl."""
    try:
        with path.open("rb") as file:
            meta = PlainValues(file).load()
        table = meta.get("stoi") or meta["itos"]
    except Exception as error:  # a damaged pickle can fail in any way
        raise ValueError(f"cannot read stoi or itos from {path}: {error}") from None
    return from_symbols(table)


def from_tokenizers(theirs: Any) -> Tokenizer:
    spec = json.loads(theirs.to_str()) | {"truncation": None, "padding": None}
    spec["model"].pop("dropout", None)
    steady = optional("tokenizers", "this tokenizer").Tokenizer.from_str(json.dumps(spec))
    steady = steady.compile() if hasattr(steady, "compile") else steady
    return checked(Tokenizer(theirs.to_str().encode()), lambda text: steady.encode(text).ids)


def from_tiktoken(encoding: Any) -> Tokenizer:
    base = optional("transformers.convert_slow_tokenizer", "a tiktoken Encoding").TikTokenConverter
    converter = base(pattern=re.sub(r"(?<=\d\})\+", "", encoding._pat_str))  # {1,3}+ means another thing in tokenizers
    converter.load_tiktoken_bpe = lambda file: encoding._mergeable_ranks
    converter.extra_special_tokens = []
    spec = json.loads(converter.converted().to_str())
    spec["added_tokens"] = [special_token(token, i) for token, i in encoding._special_tokens.items()]
    spec["model"]["vocab"] |= encoding._special_tokens
    if encoding._pat_str.startswith(("'s|'t|'re|", r"'(?:[sdmt]|ll|ve|re)| ?\p{L}")):  # GPT-2's, in either spelling
        spec["pre_tokenizer"] = BYTE_LEVEL
        spec["model"]["ignore_merges"] = False
    return Tokenizer(json.dumps(spec).encode())


def from_sentencepiece(proto: bytes) -> Tokenizer:
    purpose = "a sentencepiece model"
    sentencepiece = optional("sentencepiece", purpose)
    optional("google.protobuf", purpose, "protobuf")
    converters = optional("transformers.convert_slow_tokenizer", purpose)
    if not hasattr(converters.SpmConverter, "build_tokenizer_from_spm_proto"):
        raise ValueError(f"{purpose} needs a newer transformers: pip install -U transformers")
    try:
        theirs = sentencepiece.SentencePieceProcessor(model_proto=proto)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"the .model file is not {purpose}: {error}") from None
    model = converters.import_protobuf().ModelProto.FromString(proto)
    is_unigram = model.trainer_spec.model_type == 1
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    vocab = pieces if is_unigram else {piece: i for i, (piece, _) in enumerate(pieces)}
    converted = converters.SpmConverter.build_tokenizer_from_spm_proto(model, vocab)
    converted.add_special_tokens([piece.piece for piece in model.pieces if piece.type in (2, 3)])  # unknown, control
    return checked(Tokenizer(converted.to_str().encode()), theirs.encode)


def from_own_class(given: Any) -> Tokenizer:
    """An object with `encode`, that holds a table of characters or wraps one of the other kinds."""
    held = vars(given).values() if hasattr(given, "encode") and hasattr(given, "__dict__") else ()
    marks = ("backend_tokenizer", "to_str", "_mergeable_ranks", "serialized_model_proto")
    for value in held:
        if isinstance(value, dict) or any(hasattr(value, mark) for mark in marks):
            try:
                return checked(given_tokenizer(value, 0), lambda text: list(map(int, given.encode(text))))
            except (TypeError, ValueError):
                continue
    raise ValueError(f"cannot convert a {type(given).__name__} into a tokenizer.json. tokenizer= takes {KINDS}")


def checked(tokenizer: Tokenizer, encode: Callable[[str], list[int]]) -> Tokenizer:
    """The tokenizer, if it gives the source's ids for varied text and for text made of its own tokens."""
    draw = random.Random(0)
    ids = sorted(set(tokenizer.vocab.values()) - tokenizer.special_ids)
    own_text = [tokenizer.decode(draw.choices(ids, k=12)) for _ in range(200 if ids else 0)]
    compared = 0
    for text in VARIED_TEXT + own_text:
        try:
            ours = tokenizer.encode(text)
        except ValueError:  # it holds a character that the vocabulary lacks
            continue
        compared += 1
        if ours != (theirs := list(encode(text))):
            raise ValueError(f"the converted tokenizer differs from yours on {text!r}: {ours[:20]}, not {theirs[:20]}")
    if not compared:
        raise ValueError("the converted tokenizer cannot encode its own tokens")
    return tokenizer
