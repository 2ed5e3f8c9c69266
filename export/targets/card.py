"""The model card. It is made from the config and the tokenizer alone, so no path or training setting can leak."""

import json
import re
from pathlib import Path

from modeling_tinyllm import TinyLM, Tokenizer, read_text

from ..proof import Proof
from ..report import Facts
from .destination import CARD, Destination
from .passages import PROMPT, add_markers, mark_passage, refresh_passages
from .target import Target

FRONT_MATTER = "---\npipeline_tag: text-generation\ntags: [tinyllm]\n---\n"


def write_card(
    stage: Path, destination: Destination, model: TinyLM, targets: list[Target], proof: Proof, license_id: str | None
) -> Facts:
    """A new card, or the folder's with export's own passages brought up to date."""
    path = destination.folder / CARD
    old = read_text(path) if path.is_file() and path.stat().st_size else None
    passages = make_passages(model, [target.note for target in targets if target.note], proof.claim)
    edited: list[str] = []
    if old is None:
        card = FRONT_MATTER + "\n\n".join(mark_passage(name, text) for name, text in passages.items()) + "\n"
    else:
        if destination.is_the_source():  # what was proved of these weights still holds
            del passages["proof"]
        marked = add_markers(old, lambda prompt: bool(model.tokenizer and can_spell(model.tokenizer, prompt)))
        card, edited = refresh_passages(marked, passages)
    for target in targets:
        if target.library and "\ntags: [tinyllm]\n" in card:
            card = set_metadata(card, "library_name", target.library)
    if license_id:
        card = set_metadata(card, "license", json.dumps(license_id.lower()))
    if card != old:
        (stage / CARD).write_text(card, "utf-8")
    return {"card": f"keeps these passages as you edited them, so check them: {', '.join(edited)}"} if edited else {}


def make_passages(model: TinyLM, add_on_notes: list[str], claim: str) -> dict[str, str]:
    config = model.config
    if model.tokenizer:
        imports = ""
        call = f"model.complete({choose_prompt(model.tokenizer)!r})"
        notes = ["`python modeling_tinyllm.py --help` lists the command line's options."]
        if model.tokenizer.kind not in ("bytes", "characters"):
            notes.append("A tokenizer of this kind also needs `pip install tokenizers`.")
    else:
        imports = "import torch\n"
        call = "model.generate(torch.tensor([[0]]), 20)"
        notes = ["This folder works on token ids. For text, add the `tokenizer.json` from training."]
    return {
        "title": f"# A TinyLM of {sum(p.numel() for p in model.parameters()):,} parameters",
        "shape": (
            f"A GPT with {config.n_layer} layers of width {config.d_model}, {config.n_head} attention heads, "
            f"a vocabulary of {config.vocab_size:,} tokens and a window of {config.block_size:,}."
        ),
        "proof": claim,
        "install": """After `pip install torch "safetensors[torch]"`, run this in the model's folder:""",
        "example": (
            f"```python\n{imports}from modeling_tinyllm import TinyLM\n\n"
            f'model = TinyLM.from_pretrained(".")\nprint({call})\n```'
        ),
        "notes": " ".join(notes + add_on_notes),
    }


def can_spell(tokenizer: Tokenizer, text: str) -> bool:
    try:
        spelled = tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)
    except ValueError:
        return False
    return spelled.strip().lower() == text.strip().lower()


def choose_prompt(tokenizer: Tokenizer) -> str:
    if can_spell(tokenizer, PROMPT):
        return PROMPT
    texts = [tokenizer.decode([i], skip_special_tokens=True) for i in sorted(tokenizer.vocab.values())[:1000]]
    return max(texts, key=lambda text: (text.isalpha(), bool(text.strip())))


def set_metadata(card: str, key: str, value: str) -> str:
    """The card with one key set in its front matter."""
    found = re.match(r"---\n(.*?)^---$\n?", card, re.DOTALL | re.MULTILINE)
    front = re.sub(rf"^{key}:.*\n(?:[ -].*\n)*", "", found[1], flags=re.MULTILINE) if found else ""
    if found and f"\n{key}: {value}\n" in found[0]:
        return card
    return f"---\n{front}{key}: {value}\n---\n{card[found.end() :] if found else card}"
