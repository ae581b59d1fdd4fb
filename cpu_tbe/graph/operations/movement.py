"""Shapes, and operations that only rearrange values. None of them leaves a step."""

import math
from typing import Any

import numpy as np

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.operations.base import OPERATIONS, Call, operation
from cpu_tbe.graph.tracer import Tensor, Tracer, check_size, kind_of, known
from cpu_tbe.system.arrays import Array


def zero_like(x: Tensor) -> Array:
    return np.zeros((), {"b": bool, "i": np.int64, "f": np.float32}[kind_of(x)])


@operation("Dropout")
def dropout(_t: Tracer, _: Call, x: Tensor, _ratio: Tensor | None = None, training: Tensor | None = None) -> Tensor:
    if training is not None and known(training, "training mode").any():
        raise Unsupported("it drops values at random; export the model in evaluation mode")
    return x


@operation("Reshape")
def reshape(t: Tracer, call: Call, x: Tensor, shape: Tensor) -> Any:
    sizes = known(shape, "shape").tolist()
    if not call.get("allowzero"):
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return t.move(lambda x: x.reshape(sizes), x)


@operation("Flatten")
def flatten(t: Tracer, call: Call, x: Tensor) -> Any:
    axis = call.get("axis", 1)
    return t.move(lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), x)


@operation("Squeeze")
def squeeze(t: Tracer, call: Call, x: Tensor, given: Tensor | None = None) -> Any:
    axes = call.integers("axes", given)
    return t.move(lambda x: np.squeeze(x, tuple(axes) if axes else None), x)


@operation("Concat")
def concat(t: Tracer, call: Call, *parts: Tensor) -> Any:
    check_size([sum(part.size for part in parts)])
    return t.move(lambda *parts: np.concatenate(parts, call["axis"]), *parts)


@operation("Split")
def split(t: Tracer, call: Call, x: Tensor, given: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, count = call.get("axis", 0), len(call.node.outputs)
    sizes = call.integers("split", given) or [-(-x.shape[axis] // count)] * count
    return tuple(t.move(lambda x: np.split(x, np.cumsum(sizes)[:-1], axis), x))


@operation("Slice")
def take_slice(t: Tracer, call: Call, x: Tensor, *given: Tensor | None) -> Any:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (
        call.integers(name, value) for name, value in zip(names, (*given, *[None] * 4), strict=False)
    )
    index = [slice(None)] * x.ndim
    for at, (start, end) in enumerate(zip(starts or (), ends or (), strict=True)):
        axis, step = axes[at] if axes else at, steps[at] if steps else 1
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return t.move(lambda x: x[tuple(index)], x)


@operation("Expand")
def expand(t: Tracer, _: Call, x: Tensor, shape: Tensor) -> Any:
    sizes = np.broadcast_shapes(x.shape, tuple(known(shape, "shape").tolist()))
    check_size(sizes)
    return t.move(lambda x: np.broadcast_to(x, sizes), x)


@operation("Tile")
def tile(t: Tracer, _: Call, x: Tensor, repeats: Tensor) -> Any:
    counts = known(repeats, "repeats").tolist()
    check_size([x.size, *counts])
    return t.move(lambda x: np.tile(x, counts), x)


def padded(t: Tracer, x: Tensor, widths: list[tuple[int, int]], value: Tensor, mode: str = "constant") -> Any:
    """A negative width cuts."""
    check_size([size + max(0, low) + max(0, high) for size, (low, high) in zip(x.shape, widths, strict=True)])
    kept = tuple(slice(max(0, -low), size + min(0, high)) for size, (low, high) in zip(x.shape, widths, strict=True))

    def pad(x: Array, value: Array) -> Array:
        options: Any = {"mode": mode} | ({"constant_values": value.item()} if mode == "constant" else {})
        return np.asarray(np.pad(x[kept], np.maximum(widths, 0), **options))

    return t.move(pad, x, value)


@operation("Pad")
def pad(
    t: Tracer,
    call: Call,
    x: Tensor,
    given: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Any:
    pads, widths = call.integers("pads", given) or [], [(0, 0)] * x.ndim
    for at, axis in enumerate(call.integers("axes", axes) or range(x.ndim)):
        widths[axis] = pads[at], pads[at + len(pads) // 2]
    filler = np.asarray(call.get("value", 0), zero_like(x).dtype) if value is None else value
    return padded(t, x, widths, filler, call.get("mode", "constant"))


@operation("Trilu")
def triangle(t: Tracer, call: Call, x: Tensor, diagonal: Tensor | None = None) -> Any:
    offset = 0 if diagonal is None else int(known(diagonal, "diagonal").item())
    kept = (np.triu if call.get("upper", 1) else np.tril)(np.ones(x.shape[-2:], bool), offset)
    return t.move(lambda x, zero: np.where(kept, x, zero), x, zero_like(x))


@operation("ConstantOfShape")
def filled(_t: Tracer, call: Call, shape: Tensor, value: Tensor | None = None) -> Array:
    """A stored graph has the attribute `value` as a second input, as attributes hold no tensors."""
    sizes = known(shape, "shape").tolist()
    check_size(sizes)
    return np.broadcast_to(np.float32(0) if value is None else known(value, "value").reshape(()), sizes)


@operation("Range")
def number_range(_t: Tracer, _: Call, *bounds: Tensor) -> Array:
    start, stop, step = (known(bound, "range").reshape(()) for bound in bounds)
    check_size([max(0, math.ceil((stop.item() - start.item()) / step.item()))])
    return np.arange(start.item(), stop.item(), step.item()).astype(start.dtype)


OPERATIONS.update(
    Identity=lambda _t, _, x: x,
    Shape=lambda _t, call, x: np.array(x.shape[call.get("start") : call.get("end")], np.int64),
    Size=lambda _t, _, x: np.array(x.size, np.int64),
    NonZero=lambda _t, _, x: np.array(np.nonzero(known(x, "input")), np.int64),
    Transpose=lambda t, call, x: t.move(lambda x: x.transpose(call.get("perm")), x),
    Unsqueeze=lambda t, call, x, axes=None: t.move(lambda x: np.expand_dims(x, call.integers("axes", axes)), x),
)
