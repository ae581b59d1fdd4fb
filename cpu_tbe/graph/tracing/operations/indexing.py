"""Taking and placing values by index, and the rows of tables."""

from typing import Any

import numpy as np

from cpu_tbe.graph.definition import LOOKUP, TABLE, MixesSamples, Unsupported
from cpu_tbe.graph.ir import arithmetic, lookups, views
from cpu_tbe.graph.ir.functions import neutral
from cpu_tbe.graph.ir.leaves import Constant, Count, number, positions
from cpu_tbe.graph.ir.sizes import Size, at_most, product
from cpu_tbe.graph.ir.values import INT64
from cpu_tbe.graph.tracing.known import is_known, known, numbers
from cpu_tbe.graph.tracing.operations.base import Call, operation
from cpu_tbe.graph.tracing.operations.masked_writes import Coordinates, written
from cpu_tbe.graph.tracing.operations.rows import carried, is_own_number, scattered_rows, without_row_number
from cpu_tbe.graph.tracing.tensor import Rows, Tensor, group_of, own_sizes
from cpu_tbe.graph.tracing.tracer import Tracer

OUTSIDE = "it leads to a position that the model does not have"


@operation(LOOKUP)
def lookup(t: Tracer, call: Call, ids: Tensor) -> Tensor:
    dim = int(np.prod(call["shape"]))
    rows = lookups.lookup(call["table"], t.if_reached(t.cast(ids, INT64), lookups.NO_ROW).value, dim)
    groups = tuple(map(group_of, call["shape"]))
    return Tensor(views.unflattened(rows, len(rows.shape) - 1, own_sizes(groups)), (*ids.groups, *groups))


@operation(TABLE)
def table(_t: Tracer, call: Call) -> Tensor:
    count, *shape = call["shape"]
    return Tensor.of(lookups.lookup(call["table"], positions(count), int(np.prod(shape)))).reshaped(call["shape"])


def _inside(t: Tracer, index: Tensor, size: Size, wraps: bool) -> Tensor:
    """Positions from the start. A row is refused for one outside."""
    index = t.cast(index, INT64)
    if wraps or not index.value.reads_inputs:
        index = t("where", t("less", index, 0), t("add", index, Tensor.of(number(size))), index)
    return t.within(index, 0, size, OUTSIDE)


def _take(t: Tracer, choices: Tensor, index: Tensor) -> Tensor:
    """From the last axis of `choices`, whose others are broadcast with the index."""
    choices, index = t.aligned(choices.flat(-1), index.unsqueezed(-1), apart=-1)
    return Tensor(arithmetic.take(choices.opened(-1)[0], index.value), index.groups[:-1])


