# /// script
# requires-python = ">=3.10"
# dependencies = ["torch>=2.4", "safetensors[torch]>=0.4.3"]
# ///
"""A small GPT in one file, for the folder that holds its weights. Needs torch and safetensors.

    from modeling_tinyllm import TinyLM

    model = TinyLM.from_pretrained(".")  # or TinyLM.from_checkpoint("checkpoint.pt")
    model.complete("Once upon a time")
    model.chat([{"role": "user", "content": "Tell me a story."}])
    model.score("Once upon a time").perplexity

From a shell: python modeling_tinyllm.py "Once upon a time" (and --help).

Each section uses only the ones above it. The names in `__all__` are the public ones.

     1. Basics          checks on arguments, and files read and replaced safely
     2. Configuration   the sizes and switches, and the tensors that they imply
     3. Network         torch's own layers: the model that trains
     4. Tokenizer       byte-level BPE and characters
     5. Kernels         the fastest sound matrix product for this CPU
     6. Engines         logits for windows of tokens, with a cache or through `forward`
     7. Generation      the sampler and the token loop
     8. Text            streaming, stop strings, chat and scoring
     9. Storage         model folders and checkpoints
    10. TinyLM          the public class
    11. Command line
"""

import argparse
import contextlib
import ctypes
import dataclasses
import functools
import heapq
import io
import itertools
import json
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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

__version__ = "0.1.0"
__all__ = ["Config", "Score", "TinyLM", "Tokenizer"]

AnyPath = str | os.PathLike[str]
Function = Callable[[Tensor], Tensor]
State = dict[str, Tensor]

# ==== 1. Basics =======================================================================================================

CONFIG, WEIGHTS, TOKENIZER, MODEL_FILE = "config.json", "model.safetensors", "tokenizer.json", "modeling_tinyllm.py"


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    message = f"{name} must be {'an integer' if whole else 'a finite number'} {span}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real):
        raise TypeError(message)
    if not low <= value <= high or value == math.inf:  # type: ignore[operator]
        raise ValueError(message)


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    if not text.isascii() and (found := re.search("[\ud800-\udfff]", text)):
        raise ValueError(f"{name} holds the lone surrogate {found[0]!r}: it was probably read in the wrong encoding")
    return text


def check_contents(name: AnyPath, start: bytes) -> None:
    if not start:
        raise ValueError(f"{name} is empty: copy or download it again")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def existing_file(path: AnyPath) -> Path:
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
        return existing_file(path).read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}): save it as UTF-8") from None


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A temporary folder whose files then move into `folder`. config.json goes first and comes back last, so an
    interruption leaves the old model, the new one, or a folder that does not load."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file: name a folder")
    stage = (folder if folder.exists() else folder.parent) / f".tinyllm-partial-{uuid.uuid4().hex}"
    stage.mkdir(parents=True)
    try:
        yield stage
        names = sorted((path.name for path in stage.iterdir() if path.is_file()), key=CONFIG.__eq__)
        if WEIGHTS in names and TOKENIZER not in names and (folder / TOKENIZER).exists():
            raise ValueError(f"{folder / TOKENIZER} may be another model's: give this one a tokenizer, or remove it")
        for name in names:
            with (stage / name).open("r+b") as file:
                os.fsync(file.fileno())
        if not folder.exists():
            stage.rename(folder)
            return
        if WEIGHTS in names:
            (folder / CONFIG).unlink(missing_ok=True)
        for name in names:
            (stage / name).replace(folder / name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


# ==== 2. Configuration ================================================================================================

FORMAT_VERSION = 1
SIZES = ("vocab_size", "d_model", "n_head", "n_layer", "d_ff", "block_size")


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")  # a function: torch's fused layer mistakes nn.GELU("tanh") for exact GELU


ACTIVATIONS: dict[str, Function] = {"gelu": F.gelu, "relu": F.relu, "gelu_tanh": gelu_tanh}


@dataclasses.dataclass(frozen=True)
class Config:
    """The contents of config.json."""

    vocab_size: int
    d_model: int
    n_head: int
    n_layer: int
    d_ff: int
    block_size: int
    activation: str = "gelu"
    final_norm: str = "rmsnorm"
    tie_word_embeddings: bool = True
    head_bias: bool = False
    eos_token_id: int | None = None

    def __post_init__(self) -> None:
        for name in SIZES:
            check_number(name, getattr(self, name), 1, whole=True)
            object.__setattr__(self, name, int(getattr(self, name)))  # a NumPy integer is not JSON
        if self.d_model % self.n_head:
            raise ValueError(f"n_head must divide d_model, and {self.n_head} does not divide {self.d_model}")
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("final_norm", self.final_norm, ("rmsnorm", "layernorm"))
        check_choice("tie_word_embeddings", self.tie_word_embeddings, (True, False))
        check_choice("head_bias", self.head_bias, (True, False))
        if self.eos_token_id is not None:
            check_number("eos_token_id", self.eos_token_id, 0, self.vocab_size - 1, whole=True)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every tensor in model.safetensors."""
        d, shapes = self.d_model, dict[str, tuple[int, ...]]()
        shapes["tok.weight"], shapes["pos.weight"] = (self.vocab_size, d), (self.block_size, d)
        block = {"self_attn.in_proj_": (3 * d, d), "self_attn.out_proj.": (d, d), "norm1.": (d,), "norm2.": (d,)}
        block |= {"linear1.": (self.d_ff, d), "linear2.": (d, self.d_ff)}
        for n, (name, shape) in itertools.product(range(self.n_layer), block.items()):
            shapes[f"blocks.layers.{n}.{name}weight"], shapes[f"blocks.layers.{n}.{name}bias"] = shape, shape[:1]
        shapes["blocks.norm.weight"] = (d,)
        if self.final_norm == "layernorm":
            shapes["blocks.norm.bias"] = (d,)
        if not self.tie_word_embeddings:
            shapes["head.weight"] = (self.vocab_size, d)
        if self.head_bias:
            shapes["head.bias"] = (self.vocab_size,)
        return shapes


# ==== 3. Network ======================================================================================================


def is_intercepted(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


class Layer(nn.TransformerEncoderLayer):
    """Torch's layer, kept off its fused evaluation path where that would skip a wrapped part or ignore autocast."""

    @property
    def activation_relu_or_gelu(self) -> int:  # torch fuses unless this is 0
        parts = (self.self_attn, self.linear1, self.linear2, self.norm1, self.norm2)
        kinds = (nn.MultiheadAttention, nn.Linear, nn.Linear, nn.LayerNorm, nn.LayerNorm)
        wrapped = any(type(parts[i]) is not kind or is_intercepted(parts[i]) for i, kind in enumerate(kinds))
        if wrapped or (not torch.compiler.is_compiling() and torch.is_autocast_enabled("cpu")):
            return 0
        return 1 if self.activation is F.relu else 2 if self.activation is F.gelu else 0

    @activation_relu_or_gelu.setter
    def activation_relu_or_gelu(self, value: int) -> None:
        """Torch assigns it once; here it follows the layer's parts."""


class Network(nn.Module):
    """Learned positions, pre-norm blocks, a final norm and a head, under the training harness's names."""

    def __init__(
        self, vocab_size: int = 8000, d_model: int = 512, n_head: int = 8, n_layer: int = 8, d_ff: int = 2048,
        block_size: int = 512, dropout: float = 0.0, *, activation: str = "gelu", final_norm: str = "rmsnorm",
        tie_word_embeddings: bool = True, head_bias: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        sizes = (vocab_size, d_model, n_head, n_layer, d_ff, block_size)
        self.config = Config(*sizes, activation, final_norm, tie_word_embeddings, head_bias)
        self.vocab_size, self.block_size = vocab_size, block_size
        check_number("dropout", dropout, 0, 1)

        self.tok = nn.Embedding(vocab_size, d_model)
        self.pos = nn.Embedding(block_size, d_model)
        self.drop = nn.Dropout(dropout)
        layer = Layer(d_model, n_head, d_ff, dropout, ACTIVATIONS[activation], batch_first=True, norm_first=True)
        epsilon = torch.finfo(torch.float32).eps  # as in training, whatever the model is cast to
        norm = nn.RMSNorm(d_model, epsilon) if final_norm == "rmsnorm" else nn.LayerNorm(d_model)
        self.blocks = nn.TransformerEncoder(layer, n_layer, norm, enable_nested_tensor=False)
        self.head = nn.Linear(d_model, vocab_size, bias=head_bias)
        if tie_word_embeddings:
            self.head.weight = self.tok.weight

        for name, parameter in self.named_parameters():  # GPT-2's initialisation
            if name.endswith(("out_proj.weight", "linear2.weight")):
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * n_layer))
            elif parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
        self._as_built = self._structure()

    def forward(self, ids: Tensor) -> Tensor:
        """Token ids (B, T) to the logits of each next token (B, T, vocab_size)."""
        check_ids(ids)
        T = ids.size(1)
        if self.block_size < T:
            raise ValueError(f"{T} tokens do not fit block_size {self.block_size}: pass ids[:, -{self.block_size}:]")
        try:
            tokens = self.tok(ids)  # (B, T, d_model)
        except IndexError:
            check_id_range(ids, self.vocab_size)
            raise
        x = self.drop(tokens + self.pos(torch.arange(T, device=ids.device)))
        future = torch.full((T, T), -math.inf, dtype=x.dtype, device=ids.device).triu(1)
        return self.head(self.blocks(x, mask=future, is_causal=True))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy of logits (B, T, vocab_size) against targets (B, T). A target of -100 is skipped."""
        if logits.shape[:-1] != targets.shape:
            raise ValueError(f"targets must have the shape {tuple(logits.shape[:-1])}, not {tuple(targets.shape)}")
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten().long())

    def _structure(self) -> set[tuple[Any, ...]]:
        """Everything but the weights that decides what the layers compute."""
        settings = ("eps", "activation", "norm_first", "batch_first", "num_heads", "max_norm", "elementwise_affine")
        return {
            (name, type(module), *map(vars(module).get, settings))
            for name, module in self.named_modules(remove_duplicate=False)
            if name.partition(".")[0] in ("tok", "pos", "drop", "blocks", "head")
        }

    def _is_customised(self) -> bool:
        """Whether `forward` may compute something other than the network above."""
        modules = list(self.modules())
        kinds = {(type(p), p.dtype) for module in modules for p in module._parameters.values() if p is not None}
        return (
            any(map(is_intercepted, modules))
            or bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)
            or (type(self).forward, type(self).__call__) != (Network.forward, Network.__call__)
            or self._structure() != self._as_built
            or kinds != {(nn.Parameter, self.tok.weight.dtype)}
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Record what shapes cannot show. Metadata adds no key, and survives torch.save."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            record = dataclasses.asdict(self.config) if self._structure() <= self._as_built else {"changed": True}
            destination._metadata[prefix[:-1]]["tinyllm"] = record


def check_ids(ids: Any) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"ids must be an int64 tensor such as torch.tensor([tokenizer.encode(text)]), not {found}")
    if ids.dim() != 2 or ids.numel() == 0:
        raise ValueError(f"ids must have the shape (batch, tokens) and not be empty, but has {tuple(ids.shape)}")


def check_id_range(ids: Tensor, vocab_size: int) -> None:
    if outside := ids[(ids < 0) | (ids >= vocab_size)][:1].tolist():
        raise ValueError(f"token id {outside[0]} is out of range: this model's ids run from 0 to {vocab_size - 1}")


# ==== 4. Tokenizer ====================================================================================================

END_OF_TEXT, USER, ASSISTANT, END_OF_TURN = CONTROL_TOKENS = ("<|endoftext|>", "<|user|>", "<|assistant|>", "<|eot|>")
END_TOKENS = (END_OF_TEXT, "</s>", "<eos>", "[EOS]")
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
ASCII_WORDS = re.compile(GPT2_WORDS.replace(r"\p{L}\p{N}", "A-Za-z0-9").replace(r"\p{L}", "[A-Za-z]")
                         .replace(r"\p{N}", "[0-9]"), re.ASCII)  # fmt: skip

# A byte-level vocabulary spells each byte as one printable character: itself, or else the next one from U+0100 on.
UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_SPELLING = [chr(256 + UNPRINTABLE.index(byte) if byte in UNPRINTABLE else byte) for byte in range(256)]


def split_words(text: str) -> list[str]:
    """GPT-2's splitting. `re` has no Unicode categories, so it sees an ASCII stand-in for each other character."""
    if text.isascii():
        return ASCII_WORDS.findall(text)
    kinds = {"L": "a", "N": "0"}
    stand_ins = {
        ord(c): c if c.isascii() else "\t" if c.isspace() else kinds.get(unicodedata.category(c)[0], "!")
        for c in set(text)
    }
    return [text[word.start() : word.end()] for word in ASCII_WORDS.finditer(text.translate(stand_ins))]


