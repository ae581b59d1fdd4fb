"""Raw columns as cells. A slot is one column of one row."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from cpu_tbe.errors import InvalidInput
from cpu_tbe.inputs.cells import SLOTS_AT_ONCE, Cells, join
from cpu_tbe.inputs.columns import RawColumns, as_column, checked_column
from cpu_tbe.inputs.from_numpy import cells_from_numpy, is_known_array
from cpu_tbe.inputs.from_python import cells_from_python


def read_slots(
    raw: RawColumns, names: tuple[str, ...], shared: Sequence[str], required: Collection[str]
) -> tuple[int, Cells, tuple[str, ...]]:
    """The number of rows; the slots of the columns `names`, and then of the context's; and the order of the former.

    Records give their slots row by row, and anything else column by column.
    """
    context = [cells_from_python([[raw.context[name] for name in shared]], shared, True)] if shared else []
    if raw.cells:
        return raw.cells.rows, join([raw.cells.cells, *context]), raw.cells.names
    if raw.records is not None:
        records, step = raw.records, max(1, SLOTS_AT_ONCE // (len(names) or 1))
        parts = [
            cells_from_python(_as_tuples(records[at : at + step], at, names, required), names, True, at)
            for at in range(0, len(records) or 1, step)
        ]
        return len(records), join(parts + context), names
    if found := cells_from_numpy(raw.plain_columns(names), *context):
        return *found, names
    rows, columns = raw.columns(list(names), _as_readable)
    lists = {name: column for name, column in columns.items() if isinstance(column, list | tuple)}
    arrays = {name: column for name, column in columns.items() if isinstance(column, np.ndarray)}
    others = {name: column for name, column in columns.items() if name not in lists and name not in arrays}
    parts = [cells_from_python([*lists.values()], [*lists], False)] if lists or not columns else []
    if others:
        from cpu_tbe.inputs.from_arrow import cells_from_arrow

        parts.append(cells_from_arrow([*others.values()], [*others]))
    if not arrays:
        return rows, join(parts + context), (*lists, *others)
    found = cells_from_numpy((*arrays.values(),), *([join(parts + context)] if parts or context else []))
    if not found or found[0] != rows:
        raise InvalidInput("the columns changed while they were being read")
    return *found, (*arrays, *lists, *others)


def _as_readable(name: str, column: Any) -> Any:
    """A list, a tuple, a NumPy array that `cells_from_numpy` reads, or an Arrow array."""
    if type(column) is list or is_known_array(column) or is_known_array(column := checked_column(name, column)):
        return column
    return column.tolist() if type(column) is np.ndarray and column.dtype.kind in "US" else as_column(name, column)


def _as_tuples(
    records: Sequence[Mapping[str, Any]], first_row: int, names: Sequence[str], required: Collection[str]
) -> list[Sequence[Any]]:
    if len(names) > 1:
        try:
            return list(map(operator.itemgetter(*names), records))
        except KeyError:
            pass
    for row, record in enumerate(records, first_row):
        for name in names:
            if name in required and name not in record:
                raise InvalidInput(f"row {row} lacks column {name!r}, which is not declared optional")
    return [[record.get(name) for name in names] for record in records]
