"""What stands behind a table whose rows are not one array in this process's memory."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from cpu_tbe.arrays import Bytes, Ints

if TYPE_CHECKING:
    from cpu_tbe.plan import Plan, PlanSpec
    from cpu_tbe.table import Table
    from cpu_tbe.updates import TableUpdate


class RowStore(Protocol):
    """One store serves all such tables of a model."""

    def holds(self, table: str) -> bool: ...

    def plan(self, spec: "PlanSpec") -> "Plan":
        """A plan whose `_pool` reaches this store's tables, and any ordinary ones beside them."""

    def blocks(self, table: "Table") -> Iterator[Bytes]:
        """A table's packed rows in order, a few megabytes at a time. The caller keeps writers out."""

    def original_rows(self, folder: Path, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        """These stored rows, which ascend, as the snapshot in `folder` has them, whatever has been written since."""

    def reserve(self, update: "TableUpdate") -> None:
        """Raise now if `write` could not take the update."""

    def write(self, updates: Sequence["TableUpdate"], revision: int) -> None:
        """Called inside the sequence lock. It must not raise: after a failure, it is lookups that must."""
