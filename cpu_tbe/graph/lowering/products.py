"""Products: which axes are a kernel's rows and columns, and how a layer finds its packed weights."""

import math
from typing import Any

from cpu_tbe.codegen.target import current_target
from cpu_tbe.graph import runtime
from cpu_tbe.graph.costs import picoseconds
from cpu_tbe.graph.ir.arithmetic import QUANTIZED_BLOCK, Format, Map, Product, is_layer
from cpu_tbe.graph.ir.sizes import Size, largest
from cpu_tbe.graph.ir.values import FLOAT32, Value, make
from cpu_tbe.graph.ir.views import Concat, Copy, Reshape, View, arranged, under, varying_axes, view
from cpu_tbe.graph.kernels.base import FLOAT, LANES, LINE
from cpu_tbe.graph.kernels.product import Multiply, tile_shape
from cpu_tbe.graph.kernels.quantize import WORDS, Quantize, entries_for, words_for
from cpu_tbe.graph.kernels.sparse import SparseLayer, skipping_pays
from cpu_tbe.graph.lowering.maps import copy
from cpu_tbe.graph.lowering.places import (
    Axis,
    Place,
    Split,
    axes_of,
    dense_strides,
    fewest,
    loop_values,
    slot,
    through_view,
)
from cpu_tbe.graph.lowering.routine import Routine, lowers
from cpu_tbe.graph.weights import Packing

_TERMS_IN_L1 = 256  # of a panel; a longer sum takes several passes
_ONCE = Axis(1, (0, 0, 0, 0))


