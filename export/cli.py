"""The command line: a flag for each keyword of `export`."""

import argparse
import re
from collections.abc import Sequence

from modeling_tinyllm import ACTIVATIONS, __version__, run_command

from .options import DTYPES, SCALES, Options
from .pipeline import export

KEYWORD = re.compile(rf"(?<![\w(.])({'|'.join(Options.__dataclass_fields__)})=(True|(?=\w))?")


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tinyllm-export", description="Turn a training checkpoint into a model folder.")
    add = parser.add_argument
    tokenizer = parser.add_mutually_exclusive_group().add_argument
    add("source", metavar="CHECKPOINT", help="a .pt, .ckpt or .safetensors file, a model's folder or a Hub id")
    add("out", metavar="OUT", help="the folder to write")
    tokenizer("--tokenizer", metavar="NAME", help="a file, a folder, bytes, or a Hub name such as gpt2")
    tokenizer("--chars", metavar="TEXTFILE", help="the training text of a character-level model")
    tokenizer("--no-tokenizer", action="store_true", help="write a folder for token ids")
    add("--n-head", type=int, metavar="N", help="the head count, if the checkpoint does not record it")
    add("--activation", choices=ACTIVATIONS, help="the activation, if the checkpoint does not record it")
    add("--attention-scale", choices=SCALES, help="whose root divides the scores, for the layout of Karpathy's video")
    add("--sample-text", metavar="FILE", help="measure or confirm what the tensors do not show, on this text")
    add("--weights", metavar="NAME", help="which of several sets of weights to take, such as ema")
    add("--dtype", choices=DTYPES, default="float32", help="the precision on disk")
    add("--eos-token", metavar="TEXT", help="the token that ends a text, if it has an unusual name")
    add("--chat-template", metavar="FILE", help="a Hugging Face chat template (default: the tokenizer's own)")
    add("--allow-padding", action="store_true", help="accept an embedding over 128 rows too long")
    add("--license", metavar="ID", help="the model card's licence, such as mit")
    add("--transformers", action="store_true", help="add the files that transformers needs")
    add("--onnx", action="store_true", help="add the ONNX Runtime add-on, and onnx/model.onnx for other runtimes")
    add("--trust-checkpoint", action="store_true", help="open a pickled checkpoint on a torch older than 2.10")
    add("--force", action="store_true", help="replace the model in OUT; what you wrote in README.md is kept")
    add("--version", action="version", version=__version__)
    return parser


def in_flags(message: str) -> str:
    """A message's `n_head=N` as `--n-head N`, and `force=True` as `--force`. Indented lines are code, and stay."""

    def flag(found: re.Match[str]) -> str:
        return "--" + found[1].replace("_", "-") + (" " if found[2] == "" else "")

    return "\n".join(line if line.startswith("  ") else KEYWORD.sub(flag, line) for line in message.split("\n"))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(argument_parser().parse_args(argv))

    def command() -> None:
        try:
            print(in_flags(str(export(**arguments))))
        except ValueError as error:
            raise ValueError(in_flags(str(error))) from error

    return run_command(command)
