"""Item vectors in a live model's history: when they were stale, and what a refresh would do to the items."""

from collections.abc import Sequence

import numpy as np

from cpu_tbe.embedding.codec import row_blocks
from cpu_tbe.embedding.key_index import KeyIndex, among
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.stored_keys import StoredKeys
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import Error, shown
from cpu_tbe.kernels.hash_map import ABSENT
from cpu_tbe.live.errors import ReplayConflict
from cpu_tbe.live.history import History, storage_errors
from cpu_tbe.live.interface import logger
from cpu_tbe.live.key_diffing import keys_that_differ
from cpu_tbe.live.loading import LoadedSnapshot
from cpu_tbe.live.update_log import RecordLocation
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.key_file import read_keys
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.arrays import Array, Ints

_OR_REPLACE = "or pass replace_items to serve the snapshot's items as they are"


def stale_at(history: History, revision: int) -> tuple[str, ...] | None:
    """None if the log does not say. A refresh that replays updates has it in a record after them."""
    logged = history.logged()[: revision - history.oldest.revision]
    if logged or history.oldest.stale_vectors is not None:
        return (logged[-1].info if logged else history.oldest).stale_vectors
    return next((location.info.stale_vectors for location in history.checkpointed()[-1:]), None)


def stale_now(model: Model) -> tuple[str, ...] | None:
    """As a record has it."""
    return model.vectors.stale if model.definition.vectors else None


def mark_replayed(model: Model, served: Model | None, later: Sequence[RecordLocation], digest: str | None) -> None:
    """Vectors that were replayed onto `model` came from the tower of `served`. `digest` is that of the outcome."""
    if digest and (stale := later[-1].info.stale_vectors) is not None:  # the very weights that were being served
        model.vectors.set_stale(stale)
        return
    written = {name for location in later for name, rows in location.read().change.tables.items() if rows.keys}
    if written & model.vectors.describe().keys() and (foreign := written & _with_another_tower(model, served)):
        logger.warning("the replayed items of table %r came from another tower, so it is stale", min(foreign))
        model.vectors.set_stale({*model.vectors.stale, *foreign})


def _with_another_tower(model: Model, served: Model | None) -> set[str]:
    """The model's tables of vectors for which `served` is not known to compute the same."""

    def is_same(table: str) -> bool:
        assert served
        old, new = served.tbe.tables.get(table), model.tbe.tables[table]
        rules = (each.id_rules.describe_all().get(table) for each in (served, model))
        return old is not None and len(set(rules)) == 1 and _same_rows(old, new)

    comparable = served and served.definition.inputs == model.definition.inputs
    before = {(r.table, r.output, r.digest) for r in served.vectors.records()} if served and comparable else ()
    records = model.vectors.records()
    return {r.table for r in records if (r.table, r.output, r.digest) not in before or not all(map(is_same, r.tables))}


def _same_rows(old: Table, new: Table) -> bool:
    if (old.format, old.dim, old.key_type) != (new.format, new.dim, new.key_type):
        return False
    if new.key_map:
        return not keys_that_differ(old, new, new.key_map.stored()).any()
    blocks = row_blocks(new.stored_rows, new.dim)
    return old.stored_rows == new.stored_rows and all(
        np.array_equal(old.store.read(old, block), new.store.read(new, block)) for block in blocks
    )


def require_same_items(history: History, base: Snapshot | None, loaded: LoadedSnapshot) -> None:
    """Raise if `loaded` lacks an item that the history added to `base`, or has one that it deleted."""
    number, first_keys = loaded.snapshot.number, dict[str, StoredKeys]()
    for table in (record.table for record in (base or loaded.snapshot).manifest.vectors):
        with storage_errors("read the update log"):
            if (last := _last_writes(history, table)) is None:
                continue
        try:
            first_keys = first_keys or (read_keys(base.folder, base.manifest) if base else {})
            first, (rows, written) = first_keys[table], last
        except (KeyError, OSError, Error):
            raise ReplayConflict(
                f"table {table!r} has had items written or deleted, and without snapshot {history.base.snapshot} they "
                f"cannot be compared with those of snapshot {number}; put that snapshot back, {_OR_REPLACE}"
            ) from None
        replaced = first.keys.take(np.flatnonzero(among(first.rows, rows)))
        added, deleted, now = _except(written, replaced), _except(replaced, written), loaded.model.tbe.tables.get(table)
        dropped = added.take(np.flatnonzero(~_holds(now, added)))
        revived = deleted.take(np.flatnonzero(_holds(now, deleted)))
        if len(dropped) or len(revived):
            what = [
                f"{verb} {len(keys):,} of the items {event} table {table!r}, such as {shown(keys[0])}"
                for verb, event, keys in (("drop", "added to", dropped), ("bring back", "deleted from", revived))
                if len(keys)
            ]
            raise ReplayConflict(
                f"snapshot {number} would {', and '.join(what)}; run `cpu-tbe index` on a catalogue that has those "
                f"changes, {_OR_REPLACE}"
            )


def _last_writes(history: History, table: str) -> tuple[Ints, Keys] | None:
    """The rows that the history names, and the keys that it leaves in them."""
    named, has_key, keys = [], [], []
    for location in history.records():
        change = location.read().change.tables.get(table)
        if change and change.placement and change.keys is not None:
            rows, _, freed = change.placement
            named.append(np.concatenate([freed, rows]))
            has_key.append(np.arange(len(named[-1])) >= len(freed))
            keys.append(Keys.joined([change.keys]))  # a copy, which lets the record go
    if not named:
        return None
    rows, keyed = np.concatenate(named), np.concatenate(has_key)
    is_last = np.ones(len(rows), bool)
    is_last[KeyIndex(Keys(rows)).repeats] = False
    return rows[is_last], Keys.joined(keys).take(np.flatnonzero(is_last[keyed]))


def _except(keys: Keys, others: Keys) -> Keys:
    return keys.take(np.flatnonzero(KeyIndex(others).find(keys) == ABSENT))


def _holds(table: Table | None, keys: Keys) -> Array:
    if table is None or table.key_map is None:
        return np.zeros(len(keys), bool)
    if table.key_type == keys.type:
        return np.not_equal(table.key_map.find(keys), ABSENT)
    held, wanted = (some.as_type("text", table.name) for some in (table.key_map.stored().keys, keys))
    return np.not_equal(KeyIndex(held).find(wanted), ABSENT)
