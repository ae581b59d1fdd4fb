"""A graph, ready to run: it plans a program for each kind of request when it first sees one."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
import xxhash

from cpu_tbe.errors import InvalidInput
from cpu_tbe.graph import passes
from cpu_tbe.graph.definition import FOREIGN, Graph, Input, MixesSamples, Unsupported
from cpu_tbe.graph.ir.arithmetic import Refused
from cpu_tbe.graph.ir.leaves import Read
from cpu_tbe.graph.ir.sizes import Scope, Size, Symbol, largest
from cpu_tbe.graph.ir.values import DType, Value, in_order, is_fixed
from cpu_tbe.graph.ir.views import under
from cpu_tbe.graph.lowering.code import Given
from cpu_tbe.graph.onnx_runtime import session_of
from cpu_tbe.graph.passes.layers import is_wide, suited_to_int16, weight_of
from cpu_tbe.graph.passes.need import keep_needed
from cpu_tbe.graph.passes.tile import has_two_lengths
from cpu_tbe.graph.program import Program
from cpu_tbe.graph.tracing.trace import Trace, trace
from cpu_tbe.graph.weights import Weights
from cpu_tbe.system.arrays import Array

MAX_PROGRAM_BYTES = 64 << 20  # past it, those that have gone unused for longest are dropped
MAX_ATTENDED_LENGTH = 16_384  # where the work grows with its square
_SETS_OF_OUTPUTS = 16  # that stay ready for a new `context`


class HeadGraph(NamedTuple):
    """The dense part of a model."""

    graph: Graph
    tensors: Mapping[str, Array]


@dataclass(frozen=True)
class Sources:
    """How a graph's names are found in a model."""

    features: tuple[str, ...] = ()
    no_row: frozenset[str] = frozenset()  # the features whose -1 stands for a missing or unknown value
    pooled: tuple[str, ...] = ()  # the TBE's first features
    tables: tuple[str, ...] = ()  # that its others sum, one each


class RequestKind(NamedTuple):
    """All that decides which program a batch needs. Features and dense columns go by their numbers in the model."""

    features: tuple[int, ...]
    shared: tuple[int, ...]
    dense: tuple[int, ...]
    outputs: tuple[str, ...]


def traced(graph: Graph, tensors: Mapping[str, Array]) -> Trace:
    """A stored graph has been proven, so where its batch cannot be followed, copies of one row can stand for it."""
    try:
        return trace(graph, tensors)
    except (MixesSamples, Unsupported):
        if graph.batch < 2:
            raise
    return trace(graph, tensors, copies=True)


def _after(chosen: Mapping[str, passes.Pass], roots: Sequence[Value]) -> list[Value]:
    *_, (_, values) = passes.run_passes(chosen, roots)
    return values


@dataclass(frozen=True)
class _Outputs:
    """Some of a graph's outputs, with the part of their plans that no `context` changes."""

    graph: Graph
    roots: Sequence[Value]

    @cached_property
    def inputs(self) -> list[Input]:
        order = in_order(keep_needed(self.roots, trims=False), is_fixed)
        names = {value.op.name for value in order if isinstance(value.op, Read)}
        lengths = {symbol.name for value in order for symbol in value.symbols if symbol.kind == "length"}
        for input in sorted(self.graph.inputs, key=lambda input: input.name not in names):
            names |= {input.name} if lengths.intersection(input.shape) else set()
            lengths -= {*input.shape} if input.name in names else set()
        return [input for input in self.graph.inputs if input.name in names]

    @cached_property
    def _masked(self) -> list[Value]:
        return _after(passes.for_some_outputs(plain=False), self.roots)

    def plan(self, shared: frozenset[str | int], lengths: Mapping[Symbol, Size], plain: bool) -> list[Value]:
        if not plain:
            with contextlib.suppress(Refused):  # no row would pass the fast plan's checks
                return _after(passes.for_one_kind(self.graph, shared, lengths, plain=False), self._masked)
        every = passes.for_some_outputs(plain=True) | passes.for_one_kind(self.graph, shared, lengths, plain=True)
        return _after(every, self.roots)


class _Compiled:
    """All that does not depend on the weights' values, and so outlives a refresh to the same graph."""

    def __init__(self, graph: Graph, trace: Trace, no_row: frozenset[str]) -> None:
        self.trace = trace
        values = _after(passes.for_every_request(graph, no_row), list(self.trace.outputs.values()))
        self.outputs = outputs = dict(zip(self.trace.outputs, values, strict=True))
        self.some = lru_cache(_SETS_OF_OUTPUTS)(lambda names: _Outputs(graph, [outputs[name] for name in names]))
        self.programs: dict[RequestKind, Program] = {}
        self.listing, self.uses = threading.Lock(), itertools.count()


_traces: weakref.WeakValueDictionary[int, Trace] = weakref.WeakValueDictionary()  # whatever the layers' formats
_compiled: weakref.WeakValueDictionary[tuple[object, ...], _Compiled] = weakref.WeakValueDictionary()


def _digest(graph: Graph, tensors: Mapping[str, Array]) -> int:
    digest, weights = xxhash.xxh3_128(msgspec.json.encode(graph)), set(graph.weights)
    weights.update(
        name
        for node in graph.nodes
        if node.op == FOREIGN
        for name in (node.attributes["model"], *node.attributes.get("weights", ()))
    )
    for name, tensor in sorted(tensors.items()):
        digest.update(
            repr((name, tensor.dtype.str, tensor.shape if name in graph.weights else ())).encode(errors="replace")
        )
        digest.update(b"" if name in weights else repr(tensor.shape).encode() + tensor.tobytes())
    return digest.intdigest()


