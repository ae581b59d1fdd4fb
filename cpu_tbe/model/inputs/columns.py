"""The shapes in which callers bring raw values, and where each named column's slots are."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.model.inputs.cells import Cells, join
from cpu_tbe.model.inputs.from_python import cells_from_python

Place = tuple[int, int]  # a column's first slot, and the step to its next row's; 0 for a value that all rows share
ABSENT: Place = (-1, 0)


class RawColumns:
    """A mapping of columns, a list of records, or a data frame; and a `context` of values shared by all rows."""

    def __init__(self, data: Any, context: Mapping[str, Any] | None) -> None:
        if context is not None and not isinstance(context, Mapping):
            raise InvalidInput(f"context must map column names to one value each, not {shown(context)}")
        self.context = context or {}
        self.records: Sequence[Mapping[str, Any]] | None = None
        self.is_frame = not isinstance(data, Mapping | list | tuple)
        self._data = data
        if isinstance(data, Mapping):
            self.names: Collection[Any] = data
        elif not self.is_frame:
            self.records, self.names = data, _names_in(data)
        elif hasattr(data, "__len__") and hasattr(data, "columns"):  # a lazy frame has no length
            self.names = list(getattr(data, "column_names", data.columns))
        else:
            raise InvalidInput(
                f"expected a mapping of columns, a list of records or a data frame, not {type(data).__name__}"
            )
        for name in self.context:
            if name in self.names:
                raise InvalidInput(f"column {shown(name)} is both in the context and in the instances")

    def read(self, wanted: Sequence[str], required: Collection[str]) -> tuple[int, Cells, dict[str, Place]]:
        """The number of rows, and the cells and places of those wanted columns that are here."""
        own = [name for name in wanted if name in self.names]
        shared = [name for name in wanted if name in self.context]
        if self.records is not None:
            rows, parts = len(self.records), [cells_from_python(_as_tuples(self.records, own, required), own, True)]
            places = {name: (number, len(own)) for number, name in enumerate(own)}
        else:
            rows, parts, own = self._read_columns(own)
            places = {name: (number * rows, 1) for number, name in enumerate(own)}
        if shared:
            parts.append(cells_from_python([[self.context[name] for name in shared]], shared, True))
            places |= {name: (len(own) * rows + number, 0) for number, name in enumerate(shared)}
        return rows, join(parts), places

    def _read_columns(self, names: list[str]) -> tuple[int, list[Cells], list[str]]:
        if self.is_frame and (twice := [name for name in names if list(self.names).count(name) > 1]):
            raise InvalidInput(f"two columns are named {twice[0]!r}")
        columns = {name: as_column(name, self._data[name]) for name in names}
        if self.is_frame or names:
            rows = len(self._data if self.is_frame else columns[names[0]])
        else:  # everything that is read is in the context
            rows = next((len(as_column(name, column)) for name, column in self._data.items()), 1)
        for name, column in columns.items():
            if len(column) != rows:
                raise InvalidInput(f"column {name!r} has {len(column)} rows, but {names[0]!r} has {rows}")
        lists = [name for name in names if isinstance(columns[name], list | tuple)]
        arrays = [name for name in names if not isinstance(columns[name], list | tuple)]
        parts = [cells_from_python([columns[name] for name in lists], lists, False)] if lists or not arrays else []
        if arrays:
            from cpu_tbe.model.inputs.from_arrow import cells_from_arrow

            parts.append(cells_from_arrow([columns[name] for name in arrays], arrays))
        return rows, parts, lists + arrays


def as_column(name: str, column: Any) -> Any:
    """A list, a tuple or an Arrow array."""
    if isinstance(column, list | tuple):
        return column
    if hasattr(column, "detach"):  # a PyTorch tensor
        try:
            column = column.detach().numpy()
        except TypeError as error:
            raise InvalidInput(f"column {shown(name)} is a tensor that NumPy cannot hold: {error}") from None
    if (
        isinstance(column, str | bytes | Mapping | set)
        or not hasattr(column, "__len__")
        or getattr(column, "ndim", 1) == 0
        or hasattr(column, "columns")
    ):
        raise InvalidInput(f"column {shown(name)} must be a list with a value for each row, not {shown(column)}")
    if isinstance(column, np.ndarray) and column.dtype == object:
        return column.tolist()
    from cpu_tbe.model.inputs.from_arrow import arrow_or_list  # lists alone should not pay for importing Arrow

    return arrow_or_list(name, column)


def _names_in(records: Sequence[Any]) -> Collection[Any]:
    for kind in set(map(type, records)):
        if not issubclass(kind, Mapping):
            row = next(row for row, record in enumerate(records) if type(record) is kind)
            raise InvalidInput(f"row {row} must map column names to values, not {shown(records[row])}")
    names: set[Any] = set().union(*records)
    return names


def _as_tuples(
    records: Sequence[Mapping[str, Any]], names: list[str], required: Collection[str]
) -> list[Sequence[Any]]:
    if len(names) > 1:
        try:
            return list(map(operator.itemgetter(*names), records))
        except KeyError:
            pass
    for row, record in enumerate(records):
        for name in names:
            if name in required and name not in record:
                raise InvalidInput(f"row {row} lacks column {name!r}, which is not declared optional")
    return [[record.get(name) for name in names] for record in records]
