"""Functions of single values, each defined once: in NumPy for constants and weights, and as vector code.

In vector code every value is a float32, and truth is 0 or 1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cpu_tbe.codegen.vectors import I32, Emitter, Value, constant_like, lanes_of, shaped_like

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first has few bits, so multiples of it are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves a small number's nearest integer in the low bits


@dataclass(frozen=True)
class Function:
    numpy: Callable[..., Any]
    emit: Callable[..., Value] | None = None  # None: only for ids, constants and weights
    boolean: bool = False
    cheap: bool = True  # enough to compute twice rather than store


def _choose(e: Emitter, comparison: str, left: Value, right: float | Value, then: Any, otherwise: Any) -> Value:
    right, then, otherwise = (
        constant_like(left, term) if isinstance(term, float | int) else term for term in (right, then, otherwise)
    )
    compare = e.ir.fcmp_unordered if comparison == "!=" else e.ir.fcmp_ordered
    return e.ir.select(compare(comparison, left, right), then, otherwise)


def _comparison(symbol: str, numpy: Callable[..., Any]) -> Function:
    return Function(numpy, lambda e, x, y: _choose(e, symbol, x, y, 1.0, 0.0), boolean=True)


def _extreme(symbol: str, e: Emitter, x: Value, y: Value) -> Value:
    """NaN on either side is kept, so that an overflow reaches the check at the end."""
    return _choose(e, "!=", y, y, y, _choose(e, symbol, x, y, y, x))


def _intrinsic(name: str, e: Emitter, *operands: Value) -> Value:
    return e.call(f"llvm.{name}.v{lanes_of(operands[0])}f32", operands[0].type, operands)


def _polynomial(e: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = constant_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = e.multiply_add(total, x, constant_like(x, coefficient))
    return total


def _exp(e: Emitter, x: Value) -> Value:
    """2^n times a series in the rest. Results below float32's normal range are 0."""
    b, number = e.ir, partial(constant_like, x)
    bounded = _choose(e, ">", x, 89.0, 89.0, x)
    shifted = e.multiply_add(bounded, number(1 / math.log(2)), number(_ROUNDER))
    n = b.fsub(shifted, number(_ROUNDER))
    rest = e.multiply_add(n, number(-_LN2_LOW), e.multiply_add(n, number(-_LN2_HIGH), bounded))
    bits = b.bitcast(shifted, shaped_like(x, I32))
    half_power = b.shl(b.add(bits, constant_like(bits, 126)), constant_like(bits, 23))  # 2^128 itself does not exist
    doubled = _polynomial(e, rest, [2 / math.factorial(power) for power in range(8)])
    return _choose(e, "<", x, -86.6, 0.0, b.fmul(doubled, b.bitcast(half_power, x.type)))


def _log(e: Emitter, x: Value) -> Value:
    """x is 2^n m with m near 1, and log m is a series in (m - 1) / (m + 1)."""
    b, number = e.ir, partial(constant_like, x)
    tiny = 2.0**-126
    bits = b.bitcast(_choose(e, "<", x, tiny, b.fmul(x, number(2.0**24)), x), shaped_like(x, I32))
    n = b.ashr(b.sub(bits, constant_like(bits, 0x3F3504F3)), constant_like(bits, 23))  # the bits of sqrt(1/2)
    m = b.bitcast(b.sub(bits, b.shl(n, constant_like(bits, 23))), x.type)
    s = b.fdiv(b.fsub(m, number(1.0)), b.fadd(m, number(1.0)))
    series = b.fmul(s, _polynomial(e, b.fmul(s, s), [2 / odd for odd in (1, 3, 5, 7, 9)]))
    exponent = b.fsub(b.sitofp(n, x.type), _choose(e, "<", x, tiny, 24.0, 0.0))
    finite = _choose(e, "<", x, math.inf, e.multiply_add(exponent, number(math.log(2)), series), x)
    return _choose(e, ">", x, 0.0, finite, _choose(e, "==", x, 0.0, -math.inf, math.nan))


def _sigmoid(e: Emitter, x: Value) -> Value:
    one = constant_like(x, 1.0)
    return e.ir.fdiv(one, e.ir.fadd(one, _exp(e, e.ir.fneg(x))))


