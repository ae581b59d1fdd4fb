"""Arithmetic, comparisons, casts and activations."""

import functools
import math
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.ir.arithmetic import function_of, operands_of
from cpu_tbe.graph.ir.views import under, uniform
from cpu_tbe.graph.tracing.operations.base import OPERATIONS, Call, operation
from cpu_tbe.graph.tracing.tensor import Tensor
from cpu_tbe.graph.tracing.tracer import Tracer

# ONNX's codes. Floats of 16 bits are computed as float32.
DTYPES = dict.fromkeys((1, 10, 16), "f4") | {11: "f8", 9: "?", 7: "i8", 6: "i4", 5: "i2", 3: "i1"}
DTYPES |= {2: "u1", 4: "u2", 12: "u4", 13: "u8"}
_MAX_MULTIPLIED_POWER = 16

_SAME_NAME = "add sub mul neg abs sqrt exp log relu sigmoid tanh erf round floor equal less not"
_SAME_NAME += " sin cos tan sinh cosh asin acos atan asinh acosh atanh log1p expm1"
_DIRECT = {name.capitalize(): name for name in _SAME_NAME.split()}
_DIRECT |= {"LessOrEqual": "at_most", "And": "min", "Or": "max", "Xor": "differs"}
_DIRECT |= {"BitwiseAnd": "bit_and", "BitwiseOr": "bit_or", "BitwiseXor": "bit_xor", "BitwiseNot": "not"}


@operation(*_DIRECT)
def direct(t: Tracer, call: Call, *operands: Tensor) -> Tensor:
    return t(_DIRECT[call.node.op], *operands)


@operation("Less")
def less(t: Tracer, _: Call, x: Tensor, y: Tensor) -> Tensor:
    """An integer has the sign of its float. Keras tests its ids so, and they stay integers."""
    if uniform(y.value) == 0 and str(function_of(under(x.value))).startswith("to_float"):
        (whole,) = operands_of(x.value)
        x, y = (x.holding(whole), t.cast(y, whole.dtype)) if whole.dtype.kind == "i" else (x, y)
    return t("less", x, y)


@operation("Sum", "Mean", "Max", "Min")
def variadic(t: Tracer, call: Call, *operands: Tensor) -> Tensor:
    name = {"Max": "max", "Min": "min"}.get(call.node.op, "add")
    result = functools.reduce(functools.partial(t, name), operands)
    return t("div", result, len(operands)) if call.node.op == "Mean" else result


