"""A first GPT: learn a text a character at a time.

python examples/minigpt.py dialogs.txt my-minigpt
python my-minigpt/modeling_tinyllm.py --chat

A text of lines such as "고객: …" and "상담원: …" gives a model that chats. Any other text gives one that continues it.
"""

import argparse
from pathlib import Path

import torch

from modeling_tinyllm import TinyLM, Tokenizer

WINDOW = 64
BATCH = 32
CHAT_TEMPLATE = """\
{% for message in messages %}
{% if message.role == 'user' %}
고객: {{ message.content | trim }}
{% else %}
상담원: {{ message.content | trim }}

{% endif %}
{% endfor %}
{% if add_generation_prompt %}상담원: {% endif %}"""


def windows(ids: torch.Tensor, step: int) -> torch.Tensor:
    """Runs of 65 characters: 64 to read, and the same 64 moved on by one to predict."""
    return ids.unfold(0, WINDOW + 1, step)


def loss_on(model: TinyLM, batch: torch.Tensor) -> torch.Tensor:
    return model.loss(model(batch[:, :-1]), batch[:, 1:])


def train(model: TinyLM, ids: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    training = windows(ids[: len(ids) * 9 // 10], 1)
    validation = windows(ids[len(ids) * 9 // 10 :], WINDOW)[:256]  # text that it never learns from
    for step in range(1, steps + 1):
        loss = loss_on(model, training[torch.randint(len(training), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps) or step % 100 == 0:
            with torch.no_grad():
                print(f"step {step}/{steps}: loss {loss:.3f}, validation {loss_on(model, validation):.3f}", flush=True)


def lesson(args: argparse.Namespace) -> None:
    text = args.text.read_text(encoding="utf-8-sig")
    if len(text) <= 11 * WINDOW:
        raise ValueError(f"{args.text} has {len(text)} characters: give more than {11 * WINDOW}")
    if args.out.is_file() or any(args.out.glob("*")):
        raise ValueError(f"{args.out} is in use: choose a new folder")
    tokenizer = Tokenizer.from_text(text)
    if "고객: " in text and "상담원: " in text:
        tokenizer.chat_template = CHAT_TEMPLATE
    prompt = args.prompt or ("고객: " if tokenizer.chat_template else text[:4])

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
