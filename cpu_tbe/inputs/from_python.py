"""Cells from Python values. msgspec walks the objects at C speed, and native code reads its MessagePack."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.errors import InvalidInput
from cpu_tbe.inputs.cells import (
    BOOLEAN,
    FLOAT,
    FLOAT_PRECISION,
    INTEGER,
    NULL,
    OTHER,
    SLOTS_AT_ONCE,
    TAG_BITS,
    TEXT,
    UNSIGNED,
    Cells,
    join,
)
from cpu_tbe.inputs.python_values import PACKING_ERRORS, pack, why_unpackable
from cpu_tbe.system.arrays import Bytes, Ints

_LIST = 7  # a tag only while decoding
_FLOAT64_PRECISION = FLOAT_PRECISION[64]


@native(inline=True, borrows=True)
def _big_endian(data: Bytes, at: int, size: int) -> int:
    value = 0
    for byte in data[at : at + size]:
        value = value << 8 | byte
    return value


@native(borrows=True)
def _read(data: Bytes, at: int) -> tuple[int, int, int]:
    """(head, payload, next position) of one item. The payload of a list or of OTHER counts the items inside."""
    code, at = int(np.int64(data[at])), at + 1
    if code < 0x80 or code >= 0xE0:
        return INTEGER, code if code < 0x80 else code - 0x100, at
    if code < 0xA0:
        return (OTHER, 2 * (code & 0xF), at) if code < 0x90 else (_LIST, code & 0xF, at)
    if code < 0xC0:
        return TEXT | (code & 0x1F) << TAG_BITS, address(data) + at, at + (code & 0x1F)
    if code <= 0xC3:
        return NULL if code == 0xC0 else BOOLEAN, code & 1, at
    if code <= 0xC6 or 0xD9 <= code <= 0xDB:  # bytes, text
        size = 1 << code - (0xC4 if code <= 0xC6 else 0xD9)
        length = _big_endian(data, at, size)
        return TEXT | length << TAG_BITS, address(data) + at + size, at + size + length
    if code <= 0xC9:  # extensions, such as timestamps
        size = 1 << code - 0xC7
        return OTHER, 0, at + size + 1 + _big_endian(data, at, size)
    if code <= 0xCB:  # msgspec writes no float32
        return FLOAT | _FLOAT64_PRECISION << TAG_BITS, _big_endian(data, at, 8), at + 8
    if code <= 0xD3:
        size = 1 << (code & 3)
        value, unused = _big_endian(data, at, size), 64 - 8 * size
        return (UNSIGNED, value, at + size) if code <= 0xCF else (INTEGER, value << unused >> unused, at + size)
    if code == 0xD7 and data[at] < _FLOAT64_PRECISION:  # see `mark_rounded`
        return FLOAT | int(np.int64(data[at])) << TAG_BITS, _big_endian(data, at + 1, 8), at + 9
    if code <= 0xD8:
        return OTHER, 0, at + 1 + (1 << code - 0xD4)
    size = 2 << (code & 1)
    count = _big_endian(data, at, size)
    return (_LIST, count, at + size) if code <= 0xDD else (OTHER, 2 * count, at + size)


@native(borrows=True)
def _skip(data: Bytes, at: int, items: int) -> int:
    while items:
        head, payload, at = _read(data, at)
        items += (payload if head in (_LIST, OTHER) else 0) - 1
    return at


@native(readonly("uint8"), numba.int64, hold_gil=True)
def decode(data: Bytes, slots: int) -> tuple[Ints, Ints]:
    """Cells and bounds from a list of lists of slots. The bounds come back empty unless there are `slots` slots."""
    cells, bounds = np.empty((slots + 16, 2), np.int64), np.zeros(slots + 1, np.int64)
    _, groups, at = _read(data, 0)
    count = slot = 0
    for _ in range(groups):
        head, members, at = _read(data, at)
        if head != _LIST or slot + members > slots:
            return cells, bounds[:0]
        for _ in range(members):
            head, items, inside = _read(data, at)
            items, at = (items, inside) if head == _LIST else (1, at)
            if count + items > len(cells):
                cells = np.concatenate((cells, np.empty((max(items, len(cells)), 2), np.int64)))
            for _ in range(items):
                head, payload, at = _read(data, at)
                if head in (_LIST, OTHER):
                    head, at = OTHER, _skip(data, at, payload)
                cells[count, 0], cells[count, 1] = head, payload
                count += 1
            slot += 1
            bounds[slot] = count
    return cells[:count], bounds if slot == slots else bounds[:0]


def cells_from_python(groups: Sequence[Sequence[Any]], names: Sequence[str], by_row: bool, first_row: int = 0) -> Cells:
    """The slots of equally long lists, in order: a list for each of the named columns, or for each row."""
    if not by_row and groups and len(groups) * len(groups[0]) > SLOTS_AT_ONCE:
        return join(
            [
                cells_from_python([column[at : at + SLOTS_AT_ONCE]], [name], False, at)
                for name, column in zip(names, groups, strict=True)
                for at in range(0, len(column), SLOTS_AT_ONCE)
            ]
        )
    try:
        data = np.frombuffer(pack(groups), np.uint8)
    except PACKING_ERRORS as error:
        raise _unreadable(groups, names, by_row, first_row, error) from None
    cells, bounds = decode(data, len(groups) * len(groups[0]) if groups else 0)
    if not len(bounds):
        raise InvalidInput("the columns changed while they were being read")
    return Cells(cells, bounds, data)


def _unreadable(
    groups: Sequence[Sequence[Any]], names: Sequence[str], by_row: bool, first_row: int, cause: Exception
) -> InvalidInput:
    for outer, group in enumerate(groups):
        for inner, value in enumerate(group):
            try:
                pack(value)
            except PACKING_ERRORS as error:
                row, column = (outer, inner) if by_row else (inner, outer)
                return InvalidInput(f"column {names[column]!r}, row {first_row + row}: {why_unpackable(value, error)}")
    return InvalidInput(f"cannot read the columns: {cause}")
