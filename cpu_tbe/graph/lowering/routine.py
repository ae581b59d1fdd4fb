"""A list of steps that computes some values: for the context, for one row alone, or for a block of rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from cpu_tbe.graph import runtime
from cpu_tbe.graph.ir.arithmetic import Check
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.leaves import Read
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.sequences import Loop, Scan, State, Tiles, step_of
from cpu_tbe.graph.ir.sizes import Scope, Size, Symbol
from cpu_tbe.graph.ir.values import DType, Op, Value, in_order, is_fixed
from cpu_tbe.graph.ir.views import PICKED, Concat, Reshape, View, edges, varying_axes
from cpu_tbe.graph.kernels.base import LANES, LINE, GraphKernel
from cpu_tbe.graph.lowering.places import (
    Argument,
    Buffer,
    Call,
    Measure,
    Place,
    Split,
    Step,
    dense_strides,
    reshaped,
    slot,
    through_view,
)
from cpu_tbe.graph.lowering.splits import split_of
from cpu_tbe.graph.weights import Packing, packed_bytes

Lowering: TypeAlias = Callable[["Routine", Any], Place]
LOWERINGS: dict[type[Op], Lowering] = {}
_SMALL_WEIGHTS = 4096  # bytes; such go together in one array for each program


def lowers(*ops: type[Op]) -> Callable[[Lowering], Lowering]:
    """For a function that adds a value's steps to a routine, and returns where the value then lies."""

    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register


@dataclass
class Shared:
    """What all of a program's routines have in common."""

    records: dict[Value, Place] = field(default_factory=dict)  # of inputs and fetched rows
    small: dict[Packing, int] = field(default_factory=dict)  # each one's offset
    small_bytes: int = 0
    large: dict[Packing, Symbol] = field(default_factory=dict)  # each one's address
    problems: list[Any] = field(default_factory=list)  # a row's fault is a number in this list, from 1
    measured: dict[Value, list[Symbol]] = field(default_factory=dict)  # by their sources
    foreign: list[Value] = field(default_factory=list)

    def address_of(self, packing: Packing) -> Size:
        if (size := packed_bytes(packing)) > _SMALL_WEIGHTS:
            return self.large.setdefault(packing, Symbol("weights", "slot")).size
        if packing not in self.small:
            start = self.small_bytes + -self.small_bytes % min(LINE, 1 << max(size, 1).bit_length() - 1)
            self.small[packing], self.small_bytes = start, start + size
        return slot(runtime.SMALL_WEIGHTS) + self.small[packing]

    def problem(self, *problems: Check | Any) -> int:
        """The number of the first."""
        self.problems += problems
        return len(self.problems) - len(problems) + 1


def is_external(value: Value) -> bool:
    return isinstance(value.op, Read | Lookup)


def is_shared(value: Value) -> bool:
    """Whether it is computed before any row is."""
    return value.scope is not Scope.ROW and not value.steps


