"""Branches, loops and sequences of tensors. A loop of a fixed count is unrolled, and one over a length is a scan."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cpu_tbe.graph.definition import Unsupported
from cpu_tbe.graph.ir import views
from cpu_tbe.graph.ir.leaves import number
from cpu_tbe.graph.ir.sizes import Size, ceiling, clamped, product, symbols_of
from cpu_tbe.graph.ir.values import FLOAT32
from cpu_tbe.graph.tracing.known import is_known, known, numbers
from cpu_tbe.graph.tracing.operations.base import OPERATIONS, Call, operation
from cpu_tbe.graph.tracing.operations.movement import split_sizes
from cpu_tbe.graph.tracing.operations.recurrent import scanned
from cpu_tbe.graph.tracing.tensor import Tensor, counts_rows, own_sizes
from cpu_tbe.graph.tracing.tracer import Tracer


@dataclass(frozen=True)
class Stacked:
    """A sequence with an item for each step of a length that varies."""

    items: Tensor


@operation("If")
def branch(t: Tracer, call: Call, truth: Tensor) -> tuple[Any, ...]:
    if not is_known(truth):
        raise Unsupported("it branches on the inputs or the weights")
    return tuple(call.run_body("then_branch" if known(truth, "condition").item() else "else_branch", []))


@operation("Loop")
def loop(t: Tracer, call: Call, count: Tensor | None, truth: Tensor | None, *carried: Any) -> tuple[Any, ...]:
    going, outputs, times = truth or t.constant(True), [], numbers(count, "count")[0] if count else None
    if times is not None and symbols_of(times):
        if counts_rows(times):
            raise Unsupported("it loops over the batch")
        return _over_a_length(t, call, times, going, carried)
    for step in itertools.count() if times is None else range(times):
        if not known(going, "condition").item():
            break
        going, *results = call.run_body("body", [Tensor.of(number(step)), going, *carried])
        carried = tuple(results[: len(carried)])
        outputs.append(results[len(carried) :])
    return (*carried, *(t.stack(parts, 0) for parts in zip(*outputs, strict=True)))


def _over_a_length(t: Tracer, call: Call, times: Size, going: Tensor, carried: Sequence[Any]) -> tuple[Any, ...]:
    """The state is all that a step gives, side by side. A list may only be added to, once in each step."""

    def run(step: Size, values: Sequence[Any]) -> list[Tensor]:
        given = [[] if isinstance(before, list) else x for before, x in zip(carried, values, strict=False)]
        goes_on, *results = call.run_body("body", [Tensor.of(number(step)), going, *given])
        found = [x[0] if isinstance(x, list) and len(x) == 1 else x for x in results]
        if not known(goes_on, "condition").item() or any(getattr(x, "dtype", None) != FLOAT32 for x in found):
            raise Unsupported("it may stop early, or carries something other than floats")
        return found

    if any(isinstance(x, list) and x for x in carried):
        raise Unsupported("it adds to a list that is not empty")
    likes = run(0, run(0, carried))  # by the second step, each has the factors that it will keep
    rows = next(filter(None, (x.rows for x in likes)), None)
    sizes = [product(own_sizes(x.groups)) for x in likes]

    def joined(values: Sequence[Any]) -> Tensor:
        parts = [
            t.aligned(x, like)[0] if isinstance(x, Tensor) else t("mul", like, 0)
            for x, like in zip(values, likes, strict=True)
        ]
        flat = Tensor.of(views.concat([views.flattened(x.value) for x in parts], 0))
        return Tensor(flat.value, ((rows,) if rows else (), *flat.groups))

    def parted(state: Tensor) -> list[Tensor]:
        lead = state.groups[:-2]
        parts = split_sizes(t, Tensor(state.value, (*lead, state.groups[-1])), -1, sizes)
        values = (views.unflattened(*x.opened(-1), like.value.shape) for x, like in zip(parts, likes, strict=True))
        return [Tensor(value, (*lead, *like.groups)) for value, like in zip(values, likes, strict=True)]

    first = joined([*carried, *[None] * (len(likes) - len(carried))])
    states = scanned(t, first, times, lambda step, state: joined(run(step, parted(state))))
    every, last = parted(states.sliced(0, 1, times)), parted(states.picked(0, times))
    kept = [Stacked(every[at]) if isinstance(x, list) else last[at] for at, x in enumerate(carried)]
    return (*kept, *every[len(carried) :])


@operation("SequenceInsert")
def insert(_t: Tracer, _: Call, items: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
    at = len(items) if position is None else numbers(position, "position")[0]
    return [*items[:at], item, *items[at:]]


@operation("ConcatFromSequence")
def join(t: Tracer, call: Call, items: list[Tensor] | Stacked) -> Tensor:
    if isinstance(items, list):
        return t.stack(items, call["axis"]) if call.get("new_axis") else t.concat(items, call["axis"])
    if call.get("new_axis"):
        return items.items.moved(0, call["axis"])
    axis = call["axis"] % (items.items.ndim - 1)
    shape = (x := items.items.moved(0, axis)).shape
    return x.reshaped([*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]])


@operation("SplitToSequence")
def split(t: Tracer, call: Call, x: Tensor, given: Tensor | None = None) -> list[Tensor] | Stacked:
    axis, sizes = call.get("axis", 0), numbers(given, "sizes") if given else [1]
    drops = given is None and not call.get("keepdims", 1)
    if given is None or not given.ndim:
        count = ceiling(x.shape[axis], sizes[0])
        if not isinstance(count, int):
            if sizes != [1] or x.has_rows(axis):
                raise Unsupported("it cuts a length that varies into pieces")
            return Stacked(x.moved(axis, 0) if drops else x.moved(axis, 0).unsqueezed(axis % x.ndim + 1))
        sizes = [clamped(x.shape[axis] - at * sizes[0], 0, sizes[0]) for at in range(count)]
    return [part.squeezed(axis) if drops else part for part in split_sizes(t, x, axis, sizes)]


@operation("SequenceAt")
def item_at(_t: Tracer, _: Call, items: list[Tensor] | Stacked, position: Tensor) -> Tensor:
    (at,) = numbers(position, "position")
    if isinstance(items, Stacked):
        return items.items.picked(0, at + items.items.shape[0] if isinstance(at, int) and at < 0 else at)
    if not isinstance(at, int):
        raise Unsupported("it picks from a list of tensors by a length")
    return items[at]


OPERATIONS.update(
    SequenceEmpty=lambda _t, _: [],
    SequenceConstruct=lambda _t, _, *items: list(items),
    SequenceLength=lambda _t, _, x: Tensor.of(number(x.items.shape[0] if isinstance(x, Stacked) else len(x))),
)
