"""A model's end tokens and chat format, for the report and for runtimes that do not have the model file."""

import contextlib
import json
import re

from modeling_tinyllm import GENERATION_TAG, ChatFormat, TinyLM, Tokenizer, as_list

from ..report import Facts

GUARD = """\
{%- for message in messages -%}
  {%- for token in TOKENS -%}
    {%- if message.content is string and token in message.content -%}
      {{- raise_exception('a message holds the special token ' ~ token ~ ': remove it') -}}
    {%- endif -%}
  {%- endfor -%}
{%- endfor -%}
"""
NO_SYSTEM = """\
{%- for message in messages if message.role == 'system' -%}
  {{- raise_exception('this chat format has no system role: put that text in the first user message') -}}
{%- endfor -%}
"""
# llama.cpp does not start if a system message fails. Where one is never read, it puts the text in the next message.
SKIP_SYSTEM = "{%- set messages = messages[1:] if messages[0].role == 'system' else messages -%}\n"


def find_chat(tokenizer: Tokenizer | None) -> ChatFormat | None:
    with contextlib.suppress(ValueError):  # it may not chat
        return ChatFormat(tokenizer) if tokenizer else None
    return None


def list_ends(model: TinyLM) -> list[int]:
    """The ids at which `complete` and `chat` stop."""
    tokenizer = model.tokenizer
    ends = as_list(model.config.eos_token_id) + (tokenizer.end_ids if tokenizer else [])
    if chat := find_chat(tokenizer):
        ends += [chat.tokenizer.vocab[token] for token in chat.end_tokens]
    return list(dict.fromkeys(ends))


def list_text_stops(chat: ChatFormat | None) -> list[str]:
    """What ends a reply and is no token. The first, if any, takes the blank lines before a marker with it."""
    stops = [stop for stop in chat.stops if stop not in chat.end_tokens] if chat else []
    if chat and stops:
        stops.insert(0, chat.sketch("user", "assistant", "user")[-2].rstrip())
    return [stop for stop in dict.fromkeys(stops) if stop]


def list_markers(chat: ChatFormat) -> list[str]:
    """The tokens that `chat` would spell out in a message: all that are special, and those that make a turn."""
    written = "".join(chat.sketch("user", "assistant", "user"))
    with contextlib.suppress(ValueError):
        written += "".join(chat.sketch("system", "user"))
    special = [token for token, i in chat.tokenizer.vocab.items() if i in chat.tokenizer.special_ids]
    return list(dict.fromkeys([*chat.finder.findall(written), *sorted(special)]))


def has_system_role(chat: ChatFormat) -> bool:
    try:
        chat.check_roles([{"role": "system"}])
    except ValueError:
        return False
    return True


def make_portable_template(chat: ChatFormat, is_for_llama_cpp: bool) -> str:
    """Other runtimes cannot spell a special token in a message as text, so this template refuses one.

    It also brings its named tokens along: a runtime's `eos_token` may be another.
    """
    named = {name: token for name, token in chat.tokenizer._named.items() if re.search(rf"\b{name}\b", chat.template)}
    start = "".join(f"{{%- set {name} = {json.dumps(named[name], ensure_ascii=False)} -%}}\n" for name in named)
    if not has_system_role(chat):
        start += SKIP_SYSTEM + NO_SYSTEM if is_for_llama_cpp else NO_SYSTEM
    if markers := list_markers(chat):
        start += GUARD.replace("TOKENS", json.dumps(markers, ensure_ascii=False))
    template = chat.template
    if is_for_llama_cpp:
        template = GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template)
    if start and template[:1].isspace():  # which must not be stripped
        start = start.removesuffix("-%}\n") + "%}\n"
    return start + template


def describe_text(model: TinyLM) -> Facts:
    if not (tokenizer := model.tokenizer):
        return {}
    ends = [repr(tokenizer.decode([i])) for i in list_ends(model) if i in tokenizer.vocab.values()]
    facts = {"ends": f"a text ends at {' or '.join(ends)}" if ends else "it has no end token, so it writes on"}
    if find_chat(tokenizer):
        facts["chat"] = "by its template" if tokenizer.chat_template else "with <|user|>, <|assistant|> and <|eot|>"
    return facts
