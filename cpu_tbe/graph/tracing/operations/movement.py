"""Shapes, and operations that only rearrange values."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import OWN_ROW, MixesSamples, Unsupported
from cpu_tbe.graph.ir.leaves import number
from cpu_tbe.graph.ir.sizes import UNBOUNDED, Size, at_most, ceiling, clamped, divided, least, most, product, symbols_of
from cpu_tbe.graph.ir.views import replaced
from cpu_tbe.graph.tracing.known import known, numbers
from cpu_tbe.graph.tracing.operations.base import OPERATIONS, Call, operation
from cpu_tbe.graph.tracing.operations.elementwise import DTYPES
from cpu_tbe.graph.tracing.operations.indexing import gathered
from cpu_tbe.graph.tracing.operations.masked_writes import Coordinates
from cpu_tbe.graph.tracing.tensor import Tensor, counts_rows
from cpu_tbe.graph.tracing.tracer import Tracer


@operation("Dropout")
def dropout(t: Tracer, _: Call, x: Tensor, _ratio: Any = None, training: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if training is not None and known(training, "training mode").any():
        raise Unsupported("it drops values at random; export the model in evaluation mode")
    return x, t.aligned(t.constant(True), x)[0]


@operation("Reshape")
def reshape(t: Tracer, call: Call, x: Tensor, shape: Tensor) -> Tensor:
    sizes, total = numbers(shape, "shape"), product(x.shape)
    if not call.get("allowzero"):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        rest = divided(total, -product(sizes))
        if rest is None and symbols_of(total):
            problem = f"it reshapes {list(x.shape)} to {sizes}, which not all sizes allow"
            raise MixesSamples(problem) if any(map(counts_rows, sizes)) else Unsupported(problem)
        sizes[sizes.index(-1)] = rest
    t.require_equal(total, product(sizes))
    return x.reshaped(sizes)


@operation("Transpose")
def transpose(_t: Tracer, call: Call, x: Tensor | Coordinates) -> Tensor | Coordinates:
    if isinstance(x, Coordinates):
        return Coordinates(x.mask, x.is_transposed == (call.get("perm") == [0, 1]))
    return x.transposed(call.get("perm") or range(x.ndim)[::-1])


@operation("Flatten")
def flatten(_t: Tracer, call: Call, x: Tensor) -> Tensor:
    axis = call.get("axis", 1)
    return x.reshaped([product(x.shape[:axis]), product(x.shape[axis:])])


@operation("Squeeze")
def squeeze(_t: Tracer, call: Call, x: Tensor, given: Tensor | None = None) -> Tensor:
    return x.squeezed(*call.integers("axes", given) or [axis for axis, group in enumerate(x.groups) if not group])


def split_sizes(t: Tracer, x: Tensor, axis: int, sizes: Sequence[Size]) -> list[Tensor]:
    t.require_equal(sum(sizes), x.shape[axis])
    for size in sizes:
        t.require(at_most, 0, size, what="its sizes are not negative")
    return [x.sliced(axis, *part) for part in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)]


@operation("Split")
def split(t: Tracer, call: Call, x: Tensor, given: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, count = call.get("axis", 0), len(call.node.outputs)
    if count > 1 and x.groups[axis] == (x.rows,):
        raise MixesSamples("it takes the batch apart, as a Python loop over the rows does; index with tensors instead")
    each = ceiling(x.shape[axis], count)
    sizes = call.integers("split", given) or [clamped(x.shape[axis] - at * each, 0, each) for at in range(count)]
    return tuple(split_sizes(t, x, axis, sizes))


def _from_start(position: Size, size: Size) -> Size:
    if at_most(0, position):
        return size if at_most(UNBOUNDED, position) else position
    return position + size


@operation("Slice")
def take_slice(t: Tracer, call: Call, x: Tensor, *given: Tensor | None) -> Tensor:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (call.integers(*each) for each in zip(names, (*given, *[None] * 4), strict=False))
    for at, (start, end) in enumerate(zip(starts or (), ends or (), strict=True)):
        axis, step = axes[at] if axes else at, steps[at] if steps else 1
        size = x.shape[axis]
        for position in (start, end):
            if not at_most(0, position):  # -0 would count from the start
                t.require(at_most, position, -1, what="it counts from the end")
        start, end = _from_start(start, size), _from_start(end, size)
        if step > 0:
            first, last = clamped(start, 0, size), clamped(end, 0, size)
            span = last - first if at_most(0, start) else least(last - start, last)
        else:
            first = clamped(start, 0, size - 1)
            span = first - clamped(end, -1, size - 1)
        x = x.sliced(axis, first, ceiling(most(span, 0), abs(step)), step)
    return x


@operation("Tile")
def tile(t: Tracer, _: Call, x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(numbers(repeats, "repeats"), x.shape, strict=True))
    spread = t.expanded(x.unsqueezed(*range(0, 2 * x.ndim, 2)), [size for pair in pairs for size in pair])
    return spread.reshaped([times * size for times, size in pairs])


def padded(t: Tracer, x: Tensor, widths: Sequence[tuple[Size, Size]], value: Tensor, mode: str = "constant") -> Tensor:
    """A negative width cuts."""
    for axis, (low, high) in enumerate(widths):
        if low == 0 and high == 0:
            continue
        if mode == "constant":
            filler, size = t.cast(value.reshaped([]), x.dtype), low + x.shape[axis] + high
            t.require(at_most, 0, size, what="it leaves something")
            before, after = (t.expanded(filler, replaced((1,) * x.ndim, axis, most(n, 0))) for n in (low, high))
            x = t.concat([before, x, after], axis).sliced(axis, most(-low, 0), size)
            continue
        x = x.sliced(axis, most(-low, 0), size := x.shape[axis] - most(-low, 0) - most(-high, 0))
        low, high = most(low, 0), most(high, 0)
        at, last = t.positions(low + size + high, -low), Tensor.of(number(size - 1))
        if mode == "reflect":
            at = t("sub", last, t("abs", t("sub", t("mod", at, t("max", t("add", last, last), 1)), last)))
        at = t("mod", at, t("add", last, 1)) if mode == "wrap" else t("min", t("max", at, 0), last)
        x = gathered(t, x, at, axis)
    return x


@operation("Pad")
def pad(t: Tracer, call: Call, x: Tensor, given: Any = None, value: Tensor | None = None, axes: Any = None) -> Tensor:
    pads, widths = call.integers("pads", given) or [], [(0, 0)] * x.ndim
    for at, axis in enumerate(call.integers("axes", axes) or range(x.ndim)):
        widths[axis] = pads[at], pads[at + len(pads) // 2]
    return padded(t, x, widths, value or t.constant(call.get("value", 0), x.dtype), call.get("mode", "constant"))


@operation("Trilu")
def triangle(t: Tracer, call: Call, x: Tensor, diagonal: Tensor | None = None) -> Tensor:
    offset = 0 if diagonal is None else numbers(diagonal, "diagonal")[0]
    ends = t.positions(x.shape[-2], offset).unsqueezed(1), t.positions(x.shape[-1])
    return t("where", t("at_most", *(ends if call.get("upper", 1) else ends[::-1])), x, 0)


@operation("EyeLike")
def eye(t: Tracer, call: Call, x: Tensor) -> Tensor:
    is_one = t("equal", t.positions(x.shape[0], call.get("k", 0)).unsqueezed(1), t.positions(x.shape[1]))
    return t.cast(is_one, x.dtype if call.get("dtype") is None else DTYPES[call["dtype"]])


@operation("ConstantOfShape")
def filled(t: Tracer, _: Call, shape: Tensor, value: Tensor | None = None) -> Tensor:
    """A stored graph has the attribute `value` as a second input, as attributes hold no tensors."""
    return t.expanded(value.reshaped([]) if value else t.constant(0, np.dtype("f4")), numbers(shape, "shape"))


@operation("Range")
def number_range(t: Tracer, _: Call, start: Tensor, stop: Tensor, step: Tensor) -> Tensor:
    (first,), (last,), (by,) = (numbers(x, "range") for x in (start, stop, step))
    if not any(map(symbols_of, (first, last, by))):
        count: Size = max(0, int(np.ceil((last - first) / by)))
    elif any(isinstance(x, float) and not x.is_integer() for x in (first, last, by)):
        raise Unsupported("it counts up to a length in fractions")
    else:
        first, last, by = (int(x) if isinstance(x, float) else x for x in (first, last, by))
        count = most(0, ceiling(last - first, by) if at_most(0, by) else ceiling(first - last, -by))
    if by == 1 and start.dtype.kind != "f":
        return t.cast(t.positions(count, first), start.dtype)
    return t("add", t("mul", t.cast(t.positions(count), start.dtype), step), start)


@operation(OWN_ROW)
def own_row(t: Tracer, call: Call, x: Tensor) -> Tensor:
    return t.of_one_row(x, 0, call.rows, call.batch).squeezed(0)


OPERATIONS.update(
    Identity=lambda _t, _, x: x,
    Concat=lambda t, call, *parts: t.concat(parts, call["axis"]),
    Expand=lambda t, _, x, shape: t.expanded(x, numbers(shape, "shape")),
    Shape=lambda t, call, x: t.sizes(x.shape[call.get("start") : call.get("end")]),
    Size=lambda _t, _, x: Tensor.of(number(product(x.shape))),
    Unsqueeze=lambda _t, call, x, axes=None: x.unsqueezed(*call.integers("axes", axes)),
)
