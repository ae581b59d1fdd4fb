"""A tensor as ONNX sees it: a value, with its axes in groups, and with the batch somewhere among them.

Each ONNX axis is a product of **factors**. One factor may be the batch, which no value has as an axis. So a reshape
only regroups, and an operation that would cut, join or reduce the batch finds out that it mixes rows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cpu_tbe.graph.definition import MixesSamples, Unsupported
from cpu_tbe.graph.ir import views
from cpu_tbe.graph.ir.sizes import Size, Symbol, divided, product, symbols_of
from cpu_tbe.graph.ir.values import DType, Value


class Rows:
    """The batch; or the same rows in another order; or those of them for which `present` is true."""

    def __init__(self, size: Size, present: Value | None = None) -> None:
        self.size, self.present = size, present
        self.number = Symbol("row", "batch", 0, size - 1)  # a row's own place among them


Factor: TypeAlias = Size | Rows
Group: TypeAlias = tuple[Factor, ...]  # with no 1


def size_of(factor: Factor) -> Size:
    return factor.size if isinstance(factor, Rows) else factor


def own_sizes(groups: Iterable[Group]) -> tuple[Size, ...]:
    return tuple(factor for group in groups for factor in group if not isinstance(factor, Rows))


def counts_rows(size: Size) -> bool:
    return any(symbol.kind == "batch" for symbol in symbols_of(size))


def group_of(size: Size) -> Group:
    """The number of rows is kept apart, so that it can turn out to be the batch."""
    for symbol in symbols_of(size):
        if symbol.kind == "batch" and (rest := divided(size, symbol.size)) is not None:
            return (symbol.size, *group_of(rest))
    return () if size == 1 else (size,)


@dataclass(frozen=True, eq=False)
class Tensor:
    value: Value  # has an axis for each factor but the batch
    groups: tuple[Group, ...]

    @classmethod
    def of(cls, value: Value) -> "Tensor":
        """One with no batch."""
        kept = [axis for axis, size in enumerate(value.shape) if size != 1]
        dense = views.arranged(value, kept) if len(kept) < len(value.shape) else value
        return cls(dense, tuple(() if size == 1 else (size,) for size in value.shape))

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(product(map(size_of, group)) for group in self.groups)

    @property
    def ndim(self) -> int:
        return len(self.groups)

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def rows(self) -> Rows | None:
        return next((factor for group in self.groups for factor in group if isinstance(factor, Rows)), None)

    def has_rows(self, axis: int) -> bool:
        return any(isinstance(factor, Rows) for factor in self.groups[axis])

    def first(self, axis: int) -> int:
        """The value's axis at which a group starts."""
        return len(own_sizes(self.groups[:axis]))

    def holding(self, value: Value) -> "Tensor":
        return Tensor(value, self.groups)

    def transposed(self, order: Sequence[int]) -> "Tensor":
        if sorted(order := [axis % self.ndim for axis in order]) != list(range(self.ndim)):
            raise ValueError(f"{order} is no order of {self.ndim} axes")
        axes = [own for axis in order for own in range(self.first(axis), self.first(axis + 1))]
        return Tensor(views.arranged(self.value, axes), tuple(self.groups[axis] for axis in order))

    def moved(self, axis: int, to: int) -> "Tensor":
        order = [other for other in range(self.ndim) if other != axis % self.ndim]
        order.insert(to % self.ndim, axis)
        return self.transposed(order)

    def unsqueezed(self, *axes: int) -> "Tensor":
        groups = list(self.groups)
        for axis in sorted(axis % (self.ndim + len(axes)) for axis in axes):
            groups.insert(axis, ())
        return Tensor(self.value, tuple(groups))

    def squeezed(self, *axes: int) -> "Tensor":
        dropped = {axis % self.ndim for axis in axes}
        if any(self.groups[axis] for axis in dropped):
            raise ValueError(f"axes {list(axes)} of {list(self.shape)} are not all of size 1")
        return Tensor(self.value, tuple(group for axis, group in enumerate(self.groups) if axis not in dropped))

    def flat(self, axis: int) -> "Tensor":
        """With one factor at most along an axis that is not the batch."""
        axis %= self.ndim
        if self.has_rows(axis):
            raise MixesSamples("it works along the batch")
        value, at = self.value, self.first(axis)
        for _ in self.groups[axis][1:]:
            value = views.merged(value, at)
        return Tensor(value, views.replaced(self.groups, axis, value.shape[at : at + bool(self.groups[axis])]))

    def opened(self, axis: int) -> tuple[Value, int]:
        """A value that has exactly one axis for that one, and which."""
        flat, at = self.flat(axis), self.first(axis % self.ndim)
        return flat.value if flat.groups[axis] else views.with_axis(flat.value, at), at

    def closed(self, axis: int, value: Value) -> "Tensor":
        """The reverse, for a value whose size along that axis may have changed."""
        at, axis = self.first(axis % self.ndim), axis % self.ndim
        group = () if value.shape[at] == 1 else (value.shape[at],)
        return Tensor(value if group else views.picked(value, at, 0), views.replaced(self.groups, axis, group))

    def along(self, axis: int, change: Callable[[Value, int], Value]) -> "Tensor":
        return self.closed(axis, change(*self.opened(axis)))

    def sliced(self, axis: int, start: Size, size: Size, step: int = 1) -> "Tensor":
        axis %= self.ndim
        if (start, size, step) == (0, self.shape[axis], 1):
            return self
        outer, *inner = self.groups[axis] or (1,)
        firsts, count = (divided(x, product(map(size_of, inner))) for x in (start, size))
        if inner and step == 1 and not isinstance(outer, Rows) and firsts is not None and count is not None:
            apart = Tensor(self.value, views.replaced(self.groups, axis, (outer,), tuple(inner)))
            part = apart.sliced(axis, firsts, count)
            return Tensor(part.value, views.replaced(self.groups, axis, (*part.groups[axis], *inner)))
        return self.along(axis, lambda x, at: views.sliced(x, at, start, size, step))

    def picked(self, axis: int, position: Size) -> "Tensor":
        return self.sliced(axis, position, 1).squeezed(axis)

    def reshaped(self, sizes: Sequence[Size]) -> "Tensor":
        """The sizes' product is its own."""
        if 0 in sizes and not self.rows:
            return Tensor.of(views.filled(0, sizes, self.dtype))
        value, left, groups = self.value, [factor for group in self.groups for factor in group], list[Group]()
        for size in sizes:
            group: list[Factor] = []
            while size != 1:
                factor, at = left.pop(0), len(own_sizes([*groups, tuple(group)]))
                if (rest := divided(size, size_of(factor))) is not None:
                    group, size = [*group, factor], rest
                elif not isinstance(factor, Rows) and (rest := divided(factor, size)) is not None:
                    value, left = views.split(value, at, size, rest), [size, rest, *left]
                elif isinstance(factor, Rows) or (left and isinstance(left[0], Rows)):
                    raise MixesSamples("it cuts the batch into other pieces than its rows")
                elif left:
                    value, left = views.merged(value, at), [factor * size_of(left[0]), *left[1:]]
                else:
                    raise Unsupported(f"it reshapes {list(self.shape)} to {list(sizes)}, which not all lengths allow")
            groups.append(tuple(group))
        return Tensor(value, tuple(groups))

    def regrouped(self, axis: int, sizes: Sequence[Size]) -> "Tensor":
        """With these factors along an axis. One of them is the batch's size if the axis has the batch."""
        parts = self.reshaped(views.replaced(self.shape, axis, *sizes))
        for at in range(axis, axis + len(sizes)):
            parts = parts if len(parts.groups[at]) == 1 else parts.flat(at)
        group = tuple(factor for each in parts.groups[axis : axis + len(sizes)] for factor in each)
        return Tensor(parts.value, views.replaced(self.groups, axis, group))
