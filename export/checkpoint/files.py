"""Read a checkpoint file or folder: its sets of tensors, and what it says about the model."""

import contextlib
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from modeling_tinyllm import (
    Record,
    Sources,
    TinyLM,
    Tokenizer,
    fetch_folder,
    find_settings,
    locate_file,
    read_json,
    read_weights,
)

from ..licenses import LICENSE_FILES
from ..options import AnyPath
from ..tokenizers.kinds import TOKENIZER_FILES
from .families import TRANSFORMERS_DEFAULTS, add_defaults
from .llama2c import read_llama2c
from .plain import find_tensor_sets, make_plain
from .settings import read_settings
from .standins import open_inertly
from .survey import refuse_obstacles, survey_checkpoint

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers looks
HUB_FILES = ("adapter_config.json", "config.json", "generation_config.json", "model*.safetensors*", *TOKENIZER_FILES)
HUB_TERMS = ("*.md", *LICENSE_FILES)  # the card, and what its licence may link to
HUB_PICKLES = ("pytorch_model*.bin*", "model_*.pt", "meta_*.json")  # fetched only where there are no safetensors
NANOCHAT_FILE = re.compile(r"model_(\d{6,})\.pt")  # with its settings in meta_ and the same step
VOCABULARY_KEYS = ("chars", "stoi", "itos")
MERGE_FIRST = "Where you trained it, merge it into its base model (peft's merge_and_unload) and export the result"


@dataclass(frozen=True)
class Checkpoint:
    files: list[Path]  # what was read, and must not be written to
    tensor_sets: dict[str, dict[str, Tensor]]  # by the keys that lead to each
    settings: Sources = field(default_factory=dict)
    vocabularies: dict[str, Any] = field(default_factory=dict)
    own_tokenizer: Callable[[], Tokenizer | None] | None = None  # for one of our folders
    other_keys: list[str] = field(default_factory=list)
    replaced_objects: list[str] = field(default_factory=list)
    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json


def fetch_source(source: AnyPath) -> Path:
    """The path itself, or for a Hub id the files that export reads."""
    folder = fetch_folder(source, files=HUB_FILES + HUB_TERMS)
    return folder if any(folder.glob("model.safetensors*")) else fetch_folder(source, files=HUB_PICKLES)


def read_source(path: Path, trust: bool) -> Checkpoint:
    if path.is_dir():
        return read_folder(path, trust)
    if (path.name in WEIGHT_FILES or path.suffix == ".safetensors") and path.is_file():
        return read_folder(path.parent, trust, path)
    return read_file(path, trust)


def read_folder(folder: Path, trust: bool, named: Path | None = None) -> Checkpoint:
    if not named and ((folder / ".metadata").exists() or any(folder.glob("*.distcp"))):
        line = f"python -m torch.distributed.checkpoint.format_utils dcp_to_torch {shlex.quote(str(folder))} whole.pt"
        raise ValueError(f"{folder} is a distributed checkpoint. Convert it, then export whole.pt:\n  {line}")
    if not named and (folder / "adapter_config.json").exists():
        raise ValueError(f"{folder} holds a LoRA adapter, not a whole model. {MERGE_FIRST}")
    setting_files = [
        path for name in ("config.json", "generation_config.json") if (path := locate_file(folder, name)).exists()
    ]
    settings = {path.name: read_json(path) for path in setting_files}
    files = [named] if named else list_weight_files(folder)

    generation = settings.get("generation_config.json", {})
    model_type = settings.get("config.json", {}).get("model_type")
    if model_type == "tinyllm" and files == [folder / WEIGHT_FILES[0]]:
        model = TinyLM.from_pretrained(folder)
        state = {name: parameter.detach() for name, parameter in model.named_parameters()}
        sources: Sources = {"TinyLM's config.json": Record(vars(model.config))}
        return Checkpoint(
            files + setting_files, {"": state}, sources, own_tokenizer=lambda: model.tokenizer, generation=generation
        )
    if not isinstance(model_type, str | None):
        raise ValueError(f"{folder / 'config.json'} has the model_type {model_type!r}, which is no name")
    if model_type not in (None, "tinyllm"):
        settings["config.json"] = add_defaults(settings["config.json"])
    if model_type not in (None, "tinyllm", *TRANSFORMERS_DEFAULTS):
        refuse_obstacles(survey_checkpoint(list_tensor_names(files), read_settings(settings)))
        known = f"only {', '.join(TRANSFORMERS_DEFAULTS)} and our own convert from files"
        raise ValueError(f"{folder} holds a {model_type!r} model; {known}. Load it, and export the live model")

    parts = [read_file(file, trust) for file in files]
    sets: dict[str, dict[str, Tensor]] = {}
    for part in parts:
        for where, tensors in part.tensor_sets.items():
            sets.setdefault(where, {}).update(tensors)
    if not named:  # accelerate numbers the further models of a run
        for file in sorted(folder.glob("model_[0-9].safetensors")):
            sets[file.stem] = read_weights(file)
    sources = parts[0].settings | read_settings(settings)
    return replace(parts[0], files=files + setting_files, tensor_sets=sets, settings=sources, generation=generation)


