"""Each tokenizer.json that might do what an author's tokenizer does, given its vocabulary. The likeliest come first."""

import itertools
import re
import string
from collections.abc import Iterator
from typing import Any

from modeling_tinyllm import merge_pairs

from .pieces import Pieces, spell
from .spec import BYTE_LEVEL, FUSE, MARK, Spec, is_gpt2s_pattern, make_portable, make_replace, make_sequence, make_split

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
GPT4 = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
SPLITS = [GPT2, None, GPT4, r"\S+|\s+", r"\S+|\s", r" ?\S+|\s+", r"\s*\S+|\s+", r"\S+\s*|\s+", r" ?[^ ]+| "]
SPLITS += [r"\w+|\W", r"\w+|[^\w\s]|\s+", r"\w+|\W+"]
WORD_SPLITS = [r"\S+", r"\w+|[^\w\s]", r"\w+", r"[^ ]+", r"[\w']+|[^\w\s]"]
PYTHONS_CLASSES = {"w": r"[\p{L}\p{N}_]", "W": r"[^\p{L}\p{N}_]", "s": r"[\s\x1c-\x1f]", "S": r"[^\s\x1c-\x1f]"}
LIKE_A_PATTERN = re.compile(r"\\[spwdSW]|\[.+\][+*]|\[\^")
CLASS_OR_RUN = re.compile(r"(\\[dswDSW]|\\p\{\w+\}|\[(?:\\.|[^][\\]|\[[^][]*\])+\])(\+?)")
LOWERCASE: Spec = {"type": "Lowercase"}
STRIP: Spec = {"type": "Strip", "strip_left": True, "strip_right": True}
PUNCTUATION = string.punctuation + "\n\t\r…–—‘’“”"
END = "▁"  # of a word, where a BPE marks that
Vocab = dict[str, int]


def list_guesses(pieces: Pieces, vocab: Vocab) -> Iterator[Spec]:
    """Without added tokens and a post-processor, which are the same for all."""
    ends_words = pieces.texts.get((pieces.encode(pieces.sample) or [-1])[-1], "").endswith(" ")
    guess_merges = guess_word_ending_pairs if ends_words else guess_pairs
    guess = guess_words if pieces.kind == "words" else guess_merges
    normalizers = list(find_normalizers(pieces))
    unknown = next(({"unk_token": token} for token, i in vocab.items() if i == pieces.unknown), {})
    for spec in guess(pieces, vocab):
        spec["model"] = unknown | spec["model"]
        yield spec | {"normalizer": make_sequence("normalizers", [*normalizers, spec.get("normalizer")])}


def find_normalizers(pieces: Pieces) -> Iterator[Spec]:
    """The changes to a text that make no difference to its ids."""
    a = pieces.sample

    def ignores(changed: str, text: str) -> bool:
        return changed != text and bool(ids := pieces.encode(text)) and ids == pieces.encode(changed)

    if ignores(a.translate({n: n + 0xFEE0 for n in range(33, 127)}), a) and pieces.unknown not in (
        pieces.encode(a) or ()
    ):
        yield {"type": "NFKC"}
    elif ignores("e\u0301", "é") and pieces.encode("é") != [pieces.unknown]:
        yield {"type": "NFC"}
    if ignores(a.upper(), a) and pieces.unknown not in (pieces.encode(a) or ()):
        yield LOWERCASE
    for mark in PUNCTUATION if pieces.kind == "characters" else ():  # such as a curly quote made straight
        ids = pieces.encode(mark) or []
        text = "".join(pieces.texts.get(i, "") for i in ids).strip()
        if text and mark not in text and pieces.unknown not in ids:
            yield make_replace(re.escape(mark), text)
    if pieces.kind == "words" or ignores(f"{a} {a}", a + a) or pieces.encode(f"{a} {a}") is None:
        return
    if ignores(f"{a}  {a}", f"{a} {a}"):
        yield make_replace(r"\s+" if ignores(f"{a}\n{a}", f"{a} {a}") else " +", " ")
    if ignores(f" {a} ", a):
        yield STRIP
    if starts_with_a_space(pieces):
        if ignores(f" {a}", a):
            yield make_replace(r"\A (?=[\s\S])", "")
        yield {"type": "Prepend", "prepend": " "}


def starts_with_a_space(pieces: Pieces) -> bool:
    return pieces.texts.get((pieces.encode(pieces.sample) or [-1])[0], "").startswith(pieces.spell(" "))


