"""Running a graph's operators on tensors, which leaves the values of one row."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.graph.definition import Graph, Input, MixesSamples, Node, Unsupported
from cpu_tbe.graph.ir import arithmetic, views
from cpu_tbe.graph.ir.leaves import Read, Weight
from cpu_tbe.graph.ir.sizes import Size, Symbol, divided, product, symbols_of
from cpu_tbe.graph.ir.values import BOOL, FLOAT32, FLOAT64, INT64, Value, in_order, make
from cpu_tbe.graph.tracing.operations import OPERATIONS, Call
from cpu_tbe.graph.tracing.operations.masked_writes import Coordinates
from cpu_tbe.graph.tracing.tensor import Tensor, group_of, own_sizes
from cpu_tbe.graph.tracing.tracer import Narrowed, Tracer
from cpu_tbe.system.arrays import Array

MAX_OPERATIONS = 200_000  # with loops of a fixed count unrolled
MAX_SAMPLE_VALUES = 1 << 20  # in one input
_DTYPES = {"int": INT64, "bool": INT64, "double": FLOAT64}


@dataclass(frozen=True)
class Trace:
    outputs: dict[str, Value]  # each of one axis
    lengths: dict[str, Symbol]  # with the least and the most that the graph takes


def names_read(node: Node) -> Iterator[str]:
    """Its inputs, and whatever its bodies read, which may come from outside them."""
    yield from filter(None, node.inputs)
    for body in node.bodies.values():
        yield from body.outputs
        for inner in body.nodes:
            yield from names_read(inner)


def nodes_for(nodes: Sequence[Node], values: Iterable[str]) -> list[Node]:
    """Those that the values depend on, in order."""
    wanted, kept = set(values), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(names_read(node))
            kept.append(node)
    return kept[::-1]


def values_per_step(input: Input) -> int:
    """All of its values, unless a length varies."""
    return int(np.prod([size for size in input.shape if isinstance(size, int)]))


class Run:
    """Holds the tensor of each name. `limits` has the least and the most of any lengths that are known to have them.

    With `copies`, the batch is not followed: it is that many copies of one row.
    """

    def __init__(
        self, graph: Graph, tensors: Mapping[str, Array], limits: Mapping[str, tuple[int, int]], copies: bool = False
    ) -> None:
        self.tracer = Tracer(graph.lengths.__getitem__, tensors.__getitem__)
        self._graph, self._tensors, self._weights, self._operations = graph, tensors, set(graph.weights), 0
        self._inputs = {input.name: input for input in graph.inputs}
        self._values: dict[str, Any] = {}
        self.lengths: dict[str, Symbol] = {}
        for input in sorted(graph.inputs, key=values_per_step, reverse=True):
            for name in (size for size in input.shape if isinstance(size, str) and size not in self.lengths):
                ends = limits.get(
                    name, (int(not input.may_be_empty), max(1, MAX_SAMPLE_VALUES // values_per_step(input)))
                )
                self.lengths[name] = Symbol(name, "length", *ends)
                self.tracer.lengths[name] = ends[0] if ends[0] == ends[1] else self.lengths[name].size
        size = graph.batch or Symbol("batch", "batch", 2).size
        self.rows = None if copies or size == 1 else self.tracer.new_rows(size)

    def value(self, name: str, scope: Mapping[str, Any] | None = None) -> Any:
        """A tensor, or a list of them."""
        if scope is not None and name in scope:
            return scope[name]
        if name not in self._values:
            if name in self._inputs:
                self._values[name] = self._input(self._inputs[name])
            elif name in self._weights:
                groups = tuple(map(group_of, self._tensors[name].shape))
                self._values[name] = Tensor(
                    make(Weight(name), (), own_sizes(groups), self._tensors[name].dtype), groups
                )
            elif name in self._tensors:
                self._values[name] = self.tracer.constant(self._tensors[name])
            else:
                raise ConfigError(f"the graph reads {shown(name)}, which nothing before defines")
        return self._values[name]

    def _input(self, input: Input) -> Tensor:
        t = self.tracer
        groups = tuple(group_of(t.lengths[size] if isinstance(size, str) else size) for size in input.shape)
        x = Tensor(make(Read.of(input), (), own_sizes(groups), _DTYPES.get(input.kind, FLOAT32)), groups)
        if input.limits:
            x = x.holding(_limited(x.value, input))
        x = t.cast(x, BOOL) if input.kind == "bool" else x
        if self.rows:
            return Tensor(x.value, ((self.rows,), *groups))
        return t.expanded(x.unsqueezed(0), (self._graph.batch, *x.shape))

    def run(self, nodes: Iterable[Node], scope: MutableMapping[str, Any] | None = None) -> None:
        scope = self._values if scope is None else scope
        for node in nodes:
            self._count_operation()
            if node.op not in OPERATIONS:
                raise Unsupported(f"the compiler has no operator {shown(node.op)}")
            inputs = [self.value(name, scope) if name else None for name in node.inputs]
            call = Call(
                node, self._graph.opset, functools.partial(self._run_body, node, scope), self.rows, self._graph.batch
            )
            try:
                if node.op not in ("Transpose", "ScatterND") and any(isinstance(x, Coordinates) for x in inputs):
                    raise Unsupported("it reads the result of a NonZero, whose size depends on the values")
                with np.errstate(all="ignore"):
                    results = OPERATIONS[node.op](self.tracer, call, *inputs)
            except (Unsupported, MixesSamples) as error:
                raise type(error)(f"{describe(node)}: {error}") from None
            except ConfigError:
                raise
            except (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError) as error:
                raise ConfigError(f"{describe(node)} does not fit its inputs: {error!r}") from error
            scope.update(zip(node.outputs, results if isinstance(results, tuple) else [results], strict=False))

    def _count_operation(self) -> None:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise Unsupported(f"the graph runs over {MAX_OPERATIONS:,} operations")

    def _run_body(self, node: Node, outer: MutableMapping[str, Any], name: str, inputs: Sequence[Any]) -> list[Any]:
        body = node.bodies[name]
        scope = ChainMap(dict(zip(body.inputs, inputs, strict=True)), outer)
        self._count_operation()  # an empty loop must end too
        self.run(body.nodes, scope)
        return [self.value(output, scope) for output in body.outputs]

    def output(self, name: str) -> Value:
        """One row's share, flat."""
        tensor, axis = self.value(self._graph.outputs[name].value), self._graph.outputs[name].batch_axis
        if not isinstance(tensor, Tensor):
            raise Unsupported(f"output {name!r} is a sequence of tensors, or its size depends on the values")
        try:
            value = views.flattened(self.tracer.of_one_row(tensor, axis, self.rows, self._graph.batch).value)
        except MixesSamples as error:
            raise MixesSamples(f"output {name!r}: {error}") from None
        if any(symbol.kind == "batch" for other in in_order([value]) for symbol in other.symbols):
            raise MixesSamples(f"output {name!r} depends on the number of rows, or on a row's place among them")
        if symbols_of(value.shape[0]):
            raise Unsupported(f"the size of output {name!r} follows a list's length")
        return arithmetic.cast(value, INT64) if value.dtype.kind in "iu" and value.dtype != np.uint64 else value


