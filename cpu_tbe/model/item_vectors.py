"""Tables that hold an output of their own model for each item, and whether the tower behind it has changed since.

A write to one of the tower's tables sets a bit beside the sequence lock. Every worker shares that, a replay of the log
sets it again, and a saved snapshot records it. The tower's weights are small, and are compared by their digest.
"""

from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import partial

import msgspec
import numpy as np
import xxhash

from cpu_tbe.embedding.table import Table
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.errors import ConfigError, InvalidInput, shown, unknown
from cpu_tbe.graph.network import Network
from cpu_tbe.graph.reach import tables_read, tensors_read
from cpu_tbe.snapshot.config import InputConfig
from cpu_tbe.snapshot.table_record import VectorsRecord
from cpu_tbe.system.arrays import Array

MAX_TABLES = 32


class VectorsInfo(msgspec.Struct, frozen=True):
    output: str
    tables: tuple[str, ...]  # that it reads
    stale: bool  # whether one of those, or a weight that it reads, has changed since the vectors were made


def _digest(tensors: Mapping[str, Array], names: Iterable[str]) -> str:
    digest = xxhash.xxh3_128()
    for name in names:
        digest.update(np.ravel(tensors.get(name, ())).tobytes())
    return digest.hexdigest()


def record_of(
    table: str, output: str, inputs: InputConfig, network: Network, tensors: Mapping[str, Array]
) -> VectorsRecord:
    """For vectors that are computed now, with these `tensors`."""
    tables = tables_read(network, output, {name: feature.table for name, feature in inputs.features.items()})
    names = tuple(tensors_read(network, output))
    return VectorsRecord(
        table=table, output=output, tables=tuple(tables), tensors=names, digest=_digest(tensors, names)
    )


def describe_vectors(records: Iterable[VectorsRecord], tensors: Mapping[str, Array]) -> dict[str, VectorsInfo]:
    """`tensors` are the graph's, as they are now."""
    return {
        r.table: VectorsInfo(r.output, r.tables, r.tables_changed or _digest(tensors, r.tensors) != r.digest)
        for r in records
    }


def check_output(widths: Mapping[str, int], output: str | None, table: str, dim: int) -> str:
    """The output to search a table by."""
    if output is None:
        fitting = [name for name, width in widths.items() if width == dim]
        advice = f"such as {shown(fitting)}" if fitting else f"but none has the {dim} values of table {table!r}"
        raise InvalidInput(f"to search by raw columns, name the output that makes the query, {advice}")
    if output not in widths:
        raise unknown("output", output, widths)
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


class ItemVectors:
    def __init__(self, records: Sequence[VectorsRecord], tbe: TBE) -> None:
        self._records, self._lock, bits = records, tbe.plan.lock, dict[str, int]()
        if len(records) > MAX_TABLES:
            raise ConfigError(f"a model can have {MAX_TABLES} tables of vectors, not {len(records)}")
        for number, record in enumerate(records):
            if absent := {record.table, *record.tables} - tbe.tables.keys():
                raise unknown("table", min(absent), tbe.tables)
            bits |= {table: bits.get(table, 0) | 1 << number for table in record.tables}
        for table, marks in bits.items():
            tbe.tables[table].on_write = partial(self._lock.mark, marks)

    def output_of(self, table: str) -> str:
        for record in self._records:
            if record.table == table:
                return record.output
        raise InvalidInput(f"table {shown(table)} was not made by `cpu-tbe index`, so no output gives its rows")

    def records(self) -> tuple[VectorsRecord, ...]:
        """As a snapshot of this revision has them."""
        return tuple(
            msgspec.structs.replace(record, tables_changed=True) if self._lock.marks >> number & 1 else record
            for number, record in enumerate(self._records)
        )
