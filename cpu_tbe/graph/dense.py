"""Kernels for dense layers. Each works on `rows` samples that lie `stride` bytes apart in a network's scratch.

Every output is summed in one fixed order, whatever tile it falls in, so a score never depends on its batch.
"""

import math
from dataclasses import dataclass

import numpy as np

from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I64, Emitter, Value, cover, lanes_of, zeros
from cpu_tbe.system.arrays import Floats
from cpu_tbe.system.memory import allocate

TILE_ROWS = 6
SUMS_FOR_ONE_ROW = 8  # enough independent sums to hide a multiply-add's latency
_FLOAT = 4
DOTS_AT_ONCE = 8
_UNROLLED_INPUTS = 4  # of a layer
_UNROLLED_COLUMNS = 64  # of a dot product


@dataclass(frozen=True)
class Linear:
    """out = x W^T + bias, then ReLU if asked. Weights are packed in panels of adjacent outputs, bias first."""

    inputs: int
    outputs: int
    relu: bool

    def _panel_width(self, target: Target) -> int:
        vectors = min(4, (target.registers - 1) // (TILE_ROWS + 1))  # sums, a row of weights and one input
        return min(vectors, math.ceil(self.outputs / target.lanes)) * target.lanes

    def pack(self, weight: Floats, bias: Floats, target: Target) -> Floats:
        """From PyTorch's [outputs, inputs] to [panels, 1 + inputs, panel width], which is read front to back."""
        width = self._panel_width(target)
        padded = np.zeros((math.ceil(self.outputs / width) * width, 1 + self.inputs), np.float32)
        padded[: self.outputs, 0], padded[: self.outputs, 1:] = bias, weight
        packed = allocate(padded.nbytes).view(np.float32).reshape(-1, 1 + self.inputs, width)
        packed[:] = padded.reshape(-1, width, 1 + self.inputs).transpose(0, 2, 1)
        return packed

    def emit(self, e: Emitter, rows: Value, stride: Value, out: Value, x: Value, _: Value, packed: Value) -> None:
        width = self._panel_width(e.target)
        with e.ir.if_else(e.ir.icmp_signed(">=", rows, I64(TILE_ROWS))) as (many, few):
            with many:
                self._sweep(e, rows, stride, out, x, packed, TILE_ROWS, width)
            with few:
                self._sweep(e, rows, stride, out, x, packed, 1, max(width, SUMS_FOR_ONE_ROW * e.target.lanes))

    def _sweep(
        self, e: Emitter, rows: Value, stride: Value, out: Value, x: Value, packed: Value, height: int, width: int
    ) -> None:
        """Columns on the outside, so that their weights stay in the L1 cache for all the rows."""

        def down(column: Value, columns: int) -> None:
            panels = e.offset(packed, column, (1 + self.inputs) * _FLOAT)
            with e.loop(0, rows, height) as row:
                first = e.call("llvm.smin.i64", I64, [row, e.offset(rows, -height)])  # the last tile may overlap
                starts = [e.ir.mul(e.offset(first, step), stride) for step in range(height)]
                outs = [e.offset(e.offset(out, start), column, _FLOAT) for start in starts]
                self._tile(e, [e.offset(x, start) for start in starts], outs, panels, columns)

        e.in_steps(self.outputs, width, down)

    def _tile(self, e: Emitter, xs: list[Value], outs: list[Value], panels: Value, columns: int) -> None:
        b, lanes, width = e.ir, e.target.lanes, self._panel_width(e.target)
        starts = range(0, columns, lanes)
        biases = [e.offset(panels, at // width * width * (1 + self.inputs) + at % width, _FLOAT) for at in starts]
        sums = [[e.variable(e.load(bias, F32, lanes)) for bias in biases] for _ in xs]

        def add_input(index: Value) -> None:
            weights = [e.load(e.offset(bias, e.offset(index, 1), width * _FLOAT), F32, lanes) for bias in biases]
            for x, slots in zip(xs, sums, strict=True):
                value = e.splat(e.load(e.offset(x, index, _FLOAT), F32), lanes)
                for weight, slot in zip(weights, slots, strict=True):
                    b.store(e.multiply_add(value, weight, b.load(slot)), slot)

        def add_inputs(first: Value, count: int) -> None:
            for step in range(count):
                add_input(e.offset(first, step))

        e.in_steps(self.inputs, _UNROLLED_INPUTS, add_inputs)
        for out, slots in zip(outs, sums, strict=True):
            for start, slot in zip(starts, slots, strict=True):
                values = e.at_least(b.load(slot), zeros(lanes)) if self.relu else b.load(slot)
                e.store(e.offset(out, start, _FLOAT), e.take(values, range(min(lanes, columns - start))))


@dataclass(frozen=True)
class Copy:
    width: int

    def emit(self, e: Emitter, rows: Value, stride: Value, out: Value, x: Value, _y: Value, _z: Value) -> None:
        with e.loop(0, rows) as row:
            for column, lanes in cover(self.width, e.target.lanes):
                at = e.offset(I64(column * _FLOAT), row, stride)
                e.store(e.offset(out, at), e.load(e.offset(x, at), F32, lanes))


@dataclass(frozen=True)
class PairwiseDots:
    """DLRM's interaction: the dot product of each pair of `count` vectors, in the order (0,1), (0,2), ... (1,2).

    It works on DOTS_AT_ONCE pairs at a time, so it reads up to that many vectors past the last, which must be
    finite, and writes up to that many values past the end.
    """

    count: int
    dim: int

    def emit(self, e: Emitter, rows: Value, stride: Value, out: Value, x: Value, _y: Value, _z: Value) -> None:
        b, lanes, size = e.ir, min(e.target.lanes, DOTS_AT_ONCE), self.dim * _FLOAT
        with e.loop(0, rows) as row:
            vectors, cursor = e.offset(x, row, stride), e.variable(e.offset(out, row, stride))
            with e.loop(1, self.count) as first:
                left, pairs = e.offset(vectors, e.offset(first, -1), size), b.sub(I64(self.count), first)
                with e.loop(0, pairs, lanes) as pair:
                    dots = self._dots(e, left, e.offset(left, e.offset(pair, 1), size), lanes)
                    e.store(e.offset(b.load(cursor), pair, _FLOAT), dots)
                b.store(e.offset(b.load(cursor), pairs, _FLOAT), cursor)

    def _dots(self, e: Emitter, left: Value, rights: Value, lanes: int) -> Value:
        sums = [e.variable(zeros(lanes)) for _ in range(lanes)]

        def add_columns(column: Value, real: int) -> None:
            own = e.load(e.offset(left, column, _FLOAT), F32, lanes)
            own = e.shuffle(own, zeros(lanes), [lane if lane < real else lanes for lane in range(lanes)])
            for number, slot in enumerate(sums):
                other = e.load(e.offset(rights, e.offset(column, number * self.dim), _FLOAT), F32, lanes)
                e.ir.store(e.multiply_add(own, other, e.ir.load(slot)), slot)

        looped = self.dim // _UNROLLED_COLUMNS * _UNROLLED_COLUMNS if self.dim > _UNROLLED_COLUMNS else 0
        with e.loop(0, looped, _UNROLLED_COLUMNS) as first:
            for step in range(0, _UNROLLED_COLUMNS if looped else 0, lanes):
                add_columns(e.offset(first, step), lanes)
        for column in range(looped, self.dim, lanes):
            add_columns(I64(column), self.dim - column)
        return _totals(e, [e.ir.load(slot) for slot in sums])


def _totals(e: Emitter, vectors: list[Value]) -> Value:
    """Lane k of the result is the sum of vector k. Until the last step, shuffles stay within 128 bits.

    No step adds neighbouring lanes, which LLVM would do with the slow horizontal add.
    """
    lanes = lanes_of(vectors[0])

    def fold(left: Value, right: Value, low: list[int], distance: int) -> Value:
        return e.ir.fadd(e.shuffle(left, right, low), e.shuffle(left, right, [lane + distance for lane in low]))

    for pattern in ((0, lanes, 1, lanes + 1), (0, 1, lanes, lanes + 1)):
        low = [group + lane for group in range(0, lanes, 4) for lane in pattern]
        vectors = [fold(left, right, low, 2) for left, right in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0] if lanes == 4 else fold(vectors[0], vectors[1], [0, 1, 2, 3, 8, 9, 10, 11], 4)
