"""A sentencepiece model. transformers converts its pieces; what it then does otherwise is mended here."""

import graphlib
import itertools
import json
import random
from typing import Any

from modeling_tinyllm import Tokenizer

from ..optional import optional
from .check import Difference, checked
from .spec import Spec, build, replacing, sequence

UNKNOWN, CONTROL = 2, 3  # types of piece


def from_sentencepiece(proto: bytes) -> Tokenizer:
    purpose = "a sentencepiece model"
    sentencepiece = optional("sentencepiece", purpose)
    optional("google.protobuf", purpose, "protobuf")
    converters = optional("transformers.convert_slow_tokenizer", purpose)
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
    spec["normalizer"] = mend_normalizer(spec["normalizer"]["normalizers"], theirs)
    ties = [] if is_unigram else order_ties(spec["model"], scores)
    roles = {"bos": theirs.bos_id(), "eos": theirs.eos_id(), "unk": theirs.unk_id(), "pad": theirs.pad_id()}
    named = {f"{role}_token": theirs.id_to_piece(i) for role, i in roles.items() if i >= 0}
    try:
        return checked(build(spec, named), theirs.encode, ties)
    except Difference as difference:
        if not ties:
            raise
        cause = "Of pieces with equal scores sentencepiece merges the leftmost, which no order of merges can say here"
        raise ValueError(f"{difference}. {cause}") from None


def mend_normalizer(steps: list[Spec], theirs: Any) -> Spec | None:
    """tokenizers looks up a letter with its accents as a whole, and loses what the table does not match. So the table
    gets the characters one by one, kept apart by a control character that it removes, and NFC joins them again."""
    if steps[:1] and steps[0]["type"] == "Precompiled" and theirs.normalize("e\u0301").endswith("é"):
        apart = replacing(r"(?=[\p{M}\uff9e\uff9f\u200c\u200d\n])", "\x01")
        steps = [apart, steps[0], replacing("\x01", ""), {"type": "NFC"}, *steps[1:]]
    return sequence("normalizers", steps)


def order_ties(model: Spec, scores: dict[str, float]) -> list[str]:
    """Order merges of equal score so that the leftmost wins, if that can be done. Return texts where they compete."""
    ordered = []
    contests = []
    for _, group in itertools.groupby(map(tuple, model["merges"]), key=lambda pair: scores["".join(pair)]):
        merges = list(group)
        graph: Any = graphlib.TopologicalSorter(dict.fromkeys(merges, ()))
        makers: dict[str, list[Any]] = {}
        for left, right in merges:
            makers.setdefault(left + right, []).append((left, right))
        starts: dict[str, list[str]] = {}
        for left, right in merges if len(makers) > 1 else ():
            starts.setdefault(left, []).append(right)
            graph.add(("taken from the left", right, ""), (left, right))
            graph.add((left, right), *makers.get(left, ()))
            if left != right:
                graph.add((left, right), ("taken from the left", left, ""))
        contests += [a + b + c for a, b in merges for c in starts.get(b, ())[:3]]
        try:
            ordered += [node for node in graph.static_order() if len(node) == 2]
        except graphlib.CycleError:
            ordered += merges
    model["merges"] = ordered
    texts = [text.replace("▁", " ") for text in contests]
    draw = random.Random(0)
    return draw.sample(texts, min(len(texts), 5000)) + ["".join(draw.choices(texts, k=3)) for _ in texts[:200]]
