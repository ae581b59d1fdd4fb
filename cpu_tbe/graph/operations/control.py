"""Branches, loops and sequences of tensors. They are unrolled, so only shapes may steer them."""

import itertools
from typing import Any

import numpy as np

from cpu_tbe.graph.operations.base import OPERATIONS, Call, operation
from cpu_tbe.graph.tracer import Tensor, Tracer, known


@operation("If")
def branch(_t: Tracer, call: Call, truth: Tensor) -> tuple[Any, ...]:
    return tuple(call.run_body("then_branch" if known(truth, "condition").item() else "else_branch", []))


@operation("Loop")
def loop(t: Tracer, call: Call, count: Tensor | None, truth: Tensor | None, *carried: Any) -> tuple[Any, ...]:
    going, scanned = np.array(True) if truth is None else truth, []
    for number in itertools.count() if count is None else range(known(count, "count").item()):
        if not known(going, "condition").item():
            break
        going, *results = call.run_body("body", [np.array(number, np.int64), going, *carried])
        carried = tuple(results[: len(carried)])
        scanned.append(results[len(carried) :])
    return (*carried, *(t.move(lambda *parts: np.stack(parts), *parts) for parts in zip(*scanned, strict=True)))


@operation("SequenceInsert")
def insert(_t: Tracer, _: Call, items: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
    at = len(items) if position is None else known(position, "position").item()
    return [*items[:at], item, *items[at:]]


@operation("ConcatFromSequence")
def join(t: Tracer, call: Call, items: list[Tensor]) -> Any:
    return t.move(lambda *parts: (np.stack if call.get("new_axis") else np.concatenate)(parts, call["axis"]), *items)


@operation("SplitToSequence")
def split(t: Tracer, call: Call, x: Tensor, given: Tensor | None = None) -> Any:
    axis = call.get("axis", 0)
    if given is None and not call.get("keepdims", 1):
        return t.move(lambda x: list(np.moveaxis(x, axis, 0)), x)
    sizes = np.array(1) if given is None else known(given, "sizes")
    cuts = np.cumsum(sizes)[:-1] if sizes.ndim else np.arange(sizes.item(), x.shape[axis], sizes.item())
    return t.move(lambda x: np.split(x, cuts, axis), x)


OPERATIONS.update(
    SequenceEmpty=lambda _t, _: [],
    SequenceConstruct=lambda _t, _, *items: list(items),
    SequenceAt=lambda _t, _, items, position: items[known(position, "position").item()],
    SequenceLength=lambda _t, _, items: np.array(len(items), np.int64),
)
