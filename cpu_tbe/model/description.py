"""What a model says of itself: the columns that it takes, the outputs that it gives, and what computes them."""

from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias

import msgspec

from cpu_tbe.embedding.table import Table
from cpu_tbe.graph.definition import FOREIGN
from cpu_tbe.graph.network import Network
from cpu_tbe.graph.tracing.trace import values_per_step
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import build_head, onnx_graph
from cpu_tbe.model.item_vectors import VectorsInfo
from cpu_tbe.model.requests import given_to_head
from cpu_tbe.snapshot.config import FeatureConfig, IdKind

ColumnType: TypeAlias = Literal["number", "double", "integer", "text", "hex text", "text or integer"]

_TYPES: dict[IdKind, ColumnType] = {
    "row": "integer",
    "int": "integer",
    "integer": "integer",
    "hex": "hex text",
    "hash": "text or integer",
    "bucket": "number",
    "number": "number",
    "double": "double",
}


class ColumnInfo(msgspec.Struct, frozen=True, kw_only=True):
    type: ColumnType
    list: bool  # whether it takes several values
    length: int | None = None  # of a list: exactly, unless `pad` or `keep` is given
    shortest: int | None = None  # of a list whose length may vary
    longest: int | None = None
    pad: str | None = None
    keep: str | None = None
    padding: int | None = None
    separator: str | None = None
    optional: bool = False  # whether it may be left out altogether
    missing: float | Literal["error"] = "error"  # the number, or the row, that a null stands for; -1 is no row
    unknown: int | Literal["error", "skip"] | None = None  # likewise for a value outside its vocabulary or its keys


class OutputInfo(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]  # -1 is the batch
    type: str = "float32"  # or float64, int64 or bool


class Description(msgspec.Struct, frozen=True):
    columns: dict[str, ColumnInfo]
    outputs: dict[str, OutputInfo]
    engine: Literal["native", "onnxruntime"] | None  # of the head
    engine_reason: str | None
    int8_layers: tuple[str, ...]  # by their weights
    vectors: dict[str, VectorsInfo] = {}  # by table
    int16_layers: tuple[str, ...] = ()


def _feature_column(config: FeatureConfig, has_texts: bool) -> ColumnInfo:
    is_list = config.is_bag or config.length != 1
    return ColumnInfo(
        type=_TYPES.get(config.ids, "text" if has_texts else "integer"),
        list=is_list,
        length=config.length if is_list else None,
        pad=config.pad,
        keep=config.keep,
        padding=config.padding,
        separator=config.separator,
        optional=config.optional,
        missing="error" if config.missing is None else config.missing,
        unknown=None if config.ids in _TYPES else config.unknown,
    )


def network_of(definition: Definition, dims: Mapping[str, int]) -> Network | None:
    """Enough of one to describe a model and its plans, without its tables or onnxruntime. `dims` go by table."""
    if (head := definition.head) is None:
        return None
    inputs, sources = given_to_head(definition, dims)
    return Network((onnx_graph.outline if head.kind == onnx_graph.KIND else build_head)(head, inputs), sources)


def describe(definition: Definition, network: Network | None, tables: Iterable[Table]) -> Description:
    key_types = {table.name: table.key_type for table in tables}
    inputs, head, columns = definition.inputs, definition.head, {}
    for number, name in enumerate(inputs.dense_columns):
        assert inputs.dense
        missing: float | Literal["error"] = (
            "error" if inputs.dense.missing is None else inputs.dense.of("missing", number)
        )
        columns[name] = ColumnInfo(type="number", list=False, optional=inputs.dense.optional, missing=missing)
    for name, config in inputs.features.items():
        vocabulary = definition.vocabularies.get(name)
        has_texts = (key_types.get(config.table) if vocabulary is None else vocabulary.keys.type) == "text"
        columns.setdefault(config.column or name, _feature_column(config, has_texts))
        if config.weights:
            columns.setdefault(
                config.weights,
                ColumnInfo(type="number", list=True, separator=config.separator, optional=config.optional),
            )
    if head is None or network is None:
        return Description(columns, {}, None, None, ())
    for input in network.graph.inputs:
        for low, high in (network.lengths[size] for size in input.shape if isinstance(size, str)):
            name, step = inputs.columns_of(str(input.feature))[0], values_per_step(input)
            columns[name] = msgspec.structs.replace(columns[name], shortest=low * step, longest=high * step)
    outputs = {
        name: OutputInfo((-1,) if width == 1 else (-1, width), network.dtypes[name].name)
        for name, width in network.widths.items()
    }
    reasons = dict.fromkeys(node.attributes["reason"] for node in network.graph.nodes if node.op == FOREIGN)
    reason = "; ".join(reasons) or "the compiler has every operator that it uses"
    return Description(
        columns, outputs, "onnxruntime" if reasons else "native", reason, head.int8_layers, {}, network.graph.int16
    )
