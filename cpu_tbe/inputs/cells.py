"""Cells: raw values from any source in one form that native code reads.

A cell is two int64s: a tag, with a length above its low byte, and a payload. A slot is one column of one row,
and holds a run of cells: one for a scalar, any number for a list.
"""

import ctypes
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from cpu_tbe.system.arrays import Ints

NULL = 0
INTEGER = 1
UNSIGNED = 2  # the payload is a uint64
FLOAT = 3  # the payload is a float64's bits; the length is the precision of its source, in bits
TEXT = 4  # the payload is an address
BOOLEAN = 5
OTHER = 6  # a mapping, a nested list, or anything else that no transform reads
TAG_BITS = 8
SLOTS_AT_ONCE = 16_384  # of Python values: they stay in cache, and other threads soon get the GIL
TAG_MASK = (1 << TAG_BITS) - 1
FLOAT_PRECISION = {16: 11, 32: 24, 64: 53}  # in bits, by width


class Cells(NamedTuple):
    cells: Ints  # [cells, 2]
    bounds: Ints  # slot s holds cells bounds[s] to bounds[s + 1]
    owners: Any  # of the memory that text cells point into


class CellColumns(NamedTuple):
    """Columns that a caller has already read as cells, which `Model.encode` takes too."""

    cells: Cells
    names: tuple[str, ...]
    rows: int
    by_row: bool  # the order of the slots; otherwise by column


def join(parts: Sequence[Cells]) -> Cells:
    """The slots of all the parts, in order."""
    if len(parts) == 1:
        return parts[0]
    starts = itertools.accumulate(len(part.cells) for part in parts)
    bounds = [part.bounds[1:] + start for part, start in zip(parts[1:], starts, strict=False)]
    cells = np.concatenate([part.cells for part in parts])
    return Cells(cells, np.concatenate([parts[0].bounds, *bounds]), [part.owners for part in parts])


def value_of(head: int, payload: int) -> object:
    """A cell as a Python value, for messages. Its owners must be alive."""
    tag = head & TAG_MASK
    if tag == TEXT:
        return ctypes.string_at(payload, min(head >> TAG_BITS, 200)).decode(errors="replace")
    if tag == FLOAT:
        return struct.unpack("d", struct.pack("q", payload))[0]
    return {INTEGER: payload, UNSIGNED: payload % 2**64, BOOLEAN: bool(payload)}.get(tag)


def mark_rounded(values: Any, precision: int) -> Any:
    """Wraps each float that is too large for its source type to tell neighbouring integers apart: it is no id."""
    if isinstance(values, float) and 1 << precision <= abs(values) < math.inf:
        return msgspec.msgpack.Ext(precision, struct.pack(">d", values))
    if isinstance(values, list) and values and not isinstance(values[0], int):
        return [mark_rounded(value, precision) for value in values]
    return values


def rounded_value(marked: msgspec.msgpack.Ext) -> float:
    return float(struct.unpack(">d", marked.data)[0])
