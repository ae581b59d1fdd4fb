"""Changes in steps: `prepare` and `place` do all that can fail, and `apply` needs only memory and the lock.

`prepare` needs no lock. `place` chooses the rows for keys and joins head weights to the current ones, so no other
writer may come between it and `apply`. A server logs the change between those two.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding.change import UNSTATED, Change, Placement, TableChange
from cpu_tbe.embedding.key_changes import check_ids, distinct_keys, refuse_respelled, require_same_keys
from cpu_tbe.embedding.key_map import KeyMap, commit_growth
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.placing import FutureKeys, KeyCounts
from cpu_tbe.embedding.row_store import RowStore, RowWrite
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, shown, unknown
from cpu_tbe.formats import BY_NAME
from cpu_tbe.kernels.resolve import PRUNED, to_stored_rows
from cpu_tbe.kernels.scatter import warm_scatter
from cpu_tbe.system.arrays import UINT8, Array, Floats


class KeyWrite(NamedTuple):
    table: Table
    key_map: KeyMap
    keys: Keys
    placement: Placement


class HeadWrite(NamedTuple):
    share: Callable[[], None]  # before the sequence lock is taken
    switch: Callable[[], None]  # inside it
    tensors: Mapping[str, Array]  # of the graph, afterwards


class HeadStore(Protocol):
    """Whatever holds a model's head weights."""

    def checked(self, given: Mapping[str, Floats]) -> dict[str, Floats]:
        """Private copies, once their names, shapes and values are known to fit."""

    def stage(self, given: Mapping[str, Floats]) -> HeadWrite:
        """Do all that can fail in joining checked weights to the current ones."""


class VectorStore(Protocol):
    """Whatever knows which of a model's tables of item vectors are stale."""

    def stale_after(self, placed: "Prepared", refuse: bool) -> tuple[str, ...] | None:
        """None if neither that nor their towers' tables change. With `refuse`, raises unless the change allows it."""

    def set_stale(self, tables: Iterable[str]) -> None: ...

    def notices(self, placed: "Prepared") -> list[Callable[[], None]]:
        """Writes that tell whatever recomputes vectors of this change."""


