"""Operations that go along a whole axis, and the two that run a part of the graph again and again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from cpu_tbe.graph.ir.leaves import Leaf
from cpu_tbe.graph.ir.sizes import Scope, Size, Symbol, symbols_of
from cpu_tbe.graph.ir.values import INT64, Box, Op, Value, make
from cpu_tbe.graph.ir.views import arranged, replaced, varying_axes, view
from cpu_tbe.system.arrays import Array

Kind = Literal["softmax", "running_sum", "ascending", "descending"]


@dataclass(frozen=True)
class Along(Op):
    """Along the last axis. The two orders give the first positions, with ties by position and NaN as the largest."""

    kind: Kind

    def evaluate(self, value: Value, args: Sequence[Array], shape: tuple[int, ...], starts: Sequence[int]) -> Array:
        (x,) = args
        if self.kind == "running_sum":
            return np.cumsum(x, -1, x.dtype)
        if self.kind == "ascending":
            return np.argsort(x, -1, kind="stable")[..., : shape[-1]]
        if self.kind == "descending":
            rising = x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")
            return np.asarray(rising[..., ::-1][..., : shape[-1]])
        with np.errstate(all="ignore"):
            raised = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
            return np.asarray(raised / raised.sum(-1, keepdims=True))

    def whole_loops(self, value: Value) -> Iterable[int]:
        return [len(value.shape) - 1]

    def covers(self, value: Value, box: Box) -> Box:
        return (*box[:-1], (0, box[-1][1] if self.kind.endswith("ending") else value.shape[-1]))

    def reads(self, value: Value, box: Box) -> list[Box]:
        return [(*box[:-1], value.args[0].box[-1])]

    def __str__(self) -> str:
        return self.kind


def along(kind: Kind, x: Value, axis: int) -> Value:
    order = [*(other for other in varying_axes(x) if other != axis), axis]
    dense, dtype = arranged(x, order), INT64 if kind.endswith("ending") else x.dtype
    return view(make(Along(kind), [dense], dense.shape, dtype), x.shape, order)


def new_step(times: Size) -> Symbol:
    return Symbol("step", "step", 0, times - 1, Scope.CONTEXT)


def step_of(value: Value) -> Symbol:
    (step,) = symbols_of(value.starts[0])
    return step


@dataclass(frozen=True)
class State(Leaf):
    """What the scan whose counter is `starts[0]` has so far."""

    shared: bool = False
    is_cheap: ClassVar[bool] = False

    def scope(self) -> Scope:
        return Scope.CONTEXT if self.shared else Scope.ROW

    def __str__(self) -> str:
        return "state"


@dataclass(frozen=True)
class Loop(Op):
    """Its first operand is computed for each value of the counter `starts[0]`."""

    is_cheap: ClassVar[bool] = False

    def closes(self, value: Value) -> frozenset[Symbol]:
        return symbols_of(value.starts[0])

    def whole_loops(self, value: Value) -> Iterable[int]:
        return range(len(value.shape))

    def reads(self, value: Value, box: Box) -> list[Box]:
        return [arg.box for arg in value.args]


@dataclass(frozen=True)
class Scan(Loop):
    """The first state, which is its second operand, and then the state after each step."""

    def covers(self, value: Value, box: Box) -> Box:
        return replaced(value.box, 0, (0, box[0][1]))

    def __str__(self) -> str:
        return "scan"


@dataclass(frozen=True)
class Tiles(Loop):
    """Its operand is `size` positions of the result along `axis`, or fewer at the end."""

    axis: int
    size: int

    def __str__(self) -> str:
        return f"tiles of {self.size} along axis {self.axis}"


def state_like(first: Value, step: Symbol) -> Value:
    return make(State(), (), first.shape, first.dtype, starts=(step.size,))


def scan(after: Value, first: Value, step: Symbol) -> Value:
    return make(Scan(), [after, first], (step.high + 2, *first.shape), first.dtype, starts=(step.size,))
