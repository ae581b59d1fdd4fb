"""A quick upper bound on dot products with integer rows, from queries that are rounded to bytes.

A row whose bound is below a query's floor cannot be among its best, so only a few rows need their real scores.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.integer_products import LARGEST_SUM, add_byte_products
from cpu_tbe.codegen.intrinsics import address, store_uint8
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I8, I32, I64, Emitter, Value, constant_like
from cpu_tbe.formats import Format
from cpu_tbe.kernels.similarity import (
    along_a_row,
    columns_of,
    fold,
    group_header,
    has_one_header,
    listed_groups,
    store_hits,
    sum_of,
    widened,
)
from cpu_tbe.system.arrays import CACHE_LINE, Floats, Ints

_STEP, _CENTER, _SLACK, _SUM = range(4)  # the floats after a query's bytes
_BYTES_AHEAD = 8192  # of consecutive rows; `Target.bytes_ahead` is for scattered ones


def can_screen(format: Format, dim: int, target: Target) -> bool:
    return has_one_header(format, dim) and target.byte_products is not None


@native()
def round_queries(queries: Floats, columns: Ints, bits: int) -> Floats:
    """Each query's bytes in the order of `columns`, then a vector that starts with its four floats."""
    size, middle = columns.size, ((1 << bits) - 1) / 2
    rounded, exact = np.zeros((len(queries), (size + columns.shape[1]) // 4), np.float32), np.empty(size, np.float64)
    for query in range(len(queries)):
        for at, column in enumerate(columns.flat):
            exact[at] = queries[query, column] if column >= 0 else 0
        largest = center = slack = 0.0
        for at in range(0, size, 2):
            largest = max(largest, abs(exact[at]) + abs(exact[at + 1]))
        step = np.float32(max(largest / (LARGEST_SUM - 1.01), 1e-30))
        for at in range(size):
            code = np.rint(exact[at] / step)
            store_uint8(address(rounded[query]) + at, int(code))
            center += exact[at] - code * step
            # A row's codes are within `middle` of it. The second term covers float32's rounding, in both scores.
            slack += abs(exact[at] - code * step) + abs(exact[at]) * (size + 16) * 2.0**-22
        floats = rounded[query, size // 4 :]
        floats[_STEP], floats[_CENTER], floats[_SLACK] = step, middle * center, middle * slack * 1.001
        floats[_SUM] = sum_of(queries[query])
    return rounded


def _consecutive_groups(e: Emitter, size: int, start: Value, count: Value) -> Iterator[tuple[Value, list[Value]]]:
    """As `listed_groups`, but nothing is prefetched yet."""
    with e.loop(0, count, e.target.lanes) as first:
        group = e.offset(start, first, size)
        yield first, [e.offset(group, row * size) for row in range(e.target.lanes)]


@dataclass(frozen=True)
class Screening:
    format: Format
    dim: int
    listed: bool  # or else `rows` is the address of the first row itself, and `count` fills whole vectors

    def emit(
        self, e: Emitter, rows: Value, count: Value, queries: Value, query_count: Value, floors: Value, hits: Value
    ) -> None:
        """As `Similarity`, but gives only hits, and a few too many."""
        query_bytes = columns_of(self.format, self.dim, 4 * e.target.lanes).size + 4 * e.target.lanes
        groups = listed_groups if self.listed else _consecutive_groups
        for first, starts in groups(e, self.format.row_bytes(self.dim), rows, count):
            header = group_header(e, self.format, starts)
            if not self.listed:  # the first query prefetches for all
                store_hits(e, self._bounds(e, starts, header, queries, prefetch=True), floors, hits, I64(0), first)
            with e.loop(0 if self.listed else 1, query_count) as number:
                bounds = self._bounds(e, starts, header, e.offset(queries, number, query_bytes), prefetch=False)
                store_hits(e, bounds, floors, hits, number, first)

    def _bounds(
        self, e: Emitter, starts: Sequence[Value], header: tuple[Value, Value], query: Value, prefetch: bool
    ) -> Value:
        b, lanes, (scales, biases) = e.ir, e.target.lanes, header
        floats = e.offset(query, columns_of(self.format, self.dim, 4 * lanes).size)
        step, center, slack, total = (
            e.splat(e.load(e.offset(floats, 4 * at), F32), lanes) for at in (_STEP, _CENTER, _SLACK, _SUM)
        )
        products = b.sitofp(self._products(e, starts, query, prefetch), step.type)
        slack = e.call(f"llvm.copysign.v{lanes}f32", step.type, [slack, scales])
        return e.multiply_add(e.multiply_add(products, step, b.fadd(center, slack)), scales, b.fmul(total, biases))

    def _products(self, e: Emitter, starts: Sequence[Value], query: Value, prefetch: bool) -> Value:
        """Prefetches as many bytes as it loads, as it goes: a burst of prefetches would stall the arithmetic."""
        b, lanes = e.ir, e.target.lanes
        sums = [e.variable(ir.Constant(ir.VectorType(I32, lanes), None)) for _ in starts]
        ahead, headers = e.offset(starts[0], _BYTES_AHEAD), lanes * self.format.header_bytes
        if prefetch:
            e.prefetch_span(e.offset(ahead, -headers), headers, CACHE_LINE)
        for vector, unit, units, _ in along_a_row(e, self.format, self.dim, 4 * lanes):
            for row, (start, slot) in enumerate(zip(starts, sums, strict=True)):
                if prefetch and row * units % CACHE_LINE < units:
                    e.prefetch(e.offset(e.offset(ahead, unit, lanes), row * units))
                for plane, codes in enumerate(self._codes(e, e.offset(start, unit), units)):
                    weights = e.load(e.offset(query, e.offset(vector, plane), 4 * lanes), I32, lanes)
                    b.store(add_byte_products(e, b.load(slot), [codes], [weights]), slot)
        return fold(e, [*map(b.load, sums)], b.add)

    def _codes(self, e: Emitter, at: Value, units: int) -> Iterator[Value]:
        b, lanes, bits = e.ir, e.target.lanes, self.format.bits
        loaded = widened(e, e.load(e.offset(at, self.format.header_bytes), I8, units), 4 * lanes)
        words = b.bitcast(loaded, ir.VectorType(I32, lanes))
        for shift in range(0, 8, bits):
            yield b.and_(b.lshr(words, constant_like(words, shift)), constant_like(words, 0x01010101 * (2**bits - 1)))
