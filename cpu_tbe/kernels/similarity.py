"""Dot products or cosines of stored rows with queries, a vector's worth of rows at a time.

Each product is summed across the lanes of a vector, which are then folded in one order. So a score's bits depend on
neither the row's place nor the other queries.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I8, I16, I32, I64, Emitter, Value, constant_like, cover, lanes_of, zeros
from cpu_tbe.formats import Format
from cpu_tbe.system.arrays import CACHE_LINE, Floats, Ints

BLOCK = 256  # rows in one call
MOST_ROWS_AHEAD = 128  # that a kernel prefetches
_FLOAT = 4
_ROWS_AT_ONCE = 4
_UNROLLED = 16  # vectors of a row; a wider one takes a loop
_BYTES_AHEAD = 4096
_SQUARES = 1e-30, 1e36  # the squared lengths that float32 measures well
_RESCALINGS = 2.0**100, 2.0**-90  # which bring any shorter row but zeros, and any longer one, among those


class _Vector(NamedTuple):
    """Of one row's codes or values."""

    row: int  # in its group
    number: Value
    values: Value
    used: Sequence[bool] | None = None  # lanes, if some may be spare


_Header: TypeAlias = tuple[Value, Value] | None  # a group's scales and biases
_Walk: TypeAlias = Callable[[range], Iterator[_Vector]]  # along some rows of a group
_Term: TypeAlias = Callable[[_Vector], tuple[Value, Value]]  # two factors


