"""Cells from Arrow arrays, and so from NumPy, pandas and Polars columns. Text is pointed to, never copied."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pyarrow as pa

from cpu_tbe.codegen.intrinsics import load_int64, load_integer, load_uint8
from cpu_tbe.codegen.jit import native, writable
from cpu_tbe.inputs.arrow_values import items_of
from cpu_tbe.inputs.cells import NULL, TAG_BITS, TEXT, Cells
from cpu_tbe.system.arrays import Ints


@native(writable("int64", 2), *[numba.int64] * 6)
def fill(cells: Ints, head: int, first: int, validity: int, values: int, width: int, text: int) -> None:
    """`values` is the address of 64-bit numbers, or of `width`-byte offsets into `text`."""
    for cell in range(len(cells)):
        at = first + cell
        if validity and not load_uint8(validity + (at >> 3)) >> (at & 7) & 1:
            cells[cell, 0], cells[cell, 1] = NULL, 0
        elif head == TEXT:
            start = load_integer(values, width, at)
            cells[cell, 0] = TEXT | load_integer(values, width, at + 1) - start << TAG_BITS
            cells[cell, 1] = text + start
        else:
            cells[cell, 0], cells[cell, 1] = head, load_int64(values + 8 * at)


def cells_from_arrow(columns: Sequence[Any], names: Sequence[str]) -> Cells:
    """The slots of equally long arrays, one column after another."""
    rows = len(columns[0])
    bounds, readable, total = np.empty(len(columns) * rows + 1, np.int64), [], 0
    steps = np.arange(1, rows + 1)
    bounds[0] = 0
    for number, (name, column) in enumerate(zip(names, columns, strict=True)):
        values, head, counts = items_of(name, column)
        np.add(steps if counts is None else counts.cumsum(), total, out=bounds[number * rows + 1 :][:rows])
        readable.append((values, head))
        total += len(values)
    cells, start = np.empty((total, 2), np.int64), 0
    for values, head in readable:
        validity, data, text, *_ = [buffer.address if buffer else 0 for buffer in (*values.buffers(), None)]
        width = 4 if values.type in (pa.string(), pa.binary()) else 8
        fill(cells[start : start + len(values)], head, values.offset, validity, data, width, text)
        start += len(values)
    return Cells(cells, bounds, readable)
