"""The user's choices. Each is a keyword of `export` and a flag of the command."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from modeling_tinyllm import ACTIVATIONS

from .licenses import check_license

AnyPath = str | os.PathLike[str]
DTYPES = ("float32", "bfloat16", "float16")
SCALES = ("head", "width")  # attention's scores are divided by the root of the head size, or of the model's width


@dataclass(frozen=True)
class Options:
    tokenizer: Any = None
    chars: AnyPath | None = None
    no_tokenizer: bool = False
    allow_padding: bool = False
    eos_token: str | None = None
    chat_template: AnyPath | None = None
    n_head: int | None = None
    activation: str | None = None
    attention_scale: str | None = None
    sample_text: AnyPath | None = None
    weights: str | None = None
    block_size: int | None = None  # this and the next are for a live model
    logits: Callable[[Tensor], Any] | None = None
    dtype: str = "float32"
    license: str | None = None
    transformers: bool = False
    onnx: bool = False
    trust_checkpoint: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        if self.activation not in (None, *ACTIVATIONS):
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {self.activation!r}")
        if self.attention_scale not in (None, *SCALES):
            raise ValueError(f"attention_scale must be one of {', '.join(SCALES)}, not {self.attention_scale!r}")
        if (self.tokenizer is not None) + (self.chars is not None) + self.no_tokenizer > 1:
            raise ValueError("pass only one of tokenizer=, chars= and no_tokenizer=True")
        if self.block_size is not None and not (isinstance(self.block_size, int) and self.block_size >= 3):
            raise ValueError(f"block_size must be an integer of at least 3, not {self.block_size!r}")
        if self.license is not None:
            check_license(self.license)
