"""The row store behind a sharded model's tables, wherever the shards are.

An update reaches every shard inside the sequence lock, so a lookup that overlaps it is made again. A shard that
missed one names another revision than the store's, and nothing is answered from it until it has caught up.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from cpu_tbe.backends.base import SnapshotStore
from cpu_tbe.backends.sharding.columns import cut, paste
from cpu_tbe.backends.sharding.errors import ShardUnavailable
from cpu_tbe.backends.sharding.plan import ShardedPlan
from cpu_tbe.backends.sharding.shard import Answer, Arguments, PieceWrites, Shard, Shards
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.embedding.row_store import RowWrite
from cpu_tbe.embedding.scan import Best, Scan, merged
from cpu_tbe.embedding.stored_table import IdMap, StoredTable
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import Error, InvalidInput
from cpu_tbe.formats import format_named
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.snapshot.shard_layout import Piece, piece_key, shard_file
from cpu_tbe.system.arrays import UINT8, Array, Bytes, Ints
from cpu_tbe.system.memory import Allocator, allocate_zeros

_REPLAYED_BYTES, _REPLAYED_UPDATES = 4 << 20, 1024  # in one call


class ShardedStore(SnapshotStore):
    def __init__(
        self, folder: Path, manifest: Manifest, actors: Shards | None = None, allocator: Allocator = allocate_zeros
    ) -> None:
        """Without `actors`, the shards are in this process. Of several processes, only one writes."""
        super().__init__(folder, manifest, allocator)
        assert manifest.sharding
        self.layout, self.numbers = manifest.sharding, range(manifest.sharding.shards)
        self.shards = actors or Shards([])
        if actors:
            self.handle, remote = actors.actor_names, set(map(shard_file, self.numbers))
            self.files = {name: record for name, record in self.files.items() if name not in remote}
        shared = (allocator if actors else allocate_zeros)(8 + len(self.numbers))
        self._revision = shared[:8].view(np.int64)  # the count of updates
        self._offline = shared[8:].data  # 1 for each shard that is not asked, so that no call waits for it
        self._reasons: dict[int, str] = {}  # why each is offline; known only to the writer
        self._replays = itertools.count(-1, -1)

    def open_tables(self, tensors: Mapping[str, Array]) -> list[Table]:
        if not self.handle:
            self.shards = Shards([Shard.of(self.manifest, number, tensors, self.spare) for number in self.numbers])
        return super().open_tables(tensors)

    def _open_table(self, codec: RowCodec, rows: int, id_map: IdMap, tensors: Mapping[str, Array]) -> Table:
        return Table(codec, rows, id_map, self)

    def plan(self, spec: PlanSpec) -> Plan:
        return ShardedPlan(spec, self.layout, self.shards, self.answers)

    def answers(
        self, method: Callable[[Shard, *Arguments], tuple[int | None, Answer]], calls: Mapping[int, tuple[*Arguments]]
    ) -> dict[int, Answer] | Error:
        """What the shards say at the store's revision, or the first failure."""
        revision, answers = self._revision[0], {}
        if failure := self._first_offline(calls):
            return failure
        for shard, answer in self.shards.ask(method, calls).items():
            if isinstance(answer, Error):
                return answer
            if answer[0] != revision:
                return ShardUnavailable(_behind(shard))
            answers[shard] = answer[1]
        return answers

    def why_unavailable(self) -> str | None:
        return str(error) if (error := self._first_offline(self.numbers)) else None

    def _first_offline(self, shards: Iterable[int]) -> ShardUnavailable | None:
        for shard in shards:
            if self._offline[shard]:
                return ShardUnavailable(self._reasons.get(shard, f"shard {shard} is away; the server's log says why"))
        return None

    def _mark_offline(self, shard: int, reason: str) -> None:
        self._reasons[shard], self._offline[shard] = reason, 1

    def read(self, table: StoredTable, rows: slice | Ints) -> Bytes:
        wanted = range(table.stored_rows)[rows] if isinstance(rows, slice) else rows
        calls = {piece.shard: (table.name, numbers) for piece, _, numbers in self._locate(table.name, wanted)}
        if isinstance(parts := self.answers(Shard.take, calls), Error):
            raise parts
        return self._joined(table.name, wanted, {piece_key(n, table.name): part for n, part in parts.items()})

    def check_search(self, table: StoredTable) -> None:
        if self.layout.tables[table.name].pieces[0].sizes[1] != table.dim:
            raise InvalidInput(
                f"table {table.name!r} is sharded by columns, so it cannot be searched; shard it by rows"
            )

    def search(self, table: StoredTable, scan: Scan, threads: int) -> Best:
        """Each shard gives its own best."""
        pieces = [piece for piece in self.layout.tables[table.name].pieces if piece.below(scan.rows)]
        threads = 1 if self.handle else threads  # an actor runs several calls at once instead
        calls = {piece.shard: (table.name, scan.within(piece.rows), threads) for piece in pieces}
        if isinstance(answers := self.answers(Shard.search, calls), Error):
            raise answers
        parts = [(answers[piece.shard], piece.rows.start) for piece in pieces]
        return merged([Best(np.where(rows < 0, rows, rows + first), scores) for (rows, scores), first in parts], scan)

    def original_rows(self, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        """The given stored rows, in ascending order, as the snapshot has them. Each shard reads its own file."""
        asked: dict[int, dict[str, Ints]] = {}
        for table, rows in wanted.items():
            for piece, _, numbers in self._locate(table, rows):
                asked.setdefault(piece.shard, {})[piece_key(piece.shard, table)] = np.asarray(numbers)
        if failure := self._first_offline(asked):
            raise failure
        calls = {n: (self.folder / shard_file(n), self.manifest.files[shard_file(n)], asked[n]) for n in asked}
        parts: dict[str, Bytes] = {}
        for answer in self.shards.ask(Shard.original_rows, calls).values():
            if isinstance(answer, Error):
                raise answer
            parts |= answer
        return {table: self._joined(table, wanted[table], parts) for table in wanted}

    def _locate(self, table: str, rows: range | Ints) -> Iterator[tuple[Piece, slice | Array, slice | Ints]]:
        """Each piece that has some of `rows`, with their positions in `rows` and their numbers in the piece."""
        for piece in self.layout.tables[table].pieces:
            first, stop = piece.rows.start, piece.rows.stop
            if isinstance(rows, range):
                if (low := max(first, rows.start)) < (high := min(stop, rows.stop)):
                    yield piece, slice(low - rows.start, high - rows.start), slice(low - first, high - first)
                continue
            has_all = stop - first == self.manifest.tables[table].rows
            positions = slice(None) if has_all else (rows >= first) & (rows < stop)
            if len(numbers := rows[positions] - first):
                yield piece, positions, numbers

    def _joined(self, table: str, rows: range | Ints, parts: Mapping[str, Bytes]) -> Bytes:
        """Whole rows, from each piece's part of them, which is under the piece's key."""
        record = self.manifest.tables[table]
        format = format_named(record.format)
        packed = np.empty((len(rows), format.row_bytes(record.dim)), UINT8)
        for piece, positions, _ in self._locate(table, rows):
            paste(format, parts[piece_key(piece.shard, table)], piece.columns, packed, positions)
        return packed

    def stage(self, writes: Sequence[RowWrite]) -> Callable[[], None]:
        """Nothing can fail: rows are overwritten in place, and a shard that is away gets them when it is back."""
        return partial(self._write, writes)

    def _write(self, writes: Sequence[RowWrite]) -> None:
        after = int(self._revision[0])
        calls = {n: (rows, after, after + 1) for n, rows in self._by_shard(writes).items() if not self._offline[n]}
        self._revision[0] = after + 1
        for shard, done in self.shards.ask(Shard.write, calls).items():
            if done is not True:
                self._mark_offline(shard, str(done) if done else _behind(shard))

    def _by_shard(self, writes: Sequence[RowWrite]) -> dict[int, PieceWrites]:
        by_shard: dict[int, PieceWrites] = {shard: [] for shard in self.numbers}
        for table, rows, packed in writes:
            for piece, positions, numbers in self._locate(table.name, rows):
                part = np.ascontiguousarray(cut(table.codec.format, packed[positions], piece.columns))
                by_shard[piece.shard].append((table.name, np.asarray(numbers), part))
        return by_shard

    def health_check(self) -> tuple[list[int], dict[int, Error]]:
        """The shards that answer but may need `catch_up`, and why others do not answer."""
        answers = self.shards.ask(Shard.revision, dict.fromkeys(self.numbers, ()))
        failures = {shard: answer for shard, answer in answers.items() if isinstance(answer, Error)}
        for shard, error in failures.items():
            self._mark_offline(shard, str(error))
        answering = [shard for shard in self.numbers if shard not in failures]
        return [shard for shard in answering if self._offline[shard] or answers[shard] != self._revision[0]], failures

    def catch_up(self, shards: Sequence[int], history: Iterable[Sequence[RowWrite]]) -> list[int]:
        """Replay every update since the snapshot, and return the shards now online. The caller keeps writers out."""
        revision, replaying = int(self._revision[0]), next(self._replays)
        answers = self.shards.ask(Shard.revision, dict.fromkeys(shards, ()))
        revisions = {shard: answer for shard, answer in answers.items() if not isinstance(answer, Error)}

        def written(calls: Mapping[int, tuple[PieceWrites, int, int]]) -> list[int]:
            return [shard for shard, done in self.shards.ask(Shard.write, calls).items() if done is True]

        # During the replay a shard has a negative revision, so readers refuse its answers and late writes fail.
        behind = written({shard: ([], last, replaying) for shard, last in revisions.items() if last != revision})
        for writes in _in_batches(history) if behind else ():
            by_shard = self._by_shard(writes)
            calls = {shard: (by_shard[shard], replaying, replaying) for shard in behind if by_shard[shard]}
            if not (behind := [shard for shard in behind if shard not in calls] + written(calls)):
                break
        back = [shard for shard, last in revisions.items() if last == revision]
        back += written(dict.fromkeys(behind, ([], replaying, revision)))
        for shard in back:
            self._offline[shard] = 0
        return back


def _in_batches(history: Iterable[Sequence[RowWrite]]) -> Iterator[list[RowWrite]]:
    """A round trip for each small update would take most of a replay's time."""
    batch: list[RowWrite] = []
    size = 0
    for writes in history:
        batch += writes
        size += sum(write.packed.size for write in writes)
        if size >= _REPLAYED_BYTES or len(batch) >= _REPLAYED_UPDATES:
            yield batch
            batch, size = [], 0
    yield batch


def _behind(shard: int) -> str:
    return f"shard {shard} is catching up with updates"
