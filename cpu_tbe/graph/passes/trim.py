"""Where a mask makes the terms of a sum nothing, the range of the others is measured as the row runs."""

import math
from collections.abc import Iterator
from typing import Any

from cpu_tbe.graph.ir.arithmetic import Map, Product, apply, function_of, is_layer, negation, operands_of, reduce
from cpu_tbe.graph.ir.functions import neutral
from cpu_tbe.graph.ir.leaves import number, positions
from cpu_tbe.graph.ir.sizes import Scope, Size, bound, largest
from cpu_tbe.graph.ir.values import BOOL, Box, Value, make, measured
from cpu_tbe.graph.ir.views import Reshape, arranged, cut, under, uniform, varying_axes, view
from cpu_tbe.graph.passes.softmax import FEWEST_MASKED_KEYS, depends_on_query

_DEEPEST = 12


def _conditions(truth: Value) -> Iterator[Value]:
    """That must all hold."""
    if function_of(under(truth)) == "min":
        for part in operands_of(truth):
            yield from _conditions(part)
    else:
        yield truth


def _masks(value: Value, nothing: Any, is_factor: bool, depth: int = _DEEPEST) -> Iterator[Value]:
    """Truths of its shape, made from the inputs alone. It is `nothing` wherever one of them is false."""
    inner = under(value)
    name = function_of(inner)
    args = operands_of(value) if name and depth else []
    if isinstance(inner.op, Reshape) and depth:
        for mask in _masks(inner.args[0], nothing, is_factor, depth - 1):
            mask = make(inner.op, [mask], inner.shape, BOOL)
            yield mask if inner is value else make(value.op, [mask], value.shape, BOOL, starts=value.starts)
    elif args and name == "where" and nothing in (uniform(args[1]), uniform(args[2])):
        kept = 1 if uniform(args[2]) == nothing else 2
        if args[0].is_cheap:
            yield from _conditions(args[0] if kept == 1 else negation(args[0]))
        yield from _masks(args[kept], nothing, is_factor, depth - 1)
    elif nothing != 0 or value.dtype == BOOL:
        return
    elif args and str(name).startswith("to_") and args[0].dtype == BOOL and args[0].is_cheap:
        yield from _conditions(args[0])
    elif args and name in ("mul", "div", "neg", "relu"):
        for arg in args[: 1 + (name == "mul")]:
            yield from _masks(arg, 0, is_factor or name == "mul", depth - 1)
    elif is_factor and value.is_cheap and uniform(value) is None:
        yield apply("differs", value, 0)


def masks_over(weights: Value) -> list[Value]:
    """Of attention's scores or its weights."""
    return [*_masks(weights, 0, False), *_masks(weights, -math.inf, False)] if weights.dtype.kind == "f" else []


def masks_of(value: Value) -> list[Value]:
    """Of the terms of a reduction or a product, that vary along the axis that it reduces."""
    if isinstance(value.op, Map) and value.op.reduce and value.op.expression == 0:
        found = list(_masks(value.args[0], neutral(value.op.reduce, value.dtype), False))
    elif isinstance(value.op, Product) and not is_layer(value):
        found = [mask for side in value.args[:2] for mask in _masks(side, 0, True)]
    else:
        return []
    return [] if value.is_cheap else [mask for mask in found if len(value.shape) in varying_axes(mask)]


def _size(value: Value, high: Size) -> Size:
    known = uniform(value)
    return measured(value, bound(high)).size if known is None else int(known)


def live_range(value: Value, box: Box, scope: Scope) -> tuple[Size, Size] | None:
    """Along the axis that it reduces, for the part of its result in `box`, by masks of that scope or a wider one."""
    size, masks = value.loops[-1], [mask for mask in masks_of(value) if under(mask).scope <= scope]
    if any(under(mask).scope is Scope.CONTEXT and mask.reads_inputs for mask in masks):
        masks = [mask for mask in masks if under(mask).scope is not Scope.ROW]  # so that shared keys stay shared
    if not masks or (largest(size) < FEWEST_MASKED_KEYS and not any(map(depends_on_query, masks))):
        return None
    live, *others = (cut(mask, (*box, (0, size))) for mask in dict.fromkeys(masks))
    for other in others:
        live = apply("min", live, other)
    live = arranged(live, sorted({*varying_axes(live), len(box)}))
    while len(live.shape) > 1:
        live = reduce("max", live, 0)
    if not live.reads_inputs and not live.symbols and uniform(live):
        return None
    stop = reduce("max", apply("where", live, positions(size, 1), 0))
    stop = apply("max", stop, 0)
    first = apply("min", reduce("min", apply("where", live, positions(size), view(number(size), (size,), ()))), stop)
    return _size(first, size), _size(stop, size)
