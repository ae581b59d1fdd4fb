"""Lookups over tables on SSD: turn their ids into addresses of cached or freshly read rows, then pool as usual."""

import contextlib
import itertools
import threading
from collections.abc import Mapping

import numba
import numpy as np

from cpu_tbe.backends.ssd.cached_table import CachedTable, WantedRows
from cpu_tbe.codegen.intrinsics import address
from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.kernels.driver import BAGS, BAGS_PER_SEGMENT, FEATURE, REFUSED, SKIP_BAD_IDS, drive
from cpu_tbe.kernels.resolve import ADDRESSES, DATA, MAP_KIND, ROW_BYTES, ZERO_ROW, resolve
from cpu_tbe.system.arrays import UINT8, Array, Floats, Ints

# Other lookups may evict a row that was found, and updates may outdate one that was read. After this many
# rounds a lookup stops relying on the cache; after this many, it also keeps writers out for its last few rows.
_ROUNDS_TRUSTING_THE_CACHE, _ROUNDS_BESIDE_WRITERS = 2, 5


@native(readonly("int64"), readonly("uint8"), numba.int64, writable("int64"))
def _stored_rows(numbering: Ints, ids: Array, id_bytes: int, rows: Ints) -> int:
    return resolve(numbering, address(ids), id_bytes, rows)


class SsdPlan(Plan):
    waits = True

    def __init__(self, spec: PlanSpec, tables: Mapping[str, CachedTable], mutex: threading.Lock) -> None:
        super().__init__(spec)
        self._cached, self._mutex = tables, mutex
        self._numbering = {}  # tables whose "addresses" are their stored rows, with -1 for no row
        for row, table in zip(self.descriptors, spec.tables, strict=True):
            if not table.in_memory:
                row[MAP_KIND] = ADDRESSES
                self._numbering[table.name] = own = table.descriptor.copy()
                own[[DATA, ROW_BYTES, ZERO_ROW]] = 0, 1, -1
        warm(_stored_rows)

    def cache_stats(self) -> dict[str, dict[str, int]]:
        return {name: dict(table.counts) for name, table in self._cached.items()}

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
                bad += _stored_rows(self._numbering[name], ids[span].view(UINT8), ids.itemsize, rows[span])
                spans.setdefault(name, []).append(span)
            else:
                addresses[span] = ids[span]
        if bad and not flags & SKIP_BAD_IDS:
            return REFUSED, 0
        needs = [WantedRows(self._cached[name], own, rows, addresses) for name, own in spans.items()]
        disks, workers = [self._cached[name].disk for name in spans], self.tuner.workers(len(ids), out.nbytes)
        inputs = addresses.view(UINT8), 8, offsets.view(UINT8), 8, weights

        def attempt() -> int | None:
            with self._mutex if needs else contextlib.nullcontext():
                if not all([need.locate() for need in needs]):  # noqa: C419 - each must learn what it lacks
                    return None
                skipped = drive(workers, self.descriptors, segments, batch, *inputs, out.view(UINT8), flags)
                for need in needs:
                    need.offer()
                return skipped

        for disk in disks:
            disk.require_usable()
        with contextlib.ExitStack() as writers_out:
            rounds = 0
            while (result := self.lock.read(attempt))[0] is None:
                if rounds == _ROUNDS_BESIDE_WRITERS:
                    writers_out.enter_context(self.lock.without_writers())
                for need in needs:
                    need.fetch(everything=rounds >= _ROUNDS_TRUSTING_THE_CACHE)
                rounds += 1
        for disk in disks:  # an update may have failed since
            disk.require_usable()
        with self._mutex:
            for need in needs:
                need.count()
        skipped, revision = result
        return REFUSED if skipped is None or skipped == REFUSED else skipped + bad, revision
