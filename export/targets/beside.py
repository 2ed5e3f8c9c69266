"""Where the formats of other runtimes go: beside a model folder, and never into it."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from modeling_tinyllm import GONE, holds_a_model, list_files, lock_folder

from .destination import CARD, WEIGHTS, Destination

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
STOCK_FILES = (WEIGHTS, "config.json", "generation_config.json", "chat_template.jinja", *TOKENIZER_FILES)


def name_modelfile(gguf: Path) -> str:
    return f"{gguf.stem if gguf.suffix.lower() == '.gguf' else gguf.name}.Modelfile"


def check_outside(out: Path, inputs: list[Path]) -> None:
    """A copy inside the folder would be handed on with it, and a later save would leave it stale."""
    for folder in {path.parent.resolve() for path in inputs if path.name == WEIGHTS}:
        if holds_a_model(folder) and out.resolve().is_relative_to(folder):
            advice = f"write beside it, such as to {folder.with_name(folder.name + (out.suffix or '-hf'))}"
            raise ValueError(f"{out} is inside the model's own folder: {advice}")


class StockDestination(Destination):
    """What transformers would read and the new model does not have goes with the old one."""

    def check_room(self, names: Iterable[str] = (CARD,)) -> None:
        check_outside(self.folder, self.inputs)
        if holds_a_model(self.folder):
            raise ValueError(f"{self.folder} holds a TinyLM, which this format never replaces: choose another folder")
        self.check_free(dict.fromkeys([*STOCK_FILES, *names]))

    @contextlib.contextmanager
    def stage(self) -> Iterator[Path]:
        with super().stage() as stage:
            yield stage
            for name in STOCK_FILES:
                if (self.folder / name).exists() and not (stage / name).exists():
                    (stage / (name + GONE)).touch()


@dataclass(frozen=True)
class GgufDestination(Destination):
    file: Path

    def check_room(self, names: Iterable[str] = ()) -> None:
        check_outside(self.file, self.inputs)
        pair = [self.file, self.folder / name_modelfile(self.file)]
        for path in filter(Path.is_dir, pair):
            raise ValueError(f"{path} is a folder: name a file, such as my-model.gguf")
        for path in filter(Path.is_file, self.file.parents):
            raise ValueError(f"{path} is a file, so nothing can be written inside it: choose another place")
        self.check_free(path.name for path in pair)

    @contextlib.contextmanager
    def stage(self) -> Iterator[Path]:
        """The old Modelfile goes first and the new one comes last, so neither ever stands beside the other's model."""
        nearest = next(folder for folder in (self.folder, *self.folder.absolute().parents) if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".tinyllm-partial-", dir=nearest) as temporary:
            stage = Path(temporary)
            yield stage
            for name in list_files(stage):
                with (stage / name).open("r+b") as file:
                    os.fsync(file.fileno())
            self.folder.mkdir(parents=True, exist_ok=True)
            modelfile = self.folder / name_modelfile(self.file)
            with lock_folder(self.folder, stage), contextlib.ExitStack() as undo:
                self.check_room()
                if modelfile.exists():
                    undo.callback(os.replace, modelfile.replace(stage / f"{modelfile.name}.old"), modelfile)
                os.replace(stage / self.file.name, self.file)
                undo.pop_all()
                os.replace(stage / modelfile.name, modelfile)
