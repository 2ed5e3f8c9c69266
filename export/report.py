"""What an export found, checked and wrote."""

from dataclasses import dataclass
from pathlib import Path

from modeling_tinyllm import Config

Facts = dict[str, str]  # a line or a table for each topic


@dataclass(frozen=True)
class Report:
    folder: Path
    files: list[str]
    config: Config
    proved: bool  # whether the folder was compared with the author's own forward
    facts: Facts

    def __str__(self) -> str:
        facts = self.facts | {"wrote": f"{self.folder}: {', '.join(self.files)}"}
        indent = "\n" + " " * 12
        return "\n".join(f"{topic:<11} {indent.join(text.splitlines())}" for topic, text in facts.items())
