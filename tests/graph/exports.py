"""ONNX models as graphs, with none of the importer's work between."""

import math
import os

import numpy as np
import onnx

import cpu_tbe
from cpu_tbe.graph.definition import TABLE, Body, Graph, Input, Node, Output
from cpu_tbe.graph.ir.interpreter import Interpreter
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads.imported import Imported, imported_head
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig

THOROUGH = bool(os.environ.get("CPU_TBE_TEST_THOROUGH"))  # also run the cases that take minutes
_IDS = {"float": "number", "double": "double", "bool": "integer", "int": "integer"}


def kind_of(x):
    return {"f4": "float", "f8": "double", "b1": "bool"}.get(x.dtype.str[1:], "int")


def nodes_of(graph, tensors):
    """Adds the constants to `tensors`."""
    tensors |= {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    nodes = []
    for proto in graph.node:
        node = Node(proto.op_type, list(proto.input), list(proto.output), {}, {})
        for each in proto.attribute:
            value = onnx.helper.get_attribute_value(each)
            if node.op == "Constant" or each.type == each.TENSOR:
                name = node.outputs[0] + "#value" * (node.op != "Constant")
                is_tensor, dtype = each.type == each.TENSOR, "f4" if "float" in each.name else "i8"
                tensors[name] = onnx.numpy_helper.to_array(value) if is_tensor else np.array(value, dtype)
                node.inputs.append(name)
            elif each.type == each.GRAPH:
                ends = ([x.name for x in side] for side in (value.input, value.output))
                node.bodies[each.name] = Body(*ends, nodes_of(value, tensors))
            elif each.type == each.STRINGS:
                node.attributes[each.name] = [text.decode() for text in value]
            else:
                node.attributes[each.name] = value.decode() if each.type == each.STRING else value
        nodes += [node] * (node.op != "Constant")
    return nodes


def graph_of(model, example, tables=()):
    """The graph, its tensors and its tables, which are those of the tensors that `tables` names."""
    tensors, inputs, lengths = {}, [], {}
    nodes = nodes_of(model.graph, tensors)
    rows = {name: tensors.pop(name) for name in tables}
    for value in model.graph.input:
        x = np.asarray(example[value.name])
        batch, *shape = (size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim)
        inputs.append(Input(value.name, kind_of(x), value.name, shape))
        lengths |= {size: n for size, n in zip(shape, x.shape[1:], strict=True) if isinstance(size, str)}
    stored = {each.name for each in model.graph.initializer} - rows.keys()
    graph = Graph(
        inputs=inputs,
        nodes=[Node(TABLE, [], [name], {"table": name, "shape": list(x.shape)}) for name, x in rows.items()] + nodes,
        outputs={value.name: Output(value.name) for value in model.graph.output},
        weights=sorted(name for name in stored if tensors[name].dtype == np.float32 and tensors[name].size > 1),
        lengths=lengths,
        opset=next(each.version for each in model.opset_import if not each.domain),
        batch=0 if isinstance(batch, str) else batch,
    )
    return graph, tensors, rows


def interpreted(traced, graph, tensors, tables, row):
    """Each output, for one row."""
    sizes = (pair for input in graph.inputs for pair in zip(input.shape, np.shape(row[input.name]), strict=True))
    return Interpreter(tensors | row, tables, dict(sizes)).run(traced.outputs.values())


def compiled(graph, tensors, tables):
    """A function from a batch, and perhaps a context, to each output. It runs in the kernels."""
    features = {}
    for input in graph.inputs:
        length = None if str in map(type, input.shape) else math.prod(input.shape)
        features[input.feature] = FeatureConfig(ids=_IDS[input.kind], pooling="none", length=length)
    definition = Definition(InputConfig(features=features), head=imported_head(graph, tensors, Imported(outputs={})))
    stored = [cpu_tbe.Table.from_float(name, x, "fp32") for name, x in (tables or {"unused": np.ones((1, 1))}).items()]
    model = cpu_tbe.Model(stored, definition, 1)

    def run(columns, context=None):
        batch = model.encode(columns, context, list(graph.outputs))
        return list(model.run(batch, list(graph.outputs), check=False).outputs.values())

    return run
