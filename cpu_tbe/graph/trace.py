"""Running a graph's operations on element numbers, which leaves the steps for one sample."""

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.graph.definition import Graph, Input, MixesSamples, Node, Unsupported
from cpu_tbe.graph.operations import OPERATIONS, Call
from cpu_tbe.graph.steps import BatchMates, Column, Elements, Linear
from cpu_tbe.graph.tracer import Traced, Tracer, check_size
from cpu_tbe.system.arrays import Array

MAX_OPERATIONS = 200_000  # with loops unrolled


@dataclass(frozen=True)
class Trace:
    tracer: Tracer
    outputs: dict[str, Elements]  # of one sample, in the shape that its share of the batch has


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


def sample_shape(input: Input, lengths: Mapping[str, int]) -> list[int]:
    return [lengths[size] if isinstance(size, str) else size for size in input.shape]


class Interpreter:
    """Holds the value of each name. `lengths` has a number for each named length of the inputs."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Array], lengths: Mapping[str, int]) -> None:
        self.tracer, self._graph, self._operations = Tracer(), graph, 0
        self._tensors, self._lengths, self._weights = tensors, lengths, set(graph.weights)
        self._inputs = {input.name: input for input in graph.inputs}
        self._values: dict[str, Any] = {}

    def value(self, name: str, scope: Mapping[str, Any] | None = None) -> Any:
        if scope is not None and name in scope:
            return scope[name]
        if name not in self._values:
            if name in self._inputs:
                self._values[name] = self._input(self._inputs[name])
            elif name in self._weights:
                self._values[name] = self.tracer.weight(name, self._tensors[name].shape)
            elif name in self._tensors:
                self._values[name] = self._tensors[name]
            else:
                raise ConfigError(f"the graph reads {shown(name)}, which nothing before defines")
        return self._values[name]

    def _input(self, input: Input) -> Traced:
        t, shape = self.tracer, sample_shape(input, self._lengths)
        check_size([self._graph.batch, *shape])
        first = t.record(Column(t.new([math.prod(shape)]), input))
        others = t.record(BatchMates(t.new([(self._graph.batch - 1) * math.prod(shape)]), input))
        elements = np.concatenate([first, others]).reshape(self._graph.batch, *shape)
        if input.kind == "pooled":
            return Traced(elements)
        return Traced(elements, "i" if input.kind == "int" else "b" if input.kind == "bool" else "f", exact=True)

    def run(self, nodes: Iterable[Node], scope: MutableMapping[str, Any] | None = None) -> None:
        scope = self._values if scope is None else scope
        for node in nodes:
            self._count_operation()
            if node.op not in OPERATIONS:
                raise Unsupported(f"the compiler has no operator {shown(node.op)}")
            inputs = [self.value(name, scope) if name else None for name in node.inputs]
            call, where = Call(node, self._graph.opset, partial(self._run_body, node, scope)), _describe(node)
            try:
                with np.errstate(all="ignore"):
                    results = OPERATIONS[node.op](self.tracer, call, *inputs)
            except Unsupported as error:
                raise Unsupported(f"{where}: {error}") from None
            except ConfigError:
                raise
            except (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError) as error:
                raise ConfigError(f"{where} does not fit its inputs: {error!r}") from None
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


def _describe(node: Node) -> str:
    return f"the {node.op} that makes {shown(next(iter(node.outputs), ''))}"


def trace(graph: Graph, tensors: Mapping[str, Array], lengths: Mapping[str, int], outputs: Sequence[str]) -> Trace:
    interpreter, found = Interpreter(graph, tensors, {**graph.lengths, **lengths}), {}
    nodes = nodes_for(graph.nodes, [graph.outputs[name].value for name in outputs])
    # Before any other fault, as this is the one that a user can act on.
    if lacking := sorted({node.op for node in nodes} - OPERATIONS.keys()):
        raise Unsupported(f"the compiler has no operator {' or '.join(map(shown, lacking[:8]))}")
    interpreter.run(nodes)
    for step in interpreter.tracer.steps:
        if isinstance(step, Linear):
            step.int8 = step.weight in graph.int8
    for name in outputs:
        value, axis = interpreter.value(graph.outputs[name].value), graph.outputs[name].batch_axis
        if isinstance(value, list):
            raise Unsupported(f"output {name!r} is a sequence of tensors")
        elements = interpreter.tracer.floats(value)
        if graph.batch == 1 and not elements.ndim:
            elements = elements[None]
        if axis >= elements.ndim or not elements.size or elements.shape[axis] % graph.batch:
            raise MixesSamples(f"output {name!r} has shape {list(elements.shape)} for a batch of {graph.batch}")
        found[name] = np.split(elements, graph.batch, axis)[0]
    return Trace(interpreter.tracer, found)
