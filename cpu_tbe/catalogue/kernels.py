"""Native loops over a catalogue's columns. A bitmap is uint64 words, and its values fill whole words."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.intrinsics import (
    address,
    float_bits_64,
    load_float,
    load_int32,
    load_int64,
    load_uint8,
    operation,
)
from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.codegen.vectors import F32, I8, I32, I64, Emitter, Value
from cpu_tbe.inputs.cells import BOOLEAN, FLOAT, FLOAT_PRECISION, INTEGER, NULL, TAG_BITS, TEXT
from cpu_tbe.system.arrays import Array, Bytes, Ints

WORD = 64
DTYPES = [np.dtype(name) for name in ("int8", "int32", "int64", "float32", "float64")]
_WIDTHS = tuple(dtype.itemsize for dtype in DTYPES)
_INT8, _INT32, _INT64, _FLOAT32, _FLOAT64 = range(5)
# A column, as `read_cells` takes it. Each heap is two addresses, or zeros.
VALUES, DTYPE, TEXT_ENDS, TEXT_BYTES, LIST_ENDS, LIST_BYTES = range(6)
_SINGLE, _DOUBLE = (FLOAT | FLOAT_PRECISION[bits] << TAG_BITS for bits in (32, 64))
_NULL_32, _NULL_64, _EXPONENT = -(2**31), -(2**63), 0x7FF << 52


def _between(element: Any) -> Any:
    """(address of 64 values, address of the lowest and the highest) -> a bit for each."""

    def emit(e: Emitter, values: Value, bounds: Value) -> Value:
        b, lanes, pair = e.ir, e.load(values, element, WORD), e.load(bounds, element, 2)
        low, high = (b.shuffle_vector(pair, pair, ir.Constant(ir.VectorType(I32, WORD), [n] * WORD)) for n in (0, 1))
        compare = b.icmp_signed if isinstance(element, ir.IntType) else b.fcmp_ordered
        return b.bitcast(b.and_(compare(">=", lanes, low), compare("<=", lanes, high)), I64)

    return operation(numba.uint64(numba.int64, numba.int64), emit)


_bytes_between, _ints_between, _longs_between = map(_between, (I8, I32, I64))
_floats_between, _doubles_between = map(_between, (F32, ir.DoubleType()))


@native(writable("uint64"), readonly("uint8"), numba.int64, readonly("uint8"), borrows=True)
def keep_between(bits: Array, values: Bytes, dtype: int, bounds: Bytes) -> None:
    """Clear the bit of each value outside the bounds. A word with no bit left is not read."""
    start, ends = address(values), address(bounds)
    for word in range(len(bits)):
        if not bits[word]:
            continue
        if dtype == _INT8:
            bits[word] &= _bytes_between(start + WORD * word, ends)
        elif dtype == _INT32:
            bits[word] &= _ints_between(start + 4 * WORD * word, ends)
        elif dtype == _INT64:
            bits[word] &= _longs_between(start + 8 * WORD * word, ends)
        elif dtype == _FLOAT32:
            bits[word] &= _floats_between(start + 4 * WORD * word, ends)
        else:
            bits[word] &= _doubles_between(start + 8 * WORD * word, ends)


@native(inline=True)
def _flags_of(at: int, width: int, first: int, flags: int, last: int) -> Any:
    found = np.uint64(0)
    for bit in range(WORD - 1, -1, -1):
        value = load_int32(at + 4 * bit) if width == 4 else load_int64(at + 8 * bit)
        found += found + np.uint64(load_uint8(flags + np.int64(min(np.uint64(value - first), np.uint64(last)))))
    return found


@native(writable("uint64"), readonly("uint8"), numba.int64, numba.int64, readonly("uint8"), borrows=True)
def keep_flagged(bits: Array, values: Bytes, width: int, first: int, flags: Bytes) -> None:
    """Keep the bit of each integer whose `flags[value - first]` is 1. The last flag speaks for all others."""
    start, table, last = address(values), address(flags), len(flags) - 1
    for word in range(len(bits)):
        if bits[word] and width == 4:
            bits[word] &= _flags_of(start + 4 * WORD * word, 4, first, table, last)
        elif bits[word]:
            bits[word] &= _flags_of(start + 8 * WORD * word, 8, first, table, last)


@native(readonly("uint64"), readonly("int64"), numba.int64)
def any_in_spans(bits: Array, ends: Ints, width: int) -> Bytes:
    """For each span of values, whether one has its bit. `ends` are in bytes, and start with 0."""
    found, at = np.zeros(len(ends) - 1, np.uint8), 0
    for span in range(len(found)):
        flag = np.uint64(0)
        while at * width < ends[span + 1]:
            flag |= bits[at >> 6] >> np.uint64(at & 63)
            at += 1
        found[span] = flag & np.uint64(1)
    return found


@native(writable("uint64"), readonly("int64"), numba.int64, borrows=True, hold_gil=True)
def set_bits(bits: Array, rows: Ints, value: int) -> int:
    """Returns how many more are set than before."""
    gained = 0
    for row in rows:
        if np.int64(bits[row >> 6] >> np.uint64(row & 63)) & 1 != value:
            bits[row >> 6] ^= np.uint64(1) << np.uint64(row & 63)
            gained += 2 * value - 1
    return gained


@native(inline=True, borrows=True)
def _cell(column: Ints, values: int, at: int) -> tuple[int, int]:
    dtype = column[DTYPE]
    if dtype == _INT8:
        flag = load_uint8(values + at)
        return NULL if flag > 1 else BOOLEAN, flag
    if dtype == _INT64:
        number = load_int64(values + 8 * at)
        return NULL if number == _NULL_64 else INTEGER, number
    if dtype != _INT32:
        single = dtype == _FLOAT32
        number = float_bits_64(np.float64(load_float(values + 4 * at))) if single else load_int64(values + 8 * at)
        return NULL if number & _EXPONENT == _EXPONENT else _SINGLE if single else _DOUBLE, number
    number = load_int32(values + 4 * at)
    if number == _NULL_32 or not column[TEXT_ENDS]:
        return NULL if number == _NULL_32 else INTEGER, number
    start = load_int64(column[TEXT_ENDS] + 8 * number)
    return TEXT | load_int64(column[TEXT_ENDS] + 8 * number + 8) - start << TAG_BITS, column[TEXT_BYTES] + start


@native(inline=True, borrows=True)
def _span(column: Ints, row: int) -> tuple[int, int, int]:
    """The address of the values that a row's are among, or 0 for a null list; the first of its own; and their end."""
    values, first, end = column[VALUES], row, row + 1
    if column[LIST_ENDS]:
        entry, width = load_int32(values + 4 * row), _WIDTHS[column[DTYPE]]
        values, first, end = 0, 0, 1
        if entry != _NULL_32:
            ends = column[LIST_ENDS] + 8 * entry
            values, first, end = column[LIST_BYTES], load_int64(ends) // width, load_int64(ends + 8) // width
    return values, first, end


@native(readonly("int64", 2), readonly("int64"), hold_gil=True)
def read_cells(columns: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """The cells and bounds of these rows, one column after another. The caller keeps writers out."""
    bounds, slot = np.zeros(len(columns) * len(rows) + 1, np.int64), 0
    for number in range(len(columns)):
        column = columns[number]
        for row in rows:
            _, first, end = _span(column, row)
            bounds[slot + 1], slot = bounds[slot] + end - first, slot + 1
    cells, cell = np.zeros((bounds[-1], 2), np.int64), 0
    for number in range(len(columns)):
        column = columns[number]
        for row in rows:
            values, first, end = _span(column, row)
            for at in range(first, end):
                if values:
                    cells[cell, 0], cells[cell, 1] = _cell(column, values, at)
                cell += 1
    return cells, bounds


def warm_catalogue() -> None:
    warm(keep_between, keep_flagged, any_in_spans, set_bits, read_cells)


def rows_of(bits: Array) -> Ints:
    return np.flatnonzero(np.unpackbits(bits.view(np.uint8), bitorder="little"))


def has_bits(bits: Array, rows: Ints) -> Array:
    found: Array = bits.view(np.uint8)[rows >> 3] >> (rows & 7).astype(np.uint8) & 1 == 1
    return found
