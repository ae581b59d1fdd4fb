"""One record batch as cells, in a native pass that checks every length, offset and index before it uses it."""

import math
from typing import NamedTuple

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, float_bits_64, load_float, load_int32, load_int64, load_uint8
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.inputs import cells as c
from cpu_tbe.system.arrays import Bytes, Ints

# A column's descriptor. WIDTH is the bytes of a number, an offset or a view. LIST_SIZE is the values in a list of
# FIXED_SIZE, or else the bytes of its offsets.
KIND, WIDTH, LISTS, LIST_SIZE = range(4)
NULLS, BITS, SIGNED, UNSIGNED, FLOATS, BYTES, UTF8 = range(7)  # as KIND
NO_LISTS, BY_OFFSETS, FIXED_SIZE = range(3)  # as LISTS
VIEW_BYTES, _INLINE_BYTES = 16, 12
NO_DICTIONARY = -1  # as a dictionary's length

OK, WRONG_SIZE, BAD_OFFSETS, BAD_INDEX, NOT_UTF8, TOO_MUCH_TEXT = range(6)  # error codes
_NODE, _BUFFER, _COUNT, _ROOM = range(4)  # how far the batch has been read, and the bytes of text that it may yet have
_HALF, _SINGLE, _DOUBLE = (c.FLOAT | c.FLOAT_PRECISION[bits] << c.TAG_BITS for bits in (16, 32, 64))
_NO_BUFFER = -1
_HIGH_BITS = -0x7F7F7F7F7F7F7F80  # of each byte of a word


class _Batch(NamedTuple):
    nodes: Ints  # each array's length, and its number of nulls
    buffers: Ints  # each one's offset in the body, and its length
    counts: Ints  # of the buffers of text behind each array of views
    body: int
    state: Ints


@native(borrows=True)
def _next_buffer(batch: _Batch, needed: int) -> int:
    """Its address, if it has so many bytes."""
    number = batch.state[_BUFFER]
    batch.state[_BUFFER] += 1
    if number >= len(batch.buffers) or batch.buffers[number, 1] < needed:
        return _NO_BUFFER
    return int(batch.body + batch.buffers[number, 0])


