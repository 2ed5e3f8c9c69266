"""Ollama's Modelfile. Ollama reads no Jinja, so the chat format is said again as a Go template.

A format is taken to be a text before each message, which depends on its role and the role before, and one at the end.
That is read from what the template writes, and then compared with it on longer conversations.
"""

import itertools
import re
from typing import NamedTuple

from modeling_tinyllm import ChatFormat, Messages

from ..text import has_system_role, list_markers, list_text_stops

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}  # TinyLM's defaults
WHITESPACE = " \t\n"

# Go's templates have no functions on strings, so these walk over the bytes. A template that is not defined is an error.
TRIM_START = """\
  {{- range len $text }}{{ if le (index $text 0) 32 }}{{ $text = slice $text 1 }}{{ end }}{{ end }}
"""
TRIM_END = """\
  {{- $end := len $text }}
  {{- range $i := len $text }}
    {{- if gt (index $text $i) 32 }}{{ $end = len $text }}{{ else if gt $end $i }}{{ $end = $i }}{{ end }}
  {{- end }}
  {{- $text = slice $text 0 $end }}
"""
GUARD = """\
    {{- if eq (printf "%%.%ds" (slice $text $i)) %s }}{{ template %s $ }}{{ end }}
"""


class NoModelfile(ValueError):
    """Its text says why Ollama cannot run this model faithfully."""


class Turns(NamedTuple):
    before: dict[tuple[str, str], str]  # by the last role, or "" at the start, and this one
    prompt: str  # after the last user message
    trims: dict[str, tuple[bool, bool]]  # by role: whether a content loses whitespace at its start, and at its end

    def render(self, messages: Messages) -> str:
        text = ""
        for last, message in itertools.pairwise([{"role": ""}, *messages]):
            start, end = self.trims[message["role"]]
            content = message["content"].lstrip(WHITESPACE if start else "").rstrip(WHITESPACE if end else "")
            text += self.before[last["role"], message["role"]] + content
        return text + self.prompt


def read_turns(chat: ChatFormat, tags: str) -> Turns:
    """`tags` go in each message that is compared, as the template may look for them."""
    openings = [["system", "user"], ["user"]] if has_system_role(chat) else [["user"]]
    before: dict[tuple[str, str], str] = {}
    trims: dict[str, tuple[bool, bool]] = {}
    for opening in openings:
        roles = [*opening, "assistant", "user"]
        *parts, prompt = chat.render([{"role": role, "content": "\ue000"} for role in roles], True).split("\ue000")
        before |= dict(zip(itertools.pairwise(["", *roles]), parts, strict=False))
        padded = chat.render([{"role": role, "content": f"\t\ue000{role}\ue000\t"} for role in roles], True)
        trims |= {role: (f"\t\ue000{role}" not in padded, f"{role}\ue000\t" not in padded) for role in roles}
    turns = Turns(before, prompt, trims)

    for opening, rounds in itertools.product(openings, (0, 1, 4)):
        roles = opening + ["assistant", "user"] * rounds
        messages = [{"role": role, "content": f" Text {n}{tags}\nof the {role}. "} for n, role in enumerate(roles)]
        if len(before) != 2 * len(openings) + 1 or turns.render(messages) != chat.render(messages, True):
            raise NoModelfile("the chat template does more than put fixed text around each message")
    return turns


def quote_go(text: str) -> str:
    """With no character that a Modelfile would drop, or take for the end of the template."""
    plain = (c if c.isprintable() and c not in '"\\' else "\\n" if c == "\n" else f"\\U{ord(c):08x}" for c in text)
    return f'"{"".join(plain)}"'


def make_template(chat: ChatFormat, added_start: str, is_qwen3: bool) -> str:
    """`added_start` is the token that Ollama itself puts first. It also drops a Qwen3's earlier thoughts itself."""
    tags = dict.fromkeys(re.findall(r"</?\w+>", chat.template))
    turns = read_turns(chat, " ".join(tag for tag in tags if not (is_qwen3 and tag in ("<think>", "</think>"))))
    template = '{{- $last := "" }}\n{{- range .Messages }}\n'
    template += '  {{- if or (eq .Role "user" "system") (eq $last "user") }}\n'  # Ollama may cut a history at a reply
    template += "  {{- $text := .Content }}\n"
    if markers := list_markers(chat):
        guards = [GUARD % (len(m), quote_go(m), quote_go(f"a message holds the special token {m}")) for m in markers]
        firsts = " ".join(map(str, sorted({marker.encode()[0] for marker in markers})))
        template += f"  {{{{- range $i := len $text }}}}{{{{ if eq (index $text $i) {firsts} }}}}\n"
        template += "".join(guards) + "  {{- end }}{{ end }}\n"
    for side, trim in enumerate((TRIM_START, TRIM_END)):
        if roles := " ".join(quote_go(role) for role in turns.trims if turns.trims[role][side]):
            template += f"  {{{{- if eq .Role {roles} }}}}\n{trim}  {{{{- end }}}}\n"
    for n, ((last, role), text) in enumerate(turns.before.items()):
        condition = f"{'else if' if n else 'if'} and (eq $last {quote_go(last)}) (eq .Role {quote_go(role)})"
        template += f"  {{{{- {condition} }}}}{{{{ {quote_go(text if last else text.removeprefix(added_start))} }}}}\n"
    template += '  {{- else }}{{ template "this chat format has no place for a message with that role" $ }}\n'
    template += "  {{- end }}\n  {{- $text }}{{ $last = .Role }}\n  {{- end }}\n{{- end }}\n"
    return template + f'{{{{- if eq $last "user" }}}}{{{{ {quote_go(turns.prompt)} }}}}{{{{ end }}}}'


def quote(text: str) -> str:
    """A Modelfile has no escapes."""
    if re.search(r'"""|^"|"$', text) or not all(c.isprintable() or c in "\n\t\r" for c in text):
        raise NoModelfile(f"a Modelfile cannot hold the text {text!r}")
    return f'"""{text}"""' if '"' in text else f'"{text}"'


def make_modelfile(name: str, window: int, chat: ChatFormat | None, added_start: str, is_qwen3: bool) -> str:
    template = make_template(chat, added_start, is_qwen3) if chat else "{{ .Prompt }}"
    settings = SAMPLING | {"num_ctx": window, "num_predict": 200}
    lines = [f"FROM {quote(f'./{name}')}", "", f'TEMPLATE """{template}"""', ""]
    lines += [f"PARAMETER stop {quote(stop)}" for stop in list_text_stops(chat)]
    lines += [f"PARAMETER {key} {value}" for key, value in settings.items()]
    return "\n".join(lines) + "\n"
