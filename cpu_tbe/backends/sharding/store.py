"""The row store behind a sharded model's tables, wherever the shards are.

An update reaches every shard inside the sequence lock, so a lookup that overlaps it is made again. A shard that
missed one names another revision than the store's, and nothing is answered from it until it has caught up.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from cpu_tbe.backends.base import NewZeros, SnapshotStore
from cpu_tbe.backends.sharding.columns import cut, overlap, paste, within
from cpu_tbe.backends.sharding.errors import ShardUnavailable
from cpu_tbe.backends.sharding.plan import ShardedPlan
from cpu_tbe.backends.sharding.shard import Answer, Arguments, LocalShards, Rows, Shard, Shards
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.row_store import RowWrite
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import Error
from cpu_tbe.formats import format_named
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.snapshot.shard_layout import Piece, piece_key, shard_file
from cpu_tbe.system.arrays import UINT8, Array, Bytes, Ints
from cpu_tbe.system.memory import allocate_zeros

_REPLAYED_BYTES, _REPLAYED_UPDATES = 4 << 20, 1024  # in one call


class ShardedStore(SnapshotStore):
    def __init__(
        self, folder: Path, manifest: Manifest, actors: Shards | None = None, new_zeros: NewZeros = allocate_zeros
    ) -> None:
        """Without `actors`, the shards are in this process. Of several processes, only one writes."""
        super().__init__(folder, manifest)
        assert manifest.sharding
        self.layout, self.numbers = manifest.sharding, range(manifest.sharding.shards)
        self.shards: Shards = actors or LocalShards([])
        if actors:
            self.handle, theirs = actors.actor_names, set(map(shard_file, self.numbers))
            self.files = {name: record for name, record in manifest.files.items() if name not in theirs}
        shared = (new_zeros if actors else allocate_zeros)(8 + len(self.numbers))
        self._revision = shared[:8].view(np.int64)  # the count of updates
        self._out = shared[8:].data  # 1 for each shard that is not asked, so that no call waits for it
        self._why: dict[int, str] = {}  # known only to the writer
        self._replays = itertools.count(-1, -1)

    def open_tables(self, tensors: Mapping[str, Array]) -> list[Table]:
        if not self.handle:
            self.shards = LocalShards([Shard.of(self.manifest, number, tensors) for number in self.numbers])
        return super().open_tables(tensors)

    def _open_table(self, codec: RowCodec, rows: int, pruning: Pruning | None, tensors: Mapping[str, Array]) -> Table:
        return Table(codec, rows, pruning, self)

    def plan(self, spec: PlanSpec) -> Plan:
        return ShardedPlan(spec, self.layout, self.shards, self.answers)

    def answers(
        self, method: Callable[[Shard, *Arguments], tuple[int | None, Answer]], calls: Mapping[int, tuple[*Arguments]]
    ) -> dict[int, Answer] | Error:
        """What the shards say at the store's revision, or the first failure."""
        revision, answers = self._revision[0], {}
        if failure := self._any_out(calls):
            return failure
        for shard, answer in self.shards.ask(method, calls).items():
            if isinstance(answer, Error):
                return answer
            if answer[0] != revision:
                return ShardUnavailable(_behind(shard))
            answers[shard] = answer[1]
        return answers

    def _any_out(self, shards: Iterable[int]) -> ShardUnavailable | None:
        for shard in shards:
            if self._out[shard]:
                return ShardUnavailable(self._why.get(shard, f"shard {shard} is away; the server's log says why"))
        return None

    def _leave_out(self, shard: int, why: str) -> None:
        self._why[shard], self._out[shard] = why, 1

    def read(self, table: StoredTable, rows: slice | Ints) -> Bytes:
        if isinstance(rows, slice):
            return self._read_block(table, range(table.stored_rows)[rows])
        pieces = [piece for piece in self.layout.tables[table.name].pieces if piece.rows]
        calls = {piece.shard: (table.name, rows[_inside(rows, piece)] - piece.rows.start) for piece in pieces}
        if isinstance(parts := self.answers(Shard.take, calls), Error):
            raise parts
        return self._joined(table.name, rows, parts)

    def _read_block(self, table: StoredTable, rows: range) -> Bytes:
        pieces = [piece for piece in self.layout.tables[table.name].pieces if overlap(rows, piece.rows)]
        calls = {piece.shard: (table.name, within(overlap(rows, piece.rows), piece.rows)) for piece in pieces}
        if isinstance(parts := self.answers(Shard.take, calls), Error):
            raise parts
        packed = np.empty((len(rows), table.codec.row_bytes), UINT8)
        for piece in pieces:
            paste(
                table.codec.format, parts[piece.shard], piece.columns, packed, within(overlap(rows, piece.rows), rows)
            )
        return packed

    def original_rows(self, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        """The given stored rows, in ascending order, as the snapshot has them. Each shard reads its own file."""
        asked: dict[int, dict[str, Ints]] = {}
        for name, rows in wanted.items():
            for piece in self.layout.tables[name].pieces:
                if len(own := rows[_inside(rows, piece)]):
                    asked.setdefault(piece.shard, {})[piece_key(piece.shard, name)] = own - piece.rows.start
        if failure := self._any_out(asked):
            raise failure
        calls = {n: (self.folder / shard_file(n), self.manifest.files[shard_file(n)], own) for n, own in asked.items()}
        parts: dict[str, Bytes] = {}
        for answer in self.shards.ask(Shard.original_rows, calls).values():
            if isinstance(answer, Error):
                raise answer
            parts |= answer
        return {
            name: self._joined(name, rows, {n: parts[key] for n in asked if (key := piece_key(n, name)) in parts})
            for name, rows in wanted.items()
        }

    def _joined(self, table: str, rows: Ints, parts: Mapping[int, Bytes]) -> Bytes:
        """Whole rows, from each shard's part of those that it has."""
        record = self.manifest.tables[table]
        format = format_named(record.format)
        packed = np.empty((len(rows), format.row_bytes(record.dim)), UINT8)
        for piece in self.layout.tables[table].pieces:
            if piece.shard in parts:
                paste(format, parts[piece.shard], piece.columns, packed, _inside(rows, piece))
        return packed

    def stage(self, writes: Sequence[RowWrite]) -> Callable[[], None]:
        """Nothing can fail: rows are overwritten in place, and a shard that is away gets them when it is back."""
        return partial(self._write, writes)

    def _write(self, updates: Sequence[RowWrite]) -> None:
        after = int(self._revision[0])
        calls = {n: (rows, after, after + 1) for n, rows in self._divided(updates).items() if not self._out[n]}
        self._revision[0] = after + 1
        for shard, done in self.shards.ask(Shard.write, calls).items():
            if done is not True:
                self._leave_out(shard, str(done) if done else _behind(shard))

    def _divided(self, updates: Sequence[RowWrite]) -> dict[int, Rows]:
        divided: dict[int, Rows] = {shard: [] for shard in self.numbers}
        for update in updates:
            table = update.table
            for piece in self.layout.tables[table.name].pieces:
                own = _inside(update.rows, piece) if piece.sizes[0] < table.stored_rows else slice(None)
                if len(rows := update.rows[own] - piece.rows.start):
                    packed = np.ascontiguousarray(cut(table.codec.format, update.packed[own], piece.columns))
                    divided[piece.shard].append((table.name, rows, packed))
        return divided

    def survey(self) -> tuple[list[int], dict[int, Error]]:
        """The shards that answer but may need `catch_up`, and why others do not answer."""
        answers = self.shards.ask(Shard.revision, dict.fromkeys(self.numbers, ()))
        failures = {shard: answer for shard, answer in answers.items() if isinstance(answer, Error)}
        for shard, error in failures.items():
            self._leave_out(shard, str(error))
        answering = [shard for shard in self.numbers if shard not in failures]
        return [shard for shard in answering if self._out[shard] or answers[shard] != self._revision[0]], failures

    def catch_up(self, shards: Sequence[int], history: Iterable[Sequence[RowWrite]]) -> list[int]:
        """Replay every update since the snapshot, in order, and say who is back. The caller keeps writers out."""
        revision, replaying = int(self._revision[0]), next(self._replays)
        answers = self.shards.ask(Shard.revision, dict.fromkeys(shards, ()))
        seen = {shard: answer for shard, answer in answers.items() if not isinstance(answer, Error)}

        def written(calls: Mapping[int, tuple[Rows, int, int]]) -> list[int]:
            return [shard for shard, done in self.shards.ask(Shard.write, calls).items() if done is True]

        # No reader takes a negative revision for the store's, and no late call from before can follow it.
        behind = written({shard: ([], own, replaying) for shard, own in seen.items() if own != revision})
        for updates in _in_batches(history) if behind else ():
            divided = self._divided(updates)
            calls = {shard: (divided[shard], replaying, replaying) for shard in behind if divided[shard]}
            if not (behind := [shard for shard in behind if shard not in calls] + written(calls)):
                break
        back = [shard for shard, own in seen.items() if own == revision]
        back += written(dict.fromkeys(behind, ([], replaying, revision)))
        for shard in back:
            self._out[shard] = 0
        return back


def _in_batches(history: Iterable[Sequence[RowWrite]]) -> Iterator[list[RowWrite]]:
    """A round trip for each small update would take most of a replay's time."""
    batch: list[RowWrite] = []
    size = 0
    for updates in history:
        batch += updates
        size += sum(update.packed.size for update in updates)
        if size >= _REPLAYED_BYTES or len(batch) >= _REPLAYED_UPDATES:
            yield batch
            batch, size = [], 0
    yield batch


def _inside(rows: Ints, piece: Piece) -> Array:
    return (rows >= piece.rows.start) & (rows < piece.rows.stop)


def _behind(shard: int) -> str:
    return f"shard {shard} is catching up with updates"
