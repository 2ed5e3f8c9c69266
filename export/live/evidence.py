"""What the author's forward is compared on: several lengths, a batch, every id, each call, and its own precision."""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor

from modeling_tinyllm import Tokenizer

from ..proof import Evidence, compute_tolerance, is_within_rounding
from ..tokenizers.check import NEVER_IN_A_VOCABULARY, attempt
from .compare import Comparison, Pair
from .every_id import Sweep
from .refusal import ForwardFails, Refusal
from .subject import Subject

BATCH = 3
OWN_TEXT = 512  # tokens, at the end of a full window
MOST_NATS = 0.02
OWN_ROUNDINGS = 24  # machine epsilons, where every step rounds and not only the weights
ROW = 128  # tokens, at most, in a batch and in the sweep over the ids


def check_shapes(subject: Subject, pair: Pair, longest: int) -> list[Comparison]:
    lengths = [longest] * 3 if subject.takes_one_length else [n for n in (2, 3, 9, 20, 47) if n < longest] + [longest]
    comparisons = [pair.require_agreement(subject.ids(length)) for length in lengths]
    for author in subject.plainer:
        comparisons.append(
            replace(pair, author=author).require_agreement(subject.ids(choose_row_length(subject, longest)))
        )
    if (batch := choose_batch_size(subject, pair)) > 1:
        comparisons.append(pair.require_agreement(subject.ids(batch, choose_row_length(subject, min(longest, 20)))))
    return comparisons


def choose_row_length(subject: Subject, longest: int) -> int:
    return subject.length if subject.takes_one_length else min(longest, ROW)


def choose_batch_size(subject: Subject, pair: Pair) -> int:
    ids = subject.ids(BATCH, subject.length)
    try:
        pair.author.trace(ids)
        pair.author.logits(ids, pair.table)
    except ValueError:  # it takes one row only
        return 1
    return BATCH


def gather_evidence(subject: Subject, pair: Pair) -> Evidence:
    window = pair.model.block_size
    batch = choose_batch_size(subject, pair)
    sweep = Sweep(pair, subject.ids(choose_row_length(subject, window)), batch, padding=[])
    worst = max(sweep.run(subject.trace(), subject.generator), key=lambda comparison: comparison.max_error)
    all_but_padding = torch.tensor([i for i in range(pair.model.vocab_size) if i not in sweep.padding])
    comparisons = check_shapes(replace(subject, ordinary=all_but_padding), pair, window)
    lengths = ", ".join(map(str, sorted({comparison.sample.ids.size(1) for comparison in comparisons})))
    scope = f"on every id, on inputs of {lengths} tokens, " + ("and on a batch" if batch > 1 else "one at a time")
    notes = []
    if pair.rounded_turns is not None:
        on_text, nats = compare_on_own_text(subject, pair, sweep.padding)
        comparisons.append(on_text)
        error = max(float(comparison.errors.max()) for comparison in comparisons)
        notes.append(f"your rotary positions are rounded, and the folder's exact; with yours it is within {error:.2g},")
        notes.append(f"and exact ones move its predictions by {nats:.2g} nats a token (at most {MOST_NATS})")
    return Evidence([comparison.sample for comparison in (*comparisons, worst)], scope, notes, sorted(sweep.padding))


def write_own_text(subject: Subject, pair: Pair, length: int, padding: list[int]) -> Tensor:
    """Random ids, and then a text that the model writes: half precision matters far more on text."""
    first = subject.ids(1, 1)
    text = pair.model.generate(first, min(length, OWN_TEXT) - 1, 1.0, generator=subject.generator)[0]
    text = text.masked_fill(torch.isin(text, torch.tensor(padding, dtype=torch.int64)), int(first))
    return torch.cat([subject.ids(length - len(text)), text])


def measure_divergence(theirs: Tensor, ours: Tensor) -> float:
    """How far apart the predictions of the last positions' logits are, in nats a token."""
    theirs, ours = (logits[-OWN_TEXT:].log_softmax(1) for logits in (theirs, ours))
    return float((theirs.exp() * (theirs - ours)).sum(1).mean().clamp(min=0))  # rounding can take it below


