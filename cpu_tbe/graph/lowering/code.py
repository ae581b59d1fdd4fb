"""A plan as the tables that the runtime takes: its records, its stages with their routines, and its fetches."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpu_tbe.graph import runtime
from cpu_tbe.graph.callbacks import FETCH_CALLBACK
from cpu_tbe.graph.definition import Input, Unsupported
from cpu_tbe.graph.ir.arithmetic import Product, is_layer
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.leaves import Pooled, Read
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.sizes import Scope, Size, Symbol, count, most, product, symbols_of, typical
from cpu_tbe.graph.ir.values import Value, in_order, is_fixed
from cpu_tbe.graph.ir.views import Reshape, View, under, varying_axes
from cpu_tbe.graph.kernels.base import FLOAT, LANES, LINE
from cpu_tbe.graph.lowering.assembler import Assembler
from cpu_tbe.graph.lowering.maps import copy
from cpu_tbe.graph.lowering.memory import place_buffers
from cpu_tbe.graph.lowering.places import Place, Step, axes_of, dense_strides, fewest, reshaped, slot, through_view
from cpu_tbe.graph.lowering.routine import Routine, Shared, is_external, is_shared
from cpu_tbe.graph.tracing.trace import values_per_step
from cpu_tbe.graph.tracing.tracer import columns_of
from cpu_tbe.graph.weights import Packing
from cpu_tbe.kernels.driver import address_of_pool_bags
from cpu_tbe.system.arrays import Ints

for _module in ("movement", "products"):  # which register their lowerings
    importlib.import_module(f"{__package__}.{_module}")

_WEIGHTS_IN_CACHE, _MOST_GROUPS = 8 << 20, 8  # past that many bytes, more rows share each pass over them
# Of scratch. Sequences keep a product busy without lanes, so their rows run alone as soon as a block leaves the cache.
_MOST_BLOCK_BYTES, _MOST_SEQUENCE_BLOCK_BYTES = 128 << 20, 2 << 20


class Given(NamedTuple):
    """Where a batch has one of the graph's inputs."""

    input: Input
    is_shared: bool
    dense: int  # its column, or -1
    first: int  # as in the runtime
    first_per_row: int
    length: Symbol | None


class BadRow(NamedTuple):
    table: str
    columns: tuple[str, ...]


@dataclass(eq=False)
class Code:
    tables: Ints  # as the runtime takes them
    arguments: Ints  # that its instructions point into
    slots: int
    small: Mapping[Packing, int]  # offsets
    small_bytes: int
    large: Mapping[Packing, int]  # slots
    problems: Sequence[Any]
    foreign: Sequence[Value]
    row_bytes: Size  # that a row alone takes while it runs, with the context


def _stages(order: Sequence[Value]) -> dict[Value, int]:
    """For each value, how many lookups come before it, one after another."""
    found: dict[Value, int] = {}
    for value in order:
        if isinstance(value.op, Lookup) and value.steps:
            raise Unsupported("it looks up rows inside a loop")
        before = 0 if is_fixed(value) else max((found[other] for other in value.needs), default=0)
        found[value] = before + isinstance(value.op, Lookup | Pooled)
    return found


def _place_in_an_input(value: Value) -> Place | None:
    if isinstance(value.op, Read):
        return Place(None, 0, dense_strides(value.shape, 8)[0])
    inner = _place_in_an_input(value.args[0]) if isinstance(value.op, View | Reshape) else None
    if inner and isinstance(value.op, Reshape):
        pair = (value if value.op.splits else value.args[0]).shape[value.op.axis :][:2]
        return reshaped(value.op, value.op.splits, pair, inner)
    return inner and through_view(value, inner)


def _in_an_input(ids: Value) -> tuple[Value, Size] | None:
    """The input that has these ids side by side, and the byte at which they start."""
    place = _place_in_an_input(ids)
    if place is None or [axis.strides for axis in fewest(axes_of(ids.shape, [place]))] not in ([], [(8,)]):
        return None
    return next(value for value in in_order([ids]) if isinstance(value.op, Read)), place.offset


def _frontier(roots: Sequence[Value]) -> list[Value]:
    """What the context must compute for these values of a row."""

    def is_stored(value: Value) -> bool:
        return is_shared(value) and not isinstance(value.op, View)

    order = in_order(roots, lambda value: is_external(value) or is_stored(value))
    sources = {symbol.source for value in order for symbol in value.symbols}
    return [x for x in order if not is_fixed(x) and (is_stored(x) or (is_shared(x) and x in sources))]


