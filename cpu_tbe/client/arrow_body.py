"""Columns as an Arrow IPC stream, which a server reads just as `Model` reads the columns themselves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from cpu_tbe.inputs.columns import as_column

_types = pa.types
_OF_PYTHON = {str: pa.large_string(), int: pa.int64(), float: pa.float64()}
_NAMES = "null bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 string large_string binary large_binary"
_PLAIN = frozenset(pa.type_for_alias(name).id for name in _NAMES.split())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_END = b"\xff\xff\xff\xff\0\0\0\0"


def table_stream(data: Any, names: list[str]) -> list[Any] | None:
    """The pieces of an Arrow table or batch, if these columns of it can be sent as they are."""
    if not isinstance(data, pa.Table | pa.RecordBatch) or len(set(names)) < len(names):
        return None
    table = data if len(names) == data.num_columns else data.select(names)
    if not all(map(_is_plain, table.schema.types)):
        return None
    batches = table.combine_chunks().to_batches() if isinstance(table, pa.Table) else [table]
    return [table.schema.serialize(), *(batch.serialize() for batch in batches), _END]


def arrow_stream(columns: Mapping[str, Any]) -> list[Any] | None:
    """Its pieces; or None if some column has no Arrow type that holds just its values, and that a server takes."""
    arrays = []
    try:
        for name, column in columns.items():
            if (array := _as_array(name, column)) is None:
                return None
            arrays.append(array)
        batch = pa.RecordBatch.from_arrays(arrays, list(columns))
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError):  # JSON names the value at fault
        return None
    return [batch.schema.serialize(), batch.serialize(), _END]


def _as_array(name: str, column: Any) -> Any:
    if type(column) is np.ndarray and column.dtype.kind in "iufb" and column.dtype.isnative:
        if column.ndim == 1:
            return pa.array(column)
        if column.shape[1]:
            return pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1])
    if isinstance(column := as_column(name, column), list | tuple):
        kinds = set(map(type, column)) - {type(None)}
        kind = _OF_PYTHON.get(kinds.pop()) if len(kinds) == 1 else None
        return pa.array(column, kind) if kind else None
    if _types.is_dictionary(column.type):  # its dictionary may be far larger than these rows
        column = pa.DictionaryArray.from_arrays(column.indices, _without_views(column.dictionary)).dictionary_decode()
    column = _without_views(column)
    if isinstance(column.type, _LISTS) and column.type.value_type in _VIEWS:
        return column.cast(pa.large_list(_VIEWS[column.type.value_type]))
    return column if _is_plain(column.type) else None


def _is_plain(kind: Any) -> bool:
    return kind.id in _PLAIN or (isinstance(kind, _LISTS) and kind.value_type.id in _PLAIN)


def _without_views(values: Any) -> Any:
    """A few views can keep large buffers, all of which would be sent."""
    is_views = _types.is_string_view(values.type) or _types.is_binary_view(values.type)
    return values.cast(_VIEWS[values.type]) if is_views else values
