"""Functions of single values, each defined once: in NumPy, and as vector code for any type."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cpu_tbe.codegen import vector_math as m
from cpu_tbe.codegen.vectors import I64, Emitter, Value, constant_like, shaped_like

DType = np.dtype[Any]
_BOOL = np.dtype(bool)
DTYPES = [_BOOL, *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)), np.dtype("f4"), np.dtype("f8")]


@dataclass(frozen=True)
class Function:
    numpy: Callable[..., Any]
    emit: Callable[..., Value]  # takes an emitter, the type of the last operand, and the operands
    result: DType | None = None  # if not that type
    cheap: bool = True  # enough to compute twice rather than store
    approximate: bool = False  # in float32: within a few of its last bits


def neutral(name: str, dtype: DType) -> Any:
    """What a reduction starts from."""
    if name in ("add", "mul"):
        return int(name == "mul")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if name == "max" else np.iinfo(dtype).max
    return name == "min" if dtype == _BOOL else -math.inf if name == "max" else math.inf


def _compare(symbol: str, e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    if dtype.kind == "f":
        return (e.ir.fcmp_unordered if symbol == "!=" else e.ir.fcmp_ordered)(symbol, x, y)
    return (e.ir.icmp_signed if dtype.kind == "i" else e.ir.icmp_unsigned)(symbol, x, y)


def _instruction(name: str, e: Emitter, dtype: DType, *operands: Value) -> Value:
    return getattr(e.ir, f"f{name}" if dtype.kind == "f" else name)(*operands)


def _extreme(symbol: str, e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    """NaN on either side is kept, so that an overflow reaches the check at the end."""
    if dtype == _BOOL:
        return e.ir.or_(x, y) if symbol == "<" else e.ir.and_(x, y)
    chosen = e.ir.select(_compare(symbol, e, dtype, x, y), y, x)
    return e.ir.select(_compare("!=", e, dtype, y, y), y, chosen) if dtype.kind == "f" else chosen


def _relu(e: Emitter, dtype: DType, x: Value) -> Value:
    return e.ir.select(_compare("<", e, dtype, x, zero := constant_like(x, 0)), zero, x)


def _abs(e: Emitter, dtype: DType, x: Value) -> Value:
    return m.intrinsic("fabs", e, x) if dtype.kind == "f" else e.ir.select(_is_negative(e, dtype, x), e.ir.neg(x), x)


def _is_negative(e: Emitter, dtype: DType, x: Value) -> Value:
    return _compare("<", e, dtype, x, constant_like(x, 0))


def _quotient(e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    """Of integers, rounded towards 0. The CPU would trap on a divisor of 0, and on -1 for the lowest number."""
    b, one = e.ir, constant_like(x, 1)
    safe = b.select(_compare("==", e, dtype, y, constant_like(x, 0)), one, y)
    if dtype.kind == "u":
        return b.udiv(x, safe)
    negates = _compare("==", e, dtype, y, constant_like(x, -1))
    return b.select(negates, b.neg(x), b.sdiv(x, b.select(negates, one, safe)))


def _fmod(e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    return m.in_libm("fmod", e, x, y) if dtype.kind == "f" else e.ir.sub(x, e.ir.mul(_quotient(e, dtype, x, y), y))


def _mod(e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    b, rest = e.ir, _fmod(e, dtype, x, y)
    differ = b.xor(_is_negative(e, dtype, rest), _is_negative(e, dtype, y))
    wraps = b.and_(differ, _compare("!=", e, dtype, rest, constant_like(x, 0)))
    return b.select(wraps, _instruction("add", e, dtype, rest, y), rest)


def _pow(e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    if dtype.kind == "f":
        return m.in_libm("pow", e, x, y)
    b, one = e.ir, constant_like(x, 1)
    total, square, bits = e.variable(one), e.variable(x), e.variable(y)
    with e.loop(0, 8 * dtype.itemsize):
        is_set = _compare("==", e, dtype, b.and_(b.load(bits), one), one)
        b.store(b.mul(b.load(total), b.select(is_set, b.load(square), one)), total)
        b.store(b.mul(b.load(square), b.load(square)), square)
        b.store(b.lshr(b.load(bits), one), bits)
    return b.load(total)


def _shift(name: str, e: Emitter, dtype: DType, x: Value, y: Value) -> Value:
    is_inside = e.ir.icmp_unsigned("<", y, constant_like(x, 8 * dtype.itemsize))
    if name == "lshr" and dtype.kind == "i":
        return e.ir.ashr(x, e.ir.select(is_inside, y, constant_like(x, 8 * dtype.itemsize - 1)))
    return e.ir.select(is_inside, getattr(e.ir, name)(x, y), constant_like(x, 0))


def _cast(to: DType, e: Emitter, dtype: DType, x: Value) -> Value:
    b, kind = e.ir, shaped_like(x, m.element_of(to))
    if to == _BOOL:
        return _compare("!=", e, dtype, x, constant_like(x, 0))
    if dtype.kind == "f":
        if to.kind == "f":
            return (b.fpext if to.itemsize > dtype.itemsize else b.fptrunc)(x, kind)
        whole = e.call(
            f"llvm.fpto{'u' if to == 'u8' else 's'}i.sat.v{x.type.count}i64.{m.suffix(x)}", shaped_like(x, I64), [x]
        )
        return whole if to.itemsize == 8 else b.trunc(whole, kind)
    if to.kind == "f":
        return (b.sitofp if dtype.kind == "i" else b.uitofp)(x, kind)
    if dtype != _BOOL and to.itemsize <= dtype.itemsize:
        return b.trunc(x, kind)
    return (b.sext if dtype.kind == "i" else b.zext)(x, kind)


def _of_floats(name: str, numpy: Callable[..., Any], fast: Callable[..., Value] | None = None) -> Function:
    """`fast` is for float32. Otherwise the C library computes it, a lane at a time."""

    def emit(e: Emitter, dtype: DType, x: Value) -> Value:
        return fast(e, x) if fast and dtype.itemsize == 4 else m.in_libm(name, e, x)

    return Function(numpy, emit, cheap=False, approximate=fast is not None)


def _any_float(numpy: Callable[..., Any], emit: Callable[..., Value], cheap: bool = True) -> Function:
    return Function(numpy, lambda e, _, *operands: emit(e, *operands), cheap=cheap)


def _numpy_quotient(x: Any, y: Any) -> Any:
    return (x - np.fmod(x, y)) // y


_COMPARISONS = {"equal": ("==", np.equal), "differs": ("!=", np.not_equal), "less": ("<", np.less)}
_COMPARISONS |= {"at_most": ("<=", np.less_equal)}
_RARE = {name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "log1p", "expm1")}
_RARE |= {f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}

FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, partial(_instruction, "add")),
    "sub": Function(np.subtract, partial(_instruction, "sub")),
    "mul": Function(np.multiply, partial(_instruction, "mul")),
    "div": Function(np.true_divide, partial(_instruction, "div"), cheap=False),
    "neg": Function(np.negative, partial(_instruction, "neg")),
    "abs": Function(np.abs, _abs),
    "max": Function(np.maximum, partial(_extreme, "<")),
    "min": Function(np.minimum, partial(_extreme, ">")),
    "relu": Function(lambda x: np.maximum(x, 0), _relu),
    "where": Function(np.where, lambda e, _, truth, x, y: e.ir.select(truth, x, y)),
    "not": Function(np.invert, lambda e, _, x: e.ir.not_(x)),
    "bit_and": Function(np.bitwise_and, lambda e, _, x, y: e.ir.and_(x, y)),
    "bit_or": Function(np.bitwise_or, lambda e, _, x, y: e.ir.or_(x, y)),
    "bit_xor": Function(np.bitwise_xor, lambda e, _, x, y: e.ir.xor(x, y)),
    "shift_left": Function(np.left_shift, partial(_shift, "shl")),
    "shift_right": Function(np.right_shift, partial(_shift, "lshr")),
    "quotient": Function(_numpy_quotient, _quotient, cheap=False),
    "fmod": Function(np.fmod, _fmod, cheap=False),
    "mod": Function(np.mod, _mod, cheap=False),
    "pow": Function(np.power, _pow, cheap=False),
    "sqrt": _any_float(np.sqrt, partial(m.intrinsic, "sqrt"), cheap=False),
    "round": _any_float(np.rint, m.nearest),
    "floor": _any_float(np.floor, m.floor),
    "exp": _of_floats("exp", np.exp, m.exp),
    "log": Function(np.log, lambda e, _, x: m.log(e, x), cheap=False, approximate=True),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), lambda e, _, x: m.sigmoid(e, x), cheap=False, approximate=True),
    "tanh": _of_floats("tanh", np.tanh, m.tanh),
    "erf": _of_floats("erf", lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x), m.erf),
    **{name: _of_floats(name, numpy) for name, numpy in _RARE.items()},
    **{name: Function(numpy, partial(_compare, symbol), _BOOL) for name, (symbol, numpy) in _COMPARISONS.items()},
    **{f"to_{to}": Function(partial(np.asarray, dtype=to), partial(_cast, to), to) for to in DTYPES},
}
