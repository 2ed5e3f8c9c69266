"""The model folder, which is checked through its own copy of the model file."""

import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from modeling_tinyllm import TinyLM, assemble_model, check_range, write_json, write_model

from ..generation import describe_sampling
from ..proof import Evidence, Proof, prove
from ..report import count_parameters
from .example import write_greeting, write_message, write_opening
from .target import Target
from .text import find_chat


@dataclass(frozen=True)
class ModelFolder(Target):
    dtype: torch.dtype
    generation: dict[str, Any]

    def check_support(self, model: TinyLM) -> None:
        for name, parameter in model.named_parameters():
            check_range(name, parameter, self.dtype)

    def write(self, model: TinyLM, stage: Path) -> None:
        stored = assemble_model(TinyLM, dict(model.named_parameters()), model.config, dtype=self.dtype)
        stored._tokenizer = model.tokenizer  # assigning it would fill in an end token
        write_model(stage, stored)
        if self.generation:
            write_json(stage / "generation_config.json", self.generation)

    def check(self, stage: Path, model: TinyLM, evidence: Evidence | None) -> Proof:
        loaded = load_through_own_file(stage)
        if faults := ", ".join(list_differences(loaded, model, self.dtype)[:8]):
            raise ValueError(f"the written folder differs from the checkpoint in {faults}; it was discarded")
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(model.vocab_size, (1, min(32, model.block_size)), generator=generator)
        logits = loaded(ids)
        if not logits.isfinite().all():
            raise ValueError("the checkpoint's logits are not finite: training diverged, or the file is damaged")
        lines = ["the folder loads through its own file, and holds exactly the converted tensors and settings"]
        if self.dtype != torch.float32:
            lines.append(f"after rounding, which moves a logit by up to {(logits - model(ids)).abs().max():.2g}")
        written = Proof(describe_sampling(self.generation) | {"check": "\n".join(lines)})
        return written.join(prove(loaded, evidence, self.dtype))

    def make_passages(self, model: TinyLM) -> dict[str, str]:
        if model.tokenizer:
            imports = ""
            calls = choose_calls(model)
            notes = "From a shell, `python modeling_tinyllm.py "
            notes += "--chat` holds a conversation" if "chat" in calls else "PROMPT` continues a text"
            notes += ", and `--help` lists the options."
        else:
            imports = "import torch\n"
            calls = {"generate": "torch.tensor([[0]]), 20"}
            notes = "This folder works on token ids. For text, add the `tokenizer.json` from training."
        is_builtin = not model.tokenizer or model.tokenizer.kind in ("bytes", "characters")
        packages = 'torch "safetensors[torch]"' + ("" if is_builtin else " tokenizers")
        prints = "".join(f"print(model.{method}({arguments}))\n" for method, arguments in calls.items())
        return {
            "title": f"# A TinyLM of {count_parameters(model):,} parameters",
            "install": f"After `pip install {packages}`, run this in the model's folder:",
            "example": (
                f"```python\n{imports}from modeling_tinyllm import TinyLM\n\n"
                f'model = TinyLM.from_pretrained(".")\n{prints}```'
            ),
            "notes": notes,
        }


def choose_calls(model: TinyLM) -> dict[str, str]:
    """Methods and their arguments. A model with chat tokens and no template may never have been trained to chat."""
    chat = find_chat(model.tokenizer)
    message = write_message(model, chat) if chat else ""
    calls = {}
    if chat and chat.tokenizer.chat_template:
        message = message or write_greeting(model)
    else:
        calls["complete"] = repr(write_opening(model))
    if message:
        calls["chat"] = repr([{"role": "user", "content": message}])
    return calls


def load_through_own_file(folder: Path) -> Any:
    path = folder / "modeling_tinyllm.py"
    module = types.ModuleType("exported")  # an import would leave __pycache__ in the folder
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module.TinyLM.from_pretrained(folder)


def list_differences(loaded: TinyLM, model: TinyLM, dtype: torch.dtype) -> list[str]:
    tensors = dict(loaded.named_parameters())
    faults = [name for name, ours in model.named_parameters() if not ours.to(dtype).float().equal(tensors[name])]
    if vars(loaded.config) != vars(model.config):
        faults.append("config.json")
    if getattr(loaded.tokenizer, "source", None) != getattr(model.tokenizer, "source", None):
        faults.append("the tokenizer")
    return faults
