"""Tables that hold an output of their own model for each item, and whether the tower behind it has changed since.

Each has a bit beside the sequence lock, which every worker shares. It is set while the table's staleness differs from
its snapshot's. Only the writer changes it; the log and a saved snapshot record it.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import Protocol

import msgspec
import numpy as np

from cpu_tbe.embedding.change import TableChange
from cpu_tbe.embedding.table import Table
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.embedding.updates import Prepared
from cpu_tbe.errors import ConfigError, InvalidInput, StaleVectors, shown, unknown
from cpu_tbe.kernels.resolve import PRUNED
from cpu_tbe.model.head_versions import HeadVersions
from cpu_tbe.model.item_tower import ItemTower, TowerChange, check_floats, digest_of
from cpu_tbe.snapshot.config import InputConfig
from cpu_tbe.snapshot.table_record import VectorsRecord
from cpu_tbe.system.arrays import Array

MAX_TABLES = 32


class VectorsInfo(msgspec.Struct, frozen=True):
    output: str
    tables: tuple[str, ...]  # that it reads
    stale: bool  # whether one of those, or a weight that it reads, has changed since the vectors were made


class Follower(Protocol):
    """What recomputes a tower's vectors, and so lets the tower change."""

    tower: ItemTower

    def add(self, change: TowerChange) -> None:
        """Called inside the sequence lock, with the write that makes this change."""


def describe_vectors(records: Iterable[VectorsRecord], tensors: Mapping[str, Array]) -> dict[str, VectorsInfo]:
    """`tensors` are the graph's, as they are now."""
    return {
        r.table: VectorsInfo(r.output, r.tables, r.tables_changed or digest_of(tensors, r.tensors) != r.digest)
        for r in records
    }


def check_output(
    widths: Mapping[str, int], types: Mapping[str, np.dtype[np.generic]], output: str | None, table: str, dim: int
) -> str:
    """The output to search a table by."""
    if output is None:
        fitting = [name for name, width in widths.items() if width == dim and types[name].kind == "f"]
        advice = f"such as {shown(fitting)}" if fitting else f"but none has the {dim} values of table {table!r}"
        raise InvalidInput(f"to search by raw columns, name the output that makes the query, {advice}")
    if output not in widths:
        raise unknown("output", output, widths)
    check_floats(output, types[output])
    if widths[output] != dim:
        raise InvalidInput(f"output {output!r} has {widths[output]} values, but table {table!r} has dim {dim}")
    return output


def non_items(table: Table, inputs: InputConfig, vocabularies: Mapping[str, Sized]) -> tuple[range, ...]:
    """The ids that stand in for missing, unknown or padding values; and under vocabularies, those with no entry."""
    readers = {name: feature for name, feature in inputs.features.items() if feature.table == table.name}
    found = [range(f.first_row + row, f.first_row + row + 1) for f in readers.values() for row in f.stand_in_rows]
    if readers and readers.keys() <= vocabularies.keys():
        end = 0
        for first, count in [*sorted((f.first_row, len(vocabularies[n])) for n, f in readers.items()), (table.rows, 0)]:
            found.append(range(end, first))
            end = max(end, first + count)
    return tuple(filter(None, found))


def _changes_rows(table: Table, change: TableChange) -> bool:
    """Whether a placed change alters or removes a row that can be read now. A new key in a free row does not."""
    rows, read = table.stored_rows_for(change.ids), np.ones(len(change.ids), bool)
    if (key_map := table.key_map) and change.keys is not None and change.placement:
        placed, _, freed = change.placement
        taken = key_map.holds(placed)
        if key_map.holds(freed).any() or (key_map.find(change.keys) != placed)[taken].any():
            return True
        rows, read = np.concatenate([rows, placed]), np.concatenate([read, taken])
    read &= rows != PRUNED
    return bool(read.any() and (table.store.read(table, rows[read]) != change.rows[read]).any())


