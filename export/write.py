"""Write the folder: refuse to lose anything, stage every file, check the result, then move it into place."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import torch

from modeling_tinyllm import CONFIG, MODEL_FILE, TOKENIZER, WEIGHTS, staged, write_model

from .card import check_license, model_card
from .check import check_folder, round_and_record
from .convert import convert, say
from .read import read
from .transformers_files import MORE_CONFIG, transformers_files

CARD = "README.md"


def check_targets(out: Path, names: Iterable[str], inputs: list[Path], force: bool) -> None:
    taken = [out / name for name in names if (out / name).exists() or (out / name).is_symlink()]
    for target in taken:
        if target.is_dir():
            raise ValueError(f"{target} is a folder, where export writes a file: choose another OUT")
        if target.exists() and any(map(target.samefile, inputs)):
            raise ValueError(f"{target} is the checkpoint itself, which export never replaces: choose another OUT")
    if taken and not force:
        raise ValueError(f"{out} already has {', '.join(path.name for path in taken)}: pass --force to replace")


def export(options: Namespace) -> None:
    out, dtype = options.out, getattr(torch, options.dtype)
    check_license(options.license)
    checkpoint = read(options.checkpoint, options.trust_checkpoint)
    check_targets(out, (WEIGHTS, CONFIG, TOKENIZER, MODEL_FILE, CARD), checkpoint.files, options.force)
    model = convert(checkpoint, options)

    texts = transformers_files(model.config, model.tokenizer) if options.transformers else {}
    check_targets(out, texts, checkpoint.files, options.force)
    if (out / CARD).exists():
        say("kept", CARD)
    else:
        texts[CARD] = model_card(model, options.license, options.transformers)
    expected = round_and_record(model, dtype)
    with staged(out) as stage:
        for name, text in texts.items():
            (stage / name).write_text(text, "utf-8")
        state = {name: parameter.detach().to(dtype) for name, parameter in model.named_parameters()}
        more_config = MORE_CONFIG if options.transformers else {}
        write_model(stage, model.config, state, model.tokenizer.source if model.tokenizer else None, **more_config)
        del model, state  # so that one model is in memory at a time
        say("check", check_folder(stage, expected))
        names = sorted(path.name for path in stage.iterdir())
    say("wrote", f"{out}: {', '.join(names)}")