def list_tensor_names(files: list[Path]) -> Iterator[str]:
    """As far as that takes no reading of tensors."""
    for path in files:
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
            yield from file.keys()


def list_weight_files(folder: Path) -> list[Path]:
    """The files that transformers would read: one, or the shards that an index names."""
    for name in WEIGHT_FILES:
        if locate_file(folder, name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = read_json(index).get("weight_map")
            if not shards or not isinstance(shards, dict):
                raise ValueError(f"{index} has no weight_map: download it again")
            return [folder / shard for shard in sorted(set(map(str, shards.values())))]
    if steps := sorted(path for path in folder.iterdir() if NANOCHAT_FILE.fullmatch(path.name)):
        return steps[-1:]
    raise FileNotFoundError(f"{folder} has no {' or '.join(WEIGHT_FILES)}: name the checkpoint file itself")


def read_file(path: Path, trust: bool) -> Checkpoint:
    if path.suffix == ".safetensors":
        state = read_weights(path)
        with safetensors.safe_open(path, "pt") as file:  # save_model lists here the tied names that it left out
            state |= {name: state[kept] for name, kept in (file.metadata() or {}).items() if kept in state}
        return Checkpoint([path], {"": state}, read_settings(state))

    if path.suffix == ".bin" and path.is_file() and (found := read_llama2c(path)):
        return Checkpoint([path], {"": found.tensors}, {"model_args": found.settings})

    pickled, replaced = open_inertly(path, trust)
    content = make_plain(pickled)
    if isinstance(content, list):  # such as a state_dict and an optimizer's
        content = {f"item{n}": item for n, item in enumerate(content)}
    sets = find_tensor_sets(content)
    if not any("." in name for tensors in sets.values() for name in tensors):
        raise explain_no_state_dict(path, make_plain(pickled))
    vocabularies: dict[str, Any] = {}
    for where, place in find_settings(content).items():
        if where.rpartition(".")[2] not in VOCABULARY_KEYS:
            vocabularies |= {f"{key} in {where}": place[key] for key in VOCABULARY_KEYS if key in place}
    other_keys = [str(key) for key, value in content.items() if not isinstance(value, Tensor)]
    settings = read_settings(content)
    step = NANOCHAT_FILE.fullmatch(path.name)
    if step and (meta := path.with_name(f"meta_{step[1]}.json")).exists():
        settings |= read_settings({meta.name: read_json(meta).get("model_config", {})})
    return Checkpoint([path], sets, settings, vocabularies, None, other_keys, replaced)


def explain_no_state_dict(path: Path, content: Any) -> ValueError:
    places = {"": content} | ({f"[{k!r}]": v for k, v in content.items()} if isinstance(content, dict) else {})
    for key, value in places.items():
        if isinstance(value, dict) and value.get("has_parts"):
            load = f"torch.load({str(path)!r}, weights_only=False){key}"
            return ValueError(
                f"{path} holds a whole pickled model. If you trust it, run this beside the model's class, then export "
                f"weights.pt:\n  torch.save({load}.state_dict(), 'weights.pt')"
            )
    return ValueError(f"{path} holds no state_dict: save one with torch.save(model.state_dict(), path)")
