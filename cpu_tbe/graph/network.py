"""A graph, ready to run: it compiles a program for each kind of request when it first sees one."""

import itertools
import math
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cpu_tbe.graph.definition import Graph, Input
from cpu_tbe.graph.lookups import RequestKind, Sources
from cpu_tbe.graph.onnx_runtime import OnnxPart
from cpu_tbe.graph.program import Program
from cpu_tbe.graph.rewrites import prune
from cpu_tbe.graph.steps import Column, Linear, Step
from cpu_tbe.graph.trace import trace
from cpu_tbe.graph.weights import Weights
from cpu_tbe.system.arrays import Array, Floats

_NARROWEST_INT8 = 64  # inputs and outputs; below it, scaling costs about what the products save
# Past either, the program that has gone unused for longest is dropped, and compiled again if need be.
MAX_PROGRAMS, _MAX_KEPT_ELEMENTS = 256, 1 << 25


class HeadGraph(NamedTuple):
    """The dense part of a model. With `onnx`, the graph only looks up what that part reads."""

    graph: Graph
    tensors: Mapping[str, Array]
    onnx: OnnxPart | None = None


class _Signature(NamedTuple):
    width: int
    inputs: frozenset[str]  # by name


class Network:
    def __init__(self, dense: HeadGraph, sources: Sources) -> None:
        self.graph, self.tensors, self.onnx = dense
        self._sources = sources
        self._programs: dict[RequestKind, Program] = {}
        self._listing, self._uses = threading.Lock(), itertools.count()
        self.usual: RequestKind | None = None  # its program is never dropped

    @cached_property
    def _signatures(self) -> dict[str, _Signature]:
        if self.onnx:
            everything = frozenset(input.name for input in self.graph.inputs)
            return {name: _Signature(width, everything) for name, width in self.onnx.widths.items()}
        traced, found = trace(self.graph, self.tensors, self.graph.lengths, list(self.graph.outputs)), {}
        for name, elements in traced.outputs.items():
            columns = [step for step in prune(traced.tracer, elements) if isinstance(step, Column)]
            found[name] = _Signature(elements.size, frozenset(column.input.name for column in columns))
        return found

    @cached_property
    def widths(self) -> dict[str, int]:
        """How many values each output has for one sample."""
        return {name: signature.width for name, signature in self._signatures.items()}

    def layers_for_int8(self) -> list[str]:
        """The weights of the layers that are large enough to gain from it."""
        if self.onnx:
            return []
        traced = trace(self.graph, self.tensors, {}, list(self.graph.outputs))
        steps = prune(traced.tracer, np.concatenate([elements.ravel() for elements in traced.outputs.values()]))
        layers = [
            step
            for step in steps
            if isinstance(step, Linear) and min(step.x.shape[1], step.out.shape[1]) >= _NARROWEST_INT8
        ]
        return list(dict.fromkeys(layer.weight for layer in layers if layer.weight))

    def inputs_for(self, outputs: Sequence[str]) -> list[Input]:
        """Those whose values the outputs depend on."""
        return [
            input for input in self.graph.inputs if any(input.name in self._signatures[name].inputs for name in outputs)
        ]

    def compiled(self, request: RequestKind) -> Program | None:
        if program := self._programs.get(request):
            program.last_use = next(self._uses)
        return program

    def program(self, request: RequestKind) -> Program:
        if program := self.compiled(request):
            return program
        native = request._replace(outputs=tuple(self.graph.outputs)) if self.onnx else request
        program = Program(self.graph, self.tensors, self._sources, native)
        program.last_use = next(self._uses)
        with self._listing:
            kept = self._programs
            program = kept.setdefault(request, program)
            spare = sorted(kept.keys() - {request, self.usual}, key=lambda other: -kept[other].last_use)
            while spare and (len(kept) > MAX_PROGRAMS or sum(p.elements for p in kept.values()) > _MAX_KEPT_ELEMENTS):
                del kept[spare.pop()]
        return program

    def pack_like(self, old: Weights, new: Weights) -> None:
        """Make `new` ready for the usual program, and for those that have run with `old`. Others pack on first use."""
        new.since = next(self._uses)
        with self._listing:
            programs = [p for request, p in self._programs.items() if request == self.usual or p.last_use >= old.since]
        for program in programs:
            program.pack_like(old, new)
        if self.onnx:
            self.onnx.open_like(old, new)

    @cached_property
    def _fixed(self) -> tuple[int, Sequence[tuple[int, str | Floats]], Sequence[Step]]:
        t = trace(self.graph, self.tensors, {}, list(self.graph.outputs)).tracer
        return t.fixed_count, t.fixed_sources, t.fixed_steps

    def not_finite(self, weights: Weights) -> int:
        """How many of the values that are computed from the weights alone are NaN or infinite."""
        if not (steps := self._fixed[2]):
            return 0
        values = weights.fixed_values(*self._fixed)
        return sum(int(np.count_nonzero(~np.isfinite(values[~step.out]))) for step in steps)

    def finish(
        self,
        program: Program,
        weights: Weights,
        threads: int,
        outputs: Sequence[str],
        rows: int,
        pooled: Floats,
        floats: Floats,
        raw: Mapping[str, Array],
    ) -> tuple[Floats, int]:
        """The outputs side by side, and the first row that has one that is not finite, or -1.

        `raw` has the inputs that onnxruntime reads as they are, each [rows, 1, *a sample's shape].
        """
        values, bad_row = program.run(weights, rows, pooled, floats, threads)
        if not self.onnx or not rows:
            return values, bad_row
        feeds, start = {name: (array, 0) for name, array in raw.items()}, 0
        for name, shape in program.shapes.items():
            stop = start + math.prod(shape)
            feeds[name], start = (
                (values[:, start:stop].reshape(rows, *shape), self.graph.outputs[name].batch_axis),
                stop,
            )
        values = self.onnx.run(weights, threads, feeds, outputs)
        return values, next(iter(np.flatnonzero(~np.isfinite(values).all(axis=1)).tolist()), -1)