class Prepared(NamedTuple):
    """A change that is known to fit, but for the keys of `unplaced` tables, the `head_to_stage` and the `vectors`."""

    change: Change  # packed, and with its pruned rows, for a replay onto a snapshot that keeps them
    tables: Mapping[str, Table]
    writes: Sequence[RowWrite]
    staged: Sequence[Callable[[], None]] = ()  # one for each row store
    key_writes: Sequence[KeyWrite] = ()
    unplaced: Sequence[str] = ()
    key_counts: KeyCounts | None = None  # over all tables, once it has placed keys
    head_to_stage: HeadStore | None = None
    head_write: HeadWrite | None = None
    vectors: VectorStore | None = None  # that it may affect
    whole: Sequence[str] = ()  # once it is placed: the keyed tables that will hold no key but those that it writes
    stale: tuple[str, ...] | None = None  # likewise, from `VectorStore.stale_after`

    @property
    def rows(self) -> int:
        return sum(len(write.rows) for write in self.writes)

    @property
    def pruned_rows(self) -> int:
        return sum(len(part.rows) for part in self.change.tables.values()) - self.rows

    def place(self, future_keys: dict[str, FutureKeys] | None = None, strict: bool = False) -> "Prepared":
        """With its keys in rows. Changes that will be applied in turn share one `future_keys`, which starts empty.

        Only the last of them may have head weights, or a `stale`. If `strict`, which a replay is not, it refuses what
        would leave item vectors stale, and a deletion of a misspelled key.
        """
        head_write = self.head_to_stage.stage(self.change.head) if self.head_to_stage else self.head_write
        future_keys = {} if future_keys is None else future_keys
        placed, counts = self._place_keys(future_keys, strict) if self.unplaced else (self, {})
        placed = placed._replace(head_to_stage=None, head_write=head_write) if head_write else placed
        if self.vectors and (stale := self.vectors.stale_after(placed, strict)) is not None:
            placed = placed._replace(staged=[*placed.staged, partial(self.vectors.set_stale, stale)], stale=stale)
        if self.vectors and (notices := self.vectors.notices(placed)):
            placed = placed._replace(staged=[*placed.staged, *notices])
        for name in self.unplaced:  # only now is it sure to be applied
            future_keys[name].add(placed.change.tables[name], counts[name])
        return placed

    def _place_keys(self, future_keys: dict[str, FutureKeys], strict: bool) -> tuple["Prepared", dict[str, KeyCounts]]:
        changes, counts, whole = dict(self.change.tables), {}, list[str]()
        for name in self.unplaced:
            key_map, change = self.tables[name].key_map, changes[name]
            assert key_map is not None and change.keys is not None and change.deleted is not None
            future = future_keys[name] = future_keys.get(name) or FutureKeys(key_map)
            placement, counts[name] = future.place(change.keys, change.deleted)
            changes[name] = change._replace(placement=placement)
            if strict and counts[name].deleted < len(change.deleted):
                absent = change.deleted.take(np.flatnonzero(key_map.find(change.deleted) < 0))
                refuse_respelled(key_map, absent, "delete")
            whole += [name] * (future.count_after(counts[name]) == len(change.keys))
        placed = _staged(self.tables, replace(self.change, tables=changes), self.writes, self.unplaced)
        return placed._replace(key_counts=KeyCounts(*map(sum, zip(*counts.values(), strict=True))), whole=whole), counts

    def apply(
        self, lock: SequenceLock, revision: int | None = None, pack_head: Callable[[], None] | None = None
    ) -> int:
        """Write it as one revision, the next unless one is given, and return that.

        `pack_head` has other processes pack new head weights, once those are shared and before they take over.
        """
        assert not self.unplaced and not self.head_to_stage
        if self.head_write:
            self.head_write.share()
            if pack_head:
                pack_head()
        elif not self.key_writes:  # rows alone need no room made
            return lock.write(self._write, revision)
        for table, key_map, keys, placement in self.key_writes:
            if table.in_memory:
                commit_growth(table.data, key_map.end, int(placement.rows.max(initial=0)) + 1 - key_map.end)
            key_map.make_room(keys, placement)
        revision = lock.write(self._write_even_if_interrupted, revision)
        for _, key_map, _, _ in self.key_writes:
            key_map.release_old_index()
        return revision

    def _write(self) -> None:
        for write in self.staged:
            write()
        for _, key_map, keys, placement in self.key_writes:
            key_map.write(keys, placement)
        if self.head_write:
            self.head_write.switch()

    def _write_even_if_interrupted(self) -> None:
        try:
            self._write()
        except BaseException:  # such as KeyboardInterrupt, which must not leave a new row under its old key
            self._write()
            raise


def prepare(tables: Mapping[str, Table], change: Change, head: HeadStore | None = None) -> Prepared:
    """Check the ids, keys and head weights, and quantize the rows. The keys of a change from the log are placed."""
    if change.head and head is None:
        raise InvalidInput(f"the update has head weight {shown(next(iter(change.head)))}, but the model has no head")
    weights, prepared = head.checked(change.head) if head and change.head else {}, _prepare_tables(tables, change)
    vectors = None
    for name in tables if weights or change.stale is not None else change.tables:
        vectors = vectors or tables[name].vectors
    if not (weights or vectors):
        return prepared
    checked = replace(prepared.change, head=weights, allow_stale=change.allow_stale, stale=change.stale)
    return prepared._replace(change=checked, head_to_stage=head if weights else None, vectors=vectors)


