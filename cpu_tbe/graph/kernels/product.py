"""Every product, in floats or in integers: out[row, column] = start + the sum of a[row, term] * b[term, column].

Columns lie across vectors, in panels. A row that runs alone has a layer's weights as `b`. A block has its rows across
the lanes of `b`, and the same packed weights as `a`. Each sum takes its terms in order, whichever it is.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from llvmlite import ir

from cpu_tbe.codegen.integer_products import add_byte_products, add_word_products
from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I32, I64, Emitter, Value, zeros
from cpu_tbe.graph.ir.arithmetic import Format
from cpu_tbe.graph.kernels.base import (
    FLOAT,
    LANES,
    LINE,
    loop_arguments,
    outer_loops,
    read,
    read_arguments,
    store_first,
)
from cpu_tbe.graph.kernels.quantize import WORDS

_ROWS_IN_L2 = 128  # that meet each panel before the next is read
_UNROLLED = 4


def tile_shape(target: Target, rows: int, columns: int, both_vary: bool, format: Format) -> tuple[int, int]:
    """The rows and the vectors whose sums stay in registers, for a product of at most that size."""
    each = LANES // target.lanes
    if both_vary:
        height = min(rows, 3 if target.registers == 16 else 5)
        return height, min(8 if height == 1 else 4, max(1, columns // target.lanes))
    if rows <= 2:
        return rows, min(max(8 // rows, each), -(-columns // LANES) * each)
    vectors = max(each, min(3 * (target.lanes == LANES), -(-columns // LANES)))
    if format == "int16" and target.registers == 16:  # each product needs a register before it is added
        return 8 // vectors, vectors
    if format == "int8":  # which takes two words of each side at once
        return min(8, (target.registers - 4 - 2 * vectors) // vectors) or 1, vectors
    return min(LANES, (target.registers - 2 - vectors) // vectors, 8 if vectors > 1 else LANES), vectors


@dataclass(frozen=True)
class Multiply:
    """Rows come in bands of 16, and columns in panels. A stride that is a field is not an argument."""

    height: int
    vectors: int
    format: Format
    weights_are_rows: bool
    both_vary: bool  # whether `a` has lanes too. A panel is then one vector
    whole_bands: bool
    whole_tiles: bool  # of columns
    a_row: int | None
    a_term: int | None
    b_term: int | None
    depth: int

    def arguments(self) -> list[str]:
        names = ["rows", "columns", "terms", "pass", "relu", "start is splat", "a band", "b panel"]
        names += [f"{name} {what}" for name in ("out", "start") for what in ("row", "panel")]
        fixed = {"a row": self.a_row, "a term": self.a_term, "b term": self.b_term}
        return [*names, *(name for name in fixed if fixed[name] is None), *loop_arguments(self.depth, _OPERANDS)]

    def emit(self, e: Emitter, table: Value, frame: Value) -> None:
        fixed = {"a row": self.a_row, "a term": self.a_term, "b term": self.b_term}
        given = {name: I64(size) for name, size in fixed.items() if size is not None}
        _Emitting(e, self, given | read_arguments(e, self, table, frame)).all()


_OPERANDS = ("a", "b", "out", "start")


def _band_heights(height: int) -> list[int]:
    """Of the fewest tiles that make a band, as evenly as can be."""
    count = -(-LANES // height)
    return sorted({LANES // count, -(-LANES // count)})


class _Emitting:
    def __init__(self, e: Emitter, kernel: Multiply, given: dict[str, Value]) -> None:
        self.e, self.kernel, self.given, self.lanes = e, kernel, given, e.target.lanes
        self.panel = self.lanes if kernel.both_vary else LANES
        self.is_integer = kernel.format != "fp32"

    def all(self) -> None:
        e, b, kernel, given = self.e, self.e.ir, self.kernel, self.given
        # At least one pass, so that an empty sum still gives its start.
        passes = e.call("llvm.smax.i64", I64, [given["terms"], I64(1)])
        with (
            outer_loops(e, given, kernel.depth, {name: given[name] for name in _OPERANDS}) as self.at,
            e.loop(0, given["rows"], _ROWS_IN_L2) as top,
            e.loop(0, passes, given["pass"]) as self.first,
        ):
            self.terms = e.minimum(given["pass"], b.sub(given["terms"], self.first))
            bottom = e.minimum(given["rows"], e.offset(top, _ROWS_IN_L2))
            with e.loop(0, given["columns"], kernel.vectors * self.lanes) as self.column:
                self.columns = b.sub(given["columns"], self.column)
                count = b.udiv(e.offset(self.columns, self.lanes - 1), I64(self.lanes))
                widths = [kernel.vectors] if kernel.whole_tiles else list(range(1, kernel.vectors + 1))
                self._choose(count, widths, lambda vectors: self._rows(top, bottom, vectors))

    def _choose(self, number: Value, choices: list[int], emit: Callable[[int], None]) -> None:
        """The last choice also takes any other number."""
        b = self.e.ir
        blocks, done = [b.append_basic_block() for _ in choices], b.append_basic_block()
        switch = b.switch(number, blocks[-1])
        for choice, block in zip(choices, blocks, strict=True):
            if block is not blocks[-1]:
                switch.add_case(I64(choice), block)
            b.position_at_end(block)
            emit(choice)
            b.branch(done)
        b.position_at_end(done)

    @contextmanager
    def _tiles(self, top: Value, bottom: Value) -> Iterator[tuple[Value, Value]]:
        """Each tile's first row and its height."""
        e, b, most = self.e, self.e.ir, self.kernel.height
        heights = [-(-left // -(-left // most)) for left in range(1, LANES + 1)]
        row, body, done = e.variable(top), b.append_basic_block(), b.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        first = b.load(row)
        left = b.sub(e.minimum(bottom, e.offset(b.or_(first, I64(LANES - 1)), 1)), first)
        packed = sum((height - 1) << 4 * at for at, height in enumerate(heights))
        height = e.offset(b.and_(b.lshr(I64(packed), b.shl(e.offset(left, -1), I64(2))), I64(15)), 1)
        yield first, height
        b.store(following := b.add(first, height), row)
        b.cbranch(b.icmp_signed("<", following, bottom), body, done)
        b.position_at_end(done)

    def _rows(self, top: Value, bottom: Value, vectors: int) -> None:
        usual = _band_heights(self.kernel.height)
        with self._tiles(top, bottom) as (row, height):
            heights = usual if self.kernel.whole_bands else list(range(1, self.kernel.height + 1))
            self._choose(height, heights, lambda rows: self._tile(row, rows, vectors, rows >= usual[0]))

    def _across(self, name: str, base: Value, vectors: int) -> list[Value]:
        """The addresses of a tile's vectors. A tile starts a panel."""
        e, stride = self.e, self.given[f"{name} panel"]
        first = e.offset(base, e.ir.udiv(self.column, I64(self.panel)), stride)
        places = (divmod(vector * self.lanes, self.panel) for vector in range(vectors))
        return [e.offset(e.offset(first, panel, stride), lane * FLOAT) for panel, lane in places]

    def _grid(self, name: str, row: Value, rows: int, vectors: int) -> list[Value]:
        e, stride = self.e, self.given[f"{name} row"]
        firsts = self._across(name, e.offset(self.at[name], row, stride), vectors)
        return [e.offset(first, down, stride) for down in range(rows) for first in firsts]

    def _so_far(self, row: Value, rows: int, vectors: int) -> list[Value]:
        """Slots that hold the start, or what the passes before have summed."""
        e, b, given = self.e, self.e.ir, self.given
        slots, is_first = (
            [e.variable(zeros(self.lanes)) for _ in range(rows * vectors)],
            b.icmp_signed("==", self.first, I64(0)),
        )
        for what in ("row", "panel"):
            given[f"either {what}"] = b.select(is_first, given[f"start {what}"], given[f"out {what}"])
        self.at["either"] = b.select(is_first, self.at["start"], self.at["out"])
        with b.if_else(b.and_(is_first, b.icmp_signed("!=", given["start is splat"], I64(0)))) as (splat, whole):
            with splat:
                for at, address in enumerate(self._grid("start", row, rows, vectors)):
                    lane = at % vectors * self.lanes % self.panel
                    b.store(read(e, e.offset(address, -lane * FLOAT), self.lanes, False), slots[at])
            with whole:
                for slot, address in zip(slots, self._grid("either", row, rows, vectors), strict=True):
                    b.store(e.load(address, F32, self.lanes), slot)
        return slots

    def _tile(self, row: Value, rows: int, vectors: int, is_usual: bool) -> None:
        e, b, kernel, given = self.e, self.e.ir, self.kernel, self.given
        first = self.first
        if self.is_integer:  # each of whose passes is followed by its two scales
            first = e.offset(first, b.udiv(first, I64(WORDS[kernel.format])), 2)
        band = e.offset(self.at["a"], b.udiv(row, I64(LANES)), given["a band"])
        a = e.offset(e.offset(band, b.and_(row, I64(LANES - 1)), given["a row"]), first, given["a term"])
        # As few pointers as reach every row and every vector with what an address can add by itself.
        reach = rows if kernel.a_row else 3
        pointers = [e.offset(a, down, given["a row"]) for down in range(0, rows, reach)]
        count, each = len(pointers), self.panel // self.lanes
        pointers += self._across("b", e.offset(self.at["b"], first, given["b term"]), vectors)[::each]
        strides = [given["a term"]] * count + [given["b term"]] * (len(pointers) - count)

        def sides(at: list[Value], term: int, element: ir.Type) -> tuple[Callable[[int], Value], ...]:
            at = [e.offset(pointer, term, stride) for pointer, stride in zip(at, strides, strict=True)]
            columns = [
                e.offset(at[count + vector // each], vector % each * self.lanes * FLOAT) for vector in range(vectors)
            ]

            def of_row(down: int) -> Value:
                address = e.offset(at[down // reach], down % reach, given["a row"])
                return read(e, address, self.lanes, kernel.both_vary, element)

            return cache(of_row), cache(lambda vector: e.load(columns[vector], element, self.lanes))

        nothing = ir.Constant(ir.VectorType(I32, self.lanes), None)
        sums = (
            [e.variable(nothing) for _ in range(rows * vectors)]
            if self.is_integer
            else self._so_far(row, rows, vectors)
        )
        step, slots = 2 if kernel.format == "int8" else 1, [e.variable(pointer) for pointer in pointers]

        ahead = self._ahead(row, first)
        # The shorter side stays in registers while the other passes by.
        order = sorted(
            itertools.product(range(rows), range(vectors)), key=lambda at: at[kernel.both_vary and rows < vectors]
        )

        def add(terms: int) -> None:
            at = [e.opaque(b.load(slot)) for slot in slots]
            for term in range(0, terms, step):
                loaded = [sides(at, term + more, I32 if self.is_integer else F32) for more in range(step)]
                for down, vector in order:
                    xs, ys = [of_row(down) for of_row, _ in loaded], [across(vector) for _, across in loaded]
                    total = self._added(b.load(slot := sums[down * vectors + vector]), xs, ys)
                    b.store(e.opaque(total) if self.is_integer else total, slot)
            if terms == _UNROLLED and kernel.height > 2 and not kernel.both_vary:
                e.prefetch(b.add(at[0] if kernel.weights_are_rows else at[count], ahead), far=True)
            for slot, pointer, stride in zip(slots, at, strides, strict=True):
                b.store(e.offset(pointer, terms, stride), slot)

        unrolled = I64(0)
        if is_usual and None not in (kernel.a_term, kernel.b_term) and vectors == kernel.vectors:
            with e.loop(0, unrolled := b.and_(self.terms, I64(-_UNROLLED)), _UNROLLED):
                add(_UNROLLED)
        with e.loop(unrolled, self.terms, step):
            add(step)
        if self.is_integer:
            scales, lows = (sides(pointers, WORDS[kernel.format] + more, F32) for more in (0, 1))
            whole, sums = sums, self._so_far(row, rows, vectors)
            for at, slot in enumerate(sums):
                pair = scales[0](at // vectors), scales[1](at % vectors)
                of_weights, of_inputs = pair if kernel.weights_are_rows else pair[::-1]
                total, scaled = b.load(slot), b.fmul(b.sitofp(b.load(whole[at]), of_weights.type), of_weights)
                if kernel.format == "int8":
                    total = e.multiply_add(lows[0](at // vectors), lows[1](at % vectors), total)
                b.store(e.multiply_add(scaled, of_inputs, total), slot)
        self._store(sums, row, rows, vectors)

    def _ahead(self, row: Value, first: Value) -> Value:
        """From the weights in use to those that come next. Each tile asks for another of every four lines."""
        e, b, given = self.e, self.e.ir, self.given
        turn = b.udiv(e.offset(row, 1), I64(min(self.kernel.height, LANES // 3)))
        if not self.kernel.weights_are_rows:
            return e.offset(given["b panel"], b.and_(turn, I64(3)), LINE)
        is_last = b.icmp_signed(">=", b.add(self.first, self.terms), given["terms"])
        next_rows = e.offset(b.mul(given["a band"], I64(_ROWS_IN_L2 // LANES)), first, -LINE)
        turn = e.offset(turn, b.udiv(self.column, I64(LANES)), 3)
        return e.offset(b.select(is_last, next_rows, b.mul(given["pass"], I64(LINE))), b.and_(turn, I64(3)), LINE)

    def _added(self, total: Value, xs: list[Value], ys: list[Value]) -> Value:
        if self.kernel.format == "int8":
            return add_byte_products(self.e, total, *((ys, xs) if self.kernel.weights_are_rows else (xs, ys)))
        return (
            add_word_products(self.e, total, xs[0], ys[0])
            if self.is_integer
            else self.e.multiply_add(xs[0], ys[0], total)
        )

    def _store(self, sums: list[Value], row: Value, rows: int, vectors: int) -> None:
        e, b, given = self.e, self.e.ir, self.given
        is_last = b.icmp_signed(">=", b.add(self.first, self.terms), given["terms"])
        with b.if_then(b.and_(is_last, b.icmp_signed("!=", given["relu"], I64(0)))):
            for slot in sums:
                b.store(e.at_least(b.load(slot), zeros(self.lanes)), slot)
        places = list(zip(self._grid("out", row, rows, vectors), sums, strict=True))
        left = e.offset(self.columns, (1 - vectors) * self.lanes)
        if self.kernel.whole_tiles or self.kernel.weights_are_rows:
            for address, slot in places:
                e.store(address, b.load(slot))
            for address, slot in places[vectors - 1 :: vectors]:  # spare lanes hold numbers, never what was there
                for spare in range(-vectors % (self.panel // self.lanes)):
                    e.store(e.offset(address, spare + 1, self.lanes * FLOAT), b.load(slot))
            return
        for at, (address, slot) in enumerate(places):
            if (at + 1) % vectors:
                e.store(address, b.load(slot))
            else:
                store_first(e, address, b.load(slot), left)
