"""Values that are made from no others: inputs, weights, constants and positions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import xxhash

from cpu_tbe.graph.definition import Input
from cpu_tbe.graph.ir.sizes import Scope, Size
from cpu_tbe.graph.ir.values import INT64, Box, Op, Value, make
from cpu_tbe.system.arrays import Array


@dataclass(frozen=True)
class Leaf(Op):
    def whole_loops(self, value: Value) -> Iterable[int]:
        return range(len(value.loops))


@dataclass(frozen=True)
class Read(Leaf):
    """One of a graph's inputs. Its axes of size 1 are left out."""

    name: str
    kind: str
    feature: str | int
    shared: bool = False

    @classmethod
    def of(cls, input: Input) -> "Read":
        return (Pooled if input.kind == "pooled" else Read)(input.name, input.kind, input.feature)

    def scope(self) -> Scope:
        return Scope.CONTEXT if self.shared else Scope.ROW

    def __str__(self) -> str:
        return f"{'pooled' if self.kind == 'pooled' else 'input'} {self.name!r}"


@dataclass(frozen=True)
class Pooled(Read):
    is_cheap: ClassVar[bool] = False


@dataclass(frozen=True)
class Weight(Leaf):
    """A tensor that an update may replace, without its axes of size 1."""

    name: str
    is_cheap: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"weight {self.name!r}"


@dataclass(frozen=True)
class Constant(Leaf):
    digest: bytes
    array: Array = field(compare=False)

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        return self.array

    def __str__(self) -> str:
        return f"constant {self.array.item()}" if not self.array.ndim else "constant"


def stored_constant(array: Array) -> Value:
    array = np.array(array, order="C")  # a copy, as a program may outlive the snapshot that it came from
    digest = xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data) if array.ndim else array.tobytes()
    return make(Constant(digest, array), (), array.shape, array.dtype)


@dataclass(frozen=True)
class Count(Op):
    """Whole numbers from `starts[0]` up. With no axis, it is that size as a value."""

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        return np.asarray(np.arange(*shape) + starts[0] if shape else starts[0])

    def within(self, value: Value, box: Box, parts: Sequence[Value]) -> Value:
        return positions(box[0][1] - box[0][0], value.starts[0] + box[0][0]) if box else value

    def simplified(self, value: Value) -> Value:
        is_number = not value.shape and isinstance(value.starts[0], int)
        return stored_constant(np.array(value.starts[0], np.int64)) if is_number else value

    def __str__(self) -> str:
        return "count"


def positions(size: Size, start: Size = 0) -> Value:
    return make(Count(), (), (size,), INT64, starts=(start,))


def number(size: Size) -> Value:
    return make(Count(), (), (), INT64, starts=(size,))
