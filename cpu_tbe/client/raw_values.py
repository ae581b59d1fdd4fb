"""Raw values as JSON that the server reads just as `Model` reads the values themselves."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec

from cpu_tbe.client.wire import encode_json
from cpu_tbe.errors import BadId, BadValue, InvalidInput, shown
from cpu_tbe.model.inputs.cells import rounded_value
from cpu_tbe.model.inputs.columns import Column, RawColumns, as_column, as_list
from cpu_tbe.model.inputs.python_values import PACKING_ERRORS, pack, why_unpackable


class RawRequest:
    """One call's body. The model's `status` is fetched only if the values need it, as a data frame's do."""

    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = cache(status)

    def named(self, raw: RawColumns) -> dict[str, dict[str, Any]]:
        """The features whose columns are given."""
        given = (*raw.names, *raw.context)
        return {name: feature for name, feature in self._status()["features"].items() if feature["column"] in given}

    def instances(self, raw: RawColumns, with_dense: bool) -> bytes:
        records = self._records(raw, with_dense) if raw.records is None else raw.records
        try:
            return encode_json({"instances": records, "context": raw.context})
        except InvalidInput:  # value by value, to name the one at fault
            records = [self._record(record, f"row {row}") for row, record in enumerate(records)]
            return encode_json({"instances": records, "context": self._record(raw.context, "in the context")})

    def rows(self, feature: str, raw_values: Column) -> bytes:
        values = as_list(feature, as_column(feature, raw_values))
        try:
            return encode_json({"feature": feature, "values": values})
        except InvalidInput:
            column = self._status()["features"].get(feature, {}).get("column", feature)
            values = [self._cell(value, column, f"row {row}") for row, value in enumerate(values)]
            return encode_json({"feature": feature, "values": values})

    def _records(self, raw: RawColumns, with_dense: bool) -> Sequence[Mapping[str, Any]]:
        names = list(raw.names)
        if raw.is_frame:  # it may have further columns, which the server would refuse
            used = {feature[part] for feature in self.named(raw).values() for part in ("column", "weights")} - {None}
            used.update(self._status()["dense_columns"] if with_dense else ())
            names = [name for name in names if name in used]
        rows, columns = raw.columns(names)
        lists = [as_list(name, column) for name, column in columns.items()]
        return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)] if lists else [{}] * rows

    def _record(self, record: Mapping[str, Any], place: str) -> dict[str, Any]:
        return {column: self._cell(value, column, place) for column, value in record.items()}

    def _cell(self, cell: Any, column: str, place: str) -> Any:
        where = f"column {shown(column)}, {place}"

        def sendable(value: Any) -> Any:
            if isinstance(value, msgspec.msgpack.Ext):
                value = rounded_value(value)
                features = self._status()["features"].values()
                if any(feature["column"] == column and feature["ids"] != "bucket" for feature in features):
                    raise BadId(f"{where}: {value} is not an exact integer, as its float type rounds at this size")
            if isinstance(value, float) and not math.isfinite(value):
                raise BadValue(f"{where}: {value} is not finite; None stands for a missing value")
            if not isinstance(value, bytes):
                return value
            try:
                return value.decode()
            except UnicodeError:
                raise InvalidInput(f"{where}: {shown(value)} is not UTF-8, so JSON cannot carry it") from None

        try:
            plain = msgspec.msgpack.decode(pack(cell))
        except PACKING_ERRORS as error:
            raise InvalidInput(f"{where}: {why_unpackable(cell, error)}") from None
        return [sendable(item) for item in plain] if isinstance(plain, list) else sendable(plain)
