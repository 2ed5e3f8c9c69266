"""`export`: find the model, give it its text, then write and check each target."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn

from modeling_tinyllm import list_files, read_text

from .checkpoint import fetch_source, interpret_checkpoint, read_source
from .ends import decide_ends
from .exact import compute_exactly
from .found import Found
from .generation import carry_generation
from .licenses import choose_license, read_license
from .live import examine_module
from .options import AnyPath, Options, choose_format, name_option, name_tokenizer_options
from .progress import announce
from .proof import Proof
from .report import Report
from .summary import describe_model
from .targets import Destination, choose_destination, choose_targets, describe_text, write_card


def export(
    source: nn.Module | AnyPath,
    out: AnyPath,
    *,
    tokenizer: Any = None,
    chars: AnyPath | None = None,
    no_tokenizer: bool = False,
    allow_padding: bool = False,
    eos_token: str | None = None,
    chat_template: AnyPath | None = None,
    n_head: int | None = None,
    activation: str | None = None,
    attention_scale: Literal["head", "width"] | None = None,
    sample_text: AnyPath | None = None,
    weights: str | None = None,
    block_size: int | None = None,
    logits: Callable[[Tensor], Any] | None = None,
    format: Literal["tinyllm", "gguf", "hf"] | None = None,
    dtype: str | torch.dtype = "float32",
    license: str | None = None,
    transformers: bool = False,
    onnx: bool = False,
    trust_checkpoint: bool = False,
    force: bool = False,
    **unknown: NoReturn,
) -> Report:
    """Write the model folder `out` from a live model, a checkpoint file, a model's folder or a Hub id.

    An `out` that ends in .gguf is a file for llama.cpp, and with `format="hf"` it is a folder for stock transformers.
    A refusal raises ValueError and writes nothing. Nothing is printed.
    """
    format = choose_format(format, Path(out))
    options = Options(**{name: value for name, value in locals().items() if name in Options.__dataclass_fields__})
    for name in unknown:
        raise TypeError(f"export has no option {name!r}; it has {', '.join(vars(options))}")
    default_device = torch.empty(0).device  # which the author's forward may rely on
    with compute_exactly():
        found, destination = find_model(source, Path(out), options, default_device)
        attach_text(found, options)
        return publish(found, destination, options)


def find_model(source: Any, out: Path, options: Options, default_device: torch.device) -> tuple[Found, Destination]:
    """The destination is checked before the long work."""
    if isinstance(source, nn.Module):
        check_unused(options, ("weights", "sample_text", "attention_scale"), "a checkpoint: a live model shows it")
        destination = choose_destination(out, [], options)
        return examine_module(source, options, default_device), destination
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"export takes an nn.Module or a path, not a {type(source).__name__}: pass the model itself")
    check_unused(options, ("logits",), "a live model")
    announce(f"reading {source}")
    path = fetch_source(source)
    checkpoint = read_source(path, options.trust_checkpoint)
    destination = choose_destination(out, checkpoint.files, options)
    announce("converting the weights and the tokenizer")
    return replace(interpret_checkpoint(checkpoint, options), license=read_license(path)), destination


def check_unused(options: Options, names: tuple[str, ...], purpose: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise ValueError(f"{name_option(name)} is only for {purpose}")


def attach_text(found: Found, options: Options) -> None:
    """Give the model its tokenizer, its chat format and its end tokens."""
    found.model.tokenizer = found.tokenizer
    if options.chat_template is not None:
        if found.tokenizer is None:
            ways = name_tokenizer_options()
            raise ValueError(f"{name_option('chat_template')} needs a tokenizer: pass {ways}")
        found.tokenizer.chat_template = read_text(options.chat_template)
        found.model.chat([{"role": "user", "content": ""}], 0)  # so that a template that fails does so now
    decide_ends(found.model, options, found.ends)


def publish(found: Found, destination: Destination, options: Options) -> Report:
    """All is written and checked in a stage, and only then moved into place."""
    model = found.model
    terms = choose_license(options.license, found.license)
    targets = choose_targets(destination, carry_generation(found.generation, model, options), terms, options)
    for target in targets:
        announce(f"preparing {target.title}")
        target.check_support(model)
    proof = Proof({})
    with destination.stage() as stage:
        for target in targets:
            announce(f"writing {target.title}")
            target.write(model, stage)
        for target in targets:
            announce(f"checking {target.title}")
            proof = proof.join(target.check(stage, model, found.evidence))
        about_card = write_card(stage, destination, model, targets, proof, terms)
        files = list_files(stage)
    facts = describe_model(model) | found.facts | describe_text(model)
    facts |= proof.facts | about_card | destination.describe_kept(files)
    return Report(destination.folder, files, model.config, proof.max_error, facts, proof.tolerance, proof.divergence)