@operation("Div", "Mod")
def divide(t: Tracer, call: Call, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind != "f":
        y = t.checked(y, t("differs", y, 0), "the model divides an integer by zero")
    if call.node.op == "Mod":
        return t("fmod" if call.get("fmod") else "mod", x, y)
    return t("div" if x.dtype.kind == "f" else "quotient", x, y)


@operation("Pow")
def power(t: Tracer, _: Call, x: Tensor, y: Tensor) -> Tensor:
    exponent: Any = uniform(y.value) if y.ndim <= x.ndim and not any(y.groups) else None
    if exponent in range(1, _MAX_MULTIPLIED_POWER + 1):
        return functools.reduce(functools.partial(t, "mul"), [x] * int(exponent))
    if x.dtype.kind == "f" and exponent in (0.5, -0.5, -1, -2):
        base = t("sqrt", x) if abs(exponent) == 0.5 else x if exponent == -1 else t("mul", x, x)
        return base if exponent > 0 else t("div", 1, base)
    if x.dtype.kind != "f" and y.dtype.kind != "f":
        return t("pow", x, t.cast(t.checked(y, t("at_most", 0, y), "it is a negative power of an integer"), x.dtype))
    return t.cast(t("pow", x, y), x.dtype)


@operation("Clip")
def clip(t: Tracer, call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for name, bound in (("max", call.get("min", low)), ("min", call.get("max", high))):
        x = x if bound is None else t(name, x, bound)
    return x


@operation("Cast", "CastLike")
def cast(t: Tracer, call: Call, x: Tensor, like: Tensor | None = None) -> Tensor:
    """With our attribute `exact`, a row is refused if the cast would change it."""
    if like is None and call["to"] not in DTYPES:
        raise Unsupported(f"it casts to ONNX type {call['to']}")
    return (t.exactly if call.get("exact") else t.cast)(x, like.dtype if like else np.dtype(DTYPES[call["to"]]))


def _softplus(t: Tracer, x: Tensor) -> Tensor:
    """It gives back what adding 1 rounds away, which is all of a small result."""
    total = t("add", small := t("exp", t("neg", t("abs", x))), 1.0)
    return t("add", t("relu", x), t("add", t("log", total), t("sub", small, t("sub", total, 1.0))))


def _below_zero(t: Tracer, x: Tensor, negative: Tensor) -> Tensor:
    return t("where", t("less", x, 0.0), negative, x)


def _elu(t: Tracer, x: Tensor, alpha: float, stretch: float = 1.0) -> Tensor:
    return _below_zero(t, x, t("mul", t("sub", t("exp", t("div", x, stretch)), 1.0), alpha))


def _hard_sigmoid(t: Tracer, x: Tensor, alpha: float, beta: float) -> Tensor:
    return t("min", t("relu", t("add", t("mul", x, alpha), beta)), 1.0)


@operation("Gelu")
def gelu(t: Tracer, call: Call, x: Tensor) -> Tensor:
    if call.get("approximate", "none") == "tanh":
        cubic = t("add", x, t("mul", t("mul", t("mul", x, x), x), 0.044715))
        gate = t("tanh", t("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = t("erf", t("mul", x, math.sqrt(0.5)))
    return t("mul", t("mul", x, 0.5), t("add", gate, 1.0))


@operation("Shrink")
def shrink(t: Tracer, call: Call, x: Tensor) -> Tensor:
    limit, bias = call.get("lambd", 0.5), call.get("bias", 0.0)
    below = t("where", t("less", x, -limit), t("add", x, bias), 0)
    return t("where", t("less", limit, x), t("sub", x, bias), below)


@operation("IsInf")
def is_infinite(t: Tracer, call: Call, x: Tensor) -> Tensor:
    positive, negative = call.get("detect_positive", 1), call.get("detect_negative", 1)
    return (
        t("equal", t("abs", x), math.inf) if positive and negative else t("equal", x, (positive - negative) * math.inf)
    )


OPERATIONS.update(
    Greater=lambda t, _, x, y: t("less", y, x),
    GreaterOrEqual=lambda t, _, x, y: t("at_most", y, x),
    Where=lambda t, _, truth, x, y: t("where", truth, x, y),
    BitShift=lambda t, call, x, y: t(f"shift_{call['direction'].lower()}", x, y),
    IsNaN=lambda t, _, x: t("differs", x, x),
    Ceil=lambda t, _, x: t("neg", t("floor", t("neg", x))),
    Reciprocal=lambda t, _, x: t("div", 1.0, x),
    Sign=lambda t, _, x: t("sub", t.cast(t("less", 0, x), x.dtype), t.cast(t("less", x, 0), x.dtype)),
    LeakyRelu=lambda t, call, x: _below_zero(t, x, t("mul", x, float(call.get("alpha", 0.01)))),
    PRelu=lambda t, _, x, slope: _below_zero(t, x, t("mul", x, slope)),
    Elu=lambda t, call, x: _elu(t, x, call.get("alpha", 1.0)),
    Celu=lambda t, call, x: _elu(t, x, call.get("alpha", 1.0), call.get("alpha", 1.0)),
    Selu=lambda t, call, x: t("mul", _elu(t, x, call.get("alpha", 1.67326319)), call.get("gamma", 1.05070102)),
    Softplus=lambda t, _, x: _softplus(t, x),
    Softsign=lambda t, _, x: t("div", x, t("add", t("abs", x), 1.0)),
    Mish=lambda t, _, x: t("mul", x, t("tanh", _softplus(t, x))),
    Swish=lambda t, call, x: t("mul", x, t("sigmoid", t("mul", x, call.get("alpha", 1.0)))),
    HardSigmoid=lambda t, call, x: _hard_sigmoid(t, x, call.get("alpha", 0.2), call.get("beta", 0.5)),
    SwiGLU=lambda t, call, x, y: t("mul", OPERATIONS["Swish"](t, call, x), y),
    GeGLU=lambda t, call, x, y: t("mul", gelu(t, call, x), y),
    ThresholdedRelu=lambda t, call, x: t("where", t("less", call.get("alpha", 1.0), x), x, 0),
    HardSwish=lambda t, _, x: t("mul", x, _hard_sigmoid(t, x, 1 / 6, 0.5)),
)
