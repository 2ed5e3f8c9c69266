"""Packages that only some exports need."""

import importlib
from typing import Any


def optional(module: str, purpose: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = package or module.partition(".")[0]
        raise ValueError(f"{purpose} needs one more package: pip install {package}") from None
