"""Tracing a graph as far as its gathers, to learn which can be our lookups and which rows each input leads to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.batch_mates import depend_on_mates
from cpu_tbe.graph.definition import Graph, Input
from cpu_tbe.graph.steps import Flags, flags_of
from cpu_tbe.graph.trace import Interpreter
from cpu_tbe.graph.tracer import Traced
from cpu_tbe_quant.onnx_import.id_ranges import Ranges, id_ranges
from cpu_tbe_quant.onnx_import.signature import Signature
from cpu_tbe_quant.onnx_import.source import Source, needed, reads, walk
from cpu_tbe_quant.onnx_import.writing import native_nodes, tensors_read


@dataclass(frozen=True)
class Engine:
    batch: int  # to trace with
    reason: str | None = None  # why it is onnxruntime, and not the compiler


@dataclass(frozen=True)
class Survey:
    lookups: dict[str, str]  # a gather's output -> its tensor
    refused: dict[str, str]  # a tensor -> why some gather of it cannot be a lookup
    batch_axes: dict[str, int]  # of what the nodes that hold those lookups make, where it is to feed onnxruntime
    ranges: Ranges


def _batch_axis(value: object, batch: int, mates: Flags) -> int | None:
    if not isinstance(value, Traced):
        return None
    flags = flags_of(mates, value.elements)
    for axis in (axis for axis, size in enumerate(value.shape) if not size % batch):
        first, *others = np.split(flags, batch, axis)
        if not first.any() and all(share.any() for share in others):
            return axis
    return None


def survey(
    source: Source,
    signature: Signature,
    inputs: list[Input],
    nodes: Sequence[NodeProto],
    gathers: Mapping[str, str],
    engine: Engine,
) -> Survey:
    holders = [node for node in nodes if any(inner.output[0] in gathers for inner in walk([node]))]
    protos = needed(nodes, [name for node in holders for name in node.output])
    written = [native_nodes(source, [proto], gathers) for proto in protos]
    tensors = tensors_read(source, [node for part in written for node in part], [])
    weights = [name for name in tensors if name in source.parameters]
    graph = Graph(inputs=inputs, nodes=[], outputs={}, weights=weights, opset=source.opsets[""], batch=engine.batch)
    interpreter, faults = Interpreter(graph, tensors, signature.lengths), dict[str, str]()
    for proto, part in zip(protos, written, strict=True):
        try:
            if fault := next((faults[name] for name in reads(proto) if name in faults), None):
                raise ConfigError(fault)
            interpreter.run(part)
        except ConfigError as error:
            faults |= dict.fromkeys(proto.output, str(error))
    tracer, used = interpreter.tracer, {name for node in nodes for name in reads(node)} | {*source.outputs.values()}
    mates = depend_on_mates(tracer.steps, tracer.count)
    lookups, refused, axes = dict[str, str](), dict[str, str](), dict[str, int]()
    for node in holders:
        held = {inner.output[0]: gathers[inner.output[0]] for inner in walk([node]) if inner.output[0] in gathers}
        fault = faults.get(node.output[0])
        if engine.reason is not None and not fault:
            found = {name: _batch_axis(interpreter.value(name), graph.batch, mates) for name in used & {*node.output}}
            fault = "its rows are read with no batch axis" if None in found.values() else None
            axes |= {name: axis for name, axis in found.items() if axis is not None and not fault}
        if fault:
            refused |= dict.fromkeys(held.values(), fault)
        else:
            lookups |= held
    rows = {tensor: source.tensors[tensor].shape[0] for tensor in lookups.values()}
    return Survey(lookups, refused, axes, id_ranges(tracer, rows))