def compare_on_own_text(subject: Subject, pair: Pair, padding: list[int]) -> tuple[Comparison, float]:
    """Rounded rotary positions must cost the predictions little."""
    text = write_own_text(subject, pair, pair.model.block_size, padding)
    comparison = pair.require_agreement(text)
    last = slice(-OWN_TEXT, None)
    nats = measure_divergence(pair.run(text, keep=last), replace(pair, rounded_turns=None).run(text, keep=last))
    if not nats <= MOST_NATS:
        raise Refusal(
            f"half precision has rounded its rotary positions so far that exact ones predict otherwise, by {nats:.2g} "
            "nats a token. If it was trained with them in float32, export it before it is cast"
        )
    return comparison, nats


def check_own_precision(subject: Subject, pair: Pair, evidence: Evidence) -> Evidence:
    """The proof computes in float32. This is the model as its author runs it, with autocast if it needs that."""
    dtype = max(subject.dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    name = str(dtype).removeprefix("torch.")
    window = pair.model.block_size
    ids = write_own_text(
        subject, pair, window if subject.takes_one_length else min(window, 2 * OWN_TEXT), evidence.padding
    )
    as_it_is = replace(pair.author, in_float32=False)
    device = next(as_it_is.model.parameters()).device
    try:
        theirs, positions = as_it_is.logits(ids, pair.table)
    except ForwardFails:
        theirs = None
        with contextlib.suppress(ForwardFails), torch.autocast(device.type, dtype):
            theirs, positions = as_it_is.logits(ids, pair.table)
    if theirs is None:
        return replace(evidence, notes=[*evidence.notes, f"your forward ran in float32; in {name} it fails here"])

    alike = pair.run(ids)[positions]
    ours = pair.model(ids[None])[0, positions]
    error = float((theirs - ours).abs().max())
    nats = measure_divergence(theirs, alike)
    most_nats = MOST_NATS + 2 * measure_divergence(
        alike.to(dtype).float(), alike
    )  # GPT-2's logits, near -100, keep few digits
    if not (is_within_rounding(alike[:ROW], theirs[:ROW], dtype, OWN_ROUNDINGS) and nats <= most_nats):
        raise Refusal(
            f"in {name}, forward's logits are {error:.2g} from its own in float32, and its predictions {nats:.2g} nats "
            "a token, which is more than rounding: it overflows, or counts positions in too few bits. If it was "
            "trained in float32, export it before it is cast"
        )
    tolerance = compute_tolerance(alike, dtype, OWN_ROUNDINGS) + float((alike - ours)[:ROW].abs().max())
    early = float((theirs - ours)[:ROW].abs().max())
    notes = [f"your forward ran in float32 for that; in {name} it is within {early:.2g} (tolerance {tolerance:.2g})"]
    if len(theirs) > ROW:
        notes.append(f"on {ROW} tokens, and on {len(ids)} within {error:.2g} and {nats:.2g} nats a token")
    return replace(evidence, notes=evidence.notes + notes, own_error=error)


def check_padding_is_no_text(padding: list[int], tokenizer: Tokenizer) -> None:
    unbidden = attempt(tokenizer.encode_prompt, NEVER_IN_A_VOCABULARY) or tokenizer.encode_prompt("")
    for token in set(padding) & set(unbidden):
        raise ValueError(
            f"forward skips the id {token} as padding, but the tokenizer starts a text with it, or gives it to what it "
            "does not know, and the folder would read it: pass a tokenizer that does neither"
        )
    for token in set(padding) & set(tokenizer.vocab.values()) - tokenizer.special_ids:
        text = tokenizer.decode([token])
        if text.isspace() or (text.isprintable() and text != "\ufffd"):
            raise ValueError(
                f"forward skips the id {token} as padding, but the tokenizer gives it to the text {text!r}, which the "
                "folder would read. If no text holds that, name it <pad> in the tokenizer"
            )
