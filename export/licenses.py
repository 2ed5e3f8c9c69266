"""A model's licence: one that the user names, which the Hugging Face Hub must know, or the source's own."""

import difflib
import json
from dataclasses import dataclass, field
from pathlib import Path

from .front_matter import list_values, read_metadata

KEYS = ("license", "license_name", "license_link")
LICENSE_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "COPYING*", "USE_POLICY*")
IDENTIFIERS = """
afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0
cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0
cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0
cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2
fair-noncommercial-research-license gemma gfdl gpl gpl-2.0 gpl-3.0 grok2-community h-research intel-research isc lgpl
lgpl-2.1 lgpl-3.0 lgpl-lr llama2 llama3 llama3.1 llama3.2 llama3.3 llama4 lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by
ofl-1.1 openmdw-1.0 openmdw-1.1 openrail openrail++ osl-3.0 other pddl postgresql unknown unlicense wtfpl zlib
"""


@dataclass(frozen=True)
class License:
    metadata: dict[str, str] = field(default_factory=dict)  # of a card, as YAML
    files: list[Path] = field(default_factory=list)

    def get(self, key: str) -> str:
        return ", ".join(list_values(self.metadata.get(key, "")))

    @property
    def identifier(self) -> str:
        return self.get("license").lower()


def read_license(folder: Path) -> License:
    """What the folder's card states. Without that, a licence file may be about something else, such as code."""
    card = folder / "README.md"
    stated = License(read_metadata(card.read_text("utf-8-sig", "replace")) if card.is_file() else {})
    if not stated.identifier:
        return License()
    files = {path for pattern in LICENSE_FILES for path in folder.glob(pattern)}
    files |= {path for path in folder.glob("*.md") if path != card and stated.get("license_link").endswith(path.name)}
    metadata = {key: stated.metadata[key] for key in KEYS if key in stated.metadata}
    return License(metadata, [path for path in files if path.is_file()])


def choose_license(named: str | None, source: License) -> License:
    return License({"license": json.dumps(named.lower())}) if named and named.lower() != source.identifier else source


def check_license(identifier: str) -> None:
    known = IDENTIFIERS.split()
    if identifier.lower() not in known:
        close = difflib.get_close_matches(identifier.lower(), known) or ["mit", "apache-2.0"]
        raise ValueError(f"the Hub does not know the licence {identifier!r}: try {', '.join(close)} or other")
