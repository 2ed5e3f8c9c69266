"""What reading a checkpoint and examining a live model both end in."""

from dataclasses import dataclass
from typing import Any

from modeling_tinyllm import TinyLM, Tokenizer

from .ends import Declared
from .licenses import License
from .proof import Evidence
from .report import Facts


@dataclass(frozen=True)
class Found:
    model: TinyLM  # from `make_model`, and so far without a tokenizer
    tokenizer: Tokenizer | None
    ends: Declared
    generation: dict[str, Any]  # the source's generation_config.json
    facts: Facts
    evidence: Evidence | None = None  # a live model's own logits
    license: License = License()  # a source folder's
