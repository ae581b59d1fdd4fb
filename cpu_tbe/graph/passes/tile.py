"""Attention runs on a few queries at a time, so its memory grows with the length and not with its square.

Each tile measures which keys its own queries see, and so skips the blocks that a causal mask hides.
"""

from collections.abc import Sequence

from cpu_tbe.graph.ir.arithmetic import Map, Product, is_layer
from cpu_tbe.graph.ir.sequences import Tiles, new_step
from cpu_tbe.graph.ir.sizes import Scope, Size, bound, ceiling, largest, least
from cpu_tbe.graph.ir.values import Value, in_order, is_fixed, make, rewrite
from cpu_tbe.graph.ir.views import View, replaced, under, varying_axes
from cpu_tbe.graph.passes.need import narrowed
from cpu_tbe.graph.passes.softmax import FEWEST_TILED_QUERIES

QUERIES_PER_TILE = 32


def _long_axes(value: Value) -> list[int]:
    return [axis for axis in varying_axes(value) if largest(value.shape[axis]) >= FEWEST_TILED_QUERIES]


def has_two_lengths(value: Value) -> bool:
    return sum(not isinstance(value.shape[axis], int) for axis in _long_axes(value)) > 1


def _is_square(value: Value, squares: set[Value]) -> bool:
    """Whether it has an element for each pair of positions."""
    if len(axes := _long_axes(value)) < 2:
        return False
    if has_two_lengths(value):
        return True
    if not isinstance(value.op, Product):
        return not squares.isdisjoint(value.args)
    left, right = (set(varying_axes(side)) & set(axes) for side in value.args[:2])
    return not is_layer(value) and bool(left - right and right - left) and squares.isdisjoint(value.args[:2])


def _inside(order: Sequence[Value]) -> set[Value]:
    """The squares, and what lies between them, such as a softmax's sums."""
    squares, after, before = set[Value](), set[Value](), set[Value]()
    for value in order:
        if not is_fixed(under(value)) and not value.steps and _is_square(value, squares):
            squares.add(value)
        if value in squares or (not isinstance(value.op, Product) and not after.isdisjoint(value.args)):
            after.add(value)
    for value in reversed(order):
        if not isinstance(value.op, Product) and (value in before or (value in squares and value is under(value))):
            before.update(value.args)
        elif isinstance(value.op, Product) and not squares.isdisjoint(value.args[:2]):
            start = value.args[2]  # the sum over a few other keys, such as a summary token
            if isinstance(start.op, Product) and (weights := after.intersection(start.args[:2])):
                after.add(start)
                before.update([start, *weights])
    inside = squares | (after & before)
    return inside | {value for value in after if under(value) in inside}


def _tiled(value: Value, inside: set[Value], trims: bool) -> Value:
    read = sorted((arg for arg in value.args if arg in inside), key=lambda arg: -len(_long_axes(arg)))
    axes = [axis for arg in read for axis in _long_axes(arg) if axis < len(value.shape)]
    region = [other for other in in_order(read, lambda other: other not in inside) if other in inside]
    if not axes or (isinstance(value.op, Map) and all(x.is_cheap and isinstance(x.op, Map | View) for x in region)):
        return value  # a mask alone is never stored
    axis, size = axes[0], value.shape[axes[0]]
    step = new_step(ceiling(bound(size), QUERIES_PER_TILE))
    first: Size = step.size * QUERIES_PER_TILE
    box = replaced(value.box, axis, (first, first + least(QUERIES_PER_TILE, size - first)))
    scope = Scope.ROW if any(symbol.source and symbol.scope is Scope.ROW for symbol in value.symbols) else Scope.CONTEXT
    (part,) = narrowed([(value, box)], lambda x: x is not value and x not in inside, scope if trims else None, [step])
    return make(Tiles(axis, QUERIES_PER_TILE), [part], value.shape, value.dtype, starts=(step.size,))


def tile(roots: Sequence[Value], trims: bool) -> list[Value]:
    old_inside, inside = _inside(in_order(roots, is_fixed)), set[Value]()

    def rule(old: Value, value: Value) -> Value:
        if old in old_inside:
            inside.update([value, *[under(value)] * (under(old) in old_inside)])
            return value
        if not isinstance(value.op, Map | Product) or old_inside.isdisjoint(old.args):
            return value
        return _tiled(value, inside, trims)

    return rewrite(roots, rule) if old_inside else list(roots)
