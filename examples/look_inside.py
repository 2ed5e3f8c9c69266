"""Draw what a model expects after a prompt, and where each of its attention heads looks.

python examples/look_inside.py my-model "Once upon a time, there was a" inside.html

The drawing is a page for any browser, which has the fonts for every language.
"""

import argparse
import html
import math
import unicodedata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modeling_tinyllm import TinyLM, Tokenizer

LONGEST = 48  # tokens: more make the squares too many to read
STYLE = """<style>
body { font: 15px system-ui; margin: 2em }
th { font-weight: normal; text-align: right; white-space: pre; padding-right: 4px }
.head { display: inline-table; border-spacing: 1px; margin: 0 2em 1em 0; font-size: 12px }
.head td { min-width: 15px; padding: 0 }
tfoot th { writing-mode: vertical-rl; text-align: left; padding: 4px 0 }
meter { width: 20em }
</style>"""


class Watcher(torch.overrides.TorchFunctionMode):
    """Torch's attention does not return its weights, so this works them out from the queries and keys that it gets."""

    def __init__(self) -> None:
        self.layers: list[Tensor] = []  # each (head, token that looks, token that is looked at)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            queries, keys = args[0][0], args[1][0]
            scores = queries @ keys.mT / math.sqrt(queries.size(-1))
            future = torch.ones_like(scores, dtype=torch.bool).triu(1)
            self.layers.append(scores.masked_fill(future, -math.inf).softmax(-1))
        return function(*args, **kwargs or {})


@torch.no_grad()
def look_inside(model: TinyLM, ids: list[int]) -> tuple[Tensor, list[Tensor]]:
    """Each token's probability of coming next, and each layer's attention."""
    with Watcher() as watcher:
        model.generate(torch.tensor([ids]), 1)
    return model(torch.tensor([ids]))[0, -1].softmax(-1), watcher.layers


def make_label(tokenizer: Tokenizer, before: list[int], token: int) -> str:
    """The text that a token adds, with its spaces shown. Where that is only a part of a character, it is "…"."""
    old, new = (tokenizer.decode(ids).rstrip("\ufffd") for ids in (before, [*before, token]))
    return html.escape(new.removeprefix(old).replace(" ", "·").replace("\n", "⏎") or "…")


def draw_head(title: str, weights: Tensor, labels: list[str]) -> str:
    rows = ""
    for n, (label, row) in enumerate(zip(labels, weights.tolist(), strict=True)):
        rows += f"<tr><th>{label}"
        for weight in row[: n + 1]:
            rows += f'<td title="{weight:.0%}" style="background: rgb(0 70 200 / {weight:.2f})">'
    columns = "".join(f"<th>{label}" for label in labels)
    return f'<table class="head"><caption>{title}</caption>{rows}<tfoot><tr><th>{columns}</table>\n'


def draw_page(model: TinyLM, prompt: str) -> str:
    if not (tokenizer := model.tokenizer):
        raise ValueError("this model has no tokenizer: put its tokenizer.json in its folder")
    prompt = unicodedata.normalize("NFC", prompt)
    ids = tokenizer.encode_prompt(prompt)
    most = min(LONGEST, model.block_size)
    if 0 < len(ids) <= most:  # as `complete` reads it: a last space may belong to the next word
        ids = ids[: model.complete(prompt, 0, details=True).prompt_tokens]
    if not 2 <= len(ids) <= most:
        raise ValueError(f"a prompt needs from 2 to {most} tokens, and this one has {len(ids)}")
    chances, layers = look_inside(model, ids)

    page = f'<!doctype html><meta charset="utf-8"><title>Inside a small GPT</title>{STYLE}\n'
    page += f"<h1>{html.escape(prompt)}</h1><h2>What comes next</h2><table>\n"
    for token in sorted(tokenizer.vocab.values(), key=chances.tolist().__getitem__, reverse=True)[:10]:
        label = make_label(tokenizer, ids, token)
        page += f'<tr><th>{label}<td><meter value="{chances[token]:.4f}"></meter> {chances[token]:.1%}\n'
    page += "</table><h2>Attention</h2><p>Each row is a token. The darker a square, the more it looks at that column's."
    labels = [make_label(tokenizer, ids[:n], token) for n, token in enumerate(ids)]
    for layer, heads in enumerate(layers, 1):
        page += f"<h3>Layer {layer}</h3>\n"
        page += "".join(draw_head(f"Head {head}", weights, labels) for head, weights in enumerate(heads, 1))
    return page


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a model folder or a Hub id")
    parser.add_argument("prompt")
    parser.add_argument(
        "out", type=Path, nargs="?", default=Path("inside.html"), help="a new file (default: inside.html)"
    )
    args = parser.parse_args()
    try:
        if args.out.exists() and STYLE not in args.out.read_text("utf-8", "replace"):
            raise ValueError(f"{args.out} exists, and is no earlier drawing: choose another name")
        args.out.write_text(draw_page(TinyLM.from_pretrained(args.model), args.prompt), "utf-8")
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"Open {args.out} in a browser")
