"""A model from files: open them without running anything, find the layout, and decide what tensors do not show."""

from .files import fetch_source, read_source
from .interpret import interpret_checkpoint

__all__ = ["fetch_source", "interpret_checkpoint", "read_source"]
