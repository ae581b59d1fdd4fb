"""Changes rebuilt from the history: for a restart, a compaction, a roll-back, and a replay onto a new snapshot."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import msgspec
import numba
import numpy as np

from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.embedding.change import Change, TableChange
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, SnapshotError, TableFull, shown
from cpu_tbe.live import row_states
from cpu_tbe.live.errors import CannotRollBack, ReplayConflict
from cpu_tbe.live.history import History
from cpu_tbe.live.item_vectors import stale_at
from cpu_tbe.live.loading import LoadedSnapshot
from cpu_tbe.live.producers import SeenUpdate
from cpu_tbe.live.update_log import LogFile, Record, RecordInfo, RecordLocation
from cpu_tbe.model.id_rules import IdRuleChanged, IdRules
from cpu_tbe.snapshot.key_file import read_keys
from cpu_tbe.system.arrays import Bytes, Floats, Ints
from cpu_tbe.system.background import when_idle

RuleOf: TypeAlias = Callable[[str, Ints], str | None]  # a table and its updated rows -> their id rule, if known
_Piece: TypeAlias = tuple[str, TableChange]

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
        self.head: dict[str, Floats] = {}  # the last value of each weight in those records

    def flip(self, table: str, change: TableChange, marked: bool) -> Ints:
        return _flip_marks(self._bits[table], row_states.rows_named(self._tables[table], change), marked)

    def newest(self, locations: Sequence[RecordLocation], marked: bool) -> Iterator[_Piece]:
        for location in reversed(locations):
            change = location.read().change
            self.head |= {name: values.copy() for name, values in change.head.items() if name not in self.head}
            for table, rows in change.tables.items():
                if len(positions := self.flip(table, rows, marked)):
                    yield table, row_states.picked(rows, positions)


def _joined(pieces: Iterable[_Piece], head: Mapping[str, Floats] | None = None) -> Change:
    by_table: dict[str, list[TableChange]] = defaultdict(list)
    for table, rows in pieces:
        by_table[table].append(rows)
    return Change({table: row_states.joined(parts) for table, parts in by_table.items()}, head=head or {})


def restore(history: History, loaded: LoadedSnapshot) -> None:
    """Replay the whole history onto its snapshot."""
    head: dict[str, Floats] = {}  # only the last weights are packed
    for location in history.records():
        change = location.read().change
        head |= {name: values.copy() for name, values in change.head.items()}
        loaded.apply(loaded.prepare(Change(change.tables)).place())
    stale = stale_at(history, history.latest.revision)
    loaded.apply(loaded.prepare(Change({}, head=head, stale=stale)).place(), history.latest.revision)


def as_checkpoint(history: History) -> Iterator[Record]:
    """All of its records. Only the updates that are in effect stay updates, which a later refresh may replay."""
    in_effect = {location.info.revision for location in history.in_effect(history.latest.revision)}
    for location in history.records():
        record, revision = location.read(), location.info.revision
        yield record if revision in in_effect else record._replace(info=RecordInfo(kind="merged", revision=revision))


def compact(history: History, due: Sequence[LogFile], loaded: LoadedSnapshot, seen: list[SeenUpdate]) -> None:
    """Merge the checkpoint and the oldest segments into one row for each that they change. No live row is read."""
    logged, revision = history.logged(), due[-1].locations[-1].info.revision
    count, merged = revision - history.oldest.revision, dict(history.base.merged)
    # A later roll-back may have revived updates that are not in effect at `revision`.
    revived = {location.info.target for location in logged[count:] if location.info.kind == "rollback"}
    for reachable in {revision, *(target for target in revived if target < revision)}:
        for location in history.in_effect(reachable):
            if (producer := location.info.producer) is not None:
                merged[producer] = max(location.info.sequence, merged.get(producer, 0))

    def records() -> Iterator[Record]:
        info, pieces, size = RecordInfo(kind="merged", revision=revision), [], 0
        marks = _Marks(loaded.model.tbe.tables)
        for table, rows in marks.newest(history.checkpointed() + logged[:count], marked=False):
            pieces.append((table, rows))
            size += rows.rows.size
            if size >= _MERGED_RECORD_BYTES or len(pieces) >= _MERGED_RECORD_PIECES:
                yield Record(info, _joined(pieces))
                pieces, size = [], 0
        yield Record(info, _joined(pieces, marks.head))

    base = msgspec.structs.replace(
        history.base, merged=merged, seen_updates=seen, rolled_back_at=history.rolled_back_at
    )
    history.compact(due, base, iter(partial(when_idle, next, records(), None), None))


def rolled_back(history: History, loaded: LoadedSnapshot, target: int) -> Record:
    """The record that gives every row and head weight written since revision `target` the value that it had then."""
    oldest, latest, logged = history.oldest.revision, history.latest, history.logged()
    if not oldest <= target <= latest.revision:
        raise CannotRollBack(
            f"revision {target} is outside [{oldest}, {latest.revision}], the ones since the last refresh or compaction"
        )
    marks = _Marks(loaded.model.tbe.tables)
    earlier, later = logged[: target - oldest], logged[target - oldest :]
    written = _joined(marks.newest(later, marked=False)).tables
    replaced, marks.head = list(marks.head), {}
    pieces = list(marks.newest(history.checkpointed() + earlier, marked=True)) if written or replaced else []
    versions = loaded.model.head_versions
    head = {name: marks.head.get(name, versions.source.values[name]) for name in replaced} if versions else {}
    untouched = {  # what is still marked was first written after `target`
        table: row_states.picked(rows, positions)
        for table, rows in written.items()
        if len(positions := marks.flip(table, rows, marked=True))
    }
    try:
        pieces += _from_snapshot(loaded, untouched)
    except (OSError, SnapshotError) as error:
        raise CannotRollBack(f"the earlier rows are in snapshot {loaded.snapshot.number}: {error}") from None
    then = earlier[-1].info if earlier else history.oldest
    info = RecordInfo(
        kind="rollback",
        revision=latest.revision + 1,
        updates=then.updates,
        digest=then.digest,
        time=latest.time,
        target=target,
        stale_vectors=stale_at(history, target),
    )
    return Record(info, replace(_joined(pieces, head), stale=info.stale_vectors))


def _from_snapshot(loaded: LoadedSnapshot, changes: Mapping[str, TableChange]) -> list[_Piece]:
    """What gives the rows that these changes name the state that they have in the snapshot."""
    tables, snapshot, undoing, wanted = loaded.model.tbe.tables, loaded.snapshot, {}, {}
    keys = read_keys(snapshot.folder, snapshot.manifest) if any(rows.placement for rows in changes.values()) else {}
    for table, rows in changes.items():
        undoing[table], wanted[table] = rows, row_states.rows_named(tables[table], rows)
        if rows.placement:
            undoing[table], wanted[table] = row_states.as_in_snapshot(rows, np.sort(wanted[table]), keys[table])
    found = loaded.store.original_rows({table: np.sort(rows) for table, rows in wanted.items() if len(rows)})
    for table, numbers in wanted.items():
        packed = np.empty((len(numbers), tables[table].codec.row_bytes), np.uint8)
        packed[numbers.argsort()] = found.get(table, packed)
        undoing[table] = undoing[table]._replace(rows=packed)
    return list(undoing.items())


def missing_from(history: History, included: Mapping[str, int]) -> list[RecordLocation]:
    """The updates in effect that are later than the sequences which a snapshot has `included`."""
    for producer, sequence in included.items():
        if (merged := history.base.merged.get(producer, sequence)) > sequence:
            raise ReplayConflict(
                f"the snapshot includes producer {shown(producer)} up to sequence {sequence}, but its updates up to "
                f"{merged} are no longer in the log; export a later snapshot, or {_OR_DISCARD}"
            )
    return [
        location
        for location in history.in_effect(history.latest.revision)
        if location.info.producer in included and location.info.sequence > included[location.info.producer or ""]
    ]


def replay(
    locations: Iterable[RecordLocation],
    loaded: LoadedSnapshot,
    made_under: RuleOf,
    earlier: IdRules | None,
    apply: bool = True,
) -> Iterator[Record]:
    """Apply each update to weights that have yet to take over, or only check that it fits, and pass it on.

    Keys are placed afresh, as this snapshot may hold them in other rows. `earlier` has the old one's rules, if known.
    """
    for location in locations:
        record, tables = location.read(), {}
        try:
            for table, rows in record.change.tables.items():
                tables[table] = rows = rows._replace(placement=None)
                if earlier and (now := loaded.model.tbe.tables.get(table)) and now.key_map and not rows.is_by_key:
                    tables[table] = rows = earlier.by_key(table, rows)
                loaded.model.id_rules.check(table, rows.ids, made_under(table, rows.ids))
            prepared = loaded.prepare(Change(tables, head=record.change.head))
            if apply:  # each as a revision of its own, for a canary's readers
                prepared = prepared.place()
                loaded.apply(prepared)
        except (InvalidInput, IdRuleChanged, TableFull) as error:
            raise ReplayConflict(
                f"update {record.info.sequence} of producer {shown(record.info.producer)} is later than the snapshot "
                f"but does not fit it: {error}; {_OR_DISCARD}"
            ) from None
        yield Record(record.info, prepared.change)
