"""An ONNX model in one plain form: functions inlined, nodes in order, every name unique, 16-bit floats as float32."""

import graphlib
import itertools
import math
import re
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from cpu_tbe.errors import shown
from cpu_tbe.graph.passes.softmax import MASKED
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.stored_tensor import FLOAT_TYPES, StoredTensor
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.onnx_import.files import MAX_NESTING, read_graph, stored_tensor

MAX_NODES = 100_000  # with functions inlined
MAX_DENSE_VALUES = 1 << 29  # of all the tensors that are read whole
_SINGLES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)  # which are computed as float32
_TAKE_LAYERS, _LARGEST_MASK = ("MatMul", "Gemm"), 16_384
MADE_UP_NAME = re.compile(r"[0-9]+|(val_|const|scalar_tensor|convert_element|lifted_tensor|onnx::|/).*", re.IGNORECASE)


@dataclass
class Source:
    opsets: dict[str, int]  # by domain
    nodes: list[NodeProto] = field(default_factory=list)
    inputs: list[ValueInfoProto] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)  # our name for each -> its value
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    parameters: set[str] = field(default_factory=set)  # the tensors that training may have changed
    output_rows: int = 0  # the first size that its first output declares, if that is a number
    resolved: dict[str, str] = field(default_factory=dict)  # a name in the model as it came -> its name here
    names: set[str] = field(default_factory=set)
    _arrays: dict[str, Array] = field(default_factory=dict)
    _loaded: int = 0

    def fresh(self, wanted: str) -> str:
        """A name that nothing has yet."""
        others = (f"{wanted} #{number}" for number in itertools.count(len(self.names)))
        self.names.add(name := next(n for n in itertools.chain([wanted], others) if n not in self.names))
        return name

    def constant(self, values: Array, wanted: str = "constant") -> str:
        name = self.fresh(wanted)
        self.tensors[name] = StoredTensor(name, values.dtype.name, values.shape, values.nbytes, lambda: [values])
        return name

    def with_arrays(self, arrays: Mapping[str, Array]) -> "Source":
        return replace(self, _arrays=self._arrays | dict(arrays))

    def is_float(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name].dtype in FLOAT_TYPES

    def dtype(self, name: str) -> np.dtype[Any]:
        return computed_as(self.tensors[name].dtype)

    def array(self, name: str) -> Array:
        """All of a tensor."""
        if name not in self._arrays:
            tensor = self.tensors[name]
            self._loaded += math.prod(tensor.shape)
            if self._loaded > MAX_DENSE_VALUES:
                raise CheckpointError(
                    f"with {tensor}, the tensors that are not only looked up hold over {MAX_DENSE_VALUES:,} values"
                )
            values = tensor.values() if tensor.nbytes else np.empty(tensor.shape)
            self._arrays[name] = values.astype(self.dtype(name), copy=False)
        return self._arrays[name]


class NewNodes(list[NodeProto]):
    """Nodes that we write for a source. An input that is not a name becomes one of its constants."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def add(self, op: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._source.constant(np.asarray(x)) for x in inputs]
        self.append(helper.make_node(op, names, [output := output or self._source.fresh(op)], **attributes))
        return output


def computed_as(dtype: str) -> np.dtype[Any]:
    return np.dtype("float32" if dtype in ("float16", "bfloat16") else dtype)


def bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def code_of(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """With the nodes of their loops and branches."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from walk(body.node)


def reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its bodies read."""
    return (name for inner in walk([node]) for name in inner.input if name)


def needed(nodes: Sequence[NodeProto], values: Iterable[str], given: Iterable[str] = ()) -> list[NodeProto]:
    """The nodes that compute the values from those that are `given`, in order."""
    given, kept = set(given), []
    wanted = set(values) - given
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(name for name in reads(node) if name not in given)
            kept.append(node)
    return kept[::-1]


def attribute(node: NodeProto, name: str, default: object = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _inlined(model: ModelProto) -> ModelProto:
    """Counted first, as functions that each call the next twice would fill the memory."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    counted: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise CheckpointError(f"the model's loops, branches and functions nest over {MAX_NESTING} deep")
        total = 0
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in functions and key not in counted:
                counted[key] = count(functions[key].node, depth + 1)
            total += 1 + counted.get(key, 0) + sum(count(body.node, depth + 1) for body in bodies(node))
        return total

    if (total := count(model.graph.node, 0)) > MAX_NODES:
        raise CheckpointError(f"the model has {total:,} nodes; the limit is {MAX_NODES:,}")
    try:
        return onnx.inliner.inline_local_functions(model) if functions else model
    except Exception as error:  # raised in C++
        raise CheckpointError(f"the model's functions cannot be inlined: {error}") from None


def _check_text(message: ModelProto) -> None:
    """Protobuf gives bytes for a name that is not UTF-8."""
    for kind, value in message.ListFields():
        if kind.type in (kind.TYPE_STRING, kind.TYPE_MESSAGE) and kind.name not in ("doc_string", "metadata_props"):
            for item in [value] if isinstance(value, str | bytes) or hasattr(value, "ListFields") else value:
                if isinstance(item, bytes):
                    raise CheckpointError(f"the name {shown(item)} is not UTF-8")
                if not isinstance(item, str):
                    _check_text(item)


