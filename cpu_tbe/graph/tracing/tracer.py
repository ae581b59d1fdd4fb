"""What operations compute with: broadcasting, arithmetic, reductions and products of tensors."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import MixesSamples, Unsupported
from cpu_tbe.graph.ir import arithmetic, views
from cpu_tbe.graph.ir.arithmetic import Check, Map
from cpu_tbe.graph.ir.leaves import Constant, Read, Weight, number, positions
from cpu_tbe.graph.ir.sizes import Size, Symbol, at_most, count, divided, largest, product, substituted, symbols_of
from cpu_tbe.graph.ir.values import FLOAT32, DType, Value, in_order, make
from cpu_tbe.graph.tracing.tensor import Factor, Group, Rows, Tensor, counts_rows, group_of, own_sizes, size_of
from cpu_tbe.system.arrays import Array

MAX_ELEMENTS = 1 << 31  # of one tensor whose sizes are all fixed


class Narrowed(Exception):
    """The graph takes only some values of a length. It is traced again, with those."""

    def __init__(self, length: str, low: int, high: int) -> None:
        self.length, self.low, self.high = length, low, high


def columns_of(value: Value) -> tuple[str, ...]:
    reads = (other.op for other in in_order([value], lambda other: not other.reads_inputs))
    return tuple(x.feature if isinstance(x.feature, str) else x.name for x in reads if isinstance(x, Read))


class Tracer:
    """`usual` has a number that works for each length, and `weights` gives a weight's numbers by its name."""

    def __init__(self, usual: Callable[[str], int], weights: Callable[[str], Array]) -> None:
        self._usual, self._weights = usual, weights
        self.orders: dict[Symbol, Rows] = {}  # by their symbols for a row's own number
        self.conditions: list[Value] = []  # of the branches that are being traced
        self.lengths: dict[str, Size] = {}  # a number, for one that may have no other
        self.counts: dict[Value, Size] = {}  # of the true elements of masks, over the whole batch
        self.subsets: dict[tuple[Rows, Value], Rows] = {}

    def new_rows(self, size: Size, present: Value | None = None) -> Rows:
        rows = Rows(size, present)
        return self.orders.setdefault(rows.number, rows)

    def constant(self, array: Any, dtype: DType | None = None) -> Tensor:
        array = np.asarray(array, dtype)
        dense = views.constant(np.squeeze(array).astype(np.float32) if array.dtype == np.float16 else np.squeeze(array))
        return Tensor(dense, tuple(map(group_of, array.shape)))

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        parts = [views.with_axis(number(size), 0) for size in sizes]
        return Tensor.of(views.concat(parts, 0)) if parts else self.constant([], np.dtype(np.int64))

    def positions(self, size: Size, start: Size = 0) -> Tensor:
        return Tensor.of(positions(size, start))

    def positions_along(self, x: Tensor, axis: int) -> Tensor:
        return self.positions(x.shape[axis]).unsqueezed(*range(1, x.ndim - axis % x.ndim))

    def require(self, holds: Callable[..., bool], *sizes: Size, what: str) -> None:
        """Limits a length to those around its usual one for which something holds."""
        if holds(*sizes):
            return
        symbols = {symbol for size in sizes for symbol in symbols_of(size)}
        if any(map(counts_rows, sizes)):
            raise MixesSamples(f"{what} only for some numbers of rows")
        if not symbols:
            raise ValueError(f"{what} for no input: {list(sizes)}")
        symbol = symbols.pop()

        def works(length: int) -> bool:
            return holds(*(substituted(size, {symbol: length}) for size in sizes))

        if symbol.kind == "length" and not symbols and works(usual := self._usual(symbol.name)):
            low, high = largest(symbol.low), largest(symbol.high)
            first = low + bisect.bisect_left(range(low, usual), True, key=works)
            last = usual + bisect.bisect_left(range(usual + 1, high + 1), True, key=lambda n: not works(n))
            if (first, last) != (low, high):
                raise Narrowed(symbol.name, first, last)
        raise Unsupported(f"{what} only for some lengths: {list(sizes)}")

    def require_equal(self, left: Size, right: Size) -> None:
        for symbol in symbols_of(left) & symbols_of(right):
            shares = divided(left, symbol.size), divided(right, symbol.size)
            if symbol.kind == "batch" and shares[0] is not None and shares[1] is not None:
                left, right = shares[0], shares[1]
        self.require(lambda x, y: x == y or (at_most(x, y) and at_most(y, x)), left, right, what="its sizes agree")

    def _own_row(self, x: Value, axis: int, rows: Rows) -> Value:
        """Of an axis that was made without the batch, but stands for it."""
        inner, size = views.under(x), x.shape[axis]
        if axis not in views.varying_axes(x):
            return views.picked(x, axis, 0)
        if isinstance(inner.op, Map) and len(inner.loops) == len(inner.shape):
            parts = [self._own_row(operand, axis, rows) for operand in arithmetic.operands_of(x)]
            return make(inner.op, parts, views.replaced(x.shape, axis), x.dtype)
        if isinstance(x.op, views.Concat) and x.op.axis != axis:
            return views.concat([self._own_row(part, axis, rows) for part in x.args], x.op.axis - (x.op.axis > axis))
        if isinstance(inner.op, views.Concat) and inner is not x and views.is_whole(x):
            order = [other for other in views.varying_axes(x) if other != axis]
            own = self._own_row(inner, views.varying_axes(x).index(axis), rows)
            return views.view(own, views.replaced(x.shape, axis), [other - (other > axis) for other in order])
        if isinstance(size, int) and isinstance(inner.op, Constant | Weight):
            stored = inner.op.array if isinstance(inner.op, Constant) else np.squeeze(self._weights(inner.op.name))
            steps = np.diff(stored, axis=views.varying_axes(x).index(axis))
            if not steps.any():  # an exporter repeated it for each row
                return views.picked(x, axis, 0)
            if x.dtype.kind == "i" and (steps == steps.flat[0]).all():
                first, moved = views.picked(x, axis, 0), number(rows.number.size * int(steps.flat[0]))
                return arithmetic.apply("add", first, views.view(arithmetic.cast(moved, x.dtype), first.shape, ()))
        return views.picked(x, axis, rows.number.size)

    def with_rows(self, x: Tensor, axis: int, rows: Rows, place: int = 0) -> Tensor:
        """A tensor with no batch, of which the factor at that place along that axis is to be the batch."""
        value = self._own_row(x.value, x.first(axis) + place, rows)
        return Tensor(value, views.replaced(x.groups, axis, views.replaced(x.groups[axis], place, rows)))

    def _common(self, left: Group, right: Group) -> Group:
        """The coarsest factors of which both are made, or else their product."""
        lefts, rights, found = list(left), list(right), list[Factor]()
        while lefts and rights:
            x, y = lefts.pop(0), rights.pop(0)
            if isinstance(x, Rows) and isinstance(y, Rows) and x is not y:
                raise MixesSamples("it pairs each row with another one")
            if size_of(x) == size_of(y) or (not lefts and not rights):
                self.require_equal(size_of(x), size_of(y))
                found.append(y if isinstance(y, Rows) else x)
            elif not isinstance(x, Rows) and (rest := divided(x, size_of(y))) is not None:
                found, lefts = [*found, y], [rest, *lefts]
            elif not isinstance(y, Rows) and (rest := divided(y, size_of(x))) is not None:
                found, rights = [*found, x], [rest, *rights]
            else:
                lefts, rights = [x, *lefts], [y, *rights]
                break
        if not lefts and not rights:
            return tuple(found)
        if any(isinstance(factor, Rows) for factor in (*lefts, *rights)):
            raise MixesSamples("it pairs the batch with an axis of another kind")
        totals = [product(map(size_of, side)) for side in (lefts, rights)]
        self.require_equal(*totals)
        return (*found, totals[0])

    def _fitted(self, x: Tensor, axis: int, group: Group) -> Tensor:
        sizes = [size_of(factor) for factor in group]
        if x.groups[axis] == group or not x.groups[axis]:
            return x
        if len(group) == 1 and x.shape[axis] != sizes[0]:  # another formula for the same size
            x = x.along(axis, lambda value, at: views.sliced(value, at, 0, sizes[0]))
        x = x.regrouped(axis, sizes)
        for place, factor in enumerate(group):
            if isinstance(factor, Rows) and not x.has_rows(axis):
                if x.rows:
                    raise MixesSamples("it pairs each row with every other")
                x = self.with_rows(x, axis, factor, place)
        return x

    def aligned(self, *tensors: Tensor, apart: int | None = None) -> list[Tensor]:
        """Broadcast to the same groups, except along the axis `apart`."""
        rank = max(x.ndim for x in tensors)
        given, common = [Tensor(x.value, ((),) * (rank - x.ndim) + x.groups) for x in tensors], list[Group]()
        for axis in range(rank):
            group: Group = ()
            for x in given if apart is None or axis != apart % rank else ():
                group = (
                    self._common(group, x.groups[axis])
                    if group and x.groups[axis] not in ((), group)
                    else group or x.groups[axis]
                )
            common.append(group)
        if sum(isinstance(factor, Rows) for group in common for factor in group) > 1:
            raise MixesSamples("it pairs each row with every other")
        if not any(map(symbols_of, sizes := own_sizes(common))) and count(sizes) > MAX_ELEMENTS:
            raise Unsupported(f"it makes a tensor of shape {list(sizes)}; the limit is {MAX_ELEMENTS:,} values")
        return [self._broadcast(x, common, apart if apart is None else apart % rank) for x in given]

    def _broadcast(self, x: Tensor, common: Sequence[Group], apart: int | None) -> Tensor:
        groups = tuple(x.groups[axis] if axis == apart else group for axis, group in enumerate(common))
        if groups == x.groups:
            return x
        for axis, group in enumerate(groups):
            x = self._fitted(x, axis, group)
        firsts = [len(own_sizes(groups[:axis])) for axis in range(len(groups))]
        axes = [
            first + at for first, group in zip(firsts, x.groups, strict=True) for at in range(len(own_sizes([group])))
        ]
        return Tensor(views.view(x.value, own_sizes(groups), axes), groups)

    def expanded(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        for size in shape:
            self.require(at_most, 0, size, what="its sizes are not negative")
        groups = tuple(map(group_of, shape))
        return self.aligned(x, Tensor(views.filled(0, own_sizes(groups), x.dtype), groups))[0]

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        return x.holding(arithmetic.cast(x.value, np.dtype(dtype)))

    def exactly(self, x: Tensor, dtype: Any) -> Tensor:
        """A cast that refuses a row which it would change."""
        if x.dtype == dtype:
            return x
        is_same = self("equal", self.cast(result := self.cast(x, dtype), x.dtype), x)
        return self.checked(result, is_same, f"the model takes {dtype} here, which cannot hold that value")

    def __call__(self, name: str, *operands: Tensor | float) -> Tensor:
        """An elementwise function. Plain numbers take the type of the tensors."""
        plain = name == "where"  # its first operand is a truth
        dtype = np.result_type(*[x.dtype for x in operands[plain:] if isinstance(x, Tensor)] or [FLOAT32])
        given = [self.cast(x, dtype) if isinstance(x, Tensor) else self.constant(x, dtype) for x in operands[plain:]]
        tensors = self.aligned(*[x for x in operands[:plain] if isinstance(x, Tensor)], *given)
        return tensors[0].holding(arithmetic.apply(name, *(x.value for x in tensors)))

    def checked(self, x: Tensor, is_valid: Tensor, problem: str) -> Tensor:
        """`x`; but the row is refused, by the columns that `is_valid` comes from, where that is false."""
        x, is_valid = self.aligned(x, is_valid)
        check = Check(problem, columns_of(is_valid.value))
        return x.holding(arithmetic.apply(check, x.value, self.if_reached(is_valid, True).value))

    def if_reached(self, x: Tensor, other: Any) -> Tensor:
        """`other` for a row that takes another branch, or was filtered out. What is computed for it must not fail."""
        value = x.value
        for truth in filter(None, [*self.conditions, x.rows.present if x.rows else None]):
            value = arithmetic.apply("where", views.view(truth, value.shape, ()), value, other)
        return x.holding(value)

    def within(self, x: Tensor, low: Size, stop: Size, problem: str) -> Tensor:
        ends = [Tensor.of(number(end)) for end in (low, stop)]
        return self.checked(x, self("min", self("at_most", ends[0], x), self("less", x, ends[1])), problem)

    def reduce(self, name: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
        value, chosen = x.value, sorted({axis % x.ndim for axis in axes})
        for axis in reversed(chosen):
            if x.has_rows(axis):
                raise MixesSamples("it reduces over the batch")
            for own in reversed(range(x.first(axis), x.first(axis + 1))):
                value = arithmetic.reduce(name, value, own)
        kept = Tensor(value, tuple(() if axis in chosen else group for axis, group in enumerate(x.groups)))
        return kept if keep else kept.squeezed(*chosen)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        parts = [part for part in parts if part.shape != (0,)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        if any(part.has_rows(axis) for part in parts) and len({part.shape for part in parts}) == 1:
            axis %= parts[0].ndim  # whole batches, one after another, as when two towers share their layers
            both = self.stack(parts, axis)
            groups = both.groups[axis] + both.groups[axis + 1]
            return Tensor(both.value, (*both.groups[:axis], groups, *both.groups[axis + 2 :]))
        dtype = np.result_type(*(part.dtype for part in parts))
        parts = self.aligned(*(self.cast(part.flat(axis), dtype) for part in parts), apart=axis)
        opened = [part.opened(axis) for part in parts]
        return parts[0].closed(axis, views.concat([value for value, _ in opened], opened[0][1]))

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.concat([part.unsqueezed(axis) for part in parts], axis)

    def dot(self, left: Tensor, right: Tensor) -> Tensor:
        """The sum of their products along the last axis. The others are broadcast."""
        self.require_equal(left.shape[-1], right.shape[-1])
        left, right = self.aligned(left.flat(-1), right.flat(-1))
        (x, _), (y, _) = left.opened(-1), right.opened(-1)
        return Tensor(arithmetic.product(x, y), left.groups[:-1])

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """Both have two axes or more."""
        return self.dot(left.unsqueezed(-2), right.moved(-1, -2).unsqueezed(-3))

    def of_one_row(self, x: Tensor, axis: int, rows: Rows | None, batch: int) -> Tensor:
        """Its share of a tensor along whose `axis` the rows' shares lie one after another."""
        if not x.ndim and batch == 1:
            return x.unsqueezed(0)
        size = rows.size if rows else batch
        if axis >= x.ndim or (share := divided(x.shape[axis], size)) is None:
            raise MixesSamples(f"it has shape {list(x.shape)}, with no share for each row")
        if not rows:
            return x.sliced(axis, 0, share)
        if not x.rows:
            x = self.with_rows(x.regrouped(axis, [size, share]), axis, rows)
        if x.groups[axis][:1] != (rows,):
            raise MixesSamples("its rows are not in the order of the batch")
        return Tensor(x.value, views.replaced(x.groups, axis, x.groups[axis][1:]))
