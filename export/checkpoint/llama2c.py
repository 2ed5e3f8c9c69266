"""llama2.c's own .bin files: seven sizes, then each kind of tensor for all layers in turn, in float32."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAGIC = b"24ka"  # opens the later formats, whose header has 256 bytes


class Llama2c(NamedTuple):
    tensors: dict[str, Tensor]  # under the names of llama2.c's model
    settings: dict[str, Any]


def read_llama2c(path: Path) -> Llama2c | None:
    """None for a file of another kind."""
    with path.open("rb") as file:
        header = file.read(256).ljust(256, b"\0")
    has_magic = header.startswith(MAGIC)
    if has_magic and header[4] != 1:
        raise ValueError(f"{path} is a quantized llama2.c file: export the float32 one, or the ckpt.pt")
    width, hidden, layers, heads, key_heads, vocab, window = struct.unpack_from("<7i", header, 8 if has_magic else 0)
    if not (0 < key_heads <= heads <= width < 2**16 and 0 < layers < 2**10 and hidden > 0 and window > 0):
        return None
    is_tied = bool(header[36]) if has_magic else vocab > 0
    keys = width // heads * key_heads

    def each_layer(**shapes: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        owners = {"wq": "attention.", "wk": "attention.", "wv": "attention.", "wo": "attention."}
        owners |= {"w1": "feed_forward.", "w2": "feed_forward.", "w3": "feed_forward."}
        return {f"layers.{n}.{owners.get(k, '')}{k}.weight": v for k, v in shapes.items() for n in range(layers)}

    table = {"tok_embeddings.weight": (abs(vocab), width)}
    norm1 = each_layer(attention_norm=(width,))
    norm2 = each_layer(ffn_norm=(width,))
    attention = each_layer(wq=(width, width), wk=(keys, width), wv=(keys, width), wo=(width, width))
    mlp = each_layer(w1=(hidden, width), w2=(width, hidden), w3=(hidden, width))
    norm = {"norm.weight": (width,)}
    angles = {"cos": (window, width // heads // 2), "sin": (window, width // heads // 2)}
    order = (
        [norm1, norm2, norm, table, attention, mlp]
        if has_magic
        else [table, norm1, attention, norm2, mlp, norm, angles]
    )
    shapes = {name: shape for part in order for name, shape in part.items()}  # type: ignore[attr-defined]
    if not is_tied:
        shapes["output.weight"] = (abs(vocab), width)

    start = 64 if has_magic else 7  # in floats
    sizes = [math.prod(shape) for shape in shapes.values()]
    if path.stat().st_size != 4 * (start + sum(sizes)):
        raise ValueError(f"{path} starts like a llama2.c file, but is cut short or too long: copy it again")
    parts = torch.from_file(str(path), size=start + sum(sizes), dtype=torch.float32)[start:].split(sizes)
    tensors = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    settings = {"n_heads": heads, "max_seq_len": window}
    tensors.pop("cos", None)
    if (sines := tensors.pop("sin", None)) is not None and min(sines.shape) > 1:
        settings["rope_theta"] = float(f"{math.asin(sines[1, 1]) ** -sines.size(1):.3g}")
    return Llama2c(tensors, settings)
