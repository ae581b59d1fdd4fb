"""Updates in two steps: `prepare` does all that can fail, and `apply` cannot. A server logs between the two."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cpu_tbe.arrays import UINT8, Array, Bytes, Ints
from cpu_tbe.codegen.jit import warm
from cpu_tbe.errors import BadId, InvalidInput, unknown
from cpu_tbe.kernels.resolve import PRUNED, to_stored_rows
from cpu_tbe.kernels.scatter import scatter, scatter_jobs, warm_scatter
from cpu_tbe.store.row_store import RowStore
from cpu_tbe.store.sequence_lock import SequenceLock
from cpu_tbe.table import Table


class TableUpdate(NamedTuple):
    """Checked rows for one table, in arrays that no caller holds."""

    table: Table
    ids: Ints
    packed_by_id: Bytes
    stored_rows: Ints  # these two leave out the pruned rows
    packed: Bytes

    @property
    def pruned(self) -> int:
        return len(self.ids) - len(self.stored_rows)


def stored_rows_for(table: Table, ids: Ints) -> Ints:
    """Where each id's row is stored, or PRUNED. Padding is refused like any id out of range."""
    rows = ids.copy()
    if (bad := to_stored_rows(table._native, rows)) >= 0:
        raise BadId(f"table {table.name!r}: id {ids[bad]} is outside [0, {table.rows})")
    return rows


def prepare(tables: Mapping[str, Table], updates: Mapping[str, tuple[Array, Array]]) -> list[TableUpdate]:
    """Check and quantize {table: (ids, rows)}, as a `Delta` holds them. uint8 rows are packed, all others values."""
    prepared = []
    for name, (ids, rows) in updates.items():
        if name not in tables:
            raise unknown("table", name, tables)
        prepared.append(_prepare_table(tables[name], ids, rows))
    for update in prepared:
        if update.table._store:
            update.table._store.reserve(update)
    return prepared


def _prepare_table(table: Table, given_ids: Array, rows: Array) -> TableUpdate:
    ids = given_ids.astype(np.int64)
    stored, codec = stored_rows_for(table, ids), table._codec
    if rows.shape == (0, 0):  # an empty list has no width
        rows = np.empty((0, table.dim), np.float32)
    if len(rows) != len(ids):
        raise InvalidInput(f"table {table.name!r}: {len(ids)} ids but {len(rows)} rows")
    packed = np.empty((len(ids), codec.row_bytes), UINT8)
    (codec.copy if rows.dtype == UINT8 else codec.encode)(rows, packed, ids.item)
    if table.pruning is None:
        return TableUpdate(table, ids, packed, stored, packed)
    kept = stored != PRUNED
    return TableUpdate(table, ids, packed, stored[kept], packed[kept])


def apply(prepared: Sequence[TableUpdate], lock: SequenceLock, revision: int | None = None) -> int:
    """Write the rows as one revision, the next unless one is given, and return it."""
    elsewhere: dict[RowStore, list[TableUpdate]] = {}
    for update in prepared:
        if update.table._store:
            elsewhere.setdefault(update.table._store, []).append(update)
    in_memory = scatter_jobs((own.table._data, own.stored_rows, own.packed) for own in prepared if not own.table._store)

    def write() -> None:
        for store, own in elsewhere.items():
            store.write(own, lock.revision + 1 if revision is None else revision)
        scatter(in_memory)

    return lock.write(write, revision)


def warm_updates(tables: Sequence[Table]) -> None:
    """Compile everything that an update to these tables needs."""
    warm(to_stored_rows)
    warm_scatter(table._codec.row_bytes for table in tables if not table._store)
    for table in tables:
        table._codec.warm()
