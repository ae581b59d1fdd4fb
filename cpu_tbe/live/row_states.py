"""Cutting and joining logged changes by stored row. A record gives each row that it names a whole new state: its
bytes, and in a keyed table its key and its stamp, or no key. So a row's last record says all there is to know of it.
"""

from collections.abc import Sequence

import numpy as np

from cpu_tbe.embedding.change import Placement, TableChange
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.stored_keys import StoredKeys
from cpu_tbe.embedding.table import Table
from cpu_tbe.system.arrays import Ints


def rows_named(table: Table, change: TableChange) -> Ints:
    """The stored row of each id, or PRUNED; then that of each key; then those that are freed."""
    placed = (change.placement.rows, change.placement.freed) if change.placement else ()
    return table.stored_rows_for(np.concatenate([change.ids, *placed]) if placed else change.ids)


def picked(change: TableChange, positions: Ints) -> TableChange:
    """Only what it says at these positions of `rows_named`."""
    if change.keys is None or not change.placement:
        return change._replace(ids=change.ids[positions], rows=change.rows.take(positions, axis=0))
    (rows, stamps, freed), written = change.placement, len(change.rows)
    ids = positions[positions < len(change.ids)]
    keys = positions[(positions >= len(change.ids)) & (positions < written)]
    packed, keys = change.rows.take(np.concatenate([ids, keys]), axis=0), keys - len(change.ids)
    placement = Placement(rows[keys], stamps[keys], freed[positions[positions >= written] - written])
    return change._replace(
        ids=change.ids[ids], rows=packed, keys=change.keys.take(keys), deleted=None, placement=placement
    )


def joined(parts: Sequence[TableChange]) -> TableChange:
    """Of one table, and of different rows."""
    packed = [part.rows[: len(part.ids)] for part in parts] + [part.rows[len(part.ids) :] for part in parts]
    whole = parts[0]._replace(ids=np.concatenate([part.ids for part in parts]), rows=np.concatenate(packed))
    if not whole.placement:
        return whole
    placement = Placement(*map(np.concatenate, zip(*(part.placement or () for part in parts), strict=True)))
    return whole._replace(keys=Keys.joined([part.keys for part in parts if part.keys is not None]), placement=placement)


def as_in_snapshot(change: TableChange, rows: Ints, stored: StoredKeys) -> tuple[TableChange, Ints]:
    """What gives these ascending rows of a keyed table their first keys back, and the rows whose bytes it needs."""
    ranks = np.zeros(len(rows), np.int64)
    ranks[rows < len(stored.ranks)] = stored.ranks[rows[rows < len(stored.ranks)]]
    is_id = (ranks == 0) & np.isin(rows, stored.settings.reserved)
    ids, held, freed = rows[is_id], rows[ranks > 0], rows[(ranks == 0) & ~is_id]
    keys, placement = stored.keys.take(np.searchsorted(stored.rows, held)), Placement(held, ranks[ranks > 0], freed)
    return change._replace(ids=ids, keys=keys, deleted=None, placement=placement), np.concatenate([ids, held])
