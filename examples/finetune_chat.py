"""Fine-tune a model on conversations, learning only the replies.

python examples/finetune_chat.py my-model chats.jsonl my-tuned-model

Each line of the file is {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from modeling_tinyllm import TinyLM

SKIP = -100  # a target that the loss leaves out
BATCH = 8


def read_examples(model: TinyLM, path: Path) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Inputs and targets for each conversation, cut at the window."""
    examples = []
    for line in filter(str.strip, path.read_text(encoding="utf-8-sig").split("\n")):
        ids, is_reply = (
            torch.tensor(x[: model.block_size + 1]) for x in model.encode_chat(json.loads(line)["messages"])
        )
        if is_reply.any():
            examples.append((ids[:-1], ids.where(is_reply, SKIP)[1:]))
    if not examples:
        raise SystemExit(f"{path} holds no reply that starts within the model's window")
    return examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a model folder or a Hub id")
    parser.add_argument("chats", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=3e-4)
    args = parser.parse_args()
    if any(args.out.glob("*")):
        parser.error(f"{args.out} is not empty: choose a new folder")

    model = TinyLM.from_pretrained(args.model).train()
    examples = read_examples(model, args.chats)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    for epoch in range(1, args.epochs + 1):
        random.shuffle(examples)
        for start in range(0, len(examples), BATCH):
            batch = examples[start : start + BATCH]
            inputs = pad_sequence([ids for ids, _ in batch], batch_first=True)
            targets = pad_sequence([targets for _, targets in batch], batch_first=True, padding_value=SKIP)
            loss = model.loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
