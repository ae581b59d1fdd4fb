"""Table-batched embeddings: many features looked up in one call, beside updates."""

import threading
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.embedding import variable
from cpu_tbe.embedding.change import Change, Updates
from cpu_tbe.embedding.feature import Feature
from cpu_tbe.embedding.keys import IdLists
from cpu_tbe.embedding.plain_updates import PlainUpdates
from cpu_tbe.embedding.plan import OUTPUT_DTYPES, PlanSpec, checked_inputs
from cpu_tbe.embedding.row_store import MEMORY
from cpu_tbe.embedding.search import Found, Metric, Search
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.table import Table, common_lock
from cpu_tbe.embedding.updates import HeadStore, Prepared, prepare
from cpu_tbe.errors import BadOffsets, InvalidInput, shown, unknown
from cpu_tbe.kernels.driver import BY_KEY, CHECK_FIRST
from cpu_tbe.system.arrays import Array, as_array, as_count
from cpu_tbe.system.cgroups import usable_cpus

Named = TypeVar("Named", Table, Feature)
MAX_THREADS = 4096


def _by_name(items: Iterable[Named], kind: type[Named]) -> dict[str, Named]:
    word = kind.__name__.lower()
    if not isinstance(items, Iterable):
        raise InvalidInput(f"{word}s must be a list of cpu_tbe.{kind.__name__}, not {shown(items)}")
    found: dict[str, Named] = {}
    for item in items:
        if not isinstance(item, kind):
            raise InvalidInput(f"{word}s must be cpu_tbe.{kind.__name__} objects, not {shown(item)}")
        if item.name in found:
            raise InvalidInput(f"two {word}s are named {item.name!r}")
        found[item.name] = item
    if not found:
        raise InvalidInput(f"a TBE needs at least one {word}")
    return found


