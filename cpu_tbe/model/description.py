"""What a model says of itself: the columns that it takes, the outputs that it gives, and what computes them."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from cpu_tbe.embedding.table import Table
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import imported
from cpu_tbe.model.item_vectors import VectorsInfo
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


def output_types(definition: Definition, names: Iterable[str]) -> dict[str, np.dtype[Any]]:
    """`Model.output_types`, for the names of its outputs."""
    return dict.fromkeys(names, np.dtype(np.float32))


def describe(definition: Definition, widths: Mapping[str, int], tables: Iterable[Table]) -> Description:
    """`widths` is `Model.outputs`."""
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
    types = output_types(definition, widths)
    outputs = {
        name: OutputInfo((-1,) if width == 1 else (-1, width), types[name].name) for name, width in widths.items()
    }
    if head is None:
        return Description(columns, outputs, None, None, ())
    if head.kind == "onnx":
        return Description(columns, outputs, "onnxruntime", "the config names an ONNX file as the head", ())
    if head.kind == imported.KIND and (fallback := head.parsed(imported.Imported).onnxruntime):
        return Description(columns, outputs, "onnxruntime", fallback.reason, ())
    return Description(columns, outputs, "native", "the compiler has every operator that it uses", head.int8_layers)
