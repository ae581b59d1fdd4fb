"""A graph compiled for one kind of request: its lookups, its kernels and their tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from cpu_tbe.codegen.jit import compile_kernel
from cpu_tbe.codegen.target import current_target
from cpu_tbe.graph import rewrites, runtime
from cpu_tbe.graph.definition import Graph, Unsupported
from cpu_tbe.graph.kernels.base import BLOCK, LINE, KernelCall, LoadBlock, Memory, Packing
from cpu_tbe.graph.kernels.elementwise import lower_map
from cpu_tbe.graph.kernels.int8_linear import lower_int8
from cpu_tbe.graph.kernels.linear import lower_linear
from cpu_tbe.graph.kernels.product import lower_product
from cpu_tbe.graph.kernels.sparse_linear import lower_sparse
from cpu_tbe.graph.lookups import Lookups, RequestKind, Sources
from cpu_tbe.graph.placement import place_in_order, place_with_reuse
from cpu_tbe.graph.steps import Column, FromBits, Integers, Linear, Map, Product, Rows, Step, flags_of
from cpu_tbe.graph.trace import trace
from cpu_tbe.graph.weights import Weights
from cpu_tbe.kernels.threads import workers_for
from cpu_tbe.system.arrays import Array, Floats, Ints, address_of

_POOLED_BYTES = 4 << 20  # at a time, so that memory does not grow with the batch
MAX_BLOCK_BYTES = 1 << 29  # of scratch, for each thread
_MULTIPLY_ADDS_PER_NANOSECOND, _ELEMENTS_PER_NANOSECOND = 40, 4
_NO_CALLS: Ints = np.empty((0, runtime.CALL_COLUMNS), np.int64)


@dataclass(frozen=True, eq=False)
class _Calls:
    """Kernel calls that lack only their weights."""

    rows: Ints
    packings: dict[int, Packing]
    tables: Array  # the rows point into it

    @classmethod
    def of(cls, calls: Sequence[KernelCall]) -> "_Calls":
        parts = [
            np.concatenate([np.ravel(part) for part in call.table], dtype=np.int32, casting="unsafe") for call in calls
        ]
        tables = np.concatenate([np.empty(0, np.int32), *parts])
        starts = address_of(tables) + 4 * np.cumsum([0, *map(len, parts)])
        rows = [
            (compile_kernel(call.kernel), start, call.count, call.depth, 0)
            for call, start in zip(calls, starts, strict=False)
        ]
        packings = {number: call.packing for number, call in enumerate(calls) if call.packing}
        return cls(np.array(rows, np.int64).reshape(-1, runtime.CALL_COLUMNS), packings, tables)


class _Bound(NamedTuple):
    rows: Ints
    constants: Floats
    packed: list[Floats]  # the rows point into these


def _kind(step: Step) -> str:
    if isinstance(step, Column):
        return "pooled" if step.input.kind == "pooled" else "exact"
    if isinstance(step, Integers) or (isinstance(step, Map) and step.exact):
        return "exact"
    return "pooled" if isinstance(step, Rows) else "floats" if isinstance(step, FromBits) else "kernel"


def _nanoseconds(step: Step) -> float:
    if isinstance(step, Linear | Product):
        return step.out.size * int(step.reads()[0].shape[-1]) / _MULTIPLY_ADDS_PER_NANOSECOND
    return sum(elements.size for elements in step.reads()) / _ELEMENTS_PER_NANOSECOND


class Program:
    """Safe to run from any thread. It holds no weights: each call names the revision to use."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Array], sources: Sources, request: RequestKind) -> None:
        traced = trace(graph, tensors, dict(request.lengths), request.outputs)
        self.shapes = {name: elements.shape for name, elements in traced.outputs.items()}
        t, outputs = traced.tracer, np.concatenate([elements.ravel() for elements in traced.outputs.values()])
        shared = {sources.features[number] if number >= 0 else ~number for number in request.shared}

        def is_shared(column: Column) -> bool:
            return column.input.feature in shared

        steps = rewrites.fold_into_layers(t, rewrites.prune(t, outputs), outputs)
        steps, outputs, varies = rewrites.hoist(t, steps, outputs, is_shared, graph.keep_order)
        steps = rewrites.fuse(t, steps, outputs, varies)

        def phases(kind: str) -> tuple[list[Step], list[Step]]:
            found = [step for step in steps if _kind(step) == kind]
            return [s for s in found if not varies[s.out.max()]], [s for s in found if varies[s.out.max()]]

        pooled, floats, (self._shared_steps, self._sample_steps) = phases("pooled"), phases("floats"), phases("kernel")
        order: dict[str | int, int] = {sources.features[number]: at for at, number in enumerate(request.features)}
        for listed in pooled:  # as the batch has them, so that it may need no copy
            listed.sort(key=lambda step: order.get(step.input.feature, 0) if isinstance(step, Column) else len(order))
        self.pooled_features = [str(step.input.feature) for step in pooled[1] if isinstance(step, Column)]
        self.lookups: Lookups = Lookups(
            [step for step in steps if _kind(step) == "exact"], pooled, floats, varies, request, sources
        )
        self.nanoseconds = sum(map(_nanoseconds, self._sample_steps))  # for one sample, roughly
        self.shared_nanoseconds = sum(map(_nanoseconds, self._shared_steps))
        self.elements, self.last_use = len(varies), 0  # by which a network chooses the programs to keep
        self._fixed = t.fixed_count, t.fixed_sources, t.fixed_steps
        self._place(pooled, floats, outputs, varies)

    def _place(
        self,
        pooled: tuple[list[Step], list[Step]],
        floats: tuple[list[Step], list[Step]],
        outputs: Array,
        varies: Array,
    ) -> None:
        read = [
            elements[elements < 0] for step in (*self._shared_steps, *self._sample_steps) for elements in step.reads()
        ]
        self._constants = constants = ~np.unique(~np.concatenate([np.empty(0, np.int32), *read]))
        places = np.zeros(len(varies), np.int64)
        shared_pooled = place_in_order(places, pooled[0], len(constants), slack=0)
        shared_inputs = place_in_order(places, floats[0], shared_pooled, slack=0)
        shared_size = place_in_order(places, self._shared_steps, shared_inputs) + LINE
        width = place_in_order(places, pooled[1], 0, slack=0)
        inputs = place_in_order(places, floats[1], width, slack=0)
        held = [*pooled[1], *floats[1]]
        size = place_with_reuse(places, held, inputs, self._sample_steps, outputs)
        if max(size, shared_size) * LINE > MAX_BLOCK_BYTES:
            raise Unsupported(f"one sample needs {size:,} values at once; the limit is {MAX_BLOCK_BYTES // LINE:,}")
        self.pooled_sizes = shared_pooled - len(constants), width
        self.rows_at_once = max(1, _POOLED_BYTES // (LINE * max(1, inputs))) * BLOCK
        self._sizes = np.array(
            [self.pooled_sizes[0], shared_inputs - shared_pooled, width, inputs - width, shared_size, size, 0, 0],
            np.int64,
        )
        self._outputs, self.width = places[outputs], len(outputs)
        self._memory = [Memory(wide, places, varies, constants, shared_size) for wide in (False, True)]
        self._rectified = np.zeros(len(varies), bool)
        for step in (*self._shared_steps, *self._sample_steps):
            is_relu = (
                isinstance(step, Map)
                and not step.reduce
                and isinstance(step.expression, tuple)
                and step.expression[0] == "relu"
            )
            self._rectified[step.out] = is_relu or (isinstance(step, Linear) and step.relu)

    def _lower(self, steps: Sequence[Step], wide: bool) -> list[KernelCall]:
        memory, target, calls = self._memory[wide], current_target(), []
        for step in steps:
            if isinstance(step, Linear) and step.int8:
                calls += lower_int8(step, memory, target)
            elif isinstance(step, Linear):
                sparse = flags_of(self._rectified, step.x).all() and lower_sparse(step, memory, target)
                calls += sparse or lower_linear(step, memory, target)
            elif isinstance(step, Product):
                calls += lower_product(step, memory, target)
            else:
                calls += lower_map(cast(Map, step), memory, target)
        return calls

    @cached_property
    def _lone_calls(self) -> _Calls:
        shared = self._lower(self._shared_steps, wide=False)
        self._sizes[runtime.SHARED_CALLS] = len(shared)
        return _Calls.of([*shared, *self._lower(self._sample_steps, wide=False)])

    @cached_property
    def _block_calls(self) -> _Calls:
        self._sizes[runtime.LOAD_BLOCK] = compile_kernel(LoadBlock())
        return _Calls.of(self._lower(self._sample_steps, wide=True))

    def _bound(self, calls: _Calls, weights: Weights) -> _Bound:
        if (bound := weights.bound.get(calls)) is None:
            values, rows, packed = weights.fixed_values(*self._fixed), calls.rows.copy(), []
            for number, packing in calls.packings.items():
                packed.append(weights.pack(values, packing))
                rows[number, runtime.WEIGHTS] = address_of(packed[-1])
            bound = weights.bound.setdefault(calls, _Bound(rows, values[~self._constants], packed))
        return cast(_Bound, bound)

    def prepare(self, weights: Weights, threads: int) -> None:
        """Compile and pack now all that `run` will need."""
        runtime.run.warm(threads)
        for calls in (self._lone_calls, self._block_calls):
            self._bound(calls, weights)

    def pack_like(self, old: Weights, new: Weights) -> None:
        """Pack `new` for the calls that `old` is packed for."""
        for name in ("_lone_calls", "_block_calls"):
            if (calls := vars(self).get(name)) and calls in old.bound:
                self._bound(calls, new)

    def is_prepared(self, weights: Weights, rows: int) -> bool:
        """Whether `run` would neither compile nor pack."""
        needed = ("_lone_calls", "_block_calls") if rows > runtime.MOST_LONE_SAMPLES else ("_lone_calls",)
        return all(name in vars(self) and vars(self)[name] in weights.bound for name in needed)

    def run(self, weights: Weights, rows: int, pooled: Floats, floats: Floats, threads: int) -> tuple[Floats, int]:
        """The outputs side by side, and the first row that has one that is not finite, or -1.

        `pooled` holds what `lookups.call` fetched, and `floats` is what it gave.
        """
        arguments = self.arguments(weights, rows)
        out = np.empty((rows, self.width), np.float32)
        workers = 1 if threads == 1 else workers_for(rows * self.nanoseconds, min(threads, math.ceil(rows / BLOCK)))
        return out, runtime.run(workers, *arguments, pooled, floats, out)

    def arguments(self, weights: Weights, rows: int) -> tuple[Ints, Ints, Ints, Array, Floats]:
        """What the runtime takes before the inputs. They point into `weights`, which the caller keeps."""
        lone = self._bound(self._lone_calls, weights)
        blocks = self._bound(self._block_calls, weights).rows if rows > runtime.MOST_LONE_SAMPLES else _NO_CALLS
        return self._sizes, lone.rows, blocks, self._outputs, lone.constants
