"""Inputs, joins, reshapes, loops, and the operations that go along an axis."""

import numpy as np

from cpu_tbe.graph import runtime
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.leaves import Count, Read
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.sequences import Along, Loop, Scan, State, Tiles, step_of
from cpu_tbe.graph.ir.sizes import Scope, bound, ceiling
from cpu_tbe.graph.ir.values import Value, in_order, make
from cpu_tbe.graph.ir.views import Concat, Copy, Reshape, under
from cpu_tbe.graph.kernels.base import FLOAT, LANES, LINE
from cpu_tbe.graph.kernels.sequences import AlongAxis, Counting
from cpu_tbe.graph.lowering.maps import copy, transpose
from cpu_tbe.graph.lowering.places import (
    Argument,
    Axis,
    BeginLoop,
    Buffer,
    Call,
    EndLoop,
    Place,
    axes_of,
    dense_strides,
    fewest,
    loop_values,
    reshaped,
    slot,
)
from cpu_tbe.graph.lowering.routine import Routine, lowers
from cpu_tbe.graph.tracing.tensor import group_of, own_sizes


@lowers(Read, Lookup)
def lower_given(r: Routine, value: Value) -> Place:
    place = r.shared.records[value]
    if not r.in_lanes(value):
        return place
    return copy(r, value.shape, value.dtype, r.record(place, slot(runtime.RECORD_BYTES)), r.target(value))


@lowers(Count)
def lower_count(r: Routine, value: Value) -> Place:
    out = r.new(value.shape, value.dtype, False)
    r.call(Counting(), {"out": out, "size": (*value.shape, 1)[0], "start": value.starts[0]})
    return out


@lowers(Concat)
def lower_concat(r: Routine, value: Value) -> Place:
    for number, part in enumerate(value.args):
        copy(r, part.shape, part.dtype, r.place(part), r.part_of(value, number))
    return r.target(value)


@lowers(Reshape)
def lower_reshape(r: Routine, value: Value) -> Place:
    assert isinstance(value.op, Reshape)
    (x,), op = value.args, value.op
    pair = (value if op.splits else x).shape[op.axis :][:2]
    if place := reshaped(op, op.splits, pair, r.place(x)):
        return place
    out = r.target(value)
    apart = reshaped(op, True, pair, out)
    assert apart
    copy(r, x.shape, x.dtype, r.place(x), apart)
    return out


@lowers(Copy)
def lower_copy(r: Routine, value: Value) -> Place:
    source, (*outer, last) = r.place(value.args[0]), value.shape
    if source.lane or source.strides[-1] == FLOAT:  # lanes are read as vectors in any order
        return source
    # An odd number of lines, as a product reads down the columns, and would otherwise use few of the cache's sets.
    out = r.new([*outer, ceiling(bound(last), 2 * LANES) * 2 * LANES + LANES], value.dtype, False)
    *axes, rows = axes_of(value.shape, [source, out])
    return (
        out if transpose(r, source, out, fewest(axes), rows, LINE) else copy(r, value.shape, value.dtype, source, out)
    )


@lowers(Along)
def lower_along(r: Routine, value: Value) -> Place:
    assert isinstance(value.op, Along)
    (x,), out = value.args, r.target(value)
    source = r.place(x)
    axes = axes_of(value.shape[:-1], [source, out])
    if out.lane:
        axes = [Axis(slot(runtime.GROUPS), (source.group, out.group)), *axes, Axis(LANES, (source.lane, out.lane))]
    sizes = {"size": x.shape[-1], "kept": value.shape[-1], "x step": source.strides[-1], "out step": out.strides[-1]}
    axes = fewest(axes)
    r.call(AlongAxis(value.op.kind, x.dtype.name, len(axes)), sizes | loop_values(axes, {"x": source, "out": out}))
    return out


@lowers(Loop)
def lower_loop(r: Routine, value: Value) -> Place:
    out, step, body = r.target(value), step_of(value), value.args[0]
    if isinstance(value.op, Scan):
        first, state = value.args[1], out.along(out.strides[1:])
        copy(r, first.shape, first.dtype, r.place(first), state)
        for other in in_order([body], lambda other: step not in other.steps):
            if isinstance(other.op, State) and step_of(other) is step:
                r.places[other] = state.moved(step.size * out.strides[0])
    begin = len(r.steps)
    r.add(
        BeginLoop(
            step,
            ceiling(value.shape[value.op.axis], value.op.size) if isinstance(value.op, Tiles) else value.shape[0] - 1,
        )
    )
    r.open_loops.add(step)
    r.compute([body])
    copy(r, body.shape, body.dtype, r.place(body), r.part_of(value, 0))
    r.open_loops.remove(step)
    r.keep_through_loop(begin, out)
    r.add(EndLoop(step))
    return out


@lowers(Foreign)
def lower_foreign(r: Routine, value: Value) -> Place:
    """Python gets each tensor's address, the bytes from one row's to the next or 0, and the sizes of a row's."""
    assert isinstance(value.op, Foreign)
    part, is_own = value.op.part, r.in_lanes(value)
    lengths = {symbol.name: symbol.size for arg in value.args for symbol in arg.symbols}
    shapes = [own_sizes(group_of(lengths[n] if isinstance(n, str) else n) for n in port.shape) for port in part.results]
    results = [
        make(Foreign(part, at), value.args, shape, np.dtype(part.results[at].dtype)) for at, shape in enumerate(shapes)
    ]
    r.shared.foreign.append(value)
    arguments: list[Argument] = [
        len(r.shared.foreign) - 1,
        slot(runtime.COUNT) if is_own else 1,
        r.shared.problem(part),
    ]
    places = []
    for x in (*value.args, *results):
        strides, size = dense_strides(x.shape, x.dtype.itemsize)
        is_apart = is_own and under(x).scope is Scope.ROW
        r.buffers.append(buffer := Buffer(size * (r.groups * LANES if is_apart else 1)))
        places.append(r.record(Place(buffer, 0, strides), size) if is_apart else Place(buffer, 0, strides))
        arguments += [places[-1], places[-1].lane, len(x.shape), *x.shape]
    for x, place in zip(value.args, places, strict=False):
        copy(r, x.shape, x.dtype, r.place(x), place)
    r.add(Call(None, arguments))
    for x, place in zip(results, places[len(value.args) :], strict=True):
        r.places[x] = copy(r, x.shape, x.dtype, place, r.new(x.shape, x.dtype, True)) if is_own else place
    return r.places[value]
