"""The folder that is written to, and what in it must not be lost."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch

from modeling_tinyllm import holds_a_model, is_edited, list_add_ons, list_files, locate_file, read_json, stage_files

from ..options import Options, name_option
from ..report import Facts

CARD = "README.md"
PAGE = "index.html"
WEIGHTS = "model.safetensors"
SIDE_FILES = ("chat_template.jinja", "generation_config.json")
MODEL_FILES = (WEIGHTS, "config.json", "tokenizer.json", "modeling_tinyllm.py", CARD)


@dataclass(frozen=True)
class Destination:
    folder: Path
    inputs: list[Path]  # the files that the model was read from
    options: Options

    def is_the_source(self) -> bool:
        """Whether the model comes from this very folder, as when it is given an add-on."""
        config = locate_file(self.folder, "config.json")
        if not (self.inputs and config.is_file() and self.inputs[0].name == WEIGHTS):
            return False
        return self.inputs[0].parent.samefile(self.folder) and read_json(config).get("model_type") == "tinyllm"

    @contextlib.contextmanager
    def stage(self) -> Iterator[Path]:
        """A temporary folder whose files then go into place, all or none."""
        with stage_files(self.folder, lambda _, stage: self.check_room(list_files(stage))) as stage:
            yield stage

    def has_add_on(self, name: str) -> bool:
        return name in list_add_ons(self.folder)

    def check_room(self, names: Iterable[str] = MODEL_FILES) -> None:
        """It is asked again under the folder's lock, as another export may have finished meanwhile."""
        if all((self.folder / name).exists() for name in (PAGE, WEIGHTS, "onnx")) and not holds_a_model(self.folder):
            advice = f"pass {name_option('format', 'hf')} to replace it, or choose another folder"
            raise ValueError(f"{self.folder} holds a web page, which would go on running the old model: {advice}")
        self.check_free(self.list_replaced() if self.is_the_source() else names)

    def check_free(self, names: Iterable[str]) -> None:
        taken = [path for path in map(self.folder.joinpath, names) if path.exists() or path.is_symlink()]
        for path in taken:
            if path.exists() and any(map(path.samefile, self.inputs)):
                raise ValueError(f"{path} is the checkpoint itself, which export never replaces: choose another folder")
        if taken and not self.options.force:
            listed = ", ".join(path.name for path in taken)
            raise ValueError(f"{self.folder} already has {listed}: pass {name_option('force', True)} to replace")

    def list_replaced(self) -> list[str]:
        """What a folder would lose by being exported onto itself."""
        replaced = {
            "tokenizer.json": self.options.tokenizer is not None or self.options.chars is not None,
            "chat_template.jinja": bool(self.options.chat_template),
            WEIGHTS: self.options.block_size is not None,  # which would cut the table of positions
            "modeling_tinyllm.py": is_edited(self.folder / "modeling_tinyllm.py"),
        }
        return [name for name in replaced if replaced[name]]

    def choose_dtype(self) -> torch.dtype:
        """A folder exported onto itself keeps its precision."""
        asked = getattr(torch, self.options.dtype)
        if not self.is_the_source():
            return asked
        with safetensors.safe_open(locate_file(self.folder, WEIGHTS), "pt") as file:
            stored = {file.get_slice(name)[:1].dtype for name in file.keys()}  # noqa: SIM118
        own = stored.pop() if len(stored) == 1 else torch.float32
        if asked not in (torch.float32, own) or torch.float64 in (own, *stored):
            fault = "is the checkpoint itself, and would lose precision"
            raise ValueError(f"{self.folder / WEIGHTS} {fault}: choose another folder")
        return own

    def describe_kept(self, written: list[str]) -> Facts:
        names = SIDE_FILES if self.options.format == "tinyllm" else ()
        kept = ", ".join(name for name in names if (self.folder / name).exists() and name not in written)
        return {"kept": f"{kept}, which the folder had already, and which now serve this model"} if kept else {}
