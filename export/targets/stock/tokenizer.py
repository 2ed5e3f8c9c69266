"""The tokenizer's files, so that transformers and transformers.js encode a prompt as TinyLM does."""

import json
from pathlib import Path
from typing import Any

from modeling_tinyllm import BYTE_OF, TinyLM, Tokenizer, require_tokenizer, write_json

from ...tokenizers.check import verify_tokenizer
from ...tokenizers.spec import BYTE_LEVEL, Spec, make_added_token, make_frame
from ..text import find_chat, has_system_role, list_ends, make_portable_template

NO_SUCH_TOKEN = "(a character of the text)"  # as the unknown token, it makes an error of what would be skipped


def make_spec(tokenizer: Tokenizer) -> Spec:
    """transformers.js needs every key, and takes an added token's id as it is written."""
    spec = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder")) | json.loads(tokenizer.source)
    spec |= {"truncation": None, "padding": None}
    added = {token["content"]: token for token in spec.get("added_tokens", ()) if token["content"]}
    special = {token for token, i in tokenizer.vocab.items() if i in tokenizer.special_ids}
    for token in added.keys() | special:
        own = make_added_token(token, tokenizer.vocab[token], token in special)
        added[token] = own | added.get(token, {}) | {"id": own["id"], "special": own["special"]}
    spec["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    if tokenizer.encode("") != tokenizer.encode_prompt(""):
        spec["post_processor"] = make_frame(tokenizer.vocab, tokenizer.encode_prompt(""), [])
    if tokenizer.kind == "bytes":
        spec["decoder"] = spec["decoder"] or BYTE_LEVEL

    model = spec["model"]
    if "merges" in model:
        model |= {"type": "BPE", "dropout": None}
        if not model.get("unk_token") and not tokenizer.vocab.keys() >= BYTE_OF.keys():
            model["unk_token"] = NO_SUCH_TOKEN
    return spec


def find_unknown_id(tokenizer: Tokenizer) -> int | None:
    model = json.loads(tokenizer.source)["model"]
    return model.get("unk_id", tokenizer.vocab.get(model.get("unk_token")))


def write_tokenizer(stage: Path, model: TinyLM) -> None:
    tokenizer = require_tokenizer(model)
    (stage / "tokenizer.json").write_text(json.dumps(make_spec(tokenizer), ensure_ascii=False), "utf-8")
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the model's own class would split as that family does
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": model.block_size,
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
    }
    named = dict(tokenizer._named)
    if ends := [i for i in list_ends(model) if i in tokenizer.special_ids]:
        named = dict.fromkeys(("eos_token", "pad_token"), tokenizer.decode(ends[:1])) | named
    settings |= {role: token for role, token in named.items() if tokenizer.vocab.get(token) in tokenizer.special_ids}
    if chat := find_chat(tokenizer):
        settings["chat_template"] = make_portable_template(chat, is_for_llama_cpp=False)
    write_json(stage / "tokenizer_config.json", settings)


def check_tokenizer(theirs: Any, tokenizer: Tokenizer) -> str:
    """Says what was compared."""
    suffix = tokenizer.encode("")[len(tokenizer.encode_prompt("")) :]

    def encode(text: str) -> list[int]:
        """A special token that tokenizer.json does not list is always read whole there, as in a chat here."""
        if any(token in text for token in tokenizer._unlisted):
            raise ValueError("not compared")
        return theirs(text, verbose=False).input_ids + suffix

    try:
        verify_tokenizer(tokenizer, encode)
    except ValueError as error:
        raise ValueError(f"AutoTokenizer does not read the written tokenizer as TinyLM does: {error}") from None
    if not (chat := find_chat(tokenizer)):
        return "its tokenizer gives the same ids"
    for opening in ([], ["system"]) if has_system_role(chat) else ([],):
        messages = [{"role": role, "content": f" {role} "} for role in (*opening, "user", "assistant", "user")]
        written = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        if written != chat.render(messages, is_prompt=True):
            raise ValueError("transformers writes this chat template otherwise than TinyLM does")
    return "its tokenizer gives the same ids, and its chat template the same text"
