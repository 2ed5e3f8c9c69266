"""The model card. It is made from the model alone, so no path or training setting can leak."""

import json
import re
from pathlib import Path

from modeling_tinyllm import TinyLM, read_text

from ..proof import Proof
from ..report import Facts
from .destination import CARD, Destination
from .passages import add_markers, mark_passage, refresh_passages
from .target import Target
from .text import can_spell

FRONT_MATTER = "---\npipeline_tag: text-generation\ntags: [tinyllm]\n---\n"


def write_card(
    stage: Path, destination: Destination, model: TinyLM, targets: list[Target], proof: Proof, license_id: str | None
) -> Facts:
    """A new card, or the folder's with export's own passages brought up to date."""
    if not (own := targets[0].make_passages(model)):
        return {}
    passages = {"title": own["title"], "shape": describe_model(model), "proof": proof.claim} | own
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
    if license_id:
        card = set_metadata(card, "license", json.dumps(license_id.lower()))
    if card != old:
        (stage / CARD).write_text(card, "utf-8")
    return {"card": f"keeps these passages as you edited them, so check them: {', '.join(edited)}"} if edited else {}


def describe_model(model: TinyLM) -> str:
    config = model.config
    return (
        f"A GPT with {config.n_layer} layers of width {config.d_model}, {config.n_head} attention heads, "
        f"a vocabulary of {config.vocab_size:,} tokens and a window of {config.block_size:,}."
    )


def set_metadata(card: str, key: str, value: str) -> str:
    """The card with one key set in its front matter."""
    found = re.match(r"---\n(.*?)^---$\n?", card, re.DOTALL | re.MULTILINE)
    front = re.sub(rf"^{key}:.*\n(?:[ -].*\n)*", "", found[1], flags=re.MULTILINE) if found else ""
    if found and f"\n{key}: {value}\n" in found[0]:
        return card
    return f"---\n{front}{key}: {value}\n---\n{card[found.end() :] if found else card}"
