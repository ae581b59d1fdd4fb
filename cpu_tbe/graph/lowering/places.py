"""Where a value lies in memory, and the steps that read and write such places."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from cpu_tbe.graph import runtime
from cpu_tbe.graph.ir.sizes import Size, Symbol, bound, typical
from cpu_tbe.graph.ir.values import Shape, Value
from cpu_tbe.graph.ir.views import PICKED, Reshape, View, replaced
from cpu_tbe.graph.kernels.base import GraphKernel

SLOTS = {Symbol(name, "slot"): number for number, name in enumerate(runtime.SLOT_NAMES)}
_BY_NUMBER = list(SLOTS)


def slot(number: int) -> Size:
    """What the runtime keeps in that slot of the frame."""
    return _BY_NUMBER[number].size


@dataclass(eq=False)
class Buffer:
    """Scratch memory, which is in use from one step to another. Its address is chosen last."""

    size: Size
    first: int = -1
    last: float = -1
    address: Size = 0


@dataclass(frozen=True)
class Place:
    """All in bytes. In a block, `lane` leads from each row to the next, and `group` from each 16 to the next."""

    buffer: Buffer | None
    offset: Size  # with no buffer, the address
    strides: Shape
    lane: Size = 0
    group: Size = 0
    is_record: bool = False  # rows lie apart, and there are no spare lanes

    def moved(self, offset: Size) -> "Place":
        return replace(self, offset=self.offset + offset)

    def along(self, strides: Iterable[Size]) -> "Place":
        return replace(self, strides=tuple(strides))


def dense_strides(shape: Sequence[Size], element: Size) -> tuple[Shape, Size]:
    """And the bytes in all, with room for the most that each size can be."""
    strides = []
    for size in reversed(shape):
        strides.append(element)
        element = element * bound(size)
    return tuple(strides[::-1]), element


def through_view(value: Value, place: Place) -> Place:
    """A view's place, from its operand's."""
    assert isinstance(value.op, View)
    strides, offset = list[Size]([0] * len(value.shape)), place.offset
    for axis, start, step, stride in zip(value.op.axes, value.starts, value.op.steps, place.strides, strict=True):
        offset = offset + start * stride
        if axis != PICKED:
            strides[axis] = strides[axis] + step * stride
    return Place(place.buffer, offset, tuple(strides), place.lane, place.group, place.is_record)


def reshaped(op: Reshape, splits: bool, pair: Shape, place: Place) -> Place | None:
    """With one axis as a `pair` of them, or the other way round. None if those do not lie one within the other."""
    at, strides = op.axis, place.strides
    if splits:
        return place.along(replaced(strides, at, strides[at] * pair[1], strides[at]))
    return place.along(replaced(strides, at)) if strides[at] == strides[at + 1] * pair[1] else None


class Axis(NamedTuple):
    """A loop of a kernel, with a stride for each operand."""

    size: Size
    strides: Shape

    @property
    def usual(self) -> int:
        return usual(self.size)


def usual(size: Size) -> int:
    return size if isinstance(size, int) else 4 if size == slot(runtime.GROUPS) else typical([size])


def axes_of(shape: Sequence[Size], places: Sequence[Place]) -> list[Axis]:
    return [Axis(size, tuple(place.strides[axis] for place in places)) for axis, size in enumerate(shape)]


def fewest(axes: Iterable[Axis]) -> list[Axis]:
    """The same loops, without those of one turn, and with neighbours joined where the strides allow."""
    found: list[Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        if found and found[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            found[-1] = Axis(found[-1].size * axis.size, axis.strides)
        else:
            found.append(axis)
    return found


Argument: TypeAlias = Size | Place


def loop_values(axes: Sequence[Axis], operands: Mapping[str, Place]) -> dict[str, Argument]:
    """As `loop_arguments` names them."""
    values: dict[str, Argument] = dict(operands)
    for level, axis in enumerate(axes):
        values[f"count {level}"] = axis.size
        values |= {f"{name} {level}": stride for name, stride in zip(operands, axis.strides, strict=True)}
    return values


class Split(NamedTuple):
    """How threads can divide a step. The names are those of its arguments."""

    counted: str
    moves: Mapping[str, tuple[Argument, int]]  # for each grain, an address moves by a stride times a factor
    grain: int = 1


class Call(NamedTuple):
    kernel: GraphKernel | None  # None: Python, for onnxruntime
    arguments: list[Argument]
    split: Sequence[Argument] = ()  # as `team` reads it


class Measure(NamedTuple):
    symbol: Symbol
    place: Place


class BeginLoop(NamedTuple):
    step: Symbol
    times: Size


class EndLoop(NamedTuple):
    step: Symbol


Step: TypeAlias = Call | Measure | BeginLoop | EndLoop
