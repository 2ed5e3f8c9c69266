"""What an export found, checked and wrote."""

from dataclasses import dataclass
from pathlib import Path

from modeling_tinyllm import Config, TinyLM

Facts = dict[str, str]  # a line or a table for each topic


@dataclass(frozen=True)
class Report:
    folder: Path
    files: list[str]
    config: Config
    max_error: float | None  # the most that a logit of the folder's differed from the author's own forward
    facts: Facts
    tolerance: float | None = None  # the most that it was allowed to
    divergence: float | None = None  # for GGUF and stock transformers: the mean KL from the model, in nats a token

    @property
    def proved(self) -> bool:
        """Whether the folder was compared with the author's own forward."""
        return self.max_error is not None

    def __str__(self) -> str:
        facts = self.facts | {"wrote": f"{self.folder}: {', '.join(self.files)}"}
        indent = "\n" + " " * 12
        return "\n".join(f"{topic:<11} {indent.join(text.splitlines())}" for topic, text in facts.items())


def count_parameters(model: TinyLM) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
