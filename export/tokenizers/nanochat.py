"""nanochat's tokenizer: a pickled tiktoken Encoding, whose chat format and end tokens stand only in its code."""

import json
import pickle
from pathlib import Path
from typing import Any

from modeling_tinyllm import Tokenizer

from ..optional import import_optional
from .libraries import from_tiktoken
from .spec import build_tokenizer, make_added_token

MARKS = ("<|bos|>", "<|user_start|>", "<|user_end|>", "<|assistant_start|>", "<|assistant_end|>")
TEMPLATE = """\
<|bos|>
{%- set system = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' -%}
{%- for message in (messages[1:] if system else messages) -%}
  {%- if message.role == 'user' -%}
    <|user_start|>{{ (system if loop.first else '') ~ message.content }}<|user_end|>
  {%- elif message.role == 'assistant' -%}
    <|assistant_start|>{% generation %}{{ message.content }}<|assistant_end|>{% endgeneration %}
  {%- else -%}
    {{ raise_exception('this chat format has no ' ~ message.role ~ ' role here') }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}<|assistant_start|>{%- endif -%}"""


class PickledEncoding:
    """Stands in for tiktoken's class, and only keeps what that would be built from."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


class EncodingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("tiktoken.core", "Encoding"):
            raise pickle.UnpicklingError(f"it holds a {module}.{name} object, which is not run")
        return PickledEncoding


def from_pickled_encoding(state: Any, path: Path) -> Tokenizer:
    if not isinstance(state, dict):
        raise ValueError(f"{path} only names tiktoken's {state!r}: pass tiktoken.get_encoding of that name")
    return from_tiktoken(import_optional("tiktoken", str(path)).Encoding(**state))


def add_nanochat_format(tokenizer: Tokenizer) -> Tokenizer:
    """For a tokenizer with its marks and no template. A text ends where the next one starts."""
    if tokenizer.chat_template or not tokenizer.vocab.keys() >= set(MARKS):
        return tokenizer
    spec = json.loads(tokenizer.source)
    added = {token["content"]: token for token in spec.get("added_tokens", ())}
    marks = [token for token in tokenizer.vocab if token.startswith("<|") and token.endswith("|>")]
    added = {mark: make_added_token(mark, tokenizer.vocab[mark]) for mark in marks} | added
    spec["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
    return build_tokenizer(spec, {"bos_token": MARKS[0], "eos_token": MARKS[0]}, TEMPLATE)
