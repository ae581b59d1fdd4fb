"""Checking results before they are timed."""

from collections.abc import Sequence

import numpy as np

from cpu_tbe.bench import WrongResult
from cpu_tbe.embedding.table import Table
from cpu_tbe.system.arrays import Array


def pooled_in_float64(tables: Sequence[Table], ids: Array, offsets: Array, sizes: Sequence[int]) -> list[Array]:
    """Each table's summed bags, by plain NumPy."""
    pooled, first = [], 0
    for table, bags in zip(tables, sizes, strict=True):
        bounds = offsets[first : first + bags + 1]
        rows = table.codec.format.decode(table.data[ids[bounds[0] : bounds[-1]]], table.dim)
        running = np.concatenate([np.zeros((1, table.dim)), rows.cumsum(axis=0, dtype=np.float64)])
        pooled.append(np.diff(running[bounds - bounds[0]], axis=0))
        first += bags
    return pooled


def require_close(who: str, found: Array, expected: Array, tolerance: float) -> None:
    if found.shape != expected.shape:
        raise WrongResult(f"{who} gave shape {found.shape}, not {expected.shape}")
    if not (error := np.abs(found - expected).max(initial=0)) <= tolerance:
        raise WrongResult(f"{who} is off by {error:g}, where {tolerance:g} is allowed")
