"""Operations that compute: elementwise maps with their reductions, and products."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import numpy as np

from cpu_tbe.graph.ir.functions import FUNCTIONS, neutral
from cpu_tbe.graph.ir.leaves import Constant, Count, number
from cpu_tbe.graph.ir.sizes import Scope, Size, at_most, count
from cpu_tbe.graph.ir.values import BOOL, INT64, Box, DType, Op, Value, is_fixed, make
from cpu_tbe.graph.ir.views import (
    arranged,
    array_of,
    constant,
    filled,
    replaced,
    under,
    uniform,
    varying_axes,
    view,
    with_axis,
)
from cpu_tbe.system.arrays import Array

T = TypeVar("T")
_MOST_FOLDED = 1 << 24  # elements of a constant that is computed at once
# `take` reads its first operand's last axis at its second, and `check` gives its first where its second is true.
TAKE = "take"


@dataclass(frozen=True)
class Check:
    """Stands for a function's name. A row is refused where the second operand is false."""

    problem: str
    columns: tuple[str, ...] = ()  # that the values come from

    def __str__(self) -> str:
        return "check"


RETRY = Check("an assumption of the fast plan does not hold")  # such a row runs again, by the plain plan


class Refused(Exception):
    """The interpreter's row failed a check; or, while the fast plan is made, every row would fail its assumption."""


Expression: TypeAlias = int | tuple[Any, ...]  # an operand's number, or a function and its expressions


def fold(expression: Expression, operand: Callable[[int], T], function: Callable[..., T]) -> T:
    """Each distinct part is visited once."""
    return _fold(expression, operand, function, {})


def _fold(expression: Expression, operand: Callable[[int], T], function: Callable[..., T], done: dict[Any, T]) -> T:
    if expression not in done:
        if isinstance(expression, int):
            done[expression] = operand(expression)
        else:
            done[expression] = function(expression[0], *(_fold(x, operand, function, done) for x in expression[1:]))
    return done[expression]


def _numpy(name: str | Check, *operands: Array) -> Array:
    if isinstance(name, Check):
        if not operands[1].all():
            raise Refused(name)
        return operands[0]
    if name == TAKE:
        index = np.clip(operands[1], 0, operands[0].shape[-1] - 1)
        return np.take_along_axis(operands[0], index[..., None], -1)[..., 0]
    return np.asarray(FUNCTIONS[name].numpy(*operands))


@dataclass(frozen=True)
class Map(Op):
    """An expression of its operands, which all have the shape of its loops; perhaps reduced over the last of those."""

    expression: Expression
    reduce: str | None = None
    interleaved: bool = False  # whether a sum goes through 16 partial sums, which a vector along its axis holds

    @functools.cached_property
    def function(self) -> Any:
        """If it applies just one to its operands, in order. Before fusion, each map does that or only reduces."""
        if self.reduce or isinstance(self.expression, int):
            return None
        return self.expression[0] if self.expression[1:] == tuple(range(len(self.expression) - 1)) else None

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        with np.errstate(all="ignore"):
            result = fold(self.expression, args.__getitem__, _numpy)
            if self.reduce:
                function: Any = FUNCTIONS[self.reduce].numpy
                result = function.reduce(result, -1, result.dtype, initial=neutral(self.reduce, value.dtype))
        return np.asarray(result)

    def simplified(self, value: Value) -> Value:
        rank = len(value.shape)
        if self.reduce and self.expression == 0:
            if value.loops[-1] == 1:
                return arranged(value.args[0], range(rank))
            if uniform(value.args[0]) == neutral(self.reduce, value.dtype):
                return filled(neutral(self.reduce, value.dtype), value.shape, value.dtype)
        elif self.function and (simpler := _simpler(value)):
            return simpler
        if (order := _loop_order(rank, *[(varying_axes(arg), arg.scope) for arg in value.args])) != list(range(rank)):
            return _in_order(value, order)
        is_constant = is_fixed(value) and all(
            isinstance(under(arg).op, Constant) and not arg.symbols for arg in value.args
        )
        if is_constant and count(value.loops) <= _MOST_FOLDED:
            try:
                return constant(self.evaluate(value, [array_of(arg) for arg in value.args], (), ()))
            except Refused:  # which is then every row's fault, if an output needs it
                pass
        return value

    def __str__(self) -> str:
        text = fold(self.expression, "${}".format, lambda name, *parts: f"{name}({', '.join(parts)})")
        return f"{self.reduce} over {text}" if self.reduce else text


