"""The user's choices. Each is a keyword of `export` and a flag of the command."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from modeling_tinyllm import ACTIVATIONS

from .licenses import check_license

AnyPath = str | os.PathLike[str]
FLOATS = ("float32", "bfloat16", "float16")
DTYPES = {"tinyllm": FLOATS, "gguf": ("float32", "float16", "q8_0"), "hf": FLOATS}  # by format
SCALES = ("head", "width")  # attention's scores are divided by the root of the head size, or of the model's width
AS_FLAGS = contextvars.ContextVar("as_flags", default=False)


def name_option(name: str, value: str | bool = "") -> str:
    """An option, for a message, as this user would write it: `n_head=N` or `--n-head N`."""
    if not AS_FLAGS.get():
        return f"{name}={value!r}" if name == "format" else f"{name}={value}"
    return f"--{name.replace('_', '-')} {'' if value is True else value}".rstrip()


def name_tokenizer_options() -> str:
    return f"{name_option('tokenizer')} or {name_option('chars')}"


@contextlib.contextmanager
def name_options_as_flags() -> Iterator[None]:
    token = AS_FLAGS.set(True)
    try:
        yield
    finally:
        AS_FLAGS.reset(token)


def choose_format(named: str | None, out: Path) -> Any:
    if named not in (None, *DTYPES):
        raise ValueError(f"format must be one of {', '.join(DTYPES)}, not {named!r}")
    is_gguf = out.suffix.lower() == ".gguf"
    if is_gguf and named not in (None, "gguf"):
        raise ValueError(f"{out} names a GGUF file, and {name_option('format', str(named))} writes a folder")
    return named or ("gguf" if is_gguf else "tinyllm")


@dataclass(frozen=True)
class Options:
    """Their defaults stand in the signature of `export`."""

    tokenizer: Any
    chars: AnyPath | None
    no_tokenizer: bool
    allow_padding: bool
    eos_token: str | None
    chat_template: AnyPath | None
    n_head: int | None
    activation: str | None
    attention_scale: str | None
    sample_text: AnyPath | None
    weights: str | None
    block_size: int | None
    logits: Callable[[Tensor], Any] | None  # for a live model
    format: str
    dtype: str
    license: str | None
    transformers: bool
    onnx: bool
    trust_checkpoint: bool
    force: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch.").lower())
        if self.dtype not in (dtypes := DTYPES[self.format]):
            raise ValueError(f"dtype must be one of {', '.join(dtypes)} for {self.format}, not {self.dtype!r}")
        if self.transformers and self.format != "tinyllm":
            raise ValueError(f"{name_option('transformers', True)} is for a TinyLM's folder: leave it out")
        if self.onnx and self.format == "gguf":
            hf = name_option("format", "hf")
            raise ValueError(f"{name_option('onnx', True)} is for a folder: for a page, use {hf}")
        if self.activation not in (None, *ACTIVATIONS):
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {self.activation!r}")
        if self.attention_scale not in (None, *SCALES):
            raise ValueError(f"attention_scale must be one of {', '.join(SCALES)}, not {self.attention_scale!r}")
        if (self.tokenizer is not None) + (self.chars is not None) + self.no_tokenizer > 1:
            ways = f"{name_option('tokenizer')}, {name_option('chars')} and {name_option('no_tokenizer', True)}"
            raise ValueError(f"pass only one of {ways}")
        if self.block_size is not None and not (isinstance(self.block_size, int) and self.block_size >= 3):
            raise ValueError(f"block_size must be an integer of at least 3, not {self.block_size!r}")
        if self.license is not None:
            check_license(self.license)
