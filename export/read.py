"""Read a checkpoint file or folder: its sets of tensors, and what it says about the model."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from modeling_tinyllm import (
    CONFIG,
    FORMAT_VERSION,
    SETTING_NAMES,
    WEIGHTS,
    State,
    existing_file,
    read_weights,
    recorded_settings,
)

from .standins import StandIn, attributes, is_module, open_inertly, plain_value

VOCABULARY_KEYS = ("chars", "stoi", "itos")
ACTIVATION_NAMES = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}


@dataclass
class Checkpoint:
    files: list[Path]  # what was read, and must not be written to
    tensor_sets: dict[str, State]  # by the keys that lead to each
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by where they stand
    vocabularies: dict[str, Any] = field(default_factory=dict)
    other_keys: list[str] = field(default_factory=list)
    replaced_objects: list[str] = field(default_factory=list)


def read(path: Path, trust: bool) -> Checkpoint:
    if path.is_dir():
        return read_folder(path, trust)
    if path.name in (WEIGHTS, "pytorch_model.bin") and path.is_file() and (path.parent / CONFIG).is_file():
        return read_folder(path.parent, trust, [path])
    return read_file(path, trust)


def read_json(path: Path) -> dict[str, Any]:
    source = existing_file(path).read_bytes()
    try:
        return dict(json.loads(source))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None


def read_folder(folder: Path, trust: bool, files: list[Path] | None = None) -> Checkpoint:
    if (folder / ".metadata").exists() or any(folder.glob("*.distcp")):
        line = f"python -m torch.distributed.checkpoint.format_utils dcp_to_torch {shlex.quote(str(folder))} whole.pt"
        raise ValueError(f"{folder} is a distributed checkpoint. Convert it, then export whole.pt:\n  {line}")
    patterns = (WEIGHTS, "model-*-of-*.safetensors", "pytorch_model*.bin")
    files = files or next((found for pattern in patterns if (found := sorted(folder.glob(pattern)))), None)
    if not files:
        raise FileNotFoundError(f"{folder} has no {WEIGHTS} or pytorch_model.bin: name the checkpoint file itself")
    config = read_json(folder / CONFIG)
    if config.get("model_type", "tinyllm") not in ("gpt2", "tinyllm"):
        raise ValueError(f"{folder} holds a {config['model_type']!r} model; only gpt2 and tinyllm folders convert")
    if config.get("model_type") != "gpt2" and config.get("format_version", 1) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"format_version {config['format_version']!r} is newer than this export reads: upgrade it")
    shards = [tensors for file in files for tensors in read_file(file, trust).tensor_sets.values()]
    state = {name: tensor for shard in shards for name, tensor in shard.items()}
    return Checkpoint([*files, folder / CONFIG], {"": state}, {CONFIG: plain_settings(config)})


def read_file(path: Path, trust: bool) -> Checkpoint:
    if path.suffix == ".safetensors":
        state = read_weights(path)
        with safetensors.safe_open(path, "pt") as file:  # save_model lists here the tied names that it left out
            state |= {name: state[kept] for name, kept in (file.metadata() or {}).items() if kept in state}
        return Checkpoint([path], {"": state})

    content, replaced = open_inertly(path, trust)
    checkpoint = Checkpoint([path], {}, replaced_objects=replaced)
    places = list(walk(content))
    for keys, place in places:
        where = ".".join(keys)
        if tensors := {k: v for k, v in place.items() if isinstance(k, str) and isinstance(v, Tensor)}:
            checkpoint.tensor_sets[where] = tensors
            checkpoint.settings[f"the {where or 'state_dict'} metadata"] = recorded_settings(place)
        # A nanoGPT run that did not start from scratch ignored the shape in its `config`.
        if place.get("init_from", "scratch") == "scratch":
            checkpoint.settings[where or "the checkpoint"] = plain_settings(place)
        if not keys or keys[-1] not in VOCABULARY_KEYS:
            checkpoint.vocabularies |= {".".join((*keys, k)): place[k] for k in VOCABULARY_KEYS if k in place}

    values = [content, *(value for _, place in places for value in place.values())]
    if not any("." in name for tensors in checkpoint.tensor_sets.values() for name in tensors):
        if any(map(is_module, values)):
            key = next((f"[{k!r}]" for k, v in attributes(content).items() if is_module(v)), "")
            load = f"torch.load({str(path)!r}, weights_only=False){'' if is_module(content) else key}"
            raise ValueError(
                f"{path} holds a whole pickled model. If you trust it, run this beside the model's class, then "
                f"export weights.pt:\n  torch.save({load}.state_dict(), 'weights.pt')"
            )
        raise ValueError(f"{path} holds no state_dict: save one with torch.save(model.state_dict(), path)")
    checkpoint.other_keys = [str(key) for key, value in attributes(content).items() if not isinstance(value, Tensor)]
    return checkpoint


def walk(content: Any) -> Iterator[tuple[tuple[str, ...], dict[Any, Any]]]:
    """Every dict and plain object that string keys lead to, with those keys."""
    queue, seen = [(tuple[str, ...](), content)], set()
    for keys, value in queue:
        if (place := attributes(value)) and not is_module(value) and id(place) not in seen:
            seen.add(id(place))
            yield keys, place
            queue += [((*keys, key), child) for key, child in place.items() if isinstance(key, str)]


def plain_settings(place: dict[Any, Any]) -> dict[str, Any]:
    settings = {k: plain for k, value in place.items() if isinstance(plain := plain_value(value), str | int | float)}
    for key in SETTING_NAMES["activation"]:
        if not isinstance(place.get(key), Tensor | dict | None):
            settings[key] = activation_name(place[key])
    return settings


def activation_name(value: Any) -> str:
    """Our name for an activation recorded as a string, a function, a class or a module."""
    kind = type(value) if isinstance(value, StandIn) else value
    name = getattr(kind, "__name__", str(kind)).rpartition(".")[2].lower()
    return "gelu_tanh" if attributes(value).get("approximate") == "tanh" else ACTIVATION_NAMES.get(name, name)
