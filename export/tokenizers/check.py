"""Check a converted tokenizer against its source."""

import functools
import random
import re
from collections.abc import Callable, Iterable, Iterator

from modeling_tinyllm import Tokenizer, count_shared

Encode = Callable[[str], list[int]]
NEVER_IN_A_VOCABULARY = "\U000f0041"
VARIED_TEXT = [
    "Once upon a time, there was a little fox. She didn't like the rain; she'd hide in 12,345 boxes!",
    "  two spaces,\ta tab,\r\nCRLF and  gaps  \n\n",
    " one   three    four\n\n\nlines \n \n\t\tend.\n",
    "I'M SHOUTING, we'll see: x_1 = f(3.14) // 2 @home -- \"1234567890\" (it's 2nd)?!...",
    "고객: 안녕하세요, 배송은 언제 오나요? 你好 こんにちは",
    "café naïve Zoë §5 — “quoted” ½ ﬁ 🦊 it’s ‘so’… 1–2",
    "Привет, мир! مرحبا بالعالم ١٢٣ नमस्ते दुनिया สวัสดี Γειά σου",
    "Tie\u0302\u0301ng Vie\u0323\u0302t cafe\u0301 \u1112\u1161\u11ab ｶﾞｷﾞ ﾊﾟﾝ Ａ１～ ª\u0301",
    "no\u00a0break\u3000wide\u200bzero 👩\u200d💻 ❤\ufe0f ™",
]


class Difference(ValueError):
    def __init__(self, text: str, ours: list[int] | None, theirs: list[int], agreed: int) -> None:
        at = count_shared(ours or [], theirs)
        found = "it cannot encode that" if ours is None else f"from token {at} on it gives {ours[at : at + 8]}"
        message = f"the converted tokenizer differs from yours on {text!r}: {found}, and yours {theirs[at : at + 8]}"
        super().__init__(message)
        self.agreed = agreed  # on so many texts before


def attempt(encode: Encode, text: str) -> list[int] | None:
    try:
        return list(encode(text))
    except Exception:  # an author's tokenizer may fail in any way on what it cannot spell
        return None


def verify_tokenizer(tokenizer: Tokenizer, encode: Encode, more_texts: Iterable[str] = ()) -> Tokenizer:
    """The tokenizer, if it gives the source's ids for varied text and for text made of its own tokens."""
    agreed = 0

    @functools.cache
    def is_spelled(character: str) -> bool:
        """We name a character that the vocabulary lacks, where the source may skip it. It must have no id there."""
        if attempt(tokenizer.encode, character) is not None:
            return True
        theirs = attempt(encode, character) or []
        own = [i for i in theirs if i not in tokenizer.encode("") and i < tokenizer.vocab_size]
        if own and (
            set(own) & set(tokenizer.list_unused_rows(tokenizer.vocab_size)) or "\ufffd" not in tokenizer.decode(own)
        ):
            raise Difference(character, None, theirs, agreed)
        return False

    for text in [*VARIED_TEXT, *more_texts, *make_own_texts(tokenizer), *make_marked_texts(tokenizer, encode)]:
        if (ours := attempt(tokenizer.encode, text)) is None:
            text = "".join(filter(is_spelled, text))
            ours = attempt(tokenizer.encode, text)
        if text.strip() and (theirs := attempt(encode, text)) is not None:
            if ours != theirs:
                raise Difference(text, ours, theirs, agreed)
            agreed += 1
    if agreed < 100:
        raise ValueError("your tokenizer cannot encode the text of its own tokens")
    return tokenizer


def make_own_texts(tokenizer: Tokenizer) -> Iterator[str]:
    """Runs of its tokens, and in several surroundings those that mix kinds of character, where splits differ."""
    draw = random.Random(0)
    ids = sorted(set(tokenizer.vocab.values()) - tokenizer.special_ids)
    texts = {i: tokenizer.decode([i]) for i in draw.sample(ids, min(len(ids), 20_000))}
    whole = [i for i, text in texts.items() if "\ufffd" not in text]
    for n in range(200 if whole else 0):
        yield tokenizer.decode(draw.choices(whole if n % 10 else ids, k=12))
    for token in [texts[i] for i in whole if not re.fullmatch(" ?[A-Za-z]+|.", texts[i])][:400]:
        yield f"{token}a{token} {token}  {token}{token}1{token}.{token}\n{token}"


def make_marked_texts(tokenizer: Tokenizer, encode: Encode) -> Iterator[str]:
    """Text around the tokens that look special, where the source reads them as such."""
    tokens = [token for token, i in tokenizer.vocab.items() if i in tokenizer.special_ids or token.startswith("<|")]
    for token in sorted(tokens, key=tokenizer.vocab.__getitem__)[:40]:
        if reads_whole(encode, token, tokenizer.vocab[token]):
            yield from (f"{token}the{token}", f"a {token} the\n{token}\n {token}{token}a")


def reads_whole(encode: Encode, token: str, i: int) -> bool:
    """Whether the source finds this token in a text, and does not spell it out or take it for an unknown one."""
    around, twice, unknown = (attempt(encode, text * 2) or [] for text in ("", token, NEVER_IN_A_VOCABULARY))
    return twice.count(i) == around.count(i) + 2 and (i not in unknown or len(twice) == len(around) + 2)