class Routine:
    """With `groups`, it is for blocks of up to that many times 16 rows. `context` has what is shared, if it has not."""

    def __init__(self, shared: Shared, context: "Routine | None" = None, groups: int = 0) -> None:
        self.shared, self.context, self.groups = shared, context, groups
        self.steps: list[Step] = []
        self.buffers: list[Buffer] = []
        self.places: dict[Value, Place] = {}
        self.measures: list[Measure] = []  # outside any loop
        self.open_loops: set[Symbol] = set()
        self._in_lanes: set[Value] = set()
        self._wishes: dict[Value, tuple[Value | None, int]] = {}
        self._targets: dict[Value, Place | None] = {}
        self._edges: dict[Value, list[Size]] = {}  # of joins, which may have hundreds of parts
        for source in () if context else filter(is_fixed, shared.measured):  # which no step computes
            self.measures += [Measure(symbol, self.place(source)) for symbol in shared.measured[source]]

    def is_given(self, value: Value) -> bool:
        return value in self.places or is_fixed(value) or bool(self.context and is_shared(value))

    def prepare(self, roots: Sequence[Value]) -> None:
        """Notes which values are in lanes, and which can be computed right where a join wants them."""
        order = [x for x in in_order(roots, lambda x: self.is_given(x) or is_external(x)) if not self.is_given(x)]
        for value in order:
            is_own = isinstance(value.op, Read | Lookup | State | Scan | Foreign) and value.scope is Scope.ROW
            if self.groups and (is_own or not self._in_lanes.isdisjoint(value.args)):
                self._in_lanes.add(value)
        for value in reversed(order):
            if isinstance(value.op, Reshape) and not value.op.splits and isinstance(value.args[0].op, View):
                self._wishes.setdefault(value.args[0], (value if value in self._wishes else None, 0))
            if isinstance(value.op, Concat | Loop) or (isinstance(value.op, View | Reshape) and value in self._wishes):
                for number, arg in enumerate(value.args[: 1 if isinstance(value.op, Loop) else None]):
                    inside = value.steps | value.op.closes(value)
                    if arg.steps == inside and (arg in self._in_lanes) == (value in self._in_lanes):
                        self._wishes.setdefault(arg, (value, number))

    def compute(self, roots: Iterable[Value]) -> None:
        for value in in_order(roots, lambda x: self.is_given(x) or is_external(x)):
            if self.is_given(value) or not value.steps <= self.open_loops:
                continue
            kind = next(kind for kind in type(value.op).__mro__ if kind in LOWERINGS or kind is View)
            if kind is not View:  # whose place is worked out by whoever reads it
                self.places[value] = LOWERINGS[kind](self, value)
            for symbol in self.shared.measured.get(value, ()):
                self.places[value] = self.place(value)
                self.add(step := Measure(symbol, self.places[value]))
                self.measures += [] if value.steps else [step]

    def place(self, value: Value) -> Place:
        if found := self.places.get(value):
            return found
        if isinstance(value.op, View):
            return through_view(value, self.place(value.args[0]))
        if is_fixed(value):
            return Place(
                None, self.shared.address_of(Packing(value)), dense_strides(value.shape, value.dtype.itemsize)[0]
            )
        assert self.context
        return self.context.places[value]

    def in_lanes(self, value: Value) -> bool:
        return value in self._in_lanes

    def new(self, shape: Sequence[Size], dtype: DType, in_lanes: bool) -> Place:
        strides, size = dense_strides(shape, dtype.itemsize * (LANES if in_lanes else 1))
        self.buffers.append(buffer := Buffer(size * (self.groups if in_lanes else 1)))
        return Place(buffer, 0, strides, dtype.itemsize * in_lanes, size * in_lanes)

    def target(self, value: Value) -> Place:
        """Where to compute a value: in its part of a join, if it can be."""
        place = self._wanted(value)
        last = next((at for at in reversed(range(len(value.shape))) if value.shape[at] != 1), None)
        if place is None or not (place.lane or last is None or place.strides[last] == value.dtype.itemsize):
            place = self._targets[value] = self.new(value.shape, value.dtype, self.in_lanes(value))
        return place

    def part_of(self, value: Value, number: int) -> Place:
        """Where a join or a loop wants that operand."""
        place, op = self.target(value), value.op
        if isinstance(op, Concat):
            if value not in self._edges:
                self._edges[value] = edges(value)
            return place.moved(self._edges[value][number] * place.strides[op.axis])
        if isinstance(op, Tiles):
            return place.moved(step_of(value).size * op.size * place.strides[op.axis])
        return place.moved((step_of(value).size + 1) * place.strides[0]).along(place.strides[1:])

    def _wanted(self, value: Value) -> Place | None:
        if value not in self._targets:
            self._targets[value] = self._wished(value) if value in self._wishes else None
        return self._targets[value]

    def _wished(self, value: Value) -> Place | None:
        reader, number = self._wishes[value]
        if reader is None:
            return self.new(value.shape, value.dtype, self.in_lanes(value))
        if isinstance(reader.op, Concat | Loop):
            return self.part_of(reader, number)
        if (place := self._wanted(reader)) is None:
            return None
        if isinstance(reader.op, Reshape):
            pair = (reader if reader.op.splits else value).shape[reader.op.axis :][:2]
            return reshaped(reader.op, not reader.op.splits, pair, place)
        assert isinstance(reader.op, View)
        axes, sizes = reader.op.axes, [1 if axis == PICKED else reader.shape[axis] for axis in reader.op.axes]
        spread = [size for axis, size in enumerate(reader.shape) if size != 1 and axis not in varying_axes(reader)]
        if (
            spread
            or tuple(sizes) != value.shape
            or any(reader.starts)
            or len({*axes} - {PICKED}) < sum(a != PICKED for a in axes)
        ):
            return None
        return (
            place.along(0 if axis == PICKED else place.strides[axis] for axis in axes)
            if {*reader.op.steps} <= {1}
            else None
        )

    def add(self, step: Step) -> None:
        places = step.arguments if isinstance(step, Call) else [step.place] if isinstance(step, Measure) else []
        for buffer in (place.buffer for place in places if isinstance(place, Place)):
            if buffer and buffer.last < float("inf"):
                buffer.first, buffer.last = len(self.steps) if buffer.first < 0 else buffer.first, len(self.steps)
        self.steps.append(step)

    def call(
        self, kernel: GraphKernel, values: Mapping[str, Argument], picoseconds: int = 0, splits: Sequence[Split] = ()
    ) -> None:
        """Threads may divide a step whose time for one row is given."""
        names = kernel.arguments()
        split = split_of(names, values, picoseconds * max(1, self.groups * LANES // 2), splits)
        self.add(Call(kernel, [values[name] for name in names], split))

    def keep_through_loop(self, begin: int, result: Place) -> None:
        """What a loop reads from before it, and what it makes, must last until its end."""
        for buffer in self.buffers:
            if buffer is result.buffer or 0 <= buffer.first < begin <= buffer.last:
                buffer.first = begin if buffer.first < 0 else min(buffer.first, begin)
                buffer.last = max(buffer.last, len(self.steps))

    def keep(self, place: Place) -> None:
        """Until the request ends."""
        if place.buffer:
            place.buffer.first, place.buffer.last = max(place.buffer.first, 0), float("inf")

    def record(self, place: Place, row_bytes: Size) -> Place:
        """A place of which each row has its own, that many bytes after the one before."""
        return replace(place, lane=row_bytes, group=row_bytes * LANES, is_record=True) if self.groups else place