class TBE:
    """Table-batched embeddings: looks up many features in one native call, safely from any thread.

    `features` are in output order, and default to one sum feature for each table. `threads` is the most that one call
    may use, by default every core. `output` is the type of the results. NumPy has no bf16, so that gives a uint16 array
    of its bits. With `on_bad_id="skip"`, an id outside its table counts as padding, and in `skipped_ids`.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        features: Iterable[Feature] | None = None,
        threads: int | None = None,
        *,
        output: Literal["fp32", "fp16", "bf16"] = "fp32",
        on_bad_id: Literal["raise", "skip"] = "raise",
        _lock: SequenceLock | None = None,
        _head: HeadStore | None = None,
    ) -> None:
        self._tables = _by_name(tables, Table)
        listed = tuple(_by_name(map(Feature, self._tables) if features is None else features, Feature).values())
        for feature in listed:
            if feature.table not in self._tables:
                raise unknown(f"table for feature {feature.name!r}:", feature.table, self._tables)
        for option, value, choices in (
            ("output", output, [*OUTPUT_DTYPES]),
            ("on_bad_id", on_bad_id, ["raise", "skip"]),
        ):
            if value not in choices:
                raise unknown(option, value, choices)
        self._threads = usable_cpus() if threads is None else as_count(threads, "threads", 1, MAX_THREADS)
        self._on_bad_id = on_bad_id
        spec = PlanSpec(
            listed,
            [self._tables[feature.table] for feature in listed],
            common_lock(self._tables.values(), _lock),
            self._threads,
            output,
            skip_bad_ids=on_bad_id == "skip",
        )
        stores = {table.store for table in self._tables.values()} - {MEMORY}
        if len(stores) > 1:
            raise InvalidInput("a TBE cannot mix the sharded or SSD tables of different models")
        self.plan = plan = next(iter(stores), MEMORY).plan(spec)
        self._flags = BY_KEY if any(table.key_map for table in spec.tables) else 0
        self._plain_updates = PlainUpdates(self._tables.values(), plan.lock)
        self._segments = plan.side_by_side(range(len(listed)))
        self._total_dim = int(plan.dims.sum())
        self._pools_all = not plan.unpooled.any()
        self._skipped_rows = self._evicted_keys = 0
        self.head_store = _head  # of the model that it is part of
        self._counting = threading.Lock()

    @property
    def tables(self) -> Mapping[str, Table]:
        return MappingProxyType(self._tables)

    @property
    def features(self) -> tuple[Feature, ...]:
        return tuple(self.plan.features)

    @property
    def total_dim(self) -> int:
        """The width of a pooled lookup: the sum of the features' dims."""
        return self._total_dim

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def revision(self) -> int:
        return self.plan.lock.revision

    @property
    def skipped_ids(self) -> int:
        """How many bad ids `on_bad_id="skip"` has passed over."""
        return self.plan.skipped_ids

    @property
    def unknown_keys(self) -> int:
        """How many keys were not in their table, and read its fallback row."""
        return self.plan.unknown_keys

    @property
    def skipped_rows(self) -> int:
        """How many updated rows were left out because they are pruned."""
        return self._skipped_rows

    @property
    def evicted_keys(self) -> int:
        """How many keys its updates have evicted."""
        return self._evicted_keys

    def lookup(
        self, indices: ArrayLike, offsets: ArrayLike, weights: ArrayLike | None = None, *, out: Array | None = None
    ) -> Array:
        """Pool bags into [batch, total_dim], or with unpooled features, gather rows into [ids, dim].

        `indices` [ids] has all of the first feature's ids, then the next one's. `offsets` [features * batch + 1] has
        where each bag starts, and then the number of ids. Id -1 is padding, except in a keyed table, which takes its
        int64 keys. `weights` [ids] scales the rows. Contiguous int32, int64 and float32 arrays are read in place.

        `out` is a contiguous array of the result's shape and type, which is filled and returned. Bad input raises
        `BadId`, `BadOffsets` or `InvalidInput`, and leaves it untouched. A sum beyond float32 is infinite.
        """
        plan, segments = self.plan, self._segments
        ids, offsets, weights = checked_inputs(indices, offsets, weights)
        batch, extra = divmod(len(offsets) - 1, len(segments))
        if extra:
            raise BadOffsets(f"{len(segments)} features need {len(segments)} * batch + 1 offsets, not {len(offsets)}")
        shape = batch, self._total_dim
        if not self._pools_all:
            shape = len(ids), int(plan.dims[0])
            segments, batch, offsets = variable.as_sequences(plan, batch, offsets, len(ids))
        if out is None:
            out, flags = plan.new_output(*shape), self._flags
        else:
            self._check_out(out, shape, ids, offsets, weights)
            flags = self._flags | CHECK_FIRST
        plan.run(segments, batch, ids, offsets, weights, out, flags)
        return out

    def lookup_variable(
        self,
        indices: ArrayLike,
        offsets: ArrayLike,
        batch_sizes: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        inverse_indices: ArrayLike | None = None,
    ) -> Array | list[Array]:
        """Look up features that each have their own number of bags.

        - `batch_sizes` [features]: returns a list with one [its batch, dim] array for each feature, or
          [its ids, dim] for an unpooled one.
        - `batch_sizes` [features][ranks], as in FBGEMM: bags are ordered feature, rank, sample; returns one flat
          array ordered rank, feature, sample, dimension.
        - With `inverse_indices` [features, batch], as in TorchRec: returns [batch, total dim], where sample b
          has bag `inverse_indices[f][b]` of feature f, counted over all ranks.
        """
        plan = self.plan
        ids, offsets, weights = checked_inputs(indices, offsets, weights)
        per_rank = _is_nested(batch_sizes)
        sizes = variable.checked_batch_sizes(plan, batch_sizes, 2 if per_rank else 1, offsets)
        if inverse_indices is None:
            flat, values = variable.pool_flat(plan, self._flags, sizes, ids, offsets, weights)
            return flat if per_rank else variable.split_by_feature(plan, flat, values)
        if not self._pools_all:
            raise InvalidInput('inverse_indices need one row for each bag, which pooling "none" does not give')
        sizes = sizes.sum(axis=1, keepdims=True)
        inverse = variable.checked_inverse(plan, inverse_indices, sizes)
        pooled = variable.split_by_feature(plan, *variable.pool_flat(plan, self._flags, sizes, ids, offsets, weights))
        return variable.expand_features(plan, pooled, inverse)

    def search(
        self,
        table: str,
        queries: ArrayLike,
        k: int = 100,
        metric: Metric = "dot",
        exclude: IdLists | None = None,
        allow: IdLists | None = None,
    ) -> Found:
        """Find the `k` rows of `table` that score highest with each of `queries` [n, dim]. Updates wait meanwhile.

        Returns their ids or keys and their scores, each [n, k] with the best first. If fewer rows pass, the rest have
        the id -1, or None for text keys, and score minus infinity. `metric` is "dot" or "cosine". `exclude` and `allow`
        have a list of ids for each query. A query that is not finite raises `BadValue`.
        """
        if table not in self._tables:
            raise unknown("table", table, self._tables)
        queries = as_array(queries, "queries", 2)
        search = Search(self._tables[table], len(queries), k, metric, exclude, allow)
        checked = search.checked(queries)
        search.warm(self._threads)
        with self.plan.lock.without_writers():
            return search.run(checked, self._threads)

    def update(self, updates: Updates | Change, *, allow_stale: bool = False) -> int:
        """Overwrite rows, given as {table: (ids [n], rows [n, dim])}, and return the new revision.

        Ids are row numbers before pruning, and the last row for a repeated id wins. A keyed table takes
        {"keys": keys, "rows": rows, "delete": keys} instead. Packed rows are uint8 [n, bytes], and are given as
        {"ids": ids, "rows": packed, "format": "int8"}.

        The update is all or nothing. It raises `BadId`, `BadValue` or `TableFull` for what a table cannot take, and
        without `allow_stale`, `StaleVectors` if it changes what a model's item vectors were computed from.
        """
        if type(updates) is dict and (revision := self._plain_updates.apply(updates)) is not None:
            return revision
        prepared = prepare(self._tables, Change.of(updates, None, allow_stale), self.head_store)
        if not (prepared.unplaced or prepared.head_to_stage or prepared.vectors):
            return self._apply(prepared)
        with self.plan.lock.placing.exclusive():
            return self._apply(prepared.place(strict=True))

    def update_with(self, compute: Callable[[], Updates]) -> int:
        """As `update`, for rows that are computed from the model. No head weight or tower's table changes meanwhile."""
        with self.plan.lock.placing.exclusive():
            return self._apply(prepare(self._tables, Change.of(compute())).place(strict=True))

    def _apply(self, prepared: Prepared) -> int:
        revision = prepared.apply(self.plan.lock)
        with self._counting:
            self._skipped_rows += prepared.pruned_rows
            self._evicted_keys += prepared.key_counts.evicted if prepared.key_counts else 0
        return revision

    def cache_stats(self) -> dict[str, dict[str, int]]:
        """For each table on SSD, this process's `hits`, `misses`, `evictions` and `bytes_read`."""
        return self.plan.cache_stats()

    def explain(self) -> str:
        """Describe each feature's traffic so far, and the kernel that was chosen for it."""
        return self.plan.tuner.explain(
            [
                f"{feature.name} ({table.name}: {table.format}, dim {table.dim}, {feature.pooling})"
                for feature, table in zip(self.plan.features, self.plan.tables, strict=True)
            ]
        )

    def _check_out(self, out: Any, shape: tuple[int, int], *inputs: Array) -> None:
        dtype = self.plan.dtype
        if not isinstance(out, np.ndarray) or out.shape != shape or out.dtype != dtype:
            found = f"{out.dtype} {out.shape}" if isinstance(out, np.ndarray) else type(out).__name__
            raise InvalidInput(f"out must be a NumPy array of {dtype} {shape}, not {found}")
        if not out.flags.carray:
            raise InvalidInput("out must be writable, aligned and contiguous in row order")
        if any(np.may_share_memory(out, array) for array in inputs):
            raise InvalidInput("out overlaps the ids, offsets or weights")

    def __repr__(self) -> str:
        return f"TBE({len(self._tables)} tables, {len(self._segments)} features, revision {self.revision})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A plan holds addresses, so a copy is built afresh.
        return _rebuild, (list(self._tables.values()), self.features, self._threads, self.plan.output, self._on_bad_id)


def _rebuild(tables: list[Table], features: tuple[Feature, ...], threads: int, output: Any, on_bad_id: Any) -> TBE:
    return TBE(tables, features, threads, output=output, on_bad_id=on_bad_id)


def _is_nested(batch_sizes: Any) -> bool:
    if isinstance(batch_sizes, list | tuple):
        return bool(batch_sizes) and (isinstance(batch_sizes[0], list | tuple) or np.ndim(batch_sizes[0]) > 0)
    return getattr(batch_sizes, "ndim", 1) == 2
