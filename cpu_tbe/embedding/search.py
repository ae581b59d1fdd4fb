"""Exact search of one table: from a caller's queries and ids to a scan of stored rows, and back to ids or keys."""

import weakref
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.embedding.key_changes import refuse_respelled
from cpu_tbe.embedding.key_index import list_row
from cpu_tbe.embedding.keys import IdLists, Keys, id_lists
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.scan import Scan, scan_nanoseconds, warm_scan
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import BadValue, InvalidInput, shown, unknown
from cpu_tbe.kernels.hash_map import ABSENT
from cpu_tbe.kernels.resolve import PADDING, PRUNED
from cpu_tbe.kernels.top_k import NO_ROW
from cpu_tbe.system.arrays import Array, Bytes, Floats, Ints, as_count, as_floats, as_integers
from cpu_tbe.system.stages import SEARCH, mark

Metric: TypeAlias = Literal["dot", "cosine"]
METRICS: tuple[Metric, ...] = ("dot", "cosine")
MAX_K = 10_000
MAX_RESULTS = 1 << 24  # queries times k
MAX_SCORES = 1 << 32  # queries times rows
_NO_ROWS: Ints = np.empty(0, np.int64)
_NAMED = 10  # of a search's unmatched keys


class _Best(NamedTuple):
    ids: Array  # int64, or objects for text keys
    scores: Floats


class Found(_Best):
    """Each is [queries, k], the best first. Where there are fewer, a score is minus infinity, and its id -1 or None."""

    unmatched: int = 0  # how many keys of the filters the table does not hold
    unmatched_keys: Sequence[int | str] = ()  # the first of those


class _KeptIds(NamedTuple):
    """A pruning map the other way round."""

    ids: Ints  # of each stored row
    held: Bytes


_kept_ids: weakref.WeakKeyDictionary[Pruning, _KeptIds] = weakref.WeakKeyDictionary()


def _kept_ids_of(table: Table, pruning: Pruning) -> _KeptIds:
    if (kept := _kept_ids.get(pruning)) is None or len(kept.ids) != table.stored_rows:
        ids = np.flatnonzero(pruning.entries != PRUNED) if pruning.kind == "array" else pruning.entries[:, 0]
        rows = pruning.entries[ids] if pruning.kind == "array" else pruning.entries[:, 1]
        by_row = np.full(table.stored_rows, -1)
        by_row[rows] = ids
        if (others := ids[by_row[rows] != ids]).size:
            raise InvalidInput(
                f"table {table.name!r} cannot be searched, as id {others[0]} shares its stored row with another"
            )
        kept = _kept_ids[pruning] = _KeptIds(by_row, np.packbits(by_row >= 0, bitorder="little"))
    return kept


_item_rows: weakref.WeakKeyDictionary[Table, Bytes] = weakref.WeakKeyDictionary()


def _item_rows_of(table: Table, kept: _KeptIds | None) -> Bytes | None:
    """A bit for each stored row that may be found, if not all may."""
    if not table.non_items:
        return kept.held if kept else None
    if (held := _item_rows.get(table)) is None:
        is_item = kept.ids >= 0 if kept else np.ones(table.stored_rows, bool)
        for ids in table.non_items:
            is_item[(kept.ids >= ids.start) & (kept.ids < ids.stop) if kept else slice(ids.start, ids.stop)] = False
        held = _item_rows[table] = np.packbits(is_item, bitorder="little")
    return held


def searched_rows(table: Table) -> int:
    return table.key_map.end if table.key_map else table.stored_rows


