"""Maps and copies: which axis goes across the vectors, and how each operand is then read."""

from collections.abc import Mapping, Sequence
from typing import Any

from cpu_tbe.codegen.target import current_target
from cpu_tbe.graph import runtime
from cpu_tbe.graph.costs import picoseconds
from cpu_tbe.graph.ir.arithmetic import Check, Expression, Map, fold
from cpu_tbe.graph.ir.sizes import Size
from cpu_tbe.graph.ir.values import DType, Value
from cpu_tbe.graph.kernels.base import FLOAT, LANES, LINE, GraphKernel
from cpu_tbe.graph.kernels.elementwise import CHECK, Access, Elementwise, Lanes, Operand
from cpu_tbe.graph.kernels.transpose import Transpose
from cpu_tbe.graph.lowering.places import Argument, Axis, Call, Place, Split, axes_of, fewest, loop_values, slot
from cpu_tbe.graph.lowering.routine import Routine, lowers

_FEWEST_IN_A_VECTOR = 3


def _across(axes: list[Axis], terms: Axis | None, op: Map, dtypes: Sequence[DType]) -> tuple[Lanes, Axis]:
    """For a row alone: the axis of its vectors, which it takes out of `axes`."""

    def apart(axis: Axis) -> int:
        return sum(stride not in (0, dtype.itemsize) for stride, dtype in zip(axis.strides, dtypes, strict=True))

    def cost(axis: Axis) -> float:
        lanes = current_target().lanes
        return (1 + 3 * apart(axis)) * -(-axis.usual // lanes) / max(1, axis.usual)

    best = min(reversed(axes), key=cost, default=None)
    any_order = op.reduce in ("max", "min") or dtypes[-1].kind != "f"
    if terms and (
        op.interleaved or (any_order and terms.usual >= LANES // 2 and (not best or cost(terms) < cost(best)))
    ):
        return "terms", terms
    if best and best.usual >= _FEWEST_IN_A_VECTOR:
        return "result", axes.pop(len(axes) - 1 - axes[::-1].index(best))
    return "result", Axis(1, (0,) * (len(dtypes) - 1) + (dtypes[-1].itemsize,))


def elementwise(
    r: Routine,
    op: Map,
    loops: Sequence[Size],
    places: Sequence[Place],
    dtypes: Sequence[DType],
    choices: Sequence[Size | None] = (),
) -> None:
    """The result is the last of the places. `choices` has the size of each operand's further axis, if it has one."""
    out, rank = places[-1], len(loops) - bool(op.reduce)
    axes = fewest(axes_of(loops[:rank], places))
    terms = Axis(loops[-1], (*(place.strides[rank] for place in places[:-1]), 0)) if op.reduce else None
    lanes: Lanes = "rows"
    across, width = Axis(slot(runtime.COUNT), tuple(place.lane for place in places)), LANES
    if not out.lane:
        lanes, across = _across(axes, terms, op, dtypes)
        is_long = across.usual >= 4 * LANES or not across.usual % LANES
        is_plain = all(stride in (0, dtype.itemsize) for stride, dtype in zip(across.strides, dtypes, strict=True))
        width = 1 if across.size == 1 else LANES if is_long and is_plain else current_target().lanes
        width = (
            LANES
            if op.interleaved
            else 2 * LANES
            if is_plain and width > 1 and all(x.itemsize == 1 for x in dtypes)
            else width
        )
    values: dict[str, Argument] = loop_values(axes, {str(number): place for number, place in enumerate(places)})
    operands, checks = [], list[Check]()
    for number, (place, dtype, stride) in enumerate(zip(places, dtypes, across.strides, strict=True)):
        count = choices[number] if number < len(choices) else None
        access: Access = (
            "strided" if place.is_record or stride not in (0, dtype.itemsize) else "vector" if stride else "splat"
        )
        if access == "splat" and count is None and place is not out and not any(place.strides):
            access = "same"
        operands.append(Operand(dtype.name, access, count is not None))
        values |= {f"{number} lane": stride, f"{number} step": place.group, f"{number} choices": count or 0}
        values |= {f"{number} term": terms.strides[number] if terms else 0, f"{number} choice": (0, *place.strides)[-1]}

    def numbered(name: str | Check, *parts: Expression) -> Expression:
        checks.extend([name] if isinstance(name, Check) else [])
        return (f"{CHECK}{len(checks) - 1}" if isinstance(name, Check) else name, *parts)

    expression: Expression = fold(op.expression, lambda number: number, numbered)
    values |= {"size": across.size, "terms": terms.size if terms else 0, "problem": r.shared.problem(*checks)}
    values |= {"faults": slot(runtime.FAULTS), "rows": slot(runtime.COUNT)}
    kernel = Elementwise(expression, op.reduce, op.interleaved, tuple(operands), lanes, width, len(axes))
    along = Split("size", {str(n): (stride, width) for n, stride in enumerate(across.strides)}, width)
    # A row's first fault is the one that is reported, so checks stay on one thread.
    r.call(kernel, values, 0 if checks else picoseconds(Map, loops), [along] * (lanes == "result" and not axes))


@lowers(Map)
def lower_map(r: Routine, value: Value) -> Place:
    assert isinstance(value.op, Map)
    places, dtypes = [*map(r.place, value.args), r.target(value)], [x.dtype for x in (*value.args, value)]
    choices = [arg.shape[-1] if len(arg.shape) > len(value.loops) else None for arg in value.args]
    elementwise(r, value.op, value.loops, places, dtypes, choices)
    return places[-1]


def _continues(
    r: Routine, kernel: GraphKernel, values: Mapping[str, Argument], counted: str, strides: Mapping[str, Size]
) -> bool:
    """Lengthens the last step instead, if this one starts where that stops, as with features that lie side by side."""
    last, names = r.steps[-1] if r.steps else None, kernel.arguments()
    if not isinstance(last, Call) or last.kernel != kernel:
        return False
    before: dict[str, Any] = dict(zip(names, last.arguments, strict=True))
    for name in set(names) - {counted}:
        theirs: Any = before[name]
        ours: Any = values[name]
        if isinstance(ours, Place):
            theirs, ours = (theirs.buffer, theirs.offset + before[counted] * strides[name]), (ours.buffer, ours.offset)
        if theirs != ours:
            return False
    last.arguments[names.index(counted)] = before[counted] + values[counted]
    return True


def transpose(r: Routine, source: Place, out: Place, axes: list[Axis], rows: Axis, band: Size) -> bool:
    """Unless no axis lies side by side in the source. Whole bands of 16 rows are written."""
    columns = next((axis for axis in axes if axis.strides[0] == FLOAT and axis.usual > 1), None)
    if not axes and out.lane:
        columns = Axis(1, (FLOAT, LINE))
    if columns:
        others = [axis for axis in axes if axis is not columns]
        values = {"rows": rows.size, "columns": columns.size, "row": rows.strides[0], "column": columns.strides[1]}
        arguments = {**values, "band": band, **loop_values(others, {"x": source, "out": out})}
        if others or not _continues(r, Transpose(0), arguments, "columns", {"x": FLOAT, "out": columns.strides[1]}):
            r.call(Transpose(len(others)), arguments)
    return bool(columns)


def copy(r: Routine, shape: Sequence[Size], dtype: DType, source: Place, out: Place) -> Place:
    """Unless it is there already."""
    axes = axes_of(shape, [source, out])
    is_there = (source.buffer, source.offset, source.lane) == (out.buffer, out.offset, out.lane)
    if is_there and all(axis.size == 1 or axis.strides[0] == axis.strides[1] for axis in axes):
        return out
    rows = Axis(slot(runtime.COUNT), (source.lane, out.lane))
    if not (
        source.is_record
        and not out.is_record
        and dtype.itemsize == FLOAT
        and transpose(r, source, out, fewest(axes), rows, out.group)
    ):
        elementwise(r, Map(0), shape, [source, out], [dtype, dtype])
    return out
