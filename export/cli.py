"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from modeling_tinyllm import ACTIVATIONS, MOST_PADDING, __version__, run_command

from .write import export


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tinyllm-export", description="Turn a training checkpoint into a model folder.")
    add, tokenizer = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a .pt, .ckpt or .safetensors file, or a GPT-2 folder")
    add("out", type=Path, metavar="OUT", help="the folder to write")
    tokenizer("--tokenizer", type=Path, metavar="FILE", help="a tokenizer.json (default: in or beside the checkpoint)")
    tokenizer("--chars", type=Path, metavar="TEXTFILE", help="the training text of a character-level model")
    tokenizer("--no-tokenizer", action="store_true", help="write a folder for token ids")
    add("--n-head", type=int, metavar="N", help="the head count, if the checkpoint does not record it")
    add("--sample-text", type=Path, metavar="FILE", help="measure or confirm the head count on this text")
    add("--activation", choices=ACTIVATIONS, help="the activation, if the checkpoint does not record it")
    add("--weights", metavar="NAME", help="which of several sets of weights to take, such as ema")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="the precision on disk")
    add("--eos-token", metavar="TEXT", help="the token that ends a text, if it has an unusual name")
    add("--allow-padding", action="store_true", help=f"accept an embedding over {MOST_PADDING} rows too long")
    add("--license", metavar="ID", help="the model card's licence, such as mit")
    add("--transformers", action="store_true", help="add the files that transformers needs")
    add("--trust-checkpoint", action="store_true", help="open a pickled checkpoint on a torch older than 2.10")
    add("--force", action="store_true", help="replace the model's files in OUT; a README.md is kept")
    add("--version", action="version", version=__version__)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = argument_parser().parse_args(argv)
    return run_command(lambda: export(options))
