"""Train a TinyLM on a text file with the deeptool harness.

    python examples/train.py stories.txt run
    python -m export run/checkpoint.pt my-model

A line `<|endoftext|>` separates documents; a file without one is a single document.
"""

import argparse
import random
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deeptool
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.utils.data import DataLoader

from modeling_tinyllm import TinyLM

END, USER, ASSISTANT, END_OF_TURN = "<|endoftext|>", "<|user|>", "<|assistant|>", "<|eot|>"


def train_tokenizer(documents: list[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END, USER, ASSISTANT, END_OF_TURN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer


def as_chat(story: str) -> str:
    """The story as the answer to a request for its most-named character."""
    names = Counter(re.findall(r"(?<=[a-z] )[A-Z][a-z]+", story))
    topic = f" about {names.most_common(1)[0][0]}" if names else ""
    return f"{USER}Tell me a story{topic}.{END_OF_TURN}{ASSISTANT}{story}{END_OF_TURN}"


class Windows(deeptool.DataModule):
    """Windows of tokens. Every document opens one, as a prompt will; the first 2% validate."""

    def __init__(self, documents: list[list[int]], block_size: int, batch_size: int) -> None:
        super().__init__(batch_size=batch_size)
        ids: list[int] = []
        starts: list[int] = []
        for document in documents:
            starts += range(len(ids), len(ids) + max(1, len(document) - block_size // 4), block_size)
            ids += document
        tokens = torch.tensor(ids)
        windows = [tokens[start : start + block_size + 1] for start in starts]
        self.pairs = [(window[:-1], window[1:]) for window in windows if len(window) > block_size]
        if len(self.pairs) < 2:
            raise SystemExit(f"{len(ids)} tokens do not fill two windows: add text or lower --block-size")

    def get_dataloader(self, train: bool) -> DataLoader:
        held_out = max(1, len(self.pairs) // 50)
        pairs: Any = self.pairs[held_out:] if train else self.pairs[:held_out]
        return DataLoader(pairs, self.batch_size, shuffle=train)


class Muon(torch.optim.AdamW):
    """AdamW, except that groups marked `muon` step along their orthogonalised momentum.

    torch.optim.Muon computes in bfloat16, which most CPUs emulate slowly, and takes matrices only.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group.get("muon") else ():
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(orthogonalise(update), alpha=group["lr"] * 0.2 * max(weight.shape) ** 0.5)
                weight.grad = None  # AdamW passes over it
        super().step()


def orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """Bring the singular values near 1 with five Newton-Schulz steps."""
    if matrix.size(0) > matrix.size(1):
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


class Learner(TinyLM, deeptool.Module):
    """TinyLM as a harness module. The checkpoint records the arguments as `hparams`."""

    hparams: dict[str, Any]
    trainer: deeptool.Trainer
    save_hyperparameters: Callable[[], None]

    def __init__(self, vocab_size: int, d_model: int, n_head: int, n_layer: int, block_size: int,
                 dropout: float, lr: float) -> None:  # fmt: skip
        super().__init__(vocab_size, d_model, n_head, n_layer, 4 * d_model, block_size, dropout)
        self.save_hyperparameters()
        for layer in self.blocks.layers:  # dropout on the residual stream alone: the rest is slow on a CPU
            layer.self_attn.dropout = layer.dropout.p = 0.0
        with torch.no_grad():  # a short run learns sooner from larger embeddings, and positions that start as waves
            angles = torch.arange(block_size).outer(1000 ** -torch.linspace(0, 1, d_model))
            self.pos.weight.copy_(0.1 * (angles + torch.arange(d_model) * torch.pi / 2).sin())
            self.tok.weight.mul_(4)
            self.get_parameter("blocks.norm.weight").fill_(0.5)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.blocks.parameters() if p.dim() == 2], "muon": True},
            {"params": [self.tok.weight, self.pos.weight], "lr": 3 * self.hparams["lr"], "weight_decay": 0.02},
            {"params": [p for p in self.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = Muon(groups, lr=self.hparams["lr"], betas=(0.9, 0.98), weight_decay=0.1)
        steps = self.trainer.max_steps

        def warm_hold_decay(step: int) -> float:
            return min((step + 1) / (0.02 * steps), 1.0, (steps - step) / (0.7 * steps))

        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, warm_hold_decay)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("out", type=Path, help="a new folder for checkpoint.pt, best.pt and tokenizer.json")
    defaults = {"steps": 1800, "batch-size": 16, "lr": 3e-3, "dropout": 0.02, "vocab-size": 2048, "d-model": 192,
                "n-head": 6, "n-layer": 4, "block-size": 256, "chat-share": 0.15, "seed": 0}  # fmt: skip
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    args = parser.parse_args()
    if any(args.out.glob("*")):
        parser.error(f"{args.out} is not empty: choose a new folder")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    documents = [document.strip() for document in text.split(END) if document.strip()]
    tokenizer = train_tokenizer(documents, args.vocab_size)
    random.shuffle(documents)
    plain = len(documents) - int(len(documents) * args.chat_share)  # these come first, so that each ends with END
    texts = [END + story if n < plain else as_chat(story) for n, story in enumerate(documents)]
    data = Windows([tokenizer.encode(text).ids for text in texts], args.block_size, args.batch_size)
    args.out.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(args.out / "tokenizer.json"))

    model = Learner(
        tokenizer.get_vocab_size(), args.d_model, args.n_head, args.n_layer, args.block_size, args.dropout, args.lr
    )
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters, {len(data.pairs):,} windows")
    trainer = deeptool.Trainer(
        max_steps=args.steps, gradient_clip_val=1.0, plot=False, best_path=args.out / "best.pt",
        log_dir=args.out / "log", log_every_n_steps=10, val_every_n_steps=100,
    )  # fmt: skip
    trainer.fit(model, data)
    trainer.save_checkpoint(args.out / "checkpoint.pt")
    print(f"Next: python -m export {args.out / 'checkpoint.pt'} my-model")


if __name__ == "__main__":
    main()
