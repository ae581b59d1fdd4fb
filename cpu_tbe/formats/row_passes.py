"""The two passes that quantize a row, as vector code. LLVM's own vectoriser spends most of a short row setting up."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types

from cpu_tbe.arrays import CACHE_LINE
from cpu_tbe.codegen.intrinsics import operation
from cpu_tbe.codegen.vectors import F32, I8, I32, I64, Emitter, Value, constant_like, lanes_of, shaped_like

_FLOAT = 4
BYTES_AT_ONCE = 8192  # of floats, which stay in the L1 cache between the passes while the next are fetched


def _in_vectors(e: Emitter, count: Value, widths: Sequence[int], body: Callable[[Value, int], None]) -> None:
    """Calls `body(start, width)` with each width in turn, for as long as it fits. Widths are falling powers of two."""
    start = I64(0)
    for width in widths:
        stop = e.ir.and_(count, I64(-width))
        with e.loop(start, stop, width) as at:
            body(at, width)
        start = stop


def _in_float_order(e: Emitter, bits: Value) -> Value:
    """Maps a float's bits to an integer that sorts as the float does, with NaN outermost, and back again."""
    return e.ir.xor(bits, e.ir.lshr(e.ir.ashr(bits, constant_like(bits, 31)), constant_like(bits, 1)))


def _emit_range(e: Emitter, values: Value, count: Value) -> Value:
    b, lanes = e.ir, min(8, e.target.lanes)
    first = e.splat(e.load(values, I32), lanes)
    extremes = {name: e.variable(first) for name in ("smin", "smax", "umax")}

    def pick(name: str, left: Value, right: Value) -> Value:
        return e.call(f"llvm.{name}.v{lanes}i32", left.type, [left, right])

    def include(at: Value, width: int) -> None:
        bits = e.load(e.offset(values, at, _FLOAT), I32, width)
        for start in range(0, width, lanes):
            part = e.take(bits, [start + lane % width for lane in range(lanes)])
            for name, slot in extremes.items():
                b.store(pick(name, b.load(slot), part), slot)

    _in_vectors(e, count, (4 * lanes, lanes, 1), include)
    # As an integer, a float is largest signed when it is most positive, and unsigned when it is most negative.
    # The smallest signed one is the other end of a row whose values all have one sign.
    either, high, low = (_in_float_order(e, b.load(slot)) for slot in extremes.values())
    result = ir.Constant(ir.ArrayType(F32, 2), None)
    for number, (name, keys) in enumerate((("smin", low), ("smax", high))):
        key = e.call(f"llvm.vector.reduce.{name}.v{lanes}i32", I32, [pick(name, keys, either)])
        result = b.insert_value(result, b.bitcast(_in_float_order(e, key), F32), number)
    return result


def _emit_codes(e: Emitter, bits: int, values: Value, count: Value, bias: Value, inverse: Value, out: Value) -> None:
    b, per_byte = e.ir, 8 // bits

    def write(at: Value, width: int) -> None:
        floats = e.load(e.offset(values, at, _FLOAT), F32, width)
        e.prefetch_span(e.offset(e.offset(values, at, _FLOAT), BYTES_AT_ONCE), width * _FLOAT, CACHE_LINE)
        steps = b.fmul(b.fsub(floats, e.splat(bias, width)), e.splat(inverse, width))
        top = constant_like(steps, (1 << bits) - 1)
        steps = b.select(b.fcmp_ordered("<", steps, top), steps, top)
        whole = e.call(f"llvm.lrint.v{width}i32.v{width}f32", shaped_like(steps, I32), [steps])
        for name, limit in (("smax", 0), ("smin", 255)):  # with the narrowing, these become saturating packs
            whole = e.call(f"llvm.{name}.v{width}i32", whole.type, [whole, constant_like(whole, limit)])
        codes = b.trunc(whole, shaped_like(whole, I8))
        units = merged = b.bitcast(codes, ir.VectorType(ir.IntType(8 * per_byte), lanes_of(codes) // per_byte))
        for slot in range(1, per_byte):
            merged = b.or_(merged, b.lshr(units, constant_like(units, slot * (8 - bits))))
        e.store(b.add(out, b.udiv(at, I64(per_byte))), b.trunc(merged, shaped_like(merged, I8)))

    _in_vectors(e, count, (32, 8, per_byte), write)


def _emit_whole_bytes(e: Emitter, bits: Value, *arguments: Value) -> None:
    for known in (8, 4, 2):  # where `bits` is a constant, LLVM keeps only one
        with e.ir.if_then(e.ir.icmp_signed("==", bits, I64(known))):
            _emit_codes(e, known, *arguments)


_int, _float = types.int64, types.float32

# (address of floats, how many) -> the smallest and the largest; one of them is NaN if any value is.
value_range = operation(types.UniTuple(_float, 2)(_int, _int), _emit_range)
# (bits, address of floats, how many, bias, 1 / scale, address of codes). It leaves out a last byte that is not full.
write_whole_bytes = operation(types.void(_int, _int, _int, _float, _float, _int), _emit_whole_bytes)
