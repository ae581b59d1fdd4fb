"""Biases, BatchNorm and ReLU become part of the layer before them, and each layer gets its number format."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cpu_tbe.graph.definition import Graph
from cpu_tbe.graph.ir.arithmetic import Product, apply, function_of, is_layer, product, seen_like
from cpu_tbe.graph.ir.leaves import Weight
from cpu_tbe.graph.ir.sizes import count
from cpu_tbe.graph.ir.values import Value, in_order, is_fixed, make, readers, rewrite
from cpu_tbe.graph.ir.views import (
    Copy,
    Reshape,
    View,
    arranged,
    concat,
    constant,
    sliced,
    split,
    under,
    uniform,
    varying_axes,
    view,
    with_axis,
)
from cpu_tbe.graph.kernels.quantize import int16_error
from cpu_tbe.graph.passes.raw import raw_inputs
from cpu_tbe.graph.weights import Weights
from cpu_tbe.system.arrays import Array

_NARROWEST = 64  # inputs and outputs of an integer layer; below it, scaling costs about what the products save
_MOST_INT16_ERROR = 1.3e-3  # a quarter of what int8 rows of 64 values do to a layer


def weight_of(layer: Value) -> str | None:
    """The name of the largest weight that a layer's matrix is made of."""
    weights = [value for value in in_order([under(layer.args[1])]) if isinstance(value.op, Weight)]
    largest = max(weights, key=lambda weight: count(weight.shape), default=None)
    return largest.op.name if largest and isinstance(largest.op, Weight) else None


def _matrix_axes(layer: Value) -> list[int]:
    rank = len(layer.shape)
    return [*sorted({*varying_axes(layer.args[1])} - {rank - 1, rank}), rank, rank - 1]


def _matrix(layer: Value) -> Value:
    """[..., inputs, outputs]."""
    return arranged(layer.args[1], _matrix_axes(layer))


def as_layer(value: Value) -> tuple[Value, Value, Value] | None:
    """The inputs, the weights and the biases that make it, each in its shape. The first two have one more axis."""
    op = value.op
    if isinstance(op, Product):
        x, weights, start = value.args
        return (x, weights, start) if is_layer(value) and not op.relu and not start.reads_inputs else None
    is_scaled = function_of(value) == "mul" and uniform(value.args[1]) is not None
    if not (isinstance(op, View) or (isinstance(op, Reshape) and op.splits) or is_scaled):
        return None
    if not (parts := as_layer(value.args[0])):
        return None
    if is_scaled:
        return parts[0], apply("mul", parts[1], uniform(value.args[1])), apply("mul", parts[2], uniform(value.args[1]))
    x, weights, start = (
        split(part, op.axis, *value.shape[op.axis :][:2]) if isinstance(op, Reshape) else seen_like(value, part)
        for part in parts
    )
    return x, weights, start


def is_wide(value: Value) -> bool:
    """Whether it is a layer that is large enough to gain from integers."""
    rank = len(value.shape)
    if not is_layer(value) or is_fixed(value) or not {rank - 1, rank} <= {*varying_axes(value.args[1])}:
        return False
    return not _matrix(value).symbols and min(count([size]) for size in value.loops[-2:]) >= _NARROWEST


def _in_int16(layer: Value, is_raw: Array) -> Value:
    """The raw inputs' share follows in floats. Zeros take their weights' place, so that no block of inputs moves."""
    assert isinstance(layer.op, Product)
    (x, y, start), rank, others = layer.args, len(layer.shape), np.flatnonzero(~is_raw)
    if not is_raw.any():
        return layer.rebuilt(layer.args, op=replace(layer.op, format="int16"))
    if len(others) < max(_NARROWEST, is_raw.sum()):
        return layer
    end, matrix = int(others[-1]) + 1, _matrix(layer)
    part = sliced(matrix, inputs := len(matrix.shape) - 2, 0, end)
    part = apply("mul", part, view(constant((~is_raw[:end]).astype(np.float32)), part.shape, [inputs]))
    # A matrix of its own, so that the slices that `context` cuts from it share one rounding.
    masked = view(make(Copy(), [part], part.shape, part.dtype), (*layer.shape, end), _matrix_axes(layer))
    total = product(sliced(x, rank, 0, end), masked, start, Product(format="int16"))
    runs = np.flatnonzero(np.diff(is_raw, prepend=False, append=False)).reshape(-1, 2).tolist()
    x, y = (concat([sliced(side, rank, first, stop - first) for first, stop in runs], rank) for side in (x, y))
    return product(x, y, total, layer.op)


def choose_formats(roots: Sequence[Value], graph: Graph) -> list[Value]:
    if not graph.int8 and not graph.int16:
        return list(roots)
    raw = raw_inputs(roots, [x for x in in_order(roots, is_fixed) if is_wide(x) and weight_of(x) in graph.int16])

    def rule(old: Value, value: Value) -> Value:
        if isinstance(value.op, Product) and is_layer(value) and weight_of(value) in graph.int8:
            return value.rebuilt(value.args, op=replace(value.op, format="int8"))
        return _in_int16(value, raw[old]) if old in raw else value

    return rewrite(roots, rule)


def suited_to_int16(roots: Sequence[Value], weights: Weights) -> set[str | None]:
    """The names of the int16 layers whose error is small with these weights."""
    products = [value for value in in_order(roots, is_fixed) if isinstance(value.op, Product)]
    in_parts, errors = {value.args[2] for value in products}, dict[str | None, list[float]]()
    for layer in (x for x in products if isinstance(x.op, Product) and x.op.format == "int16"):
        bias = arranged(layer.args[2], sorted({*varying_axes(layer.args[2]), len(layer.shape) - 1}))
        # A split layer's bias is there to cancel the means of its raw inputs.
        is_known = layer not in in_parts and is_fixed(bias) and not bias.symbols
        matrix, start = weights.values([_matrix(layer), bias if is_known else constant(np.zeros(1, np.float32))])
        largest = np.abs(start).reshape(-1, start.shape[-1]).max(0)
        errors.setdefault(weight_of(layer), []).append(int16_error(matrix, largest))
    return {name for name, each in errors.items() if np.max(each) <= _MOST_INT16_ERROR}


def _absorbed(name: str, layer: Value, other: Value) -> Value | None:
    x, weights, start = layer.args
    if not is_fixed(under(other)) or not is_fixed(under(start)):
        return None
    if name in ("add", "sub"):
        return layer.rebuilt([x, weights, apply(name, start, other)])
    if name in ("mul", "div") and is_layer(layer) and set(varying_axes(other)) <= set(varying_axes(weights)):
        factors = with_axis(other, len(other.shape), layer.loops[-1])
        return layer.rebuilt([x, apply(name, weights, factors), apply(name, start, other)])
    return None


def fold_into_layers(roots: Sequence[Value]) -> list[Value]:
    read_by = readers(roots)

    def rule(old: Value, value: Value) -> Value:
        name = function_of(value)
        for side in range(1 + (name in ("add", "mul"))) if name and name == function_of(old) else ():
            layer = value.args[side]
            if not isinstance(layer.op, Product) or layer.op.relu or len(read_by[old.args[side]]) > 1:
                continue
            if name == "relu":
                return layer.rebuilt(layer.args, op=replace(layer.op, relu=True))
            if len(value.args) == 2 and (larger := _absorbed(name, layer, value.args[1 - side])):
                return larger
        return value

    return rewrite(roots, rule)