def _prepare_tables(tables: Mapping[str, Table], change: Change) -> Prepared:
    packed, writes, keyed = {}, [], []
    for name, part in change.tables.items():
        if name not in tables:
            raise unknown("table", name, tables)
        table, ids = tables[name], part.ids.astype(np.int64)
        if table.has_copy and (len(part.rows) or part.deleted):
            raise InvalidInput(
                f"table {name!r} takes no updates: the model also uses it whole, from a copy that they would not "
                "reach; refresh to a new snapshot instead"
            )
        if table.key_map is not None:
            check_ids(table.key_map, ids)
            fitted = TableChange(
                ids, _packed(table, part), table.format, table.dim, None, part.keys, part.deleted, part.placement
            )
            fitted = fitted if fitted.placement else distinct_keys(table.key_map, fitted)
            if len(fitted.rows) or fitted.deleted or (fitted.placement and len(fitted.placement.freed)):
                packed[name] = fitted
                keyed.append(name)
            continue
        if part.is_by_key:
            raise InvalidInput(f"table {name!r} has no keys; update it by row number, with ids and rows")
        stored, data = table.stored_rows_for(ids), _packed(table, part)
        if len(ids):
            packed[name] = TableChange(ids, data, table.format, table.dim)
            kept = stored != PRUNED if table.pruning else slice(None)
            writes.append(RowWrite(table, stored[kept], data[kept]))
    if any(packed[name].placement is None for name in keyed):
        require_same_keys(tables, packed)
        return Prepared(Change(packed), tables, writes, unplaced=keyed)
    return _staged(tables, Change(packed), writes, keyed)


def _staged(tables: Mapping[str, Table], change: Change, writes: Sequence[RowWrite], keyed: Sequence[str]) -> Prepared:
    """`writes` are those of the tables that are not `keyed`."""
    writes, key_writes, by_store = list(writes), [], dict[RowStore, list[RowWrite]]()
    for name in keyed:
        table, part = tables[name], change.tables[name]
        assert table.key_map is not None and part.keys is not None and part.placement
        key_writes.append(KeyWrite(table, table.key_map, part.keys, part.placement))
        table.stored_rows_for(part.placement.freed)  # native code will trust them
        writes.append(
            RowWrite(table, table.stored_rows_for(np.concatenate([part.ids, part.placement.rows])), part.rows)
        )
    for write in writes:
        by_store.setdefault(tables[write.table.name].store, []).append(write)
    staged = [store.stage(held) for store, held in by_store.items()]
    return Prepared(change, tables, writes, staged, key_writes)


def _packed(table: Table, change: TableChange) -> np.ndarray:
    rows, codec = change.rows, table.codec
    if change.format == UNSTATED:
        _require_one_reading(table, rows.shape[1])
    elif change.format not in (None, table.format):
        raise InvalidInput(f"table {table.name!r} is {table.format}, but the update's rows are {shown(change.format)}")
    if change.dim not in (None, table.dim):
        raise InvalidInput(f"table {table.name!r} has dim {table.dim}, but the update's rows have dim {change.dim}")
    if rows.shape == (0, 0):  # an empty list has no width
        rows = np.empty((0, table.dim), np.float32)
    change.check_count(table.name)
    packed = np.empty((len(rows), codec.row_bytes), UINT8)
    (codec.copy if rows.dtype == UINT8 else codec.encode)(rows, packed, change.name_of)
    return packed


def _require_one_reading(table: Table, width: int) -> None:
    """Bytes are taken as packed in the table's format only if their width fits nothing else."""
    dim = table.dim
    readings = [f"packed {name}" for name, f in BY_NAME.items() if f.suits(dim) and f.row_bytes(dim) == width]
    readings += ["plain numbers"] * (width == dim)
    if width == table.codec.row_bytes and len(readings) > 1:
        raise InvalidInput(
            f"table {table.name!r}: rows of {width} uint8 values could be {' or '.join(readings)}; give numbers as "
            f'floats, and packed rows with their format, as {{"ids": ..., "rows": ..., "format": "{table.format}"}}'
        )


def warm_updates(tables: Iterable[Table]) -> None:
    """Compile everything that an update to these tables needs."""
    warm(to_stored_rows)
    for table in tables:
        warm_scatter([table.codec.row_bytes] if table.in_memory else [])
        table.codec.warm()
        if table.key_map is not None:
            table.key_map.warm()
