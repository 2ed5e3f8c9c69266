"""What export writes. Each `Target` says what it supports, writes its files, and checks them."""

from pathlib import Path
from typing import Any

from ..licenses import License
from ..options import Options
from .beside import GgufDestination, StockDestination
from .card import write_card
from .destination import Destination
from .folder import ModelFolder
from .gguf import Gguf
from .onnx import GRAPH, OnnxAddOn
from .stock import Page, StockFolder
from .target import Target
from .text import describe_text
from .transformers import TransformersAdapter

__all__ = ["Destination", "choose_destination", "choose_targets", "describe_text", "write_card"]


def choose_destination(out: Path, inputs: list[Path], options: Options) -> Destination:
    """One that has room."""
    destination: Destination
    if options.format == "gguf":
        destination = GgufDestination(out.parent, inputs, options, out)
    else:
        destination = (StockDestination if options.format == "hf" else Destination)(out, inputs, options)
    destination.check_room()
    return destination


def choose_targets(
    destination: Destination, generation: dict[str, Any], terms: License, options: Options
) -> list[Target]:
    """In the order of writing. A folder that has an add-on or a page keeps it."""
    if isinstance(destination, GgufDestination):
        return [Gguf(destination.file, options.dtype, terms)]
    if isinstance(destination, StockDestination):
        folder = StockFolder(options.dtype, generation)
        return [folder, Page(folder)] if options.onnx or (destination.folder / GRAPH).exists() else [folder]
    targets: list[Target] = [ModelFolder(destination.choose_dtype(), generation)]
    if options.transformers or destination.has_add_on("transformers"):
        targets.append(TransformersAdapter())
    if options.onnx or destination.has_add_on("onnx"):
        targets.append(OnnxAddOn())
    return targets