@functools.lru_cache(4096)
def _loop_order(rank: int, *operands: tuple[tuple[int, ...], Scope]) -> list[int]:
    """The axes along which anything varies, in the order in which the largest operand has them in memory."""
    orders = [([axis for axis in axes if axis < rank], scope) for axes, scope in operands]
    lead, _ = max(orders, key=lambda each: (len(each[0]), each[1]))
    others = sorted({axis for order, _ in orders for axis in order} - set(lead))
    return sorted(others + lead) if lead == sorted(lead) else others + lead


def _in_order(value: Value, order: Sequence[int]) -> Value:
    """A view of the same operation over only these axes."""
    rank, shape = len(value.shape), tuple(value.shape[axis] for axis in order)
    args = [arranged(arg, [*order, *range(rank, len(arg.shape))]) for arg in value.args]
    return view(make(value.op, args, shape, value.dtype, value.loops[rank:]), value.shape, order)


def function_of(value: Value) -> Any:
    return value.op.function if isinstance(value.op, Map) else None


def operands_of(value: Value) -> list[Value]:
    """Of a map or of a view of one, each seen through that view."""
    inner = under(value)
    if inner is value:
        return list(value.args)
    assert not inner.loops[len(inner.shape) :]
    return [seen_like(value, arg) for arg in inner.args]


def seen_like(value: Value, other: Value) -> Value:
    """`other` through the view that `value` is. Any further axes that it has come last."""
    op: Any = value.op
    more = other.shape[len(op.axes) :]
    axes = (*op.axes, *range(len(value.shape), len(value.shape) + len(more)))
    return view(other, (*value.shape, *more), axes, (*value.starts, *[0] * len(more)), (*op.steps, *[1] * len(more)))


def _span(value: Value) -> tuple[Size, Size] | None:
    """The least and the most of integers that are made of positions."""
    inner = under(value)
    if value.dtype.kind == "i" and (known := uniform(value)) is not None:
        return known, known
    if isinstance(inner.op, Count):
        return inner.starts[0], inner.starts[0] + (inner.shape[0] - 1 if inner.shape else 0)
    if value.reads_inputs or (name := function_of(inner)) not in ("add", "sub"):
        return None
    left, right = map(_span, operands_of(value))
    if not left or not right:
        return None
    return (left[0] + right[0], left[1] + right[1]) if name == "add" else (left[0] - right[1], left[1] - right[0])


def _compared(name: str, left: tuple[Size, Size], right: tuple[Size, Size]) -> bool | None:
    is_below, is_above = at_most(left[1] + 1, right[0]), at_most(right[1] + 1, left[0])
    never_above, never_below = at_most(left[1], right[0]), at_most(right[1], left[0])
    is_equal = never_above and never_below
    yes, no = {
        "less": (is_below, never_below),
        "at_most": (never_above, is_above),
        "equal": (is_equal, is_below or is_above),
        "differs": (is_below or is_above, is_equal),
    }[name]
    return True if yes else False if no else None


def _simpler(value: Value) -> Value | None:
    """What constants and positions decide, which is how a part that a mask hides drops out of a graph."""
    name, args = function_of(value), value.args
    known = [uniform(arg) for arg in args]
    if name == "where":
        return args[1] if args[1] is args[2] else None if known[0] is None else args[1 if known[0] else 2]
    if name == RETRY and known[1] is False:
        raise Refused(RETRY)  # now, because what it guards is a constant too, and would drop out with the check
    if isinstance(name, Check):
        return args[0] if known[1] else None
    if name == TAKE:
        return None if known[0] is None else filled(known[0], value.shape, value.dtype)
    if name in ("add", "mul", "min", "max"):
        for side in (0, 1):
            if known[side] == neutral(name, value.dtype):
                return args[1 - side]
            if known[side] is not None and ((name == "mul" and known[side] == 0) or value.dtype == BOOL):
                return args[side]
    is_masked_share = value.dtype.kind == "f" and known[0] == 0 and known[-1] is None
    if (name == "sub" and known[1] == 0) or (name == "div" and (known[1] == 1 or is_masked_share)):
        return args[0]
    if name in ("less", "at_most", "equal", "differs"):
        left, right = map(_span, args)
        if left and right and (truth := _compared(name, left, right)) is not None:
            return filled(truth, value.shape, BOOL)
    if name in ("add", "sub", "mul") and not value.shape and value.dtype == INT64:
        left, right = map(_span, args)
        if left and right and any(isinstance(arg.op, Count) for arg in args):
            return number({"add": left[0] + right[0], "sub": left[0] - right[0], "mul": left[0] * right[0]}[name])
    return None


