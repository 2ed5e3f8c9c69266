"""What every target does."""

import abc
from pathlib import Path

from modeling_tinyllm import TinyLM

from ..proof import Evidence, Proof


class Target(abc.ABC):
    note = ""  # on the card, how to use it
    library = ""  # the card's library_name

    @abc.abstractmethod
    def check_support(self, model: TinyLM) -> None:
        """Raise ValueError, with the reason, for a model that has no faithful form here."""

    @abc.abstractmethod
    def write(self, model: TinyLM, stage: Path) -> None:
        """The stage holds the earlier targets' files."""

    @abc.abstractmethod
    def check(self, stage: Path, model: TinyLM, evidence: Evidence | None) -> Proof:
        """Raise ValueError unless the files are this model, and else say what was compared."""
