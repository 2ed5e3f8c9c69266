"""The YAML at the top of a card, key by key, so that all else in it stays as it was typed."""

import re

BLOCK = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
ENTRY = re.compile(r"^([\w-]+): ?(.*(?:\n[ -].*)*)\n", re.MULTILINE)


def read_metadata(card: str) -> dict[str, str]:
    """Each key's value, still as YAML."""
    found = BLOCK.match(card)
    return dict(ENTRY.findall(found[1])) if found else {}


def set_metadata(card: str, key: str, value: str) -> str:
    if read_metadata(card).get(key) == value:
        return card
    found = BLOCK.match(card)
    others = ENTRY.sub(lambda entry: "" if entry[1] == key else entry[0], found[1]) if found else ""
    return f"---\n{others}{key}: {value}\n---\n{card[found.end() :] if found else card}"
