"""Convert a live nn.Module of any class, by watching what its forward pass computes."""

from .examine import examine_module

__all__ = ["examine_module"]
