"""For `score --search`: each row's best items, as rows of their own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from cpu_tbe.datafiles.json_lines import RAW_JSON
from cpu_tbe.datafiles.typed_values import spelled_value
from cpu_tbe.embedding.key_changes import refuse_respelled
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.search import MAX_K, MAX_SCORES, Metric, Search, searched_rows
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, shown, unknown
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.system.arrays import Floats, Ints, as_count

ITEM = "item"
_QUERIES_AT_ONCE = 192  # more would gain nothing from sharing a pass
_USUAL_SEPARATOR = "|"
_OTHER_SEPARATORS = re.compile(r"""[\s,;|'"\[\](){}]+""")


@dataclass(frozen=True)
class TopK:
    """The flags that go with `--search`."""

    table: str
    k: int = 10
    metric: Metric = "dot"
    exclude: str | None = None  # a column

    def fields(self, manifest: Manifest, score_name: str) -> list[pa.Field]:
        """Raises if the table is not one whose items could be named."""
        as_count(self.k, "--top", 1, MAX_K)
        if self.table not in manifest.tables:
            raise unknown("table", self.table, manifest.tables)
        keys = manifest.tables[self.table].keys
        for name, feature in manifest.inputs.features.items():
            if not keys and feature.table == self.table and (feature.ids != "row" or feature.first_row):
                raise InvalidInput(
                    f"table {self.table!r} has only row numbers, which are not the values of feature {name!r}; "
                    "search a keyed table, such as `cpu-tbe index` makes"
                )
        item = pa.string() if keys and keys.type == "text" else pa.int64()
        return [pa.field("rank", pa.int32()), pa.field(ITEM, item), pa.field(score_name, pa.float32())]


class Recommender:
    def __init__(self, model: Model, options: TopK) -> None:
        self._tbe, self._options, self._table = model.tbe, options, model.tbe.tables[options.table]
        Search(self._table, 1, options.k, options.metric)  # to refuse before the first row
        features = model.definition.inputs.features.items()
        separators = (f.separator for name, f in features if (f.column or name) == options.exclude and f.separator)
        self._separator = next(separators, _USUAL_SEPARATOR)

    def excluded(
        self, queries: Floats, columns: Mapping[str, pa.Array]
    ) -> tuple[list[Any], dict[int, tuple[str | None, str]]]:
        """Each row's ids to leave out, and the rows that cannot be searched for."""
        lists: list[Any] = [None] * len(queries)
        faults: dict[int, tuple[str | None, str]] = {}
        for row, cell in enumerate(_cells(columns[self._options.exclude]) if self._options.exclude else ()):
            try:
                lists[row] = _checked(self._table, self._listed(cell), self._separator)
            except InvalidInput as error:
                faults[row] = self._options.exclude, str(error)
        if self._options.metric == "cosine":
            zeros = np.flatnonzero(~queries.any(axis=1)).tolist()
            faults |= dict.fromkeys(zeros, (None, "its vector is all zeros, so it has no cosine with anything"))
        return lists, faults

    def _listed(self, cell: Any) -> list[Any]:
        if isinstance(cell, str):
            value = spelled_value(cell)
            cell = value if isinstance(value, list) else [part for part in cell.split(self._separator) if part.strip()]
        items = [item for item in (cell if isinstance(cell, list) else [cell]) if item is not None]
        return items if self._table.key_type == "text" else list(map(_as_integer, items))

    def best(self, queries: Floats, excluded: list[Any], rows: Ints) -> tuple[Ints, list[Any], tuple[int, str]]:
        """For these rows: the row of each result; the results' ranks, items and scores; and how many excluded keys the
        table does not hold, with the first.
        """
        options, step = self._options, min(_QUERIES_AT_ONCE, MAX_SCORES // max(1, searched_rows(self._table)))
        found = [
            self._tbe.search(options.table, queries[part], options.k, options.metric, [excluded[row] for row in part])
            for part in np.split(rows, range(step, len(rows), step))
        ]
        ids, scores = map(np.concatenate, zip(*found, strict=True))
        query, place = real = np.nonzero(scores > -np.inf)
        first = next((shown(part.unmatched_keys[0]) for part in found if part.unmatched), "")
        return rows[query], [place + 1, ids[real], scores[real]], (sum(part.unmatched for part in found), first)


def _cells(column: pa.Array) -> list[Any]:
    if column.type == RAW_JSON:
        return [text and msgspec.json.decode(text) for text in column.storage.to_pylist()]
    return list(column.to_pylist())


def _as_integer(item: Any) -> Any:
    """pandas writes integers as floats in a column that has a gap."""
    if isinstance(item, str) and re.fullmatch(r"\s*[-+]?\d{1,19}\s*", item):
        return int(item)
    value = spelled_value(item) if isinstance(item, str) else item
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else item


def _checked(table: Table, items: list[Any], separator: str) -> list[Any]:
    keys = Keys.of(items, "its ids").as_type(table.key_type or "int64", "its ids")
    if table.key_map is None:
        table.stored_rows_for(keys.words[keys.words != -1])
    elif table.key_type == "text":  # an unknown key is passed over, so a list that was not split would be too
        refuse_respelled(table.key_map, unmatched := keys.take(np.flatnonzero(table.key_map.find(keys) < 0)), "its ids")
        for key in map(str, unmatched.tolist()):
            parts = [part for part in _OTHER_SEPARATORS.split(key) if part]
            if parts and (table.key_map.find(Keys.of(parts, "its ids")) >= 0).all():
                raise InvalidInput(f"{shown(key)} is no key, but its parts are; put {separator!r} between them")
    return keys.tolist()
