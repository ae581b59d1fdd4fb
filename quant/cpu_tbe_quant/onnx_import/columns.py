"""A model's inputs as columns, and the nodes that put those together again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from onnx import NodeProto, helper

from cpu_tbe.errors import ConfigError, check_name, shown, unknown
from cpu_tbe.graph.definition import Input
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.onnx_import.bags import Bag
from cpu_tbe_quant.onnx_import.dataflow import SHAPE_OPERATORS
from cpu_tbe_quant.onnx_import.id_ranges import Range, Ranges
from cpu_tbe_quant.onnx_import.signature import Samples, Signature
from cpu_tbe_quant.onnx_import.source import Source, attribute, needed, reads


@dataclass(frozen=True)
class Column:
    name: str
    input: str
    shape: tuple[int | str, ...]
    part: slice | None = None  # of the input's last axis
    kind: Literal["int", "float", "dense"] = "int"
    ranges: Sequence[Sequence[Range]] = ()  # for each of its values, at the usual lengths
    limits: tuple[int, ...] = ()  # as in a graph's `Input`

    @property
    def length(self) -> int | None:
        sizes = [size for size in self.shape if isinstance(size, int)]
        return math.prod(sizes) if len(sizes) == len(self.shape) else None

    def of(self, samples: Samples) -> Array:
        """A view of its values."""
        return samples[self.input] if self.part is None else samples[self.input][..., self.part]


def whole_columns(signature: Signature) -> list[Column]:
    return [
        Column(name, name, input.shape, kind="float" if input.dtype.kind == "f" else "int")
        for name, input in signature.inputs.items()
        if name not in signature.offsets
    ]


def splits(signature: Signature, config: ModelConfig) -> dict[str, list[str]]:
    """`[inputs]`; and `[dense]` too, where its columns fit just one input and are not otherwise known."""
    found = dict(config.inputs)
    for name in found:
        if name not in signature.inputs or name in signature.offsets:
            raise ConfigError(f"inputs: {unknown('input', name, signature.inputs)}")
    known = {*signature.inputs, *(column for columns in found.values() for column in columns)}
    if config.dense and known.isdisjoint(config.dense.columns):
        shape, inputs = (len(config.dense.columns),), signature.inputs.items()
        fitting = [name for name, x in inputs if x.dtype.kind == "f" and x.shape == shape and name not in found]
        found |= {fitting[0]: config.dense.columns} if len(fitting) == 1 else {}
    return found


def _widths(names: Sequence[str], shape: Sequence[int | str], config: ModelConfig) -> list[int]:
    return [(len(shape) == 1 and config.given(name).get("length")) or 1 for name in names]


def configured_lengths(signature: Signature, config: ModelConfig) -> dict[str, int | str]:
    """The lengths that the model would let vary, but the config fixes."""
    sizes: dict[str, int | str] = {}
    parts = splits(signature, config)
    for name, input in signature.inputs.items():
        if name in parts and input.shape and isinstance(input.shape[-1], str) and not input.offsets:
            sizes[input.shape[-1]] = sum(_widths(parts[name], input.shape, config))
        elif (length := config.given(name).get("length")) and not input.offsets:
            step = math.prod(size for size in input.shape if isinstance(size, int))
            sizes |= {size: max(1, length // step) for size in input.shape if isinstance(size, str)}
    return sizes


def split_columns(signature: Signature, config: ModelConfig) -> list[Column]:
    parts, columns = splits(signature, config), []
    for whole in whole_columns(signature):
        if (names := parts.get(whole.name)) is None:
            columns.append(whole)
            continue
        edges = np.cumsum([0, *_widths(names, whole.shape, config)]).tolist()
        if whole.shape[-1:] != (edges[-1],):
            raise ConfigError(
                f"inputs.{whole.name} names {edges[-1]} values, but a sample of it has shape {list(whole.shape)}"
            )
        columns += [
            replace(
                whole, name=check_name("column", name), shape=(*whole.shape[:-1], stop - start), part=slice(start, stop)
            )
            for name, start, stop in zip(names, edges, edges[1:], strict=False)
        ]
    names = [column.name for column in columns]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"inputs: two columns are named {shown(twice[0])}")
    return columns


def with_ranges(column: Column, signature: Signature, ranges: Ranges) -> Column:
    shape = signature.shape(column.input)
    positions = column.of({column.input: np.arange(math.prod(shape)).reshape(shape)}).ravel().tolist()
    return replace(column, ranges=[ranges.get(column.input, {}).get(position, []) for position in positions])


def _reads_only_batch_size(source: Source, nodes: Sequence[NodeProto], shape: NodeProto, axis: int | None) -> bool:
    if shape.op_type != "Shape" or axis is None:
        return False
    if attribute(shape, "start") is not None or attribute(shape, "end") is not None:
        return (attribute(shape, "start", 0), attribute(shape, "end")) == (axis, axis + 1)
    return all(
        node.op_type == "Gather"
        and node.input[1] in source.tensors
        and source.array(node.input[1]).tolist() in (axis, [axis])
        for node in nodes
        if shape.output[0] in reads(node)
    )


def only_sizes_are_read(source: Source, signature: Signature, nodes: Sequence[NodeProto], name: str) -> bool:
    """Whether any tensor of the right batch size could stand in for an input."""
    input, readers = signature.inputs[name], [node for node in nodes if name in reads(node)]
    if name in source.outputs.values() or (input.offsets and readers):
        return False
    if all(isinstance(size, int) for size in input.shape):
        return all(node.op_type in SHAPE_OPERATORS for node in readers)
    return all(_reads_only_batch_size(source, nodes, node, input.batch_axis) for node in readers)


@dataclass(frozen=True)
class Wiring:
    """A graph from the columns and the pooled features to the outputs."""

    inputs: list[Input]
    dtypes: dict[str, np.dtype[np.generic]]  # by input
    nodes: list[NodeProto]


class _Wirer:
    def __init__(self, source: Source, signature: Signature) -> None:
        self._source, self._signature = source, signature
        self.wiring = Wiring([], {}, [])

    def _add(self, op: str, *inputs: str | list[int], output: str = "", **attributes: object) -> str:
        names = [x if isinstance(x, str) else self._source.constant(np.array(x, np.int64)) for x in inputs]
        self.wiring.nodes.append(helper.make_node(op, names, [output or self._source.fresh(op)], **attributes))
        return str(self.wiring.nodes[-1].output[0])

    def _declare(self, input: Input, dtype: np.dtype[np.generic]) -> str:
        self.wiring.inputs.append(input)
        self.wiring.dtypes[input.name] = dtype
        return input.name

    def _batch_moved(self, name: str, value: str) -> None:
        input = self._signature.inputs[name]
        if input.batch_axis is None:
            self._add(
                "Gather", value, self._source.constant(np.array(0)), output=name
            )  # a trace is of the first sample
        else:
            order = list(range(1, len(input.shape) + 1))
            self._add("Transpose", value, output=name, perm=[*order[: input.batch_axis], 0, *order[input.batch_axis :]])

    def pooled(self, feature: str, bag: Bag) -> None:
        input = Input(self._source.fresh(f"pooled {feature}"), "pooled", feature, [math.prod(bag.shape)])
        self._add("Reshape", self._declare(input, np.dtype(np.float32)), [-1, *bag.shape], output=bag.value)

    def stand_in(self, name: str) -> None:
        """For a bag's input, from which the rest of the graph only takes the batch size."""
        count = self._add("Gather", self._add("Shape", self.wiring.inputs[0].name), [0])
        count = self._add("Add", count, [int(self._signature.offsets.get(name, False))])
        shape = self._add("Concat", count, list(self._signature.shape(name)), axis=0)
        self._batch_moved(name, self._add("ConstantOfShape", shape))

    def joined(self, name: str, columns: Sequence[Column], dense: Sequence[str]) -> None:
        wanted, parts = self._signature.inputs[name], []
        for column in columns:
            is_right = (column.kind == "int") == (wanted.dtype.kind != "f") and wanted.dtype.kind != "b"
            is_all = is_right and column.part is None and wanted.batch_axis == 0
            feature = dense.index(column.name) if column.kind == "dense" else column.name
            value = name if is_all else self._source.fresh(column.name)
            dtype = wanted.dtype if is_right else np.dtype(np.int64 if column.kind == "int" else np.float32)
            self._declare(Input(value, column.kind, feature, list(column.shape), column.limits), dtype)
            if is_all:
                return
            parts.append(
                value if is_right else self._add("Cast", value, to=helper.np_dtype_to_tensor_dtype(wanted.dtype))
            )
        self._batch_moved(name, self._add("Concat", *parts, axis=len(wanted.shape)) if parts[1:] else parts[0])


