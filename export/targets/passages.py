"""Export's own passages in a card. A marker gives each one's length and checksum, so an edit makes it the owner's."""

import re
import zlib

MARKER = re.compile(r"<!-- tinyllm-export: (\w+) (\d+) ([0-9a-f]{8}) -->\n")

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
        r"print\(model\.(complete\('Once upon a time'\)|generate\(torch\.tensor\(\[\[0\]\]\), 20\))\)\n```"
    ),
    "notes": rf"(?:{NOTES})(?: (?:{NOTES}))*",
}


def mark_passage(name: str, text: str) -> str:
    return f"<!-- tinyllm-export: {name} {len(text)} {zlib.crc32(text.encode()):08x} -->\n{text}"


def refresh_passages(card: str, passages: dict[str, str]) -> str:
    """The card with new texts for those of these passages that nobody has edited."""
    if not MARKER.search(card):
        card = add_markers(card)
    for marker in reversed(list(MARKER.finditer(card))):
        name = marker[1]
        end = marker.end() + int(marker[2])
        if name in passages and card[marker.start() : end] == mark_passage(name, card[marker.end() : end]):
            card = card[: marker.start()] + mark_passage(name, passages[name]) + card[end:]
    return card


def add_markers(card: str) -> str:
    for name, pattern in UNMARKED.items():
        if found := re.search(f"^{pattern}", card, re.MULTILINE):
            proof = found.groupdict().get("proof")
            marked = mark_passage(name, found[0].removesuffix(proof or ""))
            if proof is not None:
                marked += "\n\n" + mark_passage("proof", proof.strip())
            card = card[: found.start()] + marked + card[found.end() :]
    return card
