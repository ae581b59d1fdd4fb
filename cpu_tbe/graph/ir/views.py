"""Operations that only rearrange: views, reshapes and joins."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpu_tbe.graph.ir.leaves import Constant, Count, number, positions, stored_constant
from cpu_tbe.graph.ir.sizes import Size, at_most, ceiling, clamped, divided
from cpu_tbe.graph.ir.values import Box, DType, Op, Shape, Value, make
from cpu_tbe.system.arrays import Array

PICKED = -1


@dataclass(frozen=True)
class View(Op):
    """Slices, transposes and broadcasts at once.

    Axis n of its operand runs along loop `axes[n]`, from `starts[n]` by `steps[n]`; or stays at its start if PICKED.
    """

    axes: tuple[int, ...]
    steps: tuple[int, ...]

    @functools.cached_property
    def varying(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(axis for axis in self.axes if axis != PICKED))

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        (x,) = args
        if 0 in shape:
            return np.empty(shape, x.dtype)
        if len(kept := [axis for axis in self.axes if axis != PICKED]) > len(set(kept)):  # a diagonal
            grid = np.indices(shape, sparse=True)
            places = zip(self.axes, starts, self.steps, strict=True)
            return np.broadcast_to(x[tuple(at + grid[axis] * by * (axis != PICKED) for axis, at, by in places)], shape)
        index: list[Any] = [
            at if axis == PICKED else slice(at, None if (end := at + shape[axis] * by) < 0 else end, by)
            for axis, at, by in zip(self.axes, starts, self.steps, strict=True)
        ]
        x = x[*index, ...].transpose(np.argsort(kept))
        return np.broadcast_to(np.expand_dims(x, [axis for axis in range(len(shape)) if axis not in kept]), shape)

    def reads(self, value: Value, box: Box) -> list[Box]:
        ranges = []
        for axis, start, step in zip(self.axes, value.starts, self.steps, strict=True):
            first, stop = (0, 1) if axis == PICKED else box[axis]
            if step == 1:
                ranges.append((start + first, start + stop))
                continue
            ends = start + first * step, start + (stop - 1) * step
            ranges.append((ends[step < 0], ends[step > 0] + 1))
        return [tuple(ranges)]

    def within(self, value: Value, box: Box, parts: Sequence[Value]) -> Value:
        starts = tuple(size - 1 if step < 0 else 0 for size, step in zip(parts[0].shape, self.steps, strict=True))
        return value.rebuilt(parts, tuple(stop - start for start, stop in box), starts)

    def shortcut(self, args: Sequence[Value], shape: Shape, starts: Shape) -> Value | None:
        (x,) = args
        if shape == x.shape and not any(starts) and self == _unchanged(len(shape)):
            return x
        if not isinstance(x.op, View):
            return None
        op = _composed(self, x.op)
        moved = zip(x.op.axes, x.starts, x.op.steps, strict=True)
        firsts = (
            tuple(at if axis == PICKED else at + starts[axis] * by for axis, at, by in moved)
            if any(starts)
            else x.starts
        )
        return make(op, x.args, shape, x.dtype, (), firsts)

    def simplified(self, value: Value) -> Value:
        (x,) = value.args
        if not isinstance(x.op, Count | Constant | Concat) or is_whole(value):
            return value
        if isinstance(x.op, Count) and self.steps == (1,):
            start, (axis,) = x.starts[0] + value.starts[0], self.axes
            if axis == PICKED:
                return view(number(start), value.shape, ())
            return view(positions(value.shape[axis], start), value.shape, self.axes)
        kept = sorted(set(self.axes) - {PICKED})
        sizes = [*(value.shape[axis] for axis in kept), *value.starts]
        if isinstance(x.op, Constant) and all(isinstance(size, int) for size in sizes):
            dense = View(tuple(axis if axis == PICKED else kept.index(axis) for axis in self.axes), self.steps)
            numbers: list[Any] = sizes
            array = dense.evaluate(value, [x.op.array], tuple(numbers[: len(kept)]), numbers[len(kept) :])
            return view(constant(array), value.shape, kept)
        if isinstance(x.op, Concat):
            axis, (first, stop) = x.op.axis, self.reads(value, value.box)[0][x.op.axis]
            for part, (low, high) in zip(x.args, itertools.pairwise(edges(x)), strict=True):
                if at_most(stop, high) and at_most(low, first):
                    return value.rebuilt([part], starts=replaced(value.starts, axis, value.starts[axis] - low))
        return value

    def __str__(self) -> str:
        return f"view {list(self.axes)}" + (f" by {list(self.steps)}" if set(self.steps) - {1} else "")


@functools.lru_cache(4096)
def _view(axes: tuple[int, ...], steps: tuple[int, ...] = ()) -> View:
    pairs = zip(axes, steps or [1] * len(axes), strict=True)
    return View(axes, tuple(1 if axis == PICKED else step for axis, step in pairs))


@functools.cache
def _unchanged(rank: int) -> View:
    return _view(tuple(range(rank)))


@functools.lru_cache(4096)
def _composed(outer: View, inner: View) -> View:
    pairs = zip(inner.axes, inner.steps, strict=True)
    steps = tuple(1 if axis == PICKED else outer.steps[axis] * by for axis, by in pairs)
    return _view(tuple(axis if axis == PICKED else outer.axes[axis] for axis in inner.axes), steps)


def view(
    x: Value, shape: Sequence[Size], axes: Sequence[int], starts: Sequence[Size] = (), steps: Sequence[int] = ()
) -> Value:
    return make(_view(tuple(axes), tuple(steps)), [x], tuple(shape), x.dtype, starts=tuple(starts or [0] * len(axes)))


def is_whole(value: Value) -> bool:
    """Whether a view only transposes and broadcasts."""
    assert isinstance(value.op, View)
    places = zip(value.op.axes, value.starts, value.op.steps, value.args[0].shape, strict=True)
    return len(set(value.op.axes)) == len(value.op.axes) and all(
        axis != PICKED and start == 0 and step == 1 and value.shape[axis] == size for axis, start, step, size in places
    )


def under(value: Value) -> Value:
    """What a view is of; or any other value itself."""
    return value.args[0] if isinstance(value.op, View) else value


def varying_axes(value: Value) -> tuple[int, ...]:
    """Those along which it is not broadcast, from the outermost in memory."""
    if isinstance(value.op, View):
        return value.op.varying
    return tuple(range(len(value.shape)))


def replaced(sizes: tuple[Any, ...], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


def arranged(x: Value, order: Sequence[int]) -> Value:
    """Transposed. Any axis that is left out is taken at its start."""
    axes = [order.index(axis) if axis in order else PICKED for axis in range(len(x.shape))]
    return view(x, [x.shape[axis] for axis in order], axes)


def picked(x: Value, axis: int, position: Size) -> Value:
    axes = [PICKED if other == axis else other - (other > axis) for other in range(len(x.shape))]
    return view(x, replaced(x.shape, axis), axes, replaced((0,) * len(axes), axis, position))


def with_axis(x: Value, axis: int, size: Size = 1) -> Value:
    return view(x, (*x.shape[:axis], size, *x.shape[axis:]), [other + (other >= axis) for other in range(len(x.shape))])


def cut(x: Value, box: Box) -> Value:
    if box == x.box:
        return x
    return view(x, [stop - start for start, stop in box], range(len(box)), [start for start, _ in box])


def sliced(x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    starts, steps = (replaced((usual,) * len(x.shape), axis, own) for usual, own in ((0, start), (1, step)))
    return view(x, replaced(x.shape, axis, size), range(len(x.shape)), starts, steps)


def restricted(value: Value, box: Box) -> Value:
    """A part of its loops, computed from parts of its operands. The operation must cover exactly that."""
    parts = [cut(arg, read) for arg, read in zip(value.args, value.op.reads(value, box), strict=True)]
    return value.op.within(value, box, parts)


def constant(array: Array) -> Value:
    """One that is the same everywhere is a view of a scalar, which is how simplifications know it."""
    if array.ndim and array.size and array.flat[0] == array.flat[-1] and (array == array.flat[0]).all():
        return filled(array.flat[0], array.shape, array.dtype)
    return stored_constant(array)


def filled(scalar: Any, shape: Sequence[Size], dtype: DType) -> Value:
    return view(stored_constant(np.array(scalar, dtype)), shape, ())


def uniform(value: Value) -> Any:
    """The number that a constant is everywhere, or None."""
    op = under(value).op
    return op.array.item() if isinstance(op, Constant) and not op.array.ndim else None


@dataclass(frozen=True)
class Reshape(Op):
    """Splits an axis in two, or merges it with the next."""

    axis: int
    splits: bool

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        return args[0].reshape(shape)

    def _inner(self, value: Value) -> Size:
        return (value if self.splits else value.args[0]).shape[self.axis + 1]

    def covers(self, value: Value, box: Box) -> Box:
        inner, (start, stop) = self._inner(value), box[self.axis]
        if self.splits:
            return replaced(box, self.axis + 1, (0, inner))
        if not isinstance(inner, int) or not inner:
            return replaced(box, self.axis, (0, value.shape[self.axis]))
        return replaced(box, self.axis, (start // inner * inner, ceiling(stop, inner) * inner))

    def reads(self, value: Value, box: Box) -> list[Box]:
        inner, (start, stop), at = self._inner(value), box[self.axis], self.axis
        if self.splits:
            return [(*box[:at], (start * inner, stop * inner), *box[at + 2 :])]
        is_all = box[at] == (0, value.shape[at])
        return [replaced(box, at, value.args[0].box[at] if is_all else (start // inner, stop // inner), (0, inner))]

    def simplified(self, value: Value) -> Value:
        (x,), at = value.args, self.axis
        if isinstance(x.op, Reshape) and x.op.axis == at and x.args[0].shape == value.shape:
            return x.args[0]
        if self.splits and isinstance(x.op, Constant) and not value.symbols:
            return stored_constant(x.op.array.reshape(value.shape))  # type: ignore[arg-type]
        pair = (value if self.splits else x).shape[at : at + 2]
        if 1 in pair:
            single = at + pair.index(1)
            return with_axis(x, single) if self.splits else picked(x, single, 0)
        if not isinstance(x.op, View) or len(set(x.op.axes)) < len(x.op.axes):
            return value
        inner, axes = x.args[0], x.op.axes
        moved = tuple(axis + (axis > at) * (1 if self.splits else -1) for axis in axes)
        if at not in axes and (self.splits or at + 1 not in axes):
            return view(inner, value.shape, moved, x.starts, x.op.steps)
        own = axes.index(at) if at in axes else len(axes)
        # A broadcast or a transposition stays outside, where it costs nothing.
        if self.splits and x.op.steps[own] == 1 and x.starts[own] == 0 and inner.shape[own] == x.shape[at]:
            places = replaced(moved, own, at, at + 1), replaced(x.starts, own, 0, 0), replaced(x.op.steps, own, 1, 1)
            return view(split(inner, own, *pair), value.shape, *places)
        if not self.splits and axes[own + 1 : own + 2] == (at + 1,) and is_whole(x):
            return view(merged(inner, own), value.shape, replaced(moved, own + 1))
        if len(kept := sorted({*varying_axes(x), at, *[at + 1] * (not self.splits)})) < len(x.shape):
            dense, own = arranged(x, kept), kept.index(at)
            outer = tuple(axis + (axis > at) * (1 if self.splits else -1) for axis in kept)
            if self.splits:
                return view(split(dense, own, *pair), value.shape, replaced(outer, own, at, at + 1))
            return view(merged(dense, own), value.shape, replaced(outer, own + 1))
        return value

    def __str__(self) -> str:
        return f"{'split' if self.splits else 'merge'} axis {self.axis}"


def split(x: Value, axis: int, outer: Size, inner: Size) -> Value:
    return make(Reshape(axis, True), [x], replaced(x.shape, axis, outer, inner), x.dtype)


def merged(x: Value, axis: int) -> Value:
    shape = (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return make(Reshape(axis, False), [x], shape, x.dtype)


def flattened(x: Value) -> Value:
    while len(x.shape) > 1:
        x = merged(x, len(x.shape) - 2)
    return x if x.shape else with_axis(x, 0)


def unflattened(x: Value, axis: int, sizes: Shape) -> Value:
    if not sizes:
        return picked(x, axis, 0)
    for at, outer in enumerate(sizes[:-1], axis):
        inner = divided(x.shape[at], outer)
        assert inner is not None
        x = split(x, at, outer, inner)
    return x


@dataclass(frozen=True)
class Copy(Op):
    """Its operand, with its axes in this order in memory."""

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        return args[0]

    def __str__(self) -> str:
        return "copy"


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        return np.concatenate(args, self.axis)

    def reads(self, value: Value, box: Box) -> list[Box]:
        if box[self.axis] == value.box[self.axis]:
            return [replaced(box, self.axis, part.box[self.axis]) for part in value.args]
        return [
            replaced(box, self.axis, tuple(clamped(end - low, 0, part.shape[self.axis]) for end in box[self.axis]))
            for part, low in zip(value.args, edges(value), strict=False)
        ]

    def simplified(self, value: Value) -> Value:
        parts = [part for part in value.args if part.shape[self.axis] != 0] or value.args[:1]
        if len(parts) < len(value.args):
            return value.rebuilt(parts)
        if len(parts) == 1:
            return cut(parts[0], value.box)
        if (first := uniform(parts[0])) is not None and all(uniform(part) == first for part in parts):
            return filled(first, value.shape, value.dtype)
        if not value.symbols and all(isinstance(under(part).op, Constant) and not part.symbols for part in parts):
            return constant(np.concatenate([array_of(part) for part in parts], self.axis))
        kept = sorted({self.axis, *(axis for part in parts for axis in varying_axes(part))})
        if len(kept) < len(value.shape):
            dense = [arranged(part, kept) for part in parts]
            shape = tuple(value.shape[axis] for axis in kept)
            return view(make(Concat(kept.index(self.axis)), dense, shape, value.dtype), value.shape, kept)
        return value

    def __str__(self) -> str:
        return f"concat axis {self.axis}"


def edges(value: Value) -> list[Size]:
    """Where each part of a join starts, and where the last one stops."""
    assert isinstance(value.op, Concat)
    return list(itertools.accumulate((part.shape[value.op.axis] for part in value.args), initial=0))


def concat(parts: Sequence[Value], axis: int, size: Size | None = None) -> Value:
    """`size` is another formula for the sum of theirs."""
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts) if size is None else size)
    return make(Concat(axis), parts, shape, parts[0].dtype)


def array_of(value: Value) -> Array:
    """Of a constant, or of a view of one, with no symbol in it."""
    inner, sizes = under(value), list[Any](value.shape)
    assert isinstance(inner.op, Constant)
    starts = list[Any](value.starts)
    return inner.op.array if inner is value else value.op.evaluate(value, [inner.op.array], tuple(sizes), starts)
