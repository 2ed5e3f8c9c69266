"""The model card. It is made from the config and the tokenizer alone, so no path or training setting can leak."""

import contextlib
import json
import re

from modeling_tinyllm import ASSISTANT, END_OF_TURN, MODEL_FILE, TOKENIZER, USER, TinyLM, Tokenizer


def check_license(license_id: str | None) -> None:
    if license_id is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.+_-]*", license_id):
        raise ValueError(f"--license takes an identifier such as mit or apache-2.0, not {license_id!r}")


def can_chat(tokenizer: Tokenizer) -> bool:
    return {USER, ASSISTANT, END_OF_TURN} <= tokenizer.vocab.keys()


def example_prompt(tokenizer: Tokenizer) -> str:
    """A prompt that this tokenizer can spell."""
    story = "Once upon a time"
    with contextlib.suppress(ValueError):
        if tokenizer.decode(tokenizer.encode(story), skip_special_tokens=True).strip().lower() == story.lower():
            return story
    texts = [tokenizer.decode([i], skip_special_tokens=True) for i in sorted(tokenizer.vocab.values())[:1000]]
    return max(texts, key=lambda text: (text.isalpha(), bool(text.strip())))


def model_card(model: TinyLM, license_id: str | None, transformers: bool) -> str:
    config, tokenizer = model.config, model.tokenizer
    front = ["pipeline_tag: text-generation", "tags: [tinyllm]"]
    front += ["library_name: transformers"] if transformers else []
    front += [f"license: {json.dumps(license_id.lower())}"] if license_id else []
    if tokenizer:
        imports, call = "", f"model.complete({example_prompt(tokenizer)!r})"
        notes = [f"`python {MODEL_FILE} --help` lists the command line's options."]
        notes += ["A tokenizer of this kind also needs `pip install tokenizers`."] * ("tokenizers" in tokenizer.kind)
    else:
        imports, call = "import torch\n", "model.generate(torch.tensor([[0]]), 20)"
        notes = [f"This folder works on token ids. For text, add the `{TOKENIZER}` from training."]
    notes += ["In transformers, load the folder with `trust_remote_code=True`."] * transformers
    front_matter, closing = "\n".join(front), " ".join(notes)
    return f"""---
{front_matter}
---
# A TinyLM of {sum(p.numel() for p in model.parameters()):,} parameters

A GPT with {config.n_layer} layers of width {config.d_model}, {config.n_head} attention heads, a vocabulary of \
{config.vocab_size:,} tokens and a window of {config.block_size:,}.

After `pip install torch safetensors`, run this in the model's folder:

```python
{imports}from modeling_tinyllm import TinyLM

model = TinyLM.from_pretrained(".")
print({call})
```

{closing}
"""