def _limited(x: Value, input: Input) -> Value:
    """Each id stays inside its own field of a shared table. The limits repeat along the input."""
    repeats: Size | None = divided(product(x.shape), len(input.limits))
    assert repeats is not None
    grid = views.split(views.flattened(x), 0, repeats, len(input.limits))
    limits = views.view(views.constant(np.array(input.limits, x.dtype)), grid.shape, [1])
    inside = arithmetic.apply("min", arithmetic.apply("at_most", 0, grid), arithmetic.apply("less", grid, limits))
    is_valid = arithmetic.apply("max", inside, arithmetic.apply("equal", limits, 0))
    check = arithmetic.Check(FIELD_PROBLEM, (str(input.feature),))
    return views.unflattened(views.flattened(arithmetic.apply(check, grid, is_valid)), 0, x.shape)


FIELD_PROBLEM = "an id is outside its field"


def describe(node: Node) -> str:
    return f"the {node.op} that makes {shown(next(iter(node.outputs), ''))}"


def trace(graph: Graph, tensors: Mapping[str, Array], copies: bool = False) -> Trace:
    """Raises `MixesSamples` unless it is plain from the graph's structure that its rows are independent."""
    nodes = nodes_for(graph.nodes, [output.value for output in graph.outputs.values()])
    # Before any other fault, as this is the one that a user can act on.
    if lacking := sorted({node.op for node in nodes} - OPERATIONS.keys()):
        raise Unsupported(f"the compiler has no operator {' or '.join(map(shown, lacking[:8]))}")
    limits: dict[str, tuple[int, int]] = {}
    while True:
        run = Run(graph, tensors, limits, copies)
        try:
            run.run(nodes)
            return Trace({name: run.output(name) for name in graph.outputs}, run.lengths)
        except Narrowed as narrowed:
            limits[narrowed.length] = narrowed.low, narrowed.high
