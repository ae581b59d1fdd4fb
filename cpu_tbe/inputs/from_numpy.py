"""Cells from NumPy columns, in one native call. Asking Python about each of forty arrays would outlast the model."""

from typing import Any

import numba
import numpy as np

from cpu_tbe.codegen.array_objects import AXES, DATA, DTYPE, DTYPE_LETTERS, SHAPE, STRIDES, TYPE
from cpu_tbe.codegen.intrinsics import (
    address,
    copy_bytes,
    float_bits_64,
    load_float,
    load_int32,
    load_int64,
    load_uint8,
)
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.inputs.cells import BOOLEAN, FLOAT, FLOAT_PRECISION, INTEGER, TAG_BITS, UNSIGNED, Cells
from cpu_tbe.system.arrays import Ints

_FIRST_ITEM = tuple.__basicsize__
_INT64, _INT32, _FLOAT32, _FLOAT64, _BOOL, _UINT64 = range(6)
_DTYPES = [np.dtype(name) for name in ("i8", "i4", "f4", "f8", "?", "u8")]
# By their letters and not their addresses, as an array that has been through a pickle has a dtype of its own.
_LETTERS = [dtype.kind + dtype.char + dtype.byteorder for dtype in _DTYPES]
_KNOWN = np.array([*(int.from_bytes(letters.encode(), "little") for letters in _LETTERS), id(np.ndarray)], np.int64)
_NO_CELLS = Cells(np.empty((0, 2), np.int64), np.zeros(1, np.int64), None)
_SINGLE, _DOUBLE = (FLOAT | FLOAT_PRECISION[bits] << TAG_BITS for bits in (32, 64))


@native(inline=True, borrows=True)
def _kind(array: int, known: Ints) -> int:
    """Or -1 for anything but a plain array of one or two axes."""
    if load_int64(array + TYPE) == known[-1] and 1 <= load_int32(array + AXES) <= 2:
        letters = load_int32(load_int64(array + DTYPE) + DTYPE_LETTERS) & 0xFFFFFF
        for kind in range(len(known) - 1):
            if letters == known[kind]:
                return kind
    return -1


@native(inline=True)
def _cell(kind: int, at: int) -> tuple[int, int]:
    if kind == _INT64:
        return INTEGER, load_int64(at)
    if kind == _FLOAT32:
        return _SINGLE, float_bits_64(np.float64(load_float(at)))
    if kind == _INT32:
        return INTEGER, load_int32(at)
    if kind == _BOOL:
        return BOOLEAN, int(load_uint8(at) != 0)
    return _DOUBLE if kind == _FLOAT64 else UNSIGNED, load_int64(at)


@native(inline=True, borrows=True)
def _read_array(array: int, kind: int, cells: Ints, bounds: Ints) -> None:
    """Fills `bounds` after its first entry, which is the first cell to fill."""
    data, strides, cell = load_int64(array + DATA), load_int64(array + STRIDES), bounds[0]
    is_matrix, row_step = load_int32(array + AXES) == 2, load_int64(strides)
    width, step = (load_int64(load_int64(array + SHAPE) + 8), load_int64(strides + 8)) if is_matrix else (1, 0)
    for row in range(len(bounds) - 1):
        for at in range(width):
            cells[np.uint64(cell), 0], cells[np.uint64(cell), 1] = _cell(kind, data + row * row_step + at * step)
            cell += 1
        bounds[row + 1] = cell


@native(borrows=True)
def _measure(items: int, count: int, known: Ints) -> tuple[int, int]:
    """The numbers of rows and of cells."""
    rows = total = 0
    for number in range(count):
        array = load_int64(items + 8 * number)
        if _kind(array, known) < 0 or (number and load_int64(load_int64(array + SHAPE)) != rows):
            return -1, 0
        shape = load_int64(array + SHAPE)
        rows = load_int64(shape)
        total += rows * (load_int64(shape + 8) if load_int32(array + AXES) == 2 else 1)
    return rows, total


@native(borrows=True)
def _read_all(items: int, count: int, known: Ints, rows: int, cells: Ints, bounds: Ints) -> None:
    bounds[0] = 0
    for number in range(count):
        array = load_int64(items + 8 * number)
        _read_array(array, _kind(array, known), cells, bounds[number * rows : (number + 1) * rows + 1])


@native(numba.int64, numba.int64, readonly("int64"), readonly("int64", 2), readonly("int64"), hold_gil=True)
def read_arrays(items: int, count: int, known: Ints, later_cells: Ints, later_bounds: Ints) -> tuple[Ints, Ints, int]:
    """Cells, bounds and the number of rows, which is -1 unless all the items are known arrays of one length."""
    rows, total = _measure(items, count, known)
    cells, slots = np.empty((total + len(later_cells), 2), np.int64), count * max(rows, 0)
    bounds = np.empty(slots + len(later_bounds), np.int64)
    if rows >= 0:
        _read_all(items, count, known, rows, cells, bounds)
        copy_bytes(address(cells) + 16 * total, address(later_cells), 16 * len(later_cells))
        for slot in range(len(later_bounds)):
            bounds[slots + slot] = total + later_bounds[slot]
    return cells, bounds, rows


def is_known_array(column: Any) -> bool:
    if type(column) is not np.ndarray or not 1 <= column.ndim <= 2:
        return False
    return column.dtype.kind + column.dtype.char + column.dtype.byteorder in _LETTERS


def cells_from_numpy(columns: tuple[Any, ...], later: Cells = _NO_CELLS) -> tuple[int, Cells] | None:
    """The number of rows; and each column's slots, then `later`'s. None if some column is not a known array."""
    if not columns or type(columns[0]) is not np.ndarray:
        return None
    cells, bounds, rows = read_arrays(id(columns) + _FIRST_ITEM, len(columns), _KNOWN, later.cells, later.bounds)
    return None if rows < 0 else (rows, Cells(cells, bounds, later.owners))