class Network:
    def __init__(self, dense: HeadGraph, sources: Sources = Sources()) -> None:
        self.graph, self.tensors = dense
        self._sources = sources
        self.usual: RequestKind | None = None  # its program is never dropped

    @cached_property
    def _compiled(self) -> _Compiled:
        graph, sources = self.graph, self._sources
        digest = _digest(msgspec.structs.replace(graph, int8=(), int16=()), self.tensors)
        trace = _traces.get(digest) or _traces.setdefault(digest, traced(graph, self.tensors))
        key = digest, tuple(graph.int8), tuple(graph.int16), sources
        return _compiled.get(key) or _compiled.setdefault(key, _Compiled(graph, trace, sources.no_row))

    @property
    def trace(self) -> Trace:
        return self._compiled.trace

    @cached_property
    def widths(self) -> dict[str, int]:
        """How many values each output has for one row."""
        return {name: cast(int, value.shape[0]) for name, value in self.trace.outputs.items()}

    @cached_property
    def dtypes(self) -> dict[str, DType]:
        return {name: value.dtype for name, value in self.trace.outputs.items()}

    @cached_property
    def lengths(self) -> dict[str, tuple[int, int]]:
        """The least and the most of each length that varies."""
        squares = [value for value in in_order(self.trace.outputs.values(), is_fixed) if has_two_lengths(value)]
        attended = {symbol for value in squares for symbol in value.symbols}
        return {
            name: (largest(x.low), min(largest(x.high), MAX_ATTENDED_LENGTH) if x in attended else largest(x.high))
            for name, x in self.trace.lengths.items()
        }

    def wide_layers(self) -> list[str]:
        """By their weights' names, those that are large enough to gain from integers."""
        layers = filter(is_wide, in_order(self._compiled.outputs.values(), is_fixed))
        return list(dict.fromkeys(filter(None, map(weight_of, layers))))

    def suited_to(self, weights: Weights) -> "Network":
        """Itself, or one that has floats for the int16 layers that would lose too much with these weights."""
        suited = suited_to_int16(list(self._compiled.outputs.values()), weights) if self.graph.int16 else ()
        if (kept := tuple(name for name in self.graph.int16 if name in suited)) == self.graph.int16:
            return self
        return Network(HeadGraph(msgspec.structs.replace(self.graph, int16=kept), self.tensors), self._sources)

    def inputs_for(self, outputs: Sequence[str]) -> list[Input]:
        """Those whose values or lengths the outputs depend on."""
        return self._compiled.some(tuple(outputs)).inputs

    def compiled(self, request: RequestKind) -> Program | None:
        return self._compiled.programs.get(request)

    def program(self, request: RequestKind) -> Program:
        compiled = self._compiled
        if program := compiled.programs.get(request):
            program.last_use = next(compiled.uses)
            return program
        program = self._new_program(RequestKind(*request))
        program.last_use = next(compiled.uses)
        with compiled.listing:
            kept = compiled.programs
            program = kept.setdefault(request, program)
            spare = sorted(kept.keys() - {request, self.usual}, key=lambda other: -kept[other].last_use)
            size = sum(other.nbytes for other in kept.values())
            while spare and size > MAX_PROGRAM_BYTES:
                size -= kept.pop(spare.pop()).nbytes
        return program

    def _new_program(self, request: RequestKind) -> Program:
        sources, inputs, firsts, bags = self._sources, self.inputs_for(request.outputs), {}, [0, 0]
        for feature in request.features:
            firsts[sources.features[feature]] = tuple(bags)
            bags[feature not in request.shared] += 1
        shared = frozenset(sources.features[number] if number >= 0 else ~number for number in request.shared)
        of_context = {size for input in inputs if input.feature in shared for size in input.shape}
        lengths = {
            name: Symbol(name, "length", *ends, Scope.CONTEXT if name in of_context else Scope.ROW)
            for name, ends in self.lengths.items()
        }
        given = []
        for input in sorted(inputs, key=lambda input: input.feature not in shared):
            if input.feature not in firsts and input.feature not in request.dense:
                what = "feature" if isinstance(input.feature, str) else "the dense column for"
                raise InvalidInput(
                    f"{what} {input.feature if what == 'feature' else input.name!r} is absent, and the outputs need it"
                )
            column = request.dense.index(input.feature) if isinstance(input.feature, int) else -1
            length = next((lengths[size] for size in input.shape if isinstance(size, str)), None)
            first, per_row = firsts.get(str(input.feature), (0, 0))
            given.append(Given(input, input.feature in shared, column, first, per_row, length))
        changed = {symbol: lengths[name].size for name, symbol in self.trace.lengths.items()}
        plan = partial(self._compiled.some(request.outputs).plan, shared, changed)
        names = [*((True, name) for name in sources.pooled), *((False, name) for name in sources.tables)]
        return Program(request.outputs, plan, given, {name: number for number, name in enumerate(names)}, bags[0])

    def pack(self, weights: Weights, like: Weights | None = None) -> None:
        """For the usual program, and those that have run with the weights `like` these. Others pack on first use."""
        compiled = self._compiled
        weights.since = next(compiled.uses)
        with compiled.listing:
            programs = [
                p for kind, p in compiled.programs.items() if not like or kind == self.usual or p.last_use >= like.since
            ]
        for program in programs:
            program.pack(weights)
        for part, threads, _ in list[Any](like.sessions if like else ()):
            session_of(part, weights, threads)

    def not_finite(self, weights: Weights) -> int:
        """How many of the values that are computed from the weights alone are NaN or infinite."""
        roots = {
            under(x) for x in in_order(self._compiled.outputs.values(), is_fixed) if is_fixed(x) and x.dtype.kind == "f"
        }
        computed = [x for x in roots if x.args]
        return sum(int(np.count_nonzero(~np.isfinite(array))) for array in weights.values(computed))
