"""Reductions, orders, softmax and the normalisations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.graph.ir.functions import neutral
from cpu_tbe.graph.ir.leaves import number
from cpu_tbe.graph.ir.sequences import Kind, along
from cpu_tbe.graph.ir.sizes import at_most, product
from cpu_tbe.graph.ir.values import BOOL, INT64
from cpu_tbe.graph.tracing.known import numbers
from cpu_tbe.graph.tracing.operations.base import Call, operation
from cpu_tbe.graph.tracing.operations.indexing import taken_along
from cpu_tbe.graph.tracing.operations.masked_writes import count_of
from cpu_tbe.graph.tracing.operations.rows import sorted_rows
from cpu_tbe.graph.tracing.tensor import Tensor
from cpu_tbe.graph.tracing.tracer import Tracer


def _counted(t: Tracer, x: Tensor) -> Tensor:
    """ONNX cannot add truths, but TorchScript's exporter may ask it to."""
    return t.cast(x, INT64) if x.dtype == BOOL else x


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
    keep = bool(call.get("keepdims", 1))
    if call.node.op == "ReduceSum" and len(axes) == x.ndim and (count := count_of(t, x)):
        return count.unsqueezed(*range(x.ndim * keep))
    return _REDUCTIONS[call.node.op](t, x if call.node.op in ("ReduceMax", "ReduceMin") else _counted(t, x), axes, keep)


def _position_of(t: Tracer, extreme: str, x: Tensor, axis: int, is_last: bool = False) -> Tensor:
    """NaN counts as the extreme, as in PyTorch."""
    is_extreme = t("max", t("equal", x, t.reduce(extreme, x, [axis])), t("differs", x, x))
    found = t("where", is_extreme, t.positions_along(x, axis), Tensor.of(number(0 if is_last else x.shape[axis] - 1)))
    return t.reduce("max" if is_last else "min", found, [axis])


@operation("ArgMax", "ArgMin")
def position_of_extreme(t: Tracer, call: Call, x: Tensor) -> Tensor:
    found = _position_of(t, call.node.op[3:].lower(), x, call.get("axis", 0), call.get("select_last_index", False))
    return found if call.get("keepdims", 1) else found.squeezed(call.get("axis", 0))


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


@operation("CumSum", "CumProd")
def running_total(t: Tracer, call: Call, x: Tensor, given: Tensor) -> Tensor:
    axis, x = numbers(given, "axis")[0] % x.ndim, _counted(t, x)
    size, name = x.shape[axis], "add" if call.node.op == "CumSum" else "mul"
    x = x.sliced(axis, size - 1, size, -1) if call.get("reverse") else x
    if call.get("exclusive"):
        first = t.aligned(t.constant(neutral(name, x.dtype), x.dtype), x.sliced(axis, 0, 1))[0]
        x = t.concat([first, x.sliced(axis, 0, size - 1)], axis)
    if name == "add":
        x = _along("running_sum", x, axis)
    else:
        is_before = t("at_most", t.positions(size), t.positions(size).unsqueezed(1))
        x = t.reduce(name, t("where", is_before, x.flat(axis).moved(axis, -1).unsqueezed(-2), 1), [-1], False)
        x = x.moved(-1, axis)
    return x.sliced(axis, size - 1, size, -1) if call.get("reverse") else x


@operation("Softmax", "LogSoftmax", "Hardmax")
def softmax(t: Tracer, call: Call, x: Tensor) -> Tensor:
    shape, axis = x.shape, call.get("axis", -1 if call.opset >= 13 else 1) % x.ndim
    if call.opset < 13:
        x = x.reshaped([*shape[:axis], product(shape[axis:])])
    if call.node.op == "Softmax":
        return _along("softmax", x, axis).reshaped(shape)
    if call.node.op == "Hardmax":
        return t.cast(t("equal", t.positions_along(x, axis), _position_of(t, "max", x, axis)), x.dtype).reshaped(shape)
    shifted = t("sub", x, t.reduce("max", x, [axis]))
    return t("sub", shifted, t("log", t.reduce("add", t("exp", shifted), [axis]))).reshaped(shape)


def _standardized(
    t: Tracer,
    call: Call,
    x: Tensor,
    axes: Sequence[int],
) -> tuple[Tensor, ...]:
    """With the mean, and the factor."""
    mean = t.constant(0, x.dtype) if call.node.op == "RMSNormalization" else _mean(t, x, axes)
    x = t("sub", x, mean)
    factor = t("div", 1.0, t("sqrt", t("add", _mean(t, t("mul", x, x), axes), call.get("epsilon", 1e-5))))
    return t("mul", x, factor), mean, factor


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.unsqueezed(*range(1, x.ndim - 1))


@operation("LayerNormalization", "RMSNormalization")
def layer_norm(t: Tracer, call: Call, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    standard, *others = _standardized(t, call, x.flat(-1), range(call.get("axis", -1) % x.ndim, x.ndim))
    return (t("add", t("mul", standard, scale), bias or 0), *others)


@operation("InstanceNormalization")
def instance_norm(t: Tracer, call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    standard = _standardized(t, call, x, range(2, x.ndim))[0]
    return t("add", t("mul", standard, _by_channel(scale, x)), _by_channel(bias, x))


@operation("GroupNormalization")
def group_norm(t: Tracer, call: Call, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Before opset 21, a scale was a group's and not a channel's."""
    groups = call["num_groups"]
    grouped = x.reshaped([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    standard = _standardized(t, call, grouped, range(2, grouped.ndim))[0]
    scale, bias = (y.reshaped([groups, y.shape[0] // groups, *[1] * (x.ndim - 2)]) for y in (scale, bias))
    return t("add", t("mul", standard, scale), bias).reshaped(x.shape)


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
