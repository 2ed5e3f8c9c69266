"""The command line: a flag for each keyword of `export`."""

import argparse
import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from modeling_tinyllm import ACTIVATIONS, MOST_PADDING, __version__, run_command

from .options import DTYPES, FLOATS, SCALES, name_options_as_flags
from .pipeline import export
from .progress import listen_to_steps

PATIENCE = 3.0  # seconds


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tinyllm-export", description="Turn a checkpoint into a model for others.")
    add = parser.add_argument
    tokenizer = parser.add_mutually_exclusive_group().add_argument
    add("source", metavar="CHECKPOINT", help="a .pt, .ckpt or .safetensors file, a model's folder or a Hub id")
    add("out", metavar="OUT", help="the folder to write, or a .gguf file")
    add("--format", choices=DTYPES, help="tinyllm (the default), gguf for llama.cpp, or hf for stock transformers")
    tokenizer("--tokenizer", metavar="NAME", help="a file, a folder, bytes, or a Hub name such as gpt2")
    tokenizer("--chars", metavar="TEXTFILE", help="the training text of a character-level model")
    tokenizer("--no-tokenizer", action="store_true", help="write a folder for token ids")
    add("--n-head", type=int, metavar="N", help="the head count, if the checkpoint does not record it")
    add("--activation", choices=ACTIVATIONS, help="the activation, if the checkpoint does not record it")
    add("--attention-scale", choices=SCALES, help="whose root divides the scores, for the layout of Karpathy's video")
    add("--sample-text", metavar="FILE", help="measure or confirm what the tensors do not show, on this text")
    add("--weights", metavar="NAME", help="which of several sets of weights to take, such as ema")
    add("--block-size", type=int, metavar="N", help="a shorter window than the checkpoint records")
    add("--dtype", type=str.lower, choices=[*FLOATS, "q8_0"], default="float32", help="the precision on disk")
    add("--eos-token", metavar="TEXT", help="the token that ends a text, if it has an unusual name")
    add("--chat-template", metavar="FILE", help="a Hugging Face chat template (default: the tokenizer's own)")
    add("--allow-padding", action="store_true", help=f"accept an embedding over {MOST_PADDING} rows too long")
    add("--license", metavar="ID", help="the model card's licence, such as mit")
    add("--transformers", action="store_true", help="add the files that transformers needs")
    add("--onnx", action="store_true", help="add onnx/model.onnx and the add-on or, with --format hf, a web page")
    add("--trust-checkpoint", action="store_true", help="open a pickled checkpoint on a torch older than 2.10")
    add("--force", action="store_true", help="replace the model in OUT; what you wrote in README.md is kept")
    add("--version", action="version", version=__version__)
    return parser


@contextlib.contextmanager
def show_progress() -> Iterator[None]:
    """Once the work has taken a while, each step is named on stderr, and again while it lasts."""
    started = time.monotonic()
    steps = ["starting"]
    done = threading.Event()

    def watch() -> None:
        shown, shown_at = "", started
        while not done.wait(PATIENCE / 10 if shown else PATIENCE):
            if steps[-1] != shown or time.monotonic() - shown_at > 5 * PATIENCE:
                shown, shown_at = steps[-1], time.monotonic()
                print(f"{shown_at - started:4.0f} s  {shown}", file=sys.stderr)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        with listen_to_steps(steps.append):
            yield
    finally:
        done.set()
        watcher.join()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(make_parser().parse_args(argv))

    def command() -> None:
        with name_options_as_flags(), show_progress():
            report = export(**arguments)
        print(report)

    return run_command(command)
