"""How large a tensor can be, found without computing it.

A norm bounds its result whatever it reads, and a layer stretches its input by no more than its weights allow. So most
bounds follow from the weights alone, and the others from the rows and inputs that are fetched anyway. Only a value
that no rule here covers is computed in order to be measured.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cpu_tbe.graph.ir.arithmetic import (
    TAKE,
    Check,
    Map,
    Product,
    apply,
    cast,
    function_of,
    is_layer,
    operands_of,
    reduce,
    seen_like,
)
from cpu_tbe.graph.ir.leaves import number
from cpu_tbe.graph.ir.sequences import Along
from cpu_tbe.graph.ir.values import BOOL, FLOAT32, Op, Value, is_fixed, make
from cpu_tbe.graph.ir.views import Concat, Reshape, View, arranged, filled, under, uniform, varying_axes, view
from cpu_tbe.graph.passes.layers import as_layer
from cpu_tbe.system.arrays import Array

_DEEPEST = 150  # rules, one inside another
_AT_MOST_ONE = ("sigmoid", "tanh", "erf", "sin", "cos")
_NO_LARGER = ("neg", "abs", "relu", "to_float32", "to_float64")
_POWER = 8  # of a Gram matrix; with n rows, the bound is within n ** (1 / 32) of the truth


@dataclass(frozen=True)
class Stretch(Op):
    """Of weights: a little more than the largest singular value of each matrix along the last two axes."""

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        wide = args[0].astype(np.float64)
        wide = wide if wide.shape[-2] < wide.shape[-1] else wide.swapaxes(-1, -2)
        with np.errstate(all="ignore"):
            power = np.linalg.matrix_power(wide @ wide.swapaxes(-1, -2), _POWER)
            return np.asarray(np.linalg.norm(power, axis=(-2, -1)) ** (0.5 / _POWER), np.float32)

    def __str__(self) -> str:
        return "stretch"


def scalar(number: float) -> Value:
    return filled(number, (), FLOAT32)


def _most(x: Value) -> Value:
    while x.shape:
        x = reduce("max", x)
    return x


def _measured(value: Value, axis: int | None) -> Value:
    x = cast(value, FLOAT32)
    return _most(apply("abs", x)) if axis is None else apply("sqrt", _most(reduce("add", apply("mul", x, x), axis)))


def _spread(largest: Value, value: Value, axis: int | None) -> Value:
    """A length along an axis, from a bound on each of the terms."""
    return largest if axis is None else apply("mul", largest, apply("sqrt", cast(number(value.shape[axis]), FLOAT32)))


def _squares_in(value: Value) -> tuple[Value, float, float] | None:
    """x, c and p, if it is at least c (the sum of x squared) ** p; or at most that, for a negative p."""
    inner = under(value)
    if inner.op == Map(0, "add"):
        terms = inner.args[0] if inner is value else seen_like(value, inner.args[0])
        factors = operands_of(terms) if function_of(under(terms)) == "mul" else ()
        return (factors[0], 1, 1) if factors and factors[0] is factors[1] else None
    if (name := function_of(inner)) not in ("sqrt", "add", "max", "mul", "div") or value.dtype.kind != "f":
        return None
    numbers = list(map(uniform, args := operands_of(value)))
    side = int(numbers[0] is not None)
    known = 1 if name == "sqrt" else numbers[1 - side]
    if known is None or not known >= 0 or not (found := _squares_in(args[-side])):
        return None
    x, factor, power = found
    if name == "sqrt":
        return x, factor**0.5, power / 2
    if name in ("add", "max"):
        return found if power > 0 else None
    if not known or not factor:
        return None
    if name == "div" and side:
        return x, known / factor, -power
    return x, factor * known if name == "mul" else factor / known, power


def _normalised(x: Value, factor: Value) -> tuple[int, float] | None:
    """The axis along which the factor brings `x` to a known length at most, and that length."""
    found, rank = _squares_in(factor), len(x.shape)
    for axis in range(rank) if found and found[2] == -0.5 else ():
        axes = [rank if other == axis else other for other in range(rank)]
        if found and found[0] is view(x, (*x.shape, x.shape[axis]), axes):
            return axis, found[1]
    return None


class Magnitudes:
    def __init__(self) -> None:
        self._known: dict[tuple[Value, int | None], Value] = {}
        self._depth = 0

    def of(self, value: Value, axis: int | None = None) -> Value:
        """A float32 scalar that no element's size exceeds; or no vector's length along an axis."""
        if (value, axis) not in self._known:
            self._depth += 1
            found = self._by_rule(value, axis) if self._depth < _DEEPEST else None
            self._depth -= 1
            if not found and axis is None and value.shape and not value.is_cheap and not is_fixed(value):
                found = self._known.get((value, len(value.shape) - 1))  # which spares a second pass over it
            self._known[value, axis] = found or _measured(value, axis)
        return self._known[value, axis]

    def _by_rule(self, value: Value, axis: int | None) -> Value | None:
        op = value.op
        if value.dtype == BOOL or (isinstance(op, Along) and op.kind == "softmax"):
            return _spread(scalar(1), value, axis)
        if is_fixed(value) and not isinstance(op, View):
            return None
        if axis is not None and (found := self._of_layer(value, axis)):
            return found
        if isinstance(op, View):
            if axis is not None and op.axes.count(axis) == 1:
                return self.of(value.args[0], op.axes.index(axis))
            return _spread(self.of(value.args[0]), value, axis)
        if isinstance(op, Reshape):
            (x,), at = value.args, op.axis
            if axis is None or axis < at:
                return self.of(x, axis)
            if op.splits:
                return self.of(x, max(at, axis - 1))
            return _spread(self.of(x, axis + 1), x, at if axis == at else None)
        if isinstance(op, Concat):
            parts = (self.of(part, axis) for part in value.args)
            return functools.reduce(functools.partial(apply, "add" if axis == op.axis else "max"), parts)
        if isinstance(op, Product):
            return apply("add", self._of_product(value, axis), self.of(value.args[2], axis))
        return self._of_function(value, axis) if value.dtype.kind in "fi" else None

    def _of_layer(self, value: Value, axis: int) -> Value | None:
        """Through views, so that only one head's share of the weights counts."""
        if not (parts := value.args if is_layer(value) else as_layer(value)):
            return None
        (x, weights, start), inputs = parts, len(value.shape)
        matrix = arranged(weights, [*sorted({*varying_axes(weights)} - {axis, inputs}), inputs, axis])
        if axis in varying_axes(x) or not is_fixed(matrix):
            return None
        stretch = _most(make(Stretch(), [matrix], matrix.shape[:-2], FLOAT32))
        return apply("add", apply("mul", stretch, self.of(x, inputs)), self.of(start, axis))

    def _of_product(self, value: Value, axis: int | None) -> Value:
        (x, y, _), terms = value.args, len(value.shape)
        for shares, other in ((x, y), (y, x)):
            axes = varying_axes(shares)
            if under(shares).op == Along("softmax") and axis not in axes:
                own = shares.op.axes if isinstance(shares.op, View) else axes
                if own[-1] == terms and own.count(terms) == 1:
                    return self.of(other, axis)  # a mean is no larger than the largest
        return _spread(apply("mul", self.of(x, terms), self.of(y, terms)), value, axis)

    def _of_function(self, value: Value, axis: int | None) -> Value | None:
        name, args = function_of(value), value.args
        if name in _AT_MOST_ONE:
            return _spread(scalar(1), value, axis)
        if name in _NO_LARGER or isinstance(name, Check):
            return self.of(args[0], axis)
        if name == TAKE:
            return _spread(self.of(args[0]), value, axis)
        if name in ("add", "sub", "min", "max", "where"):
            return apply("add", self.of(args[-2], axis), self.of(args[-1], axis))
        if name != "mul" and (name != "div" or uniform(args[0]) == 1):
            return None
        x, y = args[0], args[1] if name == "mul" else apply("div", 1, args[1])
        if found := _normalised(x, y) or _normalised(y, x):
            return _spread(scalar(found[1]), value, None if axis == found[0] else axis)
        x, y = sorted((x, y), key=lambda z: (axis not in varying_axes(z), z.is_cheap or is_fixed(under(z))))
        return apply("mul", self.of(x, axis), self.of(y))
