"""What every target does."""

import abc
from pathlib import Path

from modeling_tinyllm import TinyLM

from ..proof import Evidence, Proof


class Target(abc.ABC):
    title = "the folder"  # in the command's progress
    note = ""  # on the card, how to use it
    metadata: dict[str, str] = {}  # for the card's front matter

    @abc.abstractmethod
    def check_support(self, model: TinyLM) -> None:
        """Raise ValueError, with the reason, for a model that has no faithful form here. It is called first."""

    @abc.abstractmethod
    def write(self, model: TinyLM, stage: Path) -> None:
        """The stage holds the earlier targets' files."""

    @abc.abstractmethod
    def check(self, stage: Path, model: TinyLM, evidence: Evidence | None) -> Proof:
        """Raise ValueError unless the files are this model, and else say what was compared."""

    def make_passages(self, model: TinyLM) -> dict[str, str]:
        """The first target's are the card. A file has none."""
        return {}
