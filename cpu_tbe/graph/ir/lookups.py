"""Rows of tables, and picking along an axis by a computed index."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from cpu_tbe.graph.ir.arithmetic import Map, Product, apply, take
from cpu_tbe.graph.ir.leaves import Count, number, positions
from cpu_tbe.graph.ir.sizes import Scope, symbols_of
from cpu_tbe.graph.ir.values import FLOAT32, Box, Op, Value, in_order, make
from cpu_tbe.graph.ir.views import Concat, Reshape, View, arranged, replaced, varying_axes, view

NO_ROW = -(2**63)  # an id that reads zeros. A missing value stays this, whatever is added to it on the way


@dataclass(frozen=True)
class Lookup(Op):
    """A row for each id; or, if it `sums`, the sum of the rows along the ids' last axis. A bad id refuses the row."""

    table: str
    sums: bool = False
    skips: bool = False  # whether -1 reads zeros too
    least_scope: ClassVar[Scope] = Scope.CONTEXT  # as a table may change between requests
    is_cheap: ClassVar[bool] = False

    def whole_loops(self, value: Value) -> Iterable[int]:
        return [len(value.shape) - 1]

    def covers(self, value: Value, box: Box) -> Box:
        """Rows are fetched before anything is measured, and outside any loop."""
        return tuple(
            each if all(symbol.kind == "length" for end in each for symbol in symbols_of(end)) else whole
            for each, whole in zip(super().covers(value, box), value.box, strict=True)
        )

    def reads(self, value: Value, box: Box) -> list[Box]:
        return [(*box[:-1], *value.args[0].box[len(box) - 1 :])]

    def simplified(self, value: Value) -> Value:
        (ids,), rank = value.args, len(value.shape) - 1
        if (order := [axis for axis in varying_axes(ids) if axis < rank]) == list(range(rank)):
            return value
        dense = arranged(ids, [*order, *range(rank, len(ids.shape))])
        rows = make(self, [dense], (*dense.shape[: len(order)], value.shape[-1]), FLOAT32)
        return view(rows, value.shape, [*order, rank])

    def __str__(self) -> str:
        return f"{'sum of rows' if self.sums else 'rows'} of {self.table!r}"


def lookup(table: str, ids: Value, dim: int) -> Value:
    return make(Lookup(table), [ids], (*ids.shape, dim), FLOAT32)


def is_of_tables(value: Value) -> bool:
    """Whether it is made of whole tables and weights alone, as a tied output layer's matrix is."""
    return not value.reads_inputs and any(isinstance(other.op, Lookup) for other in in_order([value]))


def has_table_rows(x: Value, axis: int) -> bool:
    """Whether each position along an axis is made from that row of whole tables, whose lookups then check an index."""

    @functools.cache
    def follows(x: Value, axis: int) -> bool:
        if axis not in varying_axes(x):
            return True
        if isinstance(x.op, Lookup):
            return not axis and x.args[0] is positions(x.shape[0])
        if isinstance(x.op, View):
            (inner,), own = x.args, x.op.axes.index(axis)
            place = x.op.axes.count(axis), x.starts[own], x.op.steps[own], inner.shape[own]
            return place == (1, 0, 1, x.shape[axis]) and follows(inner, own)
        is_apart = isinstance(x.op, Map | Product) or (isinstance(x.op, Concat | Reshape) and axis < x.op.axis)
        return is_apart and all(follows(arg, axis) for arg in x.args)

    return axis in varying_axes(x) and follows(x, axis)


def selected(x: Value, axis: int, index: Value, early: bool) -> Value:
    """With the axes of `index` in place of one. Its positions are known to be inside.

    If `early`, they are picked from the operands instead, so that only those rows of a table are read.
    """
    shape, more = replaced(x.shape, axis, *index.shape), len(index.shape) - 1
    if isinstance(x.op, Count):
        return apply("add", index, view(number(x.starts[0]), shape, ()))
    if isinstance(x.op, View) and (early or axis not in x.op.axes) and x.op.axes.count(axis) < 2:
        axes, starts, steps = tuple(other + more * (other > axis) for other in x.op.axes), x.starts, x.op.steps
        if axis not in x.op.axes:
            return view(x.args[0], shape, axes, starts, steps)
        own, rank = x.op.axes.index(axis), len(index.shape)
        moved = apply("add", apply("mul", index, steps[own]), view(number(starts[own]), index.shape, ()))
        places = replaced(starts, own, *[0] * rank), replaced(steps, own, *[1] * rank)
        return view(
            selected(x.args[0], own, moved, early), shape, replaced(axes, own, *range(axis, axis + rank)), *places
        )
    if early and isinstance(x.op, Map | Product | Lookup) and axis not in x.op.whole_loops(x):
        parts = [selected(arg, axis, index, is_of_tables(arg) or arg.is_cheap) for arg in x.args]
        return make(x.op, parts, shape, x.dtype, x.loops[len(x.shape) :])
    if early and isinstance(x.op, Reshape | Concat) and not 0 <= axis - x.op.axis <= getattr(x.op, "splits", 0):
        moved_op, grown = replace(x.op, axis=x.op.axis + more * (x.op.axis > axis)), len(x.shape) - len(x.args[0].shape)
        return make(
            moved_op, [selected(y, axis - grown * (axis > x.op.axis), index, early) for y in x.args], shape, x.dtype
        )
    axes = tuple(len(shape) if other == axis else other + more * (other > axis) for other in range(len(x.shape)))
    return take(view(x, (*shape, x.shape[axis]), axes), view(index, shape, range(axis, axis + more + 1)))
