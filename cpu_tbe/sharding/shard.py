"""One shard: pieces of tables that it pools, reads and overwrites. A Ray actor holds the very same object."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from cpu_tbe.arrays import Array, Bytes, Floats, Ints
from cpu_tbe.errors import SnapshotError
from cpu_tbe.feature import Feature
from cpu_tbe.kernels.driver import OWN_BAGS
from cpu_tbe.kernels.scatter import scatter, scatter_jobs, warm_scatter
from cpu_tbe.model.manifest import Manifest
from cpu_tbe.plan import Plan, PlanSpec
from cpu_tbe.sharding.columns import cut
from cpu_tbe.sharding.layout import Layout, Piece, piece_key
from cpu_tbe.store.sequence_lock import SequenceLock
from cpu_tbe.store.snapshot import FileRecord
from cpu_tbe.store.stored_rows import read_rows
from cpu_tbe.table import RowCodec, Table

Rows: TypeAlias = list[tuple[str, Ints, Bytes]]  # a table, row numbers within its piece, and the piece's part of each


def held_by(layout: Layout, shard: int) -> dict[str, Piece]:
    """The pieces that have rows, in the order of the shard's slots."""
    return {name: piece for name, piece in layout.on(shard).items() if piece.rows}


class Shard:
    """Its revision counts the updates that it has applied, and every answer names it. None names a torn answer."""

    def __init__(self, tables: list[Table]) -> None:
        self._tables = {table.name: table for table in tables}
        self._plans: dict[int, Plan] = {}
        self._revision = 0
        self._writing = threading.Lock()

    @classmethod
    def of(cls, manifest: Manifest, shard: int, tensors: Mapping[str, Array]) -> "Shard":
        assert manifest.sharding
        tables = []
        for name, piece in held_by(manifest.sharding, shard).items():
            codec, key = RowCodec(name, piece.sizes[1], manifest.tables[name].format), piece_key(shard, name)
            data, shape = tensors.get(key), (piece.sizes[0], codec.row_bytes)
            if data is None or data.shape != shape:
                found = "lacks" if data is None else f"has the shape {data.shape}, not {shape}, for"
                raise SnapshotError(f"shard {shard} {found} its piece of table {name!r}")
            tables.append(Table(codec, data))
        return cls(tables)

    def compile(self, threads: int) -> None:
        """Must precede `pool` with that many threads."""
        if self._tables and threads not in self._plans:
            features, tables = list(map(Feature, self._tables)), list(self._tables.values())
            self._plans[threads] = PlanSpec(features, tables, SequenceLock(), threads, "fp32", False).build()
        warm_scatter(table._codec.row_bytes for table in self._tables.values())

    def revision(self) -> int:
        return self._revision

    def pool(
        self, threads: int, segments: Ints, ids: Ints, offsets: Ints, weights: Floats, size: int
    ) -> tuple[int | None, Floats]:
        """The sum of each bag, one after another."""
        revision, plan = self._revision, self._plans[threads]
        sums = plan.new_output(1, size)
        if size:
            plan.run(segments, OWN_BAGS, ids, offsets, weights, sums)
        return revision if revision == self._revision else None, sums[0]

    def read(self, table: str, rows: range, columns: range) -> tuple[int, Bytes]:
        """The caller keeps writers out."""
        own = self._tables[table]
        return self._revision, cut(own._codec.format, own._data[rows.start : rows.stop], columns)

    def take(self, table: str, rows: Ints) -> tuple[int, Bytes]:
        return self._revision, self._tables[table]._data[rows]

    def write(self, rows: Rows, after: int, revision: int) -> bool:
        """Refused unless the shard is at revision `after`, so that no update is skipped or applied late."""
        jobs = scatter_jobs((self._tables[table]._data, ids, packed) for table, ids, packed in rows)
        with self._writing:
            if self._revision != after:
                return False
            scatter(jobs)
            self._revision = revision
        return True

    def original_rows(self, path: Path, record: FileRecord, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        return read_rows(path, record, wanted)


class Whereabouts(NamedTuple):
    """What another process needs to reach the same actors."""

    address: str
    names: list[str]


class Shards(Protocol):
    """How the shards of a model are reached."""

    @property
    def whereabouts(self) -> Whereabouts | None:
        """None if they are in this process."""

    def ask(self, method: str, calls: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call a method of `Shard` on some shards, each with its own arguments. A failed one's answer is an Error."""


class LocalShards:
    whereabouts = None

    def __init__(self, shards: list[Shard]) -> None:
        self._shards = shards

    def ask(self, method: str, calls: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        return {shard: getattr(self._shards[shard], method)(*arguments) for shard, arguments in calls.items()}