def merge_pairs(ids: list[int], merges: Mapping[tuple[int, int], tuple[int, int]]) -> list[int]:
    """Merge neighbours, lowest rank first and then leftmost. A heap over a linked list keeps long words near linear."""
    ids = [*ids, -1]  # -1 marks both ends, and each place that a merge has emptied
    after, before = list(range(1, len(ids) + 1)), list(range(-1, len(ids) - 1))
    heap = [(merges[pair], left) for left, pair in enumerate(itertools.pairwise(ids)) if pair in merges]
    heapq.heapify(heap)
    while heap:
        merge, left = heapq.heappop(heap)
        right = after[left]
        if merges.get((ids[left], ids[right])) == merge:
            ids[left], ids[right] = merge[1], -1
            after[left], before[after[right]] = after[right], left
            for a, b in ((before[left], left), (left, after[left])):
                if (ids[a], ids[b]) in merges:
                    heapq.heappush(heap, (merges[ids[a], ids[b]], a))
    return [token for token in ids if token >= 0]


def builtin_kind(spec: dict[str, Any]) -> str | None:
    """Which of "bytes" and "characters" a tokenizer.json is, if this file can reproduce it exactly."""
    model, split, template = spec["model"], spec.get("pre_tokenizer") or {}, spec.get("post_processor") or {}
    extras = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges")
    if (
        model.get("type", "BPE" if "merges" in model else None) != "BPE"
        or any(model.get(extra) or spec.get("normalizer") or spec.get("piece_normalizer") for extra in extras)
        or any(token.get(flag) for token in spec["added_tokens"] for flag in ("lstrip", "rstrip", "single_word"))
        or (template.get("type", "ByteLevel") != "ByteLevel" and len(template.get("single", ())) != 1)
    ):
        return None
    decoder = (spec.get("decoder") or {}).get("type")
    version_1 = split.get("type") == "ByteLevel" and split.get("use_regex", True)
    version_2 = split == {"type": "Split", "pattern": {"Regex": {"pattern": GPT2_WORDS, "syntax": "fancy_regex"}}}
    if (version_1 or (version_2 and model.get("byte_level"))) and decoder in ("ByteLevel", None):
        return "bytes"
    return None if split or model["merges"] or model.get("byte_level") or decoder != "Fuse" else "characters"


class BuiltinCodec:
    """Byte-level BPE, or a token a character."""

    def __init__(self, spec: dict[str, Any], kind: str) -> None:
        self.kind, self.prefix, self.suffix = kind, list[int](), list[int]()
        self.leading_space = (spec.get("pre_tokenizer") or {}).get("add_prefix_space")
        self.words: dict[str, list[int]] = {}
        self.pieces = pieces = spec["model"]["vocab"]
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"])
        self.merges = {(pieces[a], pieces[b]): (rank, pieces[a + b]) for rank, (a, b) in enumerate(pairs)}
        self.byte_ids = [pieces.get(spelling) for spelling in BYTE_SPELLING]

        added = {token["content"]: token for token in spec["added_tokens"] if token["content"]}
        new = [content for content in added if content not in pieces]
        self.vocab: dict[str, int] = pieces | {content: i for i, content in enumerate(new, len(pieces))}
        self.special = {content for content, token in added.items() if token.get("special")}
        longest_first = sorted(added, key=len, reverse=True)
        passes = [[c for c in longest_first if bool(added[c].get("normalized")) is late] for late in (False, True)]
        self.finders = [re.compile("|".join(map(re.escape, contents))) for contents in passes if contents]

        byte_of = {spelling: byte for byte, spelling in enumerate(BYTE_SPELLING)} if self.kind == "bytes" else {}
        self.bytes_of = {
            i: bytes(map(byte_of.__getitem__, t)) if t not in added and byte_of.keys() >= set(t) else t.encode()
            for t, i in self.vocab.items()
        }

    def encode(self, text: str, plain: bool, finder: int = 0) -> list[int]:
        """Cut out the added tokens, one pass a finder, and encode what lies between them."""
        if finder == len(self.finders):
            return self.encode_bytes(text) if self.kind == "bytes" else self.encode_characters(text)
        ids, done = [], 0
        for match in self.finders[finder].finditer(text):
            if not (plain and match[0] in self.special):
                ids += [*self.encode(text[done : match.start()], plain, finder + 1), self.vocab[match[0]]]
                done = match.end()
        return ids + self.encode(text[done:], plain, finder + 1)

    def encode_characters(self, text: str) -> list[int]:
        try:
            return list(map(self.pieces.__getitem__, text))
        except KeyError as error:
            raise ValueError(f"{error} (U+{ord(error.args[0]):04X}) is not in the vocabulary: remove it") from None

    def encode_bytes(self, text: str) -> list[int]:
        ids, known = [], self.words
        for word in split_words(" " + text if self.leading_space and text[:1] not in " " else text):
            if (tokens := known.get(word)) is None:
                byte_ids = [i for i in map(self.byte_ids.__getitem__, word.encode()) if i is not None]
                tokens = merge_pairs(byte_ids, self.merges)
                if len(word) < 64 and len(known) < 100_000:
                    known[word] = tokens
            ids += tokens
        return ids

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self.bytes_of.__getitem__, ids)).decode(errors="replace")


