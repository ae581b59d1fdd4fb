"""The two passes that quantize rows, as kernels for one dim. A general loop spends most of a short row setting up."""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from cpu_tbe.codegen.vectors import F32, I8, I16, I32, I64, Emitter, Value, constant_like, lanes_of, shaped_like
from cpu_tbe.formats.base import HEADER_BYTES
from cpu_tbe.system.arrays import CACHE_LINE

_FLOAT = 4
_UNROLLED = 128  # values of a row
BYTES_AT_ONCE = 8192  # of floats, which stay in the L1 cache between the passes while the next are fetched


def _in_vectors(e: Emitter, dim: int, widest: int, body: Callable[[Value, int], None]) -> None:
    """Calls `body(column, width)` over a row. Widths are powers of two, except for a last one of 3."""

    def unrolled(first: Value, count: int) -> None:
        done = 0
        while rest := count - done:
            width = rest if rest < 4 else min(widest, 1 << rest.bit_length() - 1)
            body(e.offset(first, done), width)
            done += width

    e.in_steps(dim, _UNROLLED, unrolled)


def _in_float_order(e: Emitter, bits: Value) -> Value:
    """Maps a float's bits to an integer that sorts as the float does, with NaN outermost, and back again."""
    return e.ir.xor(bits, e.ir.lshr(e.ir.ashr(bits, constant_like(bits, 31)), constant_like(bits, 1)))


def _pick(e: Emitter, name: str, left: Value, right: Value) -> Value:
    return e.call(f"llvm.{name}.v{lanes_of(left)}i32", left.type, [left, right])


@dataclass(frozen=True)
class RowRanges:
    """Stores each row's smallest value in `lows`, and its largest in `highs`. One of them is NaN if any value is."""

    dim: int

    def emit(self, e: Emitter, values: Value, rows: Value, lows: Value, highs: Value) -> None:
        b, lanes = e.ir, min(8, e.target.lanes)
        half = lanes // 2
        with e.loop(0, rows) as row:
            smallest, largest, unsigned = self._integer_extremes(e, e.offset(values, row, self.dim * _FLOAT), lanes)
            # As an integer, a float is largest signed when it is most positive, and unsigned when it is most negative.
            # The smallest signed one is the other end of values that all have one sign.
            low = b.select(b.icmp_signed("<", unsigned, constant_like(unsigned, 0)), unsigned, smallest)
            high = b.select(b.icmp_signed("<", largest, constant_like(largest, 0)), smallest, largest)
            # With the lows' order reversed, one vector is reduced for both ends.
            keys = b.not_(_in_float_order(e, low)), _in_float_order(e, high)
            lower = [side + lane for side in (0, lanes) for lane in range(half)]
            ends = _pick(e, "smax", e.shuffle(*keys, lower), e.shuffle(*keys, [lane + half for lane in lower]))
            for distance in (2, 1) if half == 4 else (1,):
                ends = _pick(e, "smax", ends, e.take(ends, [lane ^ distance for lane in range(lanes)]))
            ends = _in_float_order(e, b.xor(ends, ir.Constant(ends.type, [-1] * half + [0] * half)))
            for out, lane in ((lows, 0), (highs, half)):
                e.store(e.offset(out, row, _FLOAT), b.extract_element(ends, I32(lane)))

    def _integer_extremes(self, e: Emitter, row: Value, lanes: int) -> list[Value]:
        def load(column: Value, width: int) -> Value:
            return e.take(e.load(e.offset(row, column, _FLOAT), I32, width), [lane % width for lane in range(lanes)])

        first = load(I64(0), min(lanes, self.dim))
        extremes = {name: e.variable(first) for name in ("smin", "smax", "umax")}

        def include(column: Value, width: int) -> None:
            bits = load(column, width)
            for name, slot in extremes.items():
                e.ir.store(_pick(e, name, e.ir.load(slot), bits), slot)

        _in_vectors(e, self.dim, lanes, include)
        return [e.ir.load(slot) for slot in extremes.values()]


@dataclass(frozen=True)
class RowCodes:
    """Stores each row's header, from the fp16 `scales` and `biases`, and the codes that come nearest under it."""

    dim: int
    bits: int

    def emit(self, e: Emitter, values: Value, rows: Value, scales: Value, biases: Value, packed: Value) -> None:
        row_bytes = HEADER_BYTES + -(-self.dim * self.bits // 8)
        with e.loop(0, rows) as row:
            source, out = e.offset(values, row, self.dim * _FLOAT), e.offset(packed, row, row_bytes)
            scale, bias = (e.load(e.offset(halves, row, 2), I16) for halves in (scales, biases))
            e.store(out, scale)
            e.store(e.offset(out, 2), bias)
            self._write_row(e, source, e.from_half(bias), e.ir.fdiv(F32(1), e.from_half(scale)), out)

    def _write_row(self, e: Emitter, source: Value, bias: Value, inverse: Value, out: Value) -> None:
        b, per_byte = e.ir, 8 // self.bits

        def write(column: Value, width: int) -> None:
            at, lanes, size = e.offset(source, column, _FLOAT), max(4, width), -(-width // per_byte)
            e.prefetch_span(e.offset(at, BYTES_AT_ONCE), width * _FLOAT, CACHE_LINE)
            floats = e.take(e.load(at, F32, width), [lane % width for lane in range(lanes)])
            codes = self._nearest(e, b.fmul(b.fsub(floats, e.splat(bias, lanes)), e.splat(inverse, lanes)))
            codes = e.shuffle(
                codes, constant_like(codes, 0), [lane if lane < width else lanes for lane in range(lanes)]
            )
            units = merged = b.bitcast(codes, ir.VectorType(ir.IntType(8 * per_byte), lanes // per_byte))
            for slot in range(1, per_byte):
                merged = b.or_(merged, b.lshr(units, constant_like(units, slot * (8 - self.bits))))
            merged = e.take(b.trunc(merged, shaped_like(merged, I8)), range(size))
            e.store(b.add(e.offset(out, HEADER_BYTES), b.udiv(column, I64(per_byte))), merged)

        _in_vectors(e, self.dim, 32, write)

    def _nearest(self, e: Emitter, steps: Value) -> Value:
        top, lanes = constant_like(steps, (1 << self.bits) - 1), lanes_of(steps)
        steps = e.ir.select(e.ir.fcmp_ordered("<", steps, top), steps, top)
        whole = e.call(f"llvm.lrint.v{lanes}i32.v{lanes}f32", shaped_like(steps, I32), [steps])
        for name, limit in (("smax", 0), ("smin", 255)):  # with the narrowing, these become saturating packs
            whole = _pick(e, name, whole, constant_like(whole, limit))
        return e.ir.trunc(whole, shaped_like(whole, I8))