def _in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    before = {number: {makers[name] for name in reads(node) if name in makers} for number, node in enumerate(nodes)}
    if all(max(others, default=-1) < number for number, others in before.items()):
        return nodes
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        raise CheckpointError(f"the graph has a cycle through {shown(list(nodes[error.args[1][0]].output))}") from None


class _Reader:
    def __init__(self, source: Source, path: Path | None) -> None:
        self._source, self._path = source, path

    def define(self, name: str, scope: MutableMapping[str, str]) -> str:
        scope[name] = self._source.fresh(name)
        return scope[name]

    def add_tensor(self, proto: TensorProto, name: str, scope: MutableMapping[str, str]) -> str:
        name = self.define(name, scope)
        self._source.tensors[name] = stored_tensor(proto, name, self._path)
        return name

    def nodes(self, graph: GraphProto, scope: MutableMapping[str, str]) -> list[NodeProto]:
        if graph.sparse_initializer:
            raise CheckpointError("the model has sparse tensors, which are not read")
        given = {value.name for value in (*graph.input, *graph.initializer)}
        for name, count in Counter([*given, *(name for node in graph.node for name in node.output if name)]).items():
            if count > 1:
                raise CheckpointError(f"the graph defines {shown(name, 200)} twice")
        for proto in graph.initializer:
            self.add_tensor(proto, proto.name, scope)
        return [node for each in _in_order(graph.node) for node in self._node(each, scope)]

    def resolve(self, name: str, scope: Mapping[str, str]) -> str:
        if name not in scope:
            raise CheckpointError(f"the graph reads {shown(name, 200)}, which nothing defines")
        return scope[name]

    def _node(self, given: NodeProto, scope: MutableMapping[str, str]) -> list[NodeProto]:
        inputs = [name and self.resolve(name, scope) for name in given.input]
        domain = "" if given.domain == "ai.onnx" else given.domain
        if not any(given.output) or (not domain and self._folded(given, inputs, scope)):
            return []
        node = helper.make_node(given.op_type, inputs, [], domain=domain or None)
        if node.op_type == "CastLike" and inputs[1:] and self._source.is_float(inputs[1]):  # so that a table stays one
            node = helper.make_node("Cast", inputs[:1], [], to=code_of(self._source.dtype(inputs[1])))
        for original in given.attribute:
            node.attribute.append(original)
            copy = node.attribute[-1]
            if copy.name in ("to", "dtype", "stash_type") and copy.i in _SINGLES:
                copy.i = TensorProto.FLOAT
            elif copy.type == AttributeProto.GRAPH:
                copy.g.CopyFrom(self._body(original.g, scope))
            elif copy.type == AttributeProto.TENSOR:  # loaded here, so that onnxruntime is never sent to a file
                copy.t.CopyFrom(onnx.numpy_helper.from_array(self._source.array(self.add_tensor(copy.t, "value", {}))))
            elif copy.graphs or copy.tensors or copy.sparse_tensors or copy.HasField("sparse_tensor"):
                raise CheckpointError(f"attribute {shown(copy.name)} of a {shown(node.op_type)} has a type not read")
        node.output.extend(name and self.define(name, scope) for name in given.output)
        if node.op_type == "GatherND" and inputs[1:]:  # PyTorch's exporter gives it int32, which ONNX does not allow
            node.input[1] = self._source.fresh("positions")
            return [helper.make_node("Cast", inputs[1:2], node.input[1:], to=TensorProto.INT64), node]
        return [node]

    def _folded(self, node: NodeProto, inputs: Sequence[str], scope: MutableMapping[str, str]) -> bool:
        """Gives a node's output a meaning without the node, if it is a constant or another name for its input."""
        source, op, output = self._source, node.op_type, node.output[0]
        tensor = source.tensors.get(inputs[0]) if inputs else None
        if op == "Constant" and len(node.attribute) == 1:
            kind, value = node.attribute[0].name, helper.get_attribute_value(node.attribute[0])
            if kind == "value":
                self.add_tensor(value, output, scope)
            elif kind.startswith(("value_int", "value_float")):
                scope[output] = source.constant(np.array(value, np.int64 if "int" in kind else np.float32), output)
            else:
                raise CheckpointError(f"constant {shown(output)} is sparse or holds text, which is not read")
        elif tensor and op in ("Shape", "Size"):
            sizes = tensor.shape[attribute(node, "start") : attribute(node, "end")]
            scope[output] = source.constant(np.array(sizes if op == "Shape" else math.prod(sizes), np.int64), output)
        elif inputs and self._changes_nothing(node, tensor):
            scope[output] = inputs[0]
        else:
            return False
        return True

    def _changes_nothing(self, node: NodeProto, tensor: StoredTensor | None) -> bool:
        if tensor and node.op_type == "Transpose":
            return bool(attribute(node, "perm") == list(range(len(tensor.shape))))
        if tensor and node.op_type == "Cast":
            return computed_as(tensor.dtype) == np.float32 and attribute(node, "to") in _SINGLES
        return bool(node.op_type == "Identity")

    def _body(self, graph: GraphProto, outer: MutableMapping[str, str]) -> GraphProto:
        scope = ChainMap({}, outer)
        inputs = [_renamed(value, self.define(value.name, scope)) for value in graph.input]
        nodes, outputs = self.nodes(graph, scope), []
        for value in graph.output:  # a body may not hand on a value from outside it as it is
            outputs.append(_renamed(value, self._source.fresh("result")))
            nodes.append(helper.make_node("Identity", [self.resolve(value.name, scope)], [outputs[-1].name]))
        return helper.make_graph(nodes, "body", inputs, outputs)