class LibraryCodec:
    """Every other tokenizer.json, run by the `tokenizers` package."""

    def __init__(self, spec: dict[str, Any]) -> None:
        try:
            import tokenizers
        except ImportError:
            raise ValueError("this kind of tokenizer needs one more package: pip install tokenizers") from None
        text = json.dumps(spec | {"truncation": None, "padding": None})
        self.kind = f"{spec['model'].get('type', 'model')} through tokenizers"
        self.reader: Any = tokenizers.Tokenizer.from_str(text)
        if hasattr(self.reader, "compile"):  # tokenizers 1.0 and later
            self.reader = self.reader.compile()
            self.encode_plain = functools.partial(self.reader.encode, encode_special_tokens=True)
        else:
            plain: Any = tokenizers.Tokenizer.from_str(text)
            plain.encode_special_tokens, self.encode_plain = True, plain.encode
        self.vocab: dict[str, int] = self.reader.get_vocab()
        self.special = {token["content"] for token in spec["added_tokens"] if token.get("special")}

        # What the file's template puts around a text, found by encoding one with and without it.
        for probe in sorted(self.vocab.keys() - self.special):
            with contextlib.suppress(ValueError):
                if bare := self.encode(probe, False):
                    break
        whole = self.reader.encode(probe).ids
        at = next(at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
        self.prefix, self.suffix = whole[:at], whole[at + len(bare) :]

    def encode(self, text: str, plain: bool) -> list[int]:
        try:
            return (self.encode_plain if plain else self.reader.encode)(text, add_special_tokens=False).ids
        except Exception as error:  # the package raises no narrower class
            raise ValueError(f"the tokenizer cannot encode {text[:40]!r}: {error}") from None

    def decode(self, ids: list[int]) -> str:
        return self.reader.decode(ids, skip_special_tokens=False)


class Tokenizer:
    """A tokenizer.json. `vocab` maps tokens to ids, and `vocab_size` is the highest id plus one."""

    def __init__(self, source: bytes) -> None:
        check_contents(TOKENIZER, source)
        try:
            spec = {"added_tokens": [], **json.loads(source)}
            self.source = source.decode(json.detect_encoding(source)).encode()  # as UTF-8, for other readers
            spec["model"].pop("dropout", None)  # a training aid that makes encoding random
            for token in spec["added_tokens"]:
                token["special"] = token.get("special") or token["content"] in CONTROL_TOKENS
            self._codec = BuiltinCodec(spec, kind) if (kind := builtin_kind(spec)) else LibraryCodec(spec)
            self.kind, self.vocab = self._codec.kind, self._codec.vocab
            self._ids = set(self.vocab.values())
            if not all(type(i) is int and i >= 0 for i in self._ids):
                raise ValueError("every token id must be an integer of at least 0")
            self.vocab_size = max(self._ids) + 1
        except Exception as error:  # any part of the file may be missing or of the wrong type
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read tokenizer.json: {cause}") from None
        self.special_ids = {self.vocab[t] for t in (*self._codec.special, *CONTROL_TOKENS) if t in self.vocab}
        self.eos_token_id = next((self.vocab[token] for token in END_TOKENS if token in self.vocab), None)

    @classmethod
    def from_file(cls, path: AnyPath) -> "Tokenizer":
        return cls(existing_file(path).read_bytes())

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
        if control := next((token for token in CONTROL_TOKENS if self.vocab.get(token) in ids), None):
            raise ValueError(f"this tokenizer cannot spell {control} as plain text: remove it from the message")
        return ids

    def decode(self, ids: Iterable[int] | Tensor, skip_special_tokens: bool = False) -> str:
        ids = ids.tolist() if isinstance(ids, Tensor) else list(ids)
        if ids and not isinstance(ids[0], numbers.Integral):
            raise TypeError(f"decode takes one row of integer ids, such as ids[0], not {type(ids[0]).__name__} items")
        if unknown := set(ids) - self._ids:
            raise ValueError(f"token id {unknown.pop()} is not among the tokenizer's {len(self._ids)} ids")
        return self._codec.decode([i for i in ids if not (skip_special_tokens and i in self.special_ids)])

    def save(self, path: AnyPath) -> None:
        path = Path(path) / TOKENIZER if Path(path).is_dir() else Path(path)
        with staged(path.parent) as stage:
            (stage / path.name).write_bytes(self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source,)


# ==== 5. Kernels ======================================================================================================
# The fast matrix products are private to torch. Each is checked once against F.linear, which takes over where one is
# missing or wrong. The choice follows the CPU and the shapes, never a stopwatch, so that a seeded run repeats.


class Int8(NamedTuple):
    """A matrix in int8 with a scale for each output, and the marks of the weights that it was made from."""

    values: Tensor
    scales: Tensor
    version: tuple[int, int]
    diagonal: Tensor  # fused optimizers leave the version alone


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 values and a scale a row. The scales are bfloat16, with room for that rounding."""
    scales = matrix.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(126.9).bfloat16()
    return (matrix / scales).round_().to(torch.int8), scales


def int8_copy(weight: Tensor, old: Int8 | None = None) -> Int8:
    """The weight in int8; `old` itself while that is up to date."""
    version = (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
    if old and old.version == version and old.diagonal.equal(weight.diagonal()):
        return old
    values, scales = quantize_rows(weight.detach().float().contiguous())
    return Int8(values, scales.flatten(), version, weight.detach().diagonal().clone())


class Linear:
    """x @ weight.T + bias for x of (rows, inputs), during one call. Copies made here go with the call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, int8: Int8 | None = None) -> None:
        self.weight, self.packed, self.calls, self.int8 = weight, weight, 0, int8
        self.bias = weight.new_zeros(len(weight)) if bias is None else bias
        self.slices: tuple[Tensor, Tensor] | None = None
        self.chosen: dict[int, Kernel] = {}

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        if rows not in self.chosen:
            self.chosen[rows] = next(filter(works, self.candidates(rows)), Linear.plain)
        return self.chosen[rows](self, x)

    def candidates(self, rows: int) -> Iterator["Kernel"]:
        """The kernels that beat F.linear for this many rows, best first."""
        cpu, work = torch.backends.cpu.get_cpu_capability(), rows * self.weight.numel()
        if not self.weight.is_cpu or not cpu.startswith("AVX"):
            return
        if self.int8 and rows <= 4:
            yield Linear.int8_weights
        if self.int8 and has_vnni():
            yield Linear.int8_products
        if self.weight.dtype == torch.float32 and self.weight.is_contiguous():
            if len(self.weight) % 8 == 0 and (work < 2**18 if cpu == "AVX512" else work < 2**22 or rows < 8):
                yield Linear.sliced
            if work >= 2**18:
                yield Linear.onednn

    def plain(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias).to(x.dtype)

    def sliced(self, x: Tensor) -> Tensor:
        """As a batch of eight slices, which spreads over threads where a thin product does not."""
        self.slices = self.slices or (self.bias.reshape(8, -1, 1), self.weight.view(8, -1, x.shape[1]))
        y = torch.baddbmm(*self.slices, x.as_strided((8, *x.shape[::-1]), (0, *x.stride()[::-1])))  # x.T, eight times
        return y.view(1, -1) if x.shape[0] == 1 else y.view(-1, x.shape[0]).T.contiguous()

    def onednn(self, x: Tensor) -> Tensor:
        self.calls += 1
        pays = self.calls == 16 and (x.shape[0] > 1 or torch.backends.cpu.get_cpu_capability() == "AVX512")
        if pays and works(Linear.onednn_packed):  # a call this long repays a copy in oneDNN's own layout
            return self.onednn_packed(x)
        return torch.ops.mkldnn._linear_pointwise.default(x, self.packed, self.bias, "none", [], "")

    def onednn_packed(self, x: Tensor) -> Tensor:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, x.shape[0])
        return self.onednn(x)

    def int8_weights(self, x: Tensor) -> Tensor:
        assert self.int8
        return torch._weight_int8pack_mm(x.bfloat16(), self.int8.values, self.int8.scales) + self.bias.float()

    def int8_products(self, x: Tensor) -> Tensor:
        assert self.int8
        values, scales = quantize_rows(x)
        y = torch._int_mm(values, self.int8.values.T).float().mul_(scales.float())
        return torch.addcmul(self.bias.float(), y, self.int8.scales.float(), out=y)


Kernel = Callable[[Linear, Tensor], Tensor]


def has_vnni() -> bool:
    """Whether int8 products are fast. A torch too old to say is taken to mean no."""
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(features.get("avx512_vnni"))


@functools.cache
def works(kernel: Kernel) -> bool:
    """Whether the kernel exists and is right, on full-scale values: without VNNI some int8 sums saturate."""
    signs = torch.arange(96 * 64, dtype=torch.float32, device="cpu").square().sin().sign().view(96, 64)
    x, weight, bias = signs[:19], signs[:72] * 127 / 128, signs[:72, 1].clone()
    try:
        result = kernel(Linear(weight, bias, int8_copy(weight)), x)
        return torch.allclose(result, F.linear(x, weight, bias), rtol=0.01, atol=0.02)
    except (AttributeError, RuntimeError, TypeError):
        return False


def has_fast_int8() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and works(Linear.int8_weights)


def rescored(head: Linear, x: Tensor) -> Tensor:
    """The head suffers most from int8, so int8 only finds the likeliest tokens, and their logits are redone exactly."""
    logits = head(x)
    best = logits.topk(min(64, logits.size(1)), sorted=False).indices  # (rows, 64)
    exact = torch.bmm(F.embedding(best, head.weight).float(), x.unsqueeze(2)).squeeze(2)
    return logits.scatter_(1, best, exact + head.bias[best])


# ==== 6. Engines ======================================================================================================
# An engine serves one call and reads the weights afresh, so nothing on the model can go stale or be shared.

MODE_LOCK = threading.RLock()  # held while a model is put in eval mode for one forward pass


