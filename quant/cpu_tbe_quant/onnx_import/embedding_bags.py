"""The loops that PyTorch's two exporters write for an `EmbeddingBag`, known by their structure.

Such a loop goes over the whole batch, so the compiler cannot follow it. A bag means what it does in PyTorch: an empty
one is zeros.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import TensorProto

from cpu_tbe_quant.onnx_import.source import NewNodes, Source, needed
from cpu_tbe_quant.onnx_import.terms import END, Operand, Term, Terms

Mode = Literal["sum", "mean", "max"]
_MODES: dict[str, Mode] = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}


@dataclass(frozen=True)
class EmbeddingBag:
    """Each text is the name of a value. `ids` and `weights` are read flat, whatever their shapes."""

    value: str  # [bags, dim]
    table: str
    ids: str
    offsets: str
    weights: str | None
    mode: Mode
    padding: int | None
    include_last_offset: bool
    length: str | None = None  # of every bag, if they are alike, as those of 2-D ids are
    is_fixed: bool = False  # where each bag starts and ends does not depend on the inputs' values


class _Loop(NamedTuple):
    table: Operand
    ids: Operand
    weights: Operand
    mode: Mode
    padding: int | None
    bounds: Operand  # each bag's start, and then the last one's end
    bags: Operand  # how many; or None, if one for each bound but the last


def _bare(term: Any, *wrappers: str) -> Any:
    """Without casts to float, or without reshapes to one axis."""
    match term:
        case Term("Cast", (x, ("to", TensorProto.FLOAT))) | Term("CastLike", (x, _)) if "Cast" in wrappers:
            return _bare(x, *wrappers)
        case Term("Reshape", (x, int())) if "Reshape" in wrappers:
            return _bare(x, *wrappers)
    return term


class _Reader:
    def __init__(self, source: Source) -> None:
        self._source, self._terms = source, Terms(source)
        self._declared = {value.name: value.type.tensor_type.shape.dim for value in source.inputs}

    def _size(self, x: Any) -> int | None:
        if (array := self._terms.array(x := _bare(x, "Reshape"))) is not None:
            return array.size
        sizes = self._declared.get(x.args[0]) if x.op == "Given" else None
        return (math.prod(size.dim_value for size in sizes) or None) if sizes else None

    def _is_size(self, size: Any, x: Any) -> bool:
        """Of a list. A number that an exporter folded is taken on trust only if the list's size is not stated."""
        match size:
            case int():
                return self._size(x) in (size, None)
            case Term("Size" | "Shape", (other,)) | Term("At", (Term("Shape", (other,)), 0)):
                return bool(_bare(other, "Reshape") == _bare(x, "Reshape"))
        return False

    def _is_all(self, x: Any, number: int) -> bool:
        match x := _bare(x, "Cast", "Reshape"):
            case Term("Expand" | "Unsqueeze", (inner, _)):
                return self._is_all(inner, number)
            case Term("Given", (name,)) if name in self._source.tensors:
                return bool((self._source.array(name) == number).all())
        return (array := self._terms.array(x)) is not None and bool((array == number).all())

    def _weighted(self, rows: Any) -> tuple[Operand, Operand, Operand] | None:
        """The table, the ids and the weights of all the rows, which `torch.export` gathers before its loop."""
        match _bare(rows, "Cast"):
            case Term("Gather", (table, ids)):
                return table, ids, None
            case Term("Mul", (Term("Gather", (table, ids)), factors)) if self._is_all(factors, 1):
                return table, ids, None
            case Term("Mul", (Term("Gather", (table, ids)), Term("Unsqueeze", (weights, 1)))):
                return table, ids, weights
            case Term("Mul", (Term("Gather", (table, ids)), Term("Given", (name,)) as weights)):
                if name in self._source.tensors and self._source.tensors[name].shape[1:] == (1,):
                    return table, ids, weights
        return None

    def _of_torchscript(self, value: Operand) -> _Loop | None:
        match value:
            case Term("Loop", (0, (count, 1), (step, _), (1, Term(op, (rows, 0, ("keepdims", 0)))))) if op in _MODES:
                pass
            case _:
                return None
        match rows:
            case Term("Gather", (table, Term("Slice", (ids, start, stop)))):
                weights = None
            case Term(
                "Mul",
                (
                    Term("Gather", (table, Term("Slice", (ids, start, stop)))),
                    Term("Unsqueeze", (Term("Slice", (weights, *ends)), 1)),
                ),
            ) if ends == [start, stop]:
                pass
            case _:
                return None
        match start, stop:
            case Term("At", (bounds, first)), Term("At", (stops, second)) if first is step and second is step:
                lows, highs = self._terms.array(bounds), self._terms.array(stops)
                follows = lows is not None and highs is not None and np.array_equal(lows[1:], highs)
                if (follows or stops is self._terms.of("Slice", bounds, 1, END)) and self._is_size(count, stops):
                    return _Loop(
                        table, ids, weights, _MODES[op], None, bounds, count if isinstance(count, int) else None
                    )
        return None

    def _counted(self, loop: Any) -> tuple[Any, Any, Any, Any, Any] | None:
        """Of `while i < stop`: the first i, the stop, i, and what else it carries, as it enters and leaves a step."""
        match loop:
            case Term("Loop", (at, (None, starts, *firsts), (_, _, *variables), (goes_on, *results))) if at in (0, 1):
                if len(firsts) == len(variables) == len(results) == 2:
                    first, i, after = firsts[1 - at], variables[1 - at], self._terms.plus(variables[1 - at], 1)
                    match goes_on:
                        case Term("Less", (next_i, stop)) if next_i is after and results[1 - at] is after:
                            is_empty = getattr(firsts[at], "op", "") == "SequenceEmpty" or self._size(firsts[at]) == 0
                            enters = starts == (1 if isinstance(stop, int) else self._terms.of("Less", first, stop))
                            return (first, stop, i, variables[at], results[at]) if is_empty and enters else None
        return None

    def _of_export(self, value: Operand) -> _Loop | None:
        match value:
            case Term("ConcatFromSequence", (loop,)):
                match self._counted(loop):
                    case 0, count, step, before, Term("SequenceInsert", (items, Term("If", (is_empty, zeros, row)))):
                        if items is before and self._is_all(zeros, 0):
                            return self._of_step(is_empty, row, step, count)
        return None

    def _bounds(self, start: Any, stop: Any, step: Term) -> Operand:
        match start:
            case Term("At", (bounds, at)) if at is step and stop is self._terms.of(
                "At", bounds, self._terms.plus(step, 1)
            ):
                return bounds  # type: ignore[no-any-return]
        return None

    def _of_step(self, is_empty: Any, row: Any, step: Term, count: Operand) -> _Loop | None:
        match is_empty, row:
            case Term("Equal", (Term("Size", (kept,)), 0)), Term(op, (Term("Gather", (rows, places)), 0)) if (
                kept is places
            ):
                match self._counted(kept):
                    case start, stop, at, before, Term(
                        "If", (Term("Not", (Term("Equal", (id, int(padding))),)), more, same)
                    ):
                        parts, bounds = self._weighted(rows), self._bounds(start, stop, step)
                        adds = same is before and more is self._terms.of("Concat", before, at)
                        if parts and bounds and adds and op in _MODES and self._is_id(id, parts[1], at):
                            return _Loop(*parts, _MODES[op], padding, bounds, count)
            case Term("Equal", (start, stop)), _ if bounds := self._bounds(start, stop, step):
                mode, rows = self._pooled(row, start, stop)
                if mode and (parts := self._weighted(rows)):
                    return _Loop(*parts, mode, None, bounds, count)
        return None

    def _is_id(self, id: Any, ids: Operand, at: Term) -> bool:
        own = self._terms.of("At", ids, at)
        match id:
            case Term(
                "If", (Term("Less", (first, 0)), Term("Add", (second, int())), third)
            ):  # if it counts from the end
                return first is own and second is own and third is own
        return id is own

    def _pooled(self, row: Any, start: Term, stop: Term) -> tuple[Mode | None, Any]:
        """The last bag has a branch of its own, which goes to the end of the ids."""
        match row:
            case Term(op, (Term("Slice", (rows, *ends)), 0)) if ends == [start, stop]:
                return _MODES.get(op), rows
            case Term("ReduceMax", (Term("If", (Term("Equal"), Term("Slice", (same, first, _)), usual)), 0)):
                if first is start and usual is self._terms.of("Slice", same, start, stop):
                    return "max", same
            case Term("If", (Term("Equal"), last, Term("ReduceMean", (part, 0)) as usual)):
                total = self._terms.of("ReduceSum", part, 0)
                match last:
                    case Term("If", (Term("Greater", (count, 0)), Term("Div", (first, divisor)), second)):
                        if first is total and second is total and _bare(divisor, "Cast") is count:
                            return self._pooled(usual, start, stop)
        return None, None

    def _offsets(self, loop: _Loop) -> tuple[Operand, bool] | None:
        """And whether they include the last."""
        if (listed := self._terms.array(loop.bounds)) is not None:
            return (loop.bounds, True) if loop.bags == len(listed) - 1 else None
        match loop.bounds, loop.bags:
            case Term("Concat", (offsets, end)), count if self._is_size(end, loop.ids):
                if count is None or self._is_size(count, offsets):
                    return offsets, False
        match loop.bags:
            case Term("Sub", (size, 1)):
                total = size
            case count:
                total = count + 1 if isinstance(count, int) else count
        match bounds := loop.bounds:
            case Term("ScatterElements", (offsets, -1, end)) if self._is_size(end, loop.ids):
                bounds = offsets
        return (bounds, True) if total is None or self._is_size(total, bounds) else None

    def bag(self, value: str) -> EmbeddingBag | None:
        loop = self._of_torchscript(self._terms[value]) or self._of_export(self._terms[value])
        if not loop or not (found := self._offsets(loop)):
            return None
        (offsets, has_last), length = found, None
        match offsets:
            case Term("Range", (0, _, step)):
                length = step
            case Term("Constant", array=np.ndarray() as starts) if not starts[0] and len({*np.diff(starts)}) == 1:
                length = int(starts[1])
        is_fixed = bool(length) or (has_last and self._terms.array(offsets) is not None)
        terms = loop.table, _bare(loop.ids, "Reshape"), offsets, _bare(loop.weights, "Reshape"), length or None
        names: list[Any] = [None if term is None else self._terms.name(term) for term in terms]
        if names.count(None) > terms.count(None):
            return None
        table, ids, starts, weights, each = names
        return EmbeddingBag(value, table, ids, starts, weights, loop.mode, loop.padding, has_last, each, is_fixed)