def list_patterns(pieces: Pieces, usual: list[Any]) -> list[Any]:
    """The regular expressions within its reach and then the usual ones, each also as Python's `re` means it."""
    texts: list[Any] = [value.pattern if type(value).__name__ == "Pattern" else value for value in pieces.source.held]
    held = [text for text in texts if isinstance(text, str) and len(text) < 600 and LIKE_A_PATTERN.search(text)]
    found = []
    held = [text.replace(r"\b\w+\b", r"\w+") for text in held]
    for pattern in [GPT2 if is_gpt2s_pattern(text) else make_portable(text) for text in held[:12]] + usual:
        if pattern and "\\p" not in pattern:
            found.append(re.sub(r"\\(.)", lambda escape: PYTHONS_CLASSES.get(escape[1], escape[0]), pattern))
        found.append(pattern)
    return list(dict.fromkeys(found))


def guess_pairs(pieces: Pieces, vocab: Vocab) -> Iterator[Spec]:
    """Characters or bytes, merged pair by pair, or else taken as the longest piece that matches."""
    is_bytes = pieces.kind == "bytes"
    strip = [FUSE, make_replace(r"\A ", "")] if starts_with_a_space(pieces) else []
    decoder = make_sequence("decoders", [BYTE_LEVEL if is_bytes else FUSE, *strip])
    to_bytes = BYTE_LEVEL | {"use_regex": False} if is_bytes else None

    def splitters(pattern: str | None) -> list[Spec | None]:
        if pattern == GPT2 and is_bytes:
            return [BYTE_LEVEL]
        if pattern is None:
            return [to_bytes]
        return [
            make_sequence("pretokenizers", [split, to_bytes])
            for split in (make_split(pattern), make_split(pattern, "Isolated", False))
        ]

    for merges in list_merge_orders(pieces, vocab, list):
        for pattern in list_patterns(pieces, SPLITS) if merges else [GPT2 if is_bytes else None]:
            for splitter in splitters(pattern):
                yield {
                    "model": {"type": "BPE", "vocab": vocab, "merges": merges},
                    "pre_tokenizer": splitter,
                    "decoder": decoder,
                }
    ordinary = sorted((token for token in vocab if len(token) > 1 and not MARK.fullmatch(token)), key=len, reverse=True)
    longest = make_split("|".join([*map(re.escape, ordinary), r"[\s\S]"]))
    for pattern in list_patterns(pieces, [None, GPT2]) if 0 < len(ordinary) <= 10_000 else ():
        splitter = make_sequence("pretokenizers", [splitters(pattern)[0], longest])
        model = {"type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": True}
        yield {"model": model, "pre_tokenizer": splitter, "decoder": decoder}
    for pattern in list_patterns(pieces, []) if ordinary and not is_bytes else ():  # words, and the spaces between them
        yield {"model": make_word_level(pieces, vocab), "pre_tokenizer": make_split(pattern), "decoder": decoder}


def guess_word_ending_pairs(pieces: Pieces, vocab: Vocab) -> Iterator[Spec]:
    """Each word gets a mark such as </w>, as a symbol of its own or as part of its last character."""
    vocab = {token.replace(" ", END): i for token, i in vocab.items()}
    decoder = make_sequence("decoders", [make_replace(END, " "), FUSE, make_replace(r" \z", "")])
    apart = list(list_merge_orders(pieces, vocab, list)) if END in vocab else []
    attached = list(list_merge_orders(pieces, vocab, lambda token: re.findall(f".{END}?", token, re.DOTALL)))
    for pattern in list_patterns(pieces, WORD_SPLITS):
        ends = word_ends(pattern)
        for merges in apart if ends else ():
            model = {"type": "BPE", "vocab": vocab, "merges": merges}
            marking = make_replace(ends, END)
            splitter = make_split(rf"[^\s{END}]+{END}")
            yield {"model": model, "normalizer": marking, "pre_tokenizer": splitter, "decoder": decoder}
        for merges in attached:
            model = {"type": "BPE", "vocab": vocab, "merges": merges, "end_of_word_suffix": END}
            yield {"model": model, "pre_tokenizer": make_split(pattern), "decoder": decoder}


def word_ends(pattern: str) -> str:
    """The places where its matches end, if each is a run of one class or one character of it, and otherwise nothing.

    `\\K` would serve for any pattern, but tokenizers 1.0 skips the character after it.
    """
    ends: list[str] = []
    no_earlier_class = ""
    for choice in pattern.split("|"):
        if not (found := CLASS_OR_RUN.fullmatch(choice)):
            return ""
        member, is_run = found.groups()
        ends.append(f"{no_earlier_class}(?<={member})" + (f"(?!{member})" if is_run else ""))
        no_earlier_class += f"(?<!{member})"
    return "|".join(ends)


