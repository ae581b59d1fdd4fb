"""A set-associative LRU cache of rows. A row may sit in any way of one set. The caller holds a lock."""

import numba
import numpy as np
from llvmlite import ir
from numba.cpython.unsafe.numbers import trailing_zeros

from cpu_tbe.backends.ssd.settings import TAGS_AT_ONCE, Geometry
from cpu_tbe.codegen.intrinsics import address, copy_bytes, operation, prefetch
from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.codegen.vectors import I32, I64, Emitter, Value
from cpu_tbe.embedding.stored_table import ZERO_ROW
from cpu_tbe.system.arrays import CACHE_LINE, Array, Bytes, Ints, address_of
from cpu_tbe.system.memory import allocate_zeros

# Each set has its tags, a row number plus one or 0 when empty, then the number of the batch that last used each.
_TAGS, _USED = range(2)
_PROBES_AHEAD = 16
_SETS = writable("uint32", 3)


def _emit_matches(e: Emitter, tags: Value, tag: Value) -> Value:
    equal = e.ir.icmp_unsigned("==", e.load(tags, I32, TAGS_AT_ONCE), e.splat(e.ir.trunc(tag, I32), TAGS_AT_ONCE))
    return e.ir.zext(e.ir.bitcast(equal, ir.IntType(TAGS_AT_ONCE)), I64)


_matches = operation(numba.int64(numba.int64, numba.int64), _emit_matches)  # a bit for each tag


@native(inline=True)
def _set_of(row: int, sets: int) -> int:
    """Multiplicative hashing, mixed so that rows at any regular stride spread over the sets."""
    mixed = np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return int(np.int64((mixed >> np.uint64(32)) * np.uint64(sets) >> np.uint64(32)))


@native(inline=True, borrows=True)
def _way_of(sets: Array, index: int, row: int) -> int:
    """The way of set `index` that holds the row, or -1. It does not branch on the way, which is unpredictable."""
    tags, width = address(sets) + index * sets.strides[0], sets.shape[2]
    for first in range(0, width, 64):
        found = 0
        for way in range(0, min(64, width - first), TAGS_AT_ONCE):
            found |= _matches(tags + 4 * (first + way), row + 1) << way
        if found:
            return int(first + trailing_zeros(found))
    return -1


@native(_SETS, *[numba.int64] * 5, readonly("int64"), writable("int64"), borrows=True)
def _probe(sets: Array, ways: int, data: int, size: int, zero_row: int, now: int, rows: Ints, found: Ints) -> int:
    missed = 0
    for at in range(len(rows)):
        later = address(sets) + _set_of(rows[min(at + _PROBES_AHEAD, len(rows) - 1)], len(sets)) * sets.strides[0]
        for line in range(later, later + sets.strides[0], CACHE_LINE):
            prefetch(line)
        if rows[at] < 0:
            found[at] = zero_row
            continue
        index = _set_of(rows[at], len(sets))
        way = _way_of(sets, index, rows[at])
        if way < 0:
            found[at] = 0
            missed += 1
        else:
            found[at] = data + (index * ways + way) * size
            sets[index, _USED, way] = now
    return missed


@native(_SETS, *[numba.int64] * 3, readonly("int64"), readonly("uint8", 2), borrows=True)
def _insert(sets: Array, ways: int, data: int, now: int, rows: Ints, packed: Bytes) -> int:
    evicted, size = 0, packed.shape[1]
    for at in range(len(rows)):
        index = _set_of(rows[at], len(sets))
        if _way_of(sets, index, rows[at]) >= 0:
            continue
        victim, oldest = -1, 0  # a way that this batch used has age 0, and is spared
        for way in range(ways):
            age = (now - np.int64(sets[index, _USED, way])) & 0xFFFFFFFF if sets[index, _TAGS, way] else 1 << 32
            if age > oldest:
                victim, oldest = way, int(age)
        if victim >= 0:
            evicted += int(sets[index, _TAGS, victim] != 0)
            sets[index, _TAGS, victim], sets[index, _USED, victim] = rows[at] + 1, now
            copy_bytes(data + (index * ways + victim) * size, address(packed) + at * size, size)
    return evicted


@native(_SETS, readonly("int64"), borrows=True)
def _drop(sets: Array, rows: Ints) -> None:
    for row in rows:
        index = _set_of(row, len(sets))
        way = _way_of(sets, index, row)
        if way >= 0:
            sets[index, _TAGS, way] = 0


class RowCache:
    def __init__(self, geometry: Geometry) -> None:
        self._ways, self._size, self._now = geometry.ways, geometry.row_bytes, 0
        shape = (geometry.sets, 2, geometry.padded_ways)
        self._sets = allocate_zeros(4 * int(np.prod(shape))).view(np.uint32).reshape(shape)
        self._rows = allocate_zeros(geometry.sets * geometry.ways * geometry.row_bytes)
        self._data, self._zero_row = address_of(self._rows), address_of(ZERO_ROW)
        warm(_probe, _insert, _drop)

    def next_batch(self) -> None:
        self._now += 1

    def probe(self, rows: Ints, found: Ints) -> int:
        """Fill `found` with each row's address, or 0, and count the misses. A negative row is the row of zeros."""
        return _probe(self._sets, self._ways, self._data, self._size, self._zero_row, self._now, rows, found)

    def insert(self, rows: Ints, packed: Bytes) -> int:
        """Cache the rows, but evict none that this batch uses. Returns the number of evictions."""
        return _insert(self._sets, self._ways, self._data, self._now, rows, packed)

    def drop(self, rows: Ints | None) -> None:
        """Invalidate these rows, or with None all."""
        if rows is None:
            self._sets[:, _TAGS] = 0
        elif len(rows):
            _drop(self._sets, rows)
