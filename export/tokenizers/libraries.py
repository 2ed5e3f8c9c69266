"""The objects of tokenizers and tiktoken."""

import json
from typing import Any

from modeling_tinyllm import Tokenizer

from ..optional import import_optional
from .check import verify_tokenizer
from .spec import BYTE_LEVEL, build_tokenizer, is_gpt2s_pattern, make_added_token, make_portable


def from_tokenizers(theirs: Any) -> Tokenizer:
    spec = json.loads(theirs.to_str()) | {"truncation": None, "padding": None}
    spec["model"].pop("dropout", None)
    steady = import_optional("tokenizers", "this tokenizer").Tokenizer.from_str(json.dumps(spec))
    steady = steady.compile() if hasattr(steady, "compile") else steady
    return verify_tokenizer(Tokenizer(theirs.to_str().encode()), lambda text: steady.encode(text).ids)


def from_tiktoken(encoding: Any) -> Tokenizer:
    base = import_optional("transformers.convert_slow_tokenizer", "a tiktoken Encoding").TikTokenConverter
    converter = base(pattern=make_portable(encoding._pat_str))
    converter.load_tiktoken_bpe = lambda file: encoding._mergeable_ranks
    converter.extra_special_tokens = []
    spec = json.loads(converter.converted().to_str())
    spec["added_tokens"] = [make_added_token(token, i) for token, i in encoding._special_tokens.items()]
    spec["model"]["vocab"] |= encoding._special_tokens
    if is_gpt2s_pattern(encoding._pat_str):
        spec["pre_tokenizer"] = BYTE_LEVEL
        spec["model"]["ignore_merges"] = False
    return verify_tokenizer(build_tokenizer(spec), lambda text: encoding.encode(text, allowed_special="all"))
