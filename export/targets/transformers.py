"""The adapter that lets transformers load the folder, with trust_remote_code."""

from pathlib import Path
from typing import Any

from modeling_tinyllm import TinyLM, read_json, write_json

from ..proof import Evidence, Proof
from .target import Target

ADAPTER = "transformers_tinyllm"
SHIPPED = Path(__file__).parent.parent / "shipped"


class TransformersAdapter(Target):
    """Its files say nothing about the model, so no later save can outdate them: the adapter reads the model's own."""

    title = "the adapter for transformers"
    note = "In transformers, load the folder with `trust_remote_code=True`."
    metadata = {"library_name": "transformers"}

    def check_support(self, model: TinyLM) -> None:
        """It runs the model file's own operations, so it takes every model."""

    def write(self, model: TinyLM, stage: Path) -> None:
        code = (SHIPPED / f"{ADAPTER}.py").read_text("utf-8")
        (stage / f"{ADAPTER}.py").write_text(code.replace("from modeling_tinyllm", "from .modeling_tinyllm"), "utf-8")
        classes = {"AutoConfig": f"{ADAPTER}.TinyLMConfig", "AutoModelForCausalLM": f"{ADAPTER}.TinyLMForCausalLM"}
        update_json(stage / "config.json", architectures=["TinyLMForCausalLM"], auto_map=classes)
        update_json(stage / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, f"{ADAPTER}.TinyLMTokenizer"]})

    def check(self, stage: Path, model: TinyLM, evidence: Evidence | None) -> Proof:
        """Nothing is claimed: the publisher need not have transformers."""
        return Proof({})


def update_json(path: Path, **changes: Any) -> None:
    content = read_json(path) if path.exists() else {}
    write_json(path, content | changes)
