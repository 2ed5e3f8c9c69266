"""A sentencepiece model. transformers converts its pieces; what it then does otherwise is mended here."""

import collections
import graphlib
import itertools
import json
import random
import re
import unicodedata
from typing import Any

from modeling_tinyllm import Tokenizer

from ..optional import import_optional
from .check import Difference, verify_tokenizer
from .spec import Spec, build_tokenizer, make_replace, make_sequence

UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4  # types of piece
APART = "\x01\x03\x02\x04"


def from_sentencepiece(proto: bytes) -> Tokenizer:
    purpose = "a sentencepiece model"
    sentencepiece = import_optional("sentencepiece", purpose)
    import_optional("google.protobuf", purpose, "protobuf")
    converters = import_optional("transformers.convert_slow_tokenizer", purpose)
    if not hasattr(converters.SpmConverter, "build_tokenizer_from_spm_proto"):
        raise ValueError(f"{purpose} needs a newer transformers: pip install -U transformers")
    try:
        theirs = sentencepiece.SentencePieceProcessor(model_proto=proto)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"the .model file is not {purpose}: {error}") from None
    model = converters.import_protobuf().ModelProto.FromString(proto)
    scores = {piece.piece: piece.score for piece in model.pieces}
    is_unigram = model.trainer_spec.model_type == 1
    vocab = list(scores.items()) if is_unigram else {piece: i for i, piece in enumerate(scores)}
    converted = converters.SpmConverter.build_tokenizer_from_spm_proto(model, vocab)
    converted.add_special_tokens([piece.piece for piece in model.pieces if piece.type in (UNKNOWN, CONTROL)])

    spec = json.loads(converted.to_str())
    user_defined = [piece.piece for piece in model.pieces if piece.type == USER_DEFINED]
    spec["normalizer"] = mend_normalizer(spec["normalizer"]["normalizers"], theirs, user_defined)
    ties = [] if is_unigram else order_ties(spec["model"], scores)
    roles = {"bos": theirs.bos_id(), "eos": theirs.eos_id(), "unk": theirs.unk_id(), "pad": theirs.pad_id()}
    named = {f"{role}_token": theirs.id_to_piece(i) for role, i in roles.items() if i >= 0}
    tokenizer = build_tokenizer(spec, named)

    def encode(text: str) -> list[int]:
        """The same pieces in another order, as .. and . in ..., score the same. Rounding picks one in each library."""
        ids = theirs.encode(text)
        return ours if is_unigram and sorted(ours := tokenizer.encode(text)) == sorted(ids) else ids

    try:
        return verify_tokenizer(tokenizer, encode, ties)
    except Difference as difference:
        if not ties:
            raise
        cause = "Of pieces with equal scores sentencepiece merges the leftmost, which no order of merges can say here"
        raise ValueError(f"{difference}. {cause}") from None


def mend_normalizer(steps: list[Spec], theirs: Any, user_defined: list[str]) -> Spec | None:
    """tokenizers looks up a letter with its accents as a whole, and loses what the table does not match. So the table
    gets the characters one by one, kept apart by control characters that go afterwards, and NFC joins them
    again. User-defined pieces, such as a newline, pass the table under other names."""
    if not steps or steps[0]["type"] != "Precompiled":
        return make_sequence("normalizers", steps)
    table = steps[:1]
    if theirs.normalize("e\u0301").endswith("é"):
        apart = make_replace(r"(?<=[\s\S])(?=[\p{M}\uff9e\uff9f\u200c\u200d\n])", APART)
        table = [apart, *table, make_replace(APART, ""), {"type": "NFC"}]
    exposed = [
        piece for piece in user_defined if not piece.isprintable() or unicodedata.normalize("NFKC", piece) != piece
    ]
    for n, piece in enumerate(sorted(exposed, key=len)):
        table = [make_replace(re.escape(piece), chr(0x100000 + n)), *table, make_replace(chr(0x100000 + n), piece)]
    return make_sequence("normalizers", [*table, *steps[1:]])


def order_ties(model: Spec, scores: dict[str, float]) -> list[str]:
    """Order merges of equal score so that the leftmost wins, if that can be done. Return texts where they compete."""
    ordered = []
    contests = []
    for _, group in itertools.groupby(map(tuple, model["merges"]), key=lambda pair: scores["".join(pair)]):
        merges = list(group)
        if len({left + right for left, right in merges}) == 1:
            ordered += merges
            continue
        ordered += order_leftmost_first(merges)
        followers = collections.defaultdict(list)
        for left, right in merges:
            followers[left].append(right)
        contests += [(a + b + c).replace("▁", " ") for a, b in merges for c in followers[b][:3]]
    model["merges"] = ordered
    draw = random.Random(0)
    runs = ["".join(draw.choices(contests, k=3)) for _ in range(200 if contests else 0)]
    return draw.sample(contests, min(len(contests), 5000)) + runs


def order_leftmost_first(merges: list[Any]) -> list[Any]:
    """All that make a piece or take it from the left come before those that join it to what follows."""
    graph: Any = graphlib.TopologicalSorter()
    doubled = {left for left, right in merges if left == right}
    for left, right in merges:
        graph.add((left, right), left)  # a piece stands for the point by which those are done
        graph.add(left + right, (left, right))
        if left != right:
            graph.add(right, (left, right))
        if left != right and left in doubled:
            graph.add((left, right), (left, left))
    try:
        return [node for node in graph.static_order() if isinstance(node, tuple)]
    except graphlib.CycleError:
        return merges
