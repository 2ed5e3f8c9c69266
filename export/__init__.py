"""Turn a live model or a training checkpoint into a model folder: `export(source, out)`."""

from .pipeline import export
from .report import Report

__all__ = ["Report", "export"]
