"""Changes in two steps: `prepare` does all that can fail, and `apply` cannot. A server logs between the two."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cpu_tbe.codegen.jit import warm
from cpu_tbe.embedding.change import Change, TableChange
from cpu_tbe.embedding.row_store import RowStore, RowWrite
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, shown, unknown
from cpu_tbe.kernels.resolve import PRUNED, to_stored_rows
from cpu_tbe.kernels.scatter import warm_scatter
from cpu_tbe.system.arrays import UINT8


class Prepared(NamedTuple):
    """A change that is known to fit."""

    change: Change  # packed, and with its pruned rows, for a replay onto a snapshot that keeps them
    writes: Sequence[RowWrite]
    staged: Sequence[Callable[[], None]]  # one for each row store

    @property
    def rows(self) -> int:
        return sum(len(write.rows) for write in self.writes)

    @property
    def pruned_rows(self) -> int:
        return sum(len(rows.ids) for rows in self.change.tables.values()) - self.rows

    def apply(self, lock: SequenceLock, revision: int | None = None) -> int:
        """Write it as one revision, the next unless one is given, and return that."""
        return lock.write(self._write, revision)

    def _write(self) -> None:
        for write in self.staged:
            write()


def prepare(tables: Mapping[str, Table], change: Change) -> Prepared:
    """Check the ids and quantize the rows."""
    packed, by_store = {}, dict[RowStore, list[RowWrite]]()
    for name, rows in change.tables.items():
        if name not in tables:
            raise unknown("table", name, tables)
        table = tables[name]
        ids = rows.ids.astype(np.int64)
        stored, data = table.stored_rows_for(ids), _packed(table, rows)
        if len(ids):
            packed[name] = TableChange(ids, data, table.format, table.dim)
            kept = stored != PRUNED if table.pruning else slice(None)
            by_store.setdefault(table.store, []).append(RowWrite(table, stored[kept], data[kept]))
    staged = [store.stage(writes) for store, writes in by_store.items()]
    return Prepared(Change(packed), [write for writes in by_store.values() for write in writes], staged)


def _packed(table: Table, change: TableChange) -> np.ndarray:
    ids, rows, codec = change.ids, change.rows, table.codec
    if change.format not in (None, table.format):
        raise InvalidInput(f"table {table.name!r} is {table.format}, but the update's rows are {shown(change.format)}")
    if change.dim not in (None, table.dim):
        raise InvalidInput(f"table {table.name!r} has dim {table.dim}, but the update's rows have dim {change.dim}")
    if rows.shape == (0, 0):  # an empty list has no width
        rows = np.empty((0, table.dim), np.float32)
    if len(rows) != len(ids):
        raise InvalidInput(f"table {table.name!r}: {len(ids)} ids but {len(rows)} rows")
    packed = np.empty((len(ids), codec.row_bytes), UINT8)
    (codec.copy if rows.dtype == UINT8 else codec.encode)(rows, packed, ids.item)
    return packed


def warm_updates(tables: Iterable[Table]) -> None:
    """Compile everything that an update to these tables needs."""
    warm(to_stored_rows)
    for table in tables:
        warm_scatter([table.codec.row_bytes] if table.in_memory else [])
        table.codec.warm()
