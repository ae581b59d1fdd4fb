"""The shapes in which callers bring raw values. Clients use this without Numba."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from typing import Any, Protocol, TypeAlias

import numpy as np

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.inputs.cells import CellColumns

_RECORDS_AT_ONCE = 512


class Frame(Protocol):
    """An Arrow table, or a pandas or Polars frame."""

    @property
    def columns(self) -> object: ...

    def __len__(self) -> int: ...


Column: TypeAlias = Sized  # a list, or a NumPy, Arrow, pandas, Polars or PyTorch column
Context: TypeAlias = Mapping[str, object]
Columns: TypeAlias = Mapping[str, Column] | Sequence[Mapping[str, object]] | Frame | CellColumns


class RawColumns:
    """A mapping of columns, a list of records, or a data frame; and a `context` of values shared by all rows."""

    def __init__(self, data: Any, context: Mapping[str, Any] | None) -> None:
        if context is not None and not isinstance(context, (dict, Mapping)):
            raise InvalidInput(f"context must map column names to one value each, not {shown(context)}")
        self.context = context or {}
        self.records: Sequence[Mapping[str, Any]] | None = None
        self.is_frame = not isinstance(data, (dict, list, tuple, Mapping))
        self.data = data
        self.cells = data if type(data) is CellColumns else None
        if isinstance(data, (dict, Mapping)):
            self.names: Collection[Any] = data
        elif self.cells:
            self.names = data.names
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

    @property
    def by_row(self) -> bool:
        return self.cells.by_row if self.cells else self.records is not None

    def plain_columns(self, names: tuple[str, ...]) -> tuple[Any, ...]:
        """Of a mapping, just as they were given; of anything else, none."""
        return () if self.is_frame else tuple(map(self.data.__getitem__, names))

    def columns(self, names: list[str], read: Callable[[str, Any], Any] | None = None) -> tuple[int, dict[str, Any]]:
        """The number of rows, and each named column by `read`, or else by `as_column`. Not for records."""
        if self.is_frame and (twice := [name for name in names if list(self.names).count(name) > 1]):
            raise InvalidInput(f"two columns are named {twice[0]!r}")
        columns = {name: (read or as_column)(name, self.data[name]) for name in names}
        if self.is_frame or names:
            rows = len(self.data if self.is_frame else columns[names[0]])
        else:  # everything that is read is in the context
            rows = next((len(as_column(name, column)) for name, column in self.data.items()), 1)
        for name, column in columns.items():
            if len(column) != rows:
                raise InvalidInput(f"column {name!r} has {len(column)} rows, but {names[0]!r} has {rows}")
        return rows, columns


def checked_column(name: str, column: Any) -> Any:
    """Something with a value for each row. A tensor becomes a NumPy array, and an array of objects a list."""
    if isinstance(column, list | tuple) or (
        type(column) is np.ndarray and 0 < column.ndim <= 2 and column.dtype.kind != "O"
    ):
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
    if isinstance(column, np.ndarray) and column.ndim > 2:  # an imported model takes each row's values in order
        return column.reshape(len(column), math.prod(column.shape[1:]))
    return column


def as_column(name: str, column: Any) -> Any:
    """A list, a tuple or an Arrow array."""
    if isinstance(column := checked_column(name, column), list | tuple):
        return column
    from cpu_tbe.inputs.arrow_values import arrow_or_list  # lists alone should not pay for importing Arrow

    return arrow_or_list(name, column)


def as_list(name: str, column: Any) -> Sequence[Any]:
    """What `as_column` gave, as Python values that read the same."""
    if isinstance(column, list | tuple):
        return column
    from cpu_tbe.inputs.arrow_values import as_python

    return as_python(name, column)


def _names_in(records: Sequence[Any]) -> Collection[Any]:
    for kind in set(map(type, records)):
        if not issubclass(kind, Mapping):
            row = next(row for row, record in enumerate(records) if type(record) is kind)
            raise InvalidInput(f"row {row} must map column names to values, not {shown(records[row])}")
    names: set[Any] = set()
    for at in range(0, len(records), _RECORDS_AT_ONCE):  # so that other threads get the GIL
        names.update(*records[at : at + _RECORDS_AT_ONCE])
    return names


def check_queries(columns: Columns | None, context: Context | None, output: str | None, vectors: object) -> None:
    """A search takes either `vectors` alone, or raw columns."""
    if (columns is None) == (vectors is None) or (columns is None and (context or output)):
        raise InvalidInput("give either `vectors`, or raw columns with the `output` to search by")