def guess_words(pieces: Pieces, vocab: Vocab) -> Iterator[Spec]:
    a = pieces.encode(pieces.sample) or []
    marks = [token for token in vocab if token in string.punctuation]
    joined = [mark for mark in marks if pieces.source.decode([*a, vocab[mark]]) == pieces.sample + mark]
    closing_up = make_replace(f" (?=[{re.escape(''.join(joined))}])", "") if joined else None
    decoder = make_sequence("decoders", [{"type": "WordPiece", "prefix": END * 9, "cleanup": False}, FUSE, closing_up])
    spaces = {"type": "WhitespaceSplit"}
    model = make_word_level(pieces, vocab)
    for pattern in list_patterns(pieces, WORD_SPLITS):
        around = [make_split(pattern, behavior, invert=False) for behavior in ("Isolated", "Removed")]
        for splitter in (make_split(pattern), *(make_sequence("pretokenizers", [split, spaces]) for split in around)):
            yield {"model": model, "pre_tokenizer": splitter, "decoder": decoder}
        yield {"model": model, "normalizer": make_replace(pattern, ""), "pre_tokenizer": spaces, "decoder": decoder}
    for removal in ("{}+", r"(?<!\S){0}+|{0}+(?!\S)"):  # everywhere, or only at a word's ends
        normalizer = make_sequence("normalizers", find_punctuation_steps(pieces, removal))
        yield {"model": model, "normalizer": normalizer, "pre_tokenizer": spaces, "decoder": decoder}


def make_word_level(pieces: Pieces, vocab: Vocab) -> Spec:
    """The format needs an unknown token. One that the vocabulary lacks makes an unknown word an error."""
    model: Spec = {"type": "WordLevel", "vocab": vocab}
    return model | {"unk_token": END * 9} if pieces.unknown is None else model


def find_punctuation_steps(pieces: Pieces, removal: str) -> Iterator[Spec]:
    """What happens to each mark beside a word: it parts words, becomes a word, or is removed."""
    a = pieces.encode(pieces.sample) or []
    removed = ""
    for mark in PUNCTUATION:
        ids = pieces.encode(pieces.sample + mark + pieces.sample) or []
        if len(ids) > 1 and ids[:1] == ids[-1:] == a:
            words = [mark if i == pieces.unknown else pieces.texts.get(i, mark) for i in ids[1:-1]]
            yield make_replace(re.escape(mark), f" {' '.join(words)} ")
        elif pieces.encode(pieces.sample + mark) == a:
            removed += mark
    if removed:
        yield make_replace(removal.format(f"[{re.escape(removed)}]"), "")


def list_merge_orders(pieces: Pieces, vocab: Vocab, symbols: Any) -> Iterator[list[list[str]]]:
    """The merges if ids give their order, and then any list of pairs that the tokenizer holds."""
    token_of = {i: token for token, i in vocab.items()}
    ranks: dict[tuple[int, int], tuple[int, int]] = {}
    for i, token in sorted(token_of.items()):
        if vocab.keys() >= set(parts := symbols(token)):
            merged = merge_pairs([vocab[part] for part in parts], ranks)
            if len(merged) == 2:
                ranks[merged[0], merged[1]] = (len(ranks), i)
    by_id = [[token_of[a], token_of[b]] for a, b in ranks]
    yield by_id

    def as_token(part: Any) -> Any:
        if isinstance(part, str) and part not in vocab:
            return pieces.spell(part.replace("</w>", END) if "</w>" in part else re.sub("[▁Ġ]", " ", part))
        return spell(part) if isinstance(part, bytes) else token_of.get(part) if isinstance(part, int) else part

    for held in pieces.source.held:
        if not (isinstance(held, dict | list) and held and all(is_a_pair(pair) for pair in itertools.islice(held, 9))):
            continue
        is_ranked = isinstance(held, dict) and all(type(rank) is int for rank in held.values())
        merges = [[*map(as_token, pair)] for pair in (sorted(held, key=held.__getitem__) if is_ranked else held)]
        merges = [[a, b] for a, b in merges if a in vocab and b in vocab and a + b in vocab]
        if merges and merges != by_id:
            yield merges


def is_a_pair(value: Any) -> bool:
    return (
        isinstance(value, tuple | list) and len(value) == 2 and all(type(part) in (int, str, bytes) for part in value)
    )
