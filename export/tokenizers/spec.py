"""The parts of a tokenizer.json."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from modeling_tinyllm import Tokenizer

Spec = dict[str, Any]
MARK = re.compile(r"<.+>|\[.+\]")  # what a special token looks like
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
FUSE = {"type": "Fuse"}


def build_tokenizer(spec: Spec, named: Mapping[str, str] | None = None, template: str | None = None) -> Tokenizer:
    """`named` holds tokens by their role, such as `eos_token`."""
    tokenizer = Tokenizer(json.dumps({"version": "1.0", "added_tokens": []} | spec, ensure_ascii=False).encode())
    return add_names(tokenizer, named or {}, template)


def add_names(tokenizer: Tokenizer, named: Mapping[str, str], template: str | None) -> Tokenizer:
    """The names go in tokenizer_config.json, for end tokens and for any chat template, also one that is set later."""
    if named := {role: token for role, token in named.items() if token in tokenizer.vocab}:
        tokenizer = Tokenizer(tokenizer.source, {"tokenizer_config.json": json.dumps(named, indent=2).encode()})
    tokenizer.chat_template = template
    return tokenizer


def make_added_token(content: str, token_id: int, special: bool = True) -> Spec:
    flags = dict.fromkeys(("normalized", "single_word", "lstrip", "rstrip"), False)
    return {"id": token_id, "content": content, "special": special, **flags}


def make_replace(pattern: str, content: str) -> Spec:
    """As a normalizer or a decoder."""
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def make_split(pattern: str, behavior: str = "Removed", invert: bool = True) -> Spec:
    """By default, what `re.findall` does."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def make_sequence(kind: str, steps: Iterable[Spec | None]) -> Spec | None:
    """`kind` is normalizers, pretokenizers or decoders."""
    kept = [step for step in steps if step]
    return {"type": "Sequence", kind: kept} if len(kept) > 1 else next(iter(kept), None)


def make_frame(vocab: Mapping[str, int], prefix: list[int], suffix: list[int]) -> Spec | None:
    """The post-processor that puts these ids around every text."""
    if not prefix and not suffix:
        return None
    token_of = {i: token for token, i in vocab.items()}
    before, after = ([{"SpecialToken": {"id": token_of[i], "type_id": 0}} for i in ids] for ids in (prefix, suffix))
    single = [*before, {"Sequence": {"id": "A", "type_id": 0}}, *after]
    special = {token_of[i]: {"id": token_of[i], "ids": [i], "tokens": [token_of[i]]} for i in prefix + suffix}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def make_portable(pattern: str) -> str:
    return re.sub(r"(?<=\d\})\+", "", pattern)  # {1,3}+ means another thing in tokenizers


def is_gpt2s_pattern(pattern: str) -> bool:
    """In any of its usual spellings."""
    return pattern.startswith((r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}", r"'(?:[sdmt]|ll|ve|re)| ?\p{L}"))
