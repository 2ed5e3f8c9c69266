"""Find or rebuild the tokenizer that a checkpoint was trained with."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modeling_tinyllm import Tokenizer, check_fit, read_text

from ..options import Options, name_option, name_tokenizer_options
from .kinds import convert_tokenizer, find_in_folder, from_symbols
from .nanochat import add_nanochat_format

if TYPE_CHECKING:
    from ..checkpoint.files import Checkpoint

Candidates = dict[str, Tokenizer | None]  # by where each is from
OWN = "the model"
GPT2_ROWS = (50257, 50304)


def find_checkpoints_tokenizer(options: Options, rows: int, checkpoint: "Checkpoint") -> tuple[Tokenizer | None, str]:
    """The tokenizer and a line about it. It comes from the user, else the checkpoint, else the checkpoint's folder."""
    if options.no_tokenizer:
        return choose_tokenizer({}, options, rows)
    found = list_stated_tokenizers(options, rows) | list_held_tokenizers(checkpoint.vocabularies, rows)
    if not found and checkpoint.own_tokenizer:
        found = {OWN: checkpoint.own_tokenizer()}
    elif not found:
        folder = checkpoint.files[0].absolute().parent
        found = {"beside the checkpoint": find_in_folder(folder)}
        nanochats = folder.parent.parent / "tokenizer/tokenizer.pkl"
        if not any(found.values()) and folder.parent.name.endswith("_checkpoints") and nanochats.is_file():
            found = {"nanochat's tokenizer folder": convert_tokenizer(nanochats, rows)}
    return choose_tokenizer(found, options, rows)


def find_modules_tokenizer(options: Options, rows: int, model: Any) -> tuple[Tokenizer | None, str]:
    """The user's, else a TinyLM's own."""
    found = list_stated_tokenizers(options, rows)
    if not found and not options.no_tokenizer and hasattr(getattr(model, "tokenizer", None), "encode_prompt"):
        found = {OWN: convert_tokenizer(model.tokenizer, rows)}
    return choose_tokenizer(found, options, rows)


def list_stated_tokenizers(options: Options, rows: int) -> Candidates:
    if options.tokenizer is not None:
        return {name_option("tokenizer"): convert_tokenizer(options.tokenizer, rows, options.allow_padding)}
    return {} if options.chars is None else {name_option("chars"): from_lesson_text(Path(options.chars), rows)}


def choose_tokenizer(found: Candidates, options: Options, rows: int) -> tuple[Tokenizer | None, str]:
    """The first, if the others agree with it and it fits the embedding."""
    source, tokenizer = next(iter(found.items()), ("", None))
    if tokenizer is None:
        advice = name_tokenizer_options()
        if rows in GPT2_ROWS:
            advice = f"{name_option('tokenizer', 'gpt2')}, which {rows:,} rows suggest"
        return None, f"none, so the folder takes token ids. For text, pass {advice}, or add a tokenizer.json"
    for other, rival in found.items():
        if rival and any(tokenizer.vocab.get(token) != i for token, i in rival.vocab.items()):
            raise ValueError(f"the vocabulary from {source} differs from the one from {other}")
    try:
        check_fit(tokenizer, rows, presumed=not options.allow_padding and source != OWN)
    except ValueError as error:
        ways_out = name_option("no_tokenizer", True)
        if tokenizer.vocab_size < rows:
            ways_out = f"{name_option('allow_padding', True)} or {ways_out}"
        raise ValueError(f"{source}: {error}, or pass {ways_out}") from None
    if source != OWN:
        tokenizer = add_nanochat_format(tokenizer)
    is_given = source in map(name_option, ("tokenizer", "chars"))
    origin = "as you gave it" if is_given else f"from {source}"
    return tokenizer, f"{tokenizer}, {origin}"


def from_lesson_text(path: Path, rows: int) -> Tokenizer:
    """sorted(set(text)), read as the MiniGPT lesson reads it. The lesson counts a BOM, so the size settles that."""
    text = read_text(path, "utf-8")
    readings = [Tokenizer.from_text(reading) for reading in (text.removeprefix("\ufeff"), text)]
    for tokenizer in readings:
        if tokenizer.vocab_size == rows:
            return tokenizer
    sizes = f"{path} has {readings[0].vocab_size} different characters, but the checkpoint has {rows}"
    raise ValueError(f"{sizes}: pass the very text that it was trained on")


def list_held_tokenizers(held: dict[str, Any], rows: int) -> Candidates:
    """The checkpoint's character vocabularies that are sure to give the ids of training."""
    tables = {where: value for where, value in held.items() if isinstance(value, dict)}
    found: Candidates = {}
    for where, value in (tables or held).items():  # a list of characters may have been shifted to make the table
        with contextlib.suppress(TypeError, ValueError):
            if (tokenizer := from_symbols(value)).vocab_size == rows or tables:
                found[where] = tokenizer
    return found