def inputs_read(source: Source, signature: Signature, bags: Sequence[Bag]) -> tuple[list[str], list[str]]:
    """The inputs that are read apart from the bags; and those of the bags that then need only a stand-in."""
    nodes = needed(source.nodes, source.outputs.values(), [bag.value for bag in bags])
    read = {*(name for node in nodes for name in reads(node)), *source.outputs.values()}
    of_bags = {name for bag in bags for name in (bag.ids, bag.weights, signature.inputs[bag.ids].offsets)}
    names = [name for name in signature.inputs if name in read]
    unread = [name for name in names if name in of_bags and only_sizes_are_read(source, signature, nodes, name)]
    return [name for name in names if name not in unread], unread


def wire(
    source: Source, signature: Signature, columns: Sequence[Column], bags: Mapping[str, Bag], dense: Sequence[str] = ()
) -> Wiring:
    """`bags` go by their features, and `dense` has the dense columns in order."""
    wirer, (read, stand_ins) = _Wirer(source, signature), inputs_read(source, signature, list(bags.values()))
    for feature, bag in bags.items():
        wirer.pooled(feature, bag)
    for name in stand_ins:
        wirer.stand_in(name)
    for name in read:
        wirer.joined(name, [column for column in columns if column.input == name], dense)
    wirer.wiring.nodes.extend(needed(source.nodes, source.outputs.values(), [bag.value for bag in bags.values()]))
    return wirer.wiring
