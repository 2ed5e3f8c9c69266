# /// script
# requires-python = ">=3.14"
# dependencies = ["torch>=2.10", "safetensors[torch]>=0.8"]
# ///
"""A small GPT in one file, for the folder that holds its weights. Needs torch and safetensors.

    from modeling_tinyllm import TinyLM

    model = TinyLM.from_pretrained(".")  # or TinyLM.from_checkpoint("checkpoint.pt")
    model.complete("Once upon a time")
    model.chat([{"role": "user", "content": "Tell me a story."}])
    model.score("Once upon a time").perplexity

From a shell: python modeling_tinyllm.py "Once upon a time" (and --help).

Sections 1 to 6 are the model and how it writes. Section 7 is the class that you call; the rest serves it.
In shapes, B counts rows and T tokens.
"""

import argparse
import array
import bisect
import collections
import contextlib
import dataclasses
import errno
import filecmp
import functools
import heapq
import importlib
import inspect
import io
import itertools
import json
import linecache
import math
import numbers
import os
import re
import shutil
import sys
import threading
import time
import unicodedata
import uuid
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypedDict, Unpack, overload

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.torch_version import TorchVersion

__version__ = "0.3.0"
__all__ = ["Completion", "Config", "PromptCache", "Score", "TinyLM", "Tokenizer"]

AnyPath = str | os.PathLike[str]
Function = Callable[[Tensor], Tensor]
State = dict[str, Tensor]
Settings = Mapping[str, Any]
Files = dict[str, bytes]
Labelled = dict[str, Any]  # items, each under what an error in it starts with: its place in a list or a file

# ==== 1. Configuration ====


def switch(formats: dict[Any, int]) -> Any:
    """Its values, the default first, each with the oldest folder format that can say it. (low, high) is any number."""
    return dataclasses.field(default=next(iter(formats)), metadata={"formats": formats})


@dataclasses.dataclass(frozen=True)
class Config:
    """The contents of config.json."""

    vocab_size: int
    d_model: int
    n_head: int
    n_layer: int
    d_ff: int
    block_size: int
    activation: str = switch({"gelu": 1, "relu": 1, "gelu_tanh": 1, "silu": 2, "relu2": 3})
    final_norm: str = switch({"rmsnorm": 1, "layernorm": 1, "none": 2})
    tie_word_embeddings: bool = switch({True: 1, False: 1})
    head_bias: bool = switch({False: 1, True: 1})
    eos_token_id: int | list[int] | None = None  # a list needs format 2
    norm: str = switch({"layernorm": 1, "rmsnorm": 2})  # in the blocks
    norm_first: bool = switch({True: 1, False: 2})
    norm_eps: float | None = switch({None: 1, (0, 1): 2})  # None: each kind of norm has its own
    gated_mlp: bool = switch({False: 1, True: 2})
    positions: str = switch({"learned": 1, "rope": 2})
    rope_theta: float = switch({10000.0: 1, (1, math.inf): 2})
    n_kv_head: int | None = switch({None: 1, (1, math.inf): 3})  # None: n_head
    head_size: int | None = switch({None: 1, (1, math.inf): 3})  # None: d_model / n_head
    qk_norm: bool = switch({False: 1, True: 3})
    logit_cap: float | None = switch({None: 1, (0.001, 1e6): 3})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, numbers.Number) and hasattr(value, "item"):  # NumPy's numbers are not JSON
                object.__setattr__(self, name, value.item())
        for name in SIZES:
            check_integer(name, getattr(self, name), 1)
        for name, (default, *others) in SWITCHES.items():
            if not isinstance(others[0], tuple):
                check_choice(name, getattr(self, name), (default, *others))
            elif getattr(self, name) is not default:
                check_number(name, getattr(self, name), *others[0])
        for name, usual in (("n_kv_head", self.n_head), ("head_size", self.d_model / self.n_head)):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1)
                object.__setattr__(self, name, None if value == usual else value)  # so an older format may do
        if self.n_head % (self.n_kv_head or 1):
            raise ValueError(f"n_kv_head must divide n_head, and {self.n_kv_head} does not divide {self.n_head}")
        if self.d_model % self.n_head and not self.head_size:
            raise ValueError(f"n_head must divide d_model, and {self.n_head} does not divide {self.d_model}")
        if self.positions == "rope" and self.d_head % 2:
            raise ValueError(f"rotary positions need an even head size, not {self.d_head}")
        ends = as_list(self.eos_token_id)
        for token in ends:
            check_integer("eos_token_id", token, 0, self.vocab_size - 1)
        object.__setattr__(self, "eos_token_id", pack_ends(map(int, ends), self.vocab_size))

    @property
    def d_head(self) -> int:
        return self.head_size or self.d_model // self.n_head

    @property
    def head_counts(self) -> list[int]:
        """Of queries, keys and values."""
        return [self.n_head, self.n_kv_head or self.n_head, self.n_kv_head or self.n_head]

    @property
    def format_version(self) -> int:
        """The oldest format that can say this."""
        versions = [formats.get(getattr(self, name), max(formats.values())) for name, formats in SWITCHES.items()]
        return max(*versions, 2 if isinstance(self.eos_token_id, list) else 1)


SIZES = ("vocab_size", "d_model", "n_head", "n_layer", "d_ff", "block_size")
SWITCHES = {field.name: field.metadata["formats"] for field in dataclasses.fields(Config) if field.metadata}
FORMAT_VERSION = max(max(formats.values()) for formats in SWITCHES.values())


def list_later_keys(version: int) -> list[str]:
    """The switches that a format does not have: it can say no value of theirs but the default."""
    return [name for name, formats in SWITCHES.items() if min(list(formats.values())[1:]) > version]


# ==== 2. Network: torch's own layers, for training ====


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")  # a function: torch's fused layer mistakes nn.GELU("tanh") for exact GELU


def relu2(x: Tensor) -> Tensor:
    return F.relu(x).square()


ACTIVATIONS: dict[str, Function] = {f.__name__: f for f in (F.gelu, F.relu, gelu_tanh, F.silu, relu2)}
USUAL_EPSILONS = {"layernorm": 1e-5, "rmsnorm": torch.finfo(torch.float32).eps}  # whatever the model is cast to


