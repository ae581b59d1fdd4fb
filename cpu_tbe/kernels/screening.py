"""A quick upper bound on dot products or cosines with integer rows, from queries that are rounded to bytes.

A row whose bound is below a query's floor cannot be among its best, so only a few rows need their real scores.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.integer_products import LARGEST_SUM, add_byte_products
from cpu_tbe.codegen.intrinsics import address, store_uint8
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I8, I32, I64, Emitter, Value, constant_like, lanes_of, shaped_like
from cpu_tbe.formats import Format
from cpu_tbe.kernels.similarity import (
    BLOCK,
    along_a_row,
    columns_of,
    fold,
    group_header,
    has_one_header,
    listed_group,
    store_hits,
    sum_of,
    widened,
)
from cpu_tbe.system.arrays import CACHE_LINE, Array, Floats, Ints

_STEP, _CENTER, _SLACK, _SUM = range(4)  # the floats after a query's bytes
STREAMS = 4  # rows that are not listed come from each of these in turn, as memory gives several faster than one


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


def _streamed_group(e: Emitter, size: int, start: Value, apart: Value, first: Value) -> list[Value]:
    """The addresses of a vector's worth of rows, in a block whose streams are so many rows `apart`."""
    group = e.offset(start, e.ir.udiv(first, I64(STREAMS)), size)
    return [e.offset(group, e.offset(I64(at // STREAMS), apart, at % STREAMS), size) for at in range(e.target.lanes)]


def _add_distances(e: Emitter, left: Value, right: Value) -> Value:
    """In each even 32-bit lane, the sum of the distances between eight pairs of bytes. Odd lanes are 0."""
    if (lanes := lanes_of(left)) > 8:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        low, high = (_add_distances(e, e.take(left, half), e.take(right, half)) for half in halves)
        return e.shuffle(low, high, range(lanes))
    pair = [e.ir.bitcast(words, ir.VectorType(I8, 32)) for words in (left, right)]
    return e.ir.bitcast(e.call("llvm.x86.avx2.psad.bw", ir.VectorType(I64, 4), pair), left.type)


def _size(e: Emitter, values: Value) -> Value:
    return e.call(f"llvm.fabs.v{lanes_of(values)}f32", values.type, [values])


@dataclass(frozen=True)
class Screening:
    format: Format
    dim: int
    cosine: bool
    listed: (
        bool  # or else `rows` is the address of the first row itself, and `count` says how far apart the streams are
    )

    def emit(
        self, e: Emitter, rows: Value, count: Value, queries: Value, query_count: Value, floors: Value, hits: Value
    ) -> None:
        """As `Similarity`, but gives only hits, and a few too many."""
        b, lanes, size = e.ir, e.target.lanes, self.format.row_bytes(self.dim)
        query_bytes = columns_of(self.format, self.dim, 4 * lanes).size + 4 * lanes
        stop, zeros = count if self.listed else I64(BLOCK), e.opaque(e.stack_bytes(4 * lanes))

        def group(first: Value, prefetch: bool) -> list[Value]:
            if self.listed:
                return listed_group(e, size, rows, first, prefetch)
            return _streamed_group(e, size, rows, count, first)

        def look_ahead(first: Value) -> list[Value]:
            """A header takes a long chain of steps, which this starts a group early."""
            scales, biases = group_header(e, self.format, group(first, prefetch=False))
            return [scales, biases, *self._zeros(e, scales, biases)] if self.cosine else [scales, biases]

        slots = [*map(e.variable, look_ahead(I64(0)))]
        with e.loop(0, stop, lanes) as first:
            scales, biases, *zero = map(b.load, slots)
            if self.cosine:
                e.store(zeros, zero[0])
            starts, later = group(first, prefetch=True), e.offset(first, lanes)
            later = b.select(b.icmp_signed("<", later, stop), later, first)
            for slot, value in zip(slots, look_ahead(later), strict=True):
                b.store(value, slot)
            products, *sizes = self._sums(e, starts, queries, zeros if self.cosine else None, not self.listed)
            factors = self._inverse_lengths(e, sizes[0], scales, zero[1]) if self.cosine else None
            store_hits(e, self._bounds(e, products, (scales, biases), factors, queries), floors, hits, I64(0), first)
            with e.loop(1, query_count) as number:
                query = e.offset(queries, number, query_bytes)
                (products,) = self._sums(e, starts, query, None, prefetch=False)
                store_hits(e, self._bounds(e, products, (scales, biases), factors, query), floors, hits, number, first)

    def _zeros(self, e: Emitter, scales: Value, biases: Value) -> tuple[Value, Value]:
        """Among codes stretched to fill a byte: the nearest to zero, four times, and how far beyond them zero is."""
        b, number = e.ir, partial(constant_like, scales)
        zero = b.fdiv(b.fmul(biases, number(-256 / 2**self.format.bits)), scales)
        inside = b.select(b.fcmp_ordered(">", zero, number(0)), zero, number(0))
        inside = b.select(b.fcmp_ordered("<", inside, number(255)), inside, number(255))
        nearest = b.fptosi(b.fadd(inside, number(0.5)), shaped_like(zero, I32))
        return b.mul(nearest, constant_like(nearest, 0x01010101)), _size(e, b.fsub(zero, inside))

    def _inverse_lengths(self, e: Emitter, distances: Value, scales: Value, beyond: Value) -> Value:
        """Too large, by a quarter or so, or else not finite.

        A length is at least the sum of the values' sizes over the root of their number. Those sizes are the codes'
        `distances` from the code for zero, which one instruction adds up.
        """
        b, number = e.ir, partial(constant_like, scales)
        sizes = e.multiply_add(b.fsub(beyond, number(0.501)), number(self.dim), b.sitofp(distances, scales.type))
        rounding = 1 + (self.dim + 16) * 2.0**-22  # float32's, here and in the real length
        root = number(self.dim**0.5 * 256 / 2**self.format.bits * rounding)
        return b.fdiv(root, b.fmul(e.at_least(sizes, number(0)), _size(e, scales)))

    def _bounds(self, e: Emitter, products: Value, header: tuple[Value, Value], factors: Value, query: Value) -> Value:
        b, lanes, (scales, biases) = e.ir, e.target.lanes, header
        floats = e.offset(query, columns_of(self.format, self.dim, 4 * lanes).size)
        step, center, slack, total = (
            e.splat(e.load(e.offset(floats, 4 * at), F32), lanes) for at in (_STEP, _CENTER, _SLACK, _SUM)
        )
        slack = e.call(f"llvm.copysign.v{lanes}f32", step.type, [slack, scales])
        bounds = e.multiply_add(b.sitofp(products, step.type), step, b.fadd(center, slack))
        bounds = e.multiply_add(bounds, scales, b.fmul(total, biases))
        return b.fmul(e.at_least(bounds, constant_like(bounds, 0)), factors) if self.cosine else bounds

    def _sums(self, e: Emitter, starts: Sequence[Value], query: Value, zeros: Value, prefetch: bool) -> list[Value]:
        """The rows' products with a query, and with the address of their `zeros`, their distances from those.

        It prefetches as it goes, and reads each stream in order: anything else is slower from memory.
        """
        b, lanes, folded = e.ir, e.target.lanes, []
        used = columns_of(self.format, self.dim, 4 * lanes) >= 0
        for first in range(0, lanes, STREAMS):
            rows = range(first, first + STREAMS)
            sums = [{row: e.variable(ir.VectorType(I32, lanes)(None)) for row in rows} for _ in range(1 + bool(zeros))]
            for vector, unit, units, known in along_a_row(e, self.format, self.dim, 4 * lanes):
                for row in rows:
                    if prefetch and (known is None or known // self.format.per_unit * 4 * lanes % CACHE_LINE == 0):
                        e.prefetch(e.offset(e.offset(starts[row], unit), e.target.bytes_ahead // 2 // STREAMS))
                    for plane, codes in enumerate(self._codes(e, e.offset(starts[row], unit), units)):
                        weights = e.load(e.offset(query, e.offset(vector, plane), 4 * lanes), I32, lanes)
                        total = add_byte_products(e, b.load(sums[0][row]), [codes], [weights])
                        b.store(e.opaque(total, in_order=True) if prefetch and row == rows[-1] else total, sums[0][row])
                        if zeros:
                            counted = np.full(4 * lanes, True) if known is None else used[known + plane]
                            more = self._distances(e, codes, e.load(e.offset(zeros, row, 4), I32), counted)
                            b.store(b.add(b.load(sums[1][row]), more), sums[1][row])
            folded.append([fold(e, [*map(b.load, slots.values())], b.add) for slots in sums])
        return [fold(e, parts, b.add, STREAMS) for parts in zip(*folded, strict=True)]

    def _distances(self, e: Emitter, codes: Value, zero: Value, counted: Array) -> Value:
        mask = codes.type((counted * np.int8(-1)).view(np.int32).tolist())
        stretched = e.ir.shl(codes, constant_like(codes, 8 - self.format.bits))
        return _add_distances(e, e.ir.and_(stretched, mask), e.ir.and_(e.splat(zero, e.target.lanes), mask))

    def _codes(self, e: Emitter, at: Value, units: int) -> Iterator[Value]:
        b, lanes, bits = e.ir, e.target.lanes, self.format.bits
        loaded = widened(e, e.load(e.offset(at, self.format.header_bytes), I8, units), 4 * lanes)
        words = b.bitcast(loaded, ir.VectorType(I32, lanes))
        for shift in range(0, 8, bits):
            yield b.and_(b.lshr(words, constant_like(words, shift)), constant_like(words, 0x01010101 * (2**bits - 1)))
