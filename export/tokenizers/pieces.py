"""Read the vocabulary of an author's tokenizer from what it encodes and decodes."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modeling_tinyllm import BYTE_OF

from .check import NEVER_IN_A_VOCABULARY, attempt
from .source import Source
from .spec import MARK

SPELLING = {byte: character for character, byte in BYTE_OF.items()}


@dataclass(frozen=True)
class Pieces:
    source: Source
    texts: dict[int, str]  # each id's text in the midst of others; bytes are spelled as in tokenizer.json
    kind: str  # "bytes", "characters" or "words"
    sample: str  # the text of one short token of letters
    prefix: list[int]
    suffix: list[int]

    def encode(self, text: str) -> list[int] | None:
        """Without the ids that stand around every text."""
        ids = attempt(self.source.encode, text)
        return None if ids is None else ids[len(self.prefix) : len(ids) - len(self.suffix)]

    def spell(self, text: str) -> str:
        return spell(text.encode()) if self.kind == "bytes" else text

    @property
    def unknown(self) -> int | None:
        """The id of what the vocabulary lacks."""
        ids = [i for i in self.encode(NEVER_IN_A_VOCABULARY) or () if self.texts.get(i) != " "]
        ids = ids or self.encode(NEVER_IN_A_VOCABULARY) or self.encode("qzxjkvq" if self.kind == "words" else "") or []
        return ids[0] if len(ids) == 1 and self.kind != "bytes" and 0 <= ids[0] < self.source.rows else None


def spell(data: bytes) -> str:
    return "".join(map(SPELLING.__getitem__, data))


def read_pieces(source: Source) -> Pieces | None:
    alone = {i: text.strip() for i in range(source.rows) if (text := source.decode([i])) is not None}
    letters = [i for i in alone if alone[i].isalnum()] or [i for i in alone if len(alone[i]) == 1]
    letters.sort(key=lambda i: (not alone[i].islower(), len(alone[i])))
    if not letters:
        return None
    anchor = next((i for i in letters[:300] if (source.decode([i, i]) or "").strip() == alone[i] * 2), None)
    sample = alone[letters[0] if anchor is None else anchor]
    frame = source.frame(sample)
    if anchor is None:  # it puts spaces between its tokens
        return Pieces(source, {i: text for i, text in alone.items() if text}, "words", sample, *frame)

    texts = {}
    for i in range(source.rows):  # between two others, so that no space of its own is stripped
        text = (source.decode([anchor, i, anchor]) or "").strip()
        if len(text) > 2 * len(sample) and text.startswith(sample) and text.endswith(sample):
            texts[i] = text[len(sample) : -len(sample)].replace("</w>", " ")
    pieces = Pieces(source, texts, "characters", sample, *frame)
    if not (byte_ids := find_byte_ids(pieces)):
        return pieces
    skips_errors = source.decode([byte_ids[0x80]]) == ""
    spelled = {i: SPELLING[byte] for byte, i in byte_ids.items()}
    for i in range(source.rows):
        is_broken = skips_errors or "\ufffd" in texts.get(i, "\ufffd")
        if i not in spelled and (
            data := (is_broken and recover_bytes(source, i, byte_ids)) or texts.get(i, "").encode()
        ):
            spelled[i] = spell(data)
    return Pieces(source, dict(sorted(spelled.items())), "bytes", sample, *frame)


def find_byte_ids(pieces: Pieces) -> dict[int, int]:
    """The id of each byte past ASCII, from characters that take a token a byte. Empty if there are none."""
    found: dict[int, int] = {}
    tails = [(byte, byte ^ 0x15, byte ^ 0x2A) for byte in range(0x80, 0xC0)]
    for lead, tail in itertools.product([0xF1, *range(0xC2, 0xF5)], tails):
        data = bytes([lead, *tail[: 1 + (lead >= 0xE0) + (lead >= 0xF0)]])
        if found.keys() >= set(data) or not (character := data.decode(errors="ignore")):
            continue
        ids = [i for i in pieces.encode(character) or () if pieces.texts.get(i) != " "]
        if len(ids) == len(data) == len(set(ids)) + len(data) - len(set(data)):
            found.update(zip(data, ids, strict=True))
        elif lead > 0xF1 and not found:
            break
    if len(found) < 64:
        return {}
    if len(shifts := {i - byte for byte, i in found.items()}) == 1:  # then also the bytes that no text has
        return {byte: byte + min(shifts) for byte in range(0x80, 0x100)}
    return found


def recover_bytes(source: Source, token: int, byte_ids: Mapping[int, int]) -> bytes:
    """A token that holds part of a character shows its bytes between others that complete it."""
    found = [b""]
    for before, tail, count in itertools.product((b"", b"\xc2", b"\xe1", b"\xf1"), (b"\xa0", b"\x80"), range(4)):
        after = tail * count
        if not byte_ids.keys() >= {*before, *after}:
            continue
        text = source.decode([*map(byte_ids.__getitem__, before), token, *map(byte_ids.__getitem__, after)]) or ""
        data = text.encode(errors="replace")
        if "\ufffd" not in text and data.startswith(before) and data.endswith(after):
            found.append(data[len(before) : len(data) - len(after)])
    if not any(found):  # it may decode token by token
        tables = [value for value in source.held if isinstance(value, dict)]
        found += [table[token] for table in tables if isinstance(table.get(token), bytes)]
    return max(found, key=len)


def find_held_marks(source: Source) -> dict[int, str]:
    """Names for ids that decode leaves out, from any table that it holds."""
    marks = {}
    for table in source.held:
        pairs: Any = table.items() if isinstance(table, dict) else ()
        for i, token in (pair if type(pair[0]) is int else pair[::-1] for pair in pairs):
            token = token.decode(errors="replace") if isinstance(token, bytes) else token
            if type(i) is int and isinstance(token, str) and MARK.fullmatch(token):
                marks[i] = token
    return marks
