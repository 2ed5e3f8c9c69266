"""Habits of other models that fold into our weights. Each works on a matrix, a bias or a list of row numbers."""

from torch import Tensor


def repeat_heads(rows: Tensor, head_size: int, width: int) -> Tensor:
    """Keys or values that several heads share, once for each of them."""
    return rows.unflatten(0, (-1, head_size)).repeat_interleave(width // len(rows), 0).flatten(0, 1)


def pairs_to_halves(rows: Tensor, head_size: int) -> Tensor:
    """Queries or keys whose rotary pairs are neighbours, reordered so that the pairs lie half a head apart."""
    if head_size % 2:
        raise ValueError(f"rotary positions need an even head size, not {head_size}")
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
