"""The model card. It is made from the config and the tokenizer alone, so no path or training setting can leak."""

import contextlib
import json
import re

from modeling_tinyllm import TinyLM, Tokenizer

HELP = "`python modeling_tinyllm.py --help` lists the command line's options."
NEEDS_TOKENIZERS = "A tokenizer of this kind also needs `pip install tokenizers`."
TOKEN_IDS = "This folder works on token ids. For text, add the `tokenizer.json` from training."
ADD_ON_NOTES = {
    "transformers": "In transformers, load the folder with `trust_remote_code=True`.",
    "onnx": "For more speed, `pip install onnx onnxruntime` and import TinyLM from `onnx_tinyllm`.",
}
NOTE = "|".join(map(re.escape, (HELP, NEEDS_TOKENIZERS, TOKEN_IDS, *ADD_ON_NOTES.values())))

NUMBER = r"[\d,]+"
PROMPT = r"""(?P<prompt>'[^'\n]*'|"[^"\n]*")"""

# The passages that export writes, as they look for any model. Whatever else a card holds, a person wrote.
PASSAGES = {
    "title": rf"# A TinyLM of {NUMBER} parameters",
    "shape": (
        rf"A GPT with \d+ layers of width \d+, \d+ attention heads, a vocabulary of {NUMBER} tokens "
        rf"and a window of {NUMBER}\."
        r"(?P<claims>( As exported, its logits were within \S+ of the trained model's\.)?"
        r"( That model skipped the id [\d, ]+ as padding, which this one reads as a token: leave it out\.)?)"
    ),
    "install": r"After `pip install torch [^`]+`, run this in the model's folder:",
    "example": (
        r"```python\n(import torch\n)?from modeling_tinyllm import TinyLM\n\n"
        r'model = TinyLM.from_pretrained\("."\)\n'
        rf"print\(model\.(complete\({PROMPT}\)|generate\(torch\.tensor\(\[\[0\]\]\), 20\))\)\n```"
    ),
    "notes": rf"(?:{NOTE})(?: (?:{NOTE}))*",
}


def example_prompt(tokenizer: Tokenizer, wanted: str) -> str:
    """A prompt that this tokenizer can spell."""
    with contextlib.suppress(ValueError):
        if (
            tokenizer.decode(tokenizer.encode(wanted), skip_special_tokens=True).strip().lower()
            == wanted.strip().lower()
        ):
            return wanted
    texts = [tokenizer.decode([i], skip_special_tokens=True) for i in sorted(tokenizer.vocab.values())[:1000]]
    return max(texts, key=lambda text: (text.isalpha(), bool(text.strip())))


def describe_proof(max_error: float, padding: list[int]) -> str:
    claims = f" As exported, its logits were within {max_error:.2g} of the trained model's."
    if ids := ", ".join(map(str, padding)):
        claims += f" That model skipped the id {ids} as padding, which this one reads as a token: leave it out."
    return claims


def passages(model: TinyLM, add_ons: list[str], claims: str, prompt: str) -> dict[str, str]:
    config = model.config
    if model.tokenizer:
        imports = ""
        call = f"model.complete({example_prompt(model.tokenizer, prompt)!r})"
        notes = [HELP, NEEDS_TOKENIZERS] if "tokenizers" in model.tokenizer.kind else [HELP]
    else:
        imports = "import torch\n"
        call = "model.generate(torch.tensor([[0]]), 20)"
        notes = [TOKEN_IDS]
    return {
        "title": f"# A TinyLM of {sum(p.numel() for p in model.parameters()):,} parameters",
        "shape": (
            f"A GPT with {config.n_layer} layers of width {config.d_model}, {config.n_head} attention heads, "
            f"a vocabulary of {config.vocab_size:,} tokens and a window of {config.block_size:,}.{claims}"
        ),
        "install": """After `pip install torch "safetensors[torch]"`, run this in the model's folder:""",
        "example": (
            f"```python\n{imports}from modeling_tinyllm import TinyLM\n\n"
            f'model = TinyLM.from_pretrained(".")\nprint({call})\n```'
        ),
        "notes": " ".join(notes + [ADD_ON_NOTES[name] for name in add_ons]),
    }


def with_metadata(card: str, key: str, value: str) -> str:
    """The card with one key set in its front matter."""
    found = re.match(r"---\n(.*?)^---$\n?", card, re.DOTALL | re.MULTILINE)
    front = re.sub(rf"^{key}:.*\n(?:[ -].*\n)*", "", found[1], flags=re.MULTILINE) if found else ""
    if found and f"\n{key}: {value}\n" in found[0]:
        return card
    return f"---\n{front}{key}: {value}\n---\n{card[found.end() :] if found else card}"


def model_card(model: TinyLM, license_id: str | None, add_ons: list[str], claims: str | None, old: str | None) -> str:
    """A new card, or the old one with export's own passages brought up to date. No `claims` keeps the old card's."""
    if claims is None:
        claims = found["claims"] if (found := re.search(PASSAGES["shape"], old or "")) else ""
    example = re.search(PASSAGES["example"], old or "")
    texts = passages(
        model, add_ons, claims, example["prompt"][1:-1] if example and example["prompt"] else "Once upon a time"
    )
    if old is None:
        card = "---\npipeline_tag: text-generation\ntags: [tinyllm]\n---\n" + "\n\n".join(texts.values()) + "\n"
    else:
        card = old
        for name, pattern in PASSAGES.items():
            card = re.sub(f"^{pattern}", texts[name].replace("\\", r"\\"), card, count=1, flags=re.MULTILINE)
    if "transformers" in add_ons and "\ntags: [tinyllm]\n" in card:
        card = with_metadata(card, "library_name", "transformers")
    if license_id:
        card = with_metadata(card, "license", json.dumps(license_id.lower()))
    return card
