"""Reductions, softmax and the normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.operations.base import Call, operation
from cpu_tbe.graph.tracer import Tensor, Tracer, check_size, kind_of, known


def _mean(t: Tracer, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    count, total = math.prod(x.shape[axis] for axis in axes), t.reduce("add", x, axes, keep)
    return t("div", total, float(count)) if kind_of(x) == "f" else t("quotient", total, count)


def _log_sum_exp(t: Tracer, x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    total = t.reduce("add", t("exp", t("sub", x, t.reduce("max", x, axes))), axes, keep)
    return t("add", t("log", total), t.reduce("max", x, axes, keep))


_REDUCTIONS: dict[str, Any] = {
    "ReduceSum": lambda t, x, *how: t.reduce("add", x, *how),
    "ReduceProd": lambda t, x, *how: t.reduce("mul", x, *how),
    "ReduceMax": lambda t, x, *how: t.reduce("max", x, *how),
    "ReduceMin": lambda t, x, *how: t.reduce("min", x, *how),
    "ReduceMean": _mean,
    "ReduceL1": lambda t, x, *how: t.reduce("add", t("abs", x), *how),
    "ReduceL2": lambda t, x, *how: t("sqrt", t.reduce("add", t("mul", x, x), *how)),
    "ReduceSumSquare": lambda t, x, *how: t.reduce("add", t("mul", x, x), *how),
    "ReduceLogSumExp": _log_sum_exp,
}


@operation(*_REDUCTIONS)
def reduction(t: Tracer, call: Call, x: Tensor, given: Tensor | None = None) -> Any:
    axes = call.integers("axes", given) or ([] if call.get("noop_with_empty_axes") else list(range(x.ndim)))
    return _REDUCTIONS[call.node.op](t, x, axes, bool(call.get("keepdims", 1)))


@operation("ArgMax", "ArgMin")
def position_of_extreme(t: Tracer, call: Call, x: Tensor) -> Tensor:
    axis, is_last = call.get("axis", 0) % x.ndim, call.get("select_last_index", 0)
    is_extreme = t("equal", x, t.reduce(call.node.op[3:].lower(), x, [axis]))
    places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    found = t("where", is_extreme, places, 0 if is_last else x.shape[axis] - 1)
    return t.reduce("max" if is_last else "min", found, [axis], bool(call.get("keepdims", 1)))


@operation("CumSum")
def running_sum(t: Tracer, call: Call, x: Tensor, given: Tensor) -> Any:
    axis = int(known(given, "axis").item())
    check_size([x.size, x.shape[axis]])
    counted = np.tri(x.shape[axis], k=-call.get("exclusive", 0), dtype=bool)
    counted = counted.T if call.get("reverse") else counted
    zero = np.zeros((), np.float32 if kind_of(x) == "f" else np.int64)
    terms = t.move(lambda x, zero: np.where(counted, np.moveaxis(x, axis, -1)[..., None, :], zero), x, zero)
    return t.move(lambda x: np.moveaxis(x, -1, axis), t.reduce("add", terms, [-1], keep=False))


@operation("Softmax", "LogSoftmax")
def softmax(t: Tracer, call: Call, x: Tensor) -> Tensor:
    axes = [call.get("axis", -1)] if call.opset >= 13 else list(range(call.get("axis", 1) % x.ndim, x.ndim))
    shifted = t("sub", x, t.reduce("max", x, axes))
    total = t.reduce("add", t("exp", shifted), axes)
    if call.node.op == "LogSoftmax":
        return t("sub", shifted, t("log", total))
    return t("mul", t("exp", shifted), t("div", 1.0, total))


def _standardized(t: Tracer, call: Call, x: Tensor, axes: Sequence[int], center: bool = True) -> Tensor:
    x = t("sub", x, _mean(t, x, axes)) if center else x
    variance = t("add", _mean(t, t("mul", x, x), axes), call.get("epsilon", 1e-5))
    return t("mul", x, t("div", 1.0, t("sqrt", variance)))


def _by_channel(t: Tracer, values: Tensor, x: Tensor) -> Any:
    return t.move(lambda values: values.reshape(-1, *[1] * (x.ndim - 2)), values)


@operation("LayerNormalization", "RMSNormalization")
def layer_norm(t: Tracer, call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    axes = range(call.get("axis", -1) % x.ndim, x.ndim)
    scaled = t("mul", _standardized(t, call, x, axes, center=call.node.op == "LayerNormalization"), scale)
    return scaled if bias is None else t("add", scaled, bias)


@operation("InstanceNormalization")
def instance_norm(t: Tracer, call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    standard = _standardized(t, call, x, range(2, x.ndim))
    return t("add", t("mul", standard, _by_channel(t, scale, x)), _by_channel(t, bias, x))


@operation("BatchNormalization")
def batch_norm(t: Tracer, call: Call, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """A factor and a shift, which a layer before it takes into its weights."""
    if call.get("training_mode"):
        raise Unsupported("it normalises by the batch; export the model in evaluation mode")
    factor = t("div", scale, t("sqrt", t("add", variance, call.get("epsilon", 1e-5))))
    shift = t("sub", bias, t("mul", mean, factor))
    return t("add", t("mul", x, _by_channel(t, factor, x)), _by_channel(t, shift, x))


@operation("LpNormalization")
def lp_norm(t: Tracer, call: Call, x: Tensor) -> Tensor:
    norm = _REDUCTIONS[f"ReduceL{call.get('p', 2)}"](t, x, [call.get("axis", -1)], True)
    return t("where", t("equal", norm, 0.0), 0.0, t("div", x, norm))