class Row:
    """One sequence being written. The model sees tokens[start:]; whoever reads the tokens sets `done`."""

    def __init__(self, prompt: list[int], block_size: int) -> None:
        self.tokens, self.seen, self.start = list(prompt), set(prompt), max(0, len(prompt) - block_size)
        self.cached = self.done = False


def similar_lengths(lengths: Sequence[int], budget: int = 512) -> Iterator[list[int]]:
    """Indices in groups, longest first, each about `budget` tokens once padded."""
    order, done = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), 0
    while done < len(order):
        size = max(1, budget // lengths[order[done]])
        yield order[done : done + size]
        done += size


class Engine:
    """Logits through the model's own `forward`, for a model that its user has changed."""

    quantized = False

    def __init__(self, model: Network) -> None:
        self.model, self.device = model, next(model.parameters()).device

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """Entered for a step at a time, so that a paused stream leaves grad mode alone."""
        return torch.no_grad()

    def open(self, rows: int, length: int) -> None:
        """Make room for this many rows."""

    def move(self, source: int, target: int) -> None:
        """Give a finished row's place to another."""

    def pad(self, windows: Sequence[list[int]]) -> Tensor:
        """Padding goes on the right, where causal attention never looks."""
        longest = max(map(len, windows))
        return torch.tensor([window + [0] * (longest - len(window)) for window in windows], device=self.device)

    def read(self, windows: Sequence[list[int]], counts: Sequence[int], places: list[int] | None = None) -> Tensor:
        """The logits of each window's last `count` positions, (sum(counts), vocab_size)."""
        with MODE_LOCK:
            training = [module for module in self.model.modules() if module.training]
            try:
                for module in training:
                    module.training = False
                logits = self.model(self.pad(windows))
            finally:
                for module in training:
                    module.training = True
        return torch.cat([logits[i, : len(window)][-counts[i] :] for i, window in enumerate(windows)])

    def next_logits(self, rows: list[Row]) -> Tensor:
        """The logits of each row's next token, (len(rows), vocab_size)."""
        logits = self.read_rows(rows, range(len(rows)))
        return torch.stack([logits[place] for place in range(len(rows))])

    def read_rows(self, rows: list[Row], places: Sequence[int]) -> dict[int, Tensor]:
        windows, logits = [rows[place].tokens[rows[place].start :] for place in places], dict[int, Tensor]()
        for group in similar_lengths([len(window) for window in windows]):
            here = [places[i] for i in group]
            logits.update(zip(here, self.read([windows[i] for i in group], [1] * len(group), here), strict=True))
        return logits


class Block(NamedTuple):
    """One transformer block as plain functions. `attend` maps queries, keys and values to their mixture."""

    norm1: Function
    qkv: Function
    out: Function
    norm2: Function
    up: Function
    activation: Function
    down: Function

    def run(self, x: Tensor, attend: Function, keep: Tensor | None = None) -> Tensor:
        mixed = attend(self.qkv(self.norm1(x)))  # (tokens, 3 * d_model) -> (tokens, d_model)
        if keep is not None:
            x, mixed = x[keep], mixed[keep]
        x = x + self.out(mixed)
        return x + self.down(self.activation(self.up(self.norm2(x))))


class CachedEngine(Engine):
    """Logits from the fast kernels, with the keys and values of earlier tokens kept."""

    def __init__(self, model: Network, int8: dict[str, Int8] | None) -> None:
        super().__init__(model)
        self.tok, self.pos, self.heads = model.tok.weight, model.pos.weight, model.config.n_head
        on_cpu = self.device.type == "cpu"  # where attention is several times slower in half precision
        self.dtype = torch.promote_types(self.tok.dtype, torch.float32) if on_cpu else self.tok.dtype
        self.quantized = int8 is not None and on_cpu and self.dtype == torch.float32 and has_fast_int8()

        def norm(module: Any) -> Function:
            shape, weight, eps = module.normalized_shape, module.weight.to(self.dtype), module.eps
            if isinstance(module, nn.RMSNorm):
                return lambda x: F.rms_norm(x, shape, weight, eps)
            bias = None if module.bias is None else module.bias.to(self.dtype)
            return lambda x: torch.layer_norm(x, shape, weight, bias, eps)

        def linear(name: str, weight: Tensor, bias: Tensor | None) -> Linear:
            if int8 is None or not self.quantized or weight.size(1) % 32:  # the kernels read whole vectors
                return Linear(weight, bias)
            int8[name] = copy = int8_copy(weight, int8.get(name))
            return Linear(weight, bias, copy)

        self.blocks = [
            Block(
                norm(layer.norm1),
                linear(f"{n}.qkv", layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias),
                linear(f"{n}.out", layer.self_attn.out_proj.weight, layer.self_attn.out_proj.bias),
                norm(layer.norm2),
                linear(f"{n}.up", layer.linear1.weight, layer.linear1.bias),
                layer.activation,
                linear(f"{n}.down", layer.linear2.weight, layer.linear2.bias),
            )
            for n, layer in enumerate(model.blocks.layers)
        ]
        self.norm, self.exact_head = norm(model.blocks.norm), Linear(model.head.weight, model.head.bias)
        self.rough_head = linear("head", model.head.weight, model.head.bias)

    def __del__(self) -> None:
        """glibc would keep the memory of packed copies, as much again as the weights, for the life of the process."""
        with contextlib.suppress(Exception):  # there is no glibc, or Python is shutting down
            if any(part.packed is not part.weight for part in self.blocks[0] if isinstance(part, Linear)):
                vars(self).clear()
                ctypes.CDLL(None).malloc_trim(0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        kind = self.device.type
        autocast = torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        with torch.inference_mode(), torch.autocast(kind, enabled=False) if autocast else contextlib.nullcontext():
            yield

    def open(self, rows: int, length: int) -> None:
        shape = (len(self.blocks), 2, rows, self.heads, length, self.tok.size(1) // self.heads)
        allocate = torch.zeros if rows > 1 else torch.empty  # a batch reads past its shorter rows' ends
        self.cache = allocate(shape, dtype=self.dtype, device=self.device)  # (layer, k or v, row, head, position, -1)

    def move(self, source: int, target: int) -> None:
        self.cache[:, :, target] = self.cache[:, :, source]

    def run(self, x: Tensor, attend: Callable[[int, Tensor], Tensor], keep: Tensor | None = None) -> Tensor:
        """Embeddings (tokens, d_model) to logits. The last block drops the tokens whose logits nobody needs."""
        x = x.to(self.dtype)
        for n, block in enumerate(self.blocks):
            x = block.run(x, functools.partial(attend, n), keep if block is self.blocks[-1] else None)
        if self.rough_head.int8 and len(x) <= 4:
            return rescored(self.rough_head, self.norm(x))
        return self.exact_head(self.norm(x))

    def read(self, windows: Sequence[list[int]], counts: Sequence[int], places: list[int] | None = None) -> Tensor:
        ids = self.pad(windows)
        B, T = ids.shape

        def attend(layer: int, qkv: Tensor) -> Tensor:
            qkv = qkv.view(B, T, 3, self.heads, -1).permute(2, 0, 3, 1, 4)  # (3, B, head, T, -1)
            if places is not None:
                self.cache[layer][:, places, :, :T] = qkv[1:]
            mixed = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
            return mixed.transpose(1, 2).reshape(B * T, -1)

        keep = [i * T + t for i, window in enumerate(windows) for t in range(len(window) - counts[i], len(window))]
        x = F.embedding(ids, self.tok) + self.pos[:T]
        return self.run(x.flatten(0, 1), attend, torch.tensor(keep, device=self.device))

    def step(self, rows: list[Row]) -> Tensor:
        """Run each row's last token against its cached ones."""
        B, ends = len(rows), [len(row.tokens) - row.start for row in rows]
        table = [[row.tokens[-1] for row in rows], [end - 1 for end in ends], range(B)]
        ids, positions, places = torch.tensor(table, dtype=torch.int64, device=self.device).unbind()
        cache = self.cache[:, :, :B, :, : max(ends)]
        keys, values = cache[:, 0].unbind(), cache[:, 1].unbind()
        ragged = min(ends) < max(ends)
        visible = torch.arange(max(ends), device=self.device) <= positions.view(B, 1, 1, 1) if ragged else None
        newest = cache[..., -1:, :].permute(0, 2, 1, 3, 4, 5).unbind()

        def attend(layer: int, qkv: Tensor) -> Tensor:
            qkv = qkv.view(B, 3, self.heads, 1, -1)
            if ragged:
                cache[layer][:, places, :, positions] = qkv[:, 1:, :, 0]
            else:
                newest[layer].copy_(qkv.narrow(1, 1, 2))
            return F.scaled_dot_product_attention(qkv.select(1, 0), keys[layer], values[layer], visible).reshape(B, -1)

        return self.run(F.embedding(ids, self.tok) + F.embedding(positions, self.pos), attend)

    def next_logits(self, rows: list[Row]) -> Tensor:
        uncached = [place for place, row in enumerate(rows) if not row.cached]
        if len(uncached) == len(rows):
            return super().next_logits(rows)
        logits = self.step(rows)
        for place, own in self.read_rows(rows, uncached).items():
            logits[place] = own
        return logits


# ==== 7. Generation ===================================================================================================


@dataclasses.dataclass
class Sampler:
    """Picks tokens: repetition penalty, temperature, top-k, top-p and min-p, in that order."""

    temperature: float = 0.8
    top_k: int | None = 40
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_number("repetition_penalty", self.repetition_penalty, 0.001)
        for name, high in (("top_k", math.inf), ("top_p", 1), ("min_p", 1)):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, high, whole=name == "top_k")
        if not isinstance(self.generator, torch.Generator | None):
            raise TypeError(f"generator must be a torch.Generator, not {type(self.generator).__name__}")

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each row's weights, and the tokens that they belong to (None: all of them, in order)."""
        tokens, k = None, self.top_k
        if k and k < logits.size(1):
            top, tokens = logits.topk(k + 1)
            if any(last == runner_up for last, runner_up in top[:, -2:].tolist()):  # a tie for k-th place stays in
                top, tokens = logits.sort(descending=True)
            logits = top.masked_fill_(top < top[:, k - 1 : k], -math.inf)
        elif self.top_p is not None:
            logits, tokens = logits.sort(descending=True)
        weights = (logits / self.temperature).softmax(1)
        if self.top_p is not None and self.top_p < 1:
            weights[:, 1:] *= weights.cumsum(1)[:, :-1] < self.top_p
        if self.min_p:
            weights *= weights >= self.min_p * weights.amax(1, keepdim=True)
        return weights, tokens

    def pick(self, logits: Tensor, rows: list[Row], like_multinomial: bool) -> list[int]:
        """Dividing weights by exponential noise and taking the largest is what torch.multinomial does. With
        `like_multinomial` the noise covers the whole vocabulary, which is slower but draws the very same tokens."""
        for row, own in zip(rows, logits, strict=True) if self.repetition_penalty != 1 else ():
            seen = torch.tensor(list(row.seen), device=logits.device)
            old = own[seen]
            own[seen] = torch.where(old < 0, old * self.repetition_penalty, old / self.repetition_penalty)
        scores, tokens = logits, None
        if self.temperature > 1e-6:
            scores, tokens = self.candidates(logits)
            device = self.generator.device if self.generator else logits.device
            noise = torch.empty_like(logits if like_multinomial else scores, device=device)
            noise = noise.exponential_(generator=self.generator).to(logits.device)
            scores = scores / (noise.gather(1, tokens) if like_multinomial and tokens is not None else noise)
        best, picks = scores.max(1, keepdim=True)
        if any(map(math.isnan, best.flatten().tolist())):
            raise ValueError("the model's logits are NaN: its weights are broken, or overflow in this precision")
        return (picks if tokens is None else tokens.gather(1, picks)).flatten().tolist()


def token_loop(
    engine: Engine, rows: list[Row], max_new_tokens: int, sampler: Sampler, slide: int, banned: Sequence[int] = ()
) -> Iterator[list[Row]]:
    """Give each unfinished row one more token, then yield those rows. A row whose window is full drops `slide` tokens
    and is read again: learned positions make a cache impossible to shift."""
    live, block_size = list(rows), engine.model.block_size
    like_multinomial = len(rows) == 1 and not engine.quantized  # only then can the tokens match an uncached loop's
    banned_ids = torch.tensor(banned, dtype=torch.int64, device=engine.device)
    engine.open(len(rows), min(block_size, max(len(row.tokens) for row in rows) + max_new_tokens))
    for _ in range(max_new_tokens):
        with engine.running():
            for place in reversed(range(len(live))):
                if live[place].done:
                    engine.move(len(live) - 1, place)
                    live[place] = live[-1]
                    live.pop()
            logits = engine.next_logits(live)
            logits = logits.float() if logits.element_size() < 4 else logits
            if banned:
                logits.index_fill_(1, banned_ids, -math.inf)
            tokens = sampler.pick(logits, live, like_multinomial)
        for row, token in zip(live, tokens, strict=True):
            row.tokens.append(token)
            row.seen.add(token)
            row.cached = len(row.tokens) - row.start <= block_size
            row.start += 0 if row.cached else slide
        yield live
        if all(row.done for row in live):
            return


def unpad(ids: Tensor, attention_mask: Any) -> list[list[int]]:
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


# ==== 8. Text =========================================================================================================

Messages = Sequence[Mapping[str, str]]


class TextWriter:
    """Turns one row's tokens into pieces of text. It holds back half a character, whatever may yet become a stop
    string and, with `strip`, whitespace that may turn out to be the end."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str], strip: bool) -> None:
        self.decode, self.stops, self.strip = tokenizer._codec.decode, stops, strip
        self.context = [token for token in prompt if token not in tokenizer.special_ids]  # spacing depends on it
        self.pending: list[int] = []
        self.held, self.started, self.stopped = "", False, False

    def write(self, tokens: list[int], last: bool) -> str:
        self.pending += tokens
        before, after = self.decode(self.context), self.decode(self.context + self.pending)
        ready = len(self.pending) if last or not after.endswith("\ufffd") else 0
        if not ready and len(self.pending) > 8:  # no character is that long: let go of all but the newest tokens
            older, newest = self.decode(self.context + self.pending[:-4]), self.decode(self.pending[-4:])
            ready, after = (len(self.pending) - 4, older) if older + newest == after else (0, after)
        if ready:
            self.context, self.pending = self.pending[:ready], self.pending[ready:]
            self.held += after[len(before) :] if after.startswith(before) else self.decode(self.context)

        text, end = self.held, len(self.held)
        found = min((text.find(stop) for stop in self.stops if stop in text), default=math.inf)
        for stop in () if last else self.stops:
            starts = range(max(0, len(text) - len(stop) + 1), end)
            end = next((start for start in starts if stop.startswith(text[start:])), end)
        self.stopped = found <= end
        piece = text[: int(min(found, end))]
        piece = piece.rstrip() if self.strip else piece
        self.held = text[len(piece) :]
        piece = piece.lstrip() if self.strip and not self.started else piece
        self.started |= bool(piece)
        return piece


def check_messages(messages: Any) -> Messages:
    example = "a list such as [{'role': 'user', 'content': 'Hi'}]"
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise TypeError(f"messages must be {example}, not {messages!r:.60}")
    if not messages:
        raise ValueError(f"messages is empty: pass {example}")
    for message in messages:
        check_choice("a message's role", message.get("role"), ("user", "assistant"))
        check_text("a message's content", message.get("content"))
    return messages


def chat_prompt(tokenizer: Tokenizer, messages: Messages, block_size: int) -> list[int]:
    """<|user|>Hi<|eot|><|assistant|>Hello<|eot|>...<|assistant|>, less the oldest turns that do not fit."""
    if missing := [token for token in (USER, ASSISTANT, END_OF_TURN) if token not in tokenizer.vocab]:
        raise ValueError(f"the tokenizer has no {', '.join(missing)}, so this model cannot chat: use complete()")
    check_messages(messages)

    prompt, ids = list[int](), [tokenizer.vocab[ASSISTANT]]
    for n, message in reversed(list(enumerate(messages))):
        role, content = tokenizer.vocab[f"<|{message['role']}|>"], tokenizer.encode_plain(message["content"].strip())
        ids = [role, *content, tokenizer.vocab[END_OF_TURN], *ids]
        if len(ids) > block_size:
            break
        if message["role"] == "user" or n == 0:  # a turn opens with the user
            prompt = ids
    if not prompt:
        raise ValueError(f"the last turn takes {len(ids)} tokens, but the window holds {block_size}: shorten it")
    return prompt


@dataclasses.dataclass(frozen=True)
class Score:
    """How well the model predicts a text. `characters` counts the text after its first token."""

    logprobs: list[float] = dataclasses.field(repr=False)  # natural logarithms, for every token after the first
    loss: float
    perplexity: float
    bits_per_char: float

    @classmethod
    def of(cls, logprobs: list[float], characters: int) -> "Score":
        loss = -math.fsum(logprobs) / len(logprobs)
        bits = loss * len(logprobs) / math.log(2)
        return cls(logprobs, loss, math.inf if loss > 709 else math.exp(loss), bits / max(1, characters))


def log_probabilities(
    engine: Engine, texts: Sequence[list[int]], stride: int, progress: Callable[[int, int], None] | None = None
) -> list[list[float]]:
    """Predict each token after a text's first, once. Past the first window, each moves on by `stride` tokens."""
    block_size, results = engine.model.block_size, [[0.0] * (len(ids) - 1) for ids in texts]
    spans = [  # (text, window's start, first position that counts, window's end)
        (n, start, start and start + block_size - stride, min(start + block_size, len(ids) - 1))
        for n, ids in enumerate(texts)
        for start in range(0, max(1, len(ids) - 1 - block_size + stride), stride)
    ]
    done, total = 0, sum(map(len, results))
    for group in similar_lengths([end - start for _, start, _, end in spans]):
        batch = [spans[i] for i in group]
        targets = [token for n, _, first, end in batch for token in texts[n][first + 1 : end + 1]]
        with engine.running():
            logits = engine.read([texts[n][start:end] for n, start, _, end in batch], [e - f for *_, f, e in batch])
            losses = F.cross_entropy(logits.float(), torch.tensor(targets, device=logits.device), reduction="none")
        values = iter(losses.neg().tolist())
        for n, _, first, end in batch:
            results[n][first:end] = itertools.islice(values, end - first)
        done += len(targets)
        if progress:
            progress(done, total)
    return results


# ==== 9. Storage ======================================================================================================

SETTING_NAMES = {
    "n_head": ("n_head", "n_heads", "nhead", "num_heads", "num_attention_heads", "heads"),
    "activation": ("activation", "activation_function", "activation_fn", "hidden_act", "act"),
}
FIXED_SETTINGS = {"norm_first": True, "layer_norm_eps": 1e-5}
MOST_PADDING = 128  # embedding rows beyond a tokenizer that is only presumed to belong


def read_config(path: Path) -> Config:
    source = existing_file(path).read_bytes()
    try:
        stored = json.loads(source)
        if not isinstance(stored, dict):
            raise ValueError(f"it must be a JSON object, not a {type(stored).__name__}")
        check_number("format_version", version := stored.get("format_version", 1), 1, whole=True)
        if version > FORMAT_VERSION:
            raise ValueError(f"format_version {version} is newer than this file reads: use the folder's {MODEL_FILE}")
        if missing := [name for name in SIZES if name not in stored]:
            raise ValueError(f"it lacks {', '.join(missing)}; tinyllm-export converts other projects' folders")
        if "format_version" not in stored and type(stored.get("eos_token_id")) is not int:
            stored.pop("eos_token_id", None)  # the original file let this key hold anything
        return Config(**{f.name: stored[f.name] for f in dataclasses.fields(Config) if f.name in stored})
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot use {path}: {error}") from None


def read_weights(path: Path) -> State:
    try:
        return safetensors.torch.load_file(existing_file(path))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not safetensors ({error}): copy or download it again") from None


def check_pickle_is_safe(path: Path, trust: bool) -> None:
    existing_file(path)
    if torch.__version__ < "2.10" and not trust:  # TorchVersion compares as a version
        raise ValueError(
            f"a crafted checkpoint can run code on torch {torch.__version__} (CVE-2026-24747): upgrade to 2.10 or "
            f"later, or pass trust=True (--trust-checkpoint) if you know where {path} came from"
        )


def read_checkpoint(path: Path, trust: bool) -> Any:
    """Unpickle tensors and plain values, and nothing else. Tensors are mapped, so optimizer state stays on disk."""
    check_pickle_is_safe(path, trust)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can fail in any way
        if found := re.search(r"GLOBAL ([\w.]+) whose module", str(error)):
            raise ValueError(f"{path} refers to {found[1]}, which torch refuses to load: do not trust it") from None
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ValueError(
                f"{path} holds a {found[1]} object, and only tensors and plain values are loaded: "
                "tinyllm-export (python -m export) opens checkpoints without running their objects"
            ) from None
        raise ValueError(
            f"{path} is cut short, or is a pickle that weights_only=True cannot read. Copy it again or, where it was "
            "trained, save only the weights: torch.save(model.state_dict(), path)"
        ) from error


def recorded_settings(state: State) -> dict[str, Any]:
    """The config that `Network` put in a state_dict's metadata, or nothing."""
    return next((entry["tinyllm"] for entry in getattr(state, "_metadata", {}).values() if "tinyllm" in entry), {})


def nested_settings(content: dict[Any, Any], path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each dict in a checkpoint that may hold settings, such as `hparams`, with the keys that lead to it."""
    yield path[1:] or "the checkpoint", {key: value for key, value in content.items() if not isinstance(value, Tensor)}
    for key, value in content.items():
        if isinstance(key, str) and isinstance(value, dict) and path.count(".") < 3:
            yield from nested_settings(value, f"{path}.{key}")


def settle(setting: str, sources: Mapping[str, Mapping[str, Any]]) -> tuple[Any, str]:
    """A setting's value and the source that states it, or (None, ""). Sources that disagree are an error."""
    names = SETTING_NAMES.get(setting, (setting,))
    claims = [(s[name], source) for source, s in sources.items() for name in names if s.get(name) is not None]
    if any(value != claims[0][0] for value, _ in claims):
        raise ValueError(f"{setting} is in conflict: " + ", but ".join(f"{v!r} from {source}" for v, source in claims))
    return claims[0] if claims else (None, "")


def check_fixed(fixed: Mapping[str, Any], sources: Mapping[str, Mapping[str, Any]]) -> None:
    for name in fixed:
        settle(name, {**sources, "TinyLM, which has no other": fixed})


def describe(state: State, sources: Mapping[str, Mapping[str, Any]], activation: str | None = None) -> Config:
    """The config of these weights: sizes from their shapes, the rest from `sources`. `activation` is the default."""
    for name in ("tok.weight", "pos.weight", "blocks.layers.0.linear1.weight"):
        if not isinstance(state.get(name), Tensor) or state[name].dim() != 2:
            raise ValueError(f"found no matrix named {name}; tinyllm-export (python -m export) converts other layouts")
    check_fixed(FIXED_SETTINGS, sources)
    final_norm = "layernorm" if "blocks.norm.bias" in state else "rmsnorm"
    settle("final_norm", {**sources, "the tensors": {"final_norm": final_norm}})
    n_head = settle("n_head", sources)[0]
    usual = activation or ("gelu" if final_norm == "rmsnorm" else None)
    activation = settle("activation", sources)[0] or (None if settle("changed", sources)[0] is True else usual)
    if n_head is None:
        raise ValueError("the checkpoint does not record its head count, nor do shapes show it: pass n_head (--n-head)")
    if activation is None:
        raise ValueError(
            f"the checkpoint does not record its activation: pass --activation, {' or '.join(ACTIVATIONS)}"
        )
    (vocab_size, d_model), d_ff = state["tok.weight"].shape, len(state["blocks.layers.0.linear1.weight"])
    untied = any(source.get("tie_word_embeddings") is False for source in sources.values())
    tied = not untied and same(state.get("head.weight", state["tok.weight"]), state["tok.weight"])
    sizes = (vocab_size, d_model, n_head, count_layers(state), d_ff, len(state["pos.weight"]))
    eos = settle("eos_token_id", sources)[0]  # GPT-2 configs keep 50256 whatever their vocabulary
    return Config(*sizes, activation, final_norm, tied, "head.bias" in state, eos if eos in range(vocab_size) else None)


def same(a: Tensor, b: Tensor) -> bool:
    return a.is_set_to(b) or a.equal(b.to(a.dtype))


def count_layers(state: State) -> int:
    return len({name.split(".")[2] for name in state if name.startswith("blocks.layers.")})


def checked_weights(state: State, config: Config, dtype: torch.dtype | None = None) -> State:
    """Exactly the tensors that the config implies, each known to be finite in `dtype`."""
    if count_layers(state) != config.n_layer:
        raise ValueError(f"the config says n_layer is {config.n_layer}, but the weights have {count_layers(state)}")
    state, shapes = dict(state), config.shapes()
    head = state.pop("head.weight", None) if config.tie_word_embeddings else None
    for fault, names in (("lack", shapes.keys() - state.keys()), ("have unknown", state.keys() - shapes.keys())):
        if names:
            raise ValueError(f"the weights {fault} tensors ({len(names)}): {', '.join(sorted(names)[:8])}")
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.element_size() == 1:
            raise ValueError(f"{name} holds {getattr(tensor, 'dtype', type(tensor))}, not floats of 16 bits or more")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{name} is a meta or sparse tensor: save the model's real, dense weights")
        if tensor.shape != shapes[name]:
            sizes = ", ".join(f"{size} {getattr(config, size)}" for size in SIZES)
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, not {shapes[name]} as follows from {sizes}")
        low, high = map(float, tensor.detach().aminmax())
        if not math.isfinite(low + high):
            raise ValueError(f"{name} holds NaN or infinity: training diverged, or the file is damaged")
        if dtype and max(-low, high) > torch.finfo(dtype).max:
            raise ValueError(f"{name} reaches {max(-low, high):g}, which overflows {dtype}: use a wider type")
    if head is not None and not same(head, state["tok.weight"]):
        raise ValueError("head.weight differs from tok.weight: set tie_word_embeddings to false in config.json")
    return state


def check_fit(tokenizer: Tokenizer, rows: int, padding: float = math.inf) -> None:
    if not 0 <= rows - tokenizer.vocab_size <= padding:
        sizes = f"the tokenizer has {tokenizer.vocab_size} tokens and the embedding {rows} rows"
        raise ValueError(f"{sizes}, so it is probably another model's: use the one from training")


class SkipInit(torch.overrides.TorchFunctionMode):
    """Leaves new parameters unfilled: drawing weights only to replace them would take most of a load."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fills = func.__name__ in ("normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_")
        if fills and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return func(*args, **kwargs or {})


@functools.cache
def own_source() -> bytes:
    """This file. It is read at the first load, so that a model can be saved after its folder has gone."""
    return Path(__file__).read_bytes()


def write_model(folder: Path, config: Config, state: State, tokenizer: bytes | None, **more_config: Any) -> None:
    stored = {"model_type": "tinyllm", "format_version": FORMAT_VERSION, **dataclasses.asdict(config), **more_config}
    text = json.dumps({key: value for key, value in stored.items() if value is not None}, indent=2)
    (folder / CONFIG).write_text(text + "\n", "utf-8")
    (folder / MODEL_FILE).write_bytes(own_source())
    if tokenizer:
        (folder / TOKENIZER).write_bytes(tokenizer)
    tensors, storages = {}, set()
    for name, tensor in state.items():  # safetensors refuses tensors that share memory
        shared = tensor.untyped_storage().data_ptr() in storages
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[name] = tensor.to("cpu", copy=shared).contiguous()
    try:
        safetensors.torch.save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    except ImportError as error:
        raise ValueError(f"saving needs {error.name}: pip install 'safetensors[torch]'") from None
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {WEIGHTS}: {error}") from None
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors ignores the umask


# ==== 10. TinyLM ======================================================================================================

Model = TypeVar("Model", bound="TinyLM")


class TinyLM(Network):
    """The network, with loading, saving, generation and text.

    `complete`, `stream` and `chat` take these options: temperature=0.8 (0 is greedy), top_k=40, top_p, min_p,
    repetition_penalty, seed or generator, stop (a string or several) and slide (default: a quarter of the window).
    """

    _tokenizer: Tokenizer | bytes | None = None  # bytes until first used: token ids need no readable tokenizer
    _why_no_tokenizer = f"put its {TOKENIZER} beside the weights, or assign model.tokenizer"
    _int8: dict[str, Int8] | None = None

    @classmethod
    def from_pretrained(
        cls: type[Model], path: AnyPath, device: str | torch.device = "cpu", *, dtype: torch.dtype = torch.float32,
        quantize: str | None = None,
    ) -> Model:  # fmt: skip
        """Load a model folder, in eval mode. `quantize="int8"` speeds up generation and scoring on a CPU."""
        folder = Path(path)
        if folder.is_file():
            raise ValueError(f"{folder} is a file: pass the model's folder, or load a checkpoint with from_checkpoint")
        config = read_config(folder / CONFIG)
        model = cls._from_state(read_weights(folder / WEIGHTS), config, device, dtype, quantize)
        if (folder / TOKENIZER).is_file():
            model._tokenizer = (folder / TOKENIZER).read_bytes()
        return model

    @classmethod
    def from_checkpoint(
        cls: type[Model], path: AnyPath, device: str | torch.device = "cpu", *, n_head: int | None = None,
        activation: str | None = None, trust: bool = False, quantize: str | None = None,
    ) -> Model:  # fmt: skip
        """Load a harness checkpoint or a bare state_dict, with the tokenizer.json beside it if that fits."""
        checkpoint = read_checkpoint(Path(path), trust)
        state = checkpoint.get("model", checkpoint) if isinstance(checkpoint, dict) else None
        if not isinstance(state, dict):
            raise ValueError(f"{path} holds no state_dict: save one with torch.save(model.state_dict(), path)")
        sources = {"you": {"n_head": n_head, "activation": activation}, "the state_dict": recorded_settings(state)}
        sources.update(nested_settings(checkpoint))
        state = {re.sub(r"\b(module|_orig_mod)\.", "", str(name)): tensor for name, tensor in state.items()}
        model = cls._from_state(state, describe(state, sources), device, torch.float32, quantize)
        try:
            tokenizer = Tokenizer.from_file(Path(path).parent / TOKENIZER)
            check_fit(tokenizer, model.vocab_size, MOST_PADDING)
            model.tokenizer = tokenizer
        except (OSError, ValueError) as error:
            model._why_no_tokenizer = str(error)
        return model

    @classmethod
    def _from_state(
        cls: type[Model], state: State, config: Config, device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32, quantize: str | None = None,
    ) -> Model:  # fmt: skip
        check_choice("dtype", dtype, (torch.float32, torch.bfloat16, torch.float16, torch.float64))
        check_choice("quantize", quantize, (None, "int8"))
        try:
            device = torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ValueError(f"cannot use the device {device!r}: {str(error).splitlines()[0]:.200}") from None
        if quantize and device.type != "cpu":
            raise ValueError(f"int8 runs on the CPU only: on {device}, use dtype=torch.bfloat16")
        state = checked_weights(state, config, dtype)
        with contextlib.suppress(NameError, OSError):  # pasted into a notebook, this code has no file
            own_source()
        with torch.device("meta" if cls.__init__ is Network.__init__ else device), SkipInit():  # others may add buffers
            model = cls(**{key: value for key, value in vars(config).items() if key != "eos_token_id"})
        # Copies, so that the model outlives its file.
        state = {name: torch.empty(t.shape, dtype=dtype, device=device).copy_(t.detach()) for name, t in state.items()}
        model.load_state_dict({"head.weight": state["tok.weight"]} | state, assign=True)
        if config.tie_word_embeddings:
            model.head.weight = model.tok.weight
        model.config, model._int8 = config, {} if quantize else None
        return model.eval()

    def save_pretrained(self, folder: AnyPath) -> None:
        """Write the weights, the config, the tokenizer and this file. Nothing else in the folder changes."""
        if changed := sorted(part[0] for part in self._structure() - self._as_built):
            raise ValueError(f"{changed[0]} has been changed in a way that config.json cannot say: use torch.save")
        state, tokenizer = self.state_dict(), self._tokenizer
        config = describe(state, {"the model": vars(self.config)})
        source = tokenizer if isinstance(tokenizer, bytes | None) else tokenizer.source
        with staged(Path(folder)) as stage:
            write_model(stage, config, checked_weights(state, config), source)

    @property
    def tokenizer(self) -> Tokenizer | None:
        if isinstance(source := self._tokenizer, bytes):
            tokenizer = Tokenizer(source)
            check_fit(tokenizer, self.vocab_size)
            self._tokenizer = source = tokenizer
        return source

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        if tokenizer is not None:
            if not hasattr(tokenizer, "encode_prompt"):  # each copy of this file has its own Tokenizer class
                raise TypeError(f"assign a Tokenizer.from_file(path) of this module, not a {type(tokenizer)}")
            check_fit(tokenizer, self.vocab_size)
            old = getattr(self._tokenizer, "source", self._tokenizer)
            if self.config.eos_token_id is None or old not in (None, tokenizer.source):
                self.config = dataclasses.replace(self.config, eos_token_id=tokenizer.eos_token_id)
        self._tokenizer = tokenizer

    def generate(
        self, ids: Tensor, max_new_tokens: int, temperature: float = 0.8, top_k: int | None = 40,
        stop_id: int | None = None, *, top_p: float | None = None, min_p: float | None = None,
        repetition_penalty: float = 1.0, generator: torch.Generator | None = None,
        attention_mask: Tensor | None = None, slide: int = 1,
    ) -> Tensor:  # fmt: skip
        """Continue ids (B, T) to (B, T + n). Each row ends at its own `stop_id` and is padded with it.

        `attention_mask` is 0 on left padding. A full window drops `slide` tokens and is computed again.
        """
        check_ids(ids)
        prompts = unpad(ids, attention_mask)
        check_id_range(ids if attention_mask is None else ids[attention_mask.bool()], self.vocab_size)
        self._check_lengths(max_new_tokens, slide)
        if stop_id is not None:
            check_number("stop_id", stop_id, 0, self.vocab_size - 1, whole=True)
        sampler = Sampler(temperature, top_k, top_p, min_p, repetition_penalty, generator)
        rows, steps = [Row(prompt, self.block_size) for prompt in prompts], 0
        for live in token_loop(self._engine(), rows, max_new_tokens, sampler, slide):
            steps += 1
            for row in live:
                row.done = row.tokens[-1] == stop_id
        new = [(row.tokens[len(prompts[i]) :] + [stop_id] * steps)[:steps] for i, row in enumerate(rows)]
        return torch.cat([ids, torch.tensor(new, dtype=torch.int64, device=ids.device)], dim=1)

    @overload
    def complete(self, prompt: str, max_new_tokens: int = 200, **options: Any) -> str: ...
    @overload
    def complete(self, prompt: list[str], max_new_tokens: int = 200, **options: Any) -> list[str]: ...
    def complete(self, prompt: str | list[str], max_new_tokens: int = 200, **options: Any) -> str | list[str]:
        """The text that follows the prompt, or a list of them for a list of prompts."""
        many = isinstance(prompt, list | tuple)
        prompts = [self._encode(text, "prompt", 1) for text in (prompt if many else [prompt])]
        texts = [io.StringIO(newline="") for _ in prompts]
        for n, piece in self._write(prompts, False, max_new_tokens, **options):
            texts[n].write(piece)
        return [text.getvalue() for text in texts] if many else texts[0].getvalue()

    def stream(self, prompt: str | Messages, max_new_tokens: int = 200, **options: Any) -> Iterator[str]:
        """`complete` for a string or `chat` for messages, in pieces as they come."""
        return (piece for _, piece in self._write_one(prompt, max_new_tokens, **options) if piece)

    def chat(self, messages: Messages, max_new_tokens: int = 200, **options: Any) -> str:
        """The assistant's reply to [{"role": "user" or "assistant", "content": text}, ...]."""
        return "".join(self.stream(check_messages(messages), max_new_tokens, **options))

    def score(
        self, text: str | list[str], *, stride: int | None = None, progress: Callable[[int, int], None] | None = None
    ) -> Any:
        """A `Score` for a text of any length, or a list for a list. Windows move on by `stride` tokens (default: half
        a window). `progress` is called with the tokens done and their total."""
        many = isinstance(text, list | tuple)
        texts: Sequence[Any] = text if many else [text]
        encoded = [self._encode(one, "text to score", 2) for one in texts]
        stride = max(1, self.block_size // 2) if stride is None else stride
        check_number("stride", stride, 1, self.block_size, whole=True)
        scores = [
            Score.of(logprobs, len(texts[n].removeprefix(self._required_tokenizer().decode(encoded[n][:1]))))
            for n, logprobs in enumerate(log_probabilities(self._engine(), encoded, stride, progress))
        ]
        return scores if many else scores[0]

    def _engine(self) -> Engine:
        return Engine(self) if self._is_customised() else CachedEngine(self, self._int8)

    def _check_lengths(self, max_new_tokens: int, slide: int) -> None:
        check_number("max_new_tokens", max_new_tokens, 0, whole=True)
        check_number("slide", slide, 1, self.block_size, whole=True)

    def _required_tokenizer(self) -> Tokenizer:
        if (tokenizer := self.tokenizer) is None:
            raise ValueError(f"this model has no tokenizer: {self._why_no_tokenizer}")
        return tokenizer

    def _encode(self, text: Any, name: str, at_least: int) -> list[int]:
        ids = self._required_tokenizer().encode_prompt(check_text(f"the {name}", text))
        if len(ids) < at_least:
            raise ValueError(f"the {name} {text!r} is {'too short' if ids else 'empty'}: it needs {at_least}+ tokens")
        return ids

    def _write_one(self, prompt: str | Messages, max_new_tokens: int, **options: Any) -> Iterator[tuple[int, str]]:
        if isinstance(prompt, str):
            return self._write([self._encode(prompt, "prompt", 1)], False, max_new_tokens, **options)
        ids = chat_prompt(self._required_tokenizer(), prompt, self.block_size)
        return self._write([ids], True, max_new_tokens, **options)

    def _write(
        self, prompts: list[list[int]], strip: bool, max_new_tokens: int, *, stop: str | Sequence[str] | None = None,
        seed: int | None = None, slide: int | None = None, **sampling: Any,
    ) -> Iterator[tuple[int, str]]:  # fmt: skip
        """Check the options now; then yield (prompt's index, piece of text) for each token, the piece maybe empty."""
        for name in sampling:
            check_choice("an option", name, [*Sampler.__dataclass_fields__, "seed", "stop", "slide"])
        tokenizer, sampler = self._required_tokenizer(), Sampler(**sampling)
        slide = max(1, self.block_size // 4) if slide is None else slide
        self._check_lengths(max_new_tokens, slide)
        stops: list[Any] = [] if stop is None else [*stop] if isinstance(stop, list | tuple | set) else [stop]
        if not all(check_text("stop", text) for text in stops):
            raise ValueError("a stop string is empty: leave it out")
        if seed is not None:
            check_number("seed", seed, 0, 2**64 - 1, whole=True)
            if sampler.generator:
                raise ValueError("pass seed or generator, not both")
            sampler.generator = torch.Generator().manual_seed(int(seed))
        ends = {tokenizer.vocab.get(END_OF_TEXT), tokenizer.vocab.get(END_OF_TURN), self.config.eos_token_id}
        hidden = ends | tokenizer.special_ids
        padded = len(tokenizer._ids) < self.vocab_size
        banned = [i for i in range(self.vocab_size) if i not in tokenizer._ids] if padded else []

        def pieces() -> Iterator[tuple[int, str]]:
            engine, lengths = self._engine(), [min(self.block_size, len(ids) + max_new_tokens) for ids in prompts]
            cache_tokens = 2**26 // (2 * self.config.n_layer * self.config.d_model)  # 256 MB of float32
            for group in similar_lengths([max(length, cache_tokens // 64) for length in lengths], cache_tokens):
                rows = {Row(prompts[n], self.block_size): n for n in group}
                writers = {n: TextWriter(tokenizer, prompts[n], stops, strip) for n in group}
                for step, live in enumerate(token_loop(engine, list(rows), max_new_tokens, sampler, slide, banned), 1):
                    for row in live:
                        token, writer = row.tokens[-1], writers[rows[row]]
                        last = token in ends or step == max_new_tokens
                        yield rows[row], writer.write([] if token in hidden else [token], last)
                        row.done = last or writer.stopped

        return pieces()


# ==== 11. Command line ================================================================================================


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Write, chat and score text with a small GPT.")
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("prompt", nargs="?", help="the text to continue (default: read from a pipe)")
    add("--model", type=Path, help="a model folder or a checkpoint (default: this file's folder, else the current one)")
    mode("--chat", action="store_true", help="hold a conversation; Ctrl-D ends it")
    mode("--score", metavar="FILE", help="print how well the model predicts a UTF-8 text file")
    mode("--info", action="store_true", help="print the model's shape and tokenizer")
    add("-n", "--max-new-tokens", type=int, default=200, metavar="N", help="the most tokens to write (default: 200)")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token (default: 0.8)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens; 0 for all (default: 40)")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="drop tokens less than P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, discourage tokens that have appeared")
    add("--seed", type=int, metavar="S", help="make the run repeatable")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--n-head", type=int, metavar="N", help="the head count, for a checkpoint that does not record it")
    add("--activation", choices=ACTIVATIONS, help="the activation, for a checkpoint that does not record it")
    add("--trust-checkpoint", action="store_true", help="open a checkpoint on a torch older than 2.10")
    add("--quantize", choices=["int8"], help="trade a little accuracy for speed on a CPU")
    add("--device", default="cpu", metavar="D", help="cpu, cuda, mps and so on (default: cpu)")
    add("--version", action="version", version=__version__)
    return parser


def load_model(args: argparse.Namespace) -> TinyLM:
    """Load the model that was named, or else the folder's own: its weights, failing those its one checkpoint."""
    places = [args.model] if args.model else [Path(__file__).parent, Path.cwd()]  # unresolved: caches use symlinks
    for place in places:
        found = [place] if place.is_file() else sorted(place.glob("*.pt"))
        if (place / WEIGHTS).exists() or ((place / CONFIG).exists() and not found):
            model = TinyLM.from_pretrained(place, args.device, quantize=args.quantize)
            for setting in SETTING_NAMES:
                settle(setting, {"you": vars(args), CONFIG: vars(model.config)})
            return model
        if len(found) > 1:
            raise ValueError(f"choose a checkpoint with --model: {', '.join(map(str, found))}")
        if found:
            settings = {"n_head": args.n_head, "activation": args.activation, "trust": args.trust_checkpoint}
            return TinyLM.from_checkpoint(found[0], args.device, quantize=args.quantize, **settings)
    raise FileNotFoundError(f"found no model in {' or '.join(map(str, places))}: name one with --model")


def print_stream(model: TinyLM, prompt: str | Messages, args: argparse.Namespace) -> str:
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    stream, pieces, started = model._write_one(prompt, args.max_new_tokens, **options), [], time.perf_counter()
    print(prompt if isinstance(prompt, str) else "", end="", flush=True)
    for _, piece in stream:
        print(piece, end="", flush=True)
        pieces.append(piece)
    print(flush=True)
    print(f"[{len(pieces)} tokens, {len(pieces) / (time.perf_counter() - started):.0f} a second]", file=sys.stderr)
    return "".join(pieces)


def hold_chat(model: TinyLM, args: argparse.Namespace) -> None:
    history: list[dict[str, str]] = []
    tokenizer, typed = model._required_tokenizer(), sys.stdin.isatty()
    chat_prompt(tokenizer, [{"role": "user", "content": ""}], model.block_size)  # fail before anything is typed
    if typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (line editing)
    lines = iter(lambda: input("> " if typed else ""), None)
    with contextlib.suppress(EOFError):
        for line in filter(str.strip, itertools.chain([args.prompt or ""], lines)):
            message = {"role": "user", "content": line}
            try:
                chat_prompt(tokenizer, [message], model.block_size)
            except ValueError as error:  # a bad message need not end the conversation
                if not typed:
                    raise
                print(f"error: {error}", file=sys.stderr)
                continue
            history += [message, {"role": "assistant", "content": print_stream(model, [*history, message], args)}]


def print_score(model: TinyLM, path: str) -> None:
    shown = time.monotonic()

    def progress(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > 1:
            print(f"scored {done:,} of {total:,} tokens", end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr)
            shown = time.monotonic()

    score = model.score(read_text(path), progress=progress)
    print(f"{len(score.logprobs):,} tokens: loss {score.loss:.4f}, perplexity {score.perplexity:.2f}, ", end="")
    print(f"{score.bits_per_char:.4f} bits per character")


def print_info(model: TinyLM) -> None:
    try:
        tokenizer = f"{model._required_tokenizer().kind}, {model._required_tokenizer().vocab_size:,} tokens"
    except ValueError as error:
        tokenizer = str(error)
    facts = {**vars(model.config), "parameters": f"{sum(p.numel() for p in model.parameters()):,}"}
    for name, value in (facts | {"tokenizer": tokenizer, MODEL_FILE: __version__}).items():
        print(f"{name:<20} {value}")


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
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 141
    except (OSError, TypeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = argument_parser().parse_args(argv)

    def command() -> None:
        model = load_model(args)
        if args.info:
            print_info(model)
        elif args.score:
            print_score(model, args.score)
        elif args.chat:
            hold_chat(model, args)
        elif args.prompt is None and sys.stdin.isatty():
            raise ValueError('give a prompt such as "Once upon a time", or one of --chat, --score and --info')
        else:
            print_stream(model, sys.stdin.read().removesuffix("\n") if args.prompt is None else args.prompt, args)

    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
