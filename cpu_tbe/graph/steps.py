"""The few kinds of step that every operation is traced into.

A step names single values, called elements, by number. So moving data costs nothing, and what an output needs, or
what `context` alone decides, is known element by element. A negative number is a fixed element: a weight, a constant,
or something computed from those alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cpu_tbe.graph.definition import Input
from cpu_tbe.graph.functions import FUNCTIONS
from cpu_tbe.system.arrays import Array, Floats, Ints

INT8_BLOCK = 128  # the inputs of an int8 layer that share a scale

Elements: TypeAlias = NDArray[np.int32]
Flags: TypeAlias = NDArray[np.bool_]  # one for each element; all fixed ones count as element 0
# The number of an operand, or a function's name followed by its arguments.
Expression: TypeAlias = "int | tuple[Any, ...]"


def flags_of(flags: Flags, elements: Elements) -> Flags:
    return flags[np.maximum(elements, 0)]


def evaluate(expression: Expression, operand: Callable[[int], Any], apply: Callable[..., Any]) -> Any:
    """Folds an expression with `apply(name, *arguments)`, computing each distinct part once."""
    return _value(operand, apply, {}, expression)


def _value(operand: Callable[[int], Any], apply: Callable[..., Any], known: dict[Any, Any], part: Expression) -> Any:
    """A closure that called itself would be a cycle, and keep old weights until a server's rare collection."""
    if part not in known:
        value = partial(_value, operand, apply, known)
        known[part] = operand(part) if isinstance(part, int) else apply(part[0], *map(value, part[1:]))
    return known[part]


@dataclass(eq=False)
class Step:
    out: Elements

    def reads(self) -> list[Elements]:
        return []

    def only(self, wanted: Flags) -> "Step":
        """The least step that computes the elements of `out` that are `wanted`, which has its shape."""
        return self

    def compute_fixed(self, values: Floats) -> Array:
        """In NumPy, where all that it reads is fixed."""
        raise NotImplementedError


@dataclass(eq=False)
class Column(Step):
    """One sample's values of an input."""

    input: Input


@dataclass(eq=False)
class BatchMates(Step):
    """The other samples' values of an input, which no output may need."""

    input: Input


@dataclass(eq=False)
class Integers(Step):
    values: Ints


@dataclass(eq=False)
class Rows(Step):
    """`out` is [ids, dim]."""

    table: str
    ids: Elements

    def reads(self) -> list[Elements]:
        return [self.ids]

    def only(self, wanted: Flags) -> "Rows":
        rows = wanted.any(axis=1)
        return replace(self, out=self.out[rows], ids=self.ids[rows])


@dataclass(eq=False)
class FromBits(Step):
    """Floats that were carried beside the ids."""

    bits: Elements

    def reads(self) -> list[Elements]:
        return [self.bits]

    def only(self, wanted: Flags) -> "FromBits":
        return FromBits(self.out[wanted], self.bits[wanted])


@dataclass(eq=False)
class Map(Step):
    """An expression of operands [outputs, terms]. With several terms, the function `reduce` combines them in order."""

    expression: Expression
    operands: list[Elements]
    reduce: str | None = None
    exact: bool = False  # of int64, before the lookups; else of float32, after them

    def reads(self) -> list[Elements]:
        return self.operands

    def only(self, wanted: Flags) -> "Map":
        return replace(self, out=self.out[wanted], operands=[operand[wanted] for operand in self.operands])

    def compute_fixed(self, values: Floats) -> Array:
        terms: Array = evaluate(
            self.expression, lambda n: values[~self.operands[n]], lambda name, *args: FUNCTIONS[name].numpy(*args)
        )
        reduce: Any = FUNCTIONS[self.reduce].numpy if self.reduce else None
        return np.asarray(reduce.reduce(terms, axis=1)) if reduce else terms[:, 0]


@dataclass(eq=False, kw_only=True)
class Take(Map):
    """Exact: the entries of a constant list, such as each item's category, at the positions in its one operand."""

    values: Ints


@dataclass(eq=False)
class Linear(Step):
    """out = initial + x W, summed in the order of x, then ReLU if asked.

    `out` and `initial` are [rows, outputs], and `x` is [rows, inputs]. W[i, o] is the fixed element
    `weight_rows[i] + weight_columns[o]`, times `scale[o]`.
    """

    x: Elements
    weight_rows: Elements
    weight_columns: Elements
    initial: Elements
    scale: Elements | None = None
    relu: bool = False
    weight: str | None = None  # the tensor that W is, or is a part of
    int8: bool = False

    def reads(self) -> list[Elements]:
        return [self.x, self.initial]

    def only(self, wanted: Flags) -> "Linear":
        rows, columns = wanted.any(axis=1), wanted.any(axis=0)
        return replace(
            self,
            out=self.out[rows][:, columns],
            x=self.x[rows],
            weight_columns=self.weight_columns[columns],
            initial=self.initial[rows][:, columns],
            scale=None if self.scale is None else self.scale[columns],
        )


@dataclass(eq=False)
class Product(Step):
    """out[b, m, n] is the dot product of left[b, m] and right[b, n]. Element 0 in `out` is not needed."""

    left: Elements
    right: Elements

    def reads(self) -> list[Elements]:
        return [self.left, self.right]

    def only(self, wanted: Flags) -> "Product":
        batch, rows, columns = wanted.any(axis=(1, 2)), wanted.any(axis=(0, 2)), wanted.any(axis=(0, 1))
        out = np.where(wanted, self.out, 0)[batch][:, rows][:, :, columns]
        return Product(out, self.left[batch][:, rows], self.right[batch][:, columns])

    def compute_fixed(self, values: Floats) -> Array:
        return np.asarray(values[~self.left].astype(np.float64) @ values[~self.right].transpose(0, 2, 1))


def separate(matrix: Array) -> tuple[Array, Array] | None:
    """A start for each row and a step for each column that add up to the matrix, if there are any."""
    starts, steps = matrix[:, 0].copy(), matrix[0] - matrix[0, 0]
    return (starts, steps) if (matrix - starts[:, None] == steps).all() else None
