"""A model's inputs as columns, and the nodes that put those together again."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from cpu_tbe.errors import ConfigError, check_name, shown, unknown
from cpu_tbe.graph.definition import OWN_ROW, Input
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.onnx_import.bags import Bag
from cpu_tbe_quant.onnx_import.id_ranges import Range, Ranges
from cpu_tbe_quant.onnx_import.signature import Samples, Signature
from cpu_tbe_quant.onnx_import.source import NewNodes, Source, code_of, needed, reads

Kind = Literal["int", "float", "double", "dense"]
_DTYPES = {"int": np.int64, "float": np.float32, "double": np.float64, "dense": np.float32}


@dataclass(frozen=True)
class Column:
    name: str
    input: str
    shape: tuple[int | str, ...]
    part: slice | None = None  # of the input's last axis
    kind: Kind = "int"
    ranges: Sequence[Sequence[Range]] = ()  # for each of its values, at the usual lengths
    limits: tuple[int, ...] = ()  # as in a graph's `Input`

    @property
    def length(self) -> int | None:
        sizes = [size for size in self.shape if isinstance(size, int)]
        return math.prod(sizes) if len(sizes) == len(self.shape) else None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_DTYPES[self.kind])

    def of(self, samples: Samples) -> Array:
        """A view of its values."""
        return samples[self.input] if self.part is None else samples[self.input][..., self.part]


def kind_of(dtype: np.dtype[Any]) -> Kind:
    return "int" if dtype.kind != "f" else "double" if dtype == np.float64 else "float"


def whole_columns(signature: Signature) -> list[Column]:
    return [
        Column(name, name, input.shape, kind=kind_of(input.dtype))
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
    step = [size if isinstance(size, int) else 1 for size in signature.inputs[column.input].shape]
    places = np.broadcast_to(np.arange(math.prod(step)).reshape(step), signature.shape(column.input))
    positions = column.of({column.input: places}).ravel().tolist()
    return replace(column, ranges=[ranges.get((column.input, position), []) for position in positions])


def names_read(source: Source, bags: Collection[Bag]) -> set[str]:
    """What the outputs need, apart from the bags."""
    nodes = needed(source.nodes, source.outputs.values(), [bag.value for bag in bags])
    return {*(name for node in nodes for name in reads(node)), *source.outputs.values()}


class Wiring:
    """A graph from the columns and the pooled features to the outputs.

    `bags` go by their features, and `dense` has the dense columns in order. With `exact`, a row is refused for a value
    that its input's type cannot hold, and the maximum of a bag is spelled out.
    """

    def __init__(
        self,
        source: Source,
        signature: Signature,
        columns: Sequence[Column],
        bags: Mapping[str, Bag],
        dense: Sequence[str] = (),
        exact: bool = False,
    ) -> None:
        self._source, self._signature, self._dense, self._exact = source, signature, dense, exact
        self.inputs, self.nodes, read = list[Input](), NewNodes(source), names_read(source, bags.values())
        self._add = self.nodes.add
        for feature, bag in bags.items():
            if bag.pooling == "max" and exact:
                self._largest_rows(feature, bag)
                continue
            self.inputs.append(Input(source.fresh(f"pooled {feature}"), "pooled", feature, [math.prod(bag.shape)]))
            self._add("Reshape", self.inputs[-1].name, [-1, *bag.shape], output=bag.value)
        for name in filter(read.__contains__, signature.inputs):
            own = [column for column in columns if column.input == name]
            self._move_batch(name, self._joined(name, own) if own else self._stand_in(name))
        self.nodes += needed(source.nodes, source.outputs.values(), [bag.value for bag in bags.values()])

    def _largest_rows(self, feature: str, bag: Bag) -> None:
        add, ids, nothing = self._add, self._source.fresh(f"column {feature}"), np.float32("-inf")
        self.inputs.append(Input(ids, "int", feature, [f"length of {feature}"], may_be_empty=True))
        is_absent = add("Or", *(add("Equal", ids, x) for x in (-1, -1 if bag.padding is None else bag.padding)))
        rows = add("Cast", add("Gather", bag.tensor, ids), to=code_of(np.dtype(np.float32)))
        rows = add("Where", add("Reshape", is_absent, [0, 0, 1]), nothing, rows)
        axes = [[1]] * (self._source.opsets[""] >= 18)
        top = add("ReduceMax", rows, *axes, keepdims=0, axes=None if axes else [1])
        add("Where", add("Equal", top, nothing), np.float32(0), top, output=bag.value)

    def _move_batch(self, name: str, value: str) -> None:
        input = self._signature.inputs[name]
        if not (axis := input.batch_axis):
            self._add(OWN_ROW if axis is None else "Identity", value, output=name)
        else:
            order = list(range(1, len(input.shape) + 1))
            self._add("Transpose", value, output=name, perm=[*order[:axis], 0, *order[axis:]])

    def _stand_in(self, name: str) -> str:
        """For a bag's input, from which the rest of the graph only takes the batch size."""
        count = self._add("Gather", self._add("Shape", self.inputs[0].name), [0])
        count = self._add("Add", count, [int(self._signature.offsets.get(name, False))])
        zeros = self._add(
            "ConstantOfShape", self._add("Concat", count, np.array(self._signature.shape(name), np.int64), axis=0)
        )
        return self._add("Cast", zeros, to=code_of(self._signature.inputs[name].dtype))

    def _joined(self, name: str, columns: Sequence[Column]) -> str:
        wanted, parts = self._signature.inputs[name], []
        for column in columns:
            feature = self._dense.index(column.name) if column.kind == "dense" else column.name
            value = self._source.fresh(f"column {column.name}")
            self.inputs.append(Input(value, column.kind, feature, list(column.shape), column.limits))
            if column.dtype != wanted.dtype:
                is_checked = self._exact and wanted.dtype.kind != "b"
                value = self._add("Cast", value, to=code_of(wanted.dtype), exact=1 if is_checked else None)
            parts.append(value)
        return self._add("Concat", *parts, axis=len(wanted.shape)) if parts[1:] else parts[0]
