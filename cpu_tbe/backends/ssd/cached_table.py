"""A disk table behind this process's cache, and one lookup's share of it."""

from collections import Counter

import numpy as np

from cpu_tbe.backends.ssd.cache import RowCache
from cpu_tbe.backends.ssd.disk_table import DiskTable
from cpu_tbe.system.arrays import Bytes, Ints, address_of


class CachedTable:
    """The store's mutex guards all of this."""

    def __init__(self, disk: DiskTable) -> None:
        self.disk, self.cache = disk, RowCache(disk.placement.geometry)
        self.position = 0  # in the changes: no row updated before it is cached in an older form
        self.counts = Counter(hits=0, misses=0, evictions=0, bytes_read=0)

    def catch_up(self) -> None:
        position, updated = self.disk.changes.since(self.position)
        self.cache.drop(updated)
        self.position = position


class WantedRows:
    """The rows that one lookup wants of one table. What it reads from disk is its own until it has pooled.

    So a batch that overflows a set, or the whole cache, needs no special care.
    """

    def __init__(self, table: CachedTable, spans: list[slice], rows: Ints, addresses: Ints) -> None:
        """`rows` and `addresses` have an entry for each of the call's ids; ours are in `spans`."""
        self._table, self._spans, self._rows, self._addresses = table, spans, rows, addresses
        self._held: Ints = np.empty(0, np.int64)  # ascending
        self._packed: Bytes = np.empty((0, table.disk.placement.geometry.row_bytes), np.uint8)
        self._position = 0  # the held rows were read after this point in the changes
        self._lacking = self._held
        self._read = self._bytes_read = 0

    def locate(self) -> bool:
        """With the mutex: find an address for every row, or note which are lacking."""
        table = self._table
        table.catch_up()
        if len(self._held):  # a read that raced an update is discarded
            _, updated = table.disk.changes.since(self._position)
            fresh = np.zeros(len(self._held), bool) if updated is None else ~np.isin(self._held, updated)
            if not fresh.all():
                self._held, self._packed = self._held[fresh], self._packed[fresh]
        self._position, self._lacking = table.position, self._held[:0]
        table.cache.next_batch()
        missed = [span for span in self._spans if table.cache.probe(self._rows[span], self._addresses[span])]
        if missed:
            places = np.concatenate([span.start + np.flatnonzero(self._addresses[span] == 0) for span in missed])
            rows = self._rows[places]
            slots = np.searchsorted(self._held, rows)
            self._addresses[places] = address_of(self._packed) + slots * self._packed.shape[1]
            self._lacking = rows[np.append(self._held, -1)[slots] != rows]
        return not len(self._lacking)

    def fetch(self, everything: bool) -> None:
        """Without any lock: read what is lacking, or `everything` not yet held, which no eviction can then undo."""
        if everything:
            rows = np.concatenate([self._rows[span] for span in self._spans])
            self._lacking = np.setdiff1d(rows[rows >= 0], self._held)
        if len(self._lacking):
            rows = np.sort(self._lacking)
            rows = rows[np.r_[True, rows[1:] != rows[:-1]]]
            packed, size = self._table.disk.read(rows)
            self._read, self._bytes_read = self._read + len(rows), self._bytes_read + size
            if len(self._held):
                order = np.argsort(rows := np.concatenate([self._held, rows]))
                rows, packed = rows[order], np.concatenate([self._packed, packed])[order]
            self._held, self._packed = rows, packed

    def offer(self) -> None:
        """With the mutex, held since `locate`: let the cache keep what was read."""
        if len(self._held):
            self._table.counts["evictions"] += self._table.cache.insert(self._held, self._packed)

    def count(self) -> None:
        """With the mutex. A miss is a row read from disk; its repeats in the batch are hits."""
        wanted = sum(int(np.count_nonzero(self._rows[span] >= 0)) for span in self._spans)
        self._table.counts.update(hits=max(0, wanted - self._read), misses=self._read, bytes_read=self._bytes_read)
