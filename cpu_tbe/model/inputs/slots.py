"""Raw columns as cells. A slot is one column of one row."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cpu_tbe.errors import InvalidInput
from cpu_tbe.model.inputs.cells import Cells, join
from cpu_tbe.model.inputs.columns import RawColumns
from cpu_tbe.model.inputs.from_numpy import cells_from_numpy
from cpu_tbe.model.inputs.from_python import cells_from_python


def read_slots(
    raw: RawColumns, names: tuple[str, ...], shared: Sequence[str], required: Collection[str]
) -> tuple[int, Cells, tuple[str, ...]]:
    """The number of rows; the slots of the columns `names`, and then of the context's; and the order of the former.

    Records give their slots row by row, and anything else column by column.
    """
    if raw.records is not None:
        rows, parts = len(raw.records), [cells_from_python(_as_tuples(raw.records, names, required), names, True)]
    elif found := cells_from_numpy(raw.plain_columns(names)):
        rows, parts = found[0], [found[1]]
    else:
        rows, columns = raw.columns(list(names))
        parts, names = _cells_of(columns)
    if shared:
        parts.append(cells_from_python([[raw.context[name] for name in shared]], shared, True))
    return rows, join(parts), names


def _cells_of(columns: Mapping[str, Any]) -> tuple[list[Cells], tuple[str, ...]]:
    """With the names in the order of their slots."""
    lists = [name for name, column in columns.items() if isinstance(column, list | tuple)]
    arrays = [name for name, column in columns.items() if not isinstance(column, list | tuple)]
    parts = [cells_from_python([columns[name] for name in lists], lists, False)] if lists or not arrays else []
    if arrays:
        from cpu_tbe.model.inputs.from_arrow import cells_from_arrow

        parts.append(cells_from_arrow([columns[name] for name in arrays], arrays))
    return parts, (*lists, *arrays)


def _as_tuples(
    records: Sequence[Mapping[str, Any]], names: Sequence[str], required: Collection[str]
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