def _tanh(e: Emitter, x: Value) -> Value:
    b, size = e.ir, _intrinsic("fabs", e, x)
    small = b.fmul(x, _polynomial(e, b.fmul(x, x), [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]))
    large = _polynomial(e, _sigmoid(e, b.fadd(size, size)), [-1, 2])  # would lose its digits near 0
    return _choose(e, "<", size, 0.3, small, _intrinsic("copysign", e, large, x))


def _erf(e: Emitter, x: Value) -> Value:
    """Formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7; near 0, the power series."""
    b, size, square = e.ir, _intrinsic("fabs", e, x), e.ir.fmul(x, x)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    t = b.fdiv(constant_like(x, 1.0), _polynomial(e, size, [1, 0.3275911]))
    tail = _polynomial(e, t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    large = b.fsub(constant_like(x, 1.0), b.fmul(tail, _exp(e, b.fneg(square))))
    return _choose(e, "<", size, 0.5, b.fmul(x, _polynomial(e, square, series)), _intrinsic("copysign", e, large, x))


def _round(e: Emitter, x: Value) -> Value:
    """Ties to even. Plain x86-64 has no instruction for it."""
    size, whole = _intrinsic("fabs", e, x), constant_like(x, 2.0**23)
    rounded = _intrinsic("copysign", e, e.ir.fsub(e.ir.fadd(size, whole), whole), x)
    return _choose(e, "<", size, whole, rounded, x)


def _floor(e: Emitter, x: Value) -> Value:
    nearest = _round(e, x)
    return e.ir.fsub(nearest, _choose(e, ">", nearest, x, 1.0, 0.0))


def _trunc(e: Emitter, x: Value) -> Value:
    return _intrinsic("copysign", e, _floor(e, _intrinsic("fabs", e, x)), x)


FUNCTIONS = {
    "copy": Function(np.asarray, lambda _, x: x),
    "add": Function(np.add, lambda e, x, y: e.ir.fadd(x, y)),
    "sub": Function(np.subtract, lambda e, x, y: e.ir.fsub(x, y)),
    "mul": Function(np.multiply, lambda e, x, y: e.ir.fmul(x, y)),
    "div": Function(np.true_divide, lambda e, x, y: e.ir.fdiv(x, y), cheap=False),
    "neg": Function(np.negative, lambda e, x: e.ir.fneg(x)),
    "abs": Function(np.abs, partial(_intrinsic, "fabs")),
    "max": Function(np.maximum, partial(_extreme, "<")),
    "min": Function(np.minimum, partial(_extreme, ">")),
    "relu": Function(lambda x: np.maximum(x, 0), lambda e, x: _choose(e, "<", x, 0.0, 0.0, x)),
    "sqrt": Function(np.sqrt, partial(_intrinsic, "sqrt"), cheap=False),
    "exp": Function(np.exp, _exp, cheap=False),
    "log": Function(np.log, _log, cheap=False),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), _sigmoid, cheap=False),
    "tanh": Function(np.tanh, _tanh, cheap=False),
    "erf": Function(lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x), _erf, cheap=False),
    "round": Function(np.rint, _round),
    "floor": Function(np.floor, _floor),
    "trunc": Function(np.trunc, _trunc),
    "where": Function(np.where, lambda e, truth, x, y: _choose(e, "!=", truth, 0.0, x, y)),
    "equal": _comparison("==", np.equal),
    "differs": _comparison("!=", np.not_equal),
    "less": _comparison("<", np.less),
    "at_most": _comparison("<=", np.less_equal),
    "quotient": Function(lambda x, y: (x - np.fmod(x, y)) // y, lambda e, x, y: _trunc(e, e.ir.fdiv(x, y))),
    "checked": Function(lambda x, _is_valid: x),  # refuses the sample where the second is false
    "pow": Function(np.power),
    "sin": Function(np.sin),
    "cos": Function(np.cos),
    "mod": Function(np.mod),
    "fmod": Function(np.fmod),
    "bit_and": Function(np.bitwise_and),
    "bit_or": Function(np.bitwise_or),
    "bit_xor": Function(np.bitwise_xor),
}
