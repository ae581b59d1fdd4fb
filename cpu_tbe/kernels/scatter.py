"""Copying whole rows: into tables for updates, and between outputs for shared bags."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numba
import numpy as np

from cpu_tbe.codegen.array_objects import data_of
from cpu_tbe.codegen.intrinsics import address, call, copy_bytes
from cpu_tbe.codegen.jit import compile_kernel, native, readonly, warm, writable
from cpu_tbe.codegen.vectors import I8, I64, Emitter, Value, cover
from cpu_tbe.system.arrays import CACHE_LINE, Bytes, Ints

JOB_WORDS = 5  # a flat list is quicker to build than a matrix
_UNROLLED_BYTES = 256


@dataclass(frozen=True)
class Scatter:
    """Copies `count` rows of `size` bytes from `source` to the places in `table` that `rows` (int64) names."""

    size: int

    def emit(self, e: Emitter, table: Value, rows: Value, source: Value, count: Value) -> None:
        def place(at: Value) -> Value:
            return e.offset(table, e.load(e.offset(rows, at, 8), I64), self.size)

        ahead, last = max(1, e.target.bytes_ahead // 2 // (self.size + CACHE_LINE)), e.offset(count, -1)
        with e.loop(0, count) as at:
            later = place(e.minimum(e.offset(at, ahead), last))
            self._copy(e, place(at), e.offset(source, at, self.size), later)

    def _copy(self, e: Emitter, to: Value, source: Value, later: Value) -> None:
        def part(first: Value, size: int) -> None:
            e.prefetch_span(e.offset(later, first), size, self.size, write=True)
            for start, width in cover(size, 4 * e.target.lanes):
                at = e.offset(first, start)
                e.store(e.offset(to, at), e.load(e.offset(source, at), I8, width))

        e.in_steps(self.size, _UNROLLED_BYTES, part)


@cache
def _kernel(size: int) -> int:
    warm(scatter)
    return compile_kernel(Scatter(size))


def warm_scatter(row_sizes: Iterable[int]) -> None:
    warm(scatter)
    for size in row_sizes:
        _kernel(size)


def scatter_jobs(writes: Iterable[tuple[Bytes, Ints, Bytes]]) -> Ints:
    """What `scatter` takes, from (a table's rows, row numbers, new rows). It compiles, so call it outside any lock.

    The caller keeps the arrays, which are contiguous, and vouches that the numbers are in range.
    """
    jobs: list[int] = []
    for table, rows, source in writes:
        jobs += _kernel(table.shape[1]), id(table), id(rows), id(source), len(rows)
    return np.array(jobs, np.int64)


@native(readonly("int64"))
def scatter(jobs: Ints) -> None:
    """Write every job's rows in order, so the last of a repeated row number wins.

    All tables go in one call, which no signal handler or KeyboardInterrupt can cut short.
    """
    for at in range(0, len(jobs), JOB_WORDS):
        call(jobs[at], (data_of(jobs[at + 1]), data_of(jobs[at + 2]), data_of(jobs[at + 3]), jobs[at + 4]))


@native(readonly("uint8", 2), readonly("int64"), writable("uint8", 2), numba.int64)
def expand(pooled: Bytes, picks: Ints, out: Bytes, column: int) -> None:
    """Copy row `picks[i]` of `pooled` into row i of `out`, from byte `column` on. Picks must be in range."""
    size = pooled.shape[1]
    for row in range(len(picks)):
        copy_bytes(address(out) + row * out.shape[1] + column, address(pooled) + picks[row] * size, size)
