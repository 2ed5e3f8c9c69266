"""Convert a live nn.Module of any class, by watching what its forward pass computes."""

from .convert import convert_live

__all__ = ["convert_live"]
