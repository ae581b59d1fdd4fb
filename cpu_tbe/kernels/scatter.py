"""Copying whole rows: into tables for updates, and between outputs for shared bags."""

import numba

from cpu_tbe.arrays import CACHE_LINE, Bytes, Ints
from cpu_tbe.codegen.intrinsics import address, copy_bytes, load_int64, prefetch_for_write
from cpu_tbe.codegen.jit import native, readonly, writable

TABLE, SIZE, ROWS, SOURCE, COUNT = range(5)  # a scatter job: addresses, row bytes and the number of rows
_BYTES_AHEAD = 4096


@native(readonly("int64", 2))
def scatter(jobs: Ints) -> None:
    """Write every job's rows in order, so the last of a repeated row number wins. Numbers must be in range.

    All tables go in one call, which no signal handler or KeyboardInterrupt can cut short.
    """
    for job in jobs:
        table, size, rows, source, count = job[TABLE], job[SIZE], job[ROWS], job[SOURCE], job[COUNT]
        ahead = max(1, _BYTES_AHEAD // (size + CACHE_LINE))
        for at in range(count):
            later = table + load_int64(rows + 8 * min(at + ahead, count - 1)) * size
            for line in range(later & -CACHE_LINE, later + size, CACHE_LINE):
                prefetch_for_write(line)
            copy_bytes(table + load_int64(rows + 8 * at) * size, source + at * size, size)


@native(readonly("uint8", 2), readonly("int64"), writable("uint8", 2), numba.int64)
def expand(pooled: Bytes, picks: Ints, out: Bytes, column: int) -> None:
    """Copy row `picks[i]` of `pooled` into row i of `out`, from byte `column` on. Picks must be in range."""
    size = pooled.shape[1]
    for row in range(len(picks)):
        copy_bytes(address(out) + row * out.shape[1] + column, address(pooled) + picks[row] * size, size)
