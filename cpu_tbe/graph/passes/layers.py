"""Biases, BatchNorm and ReLU become part of the layer before them, and each layer gets its number format."""

from collections.abc import Sequence
from dataclasses import replace

from cpu_tbe.graph.definition import Graph
from cpu_tbe.graph.ir.arithmetic import Format, Product, apply, function_of, is_layer
from cpu_tbe.graph.ir.leaves import Weight
from cpu_tbe.graph.ir.sizes import count
from cpu_tbe.graph.ir.values import Value, in_order, is_fixed, readers, rewrite
from cpu_tbe.graph.ir.views import under, varying_axes, with_axis


def weight_of(layer: Value) -> str | None:
    """The name of the largest weight that a layer's matrix is made of."""
    weights = [value for value in in_order([under(layer.args[1])]) if isinstance(value.op, Weight)]
    largest = max(weights, key=lambda weight: count(weight.shape), default=None)
    return largest.op.name if largest and isinstance(largest.op, Weight) else None


def choose_formats(roots: Sequence[Value], graph: Graph) -> list[Value]:
    formats: dict[str | None, Format] = {**dict.fromkeys(graph.int16, "int16"), **dict.fromkeys(graph.int8, "int8")}

    def rule(_: Value, value: Value) -> Value:
        format = is_layer(value) and formats.get(weight_of(value))
        return value.rebuilt(value.args, op=Product(format=format)) if format else value

    return rewrite(roots, rule) if formats else list(roots)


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
