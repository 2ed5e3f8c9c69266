"""The graph, and the page that runs it with transformers.js."""

import json
from pathlib import Path

from modeling_tinyllm import TinyLM, require_tokenizer

from ...options import name_option, name_tokenizer_options
from ...proof import Evidence, Proof
from ...report import count_parameters
from ..destination import PAGE
from ..onnx import GRAPH, OnnxGraph
from ..text import find_chat, list_text_stops
from ..transformers import SHIPPED, update_json
from .target import StockFolder
from .tokenizer import find_unknown_id


class Page(OnnxGraph):
    """The graph is that of the folder's class, so that it fits config.json."""

    note = f"`{PAGE}` runs it in a browser, from any static host."
    metadata = {"sdk": "static"}  # so that the folder is also a Space

    def __init__(self, folder: StockFolder) -> None:
        super().__init__()
        self.folder = folder

    def check_support(self, model: TinyLM) -> None:
        if not model.tokenizer:
            raise ValueError(f"{name_option('onnx', True)} makes a page, which needs {name_tokenizer_options()}")
        super().check_support(self.folder.form.model)

    def load_model(self, stage: Path) -> TinyLM:
        return self.folder.form.model

    def write(self, model: TinyLM, stage: Path) -> None:
        super().write(model, stage)
        update_json(stage / "config.json", **{"transformers.js_config": {"dtype": "fp32"}})
        tokenizer = require_tokenizer(model)
        chat = find_chat(tokenizer)
        settings = {
            "title": f"{'Chat' if chat else 'Write'} with a small GPT",
            "example": self.folder.example,
            "parameters": count_parameters(model),
            "bytes": (stage / GRAPH).stat().st_size,
            "window": model.block_size,
            "chats": bool(chat),
            "stops": list_text_stops(chat),
            "unknown": find_unknown_id(tokenizer),
        }
        text = json.dumps(settings, indent=2, ensure_ascii=False).replace("<", "\\u003c")
        (stage / PAGE).write_bytes((SHIPPED / PAGE).read_bytes().replace(b"SETTINGS", text.encode(), 1))

    def check(self, stage: Path, model: TinyLM, evidence: Evidence | None) -> Proof:
        advice = "to try it, run python -m http.server in the folder; to publish it, copy that to any static host"
        return super().check(stage, model, evidence).join(Proof({"page": advice}))
