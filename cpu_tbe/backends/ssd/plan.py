"""Lookups over tables on SSD: turn their ids into addresses of cached or freshly read rows, then pool as usual."""

import contextlib
import itertools
import threading
from collections.abc import Mapping

import numba
import numpy as np

from cpu_tbe.backends.ssd.disk_table import DiskTable
from cpu_tbe.codegen.intrinsics import address
from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.kernels.driver import BAGS, BAGS_PER_SEGMENT, BY_KEY, FEATURE, REFUSED, SKIP_BAD_IDS, drive
from cpu_tbe.kernels.resolve import ADDRESSES, BAD_IDS, DATA, MAP_KIND, ROW_BYTES, ZERO_ROW, resolve
from cpu_tbe.system.arrays import UINT8, Array, Bytes, Floats, Ints, address_of

# Other lookups may evict a row that was found, and updates may outdate one that was read. After this many
# rounds a lookup stops relying on the cache; after this many, it also keeps writers out for its last few rows.
_ROUNDS_TRUSTING_THE_CACHE, _ROUNDS_BESIDE_WRITERS = 2, 5


@native(readonly("int64"), readonly("uint8"), numba.int64, writable("int64"), numba.int64)
def _stored_rows(numbering: Ints, ids: Array, id_bytes: int, rows: Ints, flags: int) -> int:
    return resolve(numbering, address(ids), id_bytes, rows, flags & BY_KEY != 0)


class RowFetch:
    """The rows that one lookup needs of one table. It keeps a private copy of those that it reads from disk.

    So a batch that overflows a set, or the whole cache, needs no special care.
    """

    def __init__(self, table: DiskTable, spans: list[slice], rows: Ints, addresses: Ints) -> None:
        """`rows` and `addresses` have an entry for each of the call's ids; this table's are in `spans`."""
        self._table, self._spans, self._rows, self._addresses = table, spans, rows, addresses
        self._held: Ints = np.empty(0, np.int64)  # the rows that were read, ascending
        self._packed: Bytes = np.empty((0, table.location.geometry.row_bytes), np.uint8)
        self._position = 0  # the held rows were read after this position in the ring of updated rows
        self._missing = self._held
        self._rows_read = self._bytes_read = 0

    def locate(self) -> bool:
        """With the mutex: find an address for every row, or note which are missing."""
        table = self._table
        table.invalidate_updated()
        if len(self._held):  # a read that raced an update is discarded
            _, updated = table.updated.since(self._position)
            fresh = np.zeros(len(self._held), bool) if updated is None else ~np.isin(self._held, updated)
            if not fresh.all():
                self._held, self._packed = self._held[fresh], self._packed[fresh]
        self._position, self._missing = table.cache_position, self._held[:0]
        table.cache.next_batch()
        missed = [span for span in self._spans if table.cache.probe(self._rows[span], self._addresses[span])]
        if missed:
            misses = np.concatenate([span.start + np.flatnonzero(self._addresses[span] == 0) for span in missed])
            rows = self._rows[misses]
            slots = np.searchsorted(self._held, rows)
            self._addresses[misses] = address_of(self._packed) + slots * self._packed.shape[1]
            self._missing = rows[np.append(self._held, -1)[slots] != rows]
        return not len(self._missing)

    def read(self, everything: bool) -> None:
        """Without any lock: read what is missing, or `everything` not yet held, which no eviction can then undo."""
        if everything:
            rows = np.concatenate([self._rows[span] for span in self._spans])
            self._missing = np.setdiff1d(rows[rows >= 0], self._held)
        if len(self._missing):
            rows = np.sort(self._missing)
            rows = rows[np.r_[True, rows[1:] != rows[:-1]]]
            packed, size = self._table.read(rows)
            self._rows_read, self._bytes_read = self._rows_read + len(rows), self._bytes_read + size
            if len(self._held):
                order = np.argsort(rows := np.concatenate([self._held, rows]))
                rows, packed = rows[order], np.concatenate([self._packed, packed])[order]
            self._held, self._packed = rows, packed

    def fill_cache(self) -> None:
        """With the mutex, held since `locate`: let the cache keep what was read."""
        if len(self._held):
            self._table.counts["evictions"] += self._table.cache.insert(self._held, self._packed)

    def record_stats(self) -> None:
        """With the mutex. A miss is a row read from disk; its repeats in the batch are hits."""
        wanted = sum(int(np.count_nonzero(self._rows[span] >= 0)) for span in self._spans)
        misses = self._rows_read
        self._table.counts.update(hits=max(0, wanted - misses), misses=misses, bytes_read=self._bytes_read)


