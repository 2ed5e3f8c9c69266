"""The files that let other libraries run a folder. A folder that has an add-on keeps it."""

import shutil
from pathlib import Path
from typing import Any

from modeling_tinyllm import TinyLM, read_json, write_json

from .optional import optional
from .options import Options

ADAPTER = "transformers_tinyllm"


def wanted_add_ons(out: Path, options: Options) -> list[str]:
    return [
        name for name in ("transformers", "onnx") if getattr(options, name) or (out / f"{name}_tinyllm.py").exists()
    ]


def add_onnx(stage: Path, model: TinyLM) -> str:
    """Copy the add-on and write the portable graph. The result says how that was checked."""
    add_on = optional("onnx_tinyllm", "onnx=True", "onnx onnxruntime")
    from .onnx_graph import write_graph

    shutil.copyfile(add_on.__file__, stage / "onnx_tinyllm.py")
    (stage / "onnx").mkdir()
    error = write_graph(stage / "onnx/model.onnx", model)
    return f"onnx/model.onnx is within {error:.2g} of the folder's logits, on a padded batch and a cached step"


def update_json(path: Path, **changes: Any) -> None:
    content = read_json(path) if path.exists() else {}
    write_json(path, content | changes)


def add_transformers(stage: Path) -> None:
    """These say nothing about the model, so no later save can outdate them: the adapter reads the model's files."""
    adapter = (Path(__file__).parent / f"{ADAPTER}.py").read_text("utf-8")
    (stage / f"{ADAPTER}.py").write_text(adapter.replace("from modeling_tinyllm", "from .modeling_tinyllm"), "utf-8")
    classes = {"AutoConfig": f"{ADAPTER}.TinyLMConfig", "AutoModelForCausalLM": f"{ADAPTER}.TinyLMForCausalLM"}
    update_json(stage / "config.json", architectures=["TinyLMForCausalLM"], auto_map=classes)
    update_json(stage / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, f"{ADAPTER}.TinyLMTokenizer"]})
