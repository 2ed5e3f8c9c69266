"""The model card. It is made from the model and its licence alone, so no path or training setting can leak."""

import os
import shutil
from pathlib import Path

from modeling_tinyllm import TinyLM, read_text

from ..front_matter import read_metadata, set_metadata
from ..licenses import KEYS, License
from ..proof import Proof
from ..report import Facts
from ..summary import describe_parts, describe_size
from .destination import CARD, Destination
from .example import can_spell
from .passages import add_markers, mark_passage, refresh_passages
from .target import Target

FRONT_MATTER = "---\npipeline_tag: text-generation\ntags: [tinyllm]\n---\n"


def write_card(
    stage: Path, destination: Destination, model: TinyLM, targets: list[Target], proof: Proof, terms: License
) -> Facts:
    """A new card, or the folder's with export's own passages brought up to date."""
    if not (own := targets[0].make_passages(model)):
        return {}
    passages = {"title": own["title"], "shape": describe_shape(model), "proof": proof.claim} | own
    passages["notes"] = " ".join([own["notes"], *(target.note for target in targets if target.note)])
    path = destination.folder / CARD
    old = read_text(path) if path.is_file() and path.stat().st_size else None
    edited: list[str] = []
    if old is None:
        card = FRONT_MATTER + "\n\n".join(mark_passage(name, text) for name, text in passages.items()) + "\n"
    else:
        if destination.is_the_source():  # what was proved of these weights still holds
            del passages["proof"]
        marked = add_markers(old, lambda prompt: bool(model.tokenizer and can_spell(model.tokenizer, prompt)))
        card, edited = refresh_passages(marked, passages)
    for target in targets if "\ntags: [tinyllm]\n" in card else ():
        for key, value in target.metadata.items():
            card = set_metadata(card, key, value)
    card, facts = add_license(card, terms, stage, destination)
    if card != old:
        (stage / CARD).write_text(card, "utf-8")
    if edited:
        facts["card"] = f"keeps these passages as you edited them, so check them: {', '.join(edited)}"
    return facts


def describe_shape(model: TinyLM) -> str:
    lines = [f"A GPT with {describe_size(model.config)}. The window is how many tokens it reads at a time.", ""]
    parts = describe_parts(model.config) | ({"tokenizer": str(model.tokenizer)} if model.tokenizer else {})
    return "\n".join([*lines, *(f"- {part[0].upper()}{part[1:]}: {text}" for part, text in parts.items())])


def add_license(card: str, terms: License, stage: Path, destination: Destination) -> tuple[str, Facts]:
    """A source's licence replaces neither a card's own nor any file."""
    own = License(read_metadata(card)).identifier
    if not terms.identifier or (own == terms.identifier and not terms.files):
        return card, {}
    if own not in ("", terms.identifier) and not destination.options.license:
        return card, {"licence": f"the card keeps {own}, but the source's is {terms.identifier}"}
    for key in KEYS if own != terms.identifier else ():
        card = set_metadata(card, key, terms.metadata.get(key))
    for path in terms.files:
        if not os.path.lexists(destination.folder / path.name):
            shutil.copyfile(path, stage / path.name)
    return card, {"licence": terms.identifier + ("" if destination.options.license else ", from the source's card")}
