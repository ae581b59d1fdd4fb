"""The row store behind a sharded model's tables, wherever the shards are.

An update reaches every shard inside the sequence lock, so a lookup that overlaps it is made again. A shard that
missed one names another revision than the store's, and nothing is answered from it until it has caught up.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.arrays import UINT8, Array, Bytes, Ints
from cpu_tbe.errors import Error
from cpu_tbe.formats import format_named
from cpu_tbe.model.manifest import Manifest
from cpu_tbe.plan import Plan, PlanSpec
from cpu_tbe.sharding.columns import cut, overlap, paste, within
from cpu_tbe.sharding.errors import ShardUnavailable
from cpu_tbe.sharding.layout import Piece, piece_key, shard_file
from cpu_tbe.sharding.plan import ShardedPlan
from cpu_tbe.sharding.shard import LocalShards, Rows, Shard, Shards
from cpu_tbe.store.memory import allocate_zeros
from cpu_tbe.table import Table, row_blocks
from cpu_tbe.updates import TableUpdate

_REPLAYED_BYTES, _REPLAYED_UPDATES = 4 << 20, 1024  # in one call


class ShardedStore:
    def __init__(self, manifest: Manifest, shards: Shards, new_zeros: Callable[[int], Bytes] = allocate_zeros) -> None:
        """All processes over these shards must get the same memory from `new_zeros`. Only one of them writes."""
        assert manifest.sharding
        self.layout, self.shards, self.numbers = manifest.sharding, shards, range(manifest.sharding.shards)
        self._manifest = manifest
        shared = new_zeros(8 + len(self.numbers))
        self._revision = shared[:8].view(np.int64)  # the count of updates
        self._out = shared[8:].data  # 1 for each shard that is not asked, so that no call waits for it
        self._why: dict[int, str] = {}  # known only to the writer
        self._replays = itertools.count(-1, -1)

    @classmethod
    def local(cls, manifest: Manifest, tensors: Mapping[str, Array]) -> "ShardedStore":
        assert manifest.sharding
        return cls(manifest, LocalShards([Shard.of(manifest, n, tensors) for n in range(manifest.sharding.shards)]))

    def holds(self, table: str) -> bool:
        return True

    def plan(self, spec: PlanSpec) -> Plan:
        return ShardedPlan(spec, self)

    def answers(self, method: str, calls: Mapping[int, tuple[Any, ...]]) -> dict[int, Any] | Error:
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

    def blocks(self, table: Table) -> Iterator[Bytes]:
        return (
            self.read(table, range(block.start, block.stop), range(table.dim))
            for block in row_blocks(table.stored_rows, table.dim)
        )

    def read(self, table: Table, rows: range, columns: range) -> Bytes:
        """A rectangle of a table, as packed rows. The caller keeps writers out."""
        format, calls, places = table._codec.format, {}, {}
        for piece in self.layout.tables[table.name].pieces:
            if (height := overlap(rows, piece.rows)) and (width := overlap(columns, piece.columns)):
                calls[piece.shard] = table.name, within(height, piece.rows), within(width, piece.columns)
                places[piece.shard] = within(height, rows), within(width, columns)
        if isinstance(parts := self.answers("read", calls), Error):
            raise parts
        packed = np.empty((len(rows), format.row_bytes(len(columns))), UINT8)
        for shard, (height, width) in places.items():
            paste(format, parts[shard], width, packed, slice(height.start, height.stop))
        return packed

    def take(self, table: Table, rows: Ints) -> Bytes:
        """These stored rows. The caller keeps writers out."""
        pieces = [piece for piece in self.layout.tables[table.name].pieces if piece.rows]
        calls = {piece.shard: (table.name, rows[_inside(rows, piece)] - piece.rows.start) for piece in pieces}
        if isinstance(parts := self.answers("take", calls), Error):
            raise parts
        return self._joined(table.name, rows, parts)

    def original_rows(self, folder: Path, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        """The given stored rows, in ascending order, as the snapshot has them. Each shard reads its own file."""
        asked: dict[int, dict[str, Ints]] = {}
        for name, rows in wanted.items():
            for piece in self.layout.tables[name].pieces:
                if len(own := rows[_inside(rows, piece)]):
                    asked.setdefault(piece.shard, {})[piece_key(piece.shard, name)] = own - piece.rows.start
        if failure := self._any_out(asked):
            raise failure
        calls = {n: (folder / shard_file(n), self._manifest.files[shard_file(n)], own) for n, own in asked.items()}
        parts: dict[str, Bytes] = {}
        for answer in self.shards.ask("original_rows", calls).values():
            if isinstance(answer, Error):
                raise answer
            parts |= answer
        return {
            name: self._joined(name, rows, {n: parts[key] for n in asked if (key := piece_key(n, name)) in parts})
            for name, rows in wanted.items()
        }

    def _joined(self, table: str, rows: Ints, parts: Mapping[int, Bytes]) -> Bytes:
        """Whole rows, from each shard's part of those that it has."""
        record = self._manifest.tables[table]
        format = format_named(record.format)
        packed = np.empty((len(rows), format.row_bytes(record.dim)), UINT8)
        for piece in self.layout.tables[table].pieces:
            if piece.shard in parts:
                paste(format, parts[piece.shard], piece.columns, packed, _inside(rows, piece))
        return packed

    def reserve(self, update: TableUpdate) -> None:
        """Rows are overwritten in place, and a shard that is away gets them when it is back."""

    def write(self, updates: Sequence[TableUpdate], revision: int) -> None:
        after = int(self._revision[0])
        calls = {n: (rows, after, after + 1) for n, rows in self._divided(updates).items() if not self._out[n]}
        self._revision[0] = after + 1
        for shard, done in self.shards.ask("write", calls).items():
            if done is not True:
                self._leave_out(shard, str(done) if done else _behind(shard))

    def _divided(self, updates: Sequence[TableUpdate]) -> dict[int, Rows]:
        divided: dict[int, Rows] = {shard: [] for shard in self.numbers}
        for update in updates:
            table = update.table
            for piece in self.layout.tables[table.name].pieces:
                own = _inside(update.stored_rows, piece) if piece.sizes[0] < table.stored_rows else slice(None)
                if len(rows := update.stored_rows[own] - piece.rows.start):
                    packed = np.ascontiguousarray(cut(table._codec.format, update.packed[own], piece.columns))
                    divided[piece.shard].append((table.name, rows, packed))
        return divided

    def survey(self) -> tuple[list[int], dict[int, Error]]:
        """The shards that answer but may need `catch_up`, and why others do not answer."""
        answers = self.shards.ask("revision", dict.fromkeys(self.numbers, ()))
        failures = {shard: answer for shard, answer in answers.items() if isinstance(answer, Error)}
        for shard, error in failures.items():
            self._leave_out(shard, str(error))
        answering = [shard for shard in self.numbers if shard not in failures]
        return [shard for shard in answering if self._out[shard] or answers[shard] != self._revision[0]], failures

    def catch_up(self, shards: Sequence[int], history: Iterable[Sequence[TableUpdate]]) -> list[int]:
        """Replay every update since the snapshot, in order, and say who is back. The caller keeps writers out."""
        revision, replaying = int(self._revision[0]), next(self._replays)
        answers = self.shards.ask("revision", dict.fromkeys(shards, ()))
        seen = {shard: answer for shard, answer in answers.items() if not isinstance(answer, Error)}

        def written(calls: Mapping[int, tuple[Rows, int, int]]) -> list[int]:
            return [shard for shard, done in self.shards.ask("write", calls).items() if done is True]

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


def _in_batches(history: Iterable[Sequence[TableUpdate]]) -> Iterator[list[TableUpdate]]:
    """A round trip for each small update would take most of a replay's time."""
    batch: list[TableUpdate] = []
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
