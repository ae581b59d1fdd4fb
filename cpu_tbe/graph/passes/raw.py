"""Which elements are raw numbers: made of a row's own numbers, with no table, layer or norm between.

Nothing is known of their size or their mean, so they must not share an integer layer's scale with other inputs.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from cpu_tbe.graph.ir.arithmetic import Map, function_of, is_layer
from cpu_tbe.graph.ir.elements import follow, is_fact, members, sets_of
from cpu_tbe.graph.ir.leaves import Pooled
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.sequences import Along, Scan, State, step_of
from cpu_tbe.graph.ir.sizes import Symbol
from cpu_tbe.graph.ir.values import BOOL, Value, is_fixed
from cpu_tbe.graph.ir.views import Concat, Reshape, View, under
from cpu_tbe.system.arrays import Array

_RAW = "raw"
_MIXED = "mixed"  # a sum over raw numbers and others. A norm by it leaves the others as small as they were beside those
_BOUNDED = ("sigmoid", "tanh", "erf", "sin", "cos")


def _everywhere(value: Value, member: str | None) -> Array:
    return sets_of([[member]], (1,) * len(value.shape))


def _flags(sets: Array) -> Array:
    return np.array([any(map(is_fact, each)) for each in sets.flat]).reshape(sets.shape)


def _is_length(value: Value) -> bool:
    """Whether it is a root of a sum, or made of one and constants alone."""
    is_root = False
    while not (isinstance(value.op, Map) and value.op.reduce):
        moving = {under(arg) for arg in value.args if not is_fixed(under(arg))}
        if len(moving) != 1 or not isinstance(value.op, Map | View | Reshape):
            return False
        is_root, value = is_root or function_of(value) in ("sqrt", "pow"), moving.pop()
    return is_root


def _special(value: Value, args: Sequence[Array]) -> Array | None:
    op, name, facts = value.op, function_of(value), {x for arg in args for x in members(arg) if is_fact(x)}
    is_bounded = value.dtype == BOOL or name in _BOUNDED or (isinstance(op, Along) and op.kind != "running_sum")
    if not facts or is_bounded or isinstance(op, Lookup) or is_layer(value):
        return _everywhere(value, None)
    if name in ("mul", "div") and _MIXED not in facts:
        for side in range(name == "div", 2):
            if all(_flags(arg).all() for arg in args) and _is_length(value.args[side]):
                return _everywhere(value, None)
    if name == "div" and not (x := under(value.args[0])).is_cheap and not is_fixed(x):  # as rows by their count
        return args[0]
    if name or isinstance(op, View | Reshape | Concat):
        return None
    is_mixed = any(x.ndim and (x.any(-1) != x.all(-1)).any() for x in map(_flags, args))
    return _everywhere(value, _MIXED if is_mixed or _MIXED in facts else _RAW)


def _of_function(name: str, _: Any, *operands: Hashable) -> Iterable[Hashable]:
    return list(filter(is_fact, operands[name == "where" :])) or [None]


def raw_inputs(roots: Sequence[Value], layers: Sequence[Value]) -> dict[Value, Array]:
    """For each layer, whether each of its inputs may be raw."""

    def of_input(value: Value) -> Array:
        return _everywhere(value, None if isinstance(value.op, Pooled) or value.dtype == BOOL else _RAW)

    def special(value: Value, args: Sequence[Array]) -> Array | None:
        is_raw_state = isinstance(value.op, State) and step_of(value) in raw_scans
        return _everywhere(value, _RAW) if is_raw_state else _special(value, args)

    raw_scans: set[Symbol] = set()
    while True:  # a scan's state is raw if its result turns out to be
        found = follow(roots if layers else (), of_input, _of_function, special)
        scans = {step_of(x) for x, sets in found.items() if isinstance(x.op, Scan) and _flags(sets).any()}
        if scans <= raw_scans:
            break
        raw_scans |= scans
    flags = {layer: _flags(found[layer.args[0]]) for layer in layers}
    return {
        layer: np.broadcast_to(x.reshape(-1, x.shape[-1]).any(0), tuple[Any, ...](layer.loops[-1:]))
        for layer, x in flags.items()
    }
