"""Pruning maps: which stored row, if any, each of a table's original row numbers stands for."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.embedding.key_index import KeyIndex
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import BadId, InvalidInput, unknown
from cpu_tbe.kernels.resolve import ARRAY_MAP, HASH_MAP, PRUNED
from cpu_tbe.system.arrays import Array, Bytes, address_of, as_count, as_integers

Kind = Literal["array", "hash"]
_MAX_STORED_ROWS = 2**31 - 1
_MAX_ROWS = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Pruning:
    """A fixed map from ids to the rows that a pruned table stores. Make one with `from_array` or `from_kept`.

    The kind "array" takes 4 bytes for each id, and "hash" about 24 for each kept id, however large the ids are.
    """

    kind: Kind
    rows: int  # before pruning
    stored_rows_needed: int
    # What a snapshot keeps. "array": int32 [rows]. "hash": int64 [kept, 2], each an id and its stored row.
    entries: Array = field(repr=False)
    _index: KeyIndex | None = field(default=None, repr=False)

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
    def from_entries(cls, entries: Array, rows: int, kind: Kind, memory: Bytes | None = None) -> "Pruning":
        """The map over these `entries`, which are not copied. A hash map's index goes into `memory`, if it is given."""
        if kind == "hash":
            needed, index = _rows_needed(entries, rows), KeyIndex(Keys(entries[:, 0]), memory)
            if len(index.repeats):
                raise BadId(f"the pruning map keeps id {index.first_repeated()[0]} twice")
            return cls(kind, rows, needed, entries, index)
        if entries.shape != (rows,):
            raise InvalidInput(f"a pruning map of {rows:,} rows cannot have shape {entries.shape}")
        return cls(kind, rows, int(entries.max(initial=PRUNED)) + 1, entries)

    @classmethod
    def _from_pairs(cls, pairs: Array, rows: int, kind: Kind) -> "Pruning":
        if kind not in ("array", "hash"):
            raise unknown("kind of pruning map", kind, ("array", "hash"))
        rows, entries = as_count(rows, "the number of rows before pruning", 1, _MAX_ROWS), pairs
        if kind == "array":
            _rows_needed(pairs, rows)
            entries = np.full(rows, PRUNED, np.int32)
            entries[pairs[:, 0]] = pairs[:, 1]
            if (overwritten := pairs[entries[pairs[:, 0]] != pairs[:, 1], 0]).size:
                raise BadId(f"the pruning map keeps id {overwritten[0]} twice")
        entries.flags.writeable = False
        return cls.from_entries(entries, rows, kind)

    def descriptor(self) -> tuple[int, int]:
        """Kind and address, as `kernels.resolve` reads them."""
        return (HASH_MAP, address_of(self._index.descriptor)) if self._index else (ARRAY_MAP, address_of(self.entries))

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": self.kind, "rows": self.rows, "entries": self.entries}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An index holds addresses and a secret, so a copy builds its own."""
        vars(self).update(vars(Pruning.from_entries(state["entries"], state["rows"], state["kind"])))


def _rows_needed(pairs: Array, rows: int) -> int:
    """How many stored rows these pairs of an id and its row name. It also checks the ids."""
    for extreme in (pairs[:, 0].min(), pairs[:, 0].max()) if len(pairs) else ():
        if not 0 <= extreme < rows:
            raise BadId(f"the pruning map keeps id {extreme}, outside [0, {rows})")
    return as_count(int(pairs[:, 1].max(initial=PRUNED)) + 1, "a pruned table's stored rows", 0, _MAX_STORED_ROWS)
