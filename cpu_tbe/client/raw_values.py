"""Raw values as a body that the server reads just as `Model` reads the values themselves."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from cpu_tbe.client import wire
from cpu_tbe.errors import BadId, BadValue, InvalidInput, shown
from cpu_tbe.inputs.cells import rounded_value
from cpu_tbe.inputs.columns import Column, RawColumns, as_column, as_list, checked_column
from cpu_tbe.inputs.python_values import PACKING_ERRORS, pack, why_unpackable

Status = dict[str, Any]
# In an array, on average. For fewer, Arrow's work on each column outweighs JSON's on each value.
_ARROW_FROM_VALUES = 32


class RawRequest:
    """One call's body. The model's `status` is fetched only if the values need it, as a data frame's may."""

    def __init__(self, status: Callable[[], Status]) -> None:
        self._ask = status
        self._answer: Status = {}

    def _status(self) -> Status:
        self._answer = self._answer or self._ask()
        return self._answer

    def named(self, raw: RawColumns) -> dict[str, dict[str, Any]]:
        """The features whose columns are given, and that have embeddings."""
        given, features = (*raw.names, *raw.context), self._status()["features"]
        return {name: feature for name, feature in features.items() if feature["column"] in given and feature["table"]}

    def body(
        self, raw: RawColumns, with_dense: bool, options: Mapping[str, Any], known: Collection[str]
    ) -> tuple[bytes, Mapping[str, str]]:
        """In the quickest form, and its headers. `known` are columns that the model is known to read."""
        names = list(raw.names)
        if raw.records is not None:
            return self._json(raw, "instances", raw.records, options), wire.JSON
        if raw.is_frame and not set(names).issubset(known):
            names = self._used(raw, with_dense)  # it may have further columns, which the server would refuse
        if stream := _as_arrow(raw, names):
            text = self._json(raw, None, None, options) if raw.context or options else b""
            return b"".join([text, b" " * (-len(text) % 8), *stream]), wire.ARROW
        rows, columns = raw.columns(names, checked_column)
        lists = {name: _as_list(name, column) for name, column in columns.items()}
        if lists and rows:
            return self._json(raw, "inputs", lists, options), wire.JSON
        return self._json(raw, "instances", [{}] * rows, options), wire.JSON

    def rows(self, feature: str, raw_values: Column) -> bytes:
        values = as_list(feature, as_column(feature, raw_values))
        try:
            return wire.encode_json({"feature": feature, "values": values})
        except InvalidInput:
            column = self._status()["features"].get(feature, {}).get("column", feature)
            values = [self._cell(value, column, f"row {row}", takes_bytes=False) for row, value in enumerate(values)]
            return wire.encode_json({"feature": feature, "values": values})

    def _used(self, raw: RawColumns, with_dense: bool) -> list[str]:
        given, status = (*raw.names, *raw.context), self._status()
        features = [f for f in status["features"].values() if f["column"] in given and (with_dense or f["table"])]
        used = {feature[part] for feature in features for part in ("column", "weights")} - {None}
        used.update(status["dense_columns"] if with_dense else ())
        return [name for name in raw.names if name in used]

    def _json(self, raw: RawColumns, field: str | None, values: Any, options: Mapping[str, Any]) -> bytes:
        def encode(values: Any, context: Mapping[str, Any]) -> bytes:
            return wire.encode_request(({field: values} if field else {}) | {"context": context, **options})

        try:
            return encode(values, raw.context)
        except InvalidInput:  # value by value, to name the one at fault
            if field == "inputs":
                values = {
                    name: [self._cell(value, name, f"row {row}") for row, value in enumerate(column)]
                    for name, column in values.items()
                }
            elif field:
                values = [self._record(record, f"row {row}") for row, record in enumerate(values)]
            return encode(values, self._record(raw.context, "in the context"))

    def _record(self, record: Mapping[str, Any], place: str) -> dict[str, Any]:
        return {column: self._cell(value, column, place) for column, value in record.items()}

    def _cell(self, cell: Any, column: str, place: str, takes_bytes: bool = True) -> Any:
        where = f"column {shown(column)}, {place}"

        def sendable(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(sendable, value))
            if isinstance(value, msgspec.msgpack.Ext):
                value = rounded_value(value)
                features = self._status()["features"].values()
                if any(f["column"] == column and f["ids"] not in ("bucket", "number", "double") for f in features):
                    raise BadId(f"{where}: {value} is not an exact integer, as its float type rounds at this size")
            if isinstance(value, float) and not math.isfinite(value):
                raise BadValue(f"{where}: {value} is not finite; None stands for a missing value")
            if not isinstance(value, bytes):
                return value
            try:
                return value.decode()
            except UnicodeError:
                if takes_bytes:
                    return {"b64": msgspec.to_builtins(value)}
                raise InvalidInput(f"{where}: {shown(value)} is not UTF-8, so JSON cannot carry it") from None

        try:
            return sendable(msgspec.msgpack.decode(pack(cell)))
        except PACKING_ERRORS as error:
            raise InvalidInput(f"{where}: {why_unpackable(cell, error)}") from None


def _as_arrow(raw: RawColumns, names: list[str]) -> list[Any] | None:
    """The pieces of a stream, where that is the faster form."""
    if not names or (not raw.is_frame and all(type(column) is list for column in raw.plain_columns(tuple(names)))):
        return None
    from cpu_tbe.client import arrow_body  # lists alone should not pay for importing Arrow

    if stream := arrow_body.table_stream(raw.data, names):
        return stream
    columns = raw.columns(names, checked_column)[1]
    return arrow_body.arrow_stream(columns) if _suits_arrow(columns.values()) else None


def _suits_arrow(columns: Collection[Any]) -> bool:
    """Arrays cost next to nothing as Arrow, and lists about twice what they do as JSON."""
    arrays = [column for column in columns if not isinstance(column, list | tuple)]
    if not arrays or 2 * len(arrays) < len(columns):
        return False
    if not all(type(column) is np.ndarray for column in arrays):  # those reach JSON only by way of Arrow
        return len(arrays[0]) > 0
    return sum([column.size for column in arrays]) >= _ARROW_FROM_VALUES * len(arrays)


def _as_list(name: str, column: Any) -> Sequence[Any]:
    """A narrow float can be too large to be an exact id, which only `as_list` marks."""
    if type(column) is list:
        return column
    if type(column) is np.ndarray and (
        column.dtype.kind in "iubU" or column.dtype == "f8" or (column.dtype == "f4" and (abs(column) < 2**24).all())
    ):
        return list(column.tolist())
    return as_list(name, as_column(name, column))
