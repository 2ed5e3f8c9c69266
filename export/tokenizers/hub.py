"""A folder's tokenizer as AutoTokenizer reads it. transformers is needed only where tokenizer.json does not say all."""

import json
from pathlib import Path
from typing import Any

from modeling_tinyllm import Tokenizer, find_named_tokens, read_json

from ..optional import import_optional
from .spec import add_names

REBUILDING_CLASSES = ("Llama", "CodeLlama", "Gemma")  # these keep only the pieces of tokenizer.json


def read_side_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).exists():
            settings |= read_json(folder / name)
    return settings


def from_folder(folder: Path) -> Tokenizer | None:
    settings = read_side_settings(folder)
    if (folder / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(folder)
        if says_it_all(tokenizer, settings):
            return add_names(Tokenizer(tokenizer.source), find_named_tokens(settings), tokenizer.chat_template)
        return from_auto_tokenizer(folder, has_own_file=True)
    has_merges = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    if has_merges or (settings and (folder / "tokenizer.model").exists()):
        return from_auto_tokenizer(folder, has_own_file=False)
    return None


def from_auto_tokenizer(folder: Path, has_own_file: bool) -> Tokenizer:
    transformers = import_optional("transformers", f"the tokenizer in {folder}")
    settings = read_side_settings(folder)
    options: dict[str, Any] = {} if has_own_file else {"tokenizer_file": None}
    kind = transformers.AutoTokenizer
    if not has_own_file and "tokenizer_class" not in settings and (folder / "vocab.json").exists():
        kind = transformers.GPT2Tokenizer
        vocab = read_json(folder / "vocab.json")
        if not any(token.startswith("Ġ") for token in vocab) or any(token.endswith("</w>") for token in vocab):
            raise ValueError(f"{folder / 'vocab.json'} is not byte-level BPE: pass the tokenizer's tokenizer.json")
        if "<|endoftext|>" not in vocab:  # it would be added
            options |= {name: None for name in ("bos_token", "eos_token", "unk_token") if name not in settings}
    try:
        return from_transformers(kind.from_pretrained(folder, trust_remote_code=False, **options))
    except Exception as error:  # its parsers raise no narrower class
        raise ValueError(f"transformers cannot read the tokenizer in {folder}: {error}") from error


def content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def says_it_all(tokenizer: Tokenizer, settings: dict[str, Any]) -> bool:
    """Whether tokenizer.json already holds all that its side files would add."""
    special = [*find_named_tokens(settings).values(), *(settings.get("additional_special_tokens") or ())]
    added = settings.get("added_tokens_decoder") or {}
    spec = json.loads(tokenizer.source)
    adds_a_space = (spec.get("pre_tokenizer") or {}).get("add_prefix_space")
    flagged = {token["content"] for token in spec.get("added_tokens", ()) if token.get("special")}
    is_byte_level = "ByteLevel" in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
    is_rebuilt = "legacy" in settings or str(settings.get("tokenizer_class")).startswith(REBUILDING_CLASSES)
    return (
        (is_byte_level or not is_rebuilt)
        and all(content(token) in flagged for token in special if token)
        and all(content(token) in tokenizer.vocab for token in added.values())
        and (adds_a_space is None or settings.get("add_prefix_space") in (None, adds_a_space))
        and settings.get("add_bos_token") in (None, bool(tokenizer.encode_prompt("")))
    )


def from_transformers(theirs: Any) -> Tokenizer:
    template = theirs.chat_template.get("default") if isinstance(theirs.chat_template, dict) else theirs.chat_template
    tokenizer = Tokenizer(theirs.backend_tokenizer.to_str().encode())
    return add_names(tokenizer, find_named_tokens(theirs.special_tokens_map), template)
