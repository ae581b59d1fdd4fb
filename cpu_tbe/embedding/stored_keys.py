"""A keyed table's settings and keys, as snapshots and pickles keep them: with no index, and so with no seed."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from cpu_tbe.embedding.keys import KEY_TYPES, Keys, KeyType, listed
from cpu_tbe.errors import InvalidInput, shown, unknown
from cpu_tbe.system.arrays import Array, Ints, as_count

Evict: TypeAlias = Literal["oldest"]
MAX_CAPACITY = 2**31 - 1


@dataclass(frozen=True)
class KeySettings:
    type: KeyType
    capacity: int  # in rows
    evict: Evict | None = None
    # Rows that stand in for missing, unknown or padding values, ascending. Each keeps its key, or its lack of one.
    reserved: tuple[int, ...] = ()
    fallback: int | None = None  # the one of those that `TBE.lookup` reads for an unknown key


@dataclass(frozen=True, eq=False)
class StoredKeys:
    settings: KeySettings
    keys: Keys  # in the order of their rows
    ranks: Array  # uint32 for each stored row: 0 without a key, else its place in the order of eviction, oldest first

    @classmethod
    def of(
        cls,
        table: str,
        rows: int,
        keys: object,
        capacity: int | None = None,
        evict: Evict | None = None,
        fallback: int | None = None,
        key_type: KeyType | None = None,
    ) -> "StoredKeys":
        """From a caller's key, or None, for each row."""
        what = f"table {table!r}: keys"
        items = listed(keys, what)
        if len(items) != rows:
            raise InvalidInput(f"{what}: there are {len(items):,} for {rows:,} rows; give None for a row without one")
        held = np.ones(rows, bool)
        if not isinstance(items, np.ndarray) and None in items:
            held, items = np.array([item is not None for item in items]), [item for item in items if item is not None]
        if key_type is None and not len(items):
            raise InvalidInput(f'{what}: with none yet, key_type must say whether they are "int64" or "text"')
        if key_type not in (None, *KEY_TYPES):
            raise unknown("key_type", key_type, KEY_TYPES)
        given = Keys.of(items, what)
        given = given.as_type(key_type or given.type, what)
        if fallback is not None:
            fallback = as_count(fallback, f"table {table!r}: fallback, a row,", 0, rows - 1)
        reserved = () if fallback is None else (fallback,)
        settings = KeySettings(given.type, rows if capacity is None else capacity, evict, reserved, fallback)
        return cls(settings, given, ranks_in_order(held, settings)).checked(table)

    def checked(self, table: str) -> "StoredKeys":
        """Itself, if its parts fit each other. A repeated key is found when the keys are indexed."""
        settings, rows, where = self.settings, len(self.ranks), f"table {table!r}"
        as_count(settings.capacity, f"{where}: capacity, which counts its {rows:,} rows,", max(1, rows), MAX_CAPACITY)
        if settings.evict not in (None, "oldest"):
            raise unknown(f"evict for {where}:", settings.evict, ["oldest"])
        if list(settings.reserved) != sorted({row for row in settings.reserved if 0 <= row < rows}):
            raise InvalidInput(
                f"{where}: its reserved rows, {shown(settings.reserved)}, must ascend within [0, {rows})"
            )
        if settings.fallback not in (None, *settings.reserved):
            raise InvalidInput(f"{where}: its fallback row, {settings.fallback}, is not reserved")
        if (held := np.count_nonzero(self.ranks)) != len(self.keys) or self.keys.type != settings.type:
            raise InvalidInput(
                f"{where} has {len(self.keys):,} {self.keys.type} keys, but {held:,} rows with {settings.type} ones"
            )
        return self

    def equals(self, other: "StoredKeys") -> bool:
        same = self.settings == other.settings and np.array_equal(self.ranks, other.ranks)
        return same and self.keys.equals(other.keys)

    @property
    def rows(self) -> Ints:
        """Of each key."""
        return np.flatnonzero(self.ranks)


def ranks_in_order(held: Array, settings: KeySettings) -> Array:
    """Lower rows count as older. Without eviction there is no order, and every rank is 1."""
    return held.cumsum(dtype=np.uint32) * held if settings.evict else held.astype(np.uint32)
