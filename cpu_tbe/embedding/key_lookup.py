"""Lookups in which some ids are int64 keys: turn those into rows, then pool as usual, all within one revision."""

import threading
from typing import NamedTuple

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, fetch_add, load_integer
from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.codegen.parallel import on_threads
from cpu_tbe.embedding.plan import Plan
from cpu_tbe.embedding.refusals import check_offsets
from cpu_tbe.errors import BadId, InvalidInput
from cpu_tbe.kernels.driver import FEATURE, checked_offsets, first_bags
from cpu_tbe.kernels.hash_map import ABSENT, find_integers
from cpu_tbe.kernels.resolve import PADDING
from cpu_tbe.kernels.threads import Threaded, workers_for
from cpu_tbe.system.arrays import UINT8, Array, Bytes, Floats, Ints, address_of

# A row for each feature: the address of its key map or 0; what an unknown key or a bad id becomes; the ids' limit.
_MAP, _INSTEAD, _LIMIT = range(3)
_REFUSE, _TEXT = -2, -1  # as _INSTEAD, and as _MAP
_CLAIMED, _FELL_BACK, _NO_ROW = range(3)  # counters
_NANOSECONDS_PER_KEY, _SHARES_PER_WORKER = 15, 4


class _Job(NamedTuple):
    features: Ints
    segments: Ints
    bounds: Ints  # where each segment's ids start, then where the last one's end
    ids: int  # an address
    id_bytes: int
    rows: Ints
    share: int  # how many ids a worker claims at once
    counters: Ints


@native(borrows=True)
def _resolve_run(feature: Ints, ids: int, id_bytes: int, rows: Ints) -> int:
    """Returns how many ids were replaced."""
    instead, limit, others = feature[_INSTEAD], feature[_LIMIT], 0
    if feature[_MAP] > 0:
        find_integers(feature[_MAP], ids, id_bytes, rows)
        for at in range(len(rows)):
            rows[at], others = instead if rows[at] == ABSENT else rows[at], others + int(rows[at] == ABSENT)
        return others
    for at in range(len(rows)):
        row = load_integer(ids, id_bytes, at)
        is_bad = feature[_MAP] == _TEXT or not PADDING <= row < limit
        rows[at], others = instead if is_bad else row, others + int(is_bad)
    return others


@native(borrows=True)
def _work(job: _Job) -> None:
    while True:
        first = fetch_add(address(job.counters) + 8 * _CLAIMED, job.share)
        if first >= len(job.rows):
            return
        for segment in range(len(job.segments)):
            start, stop = max(job.bounds[segment], first), min(job.bounds[segment + 1], first + job.share)
            if start < stop:
                feature = job.features[job.segments[segment, FEATURE]]
                others = _resolve_run(feature, job.ids + start * job.id_bytes, job.id_bytes, job.rows[start:stop])
                fetch_add(address(job.counters) + 8 * (_FELL_BACK if feature[_INSTEAD] >= 0 else _NO_ROW), others)


def _resolve(
    workers: int, features: Ints, segments: Ints, bounds: Ints, ids: Bytes, id_bytes: int, rows: Ints
) -> tuple[int, int]:
    """Fill `rows`. Returns how many ids read a fallback row, and how many read none."""
    counters, share = np.zeros(3, np.int64), len(rows) // (_SHARES_PER_WORKER * workers - _SHARES_PER_WORKER + 1) + 1
    on_threads(workers, _work, (_Job(features, segments, bounds, address(ids), id_bytes, rows, share, counters),))
    return counters[_FELL_BACK], counters[_NO_ROW]


_MATRIX = readonly("int64", 2)
_resolve_keys = Threaded(
    _resolve, _MATRIX, _MATRIX, readonly("int64"), readonly("uint8"), numba.int64, writable("int64")
)


@native(_MATRIX, numba.int64, readonly("uint8"), numba.int64, numba.int64)
def _segment_bounds(segments: Ints, batch: int, raw_offsets: Bytes, width: int, ids: int) -> tuple[Ints, Ints]:
    """A private copy of the offsets, and the bounds of the segments' ids, which are empty unless the copy is sound."""
    (offsets, sound), bounds = checked_offsets(raw_offsets, width, ids), first_bags(segments, batch)
    if not sound or bounds[-1] != len(offsets) - 1:
        return offsets, bounds[:0]
    for at in range(len(bounds)):
        bounds[at] = offsets[bounds[at]]
    return offsets, bounds


class KeyLookup:
    """Stands in front of a plan, which takes rows, so it serves every row store."""

    def __init__(self, plan: Plan, threads: int, skip_bad_ids: bool) -> None:
        self._plan, self._threads = plan, threads
        self.skipped_ids = self.unknown_keys = 0
        self._counting = threading.Lock()
        self._features = np.empty((len(plan.tables), 3), np.int64)
        for row, table in zip(self._features, plan.tables, strict=True):
            row[:] = 0, PADDING if skip_bad_ids else _REFUSE, table.rows
            if (key_map := table.key_map) is None:
                continue
            if key_map.settings.type == "text":
                row[[_MAP, _INSTEAD]] = _TEXT, _REFUSE
            else:
                fallback = key_map.settings.fallback
                row[[_MAP, _INSTEAD]] = address_of(key_map.descriptor), row[_INSTEAD] if fallback is None else fallback
        _resolve_keys.warm(threads)
        warm(_segment_bounds)

    def run(
        self,
        segments: Ints,
        batch: int,
        ids: Array,
        offsets: Array,
        weights: Floats,
        out: Array,
        check_first: bool = False,
    ) -> int:
        """As `Plan.run`."""
        plan, rows = self._plan, np.empty(len(ids), np.int64)
        offsets, bounds = _segment_bounds(segments, batch, offsets.view(UINT8), offsets.itemsize, len(ids))
        if not len(bounds):
            check_offsets(plan.runs(segments, batch), offsets, len(ids))
        workers = workers_for(len(ids) * _NANOSECONDS_PER_KEY, self._threads)
        # A first try may pool rows, and a second find that one of its keys has been deleted.
        pooled = plan.new_output(*out.shape) if check_first else out

        def attempt() -> tuple[int, int]:
            counts = _resolve_keys(workers, self._features, segments, bounds, ids.view(UINT8), ids.itemsize, rows)
            if counts[1] and (refused := np.flatnonzero(rows == _REFUSE)).size:
                at = int(refused[0])
                raise self._refusal(segments[np.searchsorted(bounds, at, "right") - 1, FEATURE], int(ids[at]), at)
            plan.run(segments, batch, rows, offsets, weights, pooled)
            return counts

        (unknown, skipped), revision = plan.lock.read_or_refuse(attempt)
        if pooled is not out:
            out[:] = pooled
        if unknown or skipped:
            with self._counting:
                self.unknown_keys, self.skipped_ids = self.unknown_keys + unknown, self.skipped_ids + skipped
        return revision

    def _refusal(self, feature: int, given: int, at: int) -> InvalidInput:
        table = self._plan.tables[feature]
        where = f"feature {self._plan.features[feature].name!r}, table {table.name!r}"
        if table.key_map is None:
            return BadId(
                f"{where}: id {given} at position {at} is outside [0, {table.rows}), and is not the padding id -1"
            )
        if table.key_map.settings.type == "text":
            return InvalidInput(
                f"{where}: its keys are text, which a TBE does not take; use Model.from_tbe(tbe).lookup"
            )
        return BadId(f"{where}: key {given} at position {at} is not in the table, which has no fallback row")
