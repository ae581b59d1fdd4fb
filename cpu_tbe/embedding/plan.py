"""The compiled form of a TBE's features, and the call into the driver."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.codegen.jit import compile_kernel
from cpu_tbe.embedding.feature import Feature
from cpu_tbe.embedding.refusals import Run, check_call
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.errors import BadOffsets, BadValue, InvalidInput
from cpu_tbe.kernels import driver
from cpu_tbe.kernels.driver import BAGS, BAGS_PER_SEGMENT, BY_KEY, CHECK_FIRST, FEATURE, REFUSED, drive
from cpu_tbe.kernels.pooling import OUTPUT_BYTES, Pooling, Variant
from cpu_tbe.kernels.resolve import TABLE_COLUMNS, UNKNOWN_KEY
from cpu_tbe.kernels.sequence import TORN
from cpu_tbe.kernels.tuning import Tuner
from cpu_tbe.system.arrays import Array, Floats, Ints, as_floats, as_integers
from cpu_tbe.system.memory import aligned_empty

# NumPy has no bfloat16, so those outputs are its bits.
OUTPUT_DTYPES: dict[str, np.dtype[Any]] = {
    "fp32": np.dtype("float32"),
    "fp16": np.dtype("float16"),
    "bf16": np.dtype("uint16"),
}
NO_WEIGHTS: Floats = np.empty(0, np.float32)
_WORTH_ALIGNING = 32 * 1024  # bytes of output


def checked_inputs(indices: ArrayLike, offsets: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array, Floats]:
    """Arrays that the driver can read. It checks their values."""
    ids, offsets = as_integers(indices, "indices"), as_integers(offsets, "offsets", 1, BadOffsets)
    if not len(offsets):
        raise BadOffsets("offsets cannot be empty; for no bags, pass [0]")
    if weights is None:
        return ids, offsets, NO_WEIGHTS
    weights = as_floats(weights, "weights", 1)
    if len(weights) != len(ids):
        raise InvalidInput(f"there are {len(ids)} ids but {len(weights)} weights")
    return ids, offsets, weights


@dataclass(frozen=True)
class PlanSpec:
    features: Sequence[Feature]
    tables: Sequence[StoredTable]  # of each feature
    lock: SequenceLock
    threads: int
    output: str
    skip_bad_ids: bool


class Plan:
    """Kernels and table addresses for a list of features. It keeps its tables alive, and so their addresses valid."""

    waits = False  # for a disk or a network, so that it does not belong on an event loop

    def __init__(self, spec: PlanSpec) -> None:
        features, tables, output, threads = spec.features, spec.tables, spec.output, spec.threads
        self.features, self.tables, self.lock = features, tables, spec.lock
        self.output, self.dtype = output, OUTPUT_DTYPES[output]
        self.dims: Ints = np.array([table.dim for table in tables], np.int64)
        self.unpooled = np.array([feature.pooling == "none" for feature in features])
        self.skipped_ids = self.unknown_keys = 0
        self._has_text_keys = any(table.key_map and table.key_map.settings.type == "text" for table in tables)
        self._counting = threading.Lock()
        self._flags = driver.SKIP_BAD_IDS if spec.skip_bad_ids else 0
        self.descriptors = np.zeros((len(features), driver.PLAN_COLUMNS), np.int64)
        for row, feature, table in zip(self.descriptors, features, tables, strict=True):
            row[:TABLE_COLUMNS] = table.descriptor
            for variant in Variant:
                row[driver.CACHED + variant] = compile_kernel(Pooling(table.codec.format, table.dim, output, variant))
            row[driver.MEAN] = feature.pooling == "mean"
            row[driver.OUT_BYTES] = table.dim * OUTPUT_BYTES[output]
        self.tuner = Tuner(self.descriptors, threads)
        driver.warm_driver(threads)

    def side_by_side(self, features: Sequence[int]) -> Ints:
        """Segments that put these features next to each other in [batch, their total dim]."""
        widths = self.dims[features] * self.dtype.itemsize
        segments = np.zeros((len(widths), 4), np.int64)
        segments[:, FEATURE] = features
        segments[:, driver.OUT_AT] = np.cumsum(widths) - widths
        segments[:, driver.OUT_STRIDE] = widths.sum()
        return segments

    def new_output(self, rows: int, columns: int) -> Array:
        size = rows * columns * self.dtype.itemsize
        if size < _WORTH_ALIGNING:
            return np.empty((rows, columns), self.dtype)
        return aligned_empty(size).view(self.dtype).reshape(rows, columns)

    def run(
        self, segments: Ints, batch: int, ids: Array, offsets: Array, weights: Floats, out: Array, flags: int = 0
    ) -> int:
        """Pool into the 2-D `out`, which the segments must fit, and return the revision that was read.

        With CHECK_FIRST, a refused id leaves `out` untouched, for the price of a second pass over the ids.
        With BY_KEY, the ids of keyed tables are their int64 keys, and not their rows.
        """
        if flags & BY_KEY:  # a first try may pool rows, and a second find that one of its keys has been deleted
            pooled = self.new_output(*out.shape) if flags & CHECK_FIRST else out
            call = segments, batch, ids, offsets, weights, pooled, BY_KEY | self._flags
            missed, revision = self.lock.read_or_refuse(self._pool_by_key, *call)
            if pooled is not out:
                out[:] = pooled
        else:
            missed, revision = self._pool(segments, batch, ids, offsets, weights, out, flags | self._flags)
            if missed == REFUSED:
                check_call(self.runs(segments, batch), ids, offsets, weights, self._flags)
        if missed == REFUSED:
            raise InvalidInput("the ids, offsets or weights changed during the lookup")
        if missed:
            with self._counting:
                self.unknown_keys += missed // UNKNOWN_KEY
                self.skipped_ids += missed % UNKNOWN_KEY
        self.tuner.notice(segments, batch, ids, offsets, out.nbytes)
        if self.output == "fp16" and driver.has_infinite_half(out.view(np.uint16)):
            raise BadValue('a pooled value is beyond fp16\'s 65504; use output="fp32" or "bf16"')
        return revision

    def _pool_by_key(
        self, segments: Ints, batch: int, ids: Array, offsets: Array, weights: Floats, out: Array, flags: int
    ) -> int:
        missed, _ = self._pool(segments, batch, ids, offsets, weights, out, flags)
        if missed == REFUSED or (missed % UNKNOWN_KEY and self._has_text_keys):  # their ids are never skipped
            check_call(self.runs(segments, batch), ids, offsets, weights, flags)
        return missed

    def _pool(
        self, segments: Ints, batch: int, ids: Array, offsets: Array, weights: Floats, out: Array, flags: int
    ) -> tuple[int, int]:
        """What `resolve` counted, or REFUSED, and the revision. A row store's plan overrides this."""
        workers, lock = self.tuner.workers(len(ids), out.nbytes), self.lock
        result = drive(workers, self.descriptors, segments, batch, ids, offsets, weights, out, flags, lock.address)
        if result[1] != TORN:
            return result
        call = partial(drive, workers, self.descriptors, segments, batch, ids, offsets, weights, out, flags)
        (skipped, _), revision = lock.read(call, tried=1)
        return skipped, revision

    def cache_stats(self) -> dict[str, dict[str, int]]:
        return {}

    def runs(self, segments: Ints, batch: int) -> list[Run]:
        return [
            (self.features[row[FEATURE]], self.tables[row[FEATURE]], row[BAGS] if batch == BAGS_PER_SEGMENT else batch)
            for row in segments.tolist()
        ]
