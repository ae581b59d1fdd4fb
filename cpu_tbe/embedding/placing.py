"""Choosing the rows for an update's keys. That depends on every update before it, applied or only waiting."""

from typing import NamedTuple

import numpy as np

from cpu_tbe.embedding.change import Placement, TableChange
from cpu_tbe.embedding.key_index import KeyIndex, among
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import BadId, TableFull, shown
from cpu_tbe.kernels.hash_map import ABSENT
from cpu_tbe.system.arrays import Ints

_NO_ROWS: Ints = np.empty(0, np.int64)


class KeyCounts(NamedTuple):
    inserted: int = 0
    deleted: int = 0
    evicted: int = 0


class FutureKeys:
    """A table's keys as they will be once some placed changes are applied. The caller keeps other writers out."""

    def __init__(self, key_map: KeyMap) -> None:
        self._map, self._count, self._clock = key_map, key_map.count, key_map.clock
        # What those changes leave: keys in these rows, least recently written first, and no key in those.
        self._keys, self._rows, self._freed = Keys.none(key_map.settings.type), _NO_ROWS, _NO_ROWS
        self._unmerged: list[TableChange] = []

    def count_after(self, counts: KeyCounts) -> int:
        return self._count + counts.inserted - counts.deleted - counts.evicted

    def add(self, placed: TableChange, counts: KeyCounts) -> None:
        assert placed.keys is not None
        self._unmerged.append(placed)  # most groups have no further change that would need it
        self._count = self.count_after(counts)
        self._clock += len(placed.keys)

    def place(self, keys: Keys, deleted: Keys) -> tuple[Placement, KeyCounts]:
        """`keys` are distinct, and none is among `deleted`. Deletions make room first; then the oldest keys do."""
        self._merge()
        key_map, touched = self._map, np.concatenate([self._rows, self._freed])
        rows, doomed = self._find(keys, touched), self._find(deleted, touched)
        if (fixed := np.flatnonzero(among(doomed, key_map.reserved))).size:
            raise BadId(
                f"table {key_map.table!r}: key {shown(deleted[fixed[0]])} cannot be deleted, as its row stands in for "
                "missing, unknown or padding values"
            )
        doomed, is_new = np.unique(doomed[doomed != ABSENT]), rows == ABSENT
        new = int(np.count_nonzero(is_new))
        free = key_map.free_rows(new + len(touched)) if new else _NO_ROWS
        if len(touched) or len(doomed):
            free = np.sort(np.concatenate([free[~among(free, touched)], self._freed, doomed]))
        free = free[:new]
        evicted = self._oldest(new - len(free), touched, np.concatenate([rows[~is_new], doomed]))
        if len(free) + len(evicted) < new:
            raise self._full(new, len(free) + len(evicted))
        rows[is_new] = np.concatenate([free, evicted])
        stamps = np.arange(self._clock + 1, self._clock + 1 + len(keys))
        return Placement(rows, stamps, doomed[~among(doomed, free)]), KeyCounts(new, len(doomed), len(evicted))

    def _merge(self) -> None:
        while self._unmerged:
            change = self._unmerged.pop(0)
            assert change.keys is not None and change.placement
            rows, _, freed = change.placement
            kept = np.flatnonzero(~among(self._rows, np.concatenate([rows, freed])))
            self._keys = Keys.joined([self._keys.take(kept), change.keys])
            self._rows = np.concatenate([self._rows[kept], rows])
            self._freed = np.concatenate([self._freed[~among(self._freed, rows)], freed])

    def _find(self, keys: Keys, touched: Ints) -> Ints:
        if not len(keys):
            return _NO_ROWS
        rows = self._map.find(keys)
        rows[among(rows, touched)] = ABSENT
        if len(self._rows):
            positions = KeyIndex(self._keys).find(keys)
            rows[positions != ABSENT] = self._rows[positions[positions != ABSENT]]
        return rows

    def _oldest(self, count: int, touched: Ints, spared: Ints) -> Ints:
        if not count or not self._map.settings.evict:
            return _NO_ROWS
        rows = self._map.oldest(count + len(touched) + len(spared))
        rows = np.concatenate([rows[~among(rows, touched)], self._rows[~among(self._rows, self._map.reserved)]])
        return rows[~among(rows, spared)][:count]

    def _full(self, new: int, room: int) -> TableFull:
        key_map = self._map
        way_out = "split the update" if key_map.settings.evict else 'delete keys, set evict = "oldest"'
        return TableFull(
            f"table {key_map.table!r} holds {self._count:,} keys of {key_map.room:,}, and has room for {room:,} of the "
            f"update's {new:,} new ones; {way_out}, or refresh to a snapshot with a larger capacity"
        )
