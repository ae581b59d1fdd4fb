"""Working out rows from history: for a restart, a compaction, a roll-back, and a replay onto a new snapshot."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import msgspec
import numba
import numpy as np

from cpu_tbe import updates
from cpu_tbe.arrays import Bytes, Ints
from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.errors import InvalidInput, SnapshotError, shown
from cpu_tbe.model.id_rules import IdRuleChanged
from cpu_tbe.server.live.errors import CannotRollBack, ReplayConflict
from cpu_tbe.server.live.history import History, read
from cpu_tbe.server.live.producers import Sent
from cpu_tbe.server.live.weights import Weights
from cpu_tbe.store.update_log import Entry, LogFile, Place, Record, Rows
from cpu_tbe.table import Table

RuleOf: TypeAlias = Callable[[str, Ints], str | None]  # a table and its updated rows -> their id rule, if known

_MERGED_RECORD_BYTES = 1 << 20
_MERGED_RECORD_PIECES = 512  # joining them holds the GIL
_OR_DISCARD = "refresh with discard_updates to serve the snapshot as it is"


@native(writable("uint8"), readonly("int64"), numba.int64)
def _flip_marks(marks: Bytes, rows: Ints, marked: int) -> Ints:
    """The position of the last mention of each row whose mark is `marked`, whose mark is then flipped."""
    positions, count = np.empty(len(rows), np.int64), 0
    for at in range(len(rows) - 1, -1, -1):
        row = rows[at]
        if row >= 0 and (marks[row >> 3] >> (row & 7)) & 1 == marked:
            marks[row >> 3] ^= 1 << (row & 7)
            positions[count] = at
            count += 1
    return positions[:count]


def warm_rewriting() -> None:
    warm(_flip_marks)


class _Marks:
    """One bit for each stored row. Given records newest first, it picks out each row's last value."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._tables = tables
        self._bits = {name: np.zeros(table.stored_rows // 8 + 1, np.uint8) for name, table in tables.items()}

    def flip(self, rows: Rows, marked: bool) -> Ints:
        stored = updates.stored_rows_for(self._tables[rows.table], rows.ids)
        return _flip_marks(self._bits[rows.table], stored, marked)

    def newest(self, places: Sequence[Place], marked: bool) -> Iterator[Rows]:
        for place in reversed(places):
            for rows in read(place).rows:
                if len(picked := self.flip(rows, marked)):
                    yield rows._replace(ids=rows.ids[picked], packed=rows.packed.take(picked, axis=0))


def _joined(pieces: Iterable[Rows]) -> list[Rows]:
    by_table: dict[str, list[Rows]] = defaultdict(list)
    for rows in pieces:
        by_table[rows.table].append(rows)
    return [
        own[0]._replace(ids=np.concatenate([r.ids for r in own]), packed=np.concatenate([r.packed for r in own]))
        for own in by_table.values()
    ]


def prepare_rows(weights: Weights, pieces: Sequence[Rows]) -> list[updates.TableUpdate]:
    tables = weights.model.tbe.tables
    for rows in pieces:
        if (table := tables.get(rows.table)) and (table.format, table.dim) != (rows.format, rows.dim):
            raise InvalidInput(
                f"table {rows.table!r} is {table.format} of dim {table.dim}, not {rows.format} of dim {rows.dim}"
            )
    return updates.prepare(tables, {rows.table: (rows.ids, rows.packed) for rows in pieces})


def restore(history: History, weights: Weights) -> None:
    """Bring the history's own snapshot up to its last revision."""
    for place in history.checkpointed() + history.logged():
        updates.apply(prepare_rows(weights, read(place).rows), weights.lock)
    updates.apply([], weights.lock, history.tip.revision)


def compact(history: History, due: Sequence[LogFile], weights: Weights, sent: list[Sent]) -> None:
    """Merge the checkpoint and the oldest segments into one row for each that they change. No live row is read."""
    logged, revision = history.logged(), due[-1].places[-1].entry.revision
    count, merged = revision - history.start.revision, dict(history.base.merged)
    # A later roll-back may have revived updates that are not in effect at `revision`.
    revived = {place.entry.target for place in logged[count:] if place.entry.kind == "rollback"}
    for reachable in {revision, *(target for target in revived if target < revision)}:
        for place in history.in_effect(reachable, logged):
            if (producer := place.entry.producer) is not None:
                merged[producer] = max(place.entry.sequence, merged.get(producer, 0))

    def records() -> Iterator[Record]:
        entry, pieces, size = Entry(kind="merged", revision=revision), [], 0
        for rows in _Marks(weights.model.tbe.tables).newest(history.checkpointed() + logged[:count], marked=False):
            pieces.append(rows)
            size += rows.packed.size
            if size >= _MERGED_RECORD_BYTES or len(pieces) >= _MERGED_RECORD_PIECES:
                yield Record(entry, _joined(pieces))
                pieces, size = [], 0
        yield Record(entry, _joined(pieces))

    history.compact(due, msgspec.structs.replace(history.base, merged=merged, sent=sent), records())


def rolled_back(history: History, weights: Weights, target: int) -> Record:
    """The record that gives every row written since revision `target` the value that it had then."""
    oldest, tip, logged = history.start.revision, history.tip, history.logged()
    if not oldest <= target <= tip.revision:
        raise CannotRollBack(
            f"revision {target} is outside [{oldest}, {tip.revision}], the ones since the last refresh or compaction"
        )
    tables, marks = weights.model.tbe.tables, _Marks(weights.model.tbe.tables)
    earlier, later = logged[: target - oldest], logged[target - oldest :]
    written = _joined(marks.newest(later, marked=False))
    pieces = list(marks.newest(history.checkpointed() + earlier, marked=True)) if written else []
    untouched, stored = [], {}  # what is still marked was first written after `target`
    for rows in written:
        if len(ids := rows.ids[marks.flip(rows, marked=True)]):
            own = updates.stored_rows_for(tables[rows.table], ids)
            order = own.argsort()
            untouched.append(rows._replace(ids=ids[order]))
            stored[rows.table] = own[order]
    try:
        originals = weights.original_rows(stored)
    except (OSError, SnapshotError) as error:
        raise CannotRollBack(f"the earlier rows are in snapshot {weights.snapshot.number}: {error}") from None
    pieces += [rows._replace(packed=originals[rows.table]) for rows in untouched]
    then = earlier[-1].entry if earlier else history.start
    entry = Entry(
        kind="rollback",
        revision=tip.revision + 1,
        updates=then.updates,
        digest=then.digest,
        time=tip.time,
        target=target,
    )
    return Record(entry, _joined(pieces))


def missing_from(history: History, included: Mapping[str, int]) -> list[Place]:
    """The updates in effect that are later than the sequences which a snapshot has `included`."""
    for producer, sequence in included.items():
        if (merged := history.base.merged.get(producer, sequence)) > sequence:
            raise ReplayConflict(
                f"the snapshot includes producer {shown(producer)} up to sequence {sequence}, but its updates up to "
                f"{merged} are no longer in the log; export a later snapshot, or {_OR_DISCARD}"
            )
    return [
        place
        for place in history.in_effect(history.tip.revision, history.logged())
        if place.entry.producer in included and place.entry.sequence > included[place.entry.producer or ""]
    ]


def replay(places: Iterable[Place], weights: Weights, made_under: RuleOf) -> Iterator[Record]:
    """Apply each update to weights that are not yet served, within their revision, and pass it on."""
    for place in places:
        record = read(place)
        try:
            for rows in record.rows:
                weights.model.id_rules.check(rows.table, rows.ids, made_under(rows.table, rows.ids))
            updates.apply(prepare_rows(weights, record.rows), weights.lock, weights.lock.revision)
        except (InvalidInput, IdRuleChanged) as error:
            raise ReplayConflict(
                f"update {place.entry.sequence} of producer {shown(place.entry.producer)} is later than the snapshot "
                f"but does not fit it: {error}; {_OR_DISCARD}"
            ) from None
        yield record
