"""Indexing along the batch that leaves each row to itself.

Exporters pick a step of each sequence by indexing the whole batch, pack sequences by sorting it, and skip empty
histories by filtering it. Each is followed here, and anything else along the batch mixes rows.
"""

from typing import Any

import numpy as np

from cpu_tbe.graph.definition import MixesSamples
from cpu_tbe.graph.ir import arithmetic, views
from cpu_tbe.graph.ir.leaves import Count, number
from cpu_tbe.graph.ir.sizes import Size, Symbol, substituted, symbols_of
from cpu_tbe.graph.ir.values import BOOL, INT64, Value, in_order
from cpu_tbe.graph.tracing.known import is_known, known
from cpu_tbe.graph.tracing.operations.base import Call, operation
from cpu_tbe.graph.tracing.operations.masked_writes import Coordinates, coordinates_of
from cpu_tbe.graph.tracing.tensor import Rows, Tensor, own_sizes
from cpu_tbe.graph.tracing.tracer import Tracer


def _mentions(value: Value, symbol: Symbol) -> bool:
    return any(symbol in other.symbols for other in in_order([value]))


def without_row_number(value: Value, row: Symbol) -> tuple[Size, Value]:
    """n and x, for a value that is n times the row's number, plus x."""
    inner = views.under(value)
    if not _mentions(value, row):
        return 0, value
    if isinstance(inner.op, Count):
        first, second = (substituted(inner.starts[0], {row: n}) for n in (0, 1))
        if inner.starts[0] == first + (second - first) * row.size:
            rest = inner.rebuilt((), starts=(first,))
            return second - first, rest if inner is value else value.rebuilt([rest])
    name = arithmetic.function_of(inner)
    if name in ("to_int64", "to_int32", "add", "sub", "mul"):
        (times, rest), *others = (without_row_number(x, row) for x in arithmetic.operands_of(value))
        if not others:
            return times, arithmetic.cast(rest, value.dtype)
        ((more, other),) = others
        if name != "mul":
            return times + (more if name == "add" else -more), arithmetic.apply(name, rest, other)
        factor = views.under(rest if more != 0 else other)
        size = factor.starts[0] if isinstance(factor.op, Count) and not factor.shape else views.uniform(factor)
        if size is not None and 0 in (times, more):
            return (times + more) * size, arithmetic.apply(name, rest, other)
    raise MixesSamples("it picks rows of the batch by a computed position")


def carried(t: Tracer, index: Tensor, rows: Rows) -> Tensor:
    """An index that has a batch axis, though it may have been made without one."""
    if index.rows:
        return index
    for axis, size in enumerate(index.shape):
        if size == rows.size:
            return t.with_rows(index.regrouped(axis, [size]), axis, rows)
    raise MixesSamples("it picks a row of the batch")


def is_own_number(index: Tensor, rows: Rows) -> bool:
    times, rest = without_row_number(index.value, rows.number)
    return times == 1 and views.uniform(rest) == 0


def sorted_rows(t: Tracer, x: Tensor, count: Size) -> tuple[Tensor, Tensor]:
    """The same rows in some other order, and the number that each had."""
    if not x.rows or x.groups != ((x.rows,),) or count != x.rows.size:
        raise MixesSamples("it picks the top rows of the batch")
    groups = ((t.new_rows(x.rows.size, x.rows.present),),)
    return Tensor(x.value, groups), Tensor(number(x.rows.number.size), groups)


def coordinates(t: Tracer, first: Tensor, sizes: tuple[Size, ...]) -> list[Tensor]:
    """Of each element of each row, in order."""
    others = [t.positions(size).unsqueezed(*range(1, len(sizes) - axis)) for axis, size in enumerate(sizes)]
    return t.aligned(first.unsqueezed(*range(1, 1 + len(sizes))), *others)


@operation("NonZero")
def non_zero(t: Tracer, _: Call, x: Tensor) -> Tensor | Coordinates:
    if is_known(x):
        return t.constant(np.array(np.nonzero(known(x, "input")), np.int64))
    rows = x.rows
    if not rows or x.groups[0] != (rows,) or views.varying_axes(x.value):
        return coordinates_of(t, x)
    present = arithmetic.cast(views.arranged(x.value, []), BOOL)
    present = arithmetic.apply("min", present, rows.present) if rows.present else present
    if (rows, present) not in t.subsets:
        t.subsets[rows, present] = t.new_rows(Symbol("rows kept", "batch").size, present)
    places = coordinates(t, Tensor(number(rows.number.size), ((t.subsets[rows, present],),)), x.shape[1:])
    stacked = t.stack(places, 0)
    return Tensor(stacked.value, (stacked.groups[0], tuple(f for group in stacked.groups[1:] for f in group)))


def scattered_rows(t: Tracer, x: Tensor, places: list[Tensor], values: Tensor) -> Tensor | None:
    """`x` with whole rows put back where they came from, if `places` index the batch."""
    numbered: list[Any] = [rows for row, rows in t.orders.items() if _mentions(places[0].value, row)]
    if not numbered and not x.has_rows(0) and not symbols_of(x.shape[0]):
        return None
    rows, source = numbered[0] if numbered else x.rows, places[0].rows
    if not rows or not source:
        if x.has_rows(0) and len(places) == 1:
            raise MixesSamples("it writes to a row of the batch")
        return None
    sizes = x.shape[1 : len(places)]
    expected = coordinates(t, Tensor(number(rows.number.size), ((source,),)), sizes)
    for found, wanted in zip(places, expected, strict=True):
        found = found.reshaped(wanted.shape) if own_sizes(found.groups) == own_sizes(wanted.groups) else found
        if found.value is not arithmetic.cast(wanted.value, INT64):
            if source is rows and len(places) > 1:  # perhaps to places in each row's own share
                return None
            raise MixesSamples("it writes to computed places of the batch")
    values = values.reshaped([source.size, *x.shape[1:]])
    values = values if values.rows else t.with_rows(values, 0, source)
    if values.groups[0] != (source,):
        raise MixesSamples("it writes one row to another")
    values = Tensor(values.value, ((rows,), *values.groups[1:]))
    return t("where", Tensor(source.present, ()), values, x) if source.present not in (None, rows.present) else values
