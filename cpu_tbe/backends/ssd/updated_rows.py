"""A table's updated rows: a bitmap of all, and a ring of the latest. One process writes, and any may read.

The writer never touches a cache. It lists each row in a ring once the row is in the overlay, and every cache
drops the rows listed since it last looked. One that has fallen a whole ring behind drops everything.
"""

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, fence_acquire, fence_full, load_acquire, store_release
from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.system.arrays import CACHE_LINE, Array, Bytes, Ints

RING_ROWS = 1 << 20
_CLAIMED, _LISTED, _FAILED = range(3)  # the first two count rows, and differ only while the ring is written


@native(writable("int64"), writable("uint32"), writable("uint8"), readonly("int64"))
def _record(counters: Ints, ring: Array, updated: Bytes, rows: Ints) -> None:
    first = counters[_LISTED]
    store_release(address(counters) + 8 * _CLAIMED, first + len(rows))
    fence_full()
    for at in range(len(rows)):
        updated[rows[at] >> 3] |= 1 << (rows[at] & 7)
        ring[(first + at) % len(ring)] = rows[at]
    store_release(address(counters) + 8 * _LISTED, first + len(rows))


@native(writable("int64"), writable("uint32"), numba.int64, hold_gil=True)
def _since(counters: Ints, ring: Array, position: int) -> tuple[int, Ints, bool]:
    listed = load_acquire(address(counters) + 8 * _LISTED)
    rows = np.empty(listed - position if listed - position <= len(ring) else 0, np.int64)
    for at in range(len(rows)):
        rows[at] = ring[(position + at) % len(ring)]
    fence_acquire()
    return listed, rows, load_acquire(address(counters) + 8 * _CLAIMED) - position <= len(ring)


class UpdatedRows:
    def __init__(self, zeros: Bytes) -> None:
        """`zeros` is `size(rows)` bytes of zeroed memory."""
        self._counters = zeros[:CACHE_LINE].view(np.int64)
        self._ring = zeros[CACHE_LINE : CACHE_LINE + 4 * RING_ROWS].view(np.uint32)
        self._updated = zeros[CACHE_LINE + 4 * RING_ROWS :]
        warm(_record, _since)

    @staticmethod
    def size(rows: int) -> int:
        return CACHE_LINE * (2 + rows // (8 * CACHE_LINE)) + 4 * RING_ROWS

    def record(self, rows: Ints) -> None:
        _record(self._counters, self._ring, self._updated, rows)

    def since(self, position: int) -> tuple[int, Ints | None]:
        """The position now, and the rows updated since the given one, or None if they are no longer known."""
        now, rows, known = _since(self._counters, self._ring, position)
        return now, rows if known else None

    def in_overlay(self, rows: Ints) -> Array:
        marked: Array = self._updated[rows >> 3] >> (rows & 7) & 1 == 1
        return marked

    @property
    def failure(self) -> int:
        """The error number of a write that left the overlay incomplete, or 0."""
        return int(self._counters[_FAILED])

    @failure.setter
    def failure(self, code: int) -> None:
        self._counters[_FAILED] = code
