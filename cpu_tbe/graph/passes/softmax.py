"""Softmax becomes maps and reductions, in which a masked key is exactly nothing, however the mask was spelled.

That is what the source gives as long as a query has some key that is not masked, and scores far above the others.
This pass checks the best score that is left, and `outweigh` those that are masked.
A row that needs any other query runs again by the plain plan, which leaves masks as they are.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cpu_tbe.graph.ir.arithmetic import (
    RETRY,
    Map,
    Product,
    apply,
    function_of,
    negation,
    operands_of,
    product,
    reduce,
    reduce_in_place,
)
from cpu_tbe.graph.ir.leaves import Constant
from cpu_tbe.graph.ir.sequences import Along
from cpu_tbe.graph.ir.sizes import largest, typical
from cpu_tbe.graph.ir.values import BOOL, Value, in_order, is_fixed, make, rewrite
from cpu_tbe.graph.ir.views import PICKED, Reshape, View, arranged, filled, under, uniform, varying_axes, with_axis

MASKED = -1e4  # a score that is set to this or less, or has that much added, stands for a key that is left out
LARGEST_TOP = 1e3  # in magnitude, of a query's best score, for MASKED to be nothing beside it
FEWEST_MASKED_KEYS = 24  # where all queries have one mask, fewer are not worth skipping
FEWEST_TILED_QUERIES = 64


class Mask(NamedTuple):
    """It marks the keys at which `value` is `floor` or less. A floor is MASKED before any scaling that follows."""

    value: Value
    floor: float
    added: tuple[tuple[Value, float], ...]  # to it on the way to the softmax, each with the floor at that point


def _has_huge_constant(value: Value) -> bool:
    arrays = (other.op.array for other in in_order([value]) if isinstance(other.op, Constant))
    return any(array.dtype.kind == "f" and abs(array).max(initial=0) >= -MASKED for array in arrays)


def _unmasked(
    scores: Value, found: list[Mask], floor: float = MASKED, added: tuple[tuple[Value, float], ...] = ()
) -> tuple[Value, Value]:
    """What the scores are where they are not masked, and where that is. Their masks are put in `found`."""
    inner, everywhere = under(scores), filled(True, scores.shape, BOOL)
    if isinstance(inner.op, Reshape):
        parts = [make(inner.op, [x], inner.shape, x.dtype) for x in _unmasked(inner.args[0], found, floor, added)]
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
                found.append(Mask(args[side], floor, added))
                x, live = _unmasked(args[3 - side], found, floor, added)
                return x, apply("min", live, negation(args[0]) if side == 1 else args[0])
    if name == "add" or (name == "sub" and args[1].is_cheap):
        left, right = args[0], apply("neg", args[1]) if name == "sub" else args[1]
        x, live = _unmasked(left, found, floor, (*added, (right, floor)))
        y, other = _unmasked(right, found, floor, (*added, (left, floor)))
        if uniform(live := apply("min", live, other)) is None:
            return apply("add", x, y), live
    if scores.is_cheap and varying_axes(scores) and _has_huge_constant(scores):
        found.append(Mask(scores, floor, added))
        return scores, apply("less", floor, scores)
    if name in ("mul", "div") and numbers[1] is not None and 0 < numbers[1] < math.inf:
        x, live = _unmasked(args[0], found, floor / numbers[1] if name == "mul" else floor * numbers[1], added)
        return apply(name, x, args[1]), live
    return scores, everywhere


def depends_on_query(live: Value) -> bool:
    """Whether a mask, whose last axis is the keys, has another axis."""
    return any(live.shape[axis] != 1 for axis in varying_axes(live) if axis != len(live.shape) - 1)


def _is_reduced_over_keys(softmax: Value, users: Mapping[Value, list[Value]], roots: Collection[Value]) -> bool:
    """Whether each use takes all of a query's keys together. Any other could skip a query, and so its check."""
    seen = [(softmax, len(softmax.shape) - 1)]
    for value, keys in seen:
        if value in roots:
            return False
        for user in users[value]:
            op, axis = user.op, keys
            if isinstance(op, View):
                axis = op.axes[keys]
                if axis == PICKED or user.shape[axis] != value.shape[keys] or op.axes.count(axis) > 1:
                    return False
            elif isinstance(op, Reshape) and not op.axis <= keys <= op.axis + (not op.splits):
                axis += (keys > op.axis) * (1 if op.splits else -1)
            elif not isinstance(op, Map | Product) or (len(user.loops) > len(user.shape)) != (keys == len(user.shape)):
                return False
            if axis < len(user.shape) and (user, axis) not in seen:
                seen.append((user, axis))
    return True


def _skipping(roots: Sequence[Value]) -> dict[Value, list[Mask]]:
    """The softmaxes that skip their masked keys."""
    users, skipping = defaultdict[Value, list[Value]](list), {}
    for user in (order := in_order(roots, is_fixed)):
        for arg in user.args:
            users[arg].append(user)
    for softmax in order:
        if softmax.op == Along("softmax") and not is_fixed(softmax) and _is_reduced_over_keys(softmax, users, roots):
            _, live = _unmasked(softmax.args[0], masks := list[Mask]())
            if uniform(live) is None and (largest(live.shape[-1]) >= FEWEST_MASKED_KEYS or depends_on_query(live)):
                skipping[softmax] = masks
    return skipping


def masks_taken(roots: Sequence[Value]) -> list[Mask]:
    return [mask for masks in _skipping(roots).values() for mask in masks]


def _expanded(scores: Value, masks: bool) -> tuple[Value, bool]:
    """And whether it is checked, and so is never NaN."""
    axis, keys = len(scores.shape) - 1, scores.shape[-1]
    x, live = _unmasked(scores, []) if masks else (scores, None)
    if not live or uniform(live) is not None:
        raised, live = apply("exp", apply("sub", scores, reduce_in_place("max", scores, axis))), None
    else:
        top = reduce("max", apply("where", live, x, -math.inf))
        top = with_axis(apply(RETRY, top, apply("less", apply("abs", top), LARGEST_TOP)), axis, keys)
        raised = apply("where", live, apply("exp", apply("sub", x, top)), 0)
    return apply("mul", raised, apply("div", 1, reduce_in_place("add", raised, axis))), bool(live)


def expand_softmax(roots: Sequence[Value], masks: bool) -> list[Value]:
    is_checked: dict[Value, bool] = {}  # for each softmax
    skipping = _skipping(roots) if masks else {}

    def rule(old: Value, value: Value) -> Value:
        if isinstance(value.op, Along) and value.op.kind == "softmax":
            result, checked = _expanded(value.args[0], old in skipping)
            is_checked[under(result)] = checked
            return result
        if function_of(value) == "differs" and value.args[0] is value.args[1] and is_checked.get(under(value.args[0])):
            return filled(False, value.shape, BOOL)
        for side in (0, 1) if value.op == Product() and uniform(value.args[2]) == 0 else ():
            if under(weights := value.args[side]) in is_checked and function_of(under(weights)) == "mul":
                raised, factor = operands_of(weights)
                shape = under(weights).shape
                is_tiled = sum(largest(size) >= FEWEST_TILED_QUERIES for size in shape) > 1
                is_smaller = typical(value.shape) < typical(shape) * 2
                if len(value.shape) not in varying_axes(factor) and is_smaller and not is_tiled:
                    # The sums are fewer than the weights, so it is they that are divided. Tiles would run twice.
                    return apply(
                        "mul", product(raised, value.args[1 - side]), arranged(factor, range(len(value.shape)))
                    )
        return value

    return rewrite(roots, rule)
