"""Write the folder: refuse to lose anything, stage every file, check the result, then move it into place."""

from collections.abc import Iterable
from pathlib import Path

import safetensors
import torch

from modeling_tinyllm import (
    TinyLM,
    check_range,
    files_in,
    is_edited,
    locate,
    read_json,
    read_text,
    staged,
    write_json,
    write_model,
)

from .addons import add_onnx, add_transformers, wanted_add_ons
from .card import describe_proof, model_card
from .generation import describe_sampling
from .options import Options
from .prove import Conversion, prove
from .report import Report

CARD = "README.md"
WEIGHTS = "model.safetensors"
SIDE_FILES = ("chat_template.jinja", "generation_config.json")
MODEL_FILES = (WEIGHTS, "config.json", "tokenizer.json", "modeling_tinyllm.py", CARD)


def is_onto_itself(out: Path, inputs: list[Path]) -> bool:
    """Whether the source is this very model folder, as when it is given an add-on."""
    config = locate(out, "config.json")
    if not (inputs and config.is_file() and inputs[0].name == WEIGHTS):
        return False
    return inputs[0].parent.samefile(out) and read_json(config).get("model_type") == "tinyllm"


def check_targets(out: Path, inputs: list[Path], options: Options, names: Iterable[str] = MODEL_FILES) -> None:
    taken = [out / name for name in names if (out / name).exists() or (out / name).is_symlink()]
    if is_onto_itself(out, inputs):
        taken = [out / "tokenizer.json"] if options.tokenizer is not None or options.chars is not None else []
        taken += [out / "chat_template.jinja"] if options.chat_template else []
        if is_edited(out / "modeling_tinyllm.py"):
            taken.append(out / "modeling_tinyllm.py")
        taken = [target for target in taken if target.exists()]
    for target in taken:
        if target.exists() and any(map(target.samefile, inputs)):
            raise ValueError(f"{target} is the checkpoint itself, which export never replaces: choose another folder")
    if taken and not options.force:
        raise ValueError(f"{out} already has {', '.join(path.name for path in taken)}: pass force=True to replace")


def stored_dtype(out: Path, inputs: list[Path], options: Options) -> torch.dtype:
    """A folder exported onto itself keeps its precision."""
    asked = getattr(torch, options.dtype)
    if not is_onto_itself(out, inputs):
        return asked
    with safetensors.safe_open(locate(out, WEIGHTS), "pt") as file:
        stored = {file.get_slice(name)[:1].dtype for name in file.keys()}  # noqa: SIM118
    own = stored.pop() if len(stored) == 1 else torch.float32
    if asked not in (torch.float32, own) or torch.float64 in (own, *stored):
        raise ValueError(f"{out / WEIGHTS} is the checkpoint itself, and would lose precision: choose another folder")
    return own


def write(conversion: Conversion, out: Path, inputs: list[Path], options: Options) -> Report:
    model = conversion.model
    dtype = stored_dtype(out, inputs, options)
    for name, parameter in model.named_parameters():
        check_range(name, parameter, dtype)
    add_ons = wanted_add_ons(out, options)

    def check_again(folder: Path, stage: Path) -> None:  # another export may have finished meanwhile
        check_targets(folder, inputs, options, files_in(stage))

    with staged(out, check_again) as stage:
        write_model(stage, model, dtype)
        if conversion.generation:
            write_json(stage / "generation_config.json", conversion.generation)
        if "transformers" in add_ons:
            add_transformers(stage)
        proof = prove(stage, conversion, dtype)
        facts = describe_sampling(conversion.generation) | {"check": proof.text}
        if "onnx" in add_ons:
            facts["onnx"] = add_onnx(stage, TinyLM.from_pretrained(stage))
        old_card = read_text(out / CARD) if (out / CARD).is_file() and (out / CARD).stat().st_size else None
        claims = ""
        if evidence := conversion.evidence:
            claims = describe_proof(max(proof.max_error or 0, evidence.own_error), evidence.padding)
        card = model_card(model, options.license, add_ons, None if is_onto_itself(out, inputs) else claims, old_card)
        if card != old_card:
            (stage / CARD).write_text(card, "utf-8")
        files = files_in(stage)
    if kept := [name for name in SIDE_FILES if (out / name).exists() and name not in files]:
        facts["kept"] = f"{', '.join(kept)}, which the folder had already, and which now serve this model"
    shape = ", ".join(f"{name} {value}" for name, value in vars(model.config).items() if value is not None)
    return Report(
        out, files, model.config, proof.max_error, conversion.facts | {"shape": shape} | facts, proof.tolerance
    )
