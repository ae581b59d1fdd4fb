"""Following whole numbers through a graph without running it: each element gets the set of what it can be.

A member of such a set is an int; None, for anything; or the caller's own **fact** about an input. The sets of a value
are an array of its rank. An axis of size 1 there speaks for all positions, so the result holds for every length.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from cpu_tbe.graph.ir.arithmetic import TAKE, Check, Map
from cpu_tbe.graph.ir.functions import FUNCTIONS
from cpu_tbe.graph.ir.leaves import Constant, Count, Read
from cpu_tbe.graph.ir.sizes import at_most
from cpu_tbe.graph.ir.values import BOOL, DType, Value, in_order
from cpu_tbe.graph.ir.views import PICKED, Concat, Reshape, View, replaced
from cpu_tbe.system.arrays import Array

Members: TypeAlias = frozenset[Any]
# Takes a function's name, its last operand's type, and one member for each operand, of which some are facts.
Rule: TypeAlias = Callable[..., Iterable[Hashable]]
_MOST_NUMBERS = 16  # that an element can be; with more, it counts as anything
_MOST_ELEMENTS = 1 << 14  # of one value that are told apart


def is_fact(member: Hashable) -> bool:
    return member is not None and not isinstance(member, int)


def members(sets: Array) -> Members:
    """What any of the elements can be."""
    return frozenset().union(*sets.flat)


def sets_of(each: Sequence[Iterable[Hashable]], shape: Sequence[int]) -> Array:
    return np.fromiter(map(frozenset, each), object, len(each)).reshape(shape)


def _union(*sets: Iterable[Hashable]) -> Members:
    found = frozenset().union(*sets)
    facts = frozenset(filter(is_fact, found))
    return found if len(found) - len(facts) <= _MOST_NUMBERS else facts | {None}


def _joined(sets: Array, *axes: int) -> Array:
    for axis in (axis for axis in axes if sets.shape[axis] > 1):
        lines = np.moveaxis(sets, axis, -1).reshape(-1, sets.shape[axis])
        sets = sets_of([_union(*line) for line in lines], replaced(sets.shape, axis, 1))
    return sets


def _few(operands: Sequence[Array]) -> Sequence[Array]:
    while math.prod(shape := np.broadcast_shapes(*(x.shape for x in operands))) > _MOST_ELEMENTS:
        operands = [_joined(x, int(np.argmax(shape))) for x in operands]
    return operands


def _whole(number: Any) -> int | None:
    return int(number) if float(number).is_integer() else None


def _results(rule: Rule, name: str, dtypes: tuple[DType, ...], *operands: Members) -> Members:
    def one(*chosen: Any) -> Iterable[Hashable]:
        if any(map(is_fact, chosen)):
            return rule(name, dtypes[-1], *chosen)
        if name == "where":
            return chosen[1:] if chosen[0] is None else [chosen[1 if chosen[0] else 2]]
        if None in chosen:
            return [0, 1] if (FUNCTIONS[name].result or dtypes[-1]) == BOOL else [None]
        with np.errstate(all="ignore"):
            return [_whole(FUNCTIONS[name].numpy(*map(np.array, chosen, dtypes)))]

    return _union(*itertools.starmap(one, itertools.product(*operands)))


def _viewed(value: Value, op: View, x: Array) -> Array:
    sizes = [1 if axis == PICKED else value.shape[axis] for axis in op.axes]
    x = _joined(
        x, *(own for own, pair in enumerate(zip(sizes, value.starts, strict=True)) if {*map(type, pair)} != {int})
    )
    axes = tuple(PICKED if count == 1 else axis for axis, count in zip(op.axes, x.shape, strict=True))
    shape: list[Any] = [size if axis in axes else 1 for axis, size in enumerate(value.shape)]
    starts: list[Any] = [0 if count == 1 else start for start, count in zip(value.starts, x.shape, strict=True)]
    return View(axes, op.steps).evaluate(value, [x], tuple(shape), starts)


def _reshaped(value: Value, op: Reshape, x: Array) -> Array:
    at = op.axis
    pair: Any = (value if op.splits else value.args[0]).shape[at : at + 2]
    own = range(at, at + 1 + (not op.splits))
    before, after = x.shape[:at], x.shape[own.stop :]
    if {*map(type, pair)} != {int} or math.prod(pair) > _MOST_ELEMENTS or all(x.shape[axis] == 1 for axis in own):
        return _joined(x, *own).reshape(*before, *[1] * (1 + op.splits), *after)
    if op.splits:
        return x.reshape(*before, *pair, *after)
    return np.broadcast_to(x, (*before, *pair, *after)).reshape(*before, -1, *after)


def _concatenated(value: Value, at: int, parts: Sequence[Array]) -> Array:
    sizes: list[Any] = [part.shape[at] for part in value.args]
    is_exact = {*map(type, sizes)} == {int} and sum(sizes) <= _MOST_ELEMENTS
    parts = parts if is_exact else [_joined(part, at) for part in parts]
    rest = np.broadcast_shapes(*(replaced(part.shape, at, 1) for part in parts))
    spread = [np.broadcast_to(x, replaced(rest, at, n if is_exact else 1)) for x, n in zip(parts, sizes, strict=True)]
    return np.concatenate(spread, at) if is_exact else _joined(np.concatenate(spread, at), at)


def _mapped(value: Value, op: Map, args: Sequence[Array], results: Callable[..., Members]) -> Array:
    dtypes = tuple(arg.dtype for arg in value.args)
    if isinstance(op.function, Check):
        return args[0]
    if op.function == TAKE or op.reduce:
        x = _joined(args[0], len(value.shape))[..., 0]
        if not op.reduce:
            return x
        is_a_term = op.reduce in ("min", "max") and at_most(1, value.loops[-1])
        rest = [] if is_a_term else [0, 1] if value.dtype == BOOL else [None]
        return sets_of([_union(results(op.reduce, dtypes * 2, each, each), rest) for each in x.flat], x.shape)
    args = np.broadcast_arrays(*_few(args))
    return sets_of(
        [results(op.function, dtypes, *each) for each in zip(*(x.flat for x in args), strict=True)], args[0].shape
    )


def follow(
    roots: Iterable[Value],
    of_input: Callable[[Value], Array],
    rule: Rule,
    special: Callable[[Value, Sequence[Array]], Array | None] = lambda value, args: None,
) -> dict[Value, Array]:
    """The sets of each value of a trace. `of_input` gives those of a `Read`, by `sets_of`.

    Checks, views and picks hand their sets on. A lookup, a product, a scan and the like give None, whatever they read.
    `special` may give any other value's sets instead, from those of its operands.
    """
    found: dict[Value, Array] = {}
    results = functools.cache(functools.partial(_results, rule))
    for value in in_order(roots):
        op, args, ones = value.op, [found[arg] for arg in value.args], (1,) * len(value.shape)
        is_small = not value.symbols and math.prod(list[Any](value.shape)) <= _MOST_ELEMENTS
        if 0 in value.shape:
            sets = sets_of([()], ones)
        elif isinstance(op, Read):
            sets = of_input(value)
        elif (own := special(value, args)) is not None:
            sets = own
        elif isinstance(op, Constant | Count) and is_small and (value.dtype.kind != "f" or not value.shape):
            numbers = op.evaluate(value, (), tuple[Any, ...](value.shape), list[Any](value.starts))
            sets = sets_of([[_whole(number)] for number in numbers.flat], numbers.shape)
        elif isinstance(op, View):
            sets = _viewed(value, op, args[0])
        elif isinstance(op, Reshape):
            sets = _reshaped(value, op, args[0])
        elif isinstance(op, Concat):
            sets = _concatenated(value, op.axis, args)
        elif isinstance(op, Map):
            sets = _mapped(value, op, args, results)
        else:
            sets = sets_of([[None]], ones)
        (found[value],) = _few([sets if len(set(sets.flat)) > 1 else sets_of([sets.flat[0]], ones)])
    return found
