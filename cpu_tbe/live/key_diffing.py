"""What differs between two snapshots' keyed tables. They are compared by key, so their rows need not line up."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cpu_tbe.embedding.codec import row_blocks
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.stored_keys import StoredKeys
from cpu_tbe.embedding.table import Table
from cpu_tbe.kernels.hash_map import ABSENT
from cpu_tbe.system.arrays import Array, Ints


class ChangedKeys(NamedTuple):
    ids: Ints  # of rows that no key owns
    rows: Ints  # in the new table: those of the ids, then those of the keys
    keys: Keys
    deleted: Keys


def other_difference(old: KeyMap | None, new: KeyMap | None) -> str | None:
    """What no update could change."""
    if old is None or new is None:
        return None if old is new else "is keyed in only one"
    if old.settings != new.settings:
        return "has another key type, capacity, evict or reserved rows"
    owned = [each.reserved[each.holds(each.reserved)] for each in (old, new)]
    same = np.array_equal(owned[0], owned[1]) and old.keys_at(owned[0]).equals(new.keys_at(owned[1]))
    return None if same else "has other keys in its reserved rows"


def changed_keys(old: Mapping[str, Table], new: Mapping[str, Table], may_be_linked: bool) -> dict[str, ChangedKeys]:
    """For each keyed table. Keys are in the new one's order of eviction.

    If they `may_be_linked`, tables with equal keys all write each key that any of them must.
    """
    before, after = ({name: t.key_map.stored() for name, t in side.items() if t.key_map} for side in (old, new))
    differ, found = {name: keys_that_differ(old[name], new[name], stored) for name, stored in after.items()}, {}
    for name, stored in after.items():
        twins = [other for other in after if may_be_linked and all(s[name].equals(s[other]) for s in (before, after))]
        written = np.flatnonzero(np.logical_or.reduce([differ[other] for other in (name, *twins)]))
        written = written[np.argsort(stored.ranks[stored.rows[written]], kind="stable")]
        key_map = new[name].key_map
        assert key_map
        ids = key_map.keyless_rows[_rows_differ(old[name], key_map.keyless_rows, new[name], key_map.keyless_rows)]
        deleted = before[name].keys.take(np.flatnonzero(key_map.find(before[name].keys) == ABSENT))
        found[name] = ChangedKeys(ids, np.concatenate([ids, stored.rows[written]]), stored.keys.take(written), deleted)
    return found


def keys_that_differ(old: Table, new: Table, stored: StoredKeys) -> Array:
    """Whether each of the new table's keys is new, or has other bytes."""
    assert old.key_map
    earlier = old.key_map.find(stored.keys)
    differs: Array = earlier == ABSENT
    differs[earlier != ABSENT] = _rows_differ(old, earlier[~differs], new, stored.rows[~differs])
    return differs


def _rows_differ(old: Table, old_rows: Ints, new: Table, new_rows: Ints) -> Array:
    differs = np.empty(len(new_rows), bool)
    for block in row_blocks(len(new_rows), new.dim):
        differs[block] = (old.store.read(old, old_rows[block]) != new.store.read(new, new_rows[block])).any(axis=1)
    return differs
