"""Packages that only some exports need."""

import importlib
from typing import Any


def import_optional(module: str, purpose: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = package or module.partition(".")[0]
        raise ValueError(f"{purpose} needs one more package: pip install {package}") from None


def is_for_want_of_a_package(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, ImportError) or is_for_want_of_a_package(error.__context__))