def _packed(r: Routine, value: Value) -> tuple[Place, Size, Packing, int] | None:
    """A layer's weights, the bytes from one panel to the next, and its first input among those that are packed.

    All slices of one matrix share its packing, if they start where a panel does, and have whole blocks.
    """
    assert isinstance(value.op, Product)
    y, rank, format = value.args[1], len(value.shape), value.op.format
    if (
        not is_layer(value)
        or not rank
        or rank - 1 in varying_axes(value.args[0])
        or not {rank - 1, rank} <= {*varying_axes(y)}
    ):
        return None
    for _ in range(2):
        matrix = under(y)
        axes, starts, steps = (
            (y.op.axes, y.starts, y.op.steps)
            if isinstance(y.op, View)
            else (tuple(range(rank + 1)), (0,) * (rank + 1), (1,))
        )
        own = axes.index(rank), axes.index(rank - 1)
        term, column = (starts[axis] for axis in own)
        is_plain = {*steps} == {1} and len(set(axes)) == len(axes) and isinstance(column, int) and not column % LANES
        stop = term + y.shape[rank]
        ends = [term, 0 if stop == matrix.shape[own[0]] else stop]
        if is_plain and (format == "fp32" or all(isinstance(end, int) and not end % QUANTIZED_BLOCK for end in ends)):
            break
        kept = sorted(varying_axes(y))
        if (dense := arranged(y, kept)).symbols:
            return None
        y = view(make(Copy(), [dense], dense.shape, FLOAT32), y.shape, kept)
    others = [axis for axis in range(len(axes)) if axis not in own]
    packing, inputs = Packing(arranged(matrix, [*others, *own]), format), largest(matrix.shape[own[0]])
    panel = (inputs if format == "fp32" else entries_for(inputs, format)) * LINE
    outer, _ = dense_strides(
        [matrix.shape[axis] for axis in others], panel * -(-largest(matrix.shape[own[1]]) // LANES)
    )
    strides = dict(zip(others, outer, strict=True))
    place = Place(None, r.shared.address_of(packing), tuple(strides.get(axis, 0) for axis in range(len(axes))))
    place = through_view(y, place) if isinstance(y.op, View) else place
    first = 0 if format == "fp32" else largest(term)
    entry = term if format == "fp32" else entries_for(first, format)
    place = place.moved(entry * LINE + column // LANES * panel).along((*place.strides[:-2], FLOAT, LINE))
    return place, panel, packing, first


def _dense(r: Routine, x: Value, order: list[int], in_lanes: bool) -> Place:
    """A copy of those of its axes, in that order."""
    out = r.new([x.shape[axis] for axis in order], FLOAT32, in_lanes)
    out = out.along(out.strides[order.index(axis)] if axis in order else 0 for axis in range(len(x.shape)))
    return copy(r, [size if axis in order else 1 for axis, size in enumerate(x.shape)], FLOAT32, r.place(x), out)


def _with_last(r: Routine, x: Value, axis: int) -> Place:
    """Side by side along that axis."""
    if (place := r.place(x)).strides[axis] == FLOAT or x.shape[axis] == 1:
        return place
    return _dense(r, x, [*(other for other in varying_axes(x) if other != axis), axis], False)


def _groups(r: Routine, places: list[Place]) -> list[Axis]:
    return [Axis(slot(runtime.GROUPS), tuple(place.group for place in places))] * (
        r.groups > 1 and any(place.lane for place in places)
    )


def _quantized(r: Routine, x: Value, source: Place, packing: Packing, first: int) -> Place:
    format, inputs, rank = packing.format or "fp32", largest(x.shape[-1]), len(x.shape) - 1
    source = source if source.lane else _with_last(r, x, rank)
    shape = [size if stride else 1 for size, stride in zip(x.shape[:-1], source.strides, strict=False)]
    out = r.new([*shape, entries_for(inputs, format)], FLOAT32, bool(source.lane))
    axes = fewest([*_groups(r, [source, out]), *axes_of(shape, [source, out])])
    sizes = r.shared.address_of(Packing(packing.value, sizes=True)) + first * FLOAT if format == "int16" else 0
    values: dict[str, Any] = {"inputs": inputs, "x term": source.strides[-1], "sizes": sizes}
    values |= loop_values(axes, {"x": source, "out": out})
    r.call(Quantize(format, bool(source.lane), len(axes)), values, picoseconds(Map, [*shape, inputs]))
    return out.along(
        (*(stride if size != 1 else 0 for size, stride in zip(shape, out.strides, strict=False)), out.strides[-1])
    )


def _is_rectified(value: Value) -> bool:
    op = value.op
    if isinstance(op, View | Reshape | Concat):
        return all(map(_is_rectified, value.args))
    is_map = isinstance(op, Map) and not op.reduce and isinstance(op.expression, tuple) and op.expression[0] == "relu"
    return is_map or (isinstance(op, Product) and op.relu)


def _sparse(r: Routine, value: Value, places: list[Place], panel: Size) -> bool:
    """If skipping zeros pays. Many rows of one sequence gain more from sharing their loads of weights."""
    (x, _, out, start), (*_, outputs, inputs) = places, value.loops
    element = LINE if out.lane else FLOAT
    if not isinstance(inputs, int) or not isinstance(outputs, int) or not _is_rectified(value.args[0]):
        return False
    axes = fewest(axes_of(value.shape[:-1], places))
    is_plain = (x.strides[-1], out.strides[-1], start.strides[-1], start.lane) == (element, element, FLOAT, 0)
    if not is_plain or r.groups > 1 or not skipping_pays(inputs, outputs, current_target()):
        return False
    if not out.lane and any(not axis.strides[1] for axis in axes):
        return False
    assert isinstance(value.op, Product)
    kernel = SparseLayer(inputs, outputs, largest(panel), bool(out.lane), value.op.relu, len(axes))
    r.call(kernel, loop_values(axes, dict(zip(("x", "weights", "out", "start"), places, strict=True))))
    return True


def _take_axis(axes: list[Axis], varies: int, still: int) -> Axis:
    """The longest along which one operand varies and the other does not."""
    found = max(
        (x for x in reversed(axes) if x.strides[varies] and not x.strides[still]), key=lambda x: x.usual, default=None
    )
    return _ONCE if found is None else axes.pop(len(axes) - 1 - axes[::-1].index(found))


def _fixed(stride: Size, usual: tuple[int, ...]) -> int | None:
    return stride if isinstance(stride, int) and stride in usual else None


@lowers(Product)
def lower_product(r: Routine, value: Value) -> Place:
    assert isinstance(value.op, Product)
    (x, y, first), rank, target, out = value.args, len(value.shape), current_target(), r.target(value)
    packed, terms = _packed(r, value), value.loops[-1]
    format: Format = value.op.format if packed and isinstance(terms, int) else "fp32"
    a, start = r.place(x), r.place(first)
    if out.lane and not a.lane and (packed or not r.place(y).lane):
        a = _dense(r, x, list(varying_axes(x)), True)
    has_columns = bool(rank) and not out.lane and not a.strides[rank - 1] and rank - 1 in varying_axes(y)
    if packed and format == value.op.format:
        b, panel = packed[:2]
    else:
        packed, panel, b = None, LINE, _with_last(r, y, rank - 1) if has_columns else r.place(y)
    if has_columns and start.strides[-1]:
        start = _with_last(r, first, rank - 1)
    if packed and format == "fp32" and _sparse(r, value, [a, b, out, start], panel):
        return out
    if packed and format != "fp32":
        a, terms = _quantized(r, x, a, *packed[2:]), words_for(largest(terms), format)
    if out.lane and (not b.lane or not a.lane):
        a, b = (b, a) if a.lane else (a, b)
    both_vary, places = bool(a.lane and b.lane), [a, b, out, start]
    axes = axes_of(value.shape, places)
    own = axes.pop() if packed or has_columns else None
    axes = fewest([*_groups(r, places), *axes])
    if out.lane:
        rows, across = own or _take_axis(axes, 0, 1), _take_axis(axes, 1, 0)
        width = target.lanes if both_vary else LANES
        columns, panels = across.size * width, across.strides
        axes += [Axis(LANES // width, tuple(place.lane * width for place in places))] * (width < LANES)
    else:
        rows, columns = _take_axis(axes, 0, 1), own.size if own else 1
        panels = (0, panel, LINE, LINE if own and own.strides[3] else 0)
    most_rows, most_columns = (
        largest(rows.size),
        r.groups * LANES if columns == slot(runtime.GROUPS) * LANES else largest(columns),
    )
    if packed and out.lane and (columns == slot(runtime.GROUPS) * LANES or (columns == LANES and r.groups == 1)):
        columns = slot(runtime.COUNT)  # a vector of spare lanes alone is left out
    height, vectors = tile_shape(target, most_rows, most_columns, both_vary, format)
    kernel = Multiply(
        height,
        vectors,
        format,
        bool(out.lane),
        both_vary,
        whole_bands=isinstance(rows.size, int) and not rows.size % LANES,
        whole_tiles=isinstance(columns, int) and not columns % (vectors * target.lanes),
        a_row=_fixed(rows.strides[0], (FLOAT,)),
        a_term=_fixed(a.strides[-1], (FLOAT, LINE)),
        b_term=_fixed(b.strides[-1], (LINE,)),
        depth=len(axes),
    )
    passes = -(-largest(terms) // _TERMS_IN_L1) if most_rows > 2 else 1
    each = WORDS[format] if format != "fp32" else -(-largest(terms) // max(1, 4 * passes)) * 4 or 1
    values: dict[str, Any] = {
        "rows": rows.size,
        "columns": columns,
        "terms": terms,
        "pass": each,
        "relu": int(value.op.relu),
    }
    values |= {"a row": rows.strides[0], "a band": panel if packed and out.lane else rows.strides[0] * LANES}
    values |= {"a term": a.strides[-1], "b term": b.strides[-1], "b panel": panels[1]}
    values |= {
        "out row": rows.strides[2],
        "out panel": panels[2],
        "start row": rows.strides[3],
        "start panel": panels[3],
    }
    values["start is splat"] = int(not start.lane if out.lane else not panels[3])
    values |= loop_values(axes, dict(zip(("a", "b", "out", "start"), places, strict=True)))
    r.call(kernel, values, picoseconds(Product, value.loops), _splits(kernel, values))
    return out


def _splits(kernel: Multiply, values: dict[str, Any]) -> list[Split]:
    """Rows go first: each thread then keeps the same positions of a sequence in its cache from step to step."""
    down = {name: (values[f"{name} row"], LANES) for name in ("out", "start")} | {"a": (values["a band"], 1)}
    panels = math.lcm(kernel.vectors * current_target().lanes, LANES) // LANES
    across = {name: (values[f"{name} panel"], panels) for name in ("b", "out", "start")}
    return [Split("rows", down, LANES), Split("columns", across, panels * LANES)][: 1 if kernel.both_vary else 2]
