"""Only what the outputs need is computed: of a transformer's last layer one position, and of a history no padding.

Needed ranges are carried back from the outputs, through each operation's map of axes. A range may be measured as the
row runs.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from cpu_tbe.graph.ir.arithmetic import RETRY, TAKE, Product, function_of
from cpu_tbe.graph.ir.sequences import Scan
from cpu_tbe.graph.ir.sizes import Scope, Size, Symbol, at_most, bound, largest, least, most, symbols_of, typical
from cpu_tbe.graph.ir.values import Box, Value, in_order, is_fixed, measured, rewrite
from cpu_tbe.graph.ir.views import Reshape, View, arranged, cut, filled, picked, under, varying_axes
from cpu_tbe.graph.passes.softmax import FEWEST_MASKED_KEYS, depends_on_query
from cpu_tbe.graph.passes.trim import live_range, masks_of

_MOST_PARTS = 128  # of one value that are computed apart


def _go_together(left: Box, right: Box) -> bool:
    """Whether they may overlap, or else make one box."""
    differing = [(x, y) for x, y in zip(left, right, strict=True) if x != y]
    if len(differing) == 1 and (differing[0][0][1] == differing[0][1][0] or differing[0][0][0] == differing[0][1][1]):
        return True
    return not any(at_most(x[1], y[0]) or at_most(y[1], x[0]) for x, y in differing)


def _is_empty(box: Box) -> bool:
    return any(start == stop for start, stop in box)


def _hull(left: Box, right: Box) -> Box:
    return tuple(x if x == y else (least(x[0], y[0]), most(x[1], y[1])) for x, y in zip(left, right, strict=True))


def _grouped(value: Value, wanted: dict[Box, Box]) -> list[tuple[Box, list[Box]]]:
    """Boxes to compute, each with the requests that it serves. `wanted` has what each request comes to."""
    if isinstance(value.op, View | Reshape):  # which cost nothing
        return [(box, [request]) for request, box in wanted.items()]
    if value.box in wanted.values() or len(wanted) > _MOST_PARTS:
        return [(value.box, list(wanted))]
    groups: list[tuple[Box, list[Box]]] = []
    for request, box in wanted.items():
        requests = [request]
        while other := next((group for group in groups if _go_together(group[0], box)), None):
            groups.remove(other)
            box, requests = _hull(other[0], box), other[1] + requests
        groups.append((box, requests))
    return groups


def _steps_in(size: Size) -> set[Symbol]:
    return {step for x in symbols_of(size) for step in (x.source.steps if x.source else [x] * (x.kind == "step"))}


def _possible(value: Value, box: Box, steps: Collection[Symbol]) -> Box:
    """A range cannot follow a row where the value is shared, nor a loop that the value is outside of."""

    if box == value.box:
        return box

    def fits(size: Size) -> bool:
        scopes = (symbol.scope for symbol in symbols_of(size))
        return all(scope <= value.scope for scope in scopes) and _steps_in(size) <= {*value.steps, *steps}

    if not isinstance(value.op, View):
        box = tuple(each if all(map(fits, each)) else whole for each, whole in zip(box, value.box, strict=True))
    return value.op.covers(value, (*box, *value.loop_box[len(box) :]))[: len(box)]


def narrowed(
    wanted: Iterable[tuple[Value, Box]],
    is_outside: Callable[[Value], bool],
    trims: Scope | None,
    steps: Collection[Symbol] = (),
) -> list[Value]:
    """These parts of these values. What `is_outside` stays whole, and masks up to the scope `trims` are measured."""
    wanted, requests = list(wanted), defaultdict[Value, dict[Box, None]](dict)
    for value, box in wanted:
        requests[value][box] = None
    order, plans = in_order((value for value, _ in wanted), is_outside), {}
    for value in reversed(order):
        if is_outside(value) or value not in requests:
            continue
        plan = plans[value] = list[tuple[Box, list[Box], list[Box]]]()
        for box, served in _grouped(value, {request: _possible(value, request, steps) for request in requests[value]}):
            if len(value.loops) > len(box):
                live = trims and not value.steps and live_range(value, box, min(trims, value.scope))
                box = (*box, live or value.loop_box[-1])
            plan.append((box, served, reads := value.op.reads(value, box)))
            for arg, read in zip(value.args, reads, strict=True):
                if not _is_empty(read):  # whose masks would measure an empty range at 0, and so widen the others
                    requests[arg][read] = None
    made: dict[tuple[Value, Box], Value] = {}

    def part(value: Value, box: Box) -> Value:
        if _is_empty(box):
            return filled(0, [stop - start for start, stop in box], value.dtype)
        return made.get((value, box)) or cut(value, box)

    for value in order:
        for box, served, reads in plans.get(value, ()):
            result = value.op.within(value, box, [part(*each) for each in zip(value.args, reads, strict=True)])
            for request in served:
                inside = (
                    (start - first, stop - first) for (start, stop), (first, _) in zip(request, box, strict=False)
                )
                made[value, request] = cut(result, tuple(inside))
    return [part(*each) for each in wanted]


def _measure_picks(roots: Sequence[Value], scope: Scope) -> list[Value]:
    """One step of a sequence, picked by an input such as its length, is then a range like any other."""

    def rule(_: Value, value: Value) -> Value:
        if function_of(value) != TAKE or value.steps:
            return value
        choices, index = value.args
        if varying_axes(index) or not index.is_cheap or under(index).scope > scope or choices.is_cheap:
            return value
        if is_fixed(under(choices)) or under(index).scope > under(choices).scope:
            return value
        return picked(choices, len(value.shape), measured(arranged(index, []), bound(choices.shape[-1] - 1)).size)

    return rewrite(roots, rule)


def _ends_of_row(value: Value) -> list[Symbol]:
    return [symbol for symbol in value.symbols if symbol.source and symbol.scope is Scope.ROW]


def _pays(roots: Sequence[Value]) -> bool:
    """Rows with ranges of their own cannot share vectors, so most of their work must be in such ranges."""
    work, order = [0, 0], in_order(roots, is_fixed)
    scans = {step: value for value in order if isinstance(value.op, Scan) for step in value.op.closes(value)}
    for value in order:
        if value.scope is Scope.ROW and isinstance(value.op, Product):
            around = [scans[step] for step in value.steps]
            ends = (symbol.high for each in (value, *around) for symbol in _ends_of_row(each))
            work[max(map(largest, ends), default=0) >= FEWEST_MASKED_KEYS - 1] += typical(
                [*value.loops, *(scan.shape[0] for scan in around)]
            )
    return work[True] > work[False]


def _has_padded_queries(roots: Sequence[Value]) -> bool:
    """Those have no key to attend to, so unless they are trimmed, every such row must run again."""
    tops = [value.args[0] for value in in_order(roots, is_fixed) if function_of(value) == RETRY]
    tests = [masks_of(under(top)) for top in tops if under(top).scope is Scope.ROW]
    return any(any(map(depends_on_query, masks)) and any(mask.reads_inputs for mask in masks) for masks in tests)


def keep_needed(roots: Sequence[Value], trims: bool) -> list[Value]:
    def within(scope: Scope | None) -> list[Value]:
        return narrowed(
            [(root, root.box) for root in (_measure_picks(roots, scope) if scope else roots)], is_fixed, scope
        )

    found = within(Scope.ROW if trims else None)
    if any(map(_ends_of_row, in_order(found, is_fixed))) and not _pays(found) and not _has_padded_queries(roots):
        return within(Scope.CONTEXT)
    return found
