"""A first GPT: learn a text a character at a time.

python examples/minigpt.py dialogs.txt my-minigpt
python my-minigpt/modeling_tinyllm.py "고객: "
"""

import argparse
from pathlib import Path

import torch

from modeling_tinyllm import TinyLM, Tokenizer

WINDOW = 64
BATCH = 32


def train(model: TinyLM, ids: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    windows = ids.unfold(0, WINDOW + 1, 1)  # every run of 65 characters: 64 to read, and the same 64 moved on by one
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = model.loss(model(batch[:, :-1]), batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 100 == 0:
            print(f"step {step}/{steps}: loss {loss.item():.3f}", flush=True)


def lesson(args: argparse.Namespace) -> None:
    text = args.text.read_text(encoding="utf-8-sig")
    if len(text) <= WINDOW:
        raise ValueError(f"{args.text} has {len(text)} characters: give more than {WINDOW}")
    if args.out.is_file() or any(args.out.glob("*")):
        raise ValueError(f"{args.out} is in use: choose a new folder")
    tokenizer = Tokenizer.from_text(text)
    prompt = args.prompt or ("고객: " if "고객: " in text else text[:4])

    torch.manual_seed(42)
    model = TinyLM(
        tokenizer.vocab_size,
        d_model=64,
        n_head=4,
        n_layer=2,
        d_ff=256,
        block_size=WINDOW,
        activation="relu",
        final_norm="layernorm",
        tie_word_embeddings=False,
        head_bias=True,
    )
    model.tokenizer = tokenizer
    print(f"{tokenizer.vocab_size} characters, {sum(p.numel() for p in model.parameters()):,} parameters")

    def sample(title: str) -> None:
        print(f"\n{title}:\n{prompt}{model.complete(prompt, 80, temperature=1.0, top_k=None, seed=1)}\n")

    sample("Before training")
    train(model, torch.tensor(tokenizer.encode(text)), args.steps)
    sample("After training")
    model.save_pretrained(args.out)
    print(f"Saved to {args.out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("out", type=Path, help="a new folder for the model")
    parser.add_argument("--steps", type=int, default=1000, help="default: 1000")
    parser.add_argument("--prompt", help='default: "고객: " if the text has it, else the text\'s start')
    try:
        lesson(parser.parse_args())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