def rows_ahead(row_bytes: int) -> int:
    return max(4, min(MOST_ROWS_AHEAD, _BYTES_AHEAD // row_bytes))


def queries_at_once(target: Target) -> int:
    """With several, their number must be a multiple of this."""
    return min(4, target.registers // (_ROWS_AT_ONCE + 1))


def columns_of(format: Format, dim: int, lanes: int) -> Ints:
    """[vectors, lanes]: the column that each lane of a row's vectors holds, or -1 for none or a repeat."""
    blocks, done = cover(format.units(dim), lanes), 0
    columns = np.full((len(blocks), format.per_unit, lanes), -1)
    for block, (first, width) in zip(columns, blocks, strict=True):
        units = np.arange(done, first + width)
        block[:, done - first : width] = units * format.per_unit + np.arange(format.per_unit)[:, None]
        done = first + width
    return np.where(columns < dim, columns, -1).reshape(-1, lanes)


@native(borrows=True)
def sum_of(query: Floats) -> np.float32:
    total = 0.0
    for value in query:
        total += value
    return np.float32(total)


@native()
def lay_out(queries: Floats, columns: Ints, step: int) -> Floats:
    """Each query in the order of `columns`, then a vector of its sum. Zeros bring them to a multiple of `step`."""
    laid_out = np.zeros((len(queries) + -len(queries) % step, columns.size + columns.shape[1]), np.float32)
    for query in range(len(queries)):
        total = sum_of(queries[query])
        for at, column in enumerate(columns.flat):
            laid_out[query, at] = queries[query, column] if column >= 0 else 0
        for at in range(columns.size, laid_out.shape[1]):
            laid_out[query, at] = total
    return laid_out


def fold(e: Emitter, sums: Sequence[Value], add: Callable[[Value, Value], Value], distance: int = 1) -> Value:
    """Halves the vectors until one is left. Starting from a vector for each lane, it holds each one's total."""
    if len(sums) == 1:
        return sums[0]
    lanes = lanes_of(sums[0])
    if distance < 4:  # as the shuffles that stay within 128 bits have it
        patterns = [(0, lanes, 1, lanes + 1), (2, lanes + 2, 3, lanes + 3)]
        patterns = patterns if distance == 1 else [(0, 1, lanes, lanes + 1), (2, 3, lanes + 2, lanes + 3)]
        picks = [[first + lane for first in range(0, lanes, 4) for lane in pattern] for pattern in patterns]
    else:
        picks = [[(i ^ swap) + (lanes if i & distance else 0) for i in range(lanes)] for swap in (0, distance)]
    pairs = zip(sums[::2], sums[1::2], strict=True)
    return fold(e, [add(*(e.shuffle(*pair, pick) for pick in picks)) for pair in pairs], add, 2 * distance)


def widened(e: Emitter, vector: Value, lanes: int) -> Value:
    """With zeros."""
    return e.shuffle(vector, ir.Constant(vector.type, None), [min(lane, lanes_of(vector)) for lane in range(lanes)])


def listed_group(e: Emitter, size: int, rows: Value, first: Value, prefetch: bool = True) -> list[Value]:
    """A vector's worth of the addresses at `rows`, of rows of `size` bytes."""
    listed = [e.offset(rows, e.offset(first, row), 8) for row in range(e.target.lanes)]
    for at in listed if prefetch else ():
        e.prefetch_span(e.load(e.offset(at, rows_ahead(size), 8), I64), min(size, 8 * CACHE_LINE), size)
    return [e.load(at, I64) for at in listed]


def has_one_header(format: Format, dim: int) -> bool:
    return format.scaled and format.block in (0, dim)


def _scale_and_bias(e: Emitter, format: Format, block: Value) -> tuple[Value, Value]:
    scale, pair = format.emit_header(e, block)
    return scale, e.ir.extract_element(pair, I32(1))


def group_header(e: Emitter, format: Format, rows: Sequence[Value]) -> tuple[Value, Value]:
    """The rows' scales, and their biases."""

    def joined(scalars: Sequence[Value]) -> Value:
        return reduce(
            lambda vector, at: e.ir.insert_element(vector, scalars[at], I32(at)), range(len(rows)), zeros(len(rows))
        )

    if format.block:
        scales, biases = zip(*(_scale_and_bias(e, format, row) for row in rows), strict=True)
        return joined(scales), joined(biases)
    both = e.from_half(e.ir.bitcast(joined([e.load(row, F32) for row in rows]), ir.VectorType(I16, 2 * len(rows))))
    return e.take(both, range(0, 2 * len(rows), 2)), e.take(both, range(1, 2 * len(rows), 2))


def along_a_row(e: Emitter, format: Format, dim: int, lanes: int) -> Iterator[tuple[Value, Value, int, int | None]]:
    """For each load: the number of its first vector, its first unit, its lanes, and that number again if it is known.

    Inside the loop that a wide row takes it is not, and no lane is spare.
    """
    blocks, planes = cover(format.units(dim), lanes), format.per_unit
    looped = len(blocks) - 1 if len(blocks) * planes > _UNROLLED else 0
    if looped:
        with e.loop(0, looped) as block:
            yield e.ir.mul(block, I64(planes)), e.ir.mul(block, I64(lanes)), lanes, None
    for number, (unit, units) in list(enumerate(blocks))[looped:]:
        yield I64(number * planes), I64(unit), units, number * planes


def store_hits(e: Emitter, scores: Value, floors: Value, hits: Value, query: Value, first: Value) -> None:
    b, lanes = e.ir, e.target.lanes
    floor = e.splat(e.load(e.offset(floors, query, _FLOAT), F32), lanes)
    hit = b.bitcast(b.fcmp_unordered(">=", _nan_unless_finite(e, scores), floor), ir.IntType(lanes))
    at = e.offset(hits, b.lshr(e.offset(first, query, BLOCK), I64(3)))
    if lanes < 8:  # two vectors share a byte
        shift = b.trunc(b.and_(first, I64(lanes)), I8)
        hit = b.or_(b.and_(e.load(at, I8), b.lshr(I8(0xF0), shift)), b.shl(b.zext(hit, I8), shift))
    e.store(at, hit)


@dataclass(frozen=True)
class Similarity:
    format: Format
    dim: int
    cosine: bool
    several: bool  # queries, which then share rows that are decoded once

    def emit(
        self,
        e: Emitter,
        rows: Value,
        count: Value,
        queries: Value,
        query_count: Value,
        floors: Value,
        scores: Value,
        hits: Value,
        decoded: Value,
    ) -> None:
        """Scores the `count` rows whose addresses are at `rows`, which must go on for whole vectors and `rows_ahead`.

        Each query has a BLOCK of `scores`, and as many bits of `hits`: those that reach its floor, or are not finite.
        `decoded` has room for a vector's worth of laid-out rows.
        """
        lanes = e.target.lanes
        vectors = len(columns_of(self.format, self.dim, lanes))

        def place(row: int, number: Value) -> Value:
            return e.offset(decoded, e.offset(I64(row), number, lanes), lanes * _FLOAT)

        def keeping(walk: _Walk, some: range) -> Iterator[_Vector]:
            for vector in walk(some):
                e.store(place(vector.row, vector.number), vector.values)
                yield vector

        def rescaled(first: Value, some: range) -> Iterator[_Vector]:
            """Each row times a factor that waits in place of its score, which changes no cosine."""
            # All is loaded again, or LLVM would keep the first pass's values for this one, and run out of registers.
            starts = listed_group(e, 0, rows, first, prefetch=False)
            for vector in self._walk(e, starts, some):
                factor = e.splat(e.load(e.offset(scores, e.offset(first, vector.row), _FLOAT), F32), lanes)
                yield vector._replace(values=e.ir.fmul(vector.values, factor))

        def from_decoded(some: range) -> Iterator[_Vector]:
            with e.loop(0, vectors) as number:  # unrolled, LLVM would mix the tiles and run out of registers
                yield from (_Vector(row, number, e.load(place(row, number), F32, lanes)) for row in some)

        def part(query: Value, number: Value | int) -> Value:
            return e.load(
                e.offset(e.offset(queries, query, (vectors + 1) * lanes * _FLOAT), number, lanes * _FLOAT), F32, lanes
            )

        def product(query: Value) -> _Term:
            return lambda vector: (vector.values, part(query, vector.number))

        def finish(query: Value, first: Value, score: Value, header: _Header, factors: list[Value]) -> None:
            if header:
                score = e.multiply_add(score, header[0], e.ir.fmul(part(query, vectors), header[1]))
            score = reduce(e.ir.fmul, factors, score)
            e.store(e.offset(scores, e.offset(first, query, BLOCK), _FLOAT), score)
            store_hits(e, score, floors, hits, query, first)

        def score_group(first: Value, header: _Header, walk: _Walk) -> list[Value]:
            """For cosines, returns the rows' squared lengths."""
            squares = [partial(_square, e, header)] * self.cosine
            if not self.several:
                score, *totals = _sums(e, walk, [product(I64(0)), *squares])
                finish(I64(0), first, score, header, [_inverse_length(e, total) for total in totals])
                return totals
            totals = _sums(e, partial(keeping, walk), squares)
            factors = [_inverse_length(e, total) for total in totals]
            with e.loop(0, query_count, queries_at_once(e.target)) as query:
                some = [e.offset(query, more) for more in range(queries_at_once(e.target))]
                for number, score in zip(some, _sums(e, from_decoded, [*map(product, some)]), strict=True):
                    finish(number, first, score, header, factors)
            return totals

        with e.loop(0, count, lanes) as first:
            starts = listed_group(e, self.format.row_bytes(self.dim), rows, first)
            header = group_header(e, self.format, starts) if has_one_header(self.format, self.dim) else None
            totals = score_group(first, header, partial(self._walk, e, starts))
            if self.cosine and not self.format.scaled:  # a scale has too few bits to take a length out of range
                for factors in _if_out_of_range(e, totals[0]):
                    e.store(e.offset(scores, first, _FLOAT), factors)
                    score_group(first, header, partial(rescaled, first))

    def _walk(self, e: Emitter, starts: Sequence[Value], rows: range) -> Iterator[_Vector]:
        format, lanes = self.format, e.target.lanes
        used = columns_of(format, self.dim, lanes) >= 0
        for number, unit, units, known in along_a_row(e, format, self.dim, lanes):
            for row in rows:
                at = e.offset(e.offset(starts[row], format.header_bytes), unit, format.unit_bytes)
                for plane, values in enumerate(format.emit_load(e, at, units)):
                    if format.block and self.dim > format.block:  # no one scale can wait for the row's end
                        block = e.ir.sub(at, e.ir.urem(unit, I64(format.units(format.block))))
                        values = e.multiply_add(values, *(e.splat(x, units) for x in _scale_and_bias(e, format, block)))
                    mask = None if known is None else used[known + plane].tolist()
                    yield _Vector(row, e.offset(number, plane), widened(e, values, lanes), mask)


def _sums(e: Emitter, walk: _Walk, terms: Sequence[_Term]) -> list[Value]:
    """For each term, a vector with each row's sum of it."""
    lanes, folded = e.target.lanes, []
    for first in range(0, lanes, _ROWS_AT_ONCE):
        rows = range(first, first + _ROWS_AT_ONCE)
        sums = [{row: e.variable(zeros(lanes)) for row in rows} for _ in terms]
        for vector in walk(rows):
            for term, slots in zip(terms, sums, strict=True):
                e.ir.store(e.multiply_add(*term(vector), e.ir.load(slots[vector.row])), slots[vector.row])
        folded.append([fold(e, [*map(e.ir.load, slots.values())], e.ir.fadd) for slots in sums])
    return [fold(e, parts, e.ir.fadd, _ROWS_AT_ONCE) for parts in zip(*folded, strict=True)]


def _if_out_of_range(e: Emitter, squares: Value) -> Iterator[Value]:
    """Inside a branch for groups with such a length, gives a factor for each row that brings its length in range."""
    short = e.ir.fcmp_ordered("<", squares, constant_like(squares, _SQUARES[0]))
    long = e.ir.fcmp_ordered(">", squares, constant_like(squares, _SQUARES[1]))
    mask = e.ir.bitcast(e.ir.or_(short, long), ir.IntType(e.target.lanes))
    with e.ir.if_then(e.ir.icmp_unsigned("!=", mask, mask.type(0)), likely=False):
        up, down, same = (constant_like(squares, factor) for factor in (*_RESCALINGS, 1))
        yield e.ir.select(short, up, e.ir.select(long, down, same))


def _square(e: Emitter, header: _Header, vector: _Vector) -> tuple[Value, Value]:
    values, lanes = vector.values, e.target.lanes
    if header:
        values = e.multiply_add(values, *(e.take(part, [vector.row] * lanes) for part in header))
    if vector.used:
        values = e.shuffle(values, zeros(lanes), [lane if used else lanes for lane, used in enumerate(vector.used)])
    return values, values


def _nan_unless_finite(e: Emitter, values: Value) -> Value:
    return e.multiply_add(values, zeros(lanes_of(values)), values)


def _inverse_length(e: Emitter, squares: Value) -> Value:
    """0 for a row of zeros."""
    lengths = e.call(f"llvm.sqrt.v{lanes_of(squares)}f32", squares.type, [squares])
    is_zero = e.ir.fcmp_ordered("==", squares, zeros(lanes_of(squares)))
    return e.ir.select(is_zero, zeros(lanes_of(squares)), e.ir.fdiv(constant_like(squares, 1), lengths))