class SsdPlan(Plan):
    waits = True

    def __init__(self, spec: PlanSpec, tables: Mapping[str, DiskTable], mutex: threading.Lock) -> None:
        super().__init__(spec)
        self._disk_tables, self._mutex = tables, mutex
        self._numbering = {}  # tables whose "addresses" are their stored rows, with -1 for no row
        for row, table in zip(self.descriptors, spec.tables, strict=True):
            if not table.in_memory:
                row[MAP_KIND] = ADDRESSES
                self._numbering[table.name] = descriptor = table.descriptor.copy()
                descriptor[[DATA, ROW_BYTES, ZERO_ROW]] = 0, 1, -1
        warm(_stored_rows)

    def cache_stats(self) -> dict[str, dict[str, int]]:
        return {name: dict(table.counts) for name, table in self._disk_tables.items()}

    def _pool(
        self, segments: Ints, batch: int, ids: Array, offsets: Array, weights: Floats, out: Array, flags: int
    ) -> tuple[int, int]:
        offsets = offsets.astype(np.int64)  # the driver must see the very bounds by which addresses were placed
        listed = segments.tolist()
        firsts = [0, *itertools.accumulate(row[BAGS] if batch == BAGS_PER_SEGMENT else batch for row in listed)]
        bounds = offsets[firsts].tolist() if firsts[-1] == len(offsets) - 1 else [-1]
        if bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, len(ids)):
            return REFUSED, 0
        rows, addresses, bad = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), 0
        spans: dict[str, list[slice]] = {}
        for row, span in zip(listed, itertools.starmap(slice, itertools.pairwise(bounds)), strict=True):
            if (name := self.tables[row[FEATURE]].name) in self._numbering:
                bad += _stored_rows(self._numbering[name], ids[span].view(UINT8), ids.itemsize, rows[span], flags)
                spans.setdefault(name, []).append(span)
            else:
                addresses[span] = ids[span]
        if bad & BAD_IDS and not flags & SKIP_BAD_IDS:
            return REFUSED, 0
        fetches = [RowFetch(self._disk_tables[name], spans[name], rows, addresses) for name in spans]
        disks, threads = [self._disk_tables[name] for name in spans], self.tuner.workers(len(ids), out.nbytes)

        def attempt() -> int | None:
            with self._mutex if fetches else contextlib.nullcontext():
                if not all([fetch.locate() for fetch in fetches]):  # noqa: C419 - each must learn what it misses
                    return None
                skipped, _ = drive(threads, self.descriptors, segments, batch, addresses, offsets, weights, out, flags)
                for fetch in fetches:
                    fetch.fill_cache()
                return skipped

        for disk in disks:
            disk.require_usable()
        with contextlib.ExitStack() as writers_out:
            rounds = 0
            while (result := self.lock.read(attempt))[0] is None:
                if rounds == _ROUNDS_BESIDE_WRITERS:
                    writers_out.enter_context(self.lock.without_writers())
                for fetch in fetches:
                    fetch.read(everything=rounds >= _ROUNDS_TRUSTING_THE_CACHE)
                rounds += 1
        for disk in disks:  # an update may have failed since
            disk.require_usable()
        with self._mutex:
            for fetch in fetches:
                fetch.record_stats()
        skipped, revision = result
        return REFUSED if skipped is None or skipped == REFUSED else skipped + bad, revision