@native(borrows=True)
def _next_array(batch: _Batch, has_validity: bool) -> tuple[int, int]:
    """Its length, or -1; and the address of its validity bits, or 0 if it has no nulls."""
    number = batch.state[_NODE]
    batch.state[_NODE] += 1
    if number >= len(batch.nodes) or not 0 <= batch.nodes[number, 1] <= batch.nodes[number, 0]:
        return -1, 0
    length, nulls = int(batch.nodes[number, 0]), int(batch.nodes[number, 1])
    if not has_validity:
        return length, 0
    validity = _next_buffer(batch, (length + 7) // 8 if nulls else 0)
    if validity == _NO_BUFFER:
        return -1, 0
    for at in range(length if nulls else 0):
        nulls -= _is_null(validity, at)
    return -1 if nulls else length, validity if batch.nodes[number, 1] else 0


@native(inline=True)
def _is_null(validity: int, at: int) -> bool:
    return validity != 0 and not load_uint8(validity + (at >> 3)) >> (at & 7) & 1


@native(inline=True)
def _signed(values: int, width: int, at: int) -> int:
    if width >= 4:
        return int(load_int64(values + 8 * at) if width == 8 else load_int32(values + 4 * at))
    value = load_uint8(values + width * at) | (load_uint8(values + 2 * at + 1) << 8 if width == 2 else 0)
    return int(value << 64 - 8 * width >> 64 - 8 * width)


@native()
def _half(bits: int) -> float:
    exponent, fraction = bits >> 10 & 31, bits & 1023
    size = math.ldexp(float(fraction + (1024 if exponent else 0)), max(exponent, 1) - 25)
    return (math.nan if fraction else math.inf) if exponent == 31 else -size if bits < 0 else size


@native(inline=True)
def _number(kind: int, width: int, values: int, at: int) -> tuple[int, int]:
    if kind == SIGNED:
        return c.INTEGER, _signed(values, width, at)
    if kind == FLOATS:
        if width == 4:
            return _SINGLE, float_bits_64(np.float64(load_float(values + 4 * at)))
        return (
            (_DOUBLE, load_int64(values + 8 * at))
            if width == 8
            else (_HALF, float_bits_64(_half(_signed(values, 2, at))))
        )
    if kind == BITS:
        return c.BOOLEAN, load_uint8(values + (at >> 3)) >> (at & 7) & 1
    value = _signed(values, width, at)
    return (c.UNSIGNED, value) if width == 8 else (c.INTEGER, value & (1 << 8 * width) - 1)


@native(inline=True)
def _is_utf8(at: int, end: int) -> bool:
    while at + 8 <= end and not load_int64(at) & _HIGH_BITS:
        at += 8
    while at < end:
        first, at = load_uint8(at), at + 1
        if first < 0x80:
            continue
        more = 1 if first < 0xE0 else 2 if first < 0xF0 else 3
        if not 0xC2 <= first <= 0xF4 or at + more > end:
            return False
        point = first & 0x3F >> more
        for _ in range(more):
            if load_uint8(at) >> 6 != 2:
                return False
            point, at = point << 6 | load_uint8(at) & 0x3F, at + 1
        if (more > 1 and point < 1 << 5 * more + 1) or 0xD800 <= point < 0xE000 or point > 0x10FFFF:
            return False
    return True


@native(borrows=True)
def _by_offsets(batch: _Batch, width: int, cells: Ints) -> int:
    offsets = _next_buffer(batch, width * (len(cells) + 1) if len(cells) else 0)
    text = _next_buffer(batch, 0)
    if _NO_BUFFER in (offsets, text):
        return WRONG_SIZE
    size = batch.buffers[batch.state[_BUFFER] - 1, 1]
    for at in range(len(cells)):
        start, stop = _signed(offsets, width, at), _signed(offsets, width, at + 1)
        if not 0 <= start <= stop <= size:
            return BAD_OFFSETS
        cells[at, 0], cells[at, 1] = c.TEXT | stop - start << c.TAG_BITS, text + start
    return OK


@native(borrows=True)
def _by_views(batch: _Batch, validity: int, cells: Ints) -> int:
    """A view is a length, and then the text; or its first four bytes, its buffer's number and its offset there."""
    views, number = _next_buffer(batch, VIEW_BYTES * len(cells)), batch.state[_COUNT]
    first = batch.state[_BUFFER]
    if (
        views == _NO_BUFFER
        or number >= len(batch.counts)
        or not 0 <= batch.counts[number] <= len(batch.buffers) - first
    ):
        return WRONG_SIZE
    batch.state[_COUNT], batch.state[_BUFFER] = number + 1, first + batch.counts[number]
    for at in range(len(cells)):
        view = views + VIEW_BYTES * at
        length, text = 0 if _is_null(validity, at) else load_int32(view), view + 4
        if not 0 <= length <= _INLINE_BYTES:
            buffer, start = first + load_int32(view + 8), load_int32(view + 12)
            if not (first <= buffer < batch.state[_BUFFER] and 0 <= start < start + length <= batch.buffers[buffer, 1]):
                return BAD_OFFSETS
            text = batch.body + batch.buffers[buffer, 0] + start
            if load_int32(text) != load_int32(view + 4):
                return BAD_OFFSETS
        cells[at, 0], cells[at, 1] = c.TEXT | length << c.TAG_BITS, text
    return OK


@native(borrows=True)
def _read_values(batch: _Batch, column: Ints, validity: int, dictionary: Ints, cells: Ints) -> int:
    """`dictionary` is the address of its cells, and their number. Texts can repeat, so each counts against the room."""
    kind, width = column[KIND], column[WIDTH]
    if kind >= BYTES:
        error = _by_views(batch, validity, cells) if width == VIEW_BYTES else _by_offsets(batch, width, cells)
        if error != OK:
            return error
    elif kind != NULLS:
        values = _next_buffer(batch, (len(cells) + 7) // 8 if kind == BITS else width * len(cells))
        if values == _NO_BUFFER:
            return WRONG_SIZE
        for at in range(len(cells)):
            cells[at, 0], cells[at, 1] = _number(kind, width, values, at)
    has_dictionary, room = dictionary[1] != NO_DICTIONARY, batch.state[_ROOM]
    for at in range(len(cells) if validity or has_dictionary or kind == NULLS or kind >= BYTES else 0):
        if kind == NULLS or _is_null(validity, at):
            cells[at, 0], cells[at, 1] = c.NULL, 0
        elif has_dictionary:
            if not 0 <= cells[at, 1] < dictionary[1]:
                return BAD_INDEX
            entry = dictionary[0] + 16 * cells[at, 1]
            cells[at, 0], cells[at, 1] = load_int64(entry), load_int64(entry + 8)
        if cells[at, 0] & c.TAG_MASK == c.TEXT:
            length = cells[at, 0] >> c.TAG_BITS
            room -= length
            if room < 0:
                return TOO_MUCH_TEXT
            if kind == UTF8 and not _is_utf8(cells[at, 1], cells[at, 1] + length):
                return NOT_UTF8
    batch.state[_ROOM] = room
    return OK


@native()
def _read_column(batch: _Batch, column: Ints, dictionary: Ints, cells: Ints, bounds: Ints) -> int:
    """Fills `bounds` after its first entry, which is the first cell to fill. A null list is one null."""
    rows, count, size = len(bounds) - 1, bounds[0], column[LIST_SIZE]
    length, validity = _next_array(batch, column[LISTS] != NO_LISTS or column[KIND] != NULLS)
    if length != rows:
        return WRONG_SIZE
    if column[LISTS] == NO_LISTS:
        for row in range(rows):
            bounds[row + 1] = count + row + 1
        return _read_values(batch, column, validity, dictionary, cells[count : count + rows])
    by_offsets = column[LISTS] == BY_OFFSETS
    offsets = _next_buffer(batch, size * (rows + 1) if rows else 0) if by_offsets else 0
    length, inner_validity = _next_array(batch, column[KIND] != NULLS)
    if offsets == _NO_BUFFER or length < 0:
        return WRONG_SIZE
    items = np.empty((length, 2), np.int64)
    error = _read_values(batch, column, inner_validity, dictionary, items)
    for row in range(rows if error == OK else 0):
        start = _signed(offsets, size, row) if by_offsets else size * row
        stop = _signed(offsets, size, row + 1) if by_offsets else start + size
        if not 0 <= start <= stop <= length:
            return BAD_OFFSETS
        if _is_null(validity, row):
            cells[count, 0], cells[count, 1], count, stop = c.NULL, 0, count + 1, start
        for at in range(start, stop):
            cells[count, 0], cells[count, 1], count = items[at, 0], items[at, 1], count + 1
        bounds[row + 1] = count
    return error


_MATRIX = readonly("int64", 2)


@native(_MATRIX, _MATRIX, _MATRIX, _MATRIX, readonly("int64"), readonly("uint8"), numba.int64, numba.int64)
def read_batch(
    columns: Ints, dictionaries: Ints, nodes: Ints, buffers: Ints, counts: Ints, body: Bytes, rows: int, room: int
) -> tuple[Ints, Ints, int, int, int]:
    """(cells, bounds, error, the column at fault, the room for text that is left).

    The caller vouches that no array's length is negative, and that their sum and `rows` are within its limits.
    """
    cells, bounds = np.empty((nodes[:, 0].sum(), 2), np.int64), np.empty(len(columns) * rows + 1, np.int64)
    batch, bounds[0] = _Batch(nodes, buffers, counts, address(body), np.array([0, 0, 0, room])), 0
    for number in range(len(buffers)):
        if not (0 <= buffers[number, 0] <= len(body) and 0 <= buffers[number, 1] <= len(body) - buffers[number, 0]):
            return cells, bounds, WRONG_SIZE, -1, 0
    for number in range(len(columns)):
        ends = bounds[number * rows : (number + 1) * rows + 1]
        error = _read_column(batch, columns[number], dictionaries[number], cells, ends)
        if error != OK:
            return cells, bounds, error, number, 0
    is_all_read = batch.state[_NODE] == len(nodes) and batch.state[_BUFFER] == len(buffers)
    return cells[: bounds[-1]], bounds, OK if is_all_read else WRONG_SIZE, -1, batch.state[_ROOM]