@functools.lru_cache(1024)
def _of_one_function(name: str | Check, operands: int) -> Map:
    return Map((name, *range(operands)))


def apply(name: str | Check, *operands: Value | float) -> Value:
    """Values have one shape. A plain number takes the type of the last of them."""
    like = [operand for operand in operands if isinstance(operand, Value)][-1]
    args = [x if isinstance(x, Value) else filled(x, like.shape, like.dtype) for x in operands]
    dtype = args[0].dtype if isinstance(name, Check) else FUNCTIONS[name].result or args[-1].dtype
    return make(_of_one_function(name, len(args)), args, like.shape, dtype)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else apply(f"to_{dtype}", x)


def negation(x: Value) -> Value:
    return operands_of(x)[0] if function_of(under(x)) == "not" else apply("not", x)


def reduce(name: str, x: Value, axis: int = -1) -> Value:
    axis %= len(x.shape)
    x = arranged(x, [*replaced(tuple(range(len(x.shape))), axis), axis])
    return make(Map(0, name), [x], x.shape[:-1], x.dtype, x.shape[-1:])


def reduce_in_place(name: str, x: Value, axis: int) -> Value:
    """With the result repeated along the axis."""
    return with_axis(reduce(name, x, axis), axis, x.shape[axis])


def take(choices: Value, index: Value) -> Value:
    """`choices` has one more axis. An index outside it is moved to its nearest end, so check it first."""
    return make(Map((TAKE, 0, 1)), [choices, index], index.shape, choices.dtype)


Format: TypeAlias = Literal["fp32", "int16", "int8"]
QUANTIZED_BLOCK = 128  # the inputs of an integer layer that share a scale


@dataclass(frozen=True)
class Product(Op):
    """Its third operand, plus the products of the first two along their last axis, in order. All are float32.

    If one of the two is made of weights it is the second, and the product is a **layer**.
    """

    relu: bool = False
    format: Format = "fp32"
    is_cheap: ClassVar[bool] = False

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        with np.errstate(all="ignore"):
            result = args[2] + np.einsum("...k,...k->...", *args[:2], dtype=np.float64)
            return np.asarray(np.maximum(result, 0) if self.relu else result, args[2].dtype)

    def reads(self, value: Value, box: Box) -> list[Box]:
        return [box, box, box[:-1]]

    def simplified(self, value: Value) -> Value:
        (x, y, start), rank = value.args, len(value.shape)
        if uniform(x) == 0 or uniform(y) == 0 or value.loops[-1] == 0:
            return apply("relu", start) if self.relu else start
        if is_fixed(under(x)) and not is_fixed(under(y)):
            return value.rebuilt([y, x, start])
        of_x, of_y, of_start = ([axis for axis in varying_axes(arg) if axis < rank] for arg in value.args)
        columns = [axis for axis in of_y if axis not in of_x]
        if not columns and not is_fixed(under(y)) and set(of_x) - set(of_y):
            return value.rebuilt([y, x, start])
        last = sorted(columns)[-1:]
        if (order := [*sorted({*of_x, *of_y, *of_start} - {*last}), *last]) != list(range(rank)):
            return _in_order(value, order)
        return value

    def __str__(self) -> str:
        return "product" + (f" in {self.format}" if self.format != "fp32" else "") + " with relu" * self.relu


def product(x: Value, y: Value, start: Value | None = None, op: Product = Product()) -> Value:
    if x.dtype != np.float32:
        total = reduce("add", apply("mul", x, y))
        return total if start is None else apply("add", start, total)
    return make(op, [x, y, start or filled(0, x.shape[:-1], x.dtype)], x.shape[:-1], x.dtype, x.shape[-1:])


def is_layer(value: Value) -> bool:
    return isinstance(value.op, Product) and is_fixed(under(value.args[1]))
