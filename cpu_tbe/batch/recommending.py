"""For `score --search` and for a recommender: each row's best items, as rows of their own."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from cpu_tbe.datafiles.json_lines import RAW_JSON
from cpu_tbe.datafiles.rows import Faults, Rows
from cpu_tbe.datafiles.typed_values import spelled_value
from cpu_tbe.embedding.key_changes import first_unsplit, refuse_respelled
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.keys import Keys, KeyType
from cpu_tbe.embedding.search import MAX_K, MAX_SCORES, Metric, Search, searched_rows
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, shown, unknown
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.config import InputConfig
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.system.arrays import Floats, Ints, as_count

ITEM = "item"
_QUERIES_AT_ONCE = 192  # more would gain nothing from sharing a pass
_USUAL_SEPARATOR = "|"


@dataclass(frozen=True)
class TopK:
    """The flags that go with `--search`."""

    table: str
    k: int = 10
    metric: Metric = "dot"
    exclude: str | None = None  # a column
    filter: str | None = None  # JSON; only a recommender takes one, and has no `table`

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
        return result_fields(keys.type if keys else "int64", score_name)


def result_fields(key_type: KeyType, score_name: str) -> list[pa.Field]:
    item = pa.string() if key_type == "text" else pa.int64()
    return [pa.field("rank", pa.int32()), pa.field(ITEM, item), pa.field(score_name, pa.float32())]


class Best(NamedTuple):
    rows: Ints  # of each result
    results: list[Any]  # their ranks, items and scores
    unmatched: int  # how many excluded keys are no item's
    first_unmatched: str


class Exclusions:
    """The column that lists the items to leave out for each row."""

    def __init__(self, column: str | None, inputs: InputConfig, items: Table | KeyMap) -> None:
        self._column, self._items = column, items
        self._key_map = items if isinstance(items, KeyMap) else items.key_map
        separators = (
            f.separator for name, f in inputs.features.items() if (f.column or name) == column and f.separator
        )
        self._separator = next(separators, _USUAL_SEPARATOR)

    def read(self, rows: Rows, faults: Faults) -> list[Any]:
        lists: list[Any] = [None] * rows.size
        for row, cell in enumerate(_cells(rows.extra[self._column]) if self._column else ()):
            try:
                lists[row] = self._checked(self._listed(cell))
            except InvalidInput as error:
                faults.setdefault(row, (self._column, str(error)))
        return lists

    def _listed(self, cell: Any) -> list[Any]:
        if isinstance(cell, str):
            value = spelled_value(cell)
            cell = value if isinstance(value, list) else [part for part in cell.split(self._separator) if part.strip()]
        items = [item for item in (cell if isinstance(cell, list) else [cell]) if item is not None]
        return items if self._key_map and self._key_map.settings.type == "text" else list(map(_as_integer, items))

    def _checked(self, items: list[Any]) -> list[Any]:
        key_map = self._key_map
        keys = Keys.of(items, "its ids").as_type(key_map.settings.type if key_map else "int64", "its ids")
        if key_map is None and isinstance(self._items, Table):
            self._items.stored_rows_for(keys.words[keys.words != -1])
        elif key_map and keys.type == "text":
            refuse_respelled(key_map, unmatched := keys.take(np.flatnonzero(key_map.find(keys) < 0)), "its ids")
            if key := first_unsplit(key_map, unmatched):
                raise InvalidInput(f"{shown(key)} is no key, but its parts are; put {self._separator!r} between them")
        return keys.tolist()


class TableSearch:
    def __init__(self, model: Model, options: TopK) -> None:
        self._tbe, self._options, self._table = model.tbe, options, model.tbe.tables[options.table]
        Search(self._table, 1, options.k, options.metric)  # to refuse before the first row
        self._exclusions = Exclusions(options.exclude, model.definition.inputs, self._table)

    def best(self, rows: Rows, queries: Floats, faults: Faults) -> Best:
        """For the rows without faults, to which it adds those that cannot be searched for."""
        options, step = self._options, min(_QUERIES_AT_ONCE, MAX_SCORES // max(1, searched_rows(self._table)))
        excluded = self._exclusions.read(rows, faults)
        for row in np.flatnonzero(~queries.any(axis=1)).tolist() if options.metric == "cosine" else ():
            faults.setdefault(row, (None, "its vector is all zeros, so it has no cosine with anything"))
        good = np.setdiff1d(np.arange(rows.size), list(faults))
        found = [
            self._tbe.search(options.table, queries[part], options.k, options.metric, [excluded[row] for row in part])
            for part in np.split(good, range(step, len(good), step))
        ]
        ids, scores = map(np.concatenate, zip(*found, strict=True))
        query, place = real = np.nonzero(scores > -np.inf)
        first = next((shown(part.unmatched_keys[0]) for part in found if part.unmatched), "")
        return Best(good[query], [place + 1, ids[real], scores[real]], sum(part.unmatched for part in found), first)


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
