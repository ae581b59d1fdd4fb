"""Row stores: whatever holds a table's rows. Memory is one, and the SSD tier and shards are the others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.embedding.scan import Best, Scan, scan_rows
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.errors import InvalidInput
from cpu_tbe.kernels.scatter import scatter, scatter_jobs
from cpu_tbe.system.arrays import Bytes, Ints


class RowWrite(NamedTuple):
    """Checked, packed rows for some of one table's stored rows, in arrays that no caller holds."""

    table: StoredTable
    rows: Ints
    packed: Bytes


class RowStore(Protocol):
    def plan(self, spec: PlanSpec) -> Plan:
        """A plan that pools from this store's tables, and from any in memory beside them."""

    def read(self, table: StoredTable, rows: slice | Ints) -> Bytes:
        """These stored rows, packed, and perhaps not a copy. The caller keeps writers out."""

    def check_search(self, table: StoredTable) -> None:
        """Raise if the table cannot be searched."""

    def search(self, table: StoredTable, scan: Scan, threads: int) -> Best:
        """The caller keeps writers out."""

    def stage(self, writes: Sequence[RowWrite]) -> Callable[[], None]:
        """Do all that can fail, and return the write itself, to be called inside the sequence lock.

        That must not raise: if it fails, it is later lookups that must.
        """


class MemoryStore:
    """Each table is one array in this process."""

    def plan(self, spec: PlanSpec) -> Plan:
        return Plan(spec)

    def read(self, table: StoredTable, rows: slice | Ints) -> Bytes:
        return table.data[rows]

    def check_search(self, table: StoredTable) -> None:
        if not table.in_memory:
            raise InvalidInput(f"table {table.name!r} is on SSD, and only a table in memory can be searched")

    def search(self, table: StoredTable, scan: Scan, threads: int) -> Best:
        return scan_rows(table.codec, table.data, scan, threads)

    def stage(self, writes: Sequence[RowWrite]) -> Callable[[], None]:
        jobs = scatter_jobs((write.table.data, write.rows, write.packed) for write in writes)
        return lambda _arrays_kept_alive=writes: scatter(jobs)  # type: ignore[misc]


MEMORY = MemoryStore()
