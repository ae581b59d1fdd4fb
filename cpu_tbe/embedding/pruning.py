"""Pruning maps: which stored row, if any, each of a table's original row numbers stands for."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.errors import BadId, InvalidInput, unknown
from cpu_tbe.kernels.hash_map import build_hash_map
from cpu_tbe.kernels.resolve import ARRAY_MAP, HASH_MAP, PRUNED
from cpu_tbe.system.arrays import Array, address_of, as_count, as_integers

Kind = Literal["array", "hash"]
_MAX_STORED_ROWS = 2**31 - 1
_MAX_ROWS = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Pruning:
    """An immutable map. "array" costs 4 bytes an original row; "hash", 48 to 80 a kept one, whatever the id range.

    Build one with `from_array` or `from_kept`.
    """

    kind: Kind
    rows: int  # before pruning
    stored_rows_needed: int
    # What a snapshot keeps. "array": int32 [rows]. "hash": int64 [kept, 2], each an id and its stored row.
    entries: Array = field(repr=False)
    _slots: Array = field(repr=False)

    @classmethod
    def from_array(cls, remapping: ArrayLike, kind: Kind = "array") -> "Pruning":
        """From FBGEMM's `index_remapping`: the stored row of each original row, or -1 if it is pruned."""
        rows = as_integers(remapping, "the pruning map").astype(np.int64)
        if rows.size and rows.min() < PRUNED:
            raise BadId(f"the pruning map holds {rows.min()}; an entry is a stored row, or -1 for a pruned one")
        kept = np.flatnonzero(rows != PRUNED)
        return cls._from_pairs(np.stack([kept, rows[kept]], axis=1), len(rows), kind)

    @classmethod
    def from_kept(cls, ids: ArrayLike, rows: int, kind: Kind = "hash") -> "Pruning":
        """Stored row i is original row `ids[i]`, of `rows` in all. The rest are pruned."""
        kept = as_integers(ids, "the kept ids").astype(np.int64)
        return cls._from_pairs(np.stack([kept, np.arange(len(kept))], axis=1), rows, kind)

    @classmethod
    def from_entries(cls, entries: Array, rows: int, kind: Kind) -> "Pruning":
        """The map whose `entries` these are."""
        if kind == "hash":
            return cls._from_pairs(entries.copy(), rows, kind)
        if entries.shape != (rows,):
            raise InvalidInput(f"a pruning map of {rows:,} rows cannot have shape {entries.shape}")
        return cls(kind, rows, int(entries.max(initial=PRUNED)) + 1, entries, entries)

    @classmethod
    def _from_pairs(cls, pairs: Array, rows: int, kind: Kind) -> "Pruning":
        if kind not in ("array", "hash"):
            raise unknown("kind of pruning map", kind, ("array", "hash"))
        rows = as_count(rows, "the number of rows before pruning", 1, _MAX_ROWS)
        ids, stored = np.sort(pairs[:, 0]), pairs[:, 1]
        for extreme in (*ids[:1], *ids[-1:]):
            if not 0 <= extreme < rows:
                raise BadId(f"the pruning map keeps id {extreme}, outside [0, {rows})")
        if (repeated := ids[1:][ids[1:] == ids[:-1]]).size:
            raise BadId(f"the pruning map keeps id {repeated[0]} twice")
        needed = as_count(int(stored.max(initial=PRUNED)) + 1, "a pruned table's stored rows", 0, _MAX_STORED_ROWS)
        entries: Array
        slots: Array
        if kind == "array":
            entries = slots = np.full(rows, PRUNED, np.int32)
            entries[pairs[:, 0]] = stored
        else:
            entries, slots = pairs, build_hash_map(pairs[:, 0], stored)
        entries.flags.writeable = slots.flags.writeable = False
        return cls(kind, rows, needed, entries, slots)

    def descriptor(self) -> tuple[int, int, int]:
        """Kind, address and slots, as `kernels.resolve` reads them."""
        return ARRAY_MAP if self.kind == "array" else HASH_MAP, address_of(self._slots), len(self._slots)
