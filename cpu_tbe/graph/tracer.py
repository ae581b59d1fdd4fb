"""The values that operations work on while a graph is traced, and the steps that they record.

Shapes and constants are ordinary arrays, and are folded on the spot. Anything that depends on an input or a weight is
`Traced`: an array of element numbers, which NumPy moves about as it would the values.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import xxhash

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.functions import FUNCTIONS
from cpu_tbe.graph.steps import Elements, FromBits, Integers, Linear, Map, Product, Rows, Step, separate
from cpu_tbe.system.arrays import Array, Floats

Kind: TypeAlias = Literal["b", "i", "f"]

MAX_ELEMENTS = 1 << 25  # that the samples of a trace compute, and that any one tensor holds
MAX_FIXED_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Traced:
    """`exact` elements are int64, or a float input's bits. They exist before the lookups, so they can be ids."""

    elements: Elements
    kind: Kind = "f"
    exact: bool = False
    fixed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def ndim(self) -> int:
        return self.elements.ndim

    @property
    def size(self) -> int:
        return self.elements.size


Tensor: TypeAlias = Traced | Array


def kind_of(tensor: Tensor) -> Kind:
    if isinstance(tensor, Traced):
        return tensor.kind
    return "b" if tensor.dtype.kind == "b" else "i" if tensor.dtype.kind in "iu" else "f"


def known(tensor: Tensor, what: str) -> Array:
    if isinstance(tensor, Traced):
        raise Unsupported(f"its {what} must not depend on the inputs or the weights")
    return tensor


def check_size(shape: Sequence[int]) -> None:
    """Before an array of this shape is made."""
    if math.prod(map(int, shape)) > MAX_ELEMENTS:
        raise Unsupported(f"a tensor of shape {list(map(int, shape))} is over the limit of {MAX_ELEMENTS:,} values")


def _is_fixed(tensor: Tensor) -> bool:
    return not isinstance(tensor, Traced) or tensor.fixed


def _digest(array: Array) -> tuple[Any, ...]:
    return array.shape, array.dtype.char, xxhash.xxh3_128_intdigest(np.ascontiguousarray(array).tobytes())


