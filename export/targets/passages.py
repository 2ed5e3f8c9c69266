"""Export's own passages in a card.

A marker gives each one's length and checksum, so an edit makes it the owner's. Whitespace counts for neither, as
formatters change it.
"""

import re
import zlib
from collections.abc import Callable

MARKER = re.compile(r"<!-- tinyllm-export: (\w+) (\d{1,5}) ([0-9a-f]{8}) -->")
PROMPT = "Once upon a time"

# Cards from before there were markers: each passage as it looked for any model.
NOTES = (
    r"`python modeling_tinyllm\.py --help` lists the command line's options\."
    r"|A tokenizer of this kind also needs `pip install tokenizers`\."
    r"|This folder works on token ids\. For text, add the `tokenizer\.json` from training\."
    r"|In transformers, load the folder with `trust_remote_code=True`\."
    r"|For more speed, `pip install onnx onnxruntime` and import TinyLM from `onnx_tinyllm`\."
)
UNMARKED = {
    "title": r"# A TinyLM of [\d,]+ parameters",
    "shape": (
        r"A GPT with \d+ layers of width \d+, \d+ attention heads, a vocabulary of [\d,]+ tokens "
        r"and a window of [\d,]+\."
        r"(?P<proof>( As exported, its logits were within \S+ of the trained model's\.)?"
        r"( That model skipped the id [\d, ]+ as padding, which this one reads as a token: leave it out\.)?)"
    ),
    "install": r"After `pip install torch [^`]+`, run this in the model's folder:",
    "example": (
        r"```python\n(import torch\n)?from modeling_tinyllm import TinyLM\n\n"
        r'model = TinyLM.from_pretrained\("."\)\n'
        r"""print\(model\.(complete\(['"](?P<prompt>.*)['"]\)|generate\(torch\.tensor\(\[\[0\]\]\), 20\))\)\n```"""
    ),
    "notes": rf"(?:{NOTES})(?: (?:{NOTES}))*",
}


def mark_passage(name: str, text: str) -> str:
    letters = "".join(text.split())
    return f"<!-- tinyllm-export: {name} {len(letters)} {zlib.crc32(letters.encode()):08x} -->\n{text}".rstrip()


def refresh_passages(card: str, passages: dict[str, str]) -> tuple[str, list[str]]:
    """The card with new texts for these passages, and the names of those that stay because they have been edited."""
    edited = []
    for marker in reversed(list(MARKER.finditer(card))):
        name, length = marker[1], int(marker[2])
        if name not in passages:
            continue
        old = re.compile(rf"(?:\s*\S){{{length}}}").match(card, marker.end())
        if not old or not mark_passage(name, old[0]).startswith(marker[0]):
            edited.append(name)
            continue
        gap = "\n" if passages[name] and not length else ""  # before whatever followed the bare marker
        card = card[: marker.start()] + mark_passage(name, passages[name]) + gap + card[old.end() :]
    return card, edited[::-1]


def add_markers(card: str, is_spelled: Callable[[str], bool]) -> str:
    """For a card from before there were any. A prompt in its example is the owner's, while the model can spell it."""
    for name, pattern in () if MARKER.search(card) else UNMARKED.items():
        if not (found := re.search(f"^{pattern}", card, re.MULTILINE)):
            continue
        prompt = found.groupdict().get("prompt")
        if prompt and prompt != PROMPT and is_spelled(prompt):
            continue
        proof = found.groupdict().get("proof")
        marked = mark_passage(name, found[0].removesuffix(proof or ""))
        if proof is not None:
            marked += "\n\n" + mark_passage("proof", proof.strip())
        rest = card[found.end() :]
        card = card[: found.start()] + marked + ("\n" + rest.lstrip(" ") if proof == "" and rest[:1] == " " else rest)
    return card
