"""A graph's values as expressions in one spelling, whichever exporter, opset or optimiser wrote them.

Whole-number constants are computed, and a branch on one is taken. A single whole number is the same term in any shape
and type. Equal terms are the same object, so a pattern is a `match` statement.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.definition import Graph
from cpu_tbe.graph.tracing.known import known
from cpu_tbe.graph.tracing.trace import Run
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.onnx_import.source import Source, attribute
from cpu_tbe_quant.onnx_import.writing import native_node

END = 2**63 - 1  # of a slice that goes to the end
_WRAPPERS = ("Reshape", "Unsqueeze", "Squeeze", "Cast", "CastLike")
_DEFAULTS: set[tuple[str, Any]] = {("axis", 0), ("start", 0), ("allowzero", 0), ("allowzero", 1)}
_DEFAULTS |= {("noop_with_empty_axes", 0)}
_DEFAULTS |= {("keepdims", 1), ("saturate", 1), ("new_axis", 0), ("reduction", b"none"), ("dtype", TensorProto.FLOAT)}


@dataclass(eq=False)
class Term:
    """Its `args` are its inputs, and then (name, value) for each attribute that is not the usual one. Besides ONNX's:

    - "At": one element of a list;
    - "If": a condition and the two results;
    - "Loop": a result's number, the inputs, the body's variables and the body's results;
    - "Given", "Variable" and "Constant" have no parts.
    """

    op: str
    args: tuple[Any, ...]
    is_number: bool = False  # a single whole one
    in_loop: bool = False  # it is made from a loop's variable
    array: Array | None = None


Operand: TypeAlias = Term | int | None  # a constant of one whole number is an int, and an input left out is None


class Terms:
    def __init__(self, source: Source) -> None:
        self._source, self._known = source, dict[tuple[str, tuple[Any, ...]], Term]()
        self._terms: dict[str, Operand] = {"": None}
        self._arrays: dict[str, Array] = {}
        self._names: dict[Operand, str] = {}
        for node in source.nodes:
            self._add(node)
        for name in [
            *(value.name for value in source.inputs),
            *(name for node in source.nodes for name in node.output),
        ]:
            self._names.setdefault(self[name], name)

    def __getitem__(self, name: str) -> Operand:
        if name not in self._terms:
            tensor = self._source.tensors.get(name)
            is_read = tensor and (not self._source.is_float(name) or math.prod(tensor.shape) == 1)
            self._terms[name] = self._constant(name, self._source.array(name)) if is_read else self.of("Given", name)
        return self._terms[name]

    def name(self, term: Operand) -> str | None:
        """One that can be read outside any loop or branch."""
        if (array := self.array(term)) is not None:
            return self._source.constant(array)
        return term.args[0] if isinstance(term, Term) and term.op == "Given" else self._names.get(term)

    def array(self, term: Operand) -> Array | None:
        return np.array([term]) if isinstance(term, int) else term.array if term else None

    def of(self, op: str, *args: Any, is_number: bool = False) -> Term:
        in_loop = op == "Variable" or any(isinstance(arg, Term) and arg.in_loop for arg in args)
        return self._known.setdefault((op, args), Term(op, args, is_number, in_loop))

    def _constant(self, name: str, array: Array) -> Operand:
        self._arrays[name] = array
        if array.size == 1 and float(array.item()).is_integer() and name not in self._source.parameters:
            return int(array.item())
        term = self.of("Constant", array.dtype.str, array.shape, array.tobytes())
        term.array = array
        return term

    def _add(self, node: NodeProto) -> None:
        args, op = [self[name] for name in node.input], f"{node.domain}{node.op_type}"
        if op == "If":
            results = self._branch(node, args[0])
        elif op == "Loop":
            body = attribute(node, "body")
            for value in body.input:  # one that is not a number matches no pattern that takes it for one
                self._terms[value.name] = self.of("Variable", value.name, is_number=True)
            parts = tuple(args), tuple(self[value.name] for value in body.input), tuple(self._body(body))
            results = [self.of(op, number, *parts) for number in range(len(node.output))]
        elif len(node.output) > 1 or any(each.type == AttributeProto.GRAPH for each in node.attribute):
            results = [self.of("Given", name) for name in node.output]
        elif (array := self._folded(node)) is not None:
            results = [self._constant(node.output[0], array)]
        else:
            results = [self._usual(op, args, node)]
        self._terms |= {name: term for name, term in zip(node.output, results, strict=False) if name}

    def _body(self, body: Any) -> list[Operand]:
        for node in body.node:
            self._add(node)
        return [self[value.name] for value in body.output]

    def _branch(self, node: NodeProto, truth: Operand) -> Sequence[Operand]:
        sides = attribute(node, "then_branch"), attribute(node, "else_branch")
        if not isinstance(truth, int):
            return [self.of("If", truth, *pair) for pair in zip(*map(self._body, sides), strict=True)]
        results = self._body(taken := sides[not truth])
        pairs = zip(node.output, taken.output, strict=True)
        self._arrays |= {name: self._arrays[value.name] for name, value in pairs if value.name in self._arrays}
        return results

    def _folded(self, node: NodeProto) -> Array | None:
        tensors = {name: self._arrays.get(name) for name in node.input if name}
        if node.op_type == "CastLike" and tensors[node.input[1]] is None:
            return tensors[node.input[0]] if isinstance(self[node.input[0]], int) else None
        given = {name: array for name, array in tensors.items() if array is not None}
        if node.domain or not given or len(given) < len(tensors):
            return None
        native = native_node(self._source, node)
        given |= {name: self._source.array(name) for name in native.inputs[len(node.input) :]}
        run = Run(Graph(inputs=[], nodes=[], outputs={}, opset=self._source.opsets[""]), given, {})
        try:
            run.run([native])
            result = run.value(node.output[0])
            return None if isinstance(result, list) else known(result, "result")
        except ConfigError:
            return None

    def _usual(self, op: str, args: list[Operand], node: NodeProto) -> Operand:
        first = args[0] if args else None
        is_number = isinstance(first, int) or bool(first and first.is_number)
        if op == "Identity" or (op in _WRAPPERS and is_number and attribute(node, "to") in (None, 1, 7, 9)):
            return first
        named = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if len(axes := named.get("axes", ())) == 1 and op != "Slice":  # as newer opsets have it
            args, named = [*args, axes[0]], {name: value for name, value in named.items() if name != "axes"}
        pairs = ((name, x if isinstance(x, int | float | bytes) else repr(x)) for name, x in sorted(named.items()))
        match op, *args, *(pair for pair in pairs if pair not in _DEFAULTS):
            case ("Slice", x, start, stop) | ("Slice", x, start, stop, 0) | ("Slice", x, start, stop, 0, 1):
                if (start, stop) == (0, END):
                    return first
                if isinstance(start, Term) and start.in_loop and stop is self.plus(start, 1):
                    return self.of("At", x, start, is_number=True)
                return self.of(op, x, start, stop)
            case "Gather", x, Term(is_number=True, in_loop=True) as at:
                return self.of("At", x, at, is_number=True)
            case ("Gather", Term("Shape", (x,)), int(axis)) if axis >= 0:
                return self.of("At", self.of("Shape", x), axis, is_number=True)
            case ("Shape", x, ("end", end), ("start", int(axis))) if end == axis + 1 > 0:
                return self.of("At", self.of("Shape", x), axis, is_number=True)
            case "Shape", _, ("end", 0):
                return self._constant(node.output[0], np.empty(0, np.int64))
            case "Shape", x, ("end", 1):
                return self.of("At", self.of("Shape", x), 0, is_number=True)
            case "Add", Term(is_number=True) as x, int(more):
                return self.plus(x, more)
            case _, *rest:
                are_numbers = op in ("Sub", "Mul") and all(isinstance(x, int) or (x and x.is_number) for x in args)
                return self.of(op, *rest, is_number=op == "Size" or are_numbers)
        raise AssertionError

    def plus(self, x: Term, more: int) -> Term:
        x, more = (x.args[0], x.args[1] + more) if x.op == "Add" and x.is_number else (x, more)
        return self.of("Add", x, more, is_number=x.is_number)
