"""Checks of the keys that a caller gives for a keyed table, apart from choosing their rows."""

import re
from collections.abc import Mapping

import numpy as np

from cpu_tbe.embedding.change import TableChange
from cpu_tbe.embedding.key_index import KeyIndex
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import BadId, InvalidInput, shown
from cpu_tbe.kernels.hash_map import ABSENT
from cpu_tbe.system.arrays import Ints

_NUMBER = re.compile(r"\+?0*(\d+)(?:\.0*)?", re.ASCII)
_SEPARATORS = re.compile(r"""[\s,;|'"\[\](){}]+""")
_RESPELLED = 256  # of a list's unmatched keys


def check_ids(key_map: KeyMap, ids: Ints) -> None:
    """Any other row may belong to another key by the time that the update arrives."""
    if len(ids) and (bad := ids[~np.isin(ids, keyless := key_map.keyless_rows)]).size:
        allowed = f", but for the rows that no key owns, {shown(keyless.tolist())}" if len(keyless) else ""
        raise BadId(
            f"table {key_map.table!r} is keyed, so row number {bad[0]} is refused; name its rows with keys{allowed}"
        )


def distinct_keys(key_map: KeyMap, change: TableChange) -> TableChange:
    """With private keys of the table's type, each written once, where it was last named."""
    where, key_type = f"table {key_map.table!r}", key_map.settings.type
    keys, deleted = (
        Keys.joined([given.as_type(key_type, f"{where}: {part}")]) if given else Keys.none(key_type)
        for part, given in (("keys", change.keys), ("delete", change.deleted))
    )
    index, rows = KeyIndex(keys), change.rows
    if len(deleted) and (both := np.flatnonzero(index.find(deleted) != ABSENT)).size:
        raise InvalidInput(f"{where}: key {shown(deleted[both[0]])} is both written and deleted")
    if len(index.repeats):
        keys = keys.take(np.delete(np.arange(len(keys)), index.repeats))
        rows = np.delete(rows, len(change.ids) + index.repeats, axis=0)
    return change._replace(rows=rows, keys=keys, deleted=deleted)


def refuse_respelled(key_map: KeyMap, unmatched: Keys, what: str) -> None:
    """Spreadsheets and data frames turn the text 0042 into 42 or 42.0, which a filter or a deletion would pass over."""
    if unmatched.type != "text":
        return
    given = unmatched.take(np.arange(min(len(unmatched), _RESPELLED))).tolist()
    numbers = [(key, found[1].encode()) for key in given if (found := _NUMBER.fullmatch(str(key)))]
    for length in key_map.text_lengths().tolist() if numbers else ():
        padded = Keys.of_texts([digits.zfill(length) for _, digits in numbers])
        if (held := np.flatnonzero(key_map.find(padded) != ABSENT)).size:
            raise BadId(
                f"{what}: {shown(numbers[held[0]][0])} is no key of table {key_map.table!r}, but "
                f"{shown(padded[held[0]])} is; give the keys as text, spelled as the table has them"
            )


def first_unsplit(key_map: KeyMap, unmatched: Keys) -> str | None:
    """A text that is no key, but a list of keys. An exclusion would pass over it, as over any unknown key."""
    for key in map(str, unmatched.tolist()):
        parts = [part for part in _SEPARATORS.split(key) if part]
        if parts and (key_map.find(Keys.of(parts, "its parts")) >= 0).all():
            return key
    return None


def require_same_keys(tables: Mapping[str, Table], changes: Mapping[str, TableChange]) -> None:
    """Tables that a graph reads with one id must keep each key in the same row, and equal updates see to that."""
    for name, change in changes.items():
        for other in sorted(tables[name].linked):
            twin = changes.get(other)
            if not (_same(change.keys, twin and twin.keys) and _same(change.deleted, twin and twin.deleted)):
                raise InvalidInput(
                    f"the model reads tables {name!r} and {other!r} with the same key, so an update must write the "
                    "same keys to both, in the same order, and delete the same"
                )


def _same(keys: Keys | None, others: Keys | None) -> bool:
    return keys.equals(others) if keys and others else not keys and not others
