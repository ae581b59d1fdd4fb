"""Choosing each node's engine, by asking the compiler. What it cannot take becomes an island in onnxruntime."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import onnx
from onnx import NodeProto, helper

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.definition import FOREIGN, TABLE, Graph, MixesSamples, Node, OnnxPart, Output, Port, Unsupported
from cpu_tbe.graph.ir.sizes import Size, divided
from cpu_tbe.graph.ir.values import Value, in_order
from cpu_tbe.graph.tracing.tensor import Tensor
from cpu_tbe.graph.tracing.trace import Run, names_read, nodes_for
from cpu_tbe.graph.tracing.tracer import Narrowed
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.onnx_import.columns import Wiring
from cpu_tbe_quant.onnx_import.files import DTYPES
from cpu_tbe_quant.onnx_import.sizes import Sizes
from cpu_tbe_quant.onnx_import.source import Source, attribute, bodies, code_of, computed_as, needed, reads, walk
from cpu_tbe_quant.onnx_import.writing import declared, native_node, onnx_model

_LARGEST_INSIDE = 1 << 20  # bytes of a constant that goes in an island's model itself
# ONNX defines these for each entry of their first input's first axis by itself.
_ROWS_APART = "AveragePool Col2Im Conv ConvTranspose DepthToSpace GlobalLpPool GroupNormalization LRN LpPool MaxPool"
_ROWS_APART += " Shrink SpaceToDepth ThresholdedRelu"


@dataclass(frozen=True)
class Traced:
    graph: Graph
    tensors: dict[str, Array]
    named: dict[str, Tensor]  # what each node makes
    outputs: list[Value]


class _Chooser:
    def __init__(
        self,
        source: Source,
        sizes: Sizes,
        wiring: Wiring,
        tables: Mapping[str, str],
        limits: Mapping[str, tuple[int, int]],
    ) -> None:
        self._source, self._sizes, self._protos = source, sizes, wiring.nodes
        self._native = [native_node(source, proto) for proto in wiring.nodes]
        read = dict.fromkeys([*(name for node in self._native for name in names_read(node)), *source.outputs.values()])
        self._tensors = {name: source.array(name) for name in read if name in source.tensors and name not in tables}
        lengths = {size for input in wiring.inputs for size in input.shape}
        self._graph = Graph(
            inputs=wiring.inputs,
            nodes=[],
            outputs={},
            weights=[
                name
                for name, x in self._tensors.items()
                if name in source.parameters and x.dtype == np.float32 and np.isfinite(x).all()
            ],
            lengths={name: length for name, length in sizes.signature.lengths.items() if name in lengths},
            opset=source.opsets[""],
            batch=sizes.signature.batch or 0,
        )
        self._run = Run(self._graph, self._tensors, limits)
        for tensor in filter(read.__contains__, tables):
            dtype = source.dtype(tensor)
            rows = tensor if dtype == np.float32 else source.fresh(tensor)
            self._add(Node(TABLE, [], [rows], {"table": tables[tensor], "shape": list(source.tensors[tensor].shape)}))
            if rows != tensor:
                self._add(Node("Cast", [rows], [tensor], {"to": code_of(dtype)}))

    def _add(self, node: Node) -> None:
        self._run.run([node])
        self._graph.nodes.append(node)

    def traced(self) -> Traced:
        """An island whose results' shapes are not known takes along all that follows it, up to the outputs."""
        source, graph, rest, left, reasons = self._source, self._graph, list[NodeProto](), set[str](), list[str]()
        for proto, node in zip(self._protos, self._native, strict=True):
            if left.isdisjoint(reads(proto)):
                try:
                    self._add(node)
                    continue
                except MixesSamples:
                    raise
                except ConfigError as error:
                    if results := self._inferred(proto):
                        self._add(self._island([proto], results, str(error)))
                        continue
                    reasons.append(str(error))
            rest.append(proto)
            left.update(filter(None, proto.output))
        ends = {source.outputs[name]: x for name, x in self._sizes.outputs.items() if source.outputs[name] in left}
        if ends:
            ports = [Port(value, x.batch_axis, x.shape, x.dtype) for value, x in ends.items()]
            self._add(self._island(rest, ports, reasons[0]))
        for name, value in source.outputs.items():
            x = self._run.value(value)
            axis = next(filter(x.has_rows, range(x.ndim)), self._sizes.outputs[name].batch_axis)
            graph.outputs[name] = Output(value, axis)
        try:
            outputs = list(map(self._run.output, graph.outputs))
        except Unsupported as error:
            raise ConfigError(f"{error}. In a config, fix that `length`, or name other `outputs`") from None
        graph.nodes[:] = nodes_for(graph.nodes, source.outputs.values())
        named = {name: self._run.value(name) for node in graph.nodes for name in node.outputs[:1] if name}
        read = {*source.outputs.values(), *(name for node in graph.nodes for name in names_read(node))}
        for part in (node.attributes for node in graph.nodes if node.op == FOREIGN):
            read.update([part["model"], *part.get("weights", ())])
        graph.weights[:] = filter(read.__contains__, graph.weights)
        tensors = {name: x for name, x in self._tensors.items() if name in read}
        return Traced(graph, tensors, {name: x for name, x in named.items() if isinstance(x, Tensor)}, outputs)

    def _feed(self, name: str) -> Port | None:
        """None for what has no share for each row, such as the batch's size. An island must compute that itself."""
        x = self._run.value(name)
        if not isinstance(x, Tensor) or x.rows not in (None, self._run.rows):
            return None
        if any(symbol.kind == "batch" for value in in_order([x.value]) for symbol in value.symbols):
            return None
        axis = next(filter(x.has_rows, range(x.ndim)), None)
        return None if axis is not None and x.groups[axis][0] is not x.rows else Port(name, axis)

    def _feeds(self, nodes: Sequence[NodeProto]) -> tuple[list[NodeProto], list[Port]]:
        """Also the nodes, with any that they must take along."""
        feeds, wanted, kept = dict[str, Port](), {name for node in nodes for name in node.output}, []
        own = wanted.copy()
        for node in reversed(self._protos):
            if not wanted.isdisjoint(filter(None, node.output)):
                kept.append(node)
                inner = {name for each in walk([node]) for name in each.output}
                inner |= {value.name for each in walk([node]) for body in bodies(each) for value in body.input}
                for name in (x for x in reads(node) if x not in own and x not in inner and x not in self._tensors):
                    if port := self._feed(name):
                        feeds[name] = port
                    else:
                        wanted.add(name)
        made = {name for node in kept for name in node.output}
        return kept[::-1], [port for name, port in feeds.items() if name not in made]

    def _inferred(self, node: NodeProto) -> list[Port]:
        """Its results, if ONNX knows their shapes, in terms of the batch and of the lengths."""
        (nodes, feeds), sizes = self._feeds([node]), dict[str, Size]()
        inputs, rows = [], self._run.rows
        for feed in feeds:
            x = self._run.value(feed.name)
            marks = [
                f"rows {n}" if x.has_rows(at) else n if isinstance(n, int) else f"size {n}"
                for at, n in enumerate(x.shape)
            ]
            sizes |= {mark: size for mark, size in zip(marks, x.shape, strict=True) if isinstance(mark, str)}
            inputs.append(declared(feed.name, x.dtype, marks))
        model, names = onnx_model(self._source, nodes, inputs, filter(None, node.output), self._external(nodes))
        found = {}
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            found = {x.name: x.type.tensor_type for x in onnx.shape_inference.infer_shapes(model).graph.output}
        lengths: dict[Size | None, str] = {symbol.size: name for name, symbol in self._run.lengths.items()}
        has_rows, ports = any(feed.batch_axis is not None for feed in feeds), []
        for name, made in zip(filter(None, node.output), names, strict=True):
            if not (kind := found.get(made)) or not kind.HasField("shape") or kind.elem_type not in DTYPES:
                return []
            marks = [size.dim_value or size.dim_param for size in kind.shape.dim]
            axes = [axis for axis, mark in enumerate(marks) if str(mark).startswith("rows ")]
            shape: list[Any] = []
            for axis, mark in enumerate(marks):
                size = sizes.get(mark) if isinstance(mark, str) else mark
                size = divided(size, rows.size) if rows and size is not None and axis in axes else size
                shape.append(size if isinstance(size, int) else None if axis in axes else lengths.get(size))
            if None in shape or len(axes) != has_rows:
                return []
            ports.append(Port(name, next(iter(axes), None), tuple(shape), computed_as(DTYPES[kind.elem_type]).name))
        return ports

    def _external(self, nodes: Iterable[NodeProto]) -> dict[str, Array]:
        read = {name: self._tensors[name] for node in nodes for name in reads(node) if name in self._tensors}
        return {name: x for name, x in read.items() if name in self._graph.weights or x.nbytes > _LARGEST_INSIDE}

    def _island(self, nodes: Sequence[NodeProto], results: Sequence[Port], reason: str) -> Node:
        """Unless its rows are known to stay apart, it runs on one at a time, repeated if it needs a larger batch."""
        (nodes, feeds), source = self._feeds(nodes), self._source
        first, values = nodes[0], [port.name for port in results]
        is_apart = not (nodes[1:] or first.domain or first.output[1:]) and first.op_type in _ROWS_APART.split()
        is_apart = is_apart and feeds == [Port(first.input[0])]
        squeezes = any(x.op_type == "Squeeze" and not (x.input[1:] or attribute(x, "axes")) for x in walk(nodes))
        copies, names = 1 if is_apart else self._graph.batch or 1 + squeezes, [feed.name for feed in feeds]
        if copies > 1:
            for at, feed in enumerate(feeds):
                if feed.batch_axis is not None:
                    feeds[at] = Port(one := source.fresh(feed.name), feed.batch_axis)
                    nodes.insert(0, helper.make_node("Concat", [one] * copies, [feed.name], axis=feed.batch_axis))
            for at, port in enumerate(results):
                if port.batch_axis is not None:
                    share, values[at] = np.arange(int(port.shape[port.batch_axis])), source.fresh(port.name)
                    places = source.constant(share, "share")
                    nodes.append(helper.make_node("Gather", [port.name, places], [values[at]], axis=port.batch_axis))
        inputs = [declared(feed.name, self._run.value(name).dtype) for feed, name in zip(feeds, names, strict=True)]
        external = self._external(nodes := needed(nodes, values))
        model, made = onnx_model(source, nodes, inputs, values, external)
        self._tensors[stored := source.fresh("onnx model")] = np.frombuffer(model, np.uint8)
        part = OnnxPart(
            model=stored,
            feeds=tuple(feeds),
            results=tuple(msgspec.structs.replace(x, name=name) for x, name in zip(results, made, strict=True)),
            reason=reason,
            weights=tuple(external),
            batch=None if is_apart else 1,
        )
        return Node(FOREIGN, names, [port.name for port in results], msgspec.to_builtins(part))


def traced(source: Source, sizes: Sizes, wiring: Wiring, tables: Mapping[str, str]) -> Traced:
    """`tables` has the name of each tensor that is read as a table. Raises `MixesSamples`."""
    limits: dict[str, tuple[int, int]] = {}
    while True:
        try:
            return _Chooser(source, sizes, wiring, tables, limits).traced()
        except Narrowed as narrowed:
            limits[narrowed.length] = narrowed.low, narrowed.high
