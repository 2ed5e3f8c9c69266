"""What export writes. Each `Target` says what it supports, writes its files, and checks them."""

from typing import Any

from ..options import Options
from .card import write_card
from .destination import Destination
from .folder import ModelFolder
from .onnx import OnnxAddOn
from .target import Target
from .transformers import TransformersAdapter

__all__ = ["Destination", "choose_targets", "write_card"]


def choose_targets(destination: Destination, generation: dict[str, Any], options: Options) -> list[Target]:
    """In the order of writing. A folder that has an add-on keeps it."""
    targets: list[Target] = [ModelFolder(destination.choose_dtype(), generation)]
    if options.transformers or destination.has_add_on("transformers"):
        targets.append(TransformersAdapter())
    if options.onnx or destination.has_add_on("onnx"):
        targets.append(OnnxAddOn())
    return targets