class Search:
    """All is checked here, before writers are kept out for `run`."""

    def __init__(
        self,
        table: Table,
        count: int,
        k: int,
        metric: Metric = "dot",
        exclude: IdLists | None = None,
        allow: IdLists | None = None,
    ) -> None:
        """For `count` queries."""
        table.store.check_search(table)
        if metric not in METRICS:
            raise unknown("metric", metric, METRICS)
        self._table, self._count, self._k, self._cosine = table, count, as_count(k, "k", 1, MAX_K), metric == "cosine"
        if count * self._k > MAX_RESULTS:
            raise InvalidInput(
                f"{count:,} queries with k = {k:,} make over {MAX_RESULTS:,} results; send fewer at once"
            )
        self._excluded, self._allowed = self._lists(exclude, "exclude"), self._lists(allow, "allow")
        rows = searched_rows(table)
        self.scores = sum(rows if ids is None else len(ids) for ids in self._allowed)  # that it will compute
        if self.scores > MAX_SCORES:
            raise InvalidInput(
                f"{count:,} queries over the {rows:,} rows of table {table.name!r} make {self.scores:,} scores, and "
                f"the limit is {MAX_SCORES:,}; send fewer at once"
            )
        self.nanoseconds = scan_nanoseconds(table.dim, min(rows, self.scores), self.scores)
        self._kept = _kept_ids_of(table, table.pruning) if table.pruning else None
        self._held = table.key_map.held if table.key_map else _item_rows_of(table, self._kept)

    def _lists(self, given: IdLists | None, what: str) -> list[Keys | Ints | None]:
        """Keys, or else stored rows. Queries that were given the very same list get the same again."""
        if given is None:
            return [None] * self._count
        if len(lists := id_lists(given, what)) != self._count:
            raise InvalidInput(
                f"{what} must have a list of ids for each of the {self._count:,} queries, not {shown(given)}"
            )
        read: dict[int, Keys | Ints | None] = {id(None): None}
        for query, ids in enumerate(lists):
            if id(ids) not in read:
                read[id(ids)] = self._read(ids, f"{what}[{query}]")
        return [read[id(ids)] for ids in lists]

    def _read(self, ids: object, what: str) -> Keys | Ints:
        if key_type := self._table.key_type:
            return Keys.of(ids, what).as_type(key_type, what)
        given = as_integers(ids, what).astype(np.int64)
        return distinct_rows(self._table.stored_rows_for(given[given != PADDING]))

    def _rows(self, lists: Sequence[Keys | Ints | None], what: str, unmatched: list[Keys]) -> list[Ints | None]:
        """A key that the table does not hold may just have been deleted, so it is only added to `unmatched`."""
        if (key_map := self._table.key_map) is None:
            return [None if isinstance(rows, Keys) else rows for rows in lists]
        found: dict[int, Ints] = {}
        for query, keys in enumerate(lists):
            if isinstance(keys, Keys) and id(keys) not in found:
                found[id(keys)] = distinct_rows(rows := key_map.find(keys))
                if (absent := np.flatnonzero(rows == ABSENT)).size:
                    unmatched.append(keys.take(absent))
                    refuse_respelled(key_map, unmatched[-1], f"{what}[{query}]")
        return [found.get(id(keys)) for keys in lists]

    def checked(self, queries: ArrayLike) -> Floats:
        """What `run` takes."""
        table, vectors = self._table, as_floats(queries, "queries", 2)
        if vectors.shape != (self._count, table.dim):
            raise InvalidInput(
                f"the queries have {vectors.shape[1]} values each, but table {table.name!r} has dim {table.dim}"
            )
        lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
        if (bad := np.flatnonzero(~np.isfinite(lengths))).size:
            raise BadValue(f"query {bad[0]} holds NaN or infinity")
        if not self._cosine:
            return vectors.copy()  # which the caller cannot change meanwhile
        if (bad := np.flatnonzero(lengths == 0)).size:
            raise BadValue(f"query {bad[0]} is all zeros, so it has no cosine with anything")
        return np.asarray(vectors / lengths, np.float32)

    def warm(self, threads: int) -> None:
        """Compile now, so that no writer waits for that."""
        warm_scan(self._table.codec, self._cosine, threads)

    def run(self, queries: Floats, threads: int) -> Found:
        """The caller keeps writers out."""
        mark(SEARCH)
        table, key_map, unmatched = self._table, self._table.key_map, list[Keys]()
        never = key_map.reserved if key_map else _NO_ROWS  # their keys are placeholders
        excluded = [
            never if rows is None else distinct_rows(np.concatenate([rows, never])) if len(never) else rows
            for rows in self._rows(self._excluded, "exclude", unmatched)
        ]
        allowed = self._rows(self._allowed, "allow", unmatched)
        keys = key_map.descriptor if key_map else list_row(Keys(self._kept.ids)) if self._kept else None
        scan = Scan(queries, self._k, self._cosine, searched_rows(table), excluded, allowed, self._held, keys)
        rows, scores = table.store.search(table, scan, threads)
        found = Found(rows if keys is None else self._ids_of(rows), scores)
        if unmatched:
            first = [some[at] for some in unmatched[:_NAMED] for at in range(min(len(some), _NAMED))]
            found.unmatched, found.unmatched_keys = sum(map(len, unmatched)), list(dict.fromkeys(first))[:_NAMED]
        return found

    def _ids_of(self, rows: Ints) -> Array:
        table, key_map = self._table, self._table.key_map
        ids, real = np.full(rows.shape, None if table.key_type == "text" else -1), rows != NO_ROW
        if key_map and table.key_type == "text":  # queries share one text for each key, as keys can be long
            distinct, places = np.unique(rows[real], return_inverse=True)
            ids[real] = np.array(key_map.keys_at(distinct).tolist(), object)[places]
        elif key_map:
            ids[real] = key_map.keys_at(rows[real]).words
        elif self._kept:
            ids[real] = self._kept.ids[rows[real]]
        return ids


def distinct_rows(rows: Ints) -> Ints:
    """Ascending. `np.unique` hashes, which takes a hundred times as long."""
    rows = np.sort(rows[rows >= 0])
    return np.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]])
