"""With few queries, attention applies its layers to the queries and not to the keys and values.

q . (W x) becomes (W' q) . x, and the sum of p (W x) becomes W times the sum of p x.
"""

from collections.abc import Sequence

from cpu_tbe.graph.ir.arithmetic import Product, apply, is_layer, product, reduce
from cpu_tbe.graph.ir.sizes import typical
from cpu_tbe.graph.ir.values import Value, rewrite
from cpu_tbe.graph.ir.views import arranged, filled, under, uniform, varying_axes, with_axis
from cpu_tbe.graph.passes.layers import as_layer
from cpu_tbe.graph.passes.need import keep_needed


def _work(*sides: Value) -> int:
    """Of their product."""
    return typical(sides[0].shape[axis] for axis in {axis for side in sides for axis in varying_axes(side)})


def _reordered(value: Value, other: Value, layer: Value) -> Value | None:
    if not (parts := as_layer(layer)) or under(other).scope > under(layer).scope:
        return None
    x, weights, start = parts
    rank, wide = len(value.shape), with_axis(other, len(other.shape), x.shape[-1])
    first, second = (x, weights) if rank in varying_axes(x) else (weights, x)
    if rank in varying_axes(second):
        return None
    swapped = [*range(rank), rank + 1, rank]
    inner, outer = (
        product(arranged(wide, swapped), arranged(first, swapped)),
        arranged(second, [*range(rank), rank + 1]),
    )
    if 2 * (_work(wide, first) + _work(inner, outer)) > _work(x, weights) + _work(other, layer):
        return None
    of_biases = (
        filled(0, value.shape, value.dtype) if uniform(start) == 0 else reduce("add", apply("mul", other, start))
    )
    if rank not in varying_axes(start):
        of_biases = apply("mul", reduce("add", other), arranged(start, range(rank)))
    return product(inner, outer, apply("add", value.args[2], of_biases))


def reorder(roots: Sequence[Value]) -> list[Value]:
    changed = []

    def rule(_: Value, value: Value) -> Value:
        if value.op != Product() or is_layer(value) or value.steps:
            return value
        x, y, _ = value.args
        changed.append(found := _reordered(value, x, y) or _reordered(value, y, x))
        return found or value

    found = rewrite(roots, rule)
    return keep_needed(found, trims=False) if any(changed) else found
