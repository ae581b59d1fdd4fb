"""Arithmetic, comparisons, casts and activations."""

import functools
import math
from dataclasses import replace

import numpy as np

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.operations.base import OPERATIONS, Call, operation
from cpu_tbe.graph.tracer import Tensor, Traced, Tracer, kind_of

# ONNX's codes. Every float is computed as float32.
_DTYPES = dict.fromkeys((1, 10, 11, 16), "float32") | {
    9: "bool",
    7: "int64",
    6: "int32",
    2: "uint8",
    3: "int8",
    5: "int16",
}
_MAX_MULTIPLIED_POWER = 16

_DIRECT = {
    name.capitalize(): name
    for name in ["add", "sub", "mul", "neg", "abs", "sqrt", "exp", "log", "relu", "sigmoid", "tanh", "erf"]
}
_DIRECT |= {name.capitalize(): name for name in ["round", "floor", "sin", "cos", "equal", "less"]}
_DIRECT |= {"LessOrEqual": "at_most", "And": "min", "Or": "max", "Xor": "differs"}
_DIRECT |= {"BitwiseAnd": "bit_and", "BitwiseOr": "bit_or", "BitwiseXor": "bit_xor"}


@operation(*_DIRECT)
def direct(t: Tracer, call: Call, *operands: Tensor) -> Tensor:
    return t(_DIRECT[call.node.op], *operands)


@operation("Sum", "Mean", "Max", "Min")
def variadic(t: Tracer, call: Call, *operands: Tensor) -> Tensor:
    name = {"Max": "max", "Min": "min"}.get(call.node.op, "add")
    result = functools.reduce(functools.partial(t, name), operands)
    return t("div", result, float(len(operands))) if call.node.op == "Mean" else result


@operation("Div")
def divide(t: Tracer, _: Call, x: Tensor, y: Tensor) -> Tensor:
    return t("div" if kind_of(x) == "f" else "quotient", x, y)


@operation("Pow")
def power(t: Tracer, _: Call, x: Tensor, y: Tensor) -> Tensor:
    if not isinstance(x, Traced) or x.fixed or isinstance(y, Traced) or y.size != 1 or y.ndim > x.ndim:
        return t("pow", x, y)
    exponent = float(y.item())
    if exponent < 0 and kind_of(x) == "f":
        return t("div", 1.0, power(t, _, x, -y))
    if exponent.is_integer() and 1 <= exponent <= _MAX_MULTIPLIED_POWER:
        factors: list[Tensor] = [x] * int(exponent)
        return functools.reduce(functools.partial(t, "mul"), factors)
    if exponent.is_integer() or kind_of(x) != "f":
        return t("pow", x, y)
    return t("sqrt", x) if exponent == 0.5 else t("exp", t("mul", t("log", x), exponent))


@operation("Clip")
def clip(t: Tracer, call: Call, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for name, bound in (("max", call.get("min", low)), ("min", call.get("max", high))):
        x = x if bound is None else t(name, x, bound)
    return x


@operation("Where")
def where(t: Tracer, _: Call, truth: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if isinstance(truth, Traced):
        return t("where", truth, x, y)
    chosen: Tensor = t.move(lambda x, y: np.where(truth, x, y), x, y)
    return chosen


@operation("Cast", "CastLike")
def cast(t: Tracer, call: Call, x: Tensor, like: Tensor | None = None) -> Tensor:
    if like is None and call["to"] not in _DTYPES:
        raise Unsupported(f"it casts to ONNX type {call['to']}")
    name = _DTYPES[call["to"]] if like is None else {"b": "bool", "i": "int64", "f": "float32"}[kind_of(like)]
    kind = kind_of(np.empty(0, name))
    if not isinstance(x, Traced):
        return x.astype(name)
    if kind == x.kind:
        if kind == "i" and np.dtype(name).itemsize < 4:
            raise Unsupported(f"it casts to {name}, which wraps")
        return x
    if kind == "b":
        return t("differs", x, 0)
    if x.exact and "f" in (kind, x.kind):  # so that ids can pass through a float matrix
        return t.recast(x, kind)
    if kind == "f":
        return replace(x, kind="f")
    whole = t("trunc", x) if x.kind == "f" else x
    assert isinstance(whole, Traced)
    return replace(whole, kind="i")


def _softplus(t: Tracer, x: Tensor) -> Tensor:
    return t("add", t("relu", x), t("log", t("add", t("exp", t("neg", t("abs", x))), 1.0)))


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


@operation("IsInf")
def is_infinite(t: Tracer, call: Call, x: Tensor) -> Tensor:
    positive, negative = call.get("detect_positive", 1), call.get("detect_negative", 1)
    return (
        t("equal", t("abs", x), math.inf) if positive and negative else t("equal", x, (positive - negative) * math.inf)
    )


OPERATIONS.update(
    Greater=lambda t, _, x, y: t("less", y, x),
    GreaterOrEqual=lambda t, _, x, y: t("at_most", y, x),
    Not=lambda t, _, x: t("equal", x, 0),
    IsNaN=lambda t, _, x: t("differs", x, x),
    Mod=lambda t, call, x, y: t("fmod" if call.get("fmod") else "mod", x, y),
    Ceil=lambda t, _, x: t("neg", t("floor", t("neg", x))),
    Reciprocal=lambda t, _, x: t("div", 1.0, x),
    Sign=lambda t, _, x: t("where", t("less", 0, x), 1, t("where", t("less", x, 0), -1, x)),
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
    HardSwish=lambda t, _, x: t("mul", x, _hard_sigmoid(t, x, 1 / 6, 0.5)),
)
