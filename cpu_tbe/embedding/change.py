"""A change to a model: the one record that updates, deltas, the log and the stream all carry. Needs no Numba."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import InvalidInput, shown, unknown
from cpu_tbe.system.arrays import FLOAT32, UINT8, Array, Floats, Ints, as_array, as_floats, as_integers

# As users write a change: {table: (ids, rows)}, or {table: {"keys": ..., "rows": ..., "delete": ...}}.
Updates: TypeAlias = Mapping[str, tuple[ArrayLike, ArrayLike] | Mapping[str, Any]]
HeadUpdate: TypeAlias = Mapping[str, ArrayLike]  # weights, by their names in the source
_PARTS = ("ids", "keys", "rows", "delete", "format")
UNSTATED = "unstated"  # the format of uint8 rows whose caller did not say what they are


class Placement(NamedTuple):
    """Where a change's keys went in one table. Only a writer makes one, and only its log keeps it."""

    rows: Ints  # of each key; whatever other key the row had is gone
    stamps: Ints  # of each key: the lowest is evicted first
    freed: Ints  # rows that are left without a key


class TableChange(NamedTuple):
    """New rows for one table. Ids are row numbers before pruning, and of a repeated id or key the last row wins."""

    ids: Array
    rows: Array  # one for each id, then one for each key; packed if they are uint8, else values
    format: str | None = None  # that packed rows were made for, where it is known
    dim: int | None = None  # likewise
    id_rule: str | None = None  # that the ids were made under, where it is known
    keys: Keys | None = None  # to insert or overwrite
    deleted: Keys | None = None
    placement: Placement | None = None

    @classmethod
    def of(cls, table: str, given: object) -> "TableChange":
        where = f"table {shown(table)}"
        if isinstance(given, tuple | list) and len(given) == 2:
            given = {"ids": given[0], "rows": given[1]}
        elif not isinstance(given, Mapping):
            raise InvalidInput(
                f"{where}: an update maps a table's name to a pair, (ids, rows), or to its keys, rows and delete"
            )
        elif extra := [part for part in given if part not in _PARTS]:
            raise unknown(f"part of the update to {where}:", extra[0], _PARTS)
        if ("rows" in given) != ("ids" in given or "keys" in given) or not given:
            raise InvalidInput(f"{where}: an update needs `rows` with their `ids` or `keys`, or keys to `delete`")
        rows, keys, deleted = given.get("rows", ()), given.get("keys"), given.get("delete")
        empty = isinstance(rows, list | tuple) and not rows
        values = np.empty((0, 0), FLOAT32) if empty else as_array(rows, f"{where}: rows", 2)
        format = given.get("format")
        if format is not None and not (isinstance(format, str) and values.dtype == UINT8):
            raise InvalidInput(f"{where}: `format` names the format of packed rows, which must be uint8")
        return cls(
            as_integers(given.get("ids", ()), f"{where}: ids"),
            values,
            format or (UNSTATED if values.dtype == UINT8 else None),
            keys=None if keys is None else Keys.of(keys, f"{where}: keys"),
            deleted=None if deleted is None else Keys.of(deleted, f"{where}: delete"),
        )

    @property
    def is_by_key(self) -> bool:
        return self.keys is not None or self.deleted is not None

    def check_count(self, table: str) -> None:
        ids, keys = len(self.ids), len(self.keys or ())
        if len(self.rows) != ids + keys:
            named = f"{ids} ids" if self.keys is None else f"{ids} ids and {keys} keys" if ids else f"{keys} keys"
            raise InvalidInput(f"table {shown(table)}: {named} but {len(self.rows)} rows")

    def name_of(self, position: int) -> int | str:
        """What to call one of its rows in a message."""
        if self.keys is None or position < len(self.ids):
            return int(self.ids[position])
        return f"of key {shown(self.keys[position - len(self.ids)])}"

    def wire_rows(self, table: str) -> Array:
        """Contiguous, and either packed or float32."""
        packed = self.rows.dtype == UINT8
        return np.ascontiguousarray(self.rows) if packed else as_floats(self.rows, f"table {shown(table)}: rows", 2)


def _head_weights(given: HeadUpdate) -> dict[str, Floats]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise InvalidInput("`head` maps the names of weights to their new values")
    return {name: as_floats(values, f"head weight {shown(name, 200)}", None) for name, values in given.items()}


@dataclass(frozen=True)
class Change:
    """Applied whole or not at all, as one revision."""

    tables: Mapping[str, TableChange]
    base: str | None = None  # the digest of the snapshot that it applies to
    result: str | None = None  # the digest of the snapshot that the model then equals
    head: Mapping[str, Floats] = field(default_factory=dict)
    allow_stale: bool = False  # it may make item vectors stale, and is not taken to make them fresh
    stale: tuple[str, ...] | None = None  # the tables of item vectors that are stale afterwards, where that is known

    @classmethod
    def of(cls, updates: "Updates | Change", head: HeadUpdate | None = None, allow_stale: bool = False) -> "Change":
        if allow_stale:
            return replace(cls.of(updates, head), allow_stale=True)
        if head is not None:
            change = cls.of(updates)
            return replace(change, head={**change.head, **_head_weights(head)})
        if isinstance(updates, Change):
            return updates
        if not isinstance(updates, Mapping):
            raise InvalidInput(f"an update maps table names to (ids, rows); got {type(updates).__name__}")
        for name in updates:
            if not isinstance(name, str):
                raise InvalidInput(f"table {shown(name)}: an update maps a table's name to a pair, (ids, rows)")
        return cls({name: TableChange.of(name, change) for name, change in updates.items()})

    @property
    def format_version(self) -> int:
        """The lowest version of a delta, a log or a stream's entry that can hold it."""
        return 2 if self.head or any(table.is_by_key for table in self.tables.values()) else 1

    def under(self, id_rules: Mapping[str, str | None]) -> "Change":
        """The same, saying which rules its ids were made under where it does not yet."""
        return replace(
            self,
            tables={
                name: rows._replace(id_rule=rows.id_rule or id_rules.get(name)) for name, rows in self.tables.items()
            },
        )