def _groups(order: Sequence[Value]) -> int:
    """For a block; or 0 if rows must run alone, as each has ranges of its own."""
    if any(symbol.source and symbol.scope is Scope.ROW for value in order for symbol in value.symbols):
        return 0
    matrices = {under(value.args[1]) for value in order if is_layer(value) and value.scope is Scope.ROW}
    is_large = sum(count(matrix.shape) for matrix in matrices) * FLOAT > _WEIGHTS_IN_CACHE
    return _MOST_GROUPS if is_large or any(isinstance(value.op, Foreign) for value in order) else 1


def _is_mostly_sequences(order: Sequence[Value]) -> bool:
    work = [0, 0]
    for value in (value for value in order if isinstance(value.op, Product) and value.scope is Scope.ROW):
        rows = [value.loops[axis] for axis in varying_axes(value.args[0]) if axis not in varying_axes(value.args[1])]
        work[typical(rows) >= LANES] += typical([*value.loops, *(step.high + 1 for step in value.steps)])
    return work[True] > 2 * work[False]


class _Builder:
    def __init__(
        self, outputs: Sequence[Value], given: Sequence[Given], features: Mapping[tuple[bool, str], int]
    ) -> None:
        self.outputs, self.given, self.features = outputs, given, features
        self.order, self.shared = in_order(outputs, is_fixed), Shared()
        self.stage = _stages(self.order)
        for symbol in {symbol for value in self.order for symbol in value.symbols if symbol.source}:
            self.shared.measured.setdefault(symbol.source, []).append(symbol)
        self.assembler = Assembler(list(dict.fromkeys(x.length.name for x in given if x.length)))
        self.ends: dict[bool, Size] = {False: 0, True: 0}  # of a row's record, and of the context's
        self.inputs = {each.input.name: number for number, each in enumerate(given)}
        self.stores: list[list[tuple[Value, Place]]] = [[] for _ in range(max(self.stage.values()) + 1)]
        self.fetches: list[list[int]] = []

    def reserve(self, value: Value, in_context: bool) -> tuple[Place, Size]:
        """Room in a record, and how far into it that is."""
        strides, size = dense_strides(value.shape, value.dtype.itemsize)
        start = self.ends[in_context]
        self.ends[in_context] = start + (size + FLOAT - 1) // FLOAT * FLOAT
        return Place(None, slot(runtime.CONTEXT if in_context else runtime.RECORD) + start, strides), start

    def plan_fetch(self, value: Value) -> None:
        op, row, operand = value.op, [0] * runtime.COLUMNS, self.assembler.operand
        self.shared.records[value], start = self.reserve(value, is_shared(value))
        row[runtime.IS_SHARED], row[runtime.AT], row[runtime.STAGE] = (
            is_shared(value),
            operand(start),
            self.stage[value] - 1,
        )
        row[runtime.SIZE], row[runtime.INPUT] = operand(product(value.shape[:-1])), -1
        if isinstance(op, Pooled):
            row[runtime.TBE_FEATURE], row[runtime.INPUT] = self.features[True, str(op.feature)], self.inputs[op.name]
            row[runtime.IS_POOLED], row[runtime.SIZE] = 1, operand(1)
        elif isinstance(op, Lookup):
            (ids,) = value.args
            row[runtime.TBE_FEATURE], row[runtime.SKIPS] = self.features[False, op.table], op.skips
            row[runtime.BAG] = operand(ids.shape[-1] if op.sums else 1)
            row[runtime.PROBLEM] = self.shared.problem(BadRow(op.table, columns_of(ids)))
            if (found := _in_an_input(ids)) and isinstance(found[0].op, Read):
                row[runtime.INPUT], start = self.inputs[found[0].op.name], found[1]
            else:
                place, start = self.reserve(ids, is_shared(value))
                self.stores[self.stage[value] - 1].append((ids, place))
            row[runtime.IDS] = operand(start)
        self.fetches.append(row)

    def input_row(self, given: Given, reads: Mapping[str, Value]) -> list[int]:
        row, length = [0] * runtime.COLUMNS, given.length
        row[runtime.IS_SHARED], row[runtime.PROBLEM] = given.is_shared, self.shared.problem(given)
        row[runtime.DENSE], row[runtime.FIRST], row[runtime.FIRST_PER_ROW] = given[2:5]
        row[runtime.SIZE], row[runtime.LENGTH] = values_per_step(given.input) * (given.input.kind != "pooled"), -1
        if length:
            row[runtime.LENGTH] = self.assembler.lengths[length.name] - runtime.LENGTHS
            row[runtime.LOW], row[runtime.HIGH] = count([length.low]), count([length.high])
        if value := reads.get(given.input.name):
            self.shared.records[value], start = self.reserve(value, given.is_shared)
            row[runtime.AT], row[runtime.ELEMENT] = self.assembler.operand(start), value.dtype.itemsize
        return row

    def lower(self, r: Routine, stores: Sequence[tuple[Value, Place, Size]], more: Sequence[Value] = ()) -> list[Step]:
        """The steps of one stage. Each store has a value, its place, and the bytes from one row's to the next."""
        first, roots = len(r.steps), [*(value for value, _, _ in stores), *more]
        earlier = list((r.context or r).measures)
        r.prepare(roots)
        for value, place, row_bytes in stores:
            r.compute([value])
            copy(r, value.shape, value.dtype, r.place(value), r.record(place, row_bytes))
        r.compute(more)
        return [*earlier, *r.steps[first:]]

    def build(self, with_blocks: bool) -> Code:
        for value in self.order:
            if isinstance(value.op, Lookup | Pooled):
                self.plan_fetch(value)
        stores = [[(value, place, slot(runtime.RECORD_BYTES)) for value, place in each] for each in self.stores]
        start: Size = slot(runtime.OUT)
        for value in self.outputs:
            size = count(value.shape) * value.dtype.itemsize
            stores[-1].append((value, Place(None, start + slot(runtime.ROW) * size, (value.dtype.itemsize,)), size))
            start = start + slot(runtime.ROWS) * size
        read = in_order((value for each in stores for value, _, _ in each), lambda x: is_fixed(x) or is_external(x))
        reads = {x.op.name: x for x in read if isinstance(x.op, Read) and not isinstance(x.op, Pooled)}
        inputs = [self.input_row(given, reads) for given in self.given]
        context, groups = Routine(self.shared), _groups(self.order) * with_blocks
        stages, sizes = list[list[Step]](), [list[Size](), list[Size]()]
        for each in stores:
            own = [store for store in each if symbols_of(slot(runtime.CONTEXT)) <= symbols_of(store[1].offset)]
            of_rows = [store for store in each if store not in own]
            frontier = _frontier([value for value, _, _ in of_rows])
            stages.append(self.lower(context, own, frontier))
            for place in (*map(context.place, frontier), *(step.place for step in context.measures)):
                context.keep(place)
            for kind, lanes in enumerate((0, groups)):
                r = Routine(self.shared, context, lanes)
                stages.append(self.lower(r, of_rows) if lanes or not kind else [])
                sizes[kind].append(place_buffers(r.buffers, slot(runtime.SCRATCH)))
        return self.assemble(context, stages, sizes, inputs, groups)

    def assemble(
        self,
        context: Routine,
        stages: Sequence[list[Step]],
        sizes: Sequence[list[Size]],
        inputs: list[list[int]],
        groups: int,
    ) -> Code:
        assembler, shared = self.assembler, self.shared
        lone, block = (functools.reduce(most, each) for each in sizes)
        shared_bytes = place_buffers(context.buffers, slot(runtime.SHARED))
        limit = _MOST_SEQUENCE_BLOCK_BYTES if _is_mostly_sequences(self.order) else _MOST_BLOCK_BYTES
        if isinstance(block, int) and block > limit:
            stages, groups = [[] if at % 3 == 2 else steps for at, steps in enumerate(stages)], 0
        # An odd number of lines, so that the rows of a block do not meet in one set of the cache.
        record = (self.ends[False] + 2 * LINE - 1) // (2 * LINE) * (2 * LINE) + LINE
        for number, size in enumerate((record, self.ends[True], lone, block, shared_bytes), runtime.RECORD_BYTES):
            assembler.set_up(number, size)
        starts, large = (
            list(map(assembler.routine, stages)),
            {x: assembler.slot_of(at) for x, at in shared.large.items()},
        )
        code, arguments, setup = assembler.finish()
        fetchers = FETCH_CALLBACK, address_of_pool_bags()
        settings = np.array([setup, len(assembler.lengths), groups * LANES, limit, *fetchers, *starts], np.int64)
        outputs = [[count(x.shape) * x.dtype.itemsize, x.dtype.itemsize * (x.dtype.kind == "f")] for x in self.outputs]
        of_inputs, of_fetches = (
            np.array(rows, np.int64).reshape(-1, runtime.COLUMNS) for rows in (inputs, self.fetches)
        )
        tables = runtime.join_tables(code, settings, of_inputs, of_fetches, np.array(outputs, np.int64))
        parts, row_bytes = shared.foreign, record + self.ends[True] + lone + shared_bytes
        return Code(
            tables,
            arguments,
            assembler.slots,
            shared.small,
            shared.small_bytes,
            large,
            shared.problems,
            parts,
            row_bytes,
        )


def build_code(
    outputs: Sequence[Value], given: Sequence[Given], features: Mapping[tuple[bool, str], int], with_blocks: bool
) -> Code:
    """`features` has the TBE's number for each feature that is pooled, under True, and for each table, under False."""
    return _Builder(outputs, given, features).build(with_blocks)
