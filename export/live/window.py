"""Find how many tokens a model takes at once."""

import torch
from torch import nn

from .author import Author
from .trace import Probe, Trace, address, held_tensors

NAMES = ["block_size", "context_length", "context_len", "context_size", "context_window", "n_ctx", "n_positions"]
NAMES += ["max_seq_len", "max_seq_length", "max_position_embeddings", "max_len", "seq_len", "seq_length"]
LONGEST = 8192  # the proof runs a full window


def named_windows(model: nn.Module) -> dict[str, int]:
    """Windows that the model's attributes or its config state."""
    found = {}
    for holder in (model, *(getattr(model, name, None) for name in ("config", "cfg", "args", "params", "hparams"))):
        for name in NAMES:
            value = holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
            if type(value) is int and value > 1:
                found[f"its {name}"] = value
    return found


def takes(author: Author, length: int) -> bool:
    try:
        author.trace(torch.ones(length, dtype=torch.int64), Probe(until=lambda trace: trace.first_branch is not None))
    except Exception:  # the author's code may fail in any way
        return False
    return True


def find_window(author: Author, trace: Trace, T: int) -> tuple[int, str]:
    """The shortest of the tables that it reads by position: of positions, of rotary angles, or a mask."""
    tables = {}
    is_learned = False
    for name, tensor in held_tensors(author.model):
        sizes = [size for size in tensor.shape if size > 1]
        if address(tensor) in trace.used - trace.learned and len(sizes) > 1 and sizes[0] >= T:
            tables[f"the length of {name}"] = sizes[0]
            is_learned |= isinstance(tensor, nn.Parameter)
    named = {} if is_learned else named_windows(author.model)  # a computed table is often made far too long
    for length in sorted(set(tables.values())):
        if length >= min(named.values(), default=LONGEST + 1) or not takes(author, length + 1):
            break
        tables = {source: own for source, own in tables.items() if own != length}  # a cache that grows as needed
    found = tables | named
    if not found:
        raise ValueError("no table of this model shows its window: pass block_size=N, the length it was trained on")
    source = min(found, key=found.__getitem__)
    if found[source] > LONGEST:
        raise ValueError(f"{source} is {found[source]:,}, too long to prove: pass block_size=N, at most {LONGEST:,}")
    return found[source], source
