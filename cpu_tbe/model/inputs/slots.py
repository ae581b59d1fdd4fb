"""Raw columns as cells, and where each named column's slots are."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cpu_tbe.errors import InvalidInput
from cpu_tbe.model.inputs.cells import Cells, join
from cpu_tbe.model.inputs.columns import RawColumns
from cpu_tbe.model.inputs.from_python import cells_from_python

Place = tuple[int, int]  # a column's first slot, and the step to its next row's; 0 for a value that all rows share
ABSENT: Place = (-1, 0)


def read_slots(
    raw: RawColumns, wanted: Sequence[str], required: Collection[str]
) -> tuple[int, Cells, dict[str, Place]]:
    """The number of rows, and the cells and places of those wanted columns that are there."""
    own = [name for name in wanted if name in raw.names]
    shared = [name for name in wanted if name in raw.context]
    if raw.records is not None:
        rows, parts = len(raw.records), [cells_from_python(_as_tuples(raw.records, own, required), own, True)]
        places = {name: (number, len(own)) for number, name in enumerate(own)}
    else:
        rows, columns = raw.columns(own)
        parts, own = _cells_of(columns)
        places = {name: (number * rows, 1) for number, name in enumerate(own)}
    if shared:
        parts.append(cells_from_python([[raw.context[name] for name in shared]], shared, True))
        places |= {name: (len(own) * rows + number, 0) for number, name in enumerate(shared)}
    return rows, join(parts), places


def _cells_of(columns: Mapping[str, Any]) -> tuple[list[Cells], list[str]]:
    """With the names in the order of their slots."""
    lists = [name for name, column in columns.items() if isinstance(column, list | tuple)]
    arrays = [name for name, column in columns.items() if not isinstance(column, list | tuple)]
    parts = [cells_from_python([columns[name] for name in lists], lists, False)] if lists or not arrays else []
    if arrays:
        from cpu_tbe.model.inputs.from_arrow import cells_from_arrow

        parts.append(cells_from_arrow([columns[name] for name in arrays], arrays))
    return parts, lists + arrays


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
