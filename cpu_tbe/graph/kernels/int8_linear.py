"""Layers in 8-bit integers, a block of inputs at a time.

Each sample's block is scaled to 0..255 by its own range, so a result does not depend on its batch. Each output's
weights have a scale that keeps any 16-bit sum of four products from saturating. So AVX2, VNNI and plain arithmetic
all get the same integers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numba
import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.byte_products import LARGEST_SUM, add_byte_products
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import F32, I8, I32, I64, Emitter, Value, constant_like, shaped_like, zeros
from cpu_tbe.graph.kernels.base import BLOCK, FLOAT, LINE, KernelCall, Memory, Packing, entry, read
from cpu_tbe.graph.steps import INT8_BLOCK, Linear
from cpu_tbe.system.arrays import Array, Floats

_STEP = 8  # inputs: two words of four bytes, whose products share 16-bit sums
_TOP = 255
_ROUNDER = 2.0**23  # adding it leaves a small number's nearest integer in the low bits


@native(inline=True, borrows=True)
def _largest_sum(values: Array) -> float:
    """Of the positive, or of the negative, weights that meet in one 16-bit sum."""
    largest = 0.0
    for first in range(0, len(values), _STEP):
        for pair in (first, first + 2):
            above = below = 0.0
            for at in (pair, pair + 1, pair + 4, pair + 5):
                above, below = above + max(values[at], 0.0), below - min(values[at], 0.0)
            largest = max(largest, above, below)
    return largest


@native(readonly("float32", 2), numba.int64, writable("float32"))
def pack_int8(weights: Floats, width: int, packed: Floats) -> None:
    """From [inputs, outputs] to panels of words of four codes, each followed by its scales and its sums of weights."""
    inputs, outputs = weights.shape
    words, codes = (inputs + _STEP - 1) // _STEP * 2, packed.view(np.int8)
    column, rounded = np.zeros(4 * words), np.zeros(4 * words)
    for output in range(outputs):
        first = output // width * width
        panel, start = min(width, outputs - first), first * (words + 2) + output - first
        for at in range(inputs):
            column[at] = weights[at, output]
        scale = np.float32(_largest_sum(column) / (LARGEST_SUM - 2.01))  # rounding adds at most 2
        for at in range(len(column)):
            rounded[at] = np.rint(column[at] / scale) if scale > 1e-37 else 0.0
            codes[4 * (start + at // 4 * panel) + at % 4] = np.int8(rounded[at])
        packed[start + words * panel] = scale
        packed[start + (words + 1) * panel] = rounded.sum() * scale


def packed_floats(inputs: int, outputs: int) -> int:
    return (-(-inputs // _STEP) * 2 + 2) * outputs


def _vector_lanes(target: Target) -> int:
    return 8 if target.byte_products == "avx2" else target.lanes


def _panel_width(target: Target, wide: bool) -> int:
    lanes = _vector_lanes(target)
    return min(12, (target.registers - 8) * lanes // BLOCK) if wide else 8 * lanes


@dataclass(frozen=True)
class Int8Layer:
    """The table is as `Layer`'s, with each row's inputs filled up to whole steps by repeating the last."""

    wide: bool
    whole_panels: bool
    last_panel: int
    initial_in_lanes: bool
    relu: bool

    def emit(
        self, e: Emitter, shared: Value, samples: Value, table: Value, rows: Value, inputs: Value, weights: Value
    ) -> None:
        b, width, panels = e.ir, _panel_width(e.target, self.wide), entry(e, table)
        codes, words = e.stack_bytes(INT8_BLOCK * BLOCK), b.lshr(inputs, I64(2))
        with e.loop(0, rows) as row:
            entries = e.offset(e.offset(table, 4), b.mul(row, e.offset(inputs, 2)), 4)
            out, initial = (
                e.offset(samples, entry(e, entries)),
                e.offset(samples if self.initial_in_lanes else shared, entry(e, entries, 1)),
            )
            ends = self._quantize(e, samples, e.offset(entries, 8), inputs, codes)

            def tile(
                panel: Value, outputs: int, out: Value = out, initial: Value = initial, ends: tuple[Value, Value] = ends
            ) -> None:
                packed = e.offset(weights, b.mul(panel, e.offset(words, 2)), width * FLOAT)
                initial = e.offset(initial, panel, width * (LINE if self.initial_in_lanes else FLOAT))
                self._tile(
                    e,
                    codes,
                    words,
                    packed,
                    ends,
                    initial,
                    e.offset(out, panel, width * (LINE if self.wide else FLOAT)),
                    outputs,
                )

            if self.whole_panels:
                with e.loop(0, panels) as panel:
                    tile(panel, width)
            if self.last_panel:
                tile(panels, self.last_panel)

    def _quantize(self, e: Emitter, samples: Value, xs: Value, inputs: Value, codes: Value) -> tuple[Value, Value]:
        """Stores the codes. Returns each sample's step between them (NaN if an input is not finite) and its minimum."""
        b, lanes = e.ir, BLOCK if self.wide else _STEP

        def load(index: Value) -> Value:
            if self.wide:
                return e.load(e.offset(samples, entry(e, xs, index)), F32, BLOCK)
            vector = zeros(lanes)
            for lane in range(lanes):
                vector = b.insert_element(
                    vector, e.load(e.offset(samples, entry(e, xs, e.offset(index, lane))), F32), I32(lane)
                )
            return vector

        def combine(state: Sequence[Value], low: Value, high: Value, poison: Value) -> list[Value]:
            lower, higher = b.fcmp_ordered("<", low, state[0]), b.fcmp_ordered(">", high, state[1])
            return [b.select(lower, low, state[0]), b.select(higher, high, state[1]), b.or_(state[2], poison)]

        slots = [
            e.variable(zeros(lanes)),
            e.variable(zeros(lanes)),
            e.variable(ir.Constant(ir.VectorType(I32, lanes), None)),
        ]
        with e.loop(0, inputs, 1 if self.wide else _STEP) as index:
            x = load(index)
            for slot, value in zip(
                slots, combine([*map(b.load, slots)], x, x, b.bitcast(b.fsub(x, x), shaped_like(x, I32))), strict=True
            ):
                b.store(value, slot)
        state = [*map(b.load, slots)]
        for distance in () if self.wide else (4, 2, 1):
            state = combine(state, *(e.take(value, [lane ^ distance for lane in range(lanes)]) for value in state))
        low, spread = state[0], b.fsub(state[1], state[0])
        is_flat = b.fcmp_ordered("<", spread, constant_like(low, 1e-35))
        factor = b.select(is_flat, zeros(lanes), b.fdiv(constant_like(low, _TOP), spread))

        def code(index: Value) -> Value:
            shifted = b.fadd(b.fmul(b.fsub(load(index), low), factor), constant_like(low, _ROUNDER))
            return b.bitcast(shifted, shaped_like(low, I32))

        with e.loop(0, inputs, 4 if self.wide else _STEP) as index:
            if self.wide:
                word = b.and_(first := code(index), constant_like(first, _TOP))
                for byte in (1, 2, 3):  # the float's exponent is shifted out, or else masked
                    bits = code(e.offset(index, byte))
                    word = b.or_(word, b.shl(b.and_(bits, constant_like(bits, _TOP)), constant_like(bits, 8 * byte)))
                e.store(e.offset(codes, index, BLOCK), word)
            else:
                e.store(e.offset(codes, index), b.trunc(code(index), shaped_like(low, I8)))
        return b.fadd(b.fdiv(spread, constant_like(low, _TOP)), b.bitcast(state[2], low.type)), low

    def _tile(
        self,
        e: Emitter,
        codes: Value,
        words: Value,
        weights: Value,
        ends: tuple[Value, Value],
        initial: Value,
        out: Value,
        outputs: int,
    ) -> None:
        b, lanes = e.ir, _vector_lanes(e.target)
        parts = range(0, BLOCK, lanes) if self.wide else range(1)  # of the samples
        starts = range(0, outputs, 1 if self.wide else lanes)
        panel = starts[-1] + starts.step
        sums = {
            (start, part): e.variable(ir.Constant(ir.VectorType(I32, lanes), None))
            for start in starts
            for part in parts
        }

        def word(address: Value, whole: bool) -> Value:
            return e.load(address, I32, lanes) if whole else e.splat(e.load(address, I32), lanes)

        with e.loop(0, words, 2) as first:
            pair = [e.offset(first, step) for step in (0, 1)]
            xs = {
                part: [word(e.offset(e.offset(codes, at, LINE if self.wide else 4), part, 4), self.wide) for at in pair]
                for part in parts
            }
            for start in starts:
                loaded = [word(e.offset(e.offset(weights, at, panel * 4), start, 4), not self.wide) for at in pair]
                for part in parts:
                    b.store(add_byte_products(e, b.load(sums[start, part]), xs[part], loaded), sums[start, part])
        for (start, part), slot in sums.items():
            step, low = (e.take(end, range(part, part + lanes) if self.wide else [0] * lanes) for end in ends)
            scale, total = (
                read(e, e.offset(e.offset(weights, e.offset(words, at), panel * 4), start, 4), lanes, not self.wide)
                for at in (0, 1)
            )
            at = e.offset(initial, start * BLOCK + part if self.initial_in_lanes else start, FLOAT)
            values = e.multiply_add(low, total, read(e, at, lanes, self.initial_in_lanes or not self.wide))
            values = e.multiply_add(b.fmul(b.sitofp(b.load(slot), values.type), scale), step, values)
            values = e.at_least(values, zeros(lanes)) if self.relu else values
            kept = values if self.wide else e.take(values, range(min(lanes, outputs - start)))
            e.store(e.offset(out, start * BLOCK + part if self.wide else start, FLOAT), kept)


def lower_int8(step: Linear, memory: Memory, target: Target) -> list[KernelCall]:
    (rows, inputs), width = step.x.shape, _panel_width(target, memory.wide)
    panels, rest = divmod(step.out.shape[1], width)
    calls, initial = [], step.initial
    for first in range(0, inputs, INT8_BLOCK):
        part = np.arange(first, min(first + INT8_BLOCK, inputs))
        kernel = Int8Layer(
            memory.wide, panels > 0, rest, memory.in_lanes(initial), step.relu and part[-1] == inputs - 1
        )
        filled = np.pad(part, (0, -len(part) % _STEP), "edge")
        entries = memory.offsets(np.hstack([step.out[:, :1], initial[:, :1], step.x[:, filled]]))
        multiple = 1 if memory.wide else _vector_lanes(target)
        packing = Packing(step.weight_rows[part], step.weight_columns, step.scale, width, multiple, int8=True)
        calls.append(KernelCall(kernel, [[panels], entries], rows, len(filled), packing))
        initial = step.out
    return calls
