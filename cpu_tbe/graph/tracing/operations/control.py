"""Branches, loops and sequences of tensors. A loop of a fixed count is unrolled, and one over a length is a scan."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from cpu_tbe.graph.definition import MixesSamples, Unsupported
from cpu_tbe.graph.ir import views
from cpu_tbe.graph.ir.arithmetic import cast, function_of, negation
from cpu_tbe.graph.ir.leaves import number
from cpu_tbe.graph.ir.sequences import new_step
from cpu_tbe.graph.ir.sizes import UNBOUNDED, Size, at_most, ceiling, clamped, least, most, product
from cpu_tbe.graph.ir.values import FLOAT64, Value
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
    """Unless the condition is known, both branches are computed, and each row takes its own."""
    if truth.rows:
        raise MixesSamples("it takes one branch for the whole batch")
    try:
        is_true = known(truth, "condition").item()
    except Unsupported:
        pass
    else:
        return tuple(call.run_body("then_branch" if is_true else "else_branch", []))
    sides = []
    for name, condition in (("then_branch", truth.value), ("else_branch", negation(truth.value))):
        t.conditions.append(condition)
        try:
            sides.append(call.run_body(name, []))
        finally:
            t.conditions.pop()
    pairs = list(zip(*sides, strict=True))
    if not all(isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape for x, y in pairs):
        raise Unsupported("it branches on values or lengths, to results of different shapes")
    return tuple(t("where", truth.reshaped([]), x, y) for x, y in pairs)


_Step: TypeAlias = Callable[
    [Size, Sequence[Any]], list[Any]
]  # from a step's number and what it carries, to all results


@operation("Loop")
def loop(t: Tracer, call: Call, count: Tensor | None, truth: Tensor | None, *firsts: Any) -> tuple[Any, ...]:
    going, times = truth or t.constant(True), numbers(count, "count")[0] if count else UNBOUNDED
    carried, outputs = list(firsts), []
    if counts_rows(times):
        raise Unsupported("it loops over the batch")
    for step in itertools.count():
        left = least(times - step, _steps_left(going.value))
        if at_most(left, 0):
            break
        if not at_most(1, left):
            pairs = ((_counter(x, step), _counter(y, 0)) for x, y in zip(firsts, carried, strict=True))
            counters = [
                at for at, (wanted, found) in enumerate(pairs) if step and found is not None and wanted == found
            ]
            return _counting(t, call, times, step + left, step, firsts, counters)
        going, *results = call.run_body("body", [Tensor.of(number(step)), t.constant(True), *carried])
        carried = results[: len(carried)]
        outputs.append(results[len(carried) :])
    if not outputs and any(call.node.outputs[len(carried) :]):
        raise Unsupported("it has no step to give its results a shape")
    return (*carried, *(t.stack(parts, 0) for parts in zip(*outputs, strict=True)))


def _counter(x: Any, more: Size) -> Size | None:
    is_one = isinstance(x, Tensor) and x.dtype.kind == "i" and not x.value.shape and is_known(x)
    return numbers(x, "counter")[0] + more if is_one else None


def _steps_left(going: Value) -> Size:
    """If a condition such as `i < length` goes on as it seems to, with i counting up."""
    if function_of(going) == "min":
        return least(*map(_steps_left, going.args))
    if function_of(going) == "less" and going.args[0].dtype.kind == "i":
        low, high = (numbers(Tensor(x, ()), "condition")[0] for x in going.args)
        return high - low  # type: ignore[no-any-return]
    return UNBOUNDED if known(Tensor(going, ()), "condition").item() else 0


def _counting(
    t: Tracer, call: Call, count: Size, stop: Size, fewest: int, firsts: Sequence[Any], counters: Sequence[int]
) -> tuple[Any, ...]:
    """A loop whose first steps suggest where it stops, and what it carries that only counts. Both are checked here."""

    def at_step(step: Size, others: Sequence[Any]) -> list[Any]:
        values = list(others)
        for at in counters:
            values.insert(
                at, firsts[at].holding(cast(number(numbers(firsts[at], "counter")[0] + step), firsts[at].dtype))
            )
        return values

    def body(step: Size, values: Sequence[Any]) -> list[Any]:
        going, *results = call.run_body("body", [Tensor.of(number(step)), t.constant(True), *at_step(step, values)])
        left = _steps_left(going.value)
        goes_on = left == UNBOUNDED or at_most(stop, step + 1 + left)
        stops = at_most(count, stop) or least(count, step + 1 + left) == stop
        if (
            not goes_on
            or not stops
            or any(_counter(firsts[at], step + 1) != _counter(results[at], 0) for at in counters)
        ):
            raise Unsupported("its number of steps is not plain from the lengths")
        return [x for at, x in enumerate(results) if at not in counters]

    times = most(stop, fewest)
    return tuple(
        at_step(times, _over_a_length(t, body, times, [x for at, x in enumerate(firsts) if at not in counters]))
    )


@operation("Scan")
def scan(t: Tracer, call: Call, *inputs: Tensor) -> tuple[Any, ...]:
    if call.opset < 9:
        raise Unsupported("it is of opset 8")

    def turned(xs: Sequence[Tensor], side: str) -> list[Tensor]:
        pairs = zip(xs, call.get(f"scan_{side}_directions") or [0] * len(xs), strict=True)
        return [x.sliced(0, x.shape[0] - 1, x.shape[0], -1) if is_reversed else x for x, is_reversed in pairs]

    carried, lists = inputs[: -call["num_scan_inputs"]], inputs[-call["num_scan_inputs"] :]
    axes = call.get("scan_input_axes") or itertools.repeat(0)
    steps = turned([x.moved(axis, 0).flat(0) for x, axis in zip(lists, axes, strict=False)], "input")

    def body(step: Size, values: Sequence[Any]) -> list[Any]:
        return call.run_body("body", [*values, *(x.picked(0, step) for x in steps)])

    results = _over_a_length(t, body, steps[0].shape[0], carried)
    made = zip(
        turned(results[len(carried) :], "output"), call.get("scan_output_axes") or itertools.repeat(0), strict=False
    )
    return (*results[: len(carried)], *(x.moved(0, axis) for x, axis in made))


def _over_a_length(t: Tracer, body: _Step, times: Size, carried: Sequence[Any]) -> tuple[Any, ...]:
    """The state is all that a step gives, side by side. A list may only be added to, once in each step."""

    def run(step: Size, values: Sequence[Any]) -> list[Tensor]:
        results = body(
            step, [[] if isinstance(before, list) else x for before, x in zip(carried, values, strict=False)]
        )
        found = [x[0] if isinstance(x, list) and len(x) == 1 else x for x in results]
        if any(not isinstance(x, Tensor) for x in found):
            raise Unsupported("it carries a list that it does not add to once in each step")
        return found

    if counts_rows(times):
        raise Unsupported("it loops over the batch")
    if any(isinstance(x, list) and x for x in carried):
        raise Unsupported("it adds to a list that is not empty")
    any_step = new_step(times).size
    likes = run(any_step, run(any_step, carried))  # by the second step, each has the factors that it will keep
    rows = next(filter(None, (x.rows for x in likes)), None)
    sizes = [product(own_sizes(x.groups)) for x in likes]
    dtype = likes[0].dtype if len({x.dtype for x in likes}) == 1 else FLOAT64

    def joined(values: Sequence[Any]) -> Tensor:
        parts = [
            t.aligned(x, like)[0] if isinstance(x, Tensor) else t.aligned(t.constant(0, like.dtype), like)[0]
            for x, like in zip(values, likes, strict=True)
        ]
        parts = [t.exactly(x, dtype) if x.dtype.kind in "iu" else t.cast(x, dtype) for x in parts]
        flat = Tensor.of(views.concat([views.flattened(x.value) for x in parts], 0))
        return Tensor(flat.value, ((rows,) if rows else (), *flat.groups))

    def parted(state: Tensor) -> list[Tensor]:
        lead = state.groups[:-2]
        parts = split_sizes(t, Tensor(state.value, (*lead, state.groups[-1])), -1, sizes)
        values = (views.unflattened(*x.opened(-1), like.value.shape) for x, like in zip(parts, likes, strict=True))
        return [
            Tensor(cast(value, like.dtype), (*lead, *like.groups)) for value, like in zip(values, likes, strict=True)
        ]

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
