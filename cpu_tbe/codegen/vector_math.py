"""Elementary functions of vectors of floats."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.vectors import F32, I32, I64, Emitter, Type, Value, constant_like, lanes_of, shaped_like

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first has few bits, so multiples of it are exact
_EXP_SERIES = 1, 0.999999707, 0.499991483, 0.166676376, 0.0418980979, 0.00829028367  # the best within log(2) / 2 of 0
_ROUNDER = 1.5 * 2**23  # adding it leaves a small number's nearest integer in the low bits


def element_of(dtype: np.dtype[Any]) -> Type:
    """In memory. A truth is a byte there, and one bit in a register."""
    return ir.IntType(8 * dtype.itemsize) if dtype.kind != "f" else F32 if dtype.itemsize == 4 else ir.DoubleType()


def _is_single(x: Value) -> bool:
    return bool(x.type.element == F32)


def suffix(x: Value) -> str:
    return f"v{lanes_of(x)}f{32 if _is_single(x) else 64}"


def intrinsic(name: str, e: Emitter, *operands: Value) -> Value:
    return e.call(f"llvm.{name}.{suffix(operands[0])}", operands[0].type, operands)


def in_libm(name: str, e: Emitter, *operands: Value) -> Value:
    """In float64, so that a float32 is the nearest to the true result."""
    b, x, double = e.ir, operands[0], ir.DoubleType()
    wide = [b.fpext(each, shaped_like(x, double)) for each in operands]
    result = e.variable(wide[0])
    with e.loop(0, lanes_of(x)) as lane:
        found = e.call(name, double, [b.extract_element(each, lane) for each in wide])
        b.store(b.insert_element(b.load(result), found, lane), result)
    return b.fptrunc(b.load(result), x.type)


def _choose(e: Emitter, comparison: str, left: Value, right: float | Value, then: Any, otherwise: Any) -> Value:
    right, then, otherwise = (
        constant_like(left, term) if isinstance(term, float | int) else term for term in (right, then, otherwise)
    )
    return e.ir.select(e.ir.fcmp_ordered(comparison, left, right), then, otherwise)


def _polynomial(e: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = constant_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = e.multiply_add(total, x, constant_like(x, coefficient))
    return total


def _exp_factors(e: Emitter, x: Value, sign: int) -> tuple[Value, Value]:
    """Of e^(sign x), from -86.6 to 89: half of a power of two, as 2^128 itself does not exist, and the rest.

    Its loops wait for one long chain of results, so the series is summed in pairs.
    """
    b, number, rounder = e.ir, partial(constant_like, x), _ROUNDER + 126  # which leaves the exponent's bits
    shifted = e.multiply_add(x, number(sign / math.log(2)), number(rounder))
    n, rest = b.fsub(shifted, number(rounder)), x
    for part in [math.log(2)] if e.target.has_fma else [_LN2_HIGH, _LN2_LOW]:
        rest = e.multiply_add(n, number(-sign * part), rest)
    series, square = [2 * sign**power * factor for power, factor in enumerate(_EXP_SERIES)], b.fmul(rest, rest)
    low, middle, high = (_polynomial(e, rest, series[power : power + 2]) for power in (0, 2, 4))
    bits = b.bitcast(shifted, shaped_like(x, I32))
    half_power = b.bitcast(b.shl(bits, constant_like(bits, 23)), x.type)
    return half_power, e.multiply_add(e.multiply_add(high, square, middle), square, low)


def exp(e: Emitter, x: Value) -> Value:
    """Of float32. Results below its normal range are 0."""
    return _choose(e, "<", x, -86.6, 0.0, e.ir.fmul(*_exp_factors(e, _choose(e, ">", x, 89.0, 89.0, x), 1)))


def log(e: Emitter, x: Value) -> Value:
    """x is 2^n m with m near 1, and log m is a series in (m - 1) / (m + 1)."""
    b, number = e.ir, partial(constant_like, x)
    info, integer, terms = (np.finfo("f4"), I32, 5) if _is_single(x) else (np.finfo("f8"), I64, 11)
    tiny, digits = float(info.tiny), int(info.nmant)
    root_of_half = int(np.array(math.sqrt(0.5), info.dtype).view(f"i{info.dtype.itemsize}"))
    bits = b.bitcast(_choose(e, "<", x, tiny, b.fmul(x, number(2.0 ** (digits + 1))), x), shaped_like(x, integer))
    n = b.ashr(b.sub(bits, constant_like(bits, root_of_half)), constant_like(bits, digits))
    m = b.bitcast(b.sub(bits, b.shl(n, constant_like(bits, digits))), x.type)
    s = b.fdiv(b.fsub(m, number(1.0)), b.fadd(m, number(1.0)))
    series = b.fmul(s, _polynomial(e, b.fmul(s, s), [2 / (2 * term + 1) for term in range(terms)]))
    whole = b.sitofp(b.trunc(n, shaped_like(x, I32)), x.type)
    exponent = b.fsub(whole, _choose(e, "<", x, tiny, digits + 1.0, 0.0))
    finite = _choose(e, "<", x, math.inf, e.multiply_add(exponent, number(math.log(2)), series), x)
    return _choose(e, ">", x, 0.0, finite, _choose(e, "==", x, 0.0, -math.inf, math.nan))


def sigmoid(e: Emitter, x: Value) -> Value:
    b, one = e.ir, constant_like(x, 1.0)
    if not _is_single(x):
        return b.fdiv(one, b.fadd(one, in_libm("exp", e, b.fneg(x))))
    x = _choose(e, ">", x, 86.0, 86.0, x)
    return b.fdiv(one, e.multiply_add(*_exp_factors(e, _choose(e, "<", x, -89.0, -89.0, x), -1), one))


def tanh(e: Emitter, x: Value) -> Value:
    b, size = e.ir, intrinsic("fabs", e, x)
    small = b.fmul(x, _polynomial(e, b.fmul(x, x), [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]))
    large = _polynomial(e, sigmoid(e, b.fadd(size, size)), [-1, 2])  # would lose its digits near 0
    return _choose(e, "<", size, 0.3, small, intrinsic("copysign", e, large, x))


def erf(e: Emitter, x: Value) -> Value:
    """Formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7; near 0, the power series."""
    b, size, square = e.ir, intrinsic("fabs", e, x), e.ir.fmul(x, x)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    t = b.fdiv(constant_like(x, 1.0), _polynomial(e, size, [1, 0.3275911]))
    tail = _polynomial(e, t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    large = b.fsub(constant_like(x, 1.0), b.fmul(tail, exp(e, b.fneg(square))))
    return _choose(e, "<", size, 0.5, b.fmul(x, _polynomial(e, square, series)), intrinsic("copysign", e, large, x))


def nearest(e: Emitter, x: Value) -> Value:
    """Ties to even. Plain x86-64 has no instruction for it."""
    size, whole = intrinsic("fabs", e, x), constant_like(x, 2.0 ** (23 if _is_single(x) else 52))
    rounded = intrinsic("copysign", e, e.ir.fsub(e.ir.fadd(size, whole), whole), x)
    return _choose(e, "<", size, whole, rounded, x)


def floor(e: Emitter, x: Value) -> Value:
    near = nearest(e, x)
    return e.ir.fsub(near, _choose(e, ">", near, x, 1.0, 0.0))
