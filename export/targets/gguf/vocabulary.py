"""A tokenizer in the terms of llama.cpp, which has a fixed list of ways to split a text.

Each candidate is built again from what would be written, and compared with the tokenizer.
"""

import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from modeling_tinyllm import Tokenizer

from ...options import name_option
from ...tokenizers.check import Difference, verify_tokenizer
from ...tokenizers.pieces import spell
from ...tokenizers.spec import (
    BYTE_LEVEL,
    Spec,
    build_tokenizer,
    make_added_token,
    make_replace,
    make_sequence,
    make_split,
)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of token
NO_MERGE = ["▁ ▁"]  # llama.cpp needs one, and no byte is spelled so

ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT4 = rf"{ENDINGS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def split_by(pattern: str) -> list[Spec]:
    return [make_split(pattern, "Isolated", invert=False), BYTE_LEVEL | {"use_regex": False}]


# By llama.cpp's name for it: the steps of a split, and whether a word that is a token skips the merges.
SPLITS = {
    "gpt-2": ([BYTE_LEVEL], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, BYTE_LEVEL], False),
    "qwen2": (split_by(GPT4.replace("{1,3}", "")), False),
    "dbrx": (split_by(GPT4), False),
    "llama-bpe": (split_by(GPT4), True),
}


@dataclass
class Vocabulary:
    kind: str  # llama.cpp's name: "gpt2" merges bytes, and "llama" is sentencepiece's BPE
    tokens: dict[int, str]
    types: dict[int, int]
    split: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    adds_a_space: bool = False
    notes: list[str] = field(default_factory=list)

    def list_missing_pieces(self) -> list[str]:
        """What a merge makes on the way to a character."""
        made = dict.fromkeys(merge.replace(" ", "") for merge in self.merges if [merge] != NO_MERGE)
        known = set(self.tokens.values())
        return [piece for piece in made if piece not in known]


def convert_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    spec = json.loads(tokenizer.source)
    model = spec["model"]
    if len(tokenizer.encode_prompt("")) > 1:
        raise refuse("it starts each text with several tokens")
    if tokenizer.kind == "characters":
        return spell_characters(tokenizer)
    if "merges" not in model or model.get("end_of_word_suffix") or model.get("continuing_subword_prefix"):
        raise refuse(f"it is a {model.get('type')} model{' with marks on its words' if 'merges' in model else ''}")
    splits = json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
    if "ByteLevel" in splits and '"add_prefix_space": true' in json.dumps(spec.get("pre_tokenizer")):
        advice = f"set add_prefix_space to false in a copy of tokenizer.json, and pass it as {name_option('tokenizer')}"
        raise ValueError(
            "llama.cpp cannot put a space before each text, as this tokenizer does. "
            f"If prompts will bring their own, {advice}"
        )
    if "ByteLevel" not in splits and not model.get("byte_fallback"):
        raise refuse("it merges characters, and has no bytes for those that it lacks")

    differences = []
    for vocabulary, twin in (list_byte_forms if "ByteLevel" in splits else list_piece_forms)(tokenizer, spec):
        try:
            verify_twin(twin, tokenizer)
            return vocabulary
        except Difference as difference:
            differences.append(difference)
    steps = re.findall(r'"type": "(?!Sequence)(\w+)"', json.dumps([spec.get("normalizer"), spec.get("pre_tokenizer")]))
    nearest = max(differences, key=lambda difference: difference.agreed)
    if "Metaspace" in steps and model.get("byte_fallback"):
        advice = f"If it was trained with sentencepiece's own, pass that tokenizer.model as {name_option('tokenizer')}"
        raise refuse(f"it is transformers' Metaspace form of a sentencepiece, whose spaces differ. {advice}")
    raise refuse(f"its steps are {', '.join(steps) or 'none'}, and at the nearest, {nearest}")


def refuse(reason: str) -> ValueError:
    return ValueError(
        "llama.cpp has no such tokenizer. It takes characters, byte pairs split as by GPT-2, GPT-4, Qwen or SmolLM, "
        f"and Llama's sentencepiece. As for this one, {reason}. Use {name_option('format', 'hf')}, which takes any"
    )