def _out_of_the_batch(t: Tracer, x: Tensor, index: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """For an axis that has the batch: a row's own share, and the position in that."""
    rows, *share = x.groups[axis]
    if not isinstance(rows, Rows):
        raise MixesSamples("it picks along an axis in which rows take turns")
    index = carried(t, index, rows)
    times, rest = without_row_number(index.value, rows.number)
    if times != product(own_sizes([tuple(share)])) or not (share or views.uniform(rest) == 0):
        raise MixesSamples("it picks other rows of the batch")
    return Tensor(x.value, views.replaced(x.groups, axis, tuple(share))), index.holding(rest)


def gathered(t: Tracer, x: Tensor, index: Tensor, axis: int) -> Tensor:
    of_tables, wraps = lookups.is_of_tables(x.value), True
    if x.has_rows(axis):
        (x, index), wraps = _out_of_the_batch(t, x, index, axis), False
    elif x.rows and index.rows:
        raise MixesSamples("it gives each row the positions of every other")
    size, inner = x.shape[axis], index.value
    groups = views.replaced(x.groups, axis, *index.groups)
    if of_tables and isinstance(inner.op, Constant) and np.array_equal(inner.op.array, np.arange(inner.op.array.size)):
        inner = positions(inner.op.array.size)  # an exporter folded it
    count: Size
    if not inner.shape and is_known(Tensor(inner, ())):
        (first,) = numbers(Tensor(inner, ()), "index")
        first, count = first + size if at_most(first, -1) else first, 1
    elif isinstance(inner.op, Count) and inner.shape and at_most(0, inner.starts[0]):
        first, count = inner.starts[0], inner.shape[0]
    else:
        value, at = x.opened(axis)
        if of_tables and inner.reads_inputs and lookups.has_table_rows(value, at):
            index = t.if_reached(t.cast(index, INT64), lookups.NO_ROW)
        else:
            index = _inside(t, index, size, wraps and not of_tables)
            index = t.if_reached(index, 0) if of_tables else index
        return Tensor(lookups.selected(value, at, index.value, of_tables), groups)
    t.require(at_most, 0, first, what="its index is inside")
    t.require(at_most, first + count, size, what="its index is inside")
    return Tensor(x.flat(axis).sliced(axis, first, count).value, groups)


@operation("Gather")
def gather(t: Tracer, call: Call, x: Tensor, index: Tensor) -> Tensor:
    return gathered(t, x, index, call.get("axis", 0) % x.ndim)


def taken_along(t: Tracer, x: Tensor, index: Tensor, axis: int) -> Tensor:
    """The positions are known to be inside."""
    return _take(t, x.unsqueezed(-1).transposed([*views.replaced(tuple(range(x.ndim)), axis, x.ndim), axis]), index)


@operation("GatherElements")
def gather_elements(t: Tracer, call: Call, x: Tensor, index: Tensor) -> Tensor:
    """A computed position may not count from the end, as `torch.gather` refuses that."""
    axis = call.get("axis", 0) % x.ndim
    for other, size in enumerate(index.shape):
        x = x if other == axis else x.sliced(other, 0, size)
    if x.has_rows(axis):
        x, index = _out_of_the_batch(t, x, index, axis)
    return taken_along(t, x, _inside(t, index, x.shape[axis], False), axis)


@operation("GatherND")
def gather_nd(t: Tracer, call: Call, x: Tensor, index: Tensor) -> Tensor:
    leading = call.get("batch_dims", 0)
    places = [index.picked(-1, at) for at in range(numbers(t.sizes(index.shape[-1:]), "index")[0])]
    if len(places) == 1 and not leading:
        return gathered(t, x, places[0], 0)
    for at, place in enumerate(places):
        if x.has_rows(leading + at):
            rows = x.rows
            assert rows
            if x.groups[leading + at] != (rows,) or not is_own_number(place := carried(t, place, rows), rows):
                raise MixesSamples("it picks other rows of the batch")
            x = Tensor(x.value, views.replaced(x.groups, leading + at, ()))
            places[at] = place.holding(views.filled(0, place.value.shape, INT64))
    flat, sizes = t.constant(0, INT64), x.shape[leading : leading + len(places)]
    for place, size in zip(places, sizes, strict=True):
        flat = t("add", t("mul", flat, Tensor.of(number(size))), _inside(t, place, size, True))
    x = x.reshaped([*x.shape[:leading], product(sizes), *x.shape[leading + len(places) :]])
    if x.rows and flat.rows and not leading:
        raise MixesSamples("it gives each row the positions of every other")
    choices = x.moved(leading, -1).unsqueezed(*range(leading, flat.ndim))
    return _take(t, choices, flat.unsqueezed(*range(flat.ndim, choices.ndim - 1)))


def _placed(t: Tracer, x: Tensor, places: Tensor, values: Tensor, reduction: str) -> Tensor:
    """Along the last axis of all three. The last of several values for one place wins."""
    if reduction == "none" and is_known(places) and not any(places.groups[:-1]) and isinstance(x.shape[-1], int):
        source, given = np.arange(x.shape[-1]), known(places, "index").ravel()
        if given.dtype != object:
            source[given] = len(source) + np.arange(len(given))
            return gathered(t, t.concat([x, values], -1), t.constant(source), x.ndim - 1)
    if reduction == "mean":
        count = _placed(t, t.aligned(t.constant(1, x.dtype), x)[0], places, t.constant([1], x.dtype), "add")
        total = _placed(t, x, places, values, "add")
        return (
            t("div", total, count)
            if x.dtype.kind == "f"
            else t("quotient", t("sub", total, t("mod", total, count)), count)
        )
    matches = t("equal", t.positions(x.shape[-1]).unsqueezed(1), places.unsqueezed(-2))
    if reduction != "none":
        rest = t.constant(neutral(reduction, x.dtype), x.dtype)
        return t(reduction, x, t.reduce(reduction, t("where", matches, values.unsqueezed(-2), rest), [-1], False))
    last = t.reduce("max", t("where", matches, t.positions(places.shape[-1]), -1), [-1], False)
    return t("where", t("less", last, 0), x, _take(t, values.unsqueezed(-2), last))


@operation("ScatterElements", "Scatter")
def scatter_elements(t: Tracer, call: Call, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    axis, reduction = call.get("axis", 0) % x.ndim, call.get("reduction", "none")
    if x.ndim == 1 and reduction == "none" and (result := scattered_rows(t, x, [index], values)):
        return result
    if views.replaced(x.shape, axis) != views.replaced(index.shape, axis):
        raise Unsupported("it scatters into a part of a tensor")
    index = _inside(t, index, x.shape[axis], False)
    return _placed(t, x.moved(axis, -1), index.moved(axis, -1), values.moved(axis, -1), reduction).moved(-1, axis)


@operation("ScatterND")
def scatter_nd(t: Tracer, call: Call, x: Tensor, index: Tensor | Coordinates, values: Tensor) -> Tensor:
    reduction, shape = call.get("reduction", "none"), x.shape
    if isinstance(index, Coordinates):
        return written(t, x, index, values, reduction)
    places = [index.picked(-1, at) for at in range(numbers(t.sizes(index.shape[-1:]), "index")[0])]
    if places[0].rows and reduction == "none" and (result := scattered_rows(t, x, places, values)):
        return result
    lead: list[Size] = []
    if rows := (x.rows if x.has_rows(0) else call.rows if call.rows and shape[0] == call.rows.size else None):
        first = carried(t, places.pop(0), rows)
        if first.groups[0] != (rows,) or not is_own_number(first, rows):
            raise MixesSamples("it writes to other rows of the batch")
        lead = [rows.size]
    sizes, flat = shape[len(lead) : len(lead) + len(places)], t.expanded(t.constant(0, INT64), index.shape[:-1])
    for place, size in zip(places, sizes, strict=True):
        flat = t("add", t("mul", flat, Tensor.of(number(size))), _inside(t, place, size, True))
    count, rest = product(index.shape[len(lead) : -1]), shape[len(lead) + len(places) :]
    x, values = (y.reshaped([*lead, n, *rest]).moved(len(lead), -1) for y, n in ((x, product(sizes)), (values, count)))
    flat = flat.reshaped([*lead, *[1] * len(rest), count])
    return _placed(t, x, flat, values, reduction).moved(-1, len(lead)).reshaped(shape)


@operation("ReverseSequence")
def reverse_sequence(t: Tracer, call: Call, x: Tensor, lengths: Tensor) -> Tensor:
    axis = call.get("time_axis", 0)
    lengths = t.within(t.cast(lengths, INT64), 0, x.shape[axis] + 1, OUTSIDE).unsqueezed(axis, *range(2, x.ndim))
    at = t.positions_along(x, axis)
    return taken_along(t, x, t("where", t("less", at, lengths), t("sub", t("sub", lengths, 1), at), at), axis)


@operation("Compress")
def compress(t: Tracer, call: Call, x: Tensor, kept: Tensor) -> Tensor:
    x = x.reshaped([product(x.shape)]) if call.get("axis") is None else x
    return gathered(t, x, t.constant(np.flatnonzero(known(kept, "condition"))), call.get("axis", 0) % x.ndim)


@operation("OneHot")
def one_hot(t: Tracer, call: Call, index: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count: Any = numbers(t.cast(depth, INT64), "depth")[0]
    index = t.cast(index, INT64)
    position = t("where", t("less", index, 0), t("add", index, Tensor.of(number(count))), index).unsqueezed(-1)
    hot = t("where", t("equal", position, t.positions(count)), values.picked(0, 1), values.picked(0, 0))
    return hot.moved(-1, call.get("axis", -1))
