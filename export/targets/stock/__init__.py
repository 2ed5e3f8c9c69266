"""A folder for one of transformers' own classes, and a page that runs it in a browser."""

from .page import Page
from .target import StockFolder

__all__ = ["Page", "StockFolder"]
