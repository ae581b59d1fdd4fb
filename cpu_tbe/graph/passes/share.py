"""What `context` alone decides is computed once for a request.

Where shared values are joined with a row's own, whatever reads the join is split at the same places, and its result
is a join again. So a history stays shared through every layer in which it does not see the candidate, and a layer's
sum over its shared inputs is taken once.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cpu_tbe.graph.ir.arithmetic import QUANTIZED_BLOCK, Map, Product, apply, is_layer, product
from cpu_tbe.graph.ir.leaves import Read
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.sequences import Along, Scan, State, step_of
from cpu_tbe.graph.ir.sizes import Scope, Size, Symbol, clamped, divided, largest
from cpu_tbe.graph.ir.values import Box, Value, is_fixed, rewrite
from cpu_tbe.graph.ir.views import (
    PICKED,
    Concat,
    Reshape,
    View,
    concat,
    cut,
    edges,
    replaced,
    under,
    uniform,
    varying_axes,
)
from cpu_tbe.graph.passes.softmax import FEWEST_MASKED_KEYS
from cpu_tbe.graph.passes.trim import masks_over

_FEWEST_SHARED_INPUTS = 4  # of a layer, side by side; fewer cost less if each row computes them
_MOST_SEGMENTS = 64


class _Segments(NamedTuple):
    axis: int
    edges: list[Size]  # from 0 to the size


def _kind(part: Value, axis: int | None = None) -> tuple[Any, ...]:
    """Parts of one kind gain nothing from being apart. Kinds that are cheaper to compute with sort first."""
    axes = sorted(other for other in varying_axes(part) if other != axis and part.shape[other] != 1)
    return under(part).scope is Scope.ROW, len(axes), axes, uniform(part) is None


def _mask_scopes(part: Value, axis: int) -> set[Scope]:
    """A long part with a mask of its own stays apart from other keys, so that its padding can be trimmed."""
    masks = masks_over(part) if largest(part.shape[axis]) >= FEWEST_MASKED_KEYS and not part.is_cheap else ()
    return {under(mask).scope for mask in masks if mask.reads_inputs and axis in varying_axes(mask)}


class _Splitter:
    def __init__(self, keep_order: bool) -> None:
        self._keep_order = keep_order
        self._segments: dict[Value, _Segments | None] = {}
        self._made: dict[tuple[Value, Box], Value] = {}
        self._settled: dict[Value, Value] = {}

    def segments(self, value: Value) -> _Segments | None:
        if value not in self._segments:
            found = self._find_segments(value) if isinstance(value.op, Concat | View | Reshape) else None
            ends = list(dict.fromkeys(found.edges)) if found else []
            self._segments[value] = _Segments(found.axis, ends) if found and 2 < len(ends) <= _MOST_SEGMENTS else None
        return self._segments[value]

    def _find_segments(self, value: Value) -> _Segments | None:
        op = value.op
        if isinstance(op, Concat):
            inner = [self.segments(part) for part in value.args]
            if inner[0] and inner[0].axis != op.axis and all(other == inner[0] for other in inner):
                return inner[0]
            starts, before = list[Size](), None
            for part, start, own in zip(value.args, edges(value), inner, strict=False):
                pairs = itertools.pairwise(own.edges) if own and own.axis == op.axis else [part.box[op.axis]]
                for piece, first in ((self.part(part, replaced(part.box, op.axis, x)), x[0]) for x in pairs):
                    kind = object() if self.segments(piece) else (_kind(piece, op.axis), _mask_scopes(piece, op.axis))
                    starts, before = starts + [start + first] * (kind != before), kind
            return _Segments(op.axis, [*starts, value.shape[op.axis]])
        if not (found := self.segments(value.args[0])):
            return None
        if isinstance(op, View):
            axis, start = op.axes[found.axis], value.starts[found.axis]
            if axis == PICKED or op.steps[found.axis] != 1 or op.axes.count(axis) > 1 or not isinstance(start, int):
                return None
            return _Segments(axis, [clamped(edge - start, 0, value.shape[axis]) for edge in found.edges])
        assert isinstance(op, Reshape)
        if found.axis < op.axis or found.axis > op.axis + (not op.splits):
            return found._replace(axis=found.axis + (found.axis > op.axis) * (1 if op.splits else -1))
        inner_size = (value if op.splits else value.args[0]).shape[op.axis + 1]
        moved = [divided(edge, inner_size) if op.splits else edge * inner_size for edge in found.edges]
        if found.axis != op.axis or not isinstance(inner_size, int) or None in moved:
            return None
        return _Segments(op.axis, [edge for edge in moved if edge is not None])

    def part(self, value: Value, box: Box) -> Value:
        """Of a join, only the parts that lie in the box. A mask is made anew, as it may hide all of that part."""
        inner = under(value)
        is_mask = inner.is_cheap and isinstance(inner.op, Map | Concat) and inner.loops == inner.shape
        is_join = isinstance(inner.op, Reshape) or (isinstance(inner.op, Concat) and self.segments(inner))
        if is_fixed(inner) or not (is_mask or is_join) or (covered := value.op.covers(value, box)) == value.box:
            return cut(value, box)
        if covered != box:  # such as half of each head
            within = tuple((start - low, stop - low) for (start, stop), (low, _) in zip(box, covered, strict=True))
            return cut(self.part(value, covered), within)
        if (value, box) not in self._made:
            reads = zip(value.args, value.op.reads(value, box), strict=True)
            parts = [self.part(arg, read) for arg, read in reads if all(start != stop for start, stop in read)]
            self._made[value, box] = value.op.within(value, box, parts) if parts else cut(value, box)
        return self._made[value, box]

    def _parts(self, value: Value, box: Box) -> list[Value]:
        return [self.part(arg, read) for arg, read in zip(value.args, value.op.reads(value, box), strict=True)]

    def settled(self, value: Value) -> Value:
        if is_fixed(value):
            return value
        if value not in self._settled:
            rebuilt = value.rebuilt([self.settled(arg) for arg in value.args])
            result = self._split(value) if rebuilt is value else self.settled(rebuilt)
            self._settled[value] = self._settled[result] = result
        return self._settled[value]

    def _split(self, value: Value) -> Value:
        if not isinstance(value.op, Map | Product | Lookup | Along):
            return value
        whole, rank = set(value.op.whole_loops(value)), len(value.shape)
        found = [x for x in map(self.segments, value.args) if x and x.axis < len(value.loops) and x.axis not in whole]
        if not found:
            return value
        axis, ends = min(found, key=lambda each: each.axis)
        if axis == rank and isinstance(value.op, Product):
            return self._sum_in_parts(value, ends)
        if axis == rank and self._keep_order:
            return value
        boxes = [replaced(value.loop_box, axis, pair) for pair in itertools.pairwise(ends)]
        pieces = [self.settled(value.op.within(value, box, self._parts(value, box))) for box in boxes]
        if axis < rank:
            return concat(pieces, axis, value.shape[axis])
        assert isinstance(value.op, Map)
        total, *others = sorted(pieces, key=_kind)
        for other in others:
            total = self.settled(apply(str(value.op.reduce), total, other))
        return total

    def _worth_it(self, layer: Value, ends: list[Size]) -> list[Size]:
        """Without the cuts around a few shared inputs. Integer layers are cut only between their blocks."""
        assert isinstance(layer.op, Product)
        block, kept = QUANTIZED_BLOCK if layer.op.format != "fp32" else 1, [0]
        if not is_layer(layer) or not all(isinstance(end, int) for end in ends):
            return ends if block == 1 else [0, ends[-1]]
        numbers, rank = list[Any](ends), len(layer.shape)
        kinds = [
            _kind(self.part(layer.args[0], replaced(layer.loop_box, rank, x)), rank) for x in itertools.pairwise(ends)
        ]
        for (start, stop), kind in zip(itertools.pairwise(numbers), kinds, strict=True):
            start, stop = start + -start % block, stop if stop == ends[-1] else stop - stop % block
            if kind != max(kinds) and stop - start >= _FEWEST_SHARED_INPUTS and (not self._keep_order or not start):
                kept += [start, stop]
        return list(dict.fromkeys([*kept, ends[-1]]))

    def _sum_in_parts(self, value: Value, ends: list[Size]) -> Value:
        """The cheapest terms go first, so that each sum is taken as seldom as it can be."""
        assert isinstance(value.op, Product)
        rank, total, plain = len(value.shape), value.args[2], replace(value.op, relu=False)
        if len(ends := self._worth_it(value, ends)) < 3:
            return value
        terms = [self._parts(value, replaced(value.loop_box, rank, pair))[:2] for pair in itertools.pairwise(ends)]

        def kind(term: Sequence[Value]) -> tuple[bool, int, set[int]]:
            axes = {axis for side in term for axis in _kind(side, rank)[2]}
            return any(under(side).scope is Scope.ROW for side in term), len(axes), axes

        terms = terms if self._keep_order else sorted(terms, key=lambda term: kind(term)[:2])
        for number, (x, y) in enumerate(terms, 1):
            is_last, (of_row, _, axes) = number == len(terms), kind((x, y))
            if self._keep_order or (set(_kind(total)[2]) <= axes and of_row >= _kind(total)[0]):
                total = self.settled(product(x, y, total, value.op if is_last else plain))
            else:
                total = self.settled(apply("add", total, product(x, y, op=plain)))
                total = self.settled(apply("relu", total)) if is_last and value.op.relu else total
        return total


def share(
    roots: Sequence[Value], shared: Collection[str | int], lengths: Mapping[Symbol, Size], keep_order: bool
) -> list[Value]:
    """A scan's state is taken to be shared until its result turns out not to be."""
    of_rows: set[Symbol] = set()
    while True:
        splitter, before = _Splitter(keep_order), len(of_rows)

        def rule(old: Value, value: Value, splitter: _Splitter = splitter) -> Value:
            if isinstance(value.op, Read) and value.op.feature in shared:
                return value.rebuilt((), op=replace(value.op, shared=True))
            if isinstance(value.op, State):
                return value.rebuilt((), op=State(shared=step_of(old) not in of_rows))
            if isinstance(value.op, Scan) and value.scope is Scope.ROW:
                of_rows.add(step_of(old))
            return splitter.settled(value)

        found = rewrite(roots, rule, lengths)
        if len(of_rows) == before:
            return found