class Network(nn.Module):
    """Embeddings, blocks, a final norm and a head, under the training harness's names."""

    def __init__(
        self,
        vocab_size: int = 8000,
        d_model: int = 512,
        n_head: int = 8,
        n_layer: int = 8,
        d_ff: int = 2048,
        block_size: int = 512,
        dropout: float = 0.0,
        **switches: Any,  # Config's other fields
    ) -> None:
        super().__init__()
        check_number("dropout", dropout, 0, 1)
        self.config = config = Config(vocab_size, d_model, n_head, n_layer, d_ff, block_size, **switches)
        self.vocab_size = vocab_size
        self.block_size = block_size

        self.tok = nn.Embedding(vocab_size, d_model)
        self.pos: Any = nn.Embedding(block_size, d_model) if config.positions == "learned" else None
        self.drop = nn.Dropout(dropout)
        norm = None if config.final_norm == "none" else make_norm(config.final_norm, config, d_model)
        self.blocks = nn.TransformerEncoder(Layer(config, dropout), n_layer, norm, enable_nested_tensor=False)
        self.head = nn.Linear(d_model, vocab_size, bias=config.head_bias)
        if config.tie_word_embeddings:
            self.head.weight = self.tok.weight

        for name, parameter in self.named_parameters():  # GPT-2's initialisation
            if name.endswith(("out_proj.weight", "linear2.weight")):
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * n_layer))
            elif parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
        self._as_built = record_structure(self)

    def forward(self, ids: Tensor) -> Tensor:
        """Token ids (B, T) to the logits of each next token (B, T, vocab_size)."""
        check_ids(ids)
        T = ids.size(1)
        if self.block_size < T:
            raise ValueError(f"{T} tokens do not fit block_size {self.block_size}: pass ids[:, -{self.block_size}:]")
        try:
            x = self.tok(ids)  # (B, T, d_model)
        except IndexError:
            check_id_range(ids, self.vocab_size)
            raise
        if self.pos is not None:
            x = x + self.pos(torch.arange(T, device=ids.device))
        x = self.drop(x)
        x = self.blocks(x, mask=make_causal_mask(T, x), is_causal=True)
        logits = self.head(x)
        return cap_logits(logits, self.config.logit_cap) if self.config.logit_cap else logits

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy of logits (B, T, vocab_size) against targets (B, T). A target of -100 is skipped."""
        if logits.shape[:-1] != targets.shape:
            raise ValueError(f"targets must have the shape {tuple(logits.shape[:-1])}, not {tuple(targets.shape)}")
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten().long())


class Layer(nn.TransformerEncoderLayer):
    """Attention, then an MLP."""

    def __init__(self, config: Config, dropout: float) -> None:
        activation = ACTIVATIONS[config.activation]
        n_head = 1 if config.head_size else config.n_head  # torch's must divide the width
        super().__init__(config.d_model, n_head, config.d_ff, dropout, activation, batch_first=True)
        self.norm_first = config.norm_first
        self.norm1 = make_norm(config.norm, config, config.d_model)
        self.norm2 = make_norm(config.norm, config, config.d_model)
        self.self_attn.__class__ = Attention  # a new one would draw its weights again, and change what a seed gives
        self.self_attn.configure(config)  # type: ignore[operator]
        if config.gated_mlp:
            self.linear1 = nn.Linear(config.d_model, 2 * config.d_ff)
            self.activation = Gated(activation)

    @property
    def activation_relu_or_gelu(self) -> int:
        """Unless this is 0, torch evaluates in one fused call, which skips wrapped parts and ignores autocast."""
        parts = (self.self_attn, self.self_attn.out_proj, self.linear1, self.linear2, self.norm1, self.norm2)
        if not all(is_plain(part) for part in parts) or not self.self_attn.is_torchs:
            return 0
        if not torch.compiler.is_compiling() and torch.is_autocast_enabled("cpu"):
            return 0
        return int(self.activation is F.relu) + 2 * int(self.activation is F.gelu)

    @activation_relu_or_gelu.setter
    def activation_relu_or_gelu(self, value: int) -> None:
        """Torch's constructor assigns it; here it follows the layer's parts."""


class Attention(nn.MultiheadAttention):
    """Torch's attention where that is right. It never calls `out_proj`, so it would skip an adapter there."""

    rope_theta: float | None = None
    head_counts: list[int] | None = None

    def configure(self, config: Config) -> None:
        if config.positions == "rope":
            self.rope_theta = config.rope_theta
        if config.n_kv_head or config.head_size or config.qk_norm:
            self.head_counts = config.head_counts
            self.num_heads, self.head_dim = config.n_head, config.d_head
            in_proj = nn.Linear(config.d_model, sum(config.head_counts) * config.d_head)
            self.in_proj_weight, self.in_proj_bias = in_proj.weight, in_proj.bias  # type: ignore[assignment]
            self.out_proj = nn.Linear(config.n_head * config.d_head, config.d_model)  # type: ignore[assignment]
        if config.qk_norm:
            self.q_norm = make_norm("rmsnorm", config, config.d_head)
            self.k_norm = make_norm("rmsnorm", config, config.d_head)

    @property
    def is_torchs(self) -> bool:
        return not (self.rope_theta or self.head_counts)

    def forward(self, query: Tensor, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        if is_plain(self.out_proj) and self.is_torchs and not query.is_mps:
            return super().forward(query, *args, **options)
        if not options.get("is_causal") or options.get("key_padding_mask") is not None:
            raise ValueError("this attention takes only the causal mask: call the model, and pad on the right")
        B, T, _ = query.shape
        qkv = F.linear(query, self.in_proj_weight, self.in_proj_bias)
        q, k, v = split_heads(qkv, B, T, self.head_counts or [self.num_heads] * 3)
        if hasattr(self, "q_norm"):
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope_theta:
            rotate = make_rotation(torch.arange(T, device=q.device), self.head_dim, self.rope_theta)
            q, k = rotate(q), rotate(k)
        mixed = attend(q, k, v, dropout=self.dropout if self.training else 0.0)
        return self.out_proj(mixed.view(B, T, -1)), None


@dataclasses.dataclass(frozen=True)
class Gated:
    """The activation of a gated MLP, whose first half scales its second."""

    activation: Function

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return self.activation(gate) * up


def make_norm(kind: str, config: Config, width: int) -> Any:
    epsilon = USUAL_EPSILONS[kind] if config.norm_eps is None else config.norm_eps
    return nn.LayerNorm(width, epsilon) if kind == "layernorm" else nn.RMSNorm(width, epsilon)


def split_heads(qkv: Tensor, B: int, T: int, head_counts: list[int]) -> Sequence[Tensor]:
    """Queries, keys and values, each (B, head, T, head size)."""
    heads = qkv.view(B, T, sum(head_counts), -1).transpose(1, 2)
    return heads.split_with_sizes(head_counts, 1)


def make_rotation(positions: Tensor, head_size: int, theta: float) -> Function:
    """Rotary positions, for queries or keys. A channel pairs with the one half a head further on."""
    speeds = 1 / theta ** (torch.arange(0, head_size, 2, device=positions.device).float() / head_size)
    angles = positions[..., None, :, None] * torch.cat([-speeds, speeds])  # (B, 1, T, head size)
    cos, sin = angles.cos(), angles.sin()
    return lambda x: (x * cos + x.roll(head_size // 2, -1) * sin).to(x.dtype)


def cap_logits(logits: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(logits / cap)


def make_causal_mask(T: int, like: Tensor) -> Tensor:
    return like.new_full((T, T), -math.inf).triu(1)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0) -> Tensor:
    """Queries, keys and values to (B * T, n_head * head size). Without a mask it is causal."""
    B, n_head, T, size = q.shape
    is_causal = mask is None
    if T == 1:  # the newest token sees all, and heads that share keys can ask as if they were tokens
        is_causal = False
        q = q.view(B, k.shape[1], -1, size) if k.shape[1] < n_head else q
    elif k.shape[1] < n_head:
        k, v = (part.repeat_interleave(n_head // k.shape[1], 1) for part in (k, v))
    if q.is_mps:  # some releases are wrong there on views, and with is_causal in half precision
        q, k, v = (part.contiguous() for part in (q, k, v))
        mask = make_causal_mask(T, q) if is_causal else mask
        is_causal = False
    mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
    return (mixed if T == 1 else mixed.transpose(1, 2)).reshape(B * T, -1)


# ==== 3. Inference: the same network, written once for every back end ====


class Block:
    """A layer's parts, each in the form that a back end's operations take: the module, or a kernel made from it."""

    def __init__(self, layer: Any, prepare: Callable[[Any], Any]) -> None:
        attention = layer.self_attn
        self.norm1 = prepare(layer.norm1)
        self.qkv = prepare(attention)  # which holds those weights itself
        if hasattr(attention, "q_norm"):
            self.q_norm = prepare(attention.q_norm)
            self.k_norm = prepare(attention.k_norm)
        self.out = prepare(attention.out_proj)
        self.norm2 = prepare(layer.norm2)
        self.up = prepare(layer.linear1)
        self.down = prepare(layer.linear2)


class Parts:
    """A model's parts, likewise, for one call."""

    def __init__(self, model: Network, prepare: Callable[[Any], Any]) -> None:
        def take(module: Any) -> Any:
            return None if module is None else prepare(module._modules.get("_checkpoint_wrapped_module", module))

        self.config = model.config
        self.tok = take(model.tok)
        self.pos = take(model.pos)
        self.blocks = [Block(layer, take) for layer in model.blocks.layers]
        self.norm = take(model.blocks.norm)
        self.head = take(model.head)


class Backend:
    """One pass from ids to logits. A subclass supplies these operations, on its own kind of tensor."""

    lookup: Callable[..., Any]
    norm: Callable[..., Any]
    linear: Callable[..., Any]
    split_heads: Callable[..., Any]
    rotate: Callable[..., Any]
    attend: Callable[..., Any]
    halve: Callable[..., Any]
    activate: Callable[..., Any]
    add: Callable[..., Any]
    cap: Callable[..., Any]

    def __init__(self, parts: Parts, positions: Any) -> None:
        self.parts = parts
        self.config = parts.config
        self.positions = positions  # (B, T)

    def run(self, ids: Any) -> Any:
        x = self.embed(ids)  # (B, T, d_model)
        for layer, block in enumerate(self.parts.blocks):
            x = self.run_block(layer, block, x)
        return self.run_head(x)

    def embed(self, ids: Any) -> Any:
        x = self.lookup(self.parts.tok, ids)
        if self.config.positions == "learned":
            x = self.add(x, self.lookup(self.parts.pos, self.positions))
        return x

    def run_block(self, layer: int, block: Block, x: Any) -> Any:
        if self.config.norm_first:
            x = self.add(x, self.run_attention(layer, block, self.norm(block.norm1, x)))
            x = self.add(x, self.run_mlp(block, self.norm(block.norm2, x)))
        else:
            x = self.norm(block.norm1, self.add(x, self.run_attention(layer, block, x)))
            x = self.norm(block.norm2, self.add(x, self.run_mlp(block, x)))
        return x

    def run_attention(self, layer: int, block: Block, x: Any) -> Any:
        qkv = self.linear(block.qkv, x)
        q, k, v = self.split_heads(qkv)  # each (B, head, T, head size)
        if self.config.qk_norm:
            q, k = self.norm(block.q_norm, q), self.norm(block.k_norm, k)
        if self.config.positions == "rope":
            q, k = self.rotate(q), self.rotate(k)
        mixed = self.attend(layer, q, k, v)  # (B, T, n_head * head size)
        return self.linear(block.out, mixed)

    def run_mlp(self, block: Block, x: Any) -> Any:
        x = self.linear(block.up, x)
        if self.config.gated_mlp:
            gate, up = self.halve(x)
            x = self.activate(gate) * up  # (B, T, d_ff)
        else:
            x = self.activate(x)
        return self.linear(block.down, x)

    def run_head(self, x: Any) -> Any:
        if self.config.final_norm != "none":
            x = self.norm(self.parts.norm, x)
        logits = self.linear(self.parts.head, x)  # (B, T, vocab_size)
        return self.cap(logits, self.config.logit_cap) if self.config.logit_cap else logits


class TorchBackend(Backend):
    """Its parts are kernels, and its tensors (B * T, width). Only the tokens in `keep` pass the last attention."""

    def __init__(self, parts: Parts, positions: Tensor, cache: "Cache | None" = None, keep: Any = None) -> None:
        super().__init__(parts, positions)
        self.cache = cache
        self.keep = keep
        self.B, self.T = positions.shape
        self.activate = ACTIVATIONS[self.config.activation]
        if self.config.positions == "rope":
            self.rotate = make_rotation(positions, self.config.d_head, self.config.rope_theta)

    def embed(self, ids: Tensor) -> Tensor:
        x = super().embed(ids).flatten(0, 1)
        return x if x.element_size() > 2 else x.to(choose_dtype(x))

    def linear(self, kernel: Any, x: Tensor) -> Tensor:
        return kernel(x)

    lookup = norm = linear  # each is a kernel
    cap = staticmethod(cap_logits)

    def split_heads(self, qkv: Tensor) -> Sequence[Tensor]:
        return split_heads(qkv, self.B, self.T, self.config.head_counts)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.cache:
            k, v = self.cache.update(layer, k, v)
        mixed = attend(q, k, v, self.cache.mask if self.cache else None)
        return mixed[self.keep] if self.keep is not None and layer == len(self.parts.blocks) - 1 else mixed

    def halve(self, x: Tensor) -> Sequence[Tensor]:
        return x.chunk(2, -1)

    def add(self, x: Tensor, branch: Tensor) -> Tensor:
        if x.shape != branch.shape:  # the last attention has given only the tokens in `keep`
            x = x[self.keep]
        return branch.add_(x)


class Cache:
    """What one pass uses of a store of keys and values, which is (layer, key or value, B, head, position, head size).

    Its `positions` (B, T) are the same in every row, or else each row's newest. All lie below `length`.
    """

    def __init__(self, store: Tensor, positions: Tensor, length: int) -> None:
        B, T = positions.shape
        used = store.flatten(0, 1).narrow(1, 0, B).narrow(3, 0, length)
        self.views = used.unbind()  # each (B, head, length, head size)
        self.is_ragged = T == 1 and B > 1
        if self.is_ragged:
            self.slots = positions.view(B, 1, 1, 1).expand(B, used.size(2), 1, used.size(4))
        else:
            self.ends = used.narrow(3, -T, T).unbind()
        self.mask = None
        if self.is_ragged or 1 < T < length:
            future = torch.arange(length, device=positions.device) > positions[:, None, :, None]
            self.mask = used.new_zeros(future.shape).masked_fill_(future, -math.inf)

    def update(self, layer: int, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """Take a layer's new keys and values, and give all that it has."""
        for n, new in ((2 * layer, k), (2 * layer + 1, v)):
            if self.is_ragged:
                self.views[n].scatter_(2, self.slots, new)
            else:
                self.ends[n].copy_(new)
        return self.views[2 * layer : 2 * layer + 2]


# ==== 4. The token loop ====


@dataclasses.dataclass(frozen=True)
class Limits:
    """When a row's window moves, and when the row ends."""

    block_size: int
    slide: int
    max_new_tokens: int
    ends: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        check_integer("slide", self.slide, 1, self.block_size)
        check_integer("max_new_tokens", self.max_new_tokens, 0)


class Row:
    """One sequence being written."""

    def __init__(self, prompt: list[int], limits: Limits) -> None:
        self.prompt = prompt
        self.limits = limits
        self.window = prompt[-limits.block_size :]  # what the model sees
        self.longest = min(limits.block_size, len(prompt) + limits.max_new_tokens)  # that the window can get
        self.is_cached = False  # whether the last step saw all of the window but its newest token
        self.seen = set(prompt)
        self.ids: list[int] = []  # the new tokens
        self.logprobs: list[float] = []
        self.finish_reason = "" if limits.max_new_tokens else "length"

    def append(self, token: int) -> None:
        self.ids.append(token)
        self.seen.add(token)
        self.window.append(token)
        self.is_cached = len(self.window) <= self.limits.block_size
        if not self.is_cached:  # it has to be read again, as every position in it changes
            del self.window[: self.limits.slide]
        if token in self.limits.ends:
            self.finish_reason = "stop"
        elif len(self.ids) == self.limits.max_new_tokens:
            self.finish_reason = "length"


def generate_tokens(reader: "Reader", rows: list[Row], sampler: "Sampler") -> Iterator[tuple[Row, int]]:
    """Each row's tokens, round by round, until it has a `finish_reason`. The caller may give it one."""
    live = [row for row in rows if not row.finish_reason]
    while live:
        logits = reader.step(live)  # (B, vocab_size)
        tokens = sampler.draw(logits, live, alone=len(rows) == 1)
        for row, token in zip(live, tokens, strict=True):
            row.append(token)
            yield row, token
        for place in reversed(range(len(live))):
            if live[place].finish_reason:  # the last row takes its place, so that the cache moves little
                live[place] = live[-1]
                live.pop()


class Window(NamedTuple):
    ids: tuple[int, ...]
    first: int  # the first position whose logits are wanted
    last_target: int = 0  # in scoring, the token after it


class Pass(NamedTuple):
    """One run of the network, on the positions from `start` to `end` of some windows."""

    windows: list[Window]
    start: int
    end: int
    store: Any = None  # which holds the keys and values before `start`, and gets these

    def list_wanted(self) -> list[range]:
        return [range(max(window.first, self.start), min(len(window.ids), self.end)) for window in self.windows]

    def make_inputs(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The ids (B, T), padded on the right where attention never looks, and the wanted places among them all."""
        T = self.end - self.start
        ids = [(window.ids[self.start : self.end] + (0,) * T)[:T] for window in self.windows]
        keep = [n * T + position - self.start for n, wanted in enumerate(self.list_wanted()) for position in wanted]
        return torch.tensor(ids, device=device), torch.tensor(keep, dtype=torch.int64, device=device)


class Reader:
    """Gives the logits of windows, for one call. This one runs `forward` on the whole of each, as any model can."""

    def __init__(self, model: Network) -> None:
        self.model = model
        self.device = model.tok.weight.device

    def plan(self, windows: Iterable[Window], budget: int) -> Iterator[Pass]:
        """Passes of about `budget` tokens. Each must be run before the next is taken."""
        for group in group_by_length(windows, lambda window: len(window.ids), budget):
            yield Pass(group, 0, len(group[0].ids))

    def run(self, one: Pass) -> Tensor:
        return run_forward(self.model, *one.make_inputs(self.device))

    def score(self, one: Pass, targets: list[int]) -> list[float]:
        """The log-probability of a target at each wanted position."""
        wanted = torch.tensor(targets, dtype=torch.int64, device=self.device)
        return (-F.cross_entropy(self.run(one).float(), wanted, reduction="none")).tolist()

    def step(self, rows: list[Row]) -> Tensor:
        """The logits of each row's next token."""
        windows = {row: Window(tuple(row.window), len(row.window) - 1) for row in rows}
        logits: dict[Window, Tensor] = {}
        for one in self.plan(dict.fromkeys(windows.values()), CHUNK):
            if len(found := self.run(one)):  # a long window's earlier passes give none
                logits.update(zip(one.windows, found, strict=True))
                self.remember(one, windows)
        return torch.stack([logits[window] for window in windows.values()])

    def remember(self, one: Pass, windows: dict[Row, Window]) -> None:
        """This one keeps nothing."""


def group_by_length[Item](items: Iterable[Item], length: Callable[[Item], int], budget: int) -> Iterator[list[Item]]:
    """Longest first, in groups of about `budget` tokens once padded."""
    items = sorted(items, key=length, reverse=True)
    done = 0
    while done < len(items):
        size = max(1, budget // length(items[done]))
        yield items[done : done + size]
        done += size


# ==== 5. Reading each token once ====

CHUNK = 512  # tokens in a pass, which bounds its memory
WORTH_SHARING = 16  # tokens: fewer are read again in less time than a pass of their own takes


@dataclasses.dataclass
class Memory:
    """A store of keys and values, and the ids that its first row holds."""

    fingerprint: Any = None  # of the weights that made them, if it is to outlive a call
    store: Any = None
    ids: list[int] = dataclasses.field(default_factory=list)


class PromptCache:
    """The text that a model has read last. Calls that get the same one, as `cache=`, read only what is new to it."""

    def __init__(self) -> None:
        self._shelf: dict[str, Memory] = {}  # empty while a call has the memory, so that another makes its own

    @contextlib.contextmanager
    def _lend(self, fingerprint: Any) -> Iterator[Memory]:
        memory = self._shelf.pop("memory", Memory())
        if memory.fingerprint != fingerprint:
            memory = Memory(fingerprint)
        try:
            yield memory
        finally:
            self._shelf["memory"] = memory


class CachedReader(Reader):
    """Reads a start that windows share once, into its `memory`, and from then on only each row's newest token."""

    def __init__(self, model: Network, parts: Any, memory: Memory, rows: list[Row]) -> None:
        super().__init__(model)
        self.parts = parts
        self.memory = memory
        self.rows = rows  # in the order of the batch's store
        self.is_lone = len(rows) == 1
        self.batch = memory if self.is_lone else Memory()  # a lone row writes on where it was read
        outlives_the_call = memory.fingerprint is not None
        self.limit = model.block_size if outlives_the_call or not rows else max(row.longest for row in rows)

    def allocate(self, B: int, length: int) -> Any:
        config = self.model.config
        shape = (len(self.parts.blocks), 2, B, config.head_counts[1], length, config.d_head)
        with torch.inference_mode(False):  # or it could be written to only in that mode
            return torch.zeros(shape, dtype=choose_dtype(self.model.tok.weight), device=self.device)

    def make_room(self, holder: Memory, B: int, length: int) -> None:
        old = holder.store
        if old is None or old.shape[4] < length:
            holder.store = self.allocate(B, min(self.limit, length + max(256, length // 4)))
            if old is not None:
                holder.store[..., : old.shape[4], :] = old[:, :, :B]

    def plan(self, windows: Iterable[Window], budget: int) -> Iterator[Pass]:
        for start, family in group_by_start(windows, self.memory.ids):
            if count_shared(self.memory.ids, family[0].ids) < start:  # its first member brings what they share
                yield from self.plan_alone(family.pop(0), budget)
            yield from self.plan_family(family, start, budget)

    def plan_family(self, family: list[Window], start: int, budget: int) -> Iterator[Pass]:
        """In a batch, each row gets a copy of the start, which counts at a quarter of its length."""
        for group in group_by_length(family, lambda window: len(window.ids) - start * 3 // 4, budget):
            if len(group) == 1:
                yield from self.plan_alone(group[0], budget)
                continue
            store = self.allocate(len(group), len(group[0].ids))
            if start:
                store[..., :start, :] = self.memory.store[..., :start, :]
            yield Pass(group, start, len(group[0].ids), store)

    def plan_alone(self, window: Window, budget: int) -> Iterator[Pass]:
        """In the memory itself, from where the two part. Its ids stay true, whenever this is interrupted."""
        known = self.memory.ids
        del known[min(count_shared(known, window.ids), window.first) :]
        self.make_room(self.memory, 1, len(window.ids))
        for start in range(len(known), len(window.ids), budget):
            end = min(start + budget, len(window.ids))
            yield Pass([window], start, end, self.memory.store)
            known += window.ids[start:end]

    def run(self, one: Pass) -> Tensor:
        ids, keep = one.make_inputs(self.device)
        positions = torch.arange(one.start, one.end, device=self.device).expand_as(ids)
        return self.compute(ids, positions, one.store, one.end, keep)

    def compute(self, ids: Tensor, positions: Tensor, store: Tensor, length: int, keep: Any = None) -> Tensor:
        with torch.inference_mode(), disable_autocast(self.device):
            return TorchBackend(self.parts, positions, Cache(store, positions, length), keep).run(ids)

    def step(self, rows: list[Row]) -> Tensor:
        self.follow(rows)
        unread = [row for row in rows if not row.is_cached]
        if len(unread) == len(rows):
            return super().step(rows)
        logits = self.advance(rows)  # the store moves as one batch, so the unread go along and are then redone
        if self.is_lone:
            self.memory.ids.append(rows[0].window[-1])
        if unread:
            with torch.inference_mode():
                logits[[rows.index(row) for row in unread]] = super().step(unread)
        return logits

    def follow(self, rows: list[Row]) -> None:
        """Keep only these rows, in this order, with room for their windows."""
        length = max([len(row.window) for row in rows])
        if rows != self.rows:
            for place, row in enumerate(rows):
                if row is not self.rows[place]:
                    self.batch.store[:, :, place, :, :length] = self.batch.store[:, :, self.rows.index(row), :, :length]
            self.rows = list(rows)
        self.make_room(self.batch, len(rows), length)

    def remember(self, one: Pass, windows: dict[Row, Window]) -> None:
        for row, window in windows.items():
            if not self.is_lone and window in one.windows:
                read = one.store[:, :, one.windows.index(window), :, : one.end]
                self.batch.store[:, :, self.rows.index(row), :, : one.end] = read

    def advance(self, rows: list[Row]) -> Tensor:
        places = [[len(row.window) - 1] for row in rows]
        ids, positions = torch.tensor([[row.window[-1:] for row in rows], places], device=self.device)  # in one copy
        return self.compute(ids, positions, self.batch.store, max(places)[0] + 1)


def group_by_start(windows: Iterable[Window], known: list[int]) -> Iterator[tuple[int, list[Window]]]:
    """Families of windows, each with the length of the start that its members share."""
    windows = sorted(windows)
    shares = [0, *(count_shared(a.ids, b.ids) for a, b in itertools.pairwise(windows)), 0]
    families: dict[tuple[int, ...], list[Window]] = {}
    for n, window in enumerate(windows):
        shared = min(window.first, max(shares[n], shares[n + 1], count_shared(known, window.ids)))
        families.setdefault(window.ids[: shared - shared % WORTH_SHARING], []).append(window)
    for _, family in sorted(families.items()):
        start = min(count_shared(family[0].ids, family[-1].ids), *(window.first for window in family))
        spared = start * (len(family) - 1)  # tokens that are not read again
        yield start if spared >= WORTH_SHARING else 0, family


def count_shared(a: Sequence[Any], b: Sequence[Any]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


# ==== 6. Sampling ====


@dataclasses.dataclass
class Sampler:
    """Draws as torch.multinomial does: the largest of the probabilities over exponential noise.

    Up to `draw`, it says what differs between torch and NumPy. The rest holds for both, as an add-on needs.
    """

    temperature: float = 0.8
    top_k: int | None = 40
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generator: torch.Generator | None = None
    details: bool = False  # whether rows get their log-probabilities
    banned: Any = None
    banned_first: dict[Row, Any] = dataclasses.field(default_factory=dict)  # for a row's first token

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_integer("top_k", self.top_k or 0, 0)
        check_number("top_p", self.top_p or 0, 0, 1)
        check_number("min_p", self.min_p or 0, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.001)
        if not isinstance(self.generator, torch.Generator | None):
            raise TypeError(f"generator must be a torch.Generator, not {type(self.generator).__name__}")
        self.top_k = int(self.top_k or 0)  # NumPy's integers would wrap around
        self.temperature = float(min(self.temperature, 1e30))  # which float32 holds

    library = torch
    context = torch.inference_mode
    take = staticmethod(lambda tensor: tensor)
    gather = staticmethod(lambda values, columns: values.gather(1, columns))
    find_top = staticmethod(lambda values, k: values.topk(k) if k < values.shape[1] else values.sort(descending=True))

    def draw(self, given: Tensor, rows: list[Row], alone: bool) -> list[int]:
        with self.context():
            logits = self.take(given.float() if given.element_size() < 4 else given)
            shifted = logits - self.library.amax(logits, 1)[:, None] if self.details else None
            self.ban_and_penalise(logits, rows)
            tokens = self.choose(logits, given.device, alone)
            if shifted is not None:
                chosen = shifted[list(range(len(rows))), tokens].tolist()
                totals = self.library.exp(shifted, out=shifted).sum(1).tolist()
                for row, logit, total in zip(rows, chosen, totals, strict=True):
                    row.logprobs.append(logit - math.log(total))
            return tokens

    def choose(self, logits: Any, device: torch.device, alone: bool) -> list[int]:
        scores, tokens = self.race(logits, device, alone) if self.temperature > 1e-6 else (logits, None)
        if math.isnan(scores.max()):
            raise ValueError("the model's logits are NaN: its weights are broken, or overflow in this precision")
        picks = scores.argmax(1)
        return (picks if tokens is None else self.gather(tokens, picks[:, None])[:, 0]).tolist()

    def ban_and_penalise(self, logits: Any, rows: list[Row]) -> None:
        if self.banned is not None:
            logits[:, self.take(self.banned)] = -math.inf
        for place, row in enumerate(rows):
            if row in self.banned_first:
                logits[place, self.take(self.banned_first.pop(row))] = -math.inf
        if (penalty := self.repetition_penalty) != 1:
            places = [place * logits.shape[1] + token for place, row in enumerate(rows) for token in row.seen]
            seen = self.library.frombuffer(array.array("q", places), dtype=self.library.int64)
            flat = logits.reshape(-1)
            old = flat[seen]
            flat[seen] = self.library.where(old < 0, old * penalty, old / penalty)

    def race(self, logits: Any, device: torch.device, alone: bool) -> tuple[Any, Any]:
        """Chances over noise, and their tokens unless those are all, in order.

        For a prompt that is `alone`, each token has its own noise: slower, but multinomial's very tokens.
        """
        shape = logits.shape
        tokens = None
        if self.top_k and self.top_k < shape[1]:
            logits, tokens = self.shortlist(logits, self.top_k)
        best = self.library.amax(logits, 1)[:, None] if tokens is None else logits[:, :1]
        chances = self.library.exp((logits - best) / self.temperature)  # up to a factor: the best has 1
        if self.top_p is not None:
            totals = chances.sum(1)[:, None]
            if tokens is None:  # only those are sorted that could be needed: the rest add up to less than 1 - p
                needed = (chances >= totals * ((1 - self.top_p) / shape[1])).sum(1).max()
                chances, tokens = self.find_top(chances, max(1, int(needed)))
            if self.top_p < 1:
                chances[:, 1:] *= chances.cumsum(1)[:, :-1] < self.top_p * totals
        if self.min_p:
            chances *= chances >= self.min_p
        if alone and tokens is not None:
            noise = self.draw_noise(shape, device, lambda drawn: self.gather(drawn, tokens))
        else:
            noise = self.draw_noise(logits.shape, device, lambda drawn: drawn[:, : chances.shape[1]])
        return chances / noise, tokens

    def shortlist(self, logits: Any, k: int) -> tuple[Any, Any]:
        """The k likeliest logits and their tokens, in order, and then some -inf. A tie for k-th place stays in."""
        top, tokens = self.find_top(logits, k + 1)
        if (top[:, k - 1] != top[:, k]).all():
            top[:, k] = -math.inf
            return top, tokens
        top, tokens = self.find_top(logits, logits.shape[1])
        top[top < top[:, k - 1 : k]] = -math.inf
        return top, tokens

    def draw_noise(self, shape: Any, device: torch.device, pick: Callable[[Any], Any]) -> Any:
        """What is picked of that which `exponential_` would draw."""
        source = self.generator.device if self.generator else device
        if source.type == device.type == "cpu":  # there it is -log(1 - u), so pick before the logarithm
            uniform = torch.rand(shape, dtype=torch.float64, device=source, generator=self.generator)
            return -self.library.log1p(-pick(self.take(uniform)))
        noise = torch.empty(shape, dtype=torch.float32, device=source).exponential_(generator=self.generator)
        return pick(self.take(noise.clamp_(min=1e-30).to(device)))  # MPS can draw -0.0


# ==== 7. TinyLM: the public class ====

Messages = Sequence[Settings]
Progress = Callable[[int, int], None]
Yes = Literal[True]
No = Literal[False]


class Keywords(TypedDict, total=False):
    """The options of `complete`, `stream` and `chat`."""

    temperature: float  # 0.8; 0 is greedy
    top_k: int | None  # 40
    top_p: float | None
    min_p: float | None
    repetition_penalty: float
    seed: int | None
    generator: torch.Generator | None
    stop: str | Sequence[str] | None
    slide: int | None  # a quarter of the window
    cache: PromptCache | None


class TinyLM(Network):
    """The network, with loading, saving, generation and text."""

    _tokenizer: "Tokenizer | Files | None" = None  # files until first used: token ids need no readable tokenizer
    _why_no_tokenizer = "put its tokenizer.json beside the weights, or assign model.tokenizer"
    _int8: dict[nn.Module, "Int8"] | None = None  # copies of the matrices, where they were asked for

    @classmethod
    def from_pretrained(
        cls,
        path: AnyPath,
        device: str | torch.device = "cpu",
        *,
        dtype: torch.dtype = torch.float32,
        quantize: str | None = None,
        revision: str | None = None,
    ) -> Self:
        """Load a model folder or a Hub id, in eval mode. `quantize="int8"` speeds up generation."""
        folder = fetch_folder(path, revision)
        if folder.is_file():
            raise ValueError(f"{folder} is a file: pass the model's folder, or load a checkpoint with from_checkpoint")
        config, state, tokenizer = read_between_saves(folder, read_folder)
        model = assemble_model(cls, state, config, device, dtype, quantize)
        model._tokenizer = tokenizer
        return model

    @classmethod
    def from_checkpoint(
        cls,
        path: AnyPath,
        device: str | torch.device = "cpu",
        *,
        n_head: int | None = None,
        activation: str | None = None,
        trust: bool = False,
        quantize: str | None = None,
    ) -> Self:
        """Load a harness checkpoint or a bare state_dict, with the tokenizer.json beside it if that fits."""
        checkpoint = read_checkpoint(Path(path), trust, "trust=True (--trust-checkpoint)")
        state = checkpoint.get("model", checkpoint) if isinstance(checkpoint, dict) else None
        if not isinstance(state, dict):
            raise ValueError(f"{path} holds no state_dict: save one with torch.save(model.state_dict(), path)")
        state = {name: tensor.clone() for name, tensor in unwrap_state(state).items()}  # so as to outlive the file
        sources = {"you": {"n_head": n_head, "activation": activation}, **find_settings(checkpoint)}
        config = infer_harness_config(state, sources)
        model = assemble_model(cls, state, config, device, torch.float32, quantize)
        try:
            tokenizer = Tokenizer.from_file(Path(path).parent)
            check_fit(tokenizer, model.vocab_size, presumed=True)
            model.tokenizer = tokenizer
        except (OSError, ValueError) as error:
            model._why_no_tokenizer = str(error)
        return model

    def save_pretrained(self, folder: AnyPath) -> None:
        """Write the weights, the config, the tokenizer and this file. The folder's add-ons keep working."""
        if change := find_change(self):
            raise ValueError(f"{change} has been changed in a way that config.json cannot say: use torch.save")
        state = unwrap_state(self.state_dict())
        widest = functools.reduce(torch.promote_types, {tensor.dtype for tensor in state.values()})
        plain = assemble_model(TinyLM, state, infer_config(state, vars(self.config)), self.tok.weight.device, widest)
        plain._tokenizer = self._tokenizer
        if is_customised(self):
            check_same_logits(self, plain)
        with stage_files(Path(folder), check_nothing_is_lost) as stage:
            write_model(stage, plain)

    @property
    def tokenizer(self) -> "Tokenizer | None":
        tokenizer = self._tokenizer
        if isinstance(tokenizer, dict):
            tokenizer = Tokenizer(tokenizer[TOKENIZER], tokenizer)
            check_fit(tokenizer, self.vocab_size)
            self._tokenizer = tokenizer
        return tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: "Tokenizer | None") -> None:
        if tokenizer is not None:
            if not hasattr(tokenizer, "encode_prompt"):  # each copy of this file has its own Tokenizer class
                raise TypeError(f"assign a Tokenizer.from_file(path) of this module, not a {type(tokenizer)}")
            check_fit(tokenizer, self.vocab_size)
            is_another = get_tokenizer_files(self).get(TOKENIZER, tokenizer.source) != tokenizer.source
            if is_another or self.config.eos_token_id is None:
                self.config = dataclasses.replace(self.config, eos_token_id=tokenizer.eos_token_id)
        self._tokenizer = tokenizer

    def generate(
        self,
        ids: Tensor,
        max_new_tokens: int,
        temperature: float = 0.8,
        top_k: int | None = 40,
        stop_id: int | None = None,
        *,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
        generator: torch.Generator | None = None,
        attention_mask: Tensor | None = None,
        slide: int = 1,
    ) -> Tensor:
        """Continue ids (B, T) to (B, T + n). Each row ends at its own `stop_id` and is padded with it.

        `attention_mask` is 0 on left padding. A full window drops `slide` tokens and is computed again.
        """
        check_ids(ids)
        prompts = strip_padding(ids, attention_mask)
        check_id_range(ids if attention_mask is None else ids[attention_mask.bool()], self.vocab_size)
        if stop_id is not None:
            check_integer("stop_id", stop_id, 0, self.vocab_size - 1)
        limits = Limits(self.block_size, slide, max_new_tokens, frozenset(as_list(stop_id)))
        rows = [Row(prompt, limits) for prompt in prompts]
        for _ in self._run(rows, Sampler(temperature, top_k, top_p, min_p, repetition_penalty, generator)):
            pass
        longest = max(len(row.ids) for row in rows)
        new = [row.ids + row.ids[-1:] * (longest - len(row.ids)) for row in rows]
        return torch.cat([ids, torch.tensor(new, dtype=torch.int64, device=ids.device)], dim=1)

    @overload
    def complete[Texts: (str, list[str])](
        self, prompt: Texts, max_new_tokens: int = 200, *, details: No = ..., **options: Unpack[Keywords]
    ) -> Texts: ...
    @overload
    def complete(
        self, prompt: str, max_new_tokens: int = 200, *, details: Yes, **options: Unpack[Keywords]
    ) -> "Completion": ...
    @overload
    def complete(
        self, prompt: list[str], max_new_tokens: int = 200, *, details: Yes, **options: Unpack[Keywords]
    ) -> list["Completion"]: ...
    def complete(
        self, prompt: Any, max_new_tokens: int = 200, *, details: bool = False, **options: Unpack[Keywords]
    ) -> Any:
        """The text that follows the prompt, or a list for a list. With `details=True`, each is a `Completion`.

        The options are temperature, top_k, top_p, min_p, repetition_penalty, seed or generator, stop, slide and cache.
        """
        many = isinstance(prompt, list | tuple)
        prompts = label_items("prompts", prompt) if many else {"": prompt}
        results = list(Writer(self, prompts, False, max_new_tokens, details=details, **options).finish())
        return results if many else results[0]

    @overload
    def chat(
        self, messages: Messages, max_new_tokens: int = 200, *, details: No = ..., **options: Unpack[Keywords]
    ) -> str: ...
    @overload
    def chat(
        self, messages: Messages, max_new_tokens: int = 200, *, details: Yes, **options: Unpack[Keywords]
    ) -> "Completion": ...
    @overload
    def chat(
        self, messages: Sequence[Messages], max_new_tokens: int = 200, *, details: No = ..., **options: Unpack[Keywords]
    ) -> list[str]: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], max_new_tokens: int = 200, *, details: Yes, **options: Unpack[Keywords]
    ) -> list["Completion"]: ...
    def chat(
        self, messages: Any, max_new_tokens: int = 200, *, details: bool = False, **options: Unpack[Keywords]
    ) -> Any:
        """The reply to [{"role": "system", "user" or "assistant", "content": text}, ...], or a list for a list of such.

        If the last message is the assistant's, the reply is the rest of it.
        """
        many = any(isinstance(item, list | tuple) for item in as_list(messages))
        prompts = label_items("conversations", messages) if many else {"": messages}
        results = list(Writer(self, prompts, True, max_new_tokens, details=details, **options).finish())
        return results if many else results[0]

    def stream(self, prompt: str | Messages, max_new_tokens: int = 200, **options: Unpack[Keywords]) -> Iterator[str]:
        """`complete` for a string or `chat` for messages, in pieces as they come."""
        return Writer(self, {"": prompt}, not isinstance(prompt, str), max_new_tokens, **options).stream()

    def encode_chat(self, messages: Messages) -> tuple[list[int], list[bool]]:
        """A whole conversation's ids, and a mask that is true on each reply and its end token, for fine-tuning."""
        return ChatFormat(require_tokenizer(self)).encode_with_mask(check_messages(messages))

    @overload
    def score(
        self, text: str, context: str = "", *, stride: int | None = None, progress: Progress | None = None
    ) -> "Score": ...
    @overload
    def score(
        self, text: list[str], context: str = "", *, stride: int | None = None, progress: Progress | None = None
    ) -> list["Score"]: ...
    def score(
        self, text: str | list[str], context: str = "", *, stride: int | None = None, progress: Progress | None = None
    ) -> "Score | list[Score]":
        """How well it predicts a text of any length, or each of a list. The `context` is read first, and not scored.

        Windows move on by `stride` tokens (default: half a window). `progress` gets the tokens done and their total.
        """
        many = isinstance(text, list | tuple)
        tokenizer = require_tokenizer(self)
        context = compose_hangul(tokenizer, check_text("context", context))
        labelled = label_items("texts", text) if many else {"": text}
        texts = map_labelled(functools.partial(ScoredText, tokenizer, context), labelled)
        stride = max(1, self.block_size // 2) if stride is None else stride
        check_integer("stride", stride, 1, self.block_size)
        predict_texts(self, texts, stride, progress)
        scores = [one.summarise() for one in texts]
        return scores if many else scores[0]

    def _run(self, rows: list[Row], sampler: Sampler, cache: PromptCache | None = None) -> Iterator[tuple[Row, int]]:
        """The token loop, in groups of at most 64 rows and about 256 MB of cache."""
        token_bytes = 4 * self.config.n_layer * sum(self.config.head_counts[1:]) * self.config.d_head
        budget = 256 * 2**20 // token_bytes
        loan = cache._lend(self._take_fingerprint()) if cache else contextlib.nullcontext(Memory())
        with loan as memory:
            for group in group_by_length(rows, lambda row: max(row.longest, budget // 64), budget):
                yield from generate_tokens(self._choose_reader(memory, group, sampler), group, sampler)

    def _choose_reader(self, memory: Memory, rows: list[Row], sampler: Sampler | None) -> Reader:
        """Scoring has no rows and no sampler."""
        if is_customised(self):
            return Reader(self)
        is_long_batch = len(rows) > 1 and rows[0].limits.max_new_tokens >= 16
        return CachedReader(self, bind_kernels(self, self._int8, pack=is_long_batch), memory, rows)

    def _take_fingerprint(self) -> Any:
        """What changes with any weight: each vector, and each matrix's product with a row that has no pattern."""
        tok = self.tok.weight
        with torch.no_grad(), disable_autocast(tok.device):
            tensors = (p.float() for _, p in self.named_parameters(remove_duplicate=False))
            sums = torch.cat([p @ make_probe(p.size(1))[0].to(p) if p.dim() == 2 else p.flatten() for p in tensors])
        return self.config, tok.device, tok.dtype, self._int8 is None, sums.tolist()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Record what shapes cannot show: as metadata, and where a default would be wrong also as a tensor of JSON
        bytes, which survives copying into another dict."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        change = find_change(self)
        record = {"changed": change} if change else dict(vars(self.config))
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["tinyllm"] = record
        network = dataclasses.replace(self.config, eos_token_id=None)  # end tokens change no logits
        if change or network.activation != "gelu" or network.format_version > 1:
            text = json.dumps(record if change else vars(network)).encode()
            destination[prefix + RECORD] = torch.tensor([*text], dtype=torch.float32, device=self.tok.weight.device)

    def _load_from_state_dict(self, state: State, prefix: str, metadata: Any, *args: Any) -> None:  # type: ignore[override]
        """A recorded setting that this model does not share counts as an unexpected key, as `strict` rules on those."""
        record = read_record(state.pop(prefix + RECORD)) if prefix + RECORD in state else metadata.get("tinyllm", {})
        _, _, unexpected_keys, _ = args
        for name in record.keys() & {"n_head", "activation", *list_later_keys(1)}:
            if record[name] != getattr(self.config, name):
                unexpected_keys.append(f"{name}={record[name]}")
        super()._load_from_state_dict(state, prefix, metadata, *args)


def require_tokenizer(model: TinyLM) -> "Tokenizer":
    if model.tokenizer is None:
        raise ValueError(f"this model has no tokenizer: {model._why_no_tokenizer}")
    return model.tokenizer


# ==== 8. Changed models: hooks, adapters and subclasses are never skipped ====

WRAPPERS = re.compile(r"\.(_orig_mod|_checkpoint_wrapped_module)\b")  # these leave the results as they are
TRAITS = ("eps", "activation", "norm_first", "batch_first", "num_heads", "max_norm", "elementwise_affine", "rope_theta")
MODE_LOCK = threading.RLock()  # held while a model is put in eval mode for one forward pass


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def is_plain(part: nn.Module) -> bool:
    kinds = (Attention, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.Linear, nn.LayerNorm)
    return type(part) in kinds and not is_hooked(part)


def record_structure(model: Network) -> dict[str, tuple[Any, ...]]:
    """Everything but the weights that decides what the layers compute."""
    return {
        WRAPPERS.sub("", name): (type(module), *map(vars(module).get, TRAITS))
        for name, module in model.named_modules(remove_duplicate=False)
        if name.partition(".")[0] in ("tok", "pos", "drop", "blocks", "head")
    }


def find_change(model: Network) -> str | None:
    """The first part that is no longer what the config says."""
    return next((name for name, part in record_structure(model).items() if part != model._as_built.get(name)), None)


def is_customised(model: Network) -> bool:
    """Whether `forward` may compute something other than a `Backend` does."""
    modules = list(model.modules())
    kinds = {(type(p), p.dtype) for module in modules for p in module._parameters.values() if p is not None}
    return (
        any(map(is_hooked, modules))
        or bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
        or type(model).forward is not Network.forward
        or type(model).__call__ is not Network.__call__
        or record_structure(model) != model._as_built
        or kinds != {(nn.Parameter, model.tok.weight.dtype)}
    )


def disable_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def run_forward(model: Network, ids: Tensor, keep: Tensor) -> Tensor:
    """The logits that `forward` gives in eval mode. It may take targets, and return a loss beside them."""
    parameters = inspect.signature(model.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    with MODE_LOCK, torch.no_grad(), disable_autocast(ids.device):
        training = [module for module in model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            output = model(*[ids] * max(1, len(required)))
        finally:
            for module in training:
                module.training = True
    for tensor in sorted(list_outputs(output), key=lambda tensor: tensor.shape[-1:] != (model.vocab_size,)):
        if tensor.shape[:-1] in (ids.shape, (ids.numel(),)):
            return tensor.flatten(0, -2)[keep]
    raise ValueError("forward returns no logits of the shape (batch, tokens, vocab_size): return them too")


def list_outputs(output: Any) -> list[Tensor]:
    """The tensors that a `forward` has returned. Where one is called the logits, only that one."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(named, Tensor):
        return [named]
    parts = output if isinstance(output, list | tuple) else []
    if isinstance(output, Mapping):
        parts = list(output.values())
    elif dataclasses.is_dataclass(output):
        parts = [getattr(output, field.name) for field in dataclasses.fields(output)]
    return [tensor for part in parts for tensor in list_outputs(part)]


def check_same_logits(model: Network, plain: Network) -> None:
    places = torch.arange(min(model.block_size, 1024), device=model.tok.weight.device)
    ids = places[None] * 7919 % model.vocab_size  # from all over
    theirs = run_forward(model, ids, places)
    ours = run_forward(plain, ids, places)
    rounding = torch.finfo(ours.dtype).eps ** (2 / 3) * ours.abs().max()
    if theirs.shape != ours.shape or not (theirs - ours).abs().max() <= rounding:
        raise ValueError("this model's forward or hooks change its logits, which a folder cannot say: use torch.save")


# ==== 9. Kernels: the fastest sound matrix product for this CPU ====
# Most are private to torch, so each is checked once. The choice follows the CPU and the shapes, never a stopwatch.

SMALL_MATRIX = 2**18  # weights: with fewer, a few rows are too little work to repay another kernel


def choose_dtype(like: Tensor) -> torch.dtype:
    """For activations and the cache. On a CPU, attention is slow in half precision."""
    return torch.float32 if like.is_cpu and like.element_size() < 4 else like.dtype


def bind_kernels(model: Network, int8: dict[nn.Module, "Int8"] | None = None, pack: bool = False) -> Parts:
    """With `pack`, the matrices are copied into oneDNN's own layout, which a long batch repays."""
    tok = model.tok.weight
    has_int8 = tok.is_cpu and tok.dtype != torch.float64 and sys.platform != "win32"  # there the kernel is scalar

    def bind(module: Any) -> Function:
        exact = bind_kernel(module, choose_dtype(tok), pack)
        if int8 is None or not has_int8 or not isinstance(module, nn.Linear | Attention):
            return exact
        weight, bias = get_weight_and_bias(module)
        fewest = 2 * SMALL_MATRIX if module is model.head else SMALL_MATRIX  # the head must also repay `refine_best`
        if weight.numel() < fewest or weight.size(1) % 32 or not is_sound(Int8):
            return exact
        fingerprint = exact(make_probe(weight.size(1)))
        if module not in int8 or not int8[module].fingerprint.equal(fingerprint):
            int8[module] = Int8(weight, bias, fingerprint)
        rough = functools.partial(refine_best, int8[module], weight) if module is model.head else int8[module]
        return lambda x: rough(x) if 0 < x.shape[0] <= 4 else exact(x)  # more rows would gain only with int8 inputs too

    with torch.inference_mode(), disable_autocast(tok.device):
        return Parts(model, bind)


def bind_kernel(module: Any, dtype: torch.dtype, pack: bool = False) -> Function:
    """What runs a table, a norm or a linear layer on activations of this dtype."""
    if isinstance(module, nn.Embedding):
        return functools.partial(F.embedding, weight=module.weight)
    if isinstance(module, nn.RMSNorm):
        gain = module.weight.to(dtype)
        return lambda x: F.rms_norm(x, module.normalized_shape, gain, module.eps)
    weight, bias = get_weight_and_bias(module)
    if weight.dim() == 2:
        return bind_float(weight, bias, dtype, pack)
    weight, bias = weight.to(dtype), bias.to(dtype)
    return lambda x: torch.layer_norm(x, module.normalized_shape, weight, bias, module.eps)


def get_weight_and_bias(module: Any) -> tuple[Tensor, Tensor]:
    is_attention = isinstance(module, nn.MultiheadAttention)
    weight, bias = (module.in_proj_weight, module.in_proj_bias) if is_attention else (module.weight, module.bias)
    return weight, weight.new_zeros(len(weight)) if bias is None else bias


def bind_float(weight: Tensor, bias: Tensor, dtype: torch.dtype, pack: bool) -> Function:
    if weight.dtype != dtype:
        return lambda x: F.linear(x.to(weight.dtype), weight, bias).to(dtype)
    if not (weight.is_cpu and dtype == torch.float32 and weight.is_contiguous() and is_sound(bind_onednn)):
        return lambda x: F.linear(x, weight, bias)
    columns = weight.T
    onednn = bind_onednn(weight, bias, pack)
    slices = (bias.view(8, -1, 1), weight.view(8, -1, weight.size(1))) if len(weight) % 8 == 0 else None
    few_rows = 2**20 / weight.numel() if weight.numel() < SMALL_MATRIX else 1

    def multiply(x: Tensor) -> Tensor:
        if x.shape[0] < few_rows:
            return x.mm(columns).add_(bias)
        if x.shape[0] == 1 and slices:  # eight slices spread over threads, where one thin product does not
            return torch.baddbmm(*slices, x.T.expand(8, -1, -1)).view(1, -1)
        return onednn(x)

    return multiply


def bind_onednn(weight: Tensor, bias: Tensor, pack: bool = True) -> Function:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16) if pack else weight
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


class Int8:
    """A linear layer in int8, with a scale for each output, and a fingerprint that changes with the float weights."""

    def __init__(self, weight: Tensor, bias: Tensor, fingerprint: Any = None) -> None:
        largest = torch.maximum(weight.amax(1), -weight.amin(1)).float()
        self.scales = largest.clamp_(min=1e-30).div_(126.9).bfloat16()  # with room for that rounding
        self.values = weight.new_empty(weight.shape, dtype=torch.int8)
        for start in range(0, len(weight), 256):  # in slices, to need little memory
            rows = slice(start, start + 256)
            self.values[rows] = (weight[rows] / self.scales[rows, None].float()).round_()
        self.bias = bias.to(torch.float32, copy=True)
        self.fingerprint = fingerprint

    def __call__(self, x: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(x.bfloat16(), self.values, self.scales) + self.bias


def refine_best(head: Int8, weight: Tensor, x: Tensor) -> Tensor:
    """The head suffers most from int8, so its best logits are redone in float."""
    logits = head(x)
    best = logits.topk(min(64, logits.size(1)), sorted=False).indices
    redone = torch.bmm(F.embedding(best, weight).float(), x.unsqueeze(2)).squeeze(2)
    return logits.scatter_(1, best, redone + head.bias[best])


@functools.cache
def make_probe(width: int) -> Tensor:
    """A row with no pattern, whose product with a matrix shows any edit to it."""
    return torch.arange(width, dtype=torch.float32, device="cpu").square().cos()[None]


@functools.cache
def is_sound(bind: Callable[[Tensor, Tensor], Function]) -> bool:
    """Whether an x86 kernel exists and is right."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    signs = make_probe(72 * 64).sign().view(72, 64)
    try:
        result = bind(signs, signs[:, 1].clone())(signs[:19])
        return result.allclose(F.linear(signs[:19], signs, signs[:, 1]), rtol=0.02, atol=0.05)
    except (AttributeError, RuntimeError, TypeError):
        return False


# ==== 10. Tokenizer: byte-level BPE and characters ====

CHAT_TOKENS = ("<|user|>", "<|assistant|>", "<|eot|>")
CONTROL_TOKENS = ("<|endoftext|>", *CHAT_TOKENS)
END_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "[EOS]", "<EOS>", "<|end_of_text|>", "<|im_end|>")
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
ASCII_WORDS = re.compile(r"'s|'t|'re|'ve|'m|'ll|'d| ?[A-Za-z]+| ?[0-9]+| ?[^\sA-Za-z0-9]+|\s+(?!\S)|\s+", re.ASCII)

# A byte-level vocabulary spells each byte as one printable character: itself, or else the next one from U+0100 on.
UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_OF = {chr(256 + UNPRINTABLE.index(byte) if byte in UNPRINTABLE else byte): byte for byte in range(256)}


class Tokenizer:
    """A tokenizer.json. `vocab` maps tokens to ids, and `vocab_size` is the highest id plus one."""

    def __init__(self, source: bytes, companions: Files | None = None) -> None:
        check_contents(TOKENIZER, source)
        try:
            spec = {"added_tokens": [], **json.loads(source)}
            self.source = source.decode(json.detect_encoding(source)).encode()  # as UTF-8, for other readers
            spec["model"].pop("dropout", None)  # a training aid that makes encoding random
            for token in spec["added_tokens"]:
                is_a_byte = re.fullmatch("<0x[0-9A-F]{2}>", token["content"])  # which is text, whatever its flag
                token["special"] = not is_a_byte and bool(token.get("special") or token["content"] in CONTROL_TOKENS)
            self._added = {token["content"] for token in spec["added_tokens"]}
            kind = find_builtin_kind(spec)
            self._codec = BuiltinCodec(spec, kind) if kind else LibraryCodec(spec)
            self.kind = self._codec.kind
            self.vocab = self._codec.vocab
            self._ids = set(self.vocab.values())
            if not all(type(i) is int and i >= 0 for i in self._ids):
                raise ValueError("every token id must be an integer of at least 0")
            self.vocab_size = max(self._ids) + 1
        except Exception as error:  # any part of the file may be missing or of the wrong type
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read tokenizer.json: {cause}") from None
        self._read_companions(companions or {})

    def _read_companions(self, files: Files) -> None:
        """The special tokens, the chat template and the end tokens, from transformers' files."""
        self._companions = files
        settings = parse_json(TOKENIZER_CONFIG, files.get(TOKENIZER_CONFIG, b"{}"))
        self._named = find_named_tokens(parse_json(SPECIAL_TOKENS, files.get(SPECIAL_TOKENS, b"{}")) | settings)
        marks = {*CONTROL_TOKENS, *(token for token in self._named.values() if len(token.strip()) > 1)}
        self._unlisted = (self.vocab.keys() & marks) - self._codec.special  # `encode` may spell these out
        self._codec.special |= self._unlisted
        self.special_ids = {self.vocab[token] for token in self._codec.special}

        self.chat_template = files[TEMPLATE].decode("utf-8-sig") if TEMPLATE in files else settings.get("chat_template")
        if isinstance(self.chat_template, list):
            self.chat_template = {entry["name"]: entry["template"] for entry in self.chat_template}.get("default")

        ends = [self.vocab[token] for token in (self._named.get("eos_token"), *END_TOKENS) if token in self.vocab]
        ends += self._codec.suffix[:1]
        ends += as_list(parse_json(GENERATION_CONFIG, files.get(GENERATION_CONFIG, b"{}")).get("eos_token_id"))
        self.end_ids = [i for i in dict.fromkeys([*ends, self.vocab.get("<|eot|>")]) if i in self._ids]
        self.eos_token_id = next((i for i in ends if i in self._ids), None)
        if self._codec.prefix:
            self._named.setdefault("bos_token", self.decode(self._codec.prefix[:1]))
        if self.eos_token_id is not None:
            self._named.setdefault("eos_token", self.decode([self.eos_token_id]))

    @property
    def files(self) -> Files:
        """What a folder holds of this tokenizer."""
        files = self._companions | {TOKENIZER: self.source}
        if self.chat_template or TEMPLATE in files or b'"chat_template"' in files.get(TOKENIZER_CONFIG, b""):
            files[TEMPLATE] = (self.chat_template or "").encode()  # an empty one overrules one that was taken away
        return files

    @classmethod
    def from_file(cls, path: AnyPath) -> "Tokenizer":
        """Read a tokenizer.json, or a folder's, with the files beside it that hold its end tokens and chat template."""
        if Path(path).is_dir():
            files = read_between_saves(Path(path), read_tokenizer_files)
            return cls(files.get(TOKENIZER) or require_file(Path(path, TOKENIZER)).read_bytes(), files)
        return cls(require_file(path).read_bytes())

    @classmethod
    def from_text(cls, text: str) -> "Tokenizer":
        """A token for each character of the text, in sorted order."""
        return cls.from_characters(sorted(set(check_text("text", text))))

    @classmethod
    def from_characters(cls, characters: Sequence[str]) -> "Tokenizer":
        """A token for each character, in the order given."""
        vocab = {character: i for i, character in enumerate(characters)}
        if not vocab or len(vocab) != len(characters) or any(len(character) != 1 for character in vocab):
            raise ValueError("a character vocabulary needs one or more single characters, all different")
        model = {"type": "BPE", "vocab": vocab, "merges": []}
        spec = {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model}
        return cls(json.dumps(spec, ensure_ascii=False).encode())

    def encode(self, text: str) -> list[int]:
        """The ids that the `tokenizers` package gives. Special tokens in the text are read as such."""
        return self.encode_prompt(text) + self._codec.suffix

    def encode_prompt(self, text: str) -> list[int]:
        """`encode` without the end marker that some files append."""
        return self._codec.prefix + self._codec.encode(check_text("text", text), plain=False)

    def encode_plain(self, text: str) -> list[int]:
        """The text alone, with special tokens in it spelled out as ordinary text."""
        ids = self._codec.encode(check_text("text", text), plain=True)
        for token in CONTROL_TOKENS:
            if self.vocab.get(token) in ids:
                raise ValueError(f"this tokenizer cannot spell {token} as plain text: remove it from the message")
        return ids

    def decode(self, ids: Iterable[int] | Tensor, skip_special_tokens: bool = False) -> str:
        ids = ids.tolist() if isinstance(ids, Tensor) else list(ids)
        if ids and not isinstance(ids[0], numbers.Integral):
            raise TypeError(f"decode takes one row of integer ids, such as ids[0], not {type(ids[0]).__name__} items")
        if unknown := set(ids) - self._ids:
            raise ValueError(f"token id {unknown.pop()} is not among the tokenizer's {len(self._ids)} ids")
        return self._codec.decode([i for i in ids if not (skip_special_tokens and i in self.special_ids)])

    def list_unused_rows(self, rows: int) -> list[int]:
        """The rows of an embedding that no token has."""
        return sorted(set(range(rows)) - self._ids) if len(self._ids) < rows else []

    @functools.cached_property
    def _unspaced(self) -> Tensor | None:
        """The ids that do not start with a space, if the others are more than a space alone."""
        spaced = {i for token, i in self.vocab.items() if token.startswith((" ", "Ġ", "▁"))}
        return torch.tensor(sorted(self._ids - spaced), dtype=torch.int64, device="cpu") if len(spaced) > 1 else None

    def save(self, path: AnyPath) -> None:
        path = Path(path, TOKENIZER) if Path(path).is_dir() else Path(path)
        with stage_files(path.parent) as stage:
            (stage / path.name).write_bytes(self.source)

    def __str__(self) -> str:
        name = "byte-level BPE" if getattr(self._codec, "merges", None) else self.kind.split()[0]
        return f"{name}, {self.vocab_size:,} tokens"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.files)


def find_named_tokens(settings: Settings) -> dict[str, str]:
    """`bos_token` and the like, from a tokenizer's settings in transformers' format."""
    extras = map(settings.get, ("extra_special_tokens", "model_specific_special_tokens"))
    groups = [group for group in extras if isinstance(group, dict)]
    named = {name: token for group in (settings, *groups) for name, token in group.items() if name.endswith("_token")}
    named = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: token for name, token in named.items() if isinstance(token, str)}


def find_builtin_kind(spec: Settings) -> str | None:
    """Which of "bytes" and "characters" a tokenizer.json is, if this file can reproduce it exactly."""
    model = spec["model"]
    split = spec.get("pre_tokenizer") or {}
    template = spec.get("post_processor") or {}
    decoder = (spec.get("decoder") or {}).get("type")
    extras = ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges", "fuse_unk")
    if (
        model.get("type", "BPE" if "merges" in model else None) != "BPE"
        or any(map(model.get, extras))
        or any(map(spec.get, ("normalizer", "piece_normalizer")))
        or any(token.get(flag) for token in spec["added_tokens"] for flag in ("lstrip", "rstrip", "single_word"))
        or (template.get("type", "ByteLevel") != "ByteLevel" and len(template.get("single", ())) != 1)
    ):
        return None
    is_byte_level = split.get("type") == "ByteLevel"  # a later file says so in its model, and has the pattern here
    is_gpt2_split = split == {"type": "Split", "pattern": {"Regex": {"pattern": GPT2_WORDS, "syntax": "fancy_regex"}}}
    if (is_byte_level or (is_gpt2_split and model.get("byte_level"))) and decoder in ("ByteLevel", None):
        return None if model.get("unk_token") else "bytes"
    return None if split or model["merges"] or model.get("byte_level") or decoder != "Fuse" else "characters"


def make_unknown_error(text: str) -> ValueError:
    code = f" (U+{ord(text):04X})" if len(text) == 1 else ""
    return ValueError(f"{text!r}{code} is not in the vocabulary: remove it")


class BuiltinCodec:
    """Byte-level BPE, or a token a character."""

    def __init__(self, spec: Settings, kind: str) -> None:
        self.kind = kind
        self.prefix: list[int] = []
        self.suffix: list[int] = []
        pre_tokenizer = spec.get("pre_tokenizer") or {}
        self.leading_space = pre_tokenizer.get("add_prefix_space")
        self.split = split_words if pre_tokenizer.get("use_regex", True) else lambda text: [text]
        self.words: dict[str, list[int]] = {}  # those that have been encoded
        self.pieces = pieces = spec["model"]["vocab"]
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"])
        self.merges = {(pieces[a], pieces[b]): (rank, pieces[a + b]) for rank, (a, b) in enumerate(pairs)}
        self.unknown = pieces.get(spec["model"].get("unk_token"))
        self.byte_ids = [pieces.get(spelling) for spelling in BYTE_OF]

        added = {token["content"]: token for token in spec["added_tokens"] if token["content"]}
        new = [content for content in added if content not in pieces]
        self.vocab: dict[str, int] = pieces | {content: i for i, content in enumerate(new, len(pieces))}
        self.special = {content for content, token in added.items() if token.get("special")}
        self.finders = []
        for normalized in (False, True):  # the order in which `tokenizers` looks for added tokens
            if contents := [content for content in added if bool(added[content].get("normalized")) is normalized]:
                self.finders.append(match_any(contents))

        self.bytes_of = {}
        for token, i in self.vocab.items():
            is_spelled = kind == "bytes" and token in pieces and BYTE_OF.keys() >= set(token)
            self.bytes_of[i] = bytes(map(BYTE_OF.__getitem__, token)) if is_spelled else token.encode()
        # An added token such as § shares its id with a byte. It is meant wherever that byte makes no character.
        shared = added.keys() & BYTE_OF.keys() & pieces.keys() if kind == "bytes" else ()
        self.lone_bytes = {0xDC00 + BYTE_OF[token]: token for token in shared}
        self.unfinished = ("\ufffd", *shared)  # text that ends so may be half a character

    def encode(self, text: str, plain: bool, depth: int = 0) -> list[int]:
        """Cut out the added tokens, one pass a finder, and encode what lies between them."""
        if depth == len(self.finders):
            return self.encode_bytes(text) if self.kind == "bytes" else self.encode_characters(text)
        ids = []
        done = 0
        for match in self.finders[depth].finditer(text):
            if not (plain and match[0] in self.special):
                ids += [*self.encode(text[done : match.start()], plain, depth + 1), self.vocab[match[0]]]
                done = match.end()
        return ids + self.encode(text[done:], plain, depth + 1)

    def encode_characters(self, text: str) -> list[int]:
        ids = list(map(self.pieces.get, text, itertools.repeat(self.unknown)))
        if None in ids:
            raise make_unknown_error(text[ids.index(None)])
        return ids

    def encode_bytes(self, text: str) -> list[int]:
        ids: list[int] = []
        tokens: Any
        for word in self.split(" " + text if self.leading_space and text and text[0] != " " else text):
            if (tokens := self.words.get(word)) is None:
                tokens = [self.byte_ids[byte] for byte in word.encode()]
                if None in tokens:
                    readable = word.encode()[: tokens.index(None)].decode(errors="ignore")
                    raise make_unknown_error(word[len(readable)])
                tokens = merge_pairs(tokens, self.merges)
                if len(word) < 64 and len(self.words) < 100_000:
                    self.words[word] = tokens
            ids += tokens
        return ids

    def decode(self, ids: list[int]) -> str:
        data = b"".join(map(self.bytes_of.__getitem__, ids))
        if self.lone_bytes:
            data = data.decode(errors="surrogateescape").translate(self.lone_bytes).encode(errors="surrogateescape")
        return data.decode(errors="replace")


def match_any(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def split_words(text: str) -> list[str]:
    """GPT-2's splitting. `re` has no Unicode categories, so it sees an ASCII stand-in for each other character."""
    if text.isascii():
        return ASCII_WORDS.findall(text)
    stand_ins = {}
    for character in set(text):
        if not character.isascii():
            kind = {"L": "a", "N": "0"}.get(unicodedata.category(character)[0], "!")
            stand_ins[ord(character)] = "\t" if character.isspace() else kind
    return [text[word.start() : word.end()] for word in ASCII_WORDS.finditer(text.translate(stand_ins))]


def merge_pairs(ids: list[int], merges: Mapping[tuple[int, int], tuple[int, int]]) -> list[int]:
    """Merge neighbours, lowest rank first and then leftmost. A heap over a linked list keeps long words near linear."""
    ids = [*ids, -1]  # -1 marks both ends, and each place that a merge has emptied
    after = list(range(1, len(ids) + 1))
    before = list(range(-1, len(ids) - 1))
    heap = [(merges[pair], left) for left, pair in enumerate(itertools.pairwise(ids)) if pair in merges]
    heapq.heapify(heap)
    while heap:
        merge, left = heapq.heappop(heap)
        right = after[left]
        if merges.get((ids[left], ids[right])) == merge:
            ids[left] = merge[1]
            ids[right] = -1
            after[left] = after[right]
            before[after[right]] = left
            for a, b in ((before[left], left), (left, after[left])):
                if (ids[a], ids[b]) in merges:
                    heapq.heappush(heap, (merges[ids[a], ids[b]], a))
    return [token for token in ids if token >= 0]


class LibraryCodec:
    """Every other tokenizer.json, run by the `tokenizers` package."""

    unfinished: tuple[str, ...] = ("\ufffd",)
    unknown = -1

    def __init__(self, spec: dict[str, Any]) -> None:
        try:
            import tokenizers
        except ImportError:
            raise ValueError("this kind of tokenizer needs one more package: pip install tokenizers") from None
        model = spec["model"]
        if "merges" in model and not model.get("unk_token"):  # it would skip what it cannot spell, so have it say so
            model["vocab"] |= {token["content"]: token["id"] for token in spec["added_tokens"]}
            model["unk_token"] = uuid.uuid4().hex
            model["vocab"][model["unk_token"]] = self.unknown = max(model["vocab"].values()) + 1
        text = json.dumps(spec | {"truncation": None, "padding": None})
        self.kind = f"{spec['model'].get('type', 'model')} through tokenizers"
        self.reader: Any = tokenizers.Tokenizer.from_str(text)
        if hasattr(self.reader, "compile"):  # tokenizers 1.0 and later
            self.reader = self.reader.compile()
            self.encode_plain = functools.partial(self.reader.encode, encode_special_tokens=True)
        else:
            plain: Any = tokenizers.Tokenizer.from_str(text)
            plain.encode_special_tokens = True
            self.encode_plain = plain.encode
        self.vocab: dict[str, int] = {token: i for token, i in self.reader.get_vocab().items() if i != self.unknown}
        self.special = {token["content"] for token in spec["added_tokens"] if token.get("special")}

        # What the file's template puts around a text, found by encoding one with and without it.
        for probe in sorted(self.vocab.keys() - self.special):
            with contextlib.suppress(ValueError):
                if (bare := self.encode(probe, False)) and bare[0] not in self.reader.encode("").ids:
                    break
        whole = self.reader.encode(probe).ids
        at = next(at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
        self.prefix: list[int] = whole[:at]
        self.suffix: list[int] = whole[at + len(bare) :]

    def encode(self, text: str, plain: bool) -> list[int]:
        try:
            ids = (self.encode_plain if plain else self.reader.encode)(text, add_special_tokens=False).ids
            if self.unknown in ids:
                raise ValueError("a part of it is not in the vocabulary")
            return ids
        except Exception as error:  # the package raises no narrower class
            units = str.split if self.kind.startswith("WordLevel") else list
            if len(units(text)) == 1:
                raise make_unknown_error(text) from None
            for token in () if plain else self.special:
                text = text.replace(token, "")
            for unit in dict.fromkeys(units(text)):
                self.encode(unit, plain)
            raise ValueError(f"the tokenizer cannot encode {text[:40]!r}: {error}") from None

    def decode(self, ids: list[int]) -> str:
        return self.reader.decode(ids, skip_special_tokens=False)


# ==== 11. Text: from prompts to rows, and from their tokens to text ====


@dataclasses.dataclass(frozen=True)
class Completion:
    """A text and how it came about."""

    text: str
    ids: list[int]  # all that were drawn, an end token too
    logprobs: list[float]  # under the model itself, before temperature and the like
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int  # how many the model read


class Writer:
    """One call of `complete`, `stream` or `chat`."""

    def __init__(self, model: TinyLM, prompts: Labelled, is_chat: bool, /, max_new_tokens: int, **options: Any) -> None:
        for name in options:
            check_choice("an option", name, (*Keywords.__annotations__, "details"))
        self.model = model
        self.tokenizer = tokenizer = require_tokenizer(model)
        self.chat = ChatFormat(tokenizer) if is_chat else None
        self.cache = options.pop("cache", None)
        if self.cache is not None and not hasattr(self.cache, "_shelf"):  # each copy of this file has its class
            raise TypeError(f"cache must be a PromptCache(), not {self.cache!r:.60}")

        stops = as_list(options.pop("stop", None)) + (self.chat.stops if self.chat else [])
        self.stops = [check_stop(tokenizer, stop) for stop in stops]
        stop_ids = [tokenizer.vocab[stop] for stop in self.stops if stop in tokenizer._codec.special]
        ends = frozenset([*tokenizer.end_ids, *as_list(model.config.eos_token_id), *stop_ids])
        slide = options.pop("slide", None)
        slide = max(1, model.block_size // 4) if slide is None else slide
        self.limits = Limits(model.block_size, slide, max_new_tokens, ends)
        self.hidden = ends | tokenizer.special_ids

        if (seed := options.pop("seed", None)) is not None:
            check_integer("seed", seed, 0, 2**64 - 1)
            if options.get("generator"):
                raise ValueError("pass seed or generator, not both")
            options["generator"] = torch.Generator().manual_seed(int(seed))
        self.sampler = Sampler(**options)
        if unused := tokenizer.list_unused_rows(model.vocab_size):
            self.sampler.banned = torch.tensor(unused, device=model.tok.weight.device)
        self.texts = dict(map_labelled(self.start_row, prompts))

    def start_row(self, prompt: Any) -> tuple[Row, tuple["Detokenizer", "StopMatcher"]]:
        if self.chat:
            messages = check_messages(prompt)
            begun = messages[-1]["content"] if is_unfinished(messages[-1]) else ""
            ids, space = self.chat.encode_prompt(messages, self.model.block_size)
        else:
            begun = ""
            text = compose_hangul(self.tokenizer, check_text("the prompt", prompt))
            ids, space = encode_typed(self.tokenizer, text, self.tokenizer.encode_prompt)
        row = Row(ids, self.limits)
        if space and self.tokenizer._unspaced is not None:  # the first token has to bring it
            self.sampler.banned_first[row] = self.tokenizer._unspaced.to(self.model.tok.weight.device)
        detokenizer = Detokenizer(self.tokenizer, row.window, self.hidden, space)
        return row, (detokenizer, StopMatcher(self.stops, begun, strips=bool(self.chat)))

    def write(self) -> Generator[tuple[Row, str]]:
        """A piece of text for each token, maybe empty."""
        for row, token in self.model._run(list(self.texts), self.sampler, self.cache):
            detokenizer, stops = self.texts[row]
            piece = detokenizer.feed(token, is_last=bool(row.finish_reason))
            piece = stops.feed(piece, is_last=bool(row.finish_reason))
            if stops.found:
                row.finish_reason = "stop"
            yield row, piece

    def stream(self) -> Iterator[str]:
        if self.sampler.details:
            raise ValueError("stream gives only text: ask complete or chat for details")
        return (piece for _, piece in self.write() if piece)

    def finish(self, progress: Progress | None = None) -> Iterator[Any]:
        """Each prompt's result, as soon as it and all before it are written."""
        pieces: dict[Row, list[str]] = {row: [] for row in self.texts}
        done = 0
        with contextlib.closing(self.write()) as written:
            for row in self.texts:
                while not row.finish_reason:
                    writing, piece = next(written)
                    pieces[writing].append(piece)
                    done += bool(writing.finish_reason)
                    if progress:
                        progress(done, len(self.texts))
                text = "".join(pieces.pop(row))
                read = min(len(row.prompt), self.model.block_size)
                yield Completion(text, row.ids, row.logprobs, row.finish_reason, read) if self.sampler.details else text


class Detokenizer:
    """Turns one row's tokens into pieces of text, holding back half a character."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], hidden: frozenset[int], space: str) -> None:
        self.codec = tokenizer._codec
        self.hidden = hidden
        self.space = space  # which ended the prompt, and which the model writes again
        self.context = [token for token in prompt if token not in tokenizer.special_ids]  # spacing depends on it
        self.pending: list[int] = []

    def feed(self, token: int, is_last: bool) -> str:
        if token not in self.hidden:
            self.pending.append(token)
        if piece := self.release(is_last):
            piece = piece.removeprefix(self.space)
            self.space = ""
        return piece

    def release(self, is_last: bool) -> str:
        text = self.codec.decode(self.context + self.pending)
        ready = len(self.pending)
        if text.endswith(self.codec.unfinished) and not is_last:
            older = self.codec.decode(self.context + self.pending[:-4])
            if ready <= 8 or older + self.codec.decode(self.pending[-4:]) != text:
                return ""
            text = older  # a character has at most 4 bytes, so all but the newest 4 tokens are broken for good
            ready -= 4
        if not ready:
            return ""
        before = self.codec.decode(self.context)
        self.context = self.pending[:ready]
        self.pending = self.pending[ready:]
        return text[len(before) :] if text.startswith(before) else self.codec.decode(self.context)


class StopMatcher:
    """Lets text through up to the earliest stop string, holding back whatever may yet become one."""

    def __init__(self, stops: Sequence[str], begun: str, strips: bool) -> None:
        self.stops = stops
        self.strips = strips  # whether the whole loses the whitespace at its ends
        self.started = bool(begun.strip())
        self.held = begun  # a stop string may start in a reply's given start
        self.given = len(begun)  # how much of what is held is that
        self.found = False

    def feed(self, piece: str, is_last: bool) -> str:
        text = self.held + piece
        end = len(text)
        if not is_last:  # hold back from where a stop string may have begun
            for stop in self.stops:
                starts = range(max(0, len(text) - len(stop) + 1), end)
                end = next((start for start in starts if stop.startswith(text[start:])), end)
        for stop in self.stops:
            if 0 <= (start := text.find(stop, max(0, self.given - len(stop) + 1))) <= end:
                end = start
                self.found = True
        if self.strips:  # hold back whitespace too, until more follows
            end = len(text[:end].rstrip())
        piece = text[self.given : end]
        self.held = text[end:]
        self.given = max(0, self.given - end)
        if self.strips and not self.started:
            piece = piece.lstrip()
            self.started = bool(piece)
        return piece


def check_stop(tokenizer: Tokenizer, stop: Any) -> str:
    """Text, or one special token: those never show in the text."""
    stop = compose_hangul(tokenizer, check_text("stop", stop))
    if not stop:
        raise ValueError("a stop string is empty: leave it out")
    inside = [token for token in tokenizer._codec.special if token in stop]
    if inside and stop not in inside:
        raise ValueError(f"the stop string {stop!r} can never match: pass the special token {inside[0]} alone")
    return stop


def encode_typed(tokenizer: Tokenizer, prompt: str, encode: Callable[[str], list[int]]) -> tuple[list[int], str]:
    """The ids, and a last space if that is left out, to be written by the model as the start of its next word."""
    ids = encode(prompt)
    if not ids:
        raise ValueError(f"the prompt {prompt!r} is empty: it needs at least one token")
    if prompt.endswith(" ") and (shorter := encode(prompt[:-1])):
        is_own_token = shorter == ids[:-1] and tokenizer._unspaced is not None
        if is_own_token or shorter == ids:
            return shorter, " "
    return ids, ""


def compose_hangul(tokenizer: Tokenizer, text: str) -> str:
    """Hangul as whole syllables, unless the vocabulary spells it better in parts, as macOS often delivers it."""
    whole = re.sub("[\u1100-\u11ff]+", lambda parts: unicodedata.normalize("NFC", parts[0]), text)
    if whole == text:
        return text
    lengths = {}
    for spelling in (text, whole):
        with contextlib.suppress(ValueError):
            lengths[spelling] = len(tokenizer.encode(spelling))
    return min(lengths, key=lengths.__getitem__, default=whole)


# ==== 12. Scoring ====


@dataclasses.dataclass(frozen=True)
class Score:
    """How well the model predicts a text."""

    logprobs: list[float] = dataclasses.field(repr=False)  # natural logarithms, for every token after the first
    loss: float
    perplexity: float
    bits_per_char: float


class ScoredText:
    """A token that holds both the context's end and the text's start is the text's, as " park" is after "the "."""

    def __init__(self, tokenizer: Tokenizer, context: str, text: Any) -> None:
        text = compose_hangul(tokenizer, check_text("the text to score", text))
        self.ids = tokenizer.encode_prompt(context + text)
        unscored, _ = find_boundary(tokenizer, self.ids, tokenizer.encode_prompt(context))
        self.first = max(1, unscored)  # the first id that counts: nothing predicts the very first
        if self.first >= len(self.ids):
            fault = "too short" if text else "empty"
            raise ValueError(f"the text to score {text!r} is {fault}: nothing is left to predict")
        self.characters = len(text)
        if not unscored:  # the very first token is not predicted, so its characters do not count
            start = tokenizer.decode(self.ids[:1]).rstrip("\ufffd")
            if not (context + text).startswith(" "):
                start = start.lstrip(" ")  # some tokenizers add one
            self.characters = len(context + text) - len(start)
        self.logprobs: list[float] = []

    def list_windows(self, block_size: int, stride: int) -> Iterator[Window]:
        """Past the first, each moves on by `stride`."""
        first = self.first
        start = max(0, min(first + stride, len(self.ids)) - 1 - block_size)
        while first < len(self.ids):
            end = min(start + block_size + 1, len(self.ids))
            yield Window(tuple(self.ids[start : end - 1]), first - 1 - start, self.ids[end - 1])
            start += stride
            first = end

    def summarise(self) -> Score:
        nats = -math.fsum(self.logprobs)
        loss = nats / len(self.logprobs)
        perplexity = math.inf if loss > 709 else math.exp(loss)  # which would overflow
        return Score(self.logprobs, loss, perplexity, nats / math.log(2) / max(1, self.characters))


def predict_texts(model: TinyLM, texts: list[ScoredText], stride: int, progress: Progress | None) -> None:
    """Fill in the log-probability of each token that counts, from about a million tokens of windows at a time."""
    reader = model._choose_reader(Memory(), [], None)
    done = 0
    total = sum(len(text.ids) - text.first for text in texts)
    waiting = ((text, window) for text in texts for window in text.list_windows(model.block_size, stride))
    for taken in itertools.batched(waiting, 2**20 // model.block_size + 64):
        counts = collections.Counter(window for _, window in taken)
        logprobs: dict[Window, list[float]] = {window: [] for window in counts}
        for one in reader.plan(counts, min(CHUNK, 2**24 // model.vocab_size + 1)):  # 64 MB of logits
            wanted = list(zip(one.windows, one.list_wanted(), strict=True))
            targets = [token for w, own in wanted for token in (*w.ids[1:], w.last_target)[own.start : own.stop]]
            found = iter(reader.score(one, targets))
            for window, own in wanted:
                logprobs[window] += itertools.islice(found, len(own))
                done += len(own) * counts[window]
            if progress and targets:
                progress(done, total)
        for text, window in taken:
            text.logprobs += logprobs[window]


def find_boundary(tokenizer: Tokenizer, ids: list[int], known: list[int]) -> tuple[int, bool]:
    """How many ids lie within a start of their text, whose own ids are `known`, and whether the next lies partly so."""
    start = count = count_shared(ids, known)
    rest = tokenizer.decode(known[start:])  # which what follows may have made split otherwise
    while count < len(ids) and rest and rest.startswith(tokenizer.decode(ids[start : count + 1])):
        count += 1
    return count, tokenizer.decode(ids[start:count]) != rest


# ==== 13. Chat: the folder's Hugging Face template, or else the harness's format ====

HARNESS_CHAT = """\
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    <|user|>{{ message.content | trim }}<|eot|>
  {%- elif message.role == 'assistant' -%}
    <|assistant|>{% generation %}{{ message.content | trim }}<|eot|>{% endgeneration %}
  {%- else -%}
    {{ raise_exception('this chat format has no ' ~ message.role ~ ' role') }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}<|assistant|>{%- endif -%}"""
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")
EXAMPLE_CHAT = "a list such as [{'role': 'user', 'content': 'Hi'}]"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEMPLATE_SECONDS = 2  # of work for a template, and more for a long conversation
TEMPLATE_BYTES = 2**27  # of all that it builds, likewise


def check_messages(messages: Any) -> Messages:
    """The messages, checked, as transformers hands them to a template. Each content is one string."""
    if not isinstance(messages, list | tuple):
        raise TypeError(f"messages must be {EXAMPLE_CHAT}, not {messages!r:.60}")
    if not messages:
        raise ValueError(f"messages is empty: pass {EXAMPLE_CHAT}")
    roles = ["system", "user", "assistant"]
    return map_labelled(functools.partial(check_message, roles), label_items("messages", messages))


def check_message(roles: list[str], message: Any) -> Settings:
    if not isinstance(message, Mapping):
        raise TypeError(f"{message!r:.60} is not a dict: messages must be {EXAMPLE_CHAT}")
    plain = {key: value for key, value in message.items() if value is not None}
    check_choice("a message's role", plain.get("role"), roles)
    if "tool_calls" in plain and "tool" not in roles:
        roles.append("tool")
    if "content" in plain or "tool_calls" not in plain:
        parts = content if isinstance(content := plain.get("content"), list) else [content]
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        plain["content"] = "".join(check_text("a message's content", text) for text in texts)
    if reasoning := [plain[key] for key in REASONING_KEYS if key in plain]:
        plain["reasoning_content"] = reasoning[0]
        plain.setdefault("thinking", reasoning[0])
    return plain


def is_unfinished(last: Settings) -> bool:
    return last["role"] == "assistant" and "tool_calls" not in last


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """The value as plain data, since a template can call an object's methods, with each text changed."""
    if isinstance(value, Mapping):
        return {change(str(key)): map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(item, change) for item in value]
    if isinstance(value, str):
        return change(str.__str__(value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value if value is None or isinstance(value, bool) else f"<{type(value).__name__}>"


@functools.lru_cache(8)
def compile_template(source: str) -> Any:
    """As transformers does, in a sandbox, but with each value that it computes metered. jinja2 comes with torch."""
    from jinja2 import nodes

    def add_meter(parent: Any, child: Any) -> Any:
        is_argument = isinstance(parent, nodes.Filter | nodes.Call) and any(child is arg for arg in parent.args)
        is_used = isinstance(parent, nodes.Output) or (isinstance(parent, nodes.For) and child is parent.iter)
        is_made = isinstance(child, nodes.Call | nodes.Filter | nodes.BinExpr | nodes.Concat | nodes.Compare)
        if isinstance(parent, nodes.CallBlock) or not (is_argument or is_used or is_made):
            return child
        name = "meter_argument" if is_argument else "meter"
        return nodes.Filter(child, name, [], [], None, None, lineno=child.lineno, environment=sandbox)

    sandbox = make_sandbox()
    source = GENERATION_TAG.sub(lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generation"), source)
    tree = sandbox.parse(source)
    check_names(target.attr for target in tree.find_all(nodes.NSRef))
    for node in list(tree.find_all(nodes.Node)):
        for field, held in node.iter_fields():
            metered = [add_meter(node, child) for child in held] if type(held) is list else add_meter(node, held)
            setattr(node, field, metered)
    return sandbox.from_string(tree)


def make_sandbox() -> Any:
    from jinja2 import pass_context, utils
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    def to_json(x: Any, ensure_ascii: Any = False, indent: Any = None, separators: Any = None, **how: Any) -> str:
        return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, **how)

    def meter(context: Any, value: Any, size: int = 0) -> Any:
        context["<meter>"](size or sys.getsizeof(value))
        return (meter(context, item) for item in value) if inspect.isgenerator(value) else value  # as map gives

    def meter_argument(context: Any, value: Any) -> Any:  # a number may be a width, or a count of digits
        return meter(context, value, 100 * abs(value) if type(value) is int else 0)

    def multiply(context: Any, operator: str, a: Any, b: Any) -> Any:  # * and ** are metered before they are done
        is_repeated = operator == "**" or not all(isinstance(x, int | float) for x in (a, b))
        meter(context, None, math.prod(abs(x) if is_repeated and type(x) is int else sys.getsizeof(x) for x in (a, b)))
        return sandbox.binop_table[operator](a, b)

    sandbox: Any = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    sandbox.add_extension("jinja2.ext.loopcontrols")
    sandbox.intercepted_binops = {"*", "**"}
    sandbox.call_binop = multiply
    sandbox.filters.update(meter=pass_context(meter), meter_argument=pass_context(meter_argument))
    sandbox.filters["generation"] = pass_context(lambda context, text: context["<cut>"] + text + context["<cut>"])
    sandbox.filters["tojson"] = to_json
    sandbox.globals = {name: sandbox.globals[name] for name in ("range", "cycler", "joiner")}
    sandbox.globals["dict"] = lambda *args, **items: dict(*args, **items)  # the class would offer its other methods
    sandbox.globals["dict"].fromkeys = dict.fromkeys
    sandbox.globals["namespace"] = lambda *args, **items: utils.Namespace(check_names(dict(*args, **items)))
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=time.strftime, tools=None, documents=None)
    return sandbox


def check_names(names: Any) -> Any:
    if any(str(name).startswith("_") for name in names):
        raise ValueError("a name in a namespace that starts with _ is unsafe")
    return names


def make_meter(characters: int) -> Callable[[int], None]:
    """What is told each value's size, and stops a template that does too much for a conversation so long."""
    deadline = time.thread_time() + TEMPLATE_SECONDS + characters / 10_000
    room = TEMPLATE_BYTES + 1000 * characters

    def spend(size: int) -> None:
        nonlocal room
        room -= size
        if room < 0 or time.thread_time() > deadline:
            raise ValueError("it does too much work")

    return spend


class ChatFormat:
    """Everything about a format is read from what its template writes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template and (missing := [t for t in CHAT_TOKENS if t not in tokenizer.vocab]):
            raise ValueError(f"the tokenizer has no {missing[0]} and no chat template, so this model cannot chat")
        if tokenizer.chat_template and TorchVersion(version := importlib.import_module("jinja2").__version__) < "3.1.6":
            raise ValueError(f"a chat template can run code on jinja2 {version}: pip install -U 'jinja2>=3.1.6'")
        self.tokenizer = tokenizer
        self.template = tokenizer.chat_template or HARNESS_CHAT
        self.mark = str(uuid.uuid4().int)  # which no message holds, and no change of case alters
        self.cut = f"{self.mark}_"  # put in a text, to split it there later

        parts = self.sketch("user", "assistant", "user")
        if len(parts) < 4:
            raise ValueError("the chat template leaves messages out: it must write each one's content")
        before, after = parts[len(parts) // 2 - 1 : len(parts) // 2 + 1]  # the reply, which stands in the middle
        markers = {token for token in tokenizer._added if after.startswith(token) and re.search(r"[^\w\s]", token)}
        markers |= tokenizer.vocab.keys() & re.findall(r"<\S+?>|\[\S+?\]", after)
        self.unflagged = (markers - tokenizer._codec.special) | tokenizer._unlisted  # special only to us
        self.finder = match_any(tokenizer._codec.special | markers)

        # A reply ends at the token after it, which may be another for the last. Or else at text that opens a turn.
        self.end_tokens = self.finder.findall(after)[:1]
        with contextlib.suppress(ValueError):
            self.end_tokens += self.finder.findall(self.sketch("user", "assistant")[-1])[:1]
        self.stops = list(self.end_tokens)
        plain_markers = () if self.finder.search(after) else (after, before)
        for text in plain_markers:
            if text.strip("\t "):
                self.stops.append(re.sub(r"^\s*\n", "\n", text.rstrip()) or text)
                with contextlib.suppress(ValueError):
                    if "\n" not in tokenizer.decode(tokenizer.encode_plain("\n")) and text.strip():
                        self.stops.append(" " + " ".join(text.split()))  # as a tokenizer without newlines writes it

    def render(self, messages: Messages, is_prompt: bool = False, cut: str = "") -> str:
        """`cut` stands at each {% generation %} and its end."""
        own = {"<meter>": make_meter(len(repr(messages))), "<cut>": cut, **self.tokenizer._named}
        try:
            return compile_template(self.template).render(own, messages=messages, add_generation_prompt=is_prompt)
        except Exception as error:  # a template may fail in any way
            raise ValueError(f"the chat template fails: {error}") from None

    def sketch(self, *roles: str) -> list[str]:
        """What the template writes around and between the contents of messages with these roles."""
        return self.render([{"role": role, "content": "\ue000"} for role in roles]).split("\ue000")

    def check_roles(self, messages: Messages) -> None:
        """A template without a system role leaves such a message out, or writes it as another role's."""
        if all(message["role"] != "system" for message in messages):
            return
        shown = self.sketch("system", "user")
        others = []
        for role in ("user", "assistant"):
            with contextlib.suppress(ValueError):  # it may insist that roles take turns
                others.append(self.sketch(role, "user"))
        if len(shown) < 3 or shown in others:
            raise ValueError("this chat format has no system role: put that text in the first user message")

    def disguise(self, text: str) -> str:
        """A special token in a message is kept from the template under another name, which `encode` spells out."""
        text = compose_hangul(self.tokenizer, check_text("a message", text))
        return self.finder.sub(lambda token: f"{self.mark}{token[0].encode().hex()}_", text)

    def reveal(self, disguised: re.Match[str]) -> str:
        token = bytes.fromhex(disguised[1]).decode()
        return token[0] + self.cut + token[1:] if token in self.unflagged else token  # whole, it would be matched

    def encode(self, text: str) -> list[int]:
        """As a whole wherever that can be: some tokenizers put a space before each text."""
        encode = functools.partial(self.tokenizer._codec.encode, plain=False)
        ids = []
        run = ""  # text that is still to be encoded
        for n, part in enumerate(self.finder.split(text)):
            if self.mark in part:
                typed = re.sub(f"{self.mark}([0-9a-fA-F]+)_", self.reveal, part).split(self.cut)
                ids += encode(run) + [i for piece in typed for i in self.tokenizer.encode_plain(piece)]
                run = ""
            elif n % 2 and part in self.tokenizer._unlisted and self.tokenizer.vocab[part] not in encode(part):
                ids += [*encode(run), self.tokenizer.vocab[part]]
                run = ""
            else:
                run += part
        return ids + encode(run)

    def render_prompt(self, messages: Messages) -> str:
        """Up to where the model is to write."""
        if not is_unfinished(last := messages[-1]):
            return self.render(messages, is_prompt=True)
        marked = {**last, "content": last["content"] + self.cut}
        text, cut, _ = self.render([*messages[:-1], marked]).rpartition(self.cut)
        if not cut:
            raise ValueError("the chat template leaves the last message out, so it cannot be continued")
        return text

    def encode_prompt(self, messages: Messages, block_size: int) -> tuple[list[int], str]:
        """As `encode_typed`, less the oldest turns that do not fit. A system message at the start stays."""
        self.check_roles(messages)
        messages = map_texts(messages, self.disguise)
        system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        starts = [n for n, message in enumerate(messages) if n == len(system) or message["role"] == "user"]
        starts = starts or [len(messages)]

        @functools.cache
        def encode(start: int) -> tuple[list[int], str]:
            text = self.render_prompt([*system, *messages[start:]])
            is_typed = is_unfinished(messages[-1]) and messages[-1]["content"]
            return encode_typed(self.tokenizer, text, self.encode) if is_typed else (self.encode(text), "")

        if (last := len(encode(starts[-1])[0])) > block_size:
            raise ValueError(f"the last turn takes {last} tokens, but the window holds {block_size}: shorten it")
        return encode(starts[bisect.bisect_left(starts, True, key=lambda start: len(encode(start)[0]) <= block_size)])

    def encode_with_mask(self, messages: Messages) -> tuple[list[int], list[bool]]:
        """A token counts if any of it is a reply's. Each stretch's tokens are counted among its neighbours'."""
        self.check_roles(messages)
        messages = map_texts(messages, self.disguise)
        text = self.render(messages)
        stretches = self.render(messages, cut=self.cut).split(self.cut)  # every second one is a reply
        if len(stretches) == 1 or "".join(stretches) != text:
            cuts = [0, *self.find_replies(messages, text), len(text)]
            stretches = [text[start:end] for start, end in itertools.pairwise(cuts)]
        ids = self.encode(text)
        mask: list[bool] = []
        for n, stretch in enumerate(stretches):
            before = "".join(stretches[max(0, n - 2) : n])
            around = self.encode(before + stretch + "".join(stretches[n + 1 : n + 3]))
            start, is_shared_start = find_boundary(self.tokenizer, around, self.encode(before))
            end, is_shared_end = find_boundary(self.tokenizer, around, self.encode(before + stretch))
            mask += [True] * (end + is_shared_end - start) if n % 2 else [False] * (end - start - is_shared_start)
        if len(mask) != len(ids):
            raise ValueError("cannot tell which tokens are the replies: end each turn of the template with a newline")
        return ids, mask

    def mark_ends(self, messages: Messages, text: str) -> tuple[Messages, dict[int, int]]:
        """The messages with their numbers after their contents, and by its place in the text, each such number.
        A template that looks into a reply may write it otherwise with one, and then the replies get none."""
        for marks_replies in (True, False):
            marked = [dict(message) for message in messages]
            for n, message in enumerate(marked):
                content = message.get("content", "").rstrip()
                if message["role"] != "assistant" or (marks_replies and content):
                    message["content"] = f"{content}{self.cut}{n}{self.cut}{message.get('content', '')[len(content) :]}"
            parts = self.render(marked).split(self.cut)
            if "".join(parts[::2]) == text:
                places = itertools.accumulate(map(len, parts[::2]))
                return marked, dict(zip(places, map(int, parts[1::2]), strict=False))
        raise ValueError("cannot find the replies in what the chat template writes: put {% generation %} around them")

    def find_replies(self, messages: Messages, text: str) -> Iterator[int]:
        """Where each reply starts and ends in the text: from where `chat` prompts for it to where `chat` stops."""
        marked, owners = self.mark_ends(messages, text)  # which message's content ends at each place
        places = [0, *owners, len(text)]
        ends = {n: place for place, n in reversed(owners.items())}  # where each content first ends
        tails: dict[Any, str] = {}  # what follows a last content. Kept by role for prompts, so the work is linear

        def follow(place: int, count: int, is_prompt: bool) -> int:
            """How far from a content's end the text goes on as it does with only the first `count` messages."""
            key = messages[count - 1]["role"] if is_prompt else count
            if key not in tails:
                number = f"{self.cut}{owners.get(place)}{self.cut}"
                tails[key] = self.render(marked[:count], is_prompt).partition(number)[2].lstrip()
            while text[place : place + 1].isspace():
                place += 1
            with_any_numbers = re.compile(re.sub(r"\d+", r"\\d+", re.escape(tails[key])))  # turns may be counted
            whole = with_any_numbers.match(text, place)
            return whole.end() if whole else place + count_shared(tails[key], text[place : place + len(tails[key])])

        stops = match_any(self.stops)
        end = 0  # of the reply before
        for n, message in enumerate(messages):
            if message["role"] != "assistant" or not (n in ends or n - 1 in ends or end):  # old turns may be left out
                continue
            previous = places[bisect.bisect_left(places, ends[n]) - 1] if n in ends else ends.get(n - 1, end)
            last = ends.get(n, previous)
            start = follow(previous, n, is_prompt=True) if n else last
            if n in ends and text.endswith(content := message["content"].strip(), 0, last):
                start = min(start, last - len(content))
            start = max(start, end)
            limit = places[min(bisect.bisect_right(places, max(start, last)), len(places) - 1)]
            stop = stops.search(text, max(start, last), limit)  # a last reply or a tool call may end in another way
            end = stop.end() if stop else max(start, follow(last, n + 1, is_prompt=False))
            yield from (start, end)


# ==== 14. Checkpoints: from tensors and settings to a model ====

RECORD = "_extra_state"  # torch's name for what is neither a parameter nor a buffer
ACTIVATION_NAME = "(act|activation|nonlinearity)(_(fn|func|function|type|name|layer))?"
MODEL_PARTS = r"model|net|gpt|lm|transformer|decoder|arch|conf|cfg|json|arg|param|setting|block|layer|mlp|ff|^\d"
SETTING_NAMES = {
    "n_head": "(n|num)_?(attention_)?heads?|heads",
    "activation": f"((hidden|mlp|ffn?|feed_?forward|model)_)?{ACTIVATION_NAME}",
    "norm_first": "norm_first|pre_?(norm|ln)",
    "layer_norm_eps": "(layer_?norm|rms_?norm|norm|ln)_eps(ilon)?",
}
Sources = dict[str, Settings]  # by where in a checkpoint they stand


def read_checkpoint(path: Path, trust: bool, how_to_trust: str) -> Any:
    """Unpickle tensors and plain values, and nothing else. Tensors are mapped, so optimizer state stays on disk."""
    require_file(path)
    if torch.__version__ < "2.10" and not trust:  # TorchVersion compares as a version
        raise ValueError(
            f"a crafted checkpoint can run code on torch {torch.__version__} (CVE-2026-24747): upgrade to 2.10 or "
            f"later, or pass {how_to_trust} if you know where {path} came from"
        )
    try:
        can_map = zipfile.is_zipfile(path)
        if can_map:
            with zipfile.ZipFile(path) as archive:
                can_map = not any(entry.compress_type for entry in archive.infolist() if "/data/" in entry.filename)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:  # a damaged pickle can fail in any way
        if found := re.search(r"GLOBAL ([\w.]+) whose module", str(error)):
            raise ValueError(f"{path} refers to {found[1]}, which torch refuses to load: do not trust it") from None
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ValueError(f"{path} holds a {found[1]} object: tinyllm-export opens it without running it") from error
        raise ValueError(
            f"{path} is cut short, or is a pickle that weights_only=True cannot read, such as torch's before 1.6. "
            "Copy it again or, where it was trained, save only the weights: torch.save(model.state_dict(), path)"
        ) from error


def unwrap_state(state: State) -> State:
    """The tensors, without wrappers in their names or a prefix that they all share, such as `net.`, and pruned."""
    state = {WRAPPERS.sub("", f".{name}"): t for name, t in state.items() if isinstance(t, Tensor)}
    apply_pruning(state)
    shared = count_shared(min(state, default=""), max(state, default=""))  # the others sort between these
    return {name[shared:]: tensor for name, tensor in state.items() if not name.endswith(RECORD)}


def apply_pruning(state: State) -> None:
    for name in [name.removesuffix("_orig") for name in state if name.endswith("_orig")]:
        if f"{name}_mask" in state:
            state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")


class Record(dict[str, Any]):
    """Settings in Config's own terms. Other projects give the keys of the later formats other meanings."""


def read_record(tensor: Tensor) -> Record:
    return Record(parse_json(RECORD, bytes(tensor.float().round().byte().tolist())))


def walk_dicts(checkpoint: Any) -> Iterator[tuple[tuple[Any, ...], dict[Any, Any]]]:
    """Each dict in a checkpoint, with the keys and indices that lead to it."""
    queue: list[Any] = [((), checkpoint)] if isinstance(checkpoint, dict) else []
    seen = set()
    for path, place in queue:
        visit = (id(place), all(isinstance(key, str) for key in path))  # once by names, even if a list holds it too
        if visit not in seen:
            seen.add(visit)
            items = place.items() if isinstance(place, dict) else enumerate(place)
            queue += [((*path, key), value) for key, value in items if isinstance(value, dict | list | tuple)]
            if isinstance(place, dict):
                yield path, place


def find_settings(checkpoint: Any) -> Sources:
    """Each dict in a checkpoint, such as `hparams`, and each state_dict's own record."""
    sources: Sources = {}
    for path, place in walk_dicts(checkpoint):
        where = ".".join(map(str, path))
        settings = {}
        for key, value in place.items():
            if isinstance(key, str) and key.endswith(RECORD) and isinstance(value, Tensor):
                sources[f"TinyLM's record {where}.{key}"] = read_record(value)
            elif isinstance(key, str) and not isinstance(value, Tensor):
                settings[key] = value
        if settings.get("init_from", "scratch") != "scratch":  # nanoGPT and llama2.c then ignored the shape here
            settings = {key: value for key, value in settings.items() if key not in ("n_head", "n_heads")}
        _, is_nested, part = where.lower().rpartition(".")
        if is_nested and not re.search(MODEL_PARTS, part) and not any(is_key_of("n_head", key) for key in settings):
            # Another part's, such as a probe's: its activation is only a near miss.
            settings = {f"{part}_{k}" if is_key_of("activation", k) else k: v for k, v in settings.items()}
        sources[where or "the checkpoint"] = settings
        for entry in getattr(place, "_metadata", {}).values():
            if "tinyllm" in entry:
                sources[f"TinyLM's metadata in {where or 'the state_dict'}"] = Record(entry["tinyllm"])
    return sources


def is_key_of(setting: str, key: str) -> bool:
    return bool(re.fullmatch(SETTING_NAMES.get(setting, setting), key, re.IGNORECASE))


def find_claims(setting: str, sources: Sources) -> list[tuple[Any, str]]:
    """Each value that is stated for a setting, under any of its names, and where."""
    claims = []
    for source, settings in sources.items():
        for name, value in settings.items():
            if value is not None and is_key_of(setting, name):
                claims.append((value.lower() if isinstance(value, str) else value, source))
    return claims


def check_agreement(setting: str, claims: list[tuple[Any, str]]) -> None:
    if any(value != claims[0][0] for value, _ in claims):
        raise ValueError(f"{setting} is in conflict: " + ", but ".join(f"{v!r} from {source}" for v, source in claims))


def look_up(setting: str, sources: Sources, default: Any = None) -> Any:
    claims = find_claims(setting, sources)
    check_agreement(setting, claims)
    return claims[0][0] if claims else default


def find_near_misses(sources: Sources) -> dict[str, Any]:
    """Settings such as probe_activation, which may be the model's activation or another part's."""
    found = {name: value for settings in sources.values() for name, value in settings.items() if value}
    return {name: value for name, value in found.items() if re.fullmatch(rf".+_{ACTIVATION_NAME}", name.lower())}


def find_switches(sources: Sources, has_final_bias: bool) -> dict[str, Any]:
    """Config's fields as the sources state them, but for the head count and the activation."""
    records: Sources = {source: settings for source, settings in sources.items() if isinstance(settings, Record)}
    if look_up("changed", records):
        raise ValueError("this TinyLM's layers were changed before it was saved: rebuild it, and use load_state_dict")
    found = {name: look_up(name, records, getattr(Config, name)) for name in list_later_keys(1)}
    found["norm_first"] = look_up("norm_first", sources, True)  # which means the same to everyone
    found["final_norm"] = look_up("final_norm", records, "layernorm" if has_final_bias else "rmsnorm")
    if found["positions"] == "rope":
        found["block_size"] = look_up("block_size", records)
    found["tie_word_embeddings"] = all(own.get("tie_word_embeddings") is not False for own in sources.values())
    found["eos_token_id"] = [i for settings in sources.values() for i in as_list(settings.get("eos_token_id"))]

    check_agreement("final_norm", [*find_claims("final_norm", sources), (found["final_norm"], "the tensors")])
    if found["norm"] == "layernorm":
        built = (USUAL_EPSILONS["layernorm"] if found["norm_eps"] is None else found["norm_eps"], "what would be built")
        check_agreement("layer_norm_eps", [*find_claims("layer_norm_eps", sources), built])
    return found


def infer_harness_config(state: State, sources: Sources) -> Config:
    """Nothing is guessed but GELU, for a model that is the harness's in all else."""
    switches = find_switches(sources, "blocks.norm.bias" in state)
    config = infer_config(state, switches | {"n_head": look_up("n_head", sources, 1)})
    if not find_claims("n_head", sources):
        raise ValueError("the checkpoint does not record its head count, nor do shapes show it: pass n_head (--n-head)")
    misses = find_near_misses(sources).items()
    doubts = [f", only {key} {value!r}" for key, value in misses if isinstance(value, str) and value.lower() != "gelu"]
    if not find_claims("activation", sources) and (doubts or config.final_norm != "rmsnorm"):
        advice = f"pass activation (--activation {'|'.join(ACTIVATIONS)})"
        raise ValueError(f"the checkpoint does not record its activation{''.join(doubts[:1])}: {advice}")
    return dataclasses.replace(config, activation=look_up("activation", sources, "gelu"))


def infer_config(state: State, settings: Settings) -> Config:
    """What the tensors show, and the rest from `settings`."""
    may_be_tied = settings.get("tie_word_embeddings", True)
    tables = ["tok.weight"] if settings.get("positions") == "rope" else ["tok.weight", "pos.weight"]
    if "head.weight" in state and may_be_tied:
        state.setdefault("tok.weight", state["head.weight"])  # either name may stand for a tied pair
    for name in (*tables, "blocks.layers.0.linear2.weight"):
        if name not in state or state[name].dim() != 2:
            raise ValueError(f"found no matrix named {name}; tinyllm-export converts other layouts")
    tok = state["tok.weight"]
    shown = {
        "vocab_size": tok.size(0),
        "d_model": tok.size(1),
        "n_layer": count_layers(state),
        "d_ff": state["blocks.layers.0.linear2.weight"].size(1),
        "block_size": len(state["pos.weight"]) if "pos.weight" in tables else settings["block_size"],
        "tie_word_embeddings": may_be_tied and are_equal(state.get("head.weight", tok), tok),
        "head_bias": "head.bias" in state,
        "eos_token_id": pack_ends(as_list(settings.get("eos_token_id")), len(tok)),
    }
    return Config(**{**settings, **shown})


def pack_ends(ids: Iterable[Any], vocab_size: int) -> int | list[int] | None:
    """None, one id or several. GPT-2 configs keep 50256 whatever their vocabulary, so some are out of range."""
    ends = list(dict.fromkeys(i for i in ids if type(i) is int and 0 <= i < vocab_size))
    return ends if len(ends) > 1 else next(iter(ends), None)


def are_equal(a: Tensor, b: Tensor) -> bool:
    return a.is_set_to(b) or a.equal(b.to(a.dtype))


def count_layers(state: State) -> int:
    return len({name.split(".")[2] for name in state if name.startswith("blocks.layers.")})


class SkipInit(torch.overrides.TorchFunctionMode):
    """Leaves new parameters unfilled: drawing weights only to replace them would take most of a load."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fills = func.__name__ in ("normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_")
        if fills and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return func(*args, **kwargs or {})


def construct_model[Model: TinyLM](cls: type[Model], config: Config, device: str | torch.device) -> Model:
    """A subclass gets the settings that its constructor takes."""
    parameters = inspect.signature(cls).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    settings = {name: value for name, value in vars(config).items() if takes_all or name in parameters}
    try:
        with torch.device(device), SkipInit():
            model = cls(**settings)
    except TypeError as error:
        raise TypeError(f"cannot build {cls.__name__} from a config ({error}): give it defaults") from error
    model.config = dataclasses.replace(model.config, eos_token_id=config.eos_token_id)
    for name, value in vars(config).items():
        check_agreement(name, [(value, "the weights"), (getattr(model.config, name), f"{cls.__name__}'s constructor")])
    return model


def assemble_model[Model: TinyLM](
    cls: type[Model],
    state: State,
    config: Config,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    quantize: str | None = None,
) -> Model:
    """A model in eval mode that takes these tensors over, once they are known to be the ones that the config needs."""
    check_choice("dtype", dtype, (torch.float32, torch.bfloat16, torch.float16, torch.float64))
    check_choice("quantize", quantize, (None, "int8"))
    try:
        device = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {device!r}: {str(error).splitlines()[0]:.200}") from None
    if quantize and device.type != "cpu":
        raise ValueError(f"int8 runs on the CPU only: on {device}, use dtype=torch.bfloat16")
    if count_layers(state) != config.n_layer:  # before so many are built
        raise ValueError(f"the config says n_layer is {config.n_layer}, but the weights have {count_layers(state)}")
    with contextlib.suppress(ValueError):
        read_own_source()  # now, for a later save: its folder may be gone by then

    head = state.pop("head.weight", None) if config.tie_word_embeddings else None
    if head is not None:
        state.setdefault("tok.weight", head)  # either name may stand for the pair
    model: Any = construct_model(TinyLM, config, "meta")
    check_weights(state, model, dtype)
    if head is not None and not are_equal(head, state["tok.weight"]):
        raise ValueError("head.weight differs from tok.weight: set tie_word_embeddings to false in config.json")
    if cls is not TinyLM:
        may_add_buffers = cls.__init__ is not Network.__init__
        model = construct_model(cls, config, device if may_add_buffers else "meta")
    for name in state:
        state[name] = state[name].detach().to(device, dtype)
    model.load_state_dict({"head.weight": state["tok.weight"]} | state, assign=True)
    if config.tie_word_embeddings:
        model.head.weight = model.tok.weight
    model._int8 = {} if quantize else None
    return model.eval()


def check_weights(state: State, empty: Network, dtype: torch.dtype) -> None:
    shapes = {name: tuple(parameter.shape) for name, parameter in empty.named_parameters()}
    for fault, names in (("lack", shapes.keys() - state.keys()), ("have unknown", state.keys() - shapes.keys())):
        if names:
            raise ValueError(f"the weights {fault} tensors ({len(names)}): {', '.join(sorted(names)[:8])}")
    for name, tensor in state.items():
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise ValueError(f"{name} holds {tensor.dtype}, not floats of 16 bits or more")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{name} is a meta or sparse tensor: save the model's real, dense weights")
        if tensor.shape != shapes[name]:
            sizes = ", ".join(f"{size} {getattr(empty.config, size)}" for size in SIZES)
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, not {shapes[name]} as follows from {sizes}")
        check_range(name, tensor, dtype)


def check_range(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    low, high = map(float, tensor.detach().aminmax())
    if not math.isfinite(low + high):
        raise ValueError(f"{name} holds NaN or infinity: training diverged, or the file is damaged")
    if max(-low, high) > torch.finfo(dtype).max:
        raise ValueError(f"{name} reaches {max(-low, high):g}, which overflows {dtype}: use a wider type")


# ==== 15. Folders: reading one model whole, and replacing it whole ====

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
MODEL_FILE = "modeling_tinyllm.py"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, TEMPLATE)
DATA_FILES = (CONFIG, WEIGHTS, *TOKENIZER_FILES)
LOCK = ".tinyllm-lock"
PENDING = ".tinyllm-new"  # a folder of new files on their way in. Once it has config.json, they are the model
GONE = ".gone"  # ends the name of an empty file there, which says that the new model has no such file
EARLIER_RELEASES = (0xE8F761B7, 0x56F3DF13, 0x701C928E, 0x5AAE7F6C, 0xC39E998C)  # of this file, by `compute_checksum`
HUB_ADVICE = {
    "ModuleNotFoundError": "pip install huggingface_hub",
    "GatedRepoError": "it is gated, so accept its terms on its page and run `hf auth login`",
    "RepositoryNotFoundError": "there is no such model, or it is private: check the name, or run `hf auth login`",
    "RevisionNotFoundError": "it has no such revision",
}


def fetch_folder(path: AnyPath, revision: str | None = None, files: Sequence[str] = DATA_FILES) -> Path:
    """The path itself, unless it is a Hub id and nothing here: then the id's data files, downloaded."""
    is_hub_id = isinstance(path, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII)
    if not is_hub_id or Path(path).parent.exists() or Path(path).suffix in (".pt", ".pth", ".ckpt", ".safetensors"):
        return Path(path)
    try:
        hub = importlib.import_module("huggingface_hub")
        return Path(hub.snapshot_download(path, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # the package may be missing, and its network errors have no common class
        advice = HUB_ADVICE.get(type(error).__name__, " ".join(str(error).split()))
        raise FileNotFoundError(f"{path} is no folder here, and cannot be had from the Hub: {advice}") from error


def locate_file(folder: Path, name: str) -> Path:
    """Where a model's file is. During a save, and after one that was killed, it may not be in its place yet."""
    new = folder / PENDING / name
    is_pending = (folder / PENDING / CONFIG).exists() and (new.exists() or new.with_name(name + GONE).exists())
    return new if is_pending else folder / name


def read_folder(folder: Path) -> tuple[Config, State, Files | None]:
    config = read_config(locate_file(folder, CONFIG))
    files = read_tokenizer_files(folder)
    return config, read_weights(locate_file(folder, WEIGHTS)), files if TOKENIZER in files else None


def read_between_saves[Item](folder: Path, read: Callable[[Path], Item]) -> Item:
    """Read until no save came between."""

    def stamp() -> Iterator[Any]:
        for name in DATA_FILES:
            path = locate_file(folder, name)
            yield path
            with contextlib.suppress(OSError):
                status = path.stat()
                yield status.st_ino, status.st_ctime_ns

    while True:
        before = list(stamp())
        try:
            result = read(folder)
            if list(stamp()) == before:
                return result
        except Exception:  # a file that goes meanwhile fails in many ways
            if list(stamp()) == before:
                raise


def read_config(path: Path) -> Config:
    stored = read_json(path)
    try:
        check_integer("format_version", version := stored.get("format_version", 1), 1)
        if version > FORMAT_VERSION:
            raise ValueError(f"format_version {version} is newer than this file reads: use the folder's {MODEL_FILE}")
        if missing := [name for name in SIZES if name not in stored]:
            raise ValueError(f"it lacks {', '.join(missing)}; tinyllm-export converts other projects' folders")
        if "format_version" not in stored:  # the original file let this key hold anything
            stored["eos_token_id"] = pack_ends(as_list(stored.get("eos_token_id")), stored["vocab_size"])
        keys = Config.__dataclass_fields__.keys() - list_later_keys(version)  # the others may hold anything
        return Config(**{name: stored[name] for name in keys & stored.keys()})
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot use {path}: {error}") from None


def read_weights(path: Path) -> State:
    """Tensors that outlive their file."""
    try:
        if TorchVersion(safetensors.__version__) < "0.8":  # which a lone copy of this file may meet. It can only map
            return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(require_file(path)).items()}
        return safetensors.torch.load_file(require_file(path), backend="pread")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not safetensors ({error}): copy or download it again") from None


def read_tokenizer_files(folder: Path) -> Files:
    return {name: path.read_bytes() for name in TOKENIZER_FILES if (path := locate_file(folder, name)).is_file()}


def get_tokenizer_files(model: TinyLM) -> Files:
    tokenizer = model._tokenizer or {}
    return tokenizer if isinstance(tokenizer, dict) else tokenizer.files


@functools.cache
def read_own_source() -> bytes:
    """This file, or its part of a notebook's cell. It is read at the first load, while its folder is still there."""
    text = "".join(linecache.getlines(gelu_tanh.__code__.co_filename, globals()))
    if text and "__file__" in globals():
        return text.encode()
    if not (found := re.search(r"(.*?)^    sys.exit\(main\(\)\)$", text, re.DOTALL | re.MULTILINE)):
        raise ValueError(f"saving copies this code, which has no file: put it in {MODEL_FILE} and import that")
    return f"{found[0]}\n".encode()


def write_model(folder: Path, model: TinyLM) -> None:
    later = list_later_keys(model.config.format_version)
    stated = {name: value for name, value in vars(model.config).items() if value is not None and name not in later}
    write_json(folder / CONFIG, {"model_type": "tinyllm", "format_version": model.config.format_version, **stated})
    for name, contents in {MODEL_FILE: read_own_source(), **get_tokenizer_files(model)}.items():
        (folder / name).write_bytes(contents)
    if b"TinyLMTokenizer" in get_tokenizer_files(model).get(TOKENIZER_CONFIG, b""):  # an add-on's, which stays behind
        settings = read_json(folder / TOKENIZER_CONFIG).items()
        write_json(folder / TOKENIZER_CONFIG, {k: v for k, v in settings if "TinyLMTokenizer" not in str(v)})
    tensors = {}
    storages = set()
    for name, tensor in model.named_parameters():
        is_shared = tensor.untyped_storage().data_ptr() in storages  # which safetensors refuses
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[name] = tensor.detach().to("cpu", copy=is_shared).contiguous()
    try:
        safetensors.torch.save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    except ImportError as error:
        raise ValueError(f"saving needs {error.name}: pip install 'safetensors[torch]'") from None
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {WEIGHTS}: {error}") from None
    with contextlib.suppress(OSError):  # some file systems have no modes to set
        shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors ignores the umask


def holds_a_model(folder: Path) -> bool:
    """Whether the folder's files are a TinyLM's, ours or the original's."""
    try:
        stored = read_json(folder / CONFIG)
    except (OSError, ValueError):
        return False
    return stored.get("model_type") == "tinyllm" or (stored.keys() >= {*SIZES} and (folder / WEIGHTS).exists())


def list_add_ons(folder: Path) -> list[str]:
    return [path.name.removesuffix("_tinyllm.py") for path in folder.glob("*_tinyllm.py") if path.name != MODEL_FILE]


def compute_checksum(text: bytes) -> int:
    return zlib.crc32(b"\n".join(text.removeprefix(b"\xef\xbb\xbf").splitlines()))


def is_edited(model_file: Path) -> bool:
    """Whether it is neither this file nor an earlier release's."""
    known = (compute_checksum(read_own_source()), *EARLIER_RELEASES)
    return model_file.is_file() and compute_checksum(model_file.read_bytes()) not in known


def check_nothing_is_lost(folder: Path, stage: Path) -> None:
    """A save replaces only a model's own files: no edited model file, nor one that an add-on was made for."""
    model_file = folder / MODEL_FILE
    if not holds_a_model(folder):
        for new in stage.iterdir():
            old = folder / new.name
            if old.exists() and old.read_bytes().splitlines() != new.read_bytes().splitlines():
                raise ValueError(f"{old} is not part of a TinyLM's folder, and would be lost: save to another folder")
    elif list_add_ons(folder):
        if model_file.exists() and compute_checksum(model_file.read_bytes()) != compute_checksum(read_own_source()):
            advice = "keep a copy of any edits, and export the folder onto itself, with --force"
            raise ValueError(f"{model_file} is edited or is another release's, and has add-ons: {advice}")
    elif is_edited(model_file):
        raise ValueError(f"{model_file} is edited, or a later release's: import that one, or move it away")


def carry_over(folder: Path, stage: Path) -> list[str]:
    """Carry what outlasts a model from the folder into the stage, and name the files that go with the old model."""
    old = read_tokenizer_files(folder)
    new = read_tokenizer_files(stage)
    if TOKENIZER in old and TOKENIZER not in new:
        raise ValueError(f"{folder / TOKENIZER} may be another model's: give this one a tokenizer, or remove it")
    if not holds_a_model(folder):
        return []
    old_config = read_json(folder / CONFIG)
    new_config = read_json(stage / CONFIG)
    unknown = {key: value for key, value in old_config.items() if key not in Config.__dataclass_fields__}
    write_json(stage / CONFIG, unknown | new_config)
    outdated = [f"{name}/model.{name}" for name in list_add_ons(folder)]  # an add-on's own form of the weights
    kept = parse_json(TOKENIZER_CONFIG, old.get(TOKENIZER_CONFIG, b"{}"))
    if old.get(TOKENIZER) != new.get(TOKENIZER):
        outdated += old
        kept = {key: value for key, value in kept.items() if key == "auto_map"}  # an add-on's entry
    elif GENERATION_CONFIG in old.keys() - new and old_config.get("eos_token_id") != new_config.get("eos_token_id"):
        settings = read_json(folder / GENERATION_CONFIG) | {"eos_token_id": new_config.get("eos_token_id")}
        write_json(stage / GENERATION_CONFIG, settings)
    if kept:
        write_json(stage / TOKENIZER_CONFIG, kept | parse_json(TOKENIZER_CONFIG, new.get(TOKENIZER_CONFIG, b"{}")))
    return outdated


@contextlib.contextmanager
def stage_files(folder: Path, check: Callable[[Path, Path], None] | None = None) -> Iterator[Path]:
    """A temporary folder whose files then replace `folder`'s, all or none, once `check` has seen both."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file: name a folder")
    stage = (folder if folder.exists() else folder.parent) / f".tinyllm-partial-{uuid.uuid4().hex}"
    stage.mkdir(parents=True)
    try:
        yield stage
        folder.mkdir(exist_ok=True)
        with lock_folder(folder, stage):
            finish_save(folder)  # one that was killed
            if check:
                check(folder, stage)
            replace_files(folder, stage)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextlib.contextmanager
def lock_folder(folder: Path, stage: Path) -> Iterator[None]:
    import filelock  # which comes with torch

    try:
        with filelock.FileLock(stage / LOCK, timeout=0):  # nobody else wants this one
            lock: filelock.BaseFileLock = filelock.FileLock(folder / LOCK)
    except (NotImplementedError, OSError):  # some network file systems have no locks of their own
        lock = filelock.SoftFileLock(folder / f"{LOCK}-soft")
    (stage / LOCK).unlink(missing_ok=True)
    with lock:
        while not Path(lock.lock_file).exists():  # the last holder removed it as we took it
            lock.release()
            lock.acquire()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # on Windows, filelock removes it
                (folder / LOCK).unlink()


def replace_files(folder: Path, stage: Path) -> None:
    """If one file changes, that is one rename. Several go through PENDING."""
    outdated = carry_over(folder, stage) if (stage / WEIGHTS).exists() else []  # a tokenizer may be saved alone
    for name in outdated:
        if (folder / name).exists() and not (stage / name).exists():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / (name + GONE)).touch()
    changed = [name for name in list_files(stage) if not is_same_file(stage / name, folder / name)]
    for name in list_files(stage):
        if (folder / name).is_dir():
            raise ValueError(f"{folder / name} is a folder, where a file belongs: choose another place")
        with (stage / name).open("r+b") as file:
            os.fsync(file.fileno())
    if len(changed) < 2 and not any(name.endswith(GONE) for name in changed):
        return move_files(changed, stage, folder)
    for old in filter(Path.exists, map(folder.joinpath, changed)):
        os.replace(old, old)  # on Windows this fails for a file in use, while there is still time to stop
    try:
        move_files({*changed, CONFIG}, stage, folder / PENDING)
        with contextlib.suppress(OSError):  # it gets a second try
            finish_save(folder)
    finally:
        finish_save(folder)


def finish_save(folder: Path) -> None:
    """Move a pending model into place, with config.json away meanwhile so that no other program reads a mix."""
    pending = folder / PENDING
    if (pending / CONFIG).exists():
        try:
            (folder / CONFIG).unlink(missing_ok=True)
            for name in (name for name in list_files(pending) if name.endswith(GONE)):
                (folder / name.removesuffix(GONE)).unlink(missing_ok=True)
                (pending / name).unlink()
            move_files(list_files(pending), pending, folder)
        except OSError as error:
            raise OSError(f"the new model is saved and loads, but partly from {pending}: {error}. Save again") from None
    if pending.exists():
        shutil.rmtree(pending)


def move_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in sorted(names, key=lambda name: (name == CONFIG, name != MODEL_FILE)):  # config.json last
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source / name, target / name)


def list_files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def is_same_file(new: Path, old: Path) -> bool:
    return old.is_file() and old.lstat().st_mode == new.stat().st_mode and filecmp.cmp(new, old, shallow=False)


# ==== 16. Checks on arguments and files ====

MOST_PADDING = 128  # rows that round an embedding up to a faster size


def check_number(name: str, value: Any, low: float, high: float = math.inf, kind: type = numbers.Real) -> None:
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    message = f"{name} must be {'a finite number' if kind is numbers.Real else 'an integer'} {span}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(message)
    if not low <= value <= high or value == math.inf:  # type: ignore[operator]
        raise ValueError(message)


check_integer = functools.partial(check_number, kind=numbers.Integral)


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    if not text.isascii() and (found := re.search("[\ud800-\udfff]", text)):
        raise ValueError(f"{name} holds the lone surrogate {found[0]!r}: it was probably read in the wrong encoding")
    return text


def check_ids(ids: Any) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"ids must be an int64 tensor such as torch.tensor([tokenizer.encode(text)]), not {found}")
    if ids.dim() != 2 or ids.numel() == 0:
        raise ValueError(f"ids must have the shape (batch, tokens) and not be empty, but has {tuple(ids.shape)}")


def check_id_range(ids: Tensor, vocab_size: int) -> None:
    if outside := ids[(ids < 0) | (ids >= vocab_size)][:1].tolist():
        raise ValueError(f"token id {outside[0]} is out of range: this model's ids run from 0 to {vocab_size - 1}")


def check_fit(tokenizer: Tokenizer, rows: int, presumed: bool = False) -> None:
    """A tokenizer that is only presumed to belong may leave no more of the embedding unused than its padding."""
    if not 0 <= rows - tokenizer.vocab_size <= (MOST_PADDING if presumed else rows):
        sizes = f"the tokenizer has {tokenizer.vocab_size} tokens and the embedding {rows} rows"
        raise ValueError(f"{sizes}, so it is probably another model's: use the one from training")


def strip_padding(ids: Tensor, attention_mask: Any) -> list[list[int]]:
    """Each row of ids without its left padding."""
    if attention_mask is None:
        return ids.tolist()
    if not isinstance(attention_mask, Tensor) or attention_mask.shape != ids.shape:
        raise ValueError(f"attention_mask must be a tensor with the shape of ids, {tuple(ids.shape)}")
    prompts = []
    for n, (row, mask) in enumerate(zip(ids.tolist(), attention_mask.tolist(), strict=True)):
        padding = mask.count(0)
        if set(mask[padding:]) != {1}:
            raise ValueError(f"row {n} of attention_mask must be zeros and then at least one 1: pad on the left")
        prompts.append(row[padding:])
    return prompts


def label_items(name: str, items: Iterable[Any]) -> Labelled:
    return {f"{name}[{n}]: ": item for n, item in enumerate(items)}


def map_labelled[Item](work: Callable[[Any], Item], items: Labelled) -> list[Item]:
    results = []
    for label, item in items.items():
        try:
            results.append(work(item))
        except (TypeError, ValueError) as error:
            error.args = (f"{label}{error}",)
            raise
    return results


def as_list(value: Any) -> list[Any]:
    """None, one thing or several, as a list."""
    if isinstance(value, list | tuple | set):
        return list(value)
    return [] if value is None else [value]


def check_contents(name: AnyPath, start: bytes) -> None:
    if not start:
        raise ValueError(f"{name} is empty: copy or download it again")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def require_file(path: AnyPath) -> Path:
    """The path, once it is known to be a file with its real contents."""
    path = Path(path)
    if path.is_dir() or not path.exists():
        raise FileNotFoundError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}")
    if path.is_file():  # a pipe can be read only once
        with path.open("rb") as file:
            check_contents(path, file.read(32))
    return path


def read_text(path: AnyPath, encoding: str = "utf-8-sig") -> str:
    try:
        return require_file(path).read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from None


def parse_json(name: AnyPath, source: bytes) -> dict[str, Any]:
    try:
        return {**json.loads(source)}
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot use {name}: it is not a JSON object ({error})") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path, require_file(path).read_bytes())


def write_json(path: Path, content: Settings) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


# ==== 17. Command line ====


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Write, chat and score text with a small GPT.")
    add = parser.add_argument
    mode = parser.add_mutually_exclusive_group().add_argument
    text = parser.add_mutually_exclusive_group().add_argument
    text("prompt", nargs="?", help="the text to continue (default: read from a pipe)")
    text("--prompts", metavar="FILE", help="a prompt a line, or with --chat a message; prints JSON lines. - is a pipe")
    add("--model", help="a folder, a checkpoint or a Hub id (default: this file's folder, else the current one)")
    mode("--chat", action="store_true", help="hold a conversation; Ctrl-D ends it")
    mode("--score", metavar="FILE", help="print how well the model predicts a UTF-8 text file")
    mode("--info", action="store_true", help="print the model's shape and tokenizer")
    add("--system", metavar="TEXT", help="with --chat: a system message, if the model's format has one")
    add("-n", "--max-new-tokens", type=int, default=200, metavar="N", help="the most tokens to write (default: 200)")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token (default: 0.8)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; 0 for all (default: 40)")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="drop tokens less than P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, discourage tokens that have appeared")
    add("--seed", type=int, metavar="S", help="make the run repeatable")
    add("--stop", type=unescape, action="append", metavar="TEXT", help=r"end before this text, such as \n; repeatable")
    add("--n-head", type=int, metavar="N", help="the head count, for a checkpoint that does not record it")
    add("--activation", choices=ACTIVATIONS, help="the activation, for a checkpoint that does not record it")
    add("--trust-checkpoint", action="store_true", help="open a checkpoint on a torch older than 2.10")
    add("--quantize", choices=["int8"], help="trade a little accuracy for speed on a CPU")
    add("--device", default="cpu", metavar="D", help="cpu, cuda, mps and so on (default: cpu)")
    add("--version", action="version", version=__version__)
    return parser


def unescape(text: str) -> str:
    return re.sub(r"\\[nrt\\]", lambda escape: json.loads(f'"{escape[0]}"'), text)


def load_model(cls: type[TinyLM], args: argparse.Namespace) -> TinyLM:
    """Load the model that was named, or else the folder's own: its weights, failing those its one checkpoint."""
    stated = {"n_head": args.n_head, "activation": args.activation}
    places = [fetch_folder(args.model)] if args.model else [Path(__file__).parent, Path.cwd()]
    for place in places:
        checkpoints = [place] if place.is_file() else sorted(place.glob("*.pt"))
        if locate_file(place, WEIGHTS).exists() or ((place / CONFIG).exists() and not checkpoints):
            model = cls.from_pretrained(place, args.device, quantize=args.quantize)
            for setting in stated:
                check_agreement(setting, find_claims(setting, {"you": stated, CONFIG: vars(model.config)}))
            return model
        if len(checkpoints) > 1:
            raise ValueError(f"choose a checkpoint with --model: {', '.join(map(str, checkpoints))}")
        if checkpoints:
            trust = args.trust_checkpoint
            return cls.from_checkpoint(checkpoints[0], args.device, trust=trust, quantize=args.quantize, **stated)
    raise FileNotFoundError(f"found no model in {' or '.join(map(str, places))}: name one with --model")


def start_writer(model: TinyLM, prompts: Labelled, is_chat: bool, options: Settings) -> Writer:
    writer = Writer(model, prompts, is_chat, **options)
    for label, row in zip(prompts, writer.texts, strict=True):
        if len(row.window) < len(row.prompt):
            notice = f"the model sees only the last {len(row.window):,} of the prompt's {len(row.prompt):,} tokens"
            print(f"[{label}{notice}]", file=sys.stderr)
    return writer


def make_progress(unit: str) -> Progress:
    shown = time.monotonic()

    def progress(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > 1:
            print(f"[{done:,} of {total:,} {unit}]", end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr)
            shown = time.monotonic()

    return progress


def print_stream(model: TinyLM, prompt: str | Messages, options: Settings) -> str:
    writer = start_writer(model, {"": prompt}, not isinstance(prompt, str), options)
    (row,) = writer.texts
    started = time.perf_counter()
    text = ""
    print(prompt if isinstance(prompt, str) else "", end="", flush=True)
    for piece in writer.stream():
        print(piece, end="", flush=True)
        text += piece
    print(flush=True)
    print(f"[{len(row.ids)} tokens, {len(row.ids) / (time.perf_counter() - started):.0f} a second]", file=sys.stderr)
    return text


def print_completions(model: TinyLM, path: str, history: Messages | None, options: Settings) -> None:
    """With a `history`, each line is a user's message that follows it."""
    text = sys.stdin.read() if path == "-" else read_text(path)
    lines = {f"line {n}: ": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{path} holds no prompt: put one on each line")
    prompts: Labelled = lines
    if history is not None:
        prompts = {label: [*history, {"role": "user", "content": line}] for label, line in lines.items()}
    writer = start_writer(model, prompts, history is not None, {**options, "details": True})
    for line, completion in zip(lines.values(), writer.finish(make_progress("prompts")), strict=True):
        print(json.dumps({"prompt": line, **vars(completion)}, ensure_ascii=False), flush=True)


def hold_chat(model: TinyLM, history: Messages, first_line: str, options: Settings) -> None:
    Writer(model, {"": [*history, {"role": "user", "content": ""}]}, True, **options)  # fail before anything is typed
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # line editing
    lines = iter(lambda: input("> " if is_typed else ""), None)
    with contextlib.suppress(EOFError):
        for line in filter(str.strip, itertools.chain([first_line], lines)):
            message = {"role": "user", "content": line}
            try:
                reply = print_stream(model, [*history, message], options)
                history = [*history, message, {"role": "assistant", "content": reply}]
            except ValueError as error:  # a bad message need not end the conversation
                if not is_typed:
                    raise
                print(f"error: {error}", file=sys.stderr)


def print_score(model: TinyLM, path: str) -> None:
    score = model.score(read_text(path), progress=make_progress("tokens scored"))
    print(f"{len(score.logprobs):,} tokens: loss {score.loss:.4f}, perplexity {score.perplexity:.2f}, ", end="")
    print(f"{score.bits_per_char:.4f} bits per character")


def print_info(model: TinyLM) -> None:
    facts = {name: value for name, value in vars(model.config).items() if value is not None}
    if model.config.positions != "rope":
        del facts["rope_theta"]
    facts["parameters"] = f"{sum(p.numel() for p in model.parameters()):,}"
    try:
        facts["tokenizer"] = require_tokenizer(model)
    except ValueError as error:
        facts["tokenizer"] = error
    for name, value in (facts | {MODEL_FILE: __version__}).items():
        print(f"{name:<20} {value}")


def run_model(cls: type[TinyLM], args: argparse.Namespace) -> None:
    if args.system is not None and not args.chat:
        raise ValueError("--system is for --chat")
    if (args.info or args.score is not None) and (args.prompt or args.prompts):
        raise ValueError("--info and --score take no prompts: leave one or the other out")
    history = [] if args.system is None else [{"role": "system", "content": args.system}]
    names = ("max_new_tokens", *Keywords.__annotations__)
    options = {name: value for name, value in vars(args).items() if name in names and value is not None}
    model = load_model(cls, args)
    if args.info:
        print_info(model)
    elif args.score is not None:
        print_score(model, args.score)
    elif args.prompts is not None:
        print_completions(model, args.prompts, history if args.chat else None, options)
    elif args.chat:
        hold_chat(model, history, args.prompt or "", options | {"cache": PromptCache()})
    elif args.prompt is not None:
        print_stream(model, args.prompt, options)
    elif not sys.stdin.isatty():
        print_stream(model, sys.stdin.read().removesuffix("\n"), options)
    else:
        raise ValueError('give a prompt such as "Once upon a time", or one of --prompts, --chat, --score and --info')


def run_command(command: Callable[[], None]) -> int:
    """Run a command line: UTF-8 in pipes, one message for an error, and silence for Ctrl-C or a closed pipe."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (OSError, TypeError, ValueError) as error:
        closed_pipe = errno.EINVAL if sys.platform == "win32" else errno.EPIPE
        if isinstance(error, OSError) and error.errno in (errno.EPIPE, closed_pipe) and not error.filename:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
            return 141
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None, cls: type[TinyLM] = TinyLM) -> int:
    args = make_parser().parse_args(argv)
    return run_command(lambda: run_model(cls, args))


if __name__ == "__main__" and "__file__" in globals():  # a notebook's cell is __main__ too
    sys.exit(main())