def verify_twin(twin: Spec, tokenizer: Tokenizer) -> None:
    """Also on runs of its tokens amid digits, marks and whitespace, where the splits differ most."""
    draw = random.Random(0)
    ids = sorted(set(tokenizer.vocab.values()) - tokenizer.special_ids)
    glue = [*" \n\t\r'\".,(_-17", "  ", "\n\n", "'S", "'ll", "20", "1999"]
    words = [word for i in draw.sample(ids, min(len(ids), 3000)) if "\ufffd" not in (word := tokenizer.decode([i]))]
    texts = ["".join(draw.choice(draw.choice([words, glue])) for _ in range(16)) for _ in range(300)]
    start = len(tokenizer.encode_prompt(""))
    verify_tokenizer(build_tokenizer(twin), lambda text: tokenizer.encode_prompt(text)[start:], texts)


def list_tokens(tokenizer: Tokenizer) -> tuple[dict[int, str], dict[int, int]]:
    """Each id's text and type."""
    tokens = {i: token for token, i in tokenizer.vocab.items()}
    types = {i: USER_DEFINED if token in tokenizer._added else NORMAL for i, token in tokens.items()}
    return tokens, types | dict.fromkeys(tokenizer.special_ids, CONTROL)


def list_added(vocabulary: Vocabulary) -> list[Spec]:
    """llama.cpp cuts these out of a text first."""
    types = {i: kind for i, kind in sorted(vocabulary.types.items()) if kind in (CONTROL, USER_DEFINED)}
    return [make_added_token(vocabulary.tokens[i], i, kind == CONTROL) for i, kind in types.items()]


def spell_characters(tokenizer: Tokenizer) -> Vocabulary:
    """In bytes, with merges that only put each character together. No split cuts through one."""
    tokens, types = list_tokens(tokenizer)
    tokens |= {i: spell(token.encode()) for i, token in tokens.items() if types[i] == NORMAL}
    characters = [tokens[i] for token, i in tokenizer.vocab.items() if types[i] == NORMAL and len(token) == 1]
    merges = dict.fromkeys(f"{token[:n]} {token[n]}" for token in characters for n in range(1, len(token)))
    notes = ["llama.cpp skips a character that the vocabulary lacks"]
    return Vocabulary("gpt2", tokens, types, "gpt-2", list(merges) or NO_MERGE, notes=notes)


def list_pairs(spec: Spec) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]


def list_byte_forms(tokenizer: Tokenizer, spec: Spec) -> Iterator[tuple[Vocabulary, Spec]]:
    pairs = list_pairs(spec)
    composes = "NFC" in json.dumps(spec.get("normalizer"))
    notes = ["llama.cpp does not compose accents as this tokenizer does: give it text in NFC"] if composes else []
    own = json.dumps(spec.get("pre_tokenizer"))
    for name in sorted(SPLITS, key=lambda name: ("Split" in own) != ("Split" in json.dumps(SPLITS[name]))):
        steps, skips_merges = SPLITS[name]
        merges = [" ".join(pair) for pair in pairs] or NO_MERGE
        vocabulary = Vocabulary("gpt2", *list_tokens(tokenizer), name, merges, notes=notes)
        twin: dict[str, Any] = {
            "added_tokens": list_added(vocabulary),
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": make_sequence("pretokenizers", steps),
            "decoder": BYTE_LEVEL,
            "model": {"type": "BPE", "vocab": tokenizer.vocab, "merges": pairs, "ignore_merges": skips_merges},
        }
        yield vocabulary, twin


def list_piece_forms(tokenizer: Tokenizer, spec: Spec) -> Iterator[tuple[Vocabulary, Spec]]:
    """llama.cpp joins any two neighbours that make a token, the one with the best score first."""
    tokens, types = list_tokens(tokenizer)
    types |= {i: BYTE for i, token in tokens.items() if re.fullmatch("<0x[0-9A-F]{2}>", token)}
    vocab = tokenizer.vocab
    ranks: dict[str, int] = {}
    for left, right in list_pairs(spec):
        ranks.setdefault(left + right, len(ranks))
    scores = {i: -float(ranks.get(token, len(ranks))) for i, token in tokens.items()}
    whole = sorted((token for token, i in vocab.items() if types[i] == NORMAL), key=lambda token: -scores[vocab[token]])
    pairs = [[token[:n], token[n:]] for token in whole for n in range(1, len(token))]
    merges = [pair for pair in pairs if pair[0] in vocab and pair[1] in vocab]
    for adds_a_space in (True, False):
        vocabulary = Vocabulary("llama", tokens, types, scores=scores, adds_a_space=adds_a_space)
        prepend = {"type": "Prepend", "prepend": "▁"} if adds_a_space else None
        twin = {
            "added_tokens": list_added(vocabulary),
            "normalizer": make_sequence("normalizers", [prepend, make_replace(" ", "▁")]),
            "decoder": spec.get("decoder"),
            "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True},
        }
        yield vocabulary, twin
