"""What the author's forward is compared on: several lengths, a batch, every id, each call, and its own precision."""

import contextlib
from dataclasses import replace

import torch

from modeling_tinyllm import Tokenizer

from ..prove import Evidence, is_within_rounding, rounding_tolerance
from .compare import Comparison, Pair
from .every_id import Sweep
from .refusal import Refusal
from .subject import Subject

BATCH = 3
ROW = 128  # tokens, at most, in a batch and in the sweep over the ids


def check_shapes(subject: Subject, pair: Pair, longest: int) -> list[Comparison]:
    lengths = [longest] * 3 if subject.takes_one_length else [n for n in (2, 3, 9, 20, 47) if n < longest] + [longest]
    comparisons = []
    for length in lengths:
        try:
            comparisons.append(pair.require_agreement(subject.ids(length)))
        except (AssertionError, IndexError, RuntimeError) as error:
            raise ValueError(f"forward fails on {length} tokens with {error!r}") from error
    for author in subject.plainer:
        comparisons.append(replace(pair, author=author).require_agreement(subject.ids(row_length(subject, longest))))
    if (batch := batch_size(subject, pair)) > 1:
        comparisons.append(pair.require_agreement(subject.ids(batch, row_length(subject, min(longest, 20)))))
    return comparisons


def row_length(subject: Subject, longest: int) -> int:
    return subject.length if subject.takes_one_length else min(longest, ROW)


def batch_size(subject: Subject, pair: Pair) -> int:
    ids = subject.ids(BATCH, subject.length)
    try:
        pair.author.trace(ids)
        pair.author.logits(ids, pair.table)
    except Exception:  # the author's code may take one row only, and say so in any way
        return 1
    return BATCH


def gather_evidence(subject: Subject, pair: Pair) -> Evidence:
    window = pair.model.block_size
    batch = batch_size(subject, pair)
    sweep = Sweep(pair, subject.ids(row_length(subject, window)), batch, padding=[])
    worst = max(sweep.run(subject.trace(), subject.generator), key=lambda comparison: comparison.max_error)
    all_but_padding = torch.tensor([i for i in range(pair.model.vocab_size) if i not in sweep.padding])
    comparisons = check_shapes(replace(subject, ordinary=all_but_padding), pair, window)
    lengths = ", ".join(map(str, sorted({comparison.sample.ids.size(1) for comparison in comparisons})))
    scope = f"on every id, on inputs of {lengths} tokens, " + ("and on a batch" if batch > 1 else "one at a time")
    notes = []
    if pair.rounded_turns is not None:
        error = max(float(comparison.errors.max()) for comparison in comparisons)
        notes.append(f"your rotary positions are rounded, and the folder's exact; with yours it is within {error:.2g}")
    return Evidence([comparison.sample for comparison in (*comparisons, worst)], scope, notes, sorted(sweep.padding))


def check_own_precision(subject: Subject, pair: Pair, evidence: Evidence) -> Evidence:
    """The proof computes in float32. This is the model as its author runs it, with autocast if it needs that."""
    dtype = max(subject.dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    name = str(dtype).removeprefix("torch.")
    ids = subject.ids(1, row_length(subject, pair.model.block_size))
    as_it_is = replace(pair.author, in_float32=False)
    device = next(as_it_is.model.parameters()).device
    try:
        theirs, positions = as_it_is.logits(ids, pair.table)
    except Exception:  # the author's code may fail in any way
        theirs = None
        with contextlib.suppress(Exception), torch.autocast(device.type, dtype):
            theirs, positions = as_it_is.logits(ids, pair.table)
    if theirs is None:
        return replace(evidence, notes=[*evidence.notes, f"your forward ran in float32; in {name} it fails here"])
    alike = pair.run(ids[0])[positions]
    error = float((theirs - pair.model(ids)[0, positions]).abs().max())
    if not is_within_rounding(alike, theirs, dtype):
        raise Refusal(
            f"in {name}, forward's logits are {error:.2g} from its own in float32, which is more than rounding: "
            "it overflows, or computes something else there"
        )
    tolerance = rounding_tolerance(alike, dtype) + float((alike - pair.model(ids)[0, positions]).abs().max())
    note = f"your forward ran in float32 for that; in {name} it is within {error:.2g} (tolerance {tolerance:.2g})"
    return replace(evidence, notes=[*evidence.notes, note])


def check_padding_is_no_text(padding: list[int], tokenizer: Tokenizer) -> None:
    for token in set(padding) & set(tokenizer.vocab.values()) - tokenizer.special_ids:
        text = tokenizer.decode([token])
        if text.isspace() or (text.isprintable() and text != "\ufffd"):
            raise ValueError(
                f"forward skips the id {token} as padding, but the tokenizer gives it to the text {text!r}, which the "
                "folder would read. If no text holds that, name it <pad> in the tokenizer"
            )
