"""The two sides of an integer layer: blocks of 128 codes in 32-bit words, each block followed by two floats.

Each row's block is scaled by its own range, so a result does not depend on its batch, and no sum can overflow or
saturate, so every CPU gets the same integers.

- In int8, inputs go to 0..255. Their floats are the step between codes and the lowest input; the weights' are their
  step and their sum.
- In int16, each input is first multiplied by the size of its weights, so that a large input with small weights does not
  drown those beside it. Only the steps are used.
"""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.integer_products import LARGEST_SUM
from cpu_tbe.codegen.vector_math import intrinsic
from cpu_tbe.codegen.vectors import F32, I32, I64, Emitter, Value, constant_like, shaped_like, zeros
from cpu_tbe.graph.ir.arithmetic import QUANTIZED_BLOCK, Format
from cpu_tbe.graph.kernels.base import (
    FLOAT,
    LANES,
    LINE,
    first_lanes,
    loop_arguments,
    outer_loops,
    read,
    read_arguments,
)
from cpu_tbe.system.arrays import Floats

WORDS: dict[Format, int] = {"int8": QUANTIZED_BLOCK // 4, "int16": QUANTIZED_BLOCK // 2}
STEP = 8  # inputs are filled up to a multiple of this
_TOP: dict[Format, int] = {"int8": 255, "int16": 8191}
_ROUNDER = 1.5 * 2**23  # adding it leaves a small number's nearest integer in the low bits


def words_for(inputs: int, format: Format) -> int:
    return -(-inputs // STEP) * STEP * WORDS[format] // QUANTIZED_BLOCK


def entries_for(inputs: int, format: Format) -> int:
    """Words and floats."""
    return -(-inputs // QUANTIZED_BLOCK) * (WORDS[format] + 2)


def _damping(sizes: Floats) -> Floats:
    """For each output, what brings its largest weight down to the usual, so that a few large ones decide nothing."""
    usual = np.quantile(sizes[sizes > 0], 0.75, method="lower") if sizes.any() else 1
    return np.asarray(usual / np.maximum(sizes, usual), np.float32)


def input_sizes(weights: Floats) -> Floats:
    """For [..., inputs, outputs]: each input's, as a power of two, so that using it rounds nothing."""
    sizes, others = np.abs(weights), (*range(weights.ndim - 2), -1)
    sizes *= _damping(sizes.max(-2, keepdims=True))
    largest = sizes.max(others)
    return np.asarray(np.ldexp(np.float32(1), np.frexp(largest)[1].clip(-60, 60)) * (largest != 0), np.float32)


def int16_error(weights: Floats, bias: Floats) -> float:
    """The RMS error of a layer's outputs over their spread, if its inputs have a spread of 1 and stay within 4.

    The bias is taken to cancel an input's mean, which then decides the scale if it is larger.
    """
    sizes = input_sizes(weights).astype(np.float64)
    mean = np.abs(bias * _damping(np.abs(weights).max(-2))).max()
    peaks = np.maximum(4 * np.maximum.reduceat(sizes, range(0, len(sizes), QUANTIZED_BLOCK)), mean)
    steps = peaks.repeat(QUANTIZED_BLOCK)[: len(sizes)] / np.where(sizes, sizes, np.inf) / _TOP["int16"]
    noise, signal = np.moveaxis(np.stack([steps**2 / 12, np.ones_like(steps)]) @ np.square(weights, dtype="f8"), -2, 0)
    return float(np.sqrt(np.mean(noise[signal > 0] / signal[signal > 0]))) if signal.any() else 0.0


def quantized_weights(weights: Floats, format: Format) -> Floats:
    """From [..., inputs, outputs] to [..., entries, outputs]."""
    *lead, inputs, outputs = weights.shape
    if format == "int16":
        sizes = input_sizes(weights)
        weights = np.asarray(weights / np.where(sizes, sizes, 1)[:, None], np.float32)
    filled = np.pad(weights, [(0, 0)] * len(lead) + [(0, -inputs % QUANTIZED_BLOCK), (0, 0)])
    blocks = filled.reshape(-1, QUANTIZED_BLOCK, outputs)
    if format == "int8":  # the four weights that meet in one 16-bit sum, of which rounding adds at most 2
        sums = (
            np.maximum(side, 0).reshape(len(blocks), -1, 2, 2, 2, outputs).sum((2, 4)) for side in (blocks, -blocks)
        )
        steps = np.maximum(*sums).max((1, 2)) / np.float32(LARGEST_SUM - 2.01)
    else:
        sizes, most = np.abs(blocks), (2**31 - 1) // _TOP[format] - QUANTIZED_BLOCK
        steps = np.maximum(sizes.sum(1) / np.float32(most), sizes.max(1) / np.float32(2**15 - 2))
    codes = np.rint(blocks / np.where(steps > 1e-37, steps, np.inf)[:, None])
    words = codes.astype(format).reshape(len(blocks), WORDS[format], -1, outputs).swapaxes(2, 3).copy().view(np.float32)
    entries = np.concatenate([words[..., 0], steps[:, None], (codes.sum(1) * steps)[:, None]], 1, dtype=np.float32)
    return entries.reshape(*lead, -1, outputs)


@dataclass(frozen=True)
class Quantize:
    """A row alone has its inputs side by side. An input that is not finite makes its block's step NaN."""

    format: Format
    in_lanes: bool
    depth: int

    def arguments(self) -> list[str]:
        return ["inputs", "x term", "sizes", *loop_arguments(self.depth, ["x", "out"])]

    def emit(self, e: Emitter, table: Value, frame: Value) -> None:
        b, given, entry = e.ir, read_arguments(e, self, table, frame), LINE if self.in_lanes else FLOAT
        with (
            outer_loops(e, given, self.depth, {"x": given["x"], "out": given["out"]}) as at,
            e.loop(0, given["inputs"], QUANTIZED_BLOCK) as first,
        ):
            out = e.offset(at["out"], b.udiv(first, I64(QUANTIZED_BLOCK)), (WORDS[self.format] + 2) * entry)
            count = e.minimum(b.sub(given["inputs"], first), I64(QUANTIZED_BLOCK))
            x, sizes = e.offset(at["x"], first, given["x term"]), e.offset(given["sizes"], first, FLOAT)
            for more, value in enumerate(self._block(e, x, given["x term"], sizes, count, out)):
                kept = value if self.in_lanes else e.take(value, [0])
                e.store(e.offset(out, WORDS[self.format] + more, entry), kept)

    def _block(
        self, e: Emitter, x: Value, stride: Value, sizes: Value, count: Value, out: Value
    ) -> tuple[Value, Value]:
        """Stores the codes, and returns the two floats."""
        b, lanes, is_signed = e.ir, LANES if self.in_lanes else 2 * STEP, self.format == "int16"

        def load(index: Value) -> Value:
            """Past the end: in a block, the last input again, whose weights are zeros; and otherwise zeros."""
            index = e.minimum(index, e.offset(count, -1)) if self.in_lanes else index
            values = e.variable(e.load(e.offset(x, index, stride if self.in_lanes else FLOAT), F32, lanes))
            if is_signed:
                b.store(
                    b.fmul(b.load(values), read(e, e.offset(sizes, index, FLOAT), lanes, not self.in_lanes)), values
                )
            if not self.in_lanes:
                with b.if_then(b.icmp_signed("<", left := b.sub(count, index), I64(lanes)), likely=False):
                    b.store(b.select(first_lanes(e, left, lanes), b.load(values), zeros(lanes)), values)
            return b.load(values)

        def bits(values: Value) -> Value:
            return b.bitcast(values, shaped_like(values, I32))

        def larger(left: Value, right: Value) -> Value:
            return b.select(b.icmp_unsigned(">", left, right), left, right)

        # As unsigned integers, floats of one sign are in order, with infinity and NaN beyond all others.
        slots = [e.variable(bits(zeros(lanes))) for _ in range(1 if is_signed else 2)]
        with e.loop(0, count, 1 if self.in_lanes else lanes) as index:
            values = load(index)
            sides = (
                [intrinsic("fabs", e, values)]
                if is_signed
                else [e.at_least(y, zeros(lanes)) for y in (values, b.fneg(values))]
            )
            for slot, side in zip(slots, sides, strict=True):
                b.store(larger(b.load(slot), bits(side if is_signed else intrinsic("fabs", e, side))), slot)
        ends = [b.load(slot) for slot in slots]
        for distance in () if self.in_lanes else (8, 4, 2, 1):
            ends = [larger(end, e.take(end, [lane ^ distance for lane in range(lanes)])) for end in ends]
        high, *below = (b.bitcast(end, ir.VectorType(F32, lanes)) for end in ends)
        low, spread = (b.fneg(below[0]), b.fadd(high, below[0])) if below else (zeros(lanes), high)
        top, is_flat = constant_like(low, _TOP[self.format]), b.fcmp_ordered("<", spread, constant_like(low, 1e-33))
        factor = b.select(is_flat, zeros(lanes), b.fdiv(top, spread))

        def code(index: Value) -> Value:
            moved = load(index) if is_signed else b.fsub(load(index), low)
            return bits(b.fadd(b.fmul(moved, factor), constant_like(low, _ROUNDER)))  # unfused, as on any CPU

        width = 16 if is_signed else 8
        with e.loop(0, b.and_(e.offset(count, STEP - 1), I64(-STEP)), 32 // width if self.in_lanes else lanes) as index:
            if self.in_lanes:
                word = bits(zeros(lanes))
                for at in range(32 // width):  # the float's exponent is shifted out, or else masked
                    own = b.and_(code(e.offset(index, at)), constant_like(word, (1 << width) - 1))
                    word = b.or_(word, b.shl(own, constant_like(word, width * at)))
                e.store(e.offset(out, index, LINE * width // 32), word)
            else:
                e.store(e.offset(out, index, width // 8), b.trunc(code(index), shaped_like(low, ir.IntType(width))))
        return b.fadd(b.fdiv(spread, top), b.fsub(spread, spread)), low
