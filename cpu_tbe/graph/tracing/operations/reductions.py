"""Reductions, orders, softmax and the normalisations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.graph.ir.leaves import number
from cpu_tbe.graph.ir.sequences import Kind, along
from cpu_tbe.graph.ir.sizes import at_most, product
from cpu_tbe.graph.tracing.known import numbers
from cpu_tbe.graph.tracing.operations.base import Call, operation
from cpu_tbe.graph.tracing.operations.indexing import taken_along
from cpu_tbe.graph.tracing.operations.rows import sorted_rows
from cpu_tbe.graph.tracing.tensor import Tensor
from cpu_tbe.graph.tracing.tracer import Tracer


def _mean(t: Tracer, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    total, count = t.reduce("add", x, axes, keep), Tensor.of(number(product(x.shape[axis] for axis in axes)))
    return t("div" if x.dtype.kind == "f" else "quotient", total, t.cast(count, x.dtype))


def _log_sum_exp(t: Tracer, x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    top = t.reduce("max", x, axes)
    top = t("where", t("less", t("abs", top), np.inf), top, 0)
    result = t("add", t("log", t.reduce("add", t("exp", t("sub", x, top)), axes)), top)
    return result if keep else result.squeezed(*axes)


_REDUCTIONS: dict[str, Any] = {
    "ReduceSum": lambda t, x, *how: t.reduce("add", x, *how),
    "ReduceProd": lambda t, x, *how: t.reduce("mul", x, *how),
    "ReduceMax": lambda t, x, *how: t.reduce("max", x, *how),
    "ReduceMin": lambda t, x, *how: t.reduce("min", x, *how),
    "ReduceMean": _mean,
    "ReduceL1": lambda t, x, *how: t.reduce("add", t("abs", x), *how),
    "ReduceL2": lambda t, x, *how: t("sqrt", t.reduce("add", t("mul", x, x), *how)),
    "ReduceSumSquare": lambda t, x, *how: t.reduce("add", t("mul", x, x), *how),
    "ReduceLogSum": lambda t, x, *how: t("log", t.reduce("add", x, *how)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operation(*_REDUCTIONS)
def reduction(t: Tracer, call: Call, x: Tensor, given: Tensor | None = None) -> Any:
    axes = call.integers("axes", given) or ([] if call.get("noop_with_empty_axes") else list(range(x.ndim)))
    return _REDUCTIONS[call.node.op](t, x, axes, bool(call.get("keepdims", 1)))


@operation("ArgMax", "ArgMin")
def position_of_extreme(t: Tracer, call: Call, x: Tensor) -> Tensor:
    """NaN counts as the extreme, as in PyTorch."""
    axis, is_last = call.get("axis", 0) % x.ndim, call.get("select_last_index", 0)
    is_extreme = t("max", t("equal", x, t.reduce(call.node.op[3:].lower(), x, [axis])), t("differs", x, x))
    places = t.positions(x.shape[axis]).unsqueezed(*range(1, x.ndim - axis))
    found = t("where", is_extreme, places, Tensor.of(number(0 if is_last else x.shape[axis] - 1)))
    return t.reduce("max" if is_last else "min", found, [axis], bool(call.get("keepdims", 1)))


def _along(kind: Kind, x: Tensor, axis: int) -> Tensor:
    return x.along(axis, lambda value, at: along(kind, value, at))


@operation("TopK")
def top(t: Tracer, call: Call, x: Tensor, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
    axis, (k,) = call.get("axis", -1) % x.ndim, [call["k"]] if given is None else numbers(given, "k")
    if x.has_rows(axis):
        return sorted_rows(t, x, k)
    t.require(at_most, k, x.shape[axis], what="it has enough values")
    places = _along("descending" if call.get("largest", 1) else "ascending", x, axis).sliced(axis, 0, k)
    return taken_along(t, x, places, axis), places


@operation("CumSum")
def running_sum(t: Tracer, call: Call, x: Tensor, given: Tensor) -> Tensor:
    axis = numbers(given, "axis")[0] % x.ndim
    size = x.shape[axis]
    x = x.sliced(axis, size - 1, size, -1) if call.get("reverse") else x
    if call.get("exclusive"):
        x = t.concat([t("mul", x.sliced(axis, 0, 1), 0), x.sliced(axis, 0, size - 1)], axis)
    x = _along("running_sum", x, axis)
    return x.sliced(axis, size - 1, size, -1) if call.get("reverse") else x


@operation("Softmax", "LogSoftmax")
def softmax(t: Tracer, call: Call, x: Tensor) -> Tensor:
    shape, axis = x.shape, call.get("axis", -1 if call.opset >= 13 else 1) % x.ndim
    if call.opset < 13:
        x = x.reshaped([*shape[:axis], product(shape[axis:])])
    if call.node.op == "Softmax":
        return _along("softmax", x, axis).reshaped(shape)
    shifted = t("sub", x, t.reduce("max", x, [axis]))
    return t("sub", shifted, t("log", t.reduce("add", t("exp", shifted), [axis]))).reshaped(shape)


def _standardized(t: Tracer, call: Call, x: Tensor, axes: Sequence[int], center: bool = True) -> Tensor:
    x = t("sub", x, _mean(t, x, axes)) if center else x
    variance = t("add", _mean(t, t("mul", x, x), axes), call.get("epsilon", 1e-5))
    return t("mul", x, t("div", 1.0, t("sqrt", variance)))


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.unsqueezed(*range(1, x.ndim - 1))


@operation("LayerNormalization", "RMSNormalization")
def layer_norm(t: Tracer, call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    axes = range(call.get("axis", -1) % x.ndim, x.ndim)
    scaled = t("mul", _standardized(t, call, x, axes, center=call.node.op == "LayerNormalization"), scale)
    return scaled if bias is None else t("add", scaled, bias)


@operation("InstanceNormalization")
def instance_norm(t: Tracer, call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    standard = _standardized(t, call, x, range(2, x.ndim))
    return t("add", t("mul", standard, _by_channel(scale, x)), _by_channel(bias, x))


@operation("BatchNormalization")
def batch_norm(t: Tracer, call: Call, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """A factor and a shift, which a layer before it takes into its weights."""
    if call.get("training_mode"):
        raise MixesSamples("it normalises by the batch; export the model in evaluation mode")
    factor = t("div", scale, t("sqrt", t("add", variance, call.get("epsilon", 1e-5))))
    shift = t("sub", bias, t("mul", mean, factor))
    return t("add", t("mul", x, _by_channel(factor, x)), _by_channel(shift, x))


@operation("LpNormalization")
def lp_norm(t: Tracer, call: Call, x: Tensor) -> Tensor:
    norm = _REDUCTIONS[f"ReduceL{call.get('p', 2)}"](t, x, [call.get("axis", -1)], True)
    return t("where", t("equal", norm, 0.0), 0.0, t("div", x, norm))