class ItemVectors:
    """Implements `VectorStore`."""

    def __init__(
        self, records: Sequence[VectorsRecord], inputs: InputConfig, tbe: TBE, head: HeadVersions | None
    ) -> None:
        self._records, self._lock, self._head = records, tbe.plan.lock, head
        self._lenient = {f.table for f in inputs.features.values() if f.ids == "key" and f.unknown != "error"}
        self._followers: list[weakref.ref[Follower]] = []
        if len(records) > MAX_TABLES:
            raise ConfigError(f"a model can have {MAX_TABLES} tables of vectors, not {len(records)}")
        for name in (name for record in records for name in (record.table, *record.tables)):
            if name not in tbe.tables:
                raise unknown("table", name, tbe.tables)
            tbe.tables[name].vectors = self
        at_first = describe_vectors(records, head.first_tensors if head else {})
        self._stale_at_first = self._bits(table for table, info in at_first.items() if info.stale)

    def follow(self, follower: Follower, tables: Iterable[Table]) -> None:
        """For as long as something else keeps it. `tables` are all of the model's."""
        self._followers = [*(other for other in self._followers if other()), weakref.ref(follower)]
        for table in tables:
            if table.name in follower.tower.tables or not follower.tower.tables:  # a head's update finds it by any
                table.vectors = self

    def notices(self, placed: Prepared) -> list[Callable[[], None]]:
        changes = ((each, each.tower.change_by(placed)) for found in self._followers if (each := found()))
        return [partial(follower.add, change) for follower, change in changes if change]

    def output_of(self, table: str) -> str:
        for record in self._records:
            if record.table == table:
                return record.output
        raise InvalidInput(f"table {shown(table)} was not made by `cpu-tbe index`, so no output gives its rows")

    @property
    def stale(self) -> tuple[str, ...]:
        bits = self._lock.marks ^ self._stale_at_first
        return tuple(record.table for number, record in enumerate(self._records) if bits >> number & 1)

    def set_stale(self, tables: Iterable[str]) -> None:
        self._lock.marks = self._bits(tables) ^ self._stale_at_first

    def stale_after(self, placed: Prepared, refuse: bool) -> tuple[str, ...] | None:
        change, before, after = placed.change, self.stale, list[str]()
        for record in self._records:
            is_judged = record.table not in before or (refuse and not change.allow_stale)
            cause = self._tower_change(record, placed) if is_judged else None
            if change.stale is not None:
                is_stale = record.table in change.stale
            elif record.table in placed.whole and not change.allow_stale:
                is_stale = False
            else:
                is_stale = record.table in before or cause is not None or self._adds_key(record, placed)
            if is_stale and cause and refuse and not change.allow_stale:
                raise StaleVectors(
                    f"the update changes {cause}, which the vectors of table {record.table!r} were computed from, so "
                    "searches would go by the old weights; run `cpu-tbe index` on the new weights and refresh, or "
                    "accept stale vectors with allow_stale"
                )
            after += [record.table] * is_stale
        touches = any(table in change.tables for record in self._records for table in record.tables)
        return tuple(after) if touches or tuple(after) != before else None

    def records(self) -> tuple[VectorsRecord, ...]:
        """As a snapshot of this revision has them."""
        stale, tensors = self.stale, self._tensors()
        return tuple(
            msgspec.structs.replace(r, tables_changed=r.table in stale, digest=digest_of(tensors, r.tensors))
            for r in self._records
        )

    def describe(self) -> dict[str, VectorsInfo]:
        return {r.table: VectorsInfo(r.output, r.tables, r.table in self.stale) for r in self._records}

    def _tower_change(self, record: VectorsRecord, placed: Prepared) -> str | None:
        for name in record.tables:
            if name in placed.change.tables and _changes_rows(placed.tables[name], placed.change.tables[name]):
                return f"rows of table {name!r}"
        head = placed.head_write
        if head and digest_of(head.tensors, record.tensors) != digest_of(self._tensors(), record.tensors):
            return f"head weights behind output {record.output!r}"
        return None

    def _adds_key(self, record: VectorsRecord, placed: Prepared) -> bool:
        """One that an item may have had all along, and been computed without."""
        for name in self._lenient & placed.change.tables.keys() & set(record.tables):
            key_map, keys = placed.tables[name].key_map, placed.change.tables[name].keys
            if key_map and keys and (key_map.find(keys) < 0).any():
                return True
        return False

    def _tensors(self) -> Mapping[str, Array]:
        return self._head.current().weights.tensors if self._head else {}

    def _bits(self, tables: Iterable[str]) -> int:
        names = set(tables)
        return sum(1 << number for number, record in enumerate(self._records) if record.table in names)
