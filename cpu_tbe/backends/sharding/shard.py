"""One shard: pieces of tables that it pools, reads and overwrites. It is the same in a Ray actor."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar, TypeVarTuple

from cpu_tbe.backends.spare_rows import SpareRows
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.feature import Feature
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.embedding.scan import Best, Scan, scan_rows
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.kernels.driver import BAGS_PER_SEGMENT
from cpu_tbe.kernels.scatter import scatter, scatter_jobs, warm_scatter
from cpu_tbe.snapshot.folder import FileRecord
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.snapshot.shard_layout import Piece, ShardLayout, piece_key
from cpu_tbe.snapshot.stored_rows import read_rows
from cpu_tbe.system.arrays import Array, Bytes, Floats, Ints

Arguments = TypeVarTuple("Arguments")
Answer = TypeVar("Answer")
PieceWrites: TypeAlias = list[tuple[str, Ints, Bytes]]  # a table, row numbers in its piece, and their packed columns


def held_by(layout: ShardLayout, shard: int) -> dict[str, Piece]:
    """The pieces that have rows, in the order of the shard's slots."""
    return {name: piece for name, piece in layout.on(shard).items() if piece.rows}


class Shard:
    """Its revision counts its updates. Every answer comes with it, or with None if an update overlapped the call."""

    def __init__(self, tables: list[StoredTable]) -> None:
        self._tables = {table.name: table for table in tables}
        self._plans: dict[int, Plan] = {}
        self._revision = 0
        self._writing = threading.Lock()

    @classmethod
    def of(cls, manifest: Manifest, shard: int, tensors: Mapping[str, Array], spare: SpareRows) -> "Shard":
        assert manifest.sharding
        tables = []
        for name, piece in held_by(manifest.sharding, shard).items():
            codec, key = RowCodec(name, piece.sizes[1], manifest.tables[name].format), piece_key(shard, name)
            data, shape = spare.extended(tensors, [key]).get(key), (piece.sizes[0], codec.row_bytes)
            if data is None or data.shape != shape:
                found = "lacks" if data is None else f"has the shape {data.shape}, not {shape}, for"
                raise SnapshotError(f"shard {shard} {found} its piece of table {name!r}")
            tables.append(StoredTable(codec, data))
        return cls(tables)

    def compile(self, threads: int) -> None:
        """Must precede `pool` with that many threads."""
        if self._tables and threads not in self._plans:
            features, tables = list(map(Feature, self._tables)), list(self._tables.values())
            self._plans[threads] = Plan(PlanSpec(features, tables, SequenceLock(), threads, "fp32", False))
        warm_scatter(table.codec.row_bytes for table in self._tables.values())

    def revision(self) -> int:
        return self._revision

    def pool(
        self, threads: int, segments: Ints, ids: Ints, offsets: Ints, weights: Floats, size: int
    ) -> tuple[int | None, Floats]:
        """The sum of each bag, one after another."""
        revision, plan = self._revision, self._plans[threads]
        sums = plan.new_output(1, size)
        if size:
            plan.run(segments, BAGS_PER_SEGMENT, ids, offsets, weights, sums)
        return revision if revision == self._revision else None, sums[0]

    def take(self, table: str, rows: slice | Ints) -> tuple[int, Bytes]:
        """The caller keeps writers out."""
        return self._revision, self._tables[table].data[rows]

    def search(self, table: str, scan: Scan, threads: int) -> tuple[int, Best]:
        """The caller keeps writers out."""
        return self._revision, scan_rows(self._tables[table].codec, self._tables[table].data, scan, threads)

    def write(self, writes: PieceWrites, after: int, revision: int) -> bool:
        """Refused unless the shard is at revision `after`, so that no update is skipped or applied late."""
        jobs = scatter_jobs((self._tables[table].data, ids, packed) for table, ids, packed in writes)
        with self._writing:
            if self._revision != after:
                return False
            scatter(jobs)
            self._revision = revision
        return True

    def original_rows(self, path: Path, record: FileRecord, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        return read_rows(path, record, wanted)


class ActorNames(NamedTuple):
    """What another process needs to reach the same actors."""

    address: str
    names: list[str]


class Shards:
    """A model's shards, in this process. `RayShards` has them in actors."""

    actor_names: ActorNames | None = None

    def __init__(self, shards: list[Shard]) -> None:
        self._shards = shards

    def ask(
        self, method: Callable[[Shard, *Arguments], Answer], calls: Mapping[int, tuple[*Arguments]]
    ) -> dict[int, Answer | Error]:
        """Call a method of `Shard` on some shards, each with its arguments. A failed one's answer is an Error."""
        return {shard: method(self._shards[shard], *arguments) for shard, arguments in calls.items()}
