"""Train a TinyLM on a text file with the deeptool harness.

    python examples/train.py stories.txt run
    tinyllm-export run/checkpoint.pt my-model

A line `<|endoftext|>` separates documents; a file without one is a single document.
For a model that chats, write conversations as <|user|>Hi<|eot|><|assistant|>Hello<|eot|>.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deeptool
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.utils.data import DataLoader

from modeling_tinyllm import TinyLM

END = "<|endoftext|>"
CHAT_MARKS = ["<|user|>", "<|assistant|>", "<|eot|>"]  # a model that has these is taken to chat


def read_documents(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None
    return [document.strip() for document in text.split(END) if document.strip()]


def train_tokenizer(documents: list[str], vocab_size: int, chats: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END, *CHAT_MARKS] if chats else [END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer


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


class Learner(TinyLM, deeptool.Module):
    """TinyLM as a harness module. The checkpoint records the arguments as `hparams`."""

    hparams: dict[str, Any]
    save_hyperparameters: Callable[[], None]

    def __init__(
        self,
        vocab_size: int,
        d_model: int,
        n_head: int,
        n_layer: int,
        block_size: int,
        dropout: float = 0.0,
        lr: float = 2e-3,
    ) -> None:
        super().__init__(vocab_size, d_model, n_head, n_layer, 4 * d_model, block_size, dropout)
        self.save_hyperparameters()

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["lr"])


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("out", type=Path, help="a new folder for checkpoint.pt, best.pt and tokenizer.json")
    sizes = {"vocab-size": 2048, "d-model": 192, "n-head": 6, "n-layer": 4, "block-size": 256}
    for name, default in {"steps": 1800, "batch-size": 16, "lr": 2e-3, "dropout": 0.0, "seed": 0, **sizes}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    return parser


def train(kind: type[Learner], tokenizer: Tokenizer, texts: list[str], args: argparse.Namespace) -> None:
    if any(args.out.glob("*")):
        raise SystemExit(f"{args.out} is not empty: choose a new folder")
    data = Windows([tokenizer.encode(text).ids for text in texts], args.block_size, args.batch_size)
    args.out.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(args.out / "tokenizer.json"))

    torch.manual_seed(args.seed)
    vocab_size = tokenizer.get_vocab_size()
    model = kind(vocab_size, args.d_model, args.n_head, args.n_layer, args.block_size, args.dropout, args.lr)
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters, {len(data.pairs):,} windows")
    trainer = deeptool.Trainer(
        max_steps=args.steps,
        gradient_clip_val=1.0,
        plot=False,
        best_path=args.out / "best.pt",
        log_dir=args.out / "log",
        log_every_n_steps=10,
        val_every_n_steps=100,
    )
    trainer.fit(model, data)
    trainer.save_checkpoint(args.out / "checkpoint.pt")
    print(f"Next: tinyllm-export {args.out / 'checkpoint.pt'} my-model")


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    documents = read_documents(args.text)
    chats = any(mark in document for document in documents for mark in CHAT_MARKS)
    tokenizer = train_tokenizer(documents, args.vocab_size, chats)
    random.Random(args.seed).shuffle(documents)
    train(Learner, tokenizer, [END + document for document in documents], args)


if __name__ == "__main__":
    main()