class Tracer:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.fixed_steps: list[Step] = []
        self.fixed_sources: list[tuple[int, str | Floats]] = []  # where a weight, by name, or a constant starts
        self.count, self.fixed_count = 1, 0  # element 0 stands for none
        self._weights: dict[str, range] = {}
        self._seen: dict[tuple[Any, ...], Elements] = {}  # so that nothing is computed twice
        self._rows: dict[tuple[str, int], int] = {}  # a table and an id -> its row's first element

    def new(self, shape: Sequence[int], fixed: bool = False) -> Elements:
        size = math.prod(shape)
        if fixed:
            start, self.fixed_count = self.fixed_count, self.fixed_count + size
        else:
            start, self.count = self.count, self.count + size
        if self.count > MAX_ELEMENTS or self.fixed_count > MAX_FIXED_ELEMENTS:
            raise Unsupported(f"it computes over {MAX_ELEMENTS:,} values, or has over {MAX_FIXED_ELEMENTS:,} weights")
        numbers = (
            np.arange(~start, ~start - size, -1, dtype=np.int32)
            if fixed
            else np.arange(start, start + size, dtype=np.int32)
        )
        return numbers.reshape(shape)

    def record(self, step: Step, fixed: bool = False) -> Elements:
        if step.out.size:
            (self.fixed_steps if fixed else self.steps).append(step)
        return step.out

    def weight(self, name: str, shape: Sequence[int]) -> Traced:
        self.fixed_sources.append((self.fixed_count, name))
        self._weights[name] = range(self.fixed_count, self.fixed_count + math.prod(shape))
        return Traced(self.new(shape, fixed=True), fixed=True)

    def _once(self, key: tuple[Any, ...], make: Callable[[], Elements]) -> Elements:
        if key not in self._seen:
            self._seen[key] = make()
        return self._seen[key]

    def floats(self, tensor: Tensor) -> Elements:
        """Its elements as the kernels hold them."""
        if isinstance(tensor, Traced) and not tensor.exact:
            return tensor.elements
        if isinstance(tensor, Traced):
            bits = (tensor if tensor.kind == "f" else self.recast(tensor, "f")).elements
            distinct, places = np.unique(bits, return_inverse=True)
            key = ("floats", _digest(distinct))
            made = self._once(key, lambda: self.record(FromBits(self.new(distinct.shape), distinct)))
            return np.asarray(made[places]).reshape(tensor.shape)
        with np.errstate(over="ignore"):
            distinct, places = np.unique(tensor.astype(np.float32).view(np.int32), return_inverse=True)

        def constants() -> Elements:
            self.fixed_sources.append((self.fixed_count, distinct.view(np.float32)))
            return self.new(distinct.shape, fixed=True)

        return np.asarray(self._once(("constant", _digest(distinct)), constants)[places]).reshape(tensor.shape)

    def integers(self, tensor: Tensor) -> Elements:
        if isinstance(tensor, Traced):
            return tensor.elements
        distinct, places = np.unique(tensor.astype(np.int64), return_inverse=True)
        key = ("integers", _digest(distinct))
        made = self._once(key, lambda: self.record(Integers(self.new(distinct.shape), distinct)))
        return np.asarray(made[places]).reshape(tensor.shape)

    def move(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Apply a NumPy function that only rearranges. It may give a list of arrays."""
        traced = [tensor for tensor in tensors if isinstance(tensor, Traced)]
        if not traced:
            moved = function(*tensors)
            return moved if isinstance(moved, list) else np.asarray(moved)
        kind = traced[0].kind
        exact = all(tensor.exact for tensor in traced) and (kind != "f" or len(traced) == len(tensors))
        moved = function(*map(self.integers if exact else self.floats, tensors))

        def wrap(elements: Any) -> Traced:
            return Traced(np.asarray(elements), kind, exact, all(map(_is_fixed, tensors)))

        return list(map(wrap, moved)) if isinstance(moved, list) else wrap(moved)

    def __call__(self, name: str, *operands: Tensor | float) -> Tensor:
        """One of `FUNCTIONS`, value by value, with NumPy's broadcasting."""
        function = FUNCTIONS[name]
        tensors = [
            np.asarray(x, np.float32 if isinstance(x, float) else None) if np.isscalar(x) else x for x in operands
        ]
        given: list[Tensor] = tensors  # type: ignore[assignment]
        check_size(np.broadcast_shapes(*(tensor.shape for tensor in given)))
        if not any(isinstance(tensor, Traced) for tensor in given):
            return np.asarray(function.numpy(*given))
        kinds = [kind_of(tensor) for tensor in given[name == "where" :]]
        kind: Kind = "b" if function.boolean else "f" if "f" in kinds else "i" if "i" in kinds else "b"
        exact = "f" not in kinds and all(tensor.exact for tensor in given if isinstance(tensor, Traced))
        fixed = all(map(_is_fixed, given))
        if not (exact or fixed or function.emit):
            raise Unsupported(f"there is no kernel for {name} of floats")
        elements = [self.integers(tensor) if exact else self.floats(tensor) for tensor in given]
        return Traced(self._map(name, elements, exact, fixed), kind, exact, fixed)

    def _map(self, name: str, operands: Sequence[Elements], exact: bool = False, fixed: bool = False) -> Elements:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        # Along an axis where no operand changes, as after an Expand, one value serves.
        spread = np.broadcast_arrays(*operands)
        first = tuple(slice(None if any(x.strides[axis] for x in spread) else 1) for axis in range(len(shape)))
        columns = [np.asarray(operand[first]).reshape(-1, 1) for operand in spread]

        def make() -> Elements:
            out = self.new([len(columns[0])], fixed)
            return self.record(Map(out, (name, *range(len(columns))), columns, exact=exact), fixed)

        out = self._once((name, *map(_digest, columns)), make)
        return np.broadcast_to(out.reshape(np.shape(spread[0][first])), shape)

    def recast(self, x: Traced, kind: Kind) -> Traced:
        """Exact elements from integers to a float's bits, or back."""
        return Traced(self._map("to_bits" if kind == "f" else "from_bits", [x.elements], exact=True), kind, exact=True)

    def reduce(self, name: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
        """Combine along `axes` with "add", "mul", "max" or "min"."""
        axes = sorted(axis % max(1, x.ndim) for axis in axes)
        if not isinstance(x, Traced):
            ufunc: Any = FUNCTIONS[name].numpy
            return np.asarray(ufunc.reduce(x, axis=tuple(axes), keepdims=keep)) if x.ndim else x
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
        if not x.size:
            raise Unsupported("it reduces an empty tensor")
        exact = x.exact and x.kind != "f"
        elements = x.elements if exact else self.floats(x)
        terms = np.moveaxis(elements, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)

        def make() -> Elements:
            return self.record(Map(self.new([len(terms)], x.fixed), 0, [terms], name, exact), x.fixed)

        out = terms if terms.shape[1] == 1 else self._once(("reduce", name, _digest(terms)), make)
        return Traced(out.reshape(shape), x.kind, exact, x.fixed)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """As NumPy's, for two axes or more."""
        if left.shape[-1] != right.shape[-2]:
            raise ValueError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        shape = (*batch, left.shape[-2], right.shape[-1])
        check_size(shape)
        if not isinstance(left, Traced) and not isinstance(right, Traced):
            return np.asarray(left @ right)
        if kind_of(left) != "f" or not left.size or not right.size:
            raise Unsupported("it multiplies matrices that are empty or not of floats")
        x, y, fixed = self.floats(left), self.floats(right).swapaxes(-1, -2), _is_fixed(left) and _is_fixed(right)
        if _is_fixed(right) != _is_fixed(left):
            weights_first = _is_fixed(left)
            out = self._layers(*((y, x) if weights_first else (x, y)), batch)
            return Traced(out.swapaxes(-1, -2) if weights_first else out)
        for side in (x, y):
            check_size((*batch, *side.shape[-2:]))
        x, y = (np.broadcast_to(side, (*batch, *side.shape[-2:])).reshape(-1, *side.shape[-2:]) for side in (x, y))
        if x.shape[1] == y.shape[1] == 1:
            step: Step = Map(self.new([len(x)], fixed), ("mul", 0, 1), [x[:, 0], y[:, 0]], "add")
        else:
            step = Product(self.new((len(x), *shape[-2:]), fixed), x, y)
        return Traced(self.record(step, fixed).reshape(shape), fixed=fixed)

    def _layers(self, x: Elements, weights: Elements, batch: tuple[int, ...]) -> Elements:
        """A layer for each matrix of weights [..., outputs, inputs], over x [..., rows, inputs]."""
        check_size((*batch, *x.shape[-2:]))
        x, weights = (
            np.broadcast_to(x, (*batch, *x.shape[-2:])),
            np.broadcast_to(weights, (*batch, *weights.shape[-2:])),
        )
        out, zero = np.empty((*x.shape[:-1], weights.shape[-2]), np.int32), self.floats(np.zeros(()))
        stacked = [size if stride else 1 for size, stride in zip(batch, weights.strides, strict=False)]
        for index in np.ndindex(*stacked):
            part = tuple(at if size > 1 else slice(None) for at, size in zip(index, stacked, strict=True))
            matrix, rows = weights[index].T, x[part].reshape(-1, x.shape[-1])
            if (separated := separate(matrix)) is None:
                separated = separate(self.copy(matrix, fixed=True))
                assert separated is not None
            made = self.new((len(rows), matrix.shape[1]))
            self.record(
                Linear(made, rows, *separated, np.broadcast_to(zero, made.shape), weight=self._weight_of(matrix))
            )
            out[part] = made.reshape(out[part].shape)
        return out

    def _weight_of(self, matrix: Elements) -> str | None:
        return next(
            (
                name
                for name, span in self._weights.items()
                if ~int(matrix[0, 0]) in span and ~int(matrix[-1, -1]) in span
            ),
            None,
        )

    def copy(self, elements: Elements, fixed: bool = False) -> Elements:
        """The same values in consecutive elements."""
        out = self.new([elements.size], fixed)
        return self.record(Map(out, 0, [elements.reshape(-1, 1)]), fixed).reshape(elements.shape)

    def rows(self, table: str, ids: Tensor, shape: Sequence[int]) -> Traced:
        if kind_of(ids) != "i" or (isinstance(ids, Traced) and not ids.exact):
            raise Unsupported(f"the ids of table {table!r} are computed from floats")
        dim = math.prod(shape)
        check_size((*ids.shape, dim))
        distinct, places = np.unique(self.integers(ids), return_inverse=True)
        fresh = [element for element in distinct.tolist() if (table, element) not in self._rows]
        out = self.record(Rows(self.new((len(fresh), dim)), table, np.array(fresh, np.int32)))
        self._rows |= {(table, element): first for element, first in zip(fresh, out[:, 0].tolist(), strict=True)}
        firsts = np.array([self._rows[table, element] for element in distinct.tolist()], np.int32)
        return Traced(np.add.outer(firsts[places.ravel()], np.arange(dim, dtype=np.int32)).reshape(*ids.shape, *shape))