def read_embedding_bags(source: Source) -> list[EmbeddingBag]:
    if not any(node.op_type == "Loop" for node in source.nodes):
        return []
    reader = _Reader(source)
    ends = (node.output[0] for node in source.nodes if node.op_type in ("Loop", "ConcatFromSequence"))
    return list(filter(None, map(reader.bag, ends)))


def as_masked_rows(source: Source, bag: EmbeddingBag) -> None:
    """Puts a lookup, a mask and a reduction in the place of a bag that `is_fixed`."""
    nodes, opset = NewNodes(source), source.opsets[""]
    add = nodes.add

    def along(op: str, x: str, axis: int, **attributes: Any) -> str:
        is_input = opset >= (13 if op in ("ReduceSum", "Unsqueeze") else 18)
        return add(op, x, [axis], **attributes) if is_input else add(op, x, axes=[axis], **attributes)

    def as_grid(x: str) -> str:
        if not bag.length:
            return add("Gather", add("Reshape", x, [-1]), places * is_inside)
        count = add("Sub", add("Shape", bag.offsets), [int(bag.include_last_offset)])
        return add("Reshape", x, add("Concat", count, add("Reshape", bag.length, [1]), axis=0))

    kept = None
    if not bag.length:
        bounds = source.array(bag.offsets).astype(np.int64)
        places = bounds[:-1, None] + np.arange(max(1, np.diff(bounds).max()))
        kept = source.constant(is_inside := places < bounds[1:, None])
    rows = add("Gather", bag.table, ids := as_grid(bag.ids))
    if bag.padding is not None:
        is_id = add("Not", add("Equal", add("Cast", ids, to=TensorProto.INT64), bag.padding))
        kept = add("And", kept, is_id) if kept else is_id
    if bag.weights:
        rows = add("Mul", rows, along("Unsqueeze", as_grid(bag.weights), 2))
    if not kept:
        along(f"Reduce{bag.mode.capitalize()}", rows, 1, keepdims=0)
    else:
        mask = add("Cast", kept := along("Unsqueeze", kept, 2), to=TensorProto.FLOAT)
        count, zero = along("ReduceSum", mask, 1, keepdims=0), np.float32(0)
        if bag.mode == "max":
            top = along("ReduceMax", add("Where", kept, rows, np.float32("-inf")), 1, keepdims=0)
            add("Where", add("Greater", count, zero), top, zero)
        elif (total := along("ReduceSum", add("Mul", rows, mask), 1, keepdims=0)) and bag.mode == "mean":
            add("Div", total, add("Max", count, np.float32(1)))
    nodes[-1].output[0] = bag.value
    at = next(number for number, node in enumerate(source.nodes) if bag.value in node.output)
    source.nodes[at : at + 1] = nodes
    source.nodes[:] = needed(source.nodes, source.outputs.values())
