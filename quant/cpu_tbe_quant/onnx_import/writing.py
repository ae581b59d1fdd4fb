"""Some of a model's nodes, written for one of the two engines: as an ONNX model, or as the compiler's nodes."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TensorProto, ValueInfoProto, helper

from cpu_tbe.graph.definition import Body, Node
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.onnx_import.source import NewNodes, Source, reads

_IR_VERSION = 8  # which every onnxruntime that we support reads
# The inputs of a recurrent layer that have a batch axis, and the pads that add one row to each.
_RECURRENT_PADS = {0: [0, 0, 0, 0, 1, 0], 4: [0, 1], 5: [0, 0, 0, 0, 1, 0], 6: [0, 0, 0, 0, 1, 0]}


def declared(name: str, dtype: np.dtype[np.generic], shape: Sequence[int | str] | None = None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _for_any_batch(source: Source, node: NodeProto) -> NewNodes:
    """A recurrent layer that adds a row of zeros to an empty batch, on which onnxruntime would end the process.

    A model makes one by picking the samples that have a history, when none has.
    """
    add = (nodes := NewNodes(source)).add
    size = add("Gather", add("Shape", node.input[0]), [1])
    extra, layer = add("Cast", add("Equal", size, [0]), to=TensorProto.INT64), NodeProto()
    layer.CopyFrom(node)
    for number, pads in _RECURRENT_PADS.items():
        if number < len(node.input) and node.input[number]:
            layer.input[number] = add("Pad", node.input[number], add("Mul", extra, pads))
    layer.output[:] = [name and source.fresh(name) for name in node.output]
    nodes.append(layer)
    for number, name in enumerate(node.output):
        if name:
            add("Slice", layer.output[number], [0], size, [1 if number else 2], output=name)
    return nodes


def onnx_model(
    source: Source,
    nodes: Sequence[NodeProto],
    inputs: Sequence[ValueInfoProto],
    outputs: Iterable[str],
    external: Mapping[str, Array] = {},
) -> tuple[bytes, list[str]]:
    """The model, and the names that it gives the outputs. The session must be handed the `external` tensors."""
    if any(node.op_type in ("NonZero", "Compress") for node in nodes) and source.opsets[""] >= 11:
        nodes = [new for x in nodes for new in (_for_any_batch(source, x) if x.op_type in ("GRU", "LSTM") else [x])]
    ends, given = NewNodes(source), {*external, *(value.name for value in inputs)}
    names = [ends.add("Identity", value, output=source.fresh("output")) for value in outputs]
    inside = dict.fromkeys(x for node in (*nodes, *ends) for x in reads(node) if x in source.tensors and x not in given)
    tensors = [onnx.numpy_helper.from_array(source.array(name), name) for name in inside]
    for name, values in external.items():
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensors.append(TensorProto(name=name, dims=values.shape, data_type=kind, data_location=TensorProto.EXTERNAL))
        tensors[-1].external_data.add(key="location", value="none")
    graph = helper.make_graph([*nodes, *ends], "model", inputs, [ValueInfoProto(name=name) for name in names], tensors)
    opsets = [helper.make_opsetid(domain, version) for domain, version in source.opsets.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString(), names


def native_node(source: Source, node: NodeProto) -> Node:
    inputs, attributes, bodies = list(node.input), {}, {}
    for each in node.attribute:
        if each.type == AttributeProto.GRAPH:
            ends = ([value.name for value in side] for side in (each.g.input, each.g.output))
            bodies[each.name] = Body(next(ends), next(ends), [native_node(source, inner) for inner in each.g.node])
        elif each.type == AttributeProto.TENSOR:
            inputs.append(source.constant(onnx.numpy_helper.to_array(each.t)))
        elif each.type == AttributeProto.STRING:
            attributes[each.name] = each.s.decode(errors="replace")
        elif each.type == AttributeProto.STRINGS:
            attributes[each.name] = [text.decode(errors="replace") for text in each.strings]
        elif each.type in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS):
            attributes[each.name] = helper.get_attribute_value(each)
    op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return Node(op, inputs, list(node.output), attributes, bodies)
