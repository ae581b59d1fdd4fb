"""A change to a model: the one record that updates, deltas, the log and the stream all carry. Needs no Numba."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.system.arrays import FLOAT32, UINT8, Array, as_array, as_floats, as_integers

Updates: TypeAlias = Mapping[str, tuple[ArrayLike, ArrayLike]]  # {table: (ids, rows)}, as users write a change


class TableChange(NamedTuple):
    """New rows for one table. Ids are row numbers before pruning, and of a repeated one the last row wins."""

    ids: Array
    rows: Array  # packed if they are uint8, else values
    format: str | None = None  # that packed rows were made for, where it is known
    dim: int | None = None  # likewise
    id_rule: str | None = None  # that the ids were made under, where it is known

    def wire_rows(self, table: str) -> Array:
        """Contiguous, and either packed or float32."""
        packed = self.rows.dtype == UINT8
        return np.ascontiguousarray(self.rows) if packed else as_floats(self.rows, f"table {shown(table)}: rows", 2)


@dataclass(frozen=True)
class Change:
    """Applied whole or not at all, as one revision."""

    tables: Mapping[str, TableChange]
    base: str | None = None  # the digest of the snapshot that it applies to
    result: str | None = None  # the digest of the snapshot that the model then equals

    @classmethod
    def of(cls, updates: "Updates | Change") -> "Change":
        if isinstance(updates, Change):
            return updates
        if not isinstance(updates, Mapping):
            raise InvalidInput(f"an update maps table names to (ids, rows); got {type(updates).__name__}")
        tables = {}
        for name, change in updates.items():
            if not isinstance(name, str) or not isinstance(change, tuple | list) or len(change) != 2:
                raise InvalidInput(f"table {shown(name)}: an update maps a table's name to a pair, (ids, rows)")
            ids, rows = change
            empty = isinstance(rows, list | tuple) and not rows
            values = np.empty((0, 0), FLOAT32) if empty else as_array(rows, f"table {shown(name)}: rows", 2)
            tables[name] = TableChange(as_integers(ids, f"table {shown(name)}: ids"), values)
        return cls(tables)

    def under(self, id_rules: Mapping[str, str | None]) -> "Change":
        """The same, saying which rules its ids were made under."""
        return replace(
            self, tables={name: rows._replace(id_rule=id_rules.get(name)) for name, rows in self.tables.items()}
        )