def _renamed(value: ValueInfoProto, name: str) -> ValueInfoProto:
    copy = ValueInfoProto(name=name, type=value.type if value.HasField("type") else None)
    for kind in (copy.type.tensor_type, copy.type.sequence_type.elem_type.tensor_type):
        if kind.elem_type in _SINGLES:
            kind.elem_type = TensorProto.FLOAT
    return copy


def _output_names(graph: GraphProto) -> list[str]:
    """An exporter names an output that its user did not after a number, or after the operation that makes it."""
    made_up = [
        value.name.isdigit()
        or value.name.startswith(("onnx::", "/"))
        or {entry.key: entry.value for entry in value.metadata_props}.get("pkg.torch.onnx.original_node_name")
        == value.name
        or [entry.value for entry in value.metadata_props] == ["USER_OUTPUT"]
        for value in graph.output
    ]
    if made_up == [True]:
        return ["score"]
    return [f"output_{number}" if made_up[number] else value.name for number, value in enumerate(graph.output)]


def read_source(
    model: ModelProto, path: Path | None, names: Mapping[str, str] = {}, given: Mapping[str, StoredTensor] = {}
) -> Source:
    """`names` renames inputs. `given` are tensors that the graph reads but lacks; those with one key are one tensor."""
    _check_text(model := _inlined(model))
    source = Source({"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import})
    graph, reader, scope = model.graph, _Reader(source, path), source.resolved
    if "" not in source.opsets or not graph.output:
        raise CheckpointError("the model is cut short or empty: it lacks its operator set or its outputs")
    stored = {proto.name for proto in graph.initializer}
    for value in (value for value in graph.input if value.name not in stored):
        if (name := names.get(value.name, value.name)) in source.names:
            raise CheckpointError(f"the model has two inputs named {shown(name)}")
        if value.type.tensor_type.elem_type == TensorProto.STRING:
            raise CheckpointError(
                f"input {shown(name)} is text, which a graph cannot take here. Export the model without its lookup, so "
                "that this input is the row number, and list the texts in the order of their rows as its `vocabulary`, "
                "under [features] in a config; `unknown` there is the row for any other text"
            )
        scope[value.name] = reader.define(name, {})
        source.inputs.append(ValueInfoProto(name=name, type=value.type))
    by_key: dict[str, str] = {}
    for name, tensor in given.items():
        scope[name] = by_key.get(tensor.key) or reader.define(tensor.key, by_key)
        source.tensors[scope[name]] = replace(tensor, key=scope[name])
    source.nodes = reader.nodes(graph, scope)
    layers = {name for node in source.nodes if node.op_type in _TAKE_LAYERS for name in node.input}
    for name in filter(source.is_float, (scope[name] for name in (*stored, *given))):
        is_constant = math.prod(source.tensors[name].shape) <= 1 and MADE_UP_NAME.fullmatch(name)
        if not is_constant and (name in layers or not _is_mask(source.tensors[name])):
            source.parameters.add(name)
    source.output_rows = next((size.dim_value for size in graph.output[0].type.tensor_type.shape.dim), 0)
    for name, value in zip(_output_names(graph), graph.output, strict=True):
        source.outputs[name] = reader.resolve(value.name, scope)
    return source


def _is_mask(tensor: StoredTensor) -> bool:
    """Whether it says which positions see which: a square of zeros with ones, or with scores that rule a key out.

    The compiler must know a mask's values in order to skip work. An identity may be a layer that is yet to be trained.
    """
    *_, rows, columns = 0, 0, *tensor.shape
    if rows != columns or rows < 2 or math.prod(tensor.shape) != rows * columns or rows > _LARGEST_MASK:
        return False
    others = (values := tensor.values())[values != 0]
    are_ones = len(others) > rows and (others == 1).all()
    return 0 < len(others) < values.size and bool(are_ones or (others <= MASKED).all())


def open_source(path: Path) -> Source:
    try:
        return read_source(read_graph(path), path)
    except (TypeError, IndexError, AttributeError) as error:  # a node with the wrong inputs or attributes
        raise CheckpointError(f"{path} is not a valid ONNX model: {error!r}") from None
