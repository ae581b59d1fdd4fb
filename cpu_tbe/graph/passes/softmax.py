"""Softmax becomes maps and reductions, in which a masked key is exactly nothing, however the mask was spelled.

That is what the source gives as long as a query has some key that is not masked. A row that needs a query with none
runs again by the plain plan, which leaves masks as they are.
"""

import math
from collections.abc import Sequence

from cpu_tbe.graph.ir.arithmetic import RETRY, apply, function_of, negation, operands_of, reduce, reduce_in_place
from cpu_tbe.graph.ir.leaves import Constant
from cpu_tbe.graph.ir.sequences import Along
from cpu_tbe.graph.ir.sizes import largest
from cpu_tbe.graph.ir.values import BOOL, Value, in_order, make, rewrite
from cpu_tbe.graph.ir.views import Reshape, filled, under, uniform, varying_axes, with_axis

MASKED = -1e4  # a score that is set to this or less, or has that much added, stands for a key that is left out
FEWEST_MASKED_KEYS = 24  # where all queries have one mask, fewer are not worth skipping


def _has_huge_constant(value: Value) -> bool:
    arrays = (other.op.array for other in in_order([value]) if isinstance(other.op, Constant))
    return any(array.dtype.kind == "f" and abs(array).max(initial=0) >= -MASKED for array in arrays)


def _unmasked(scores: Value, floor: float) -> tuple[Value, Value]:
    """What the scores are where they are not masked, and where that is. `floor` is MASKED before any scaling."""
    inner, everywhere = under(scores), filled(True, scores.shape, BOOL)
    if isinstance(inner.op, Reshape):
        parts = [make(inner.op, [x], inner.shape, x.dtype) for x in _unmasked(inner.args[0], floor)]
        x, live = (
            x if inner is scores else make(scores.op, [x], scores.shape, x.dtype, (), scores.starts) for x in parts
        )
        return x, live
    name = function_of(inner)
    args = operands_of(scores) if name else []
    numbers = [uniform(arg) for arg in args]
    if name == "where" and args[0].is_cheap:
        for side in (1, 2):
            if numbers[side] is not None and numbers[side] <= floor:
                x, live = _unmasked(args[3 - side], floor)
                return x, apply("min", live, negation(args[0]) if side == 1 else args[0])
    if name == "add" or (name == "sub" and args[1].is_cheap):
        (x, live), (y, other) = (
            _unmasked(args[0], floor),
            _unmasked(apply("neg", args[1]) if name == "sub" else args[1], floor),
        )
        if uniform(live := apply("min", live, other)) is None:
            return apply("add", x, y), live
    if scores.is_cheap and varying_axes(scores) and _has_huge_constant(scores):
        return scores, apply("less", floor, scores)
    if name in ("mul", "div") and numbers[1] is not None and 0 < numbers[1] < math.inf:
        x, live = _unmasked(args[0], floor / numbers[1] if name == "mul" else floor * numbers[1])
        return apply(name, x, args[1]), live
    return scores, everywhere


def depends_on_query(live: Value) -> bool:
    """Whether a mask, whose last axis is the keys, has another axis."""
    return any(live.shape[axis] != 1 for axis in varying_axes(live) if axis != len(live.shape) - 1)


def _expanded(scores: Value, masks: bool) -> Value:
    axis, keys = len(scores.shape) - 1, scores.shape[-1]
    x, live = _unmasked(scores, MASKED) if masks else (scores, None)
    if not live or uniform(live) is not None or (largest(keys) < FEWEST_MASKED_KEYS and not depends_on_query(live)):
        raised = apply("exp", apply("sub", scores, reduce_in_place("max", scores, axis)))
    else:
        top = reduce("max", apply("where", live, x, -math.inf))
        top = with_axis(apply(RETRY, top, apply("differs", top, -math.inf)), axis, keys)
        raised = apply("where", live, apply("exp", apply("sub", x, top)), 0)
    return apply("mul", raised, apply("div", 1, reduce_in_place("add", raised, axis)))


def expand_softmax(roots: Sequence[Value], masks: bool) -> list[Value]:
    def rule(_: Value, value: Value) -> Value:
        inner = under(value)
        if inner.op != Along("softmax"):
            return value
        result = _expanded(inner.args[0], masks)
        return result if inner is value else value.rebuilt([result])

    return rewrite(roots, rule)
