"""The YAML at the top of a card, key by key, so that all else in it stays as it was typed."""

import re
import textwrap

BLOCK = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
ENTRY = re.compile(r"""^["']?([\w-]+)["']? *: ?(.*(?:\n[ -].*)*)\n""", re.MULTILINE)


def split_card(card: str) -> tuple[str, str]:
    found = BLOCK.match(card)
    return (textwrap.dedent(found[1]), card[found.end() :]) if found else ("", card)


def read_metadata(card: str) -> dict[str, str]:
    """Each key's value, still as YAML."""
    return dict(ENTRY.findall(split_card(card)[0]))


def list_values(value: str) -> list[str]:
    """The texts in a value that is a text, a list of those or null."""
    items = re.split(r"[,\n]", re.sub(r"(^|\s)#.*", "", value))
    texts = [item.strip().lstrip("[>|- ").rstrip("] ").strip("\"'") for item in items]
    return [text for text in texts if text.lower() not in ("", "null", "~")]


def set_metadata(card: str, key: str, value: str | None) -> str:
    """The card with one key set or, with None, removed."""
    if read_metadata(card).get(key) == value:
        return card
    front, body = split_card(card)
    front = ENTRY.sub(lambda entry: "" if entry[1] == key else entry[0], front)
    if value is not None:
        front += f"{key}: {value}\n"
    return f"---\n{front}---\n{body}"
