"""A catalogue in a `History`. Its checkpoint is the items in pieces, and each later record is one change.

A piece may be read while later changes go on. Every record only sets values, so replaying those over it ends the same.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np

from cpu_tbe.catalogue.changes import ItemChange
from cpu_tbe.catalogue.store import Catalogue, Layout
from cpu_tbe.catalogue.types import fitted
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.live.history import Base, History, storage_errors
from cpu_tbe.live.update_log import Record, RecordInfo
from cpu_tbe.recommender.editor import Editor
from cpu_tbe.recommender.parts import Parts
from cpu_tbe.system.memory import Allocator


class Settled(msgspec.Struct, frozen=True):
    """The logged vectors are all those of this tower, as of this revision of its model."""

    tower: str
    revision: int
    time: float | None  # of that revision, which tells it from another history's


class State(msgspec.Struct, frozen=True, omit_defaults=True):
    """What every record says of the catalogue."""

    file: str = ""  # the digest of what last filled it
    tower: str = ""  # that the record's own vectors came from
    settled: Settled | None = None
    refreshing: dict[str, int] = {}  # by part: snapshots that are about to take over together
    layout: Layout | None = None  # only in a checkpoint's first


class CatalogueLog:
    """The caller holds the editor's `writes`, but for `compact`."""

    def __init__(self, history: History, key: str) -> None:
        self.history, self._key, self.state = history, key, State()
        if not history.is_new:
            with storage_errors("read the catalogue"):
                self._first, last = (history.records()[at].read() for at in (0, -1))
            self.state = msgspec.structs.replace(msgspec.json.decode(last.state, type=State), layout=None)

    def empty_catalogue(self, allocator: Allocator) -> Catalogue:
        """With room for its checkpoint."""
        layout = msgspec.json.decode(self._first.state, type=State).layout
        assert layout
        catalogue = Catalogue(layout, allocator)
        catalogue.fill(Keys.none(layout.key_type), np.empty(0, np.int64), {})
        return catalogue

    def replay(self, editor: Editor, tower: str) -> None:
        """Vectors of any other tower are left out."""
        for location in self.history.records():
            with storage_errors("read the catalogue"):
                record = location.read()
            change, catalogue = ItemChange.from_bytes(self._key, record.items), editor.parts.catalogue
            keys, deleted = (x.as_type(catalogue.layout.key_type, self._key) for x in (change.keys, change.deleted))
            columns = {name: fitted(name, x, catalogue.column(name).type) for name, x in change.columns.items()}
            is_current = msgspec.json.decode(record.state, type=State).tower == tower
            change = ItemChange(keys, columns, {}, deleted, vectors=change.vectors if is_current else None)
            editor.change(change, lambda: self.history.latest.updates)

    def next_info(self, kind: Literal["update", "merged", "checkpoint"], **fields: Any) -> RecordInfo:
        """Only the revisions that `fields` describe count as updates."""
        latest = RecordInfo(kind="checkpoint", revision=-1, updates=-1) if self.history.is_new else self.history.latest
        fields = {"position": latest.position, "time": time.time() if fields else latest.time} | fields
        return RecordInfo(
            kind=kind, revision=latest.revision + 1, updates=latest.updates + (kind != "merged"), **fields
        )

    def append(self, info: RecordInfo, change: ItemChange | None = None, **state: Any) -> int:
        after = msgspec.structs.replace(self.state, **{"refreshing": {}} | state)
        self.history.append([self._record(info, change, after)])
        self.state = after
        return info.updates

    def _record(self, info: RecordInfo, change: ItemChange | None, state: State) -> Record:
        items = (change or ItemChange(Keys.none("int64"), {})).to_bytes(self._key)
        return Record(info, state=msgspec.json.encode(state), items=items)

    def _pieces(self, current: Callable[[], Parts], state: State, holding: Callable[[], Any]) -> Iterator[Record]:
        info = RecordInfo(kind="merged", revision=0)
        yield self._record(info, None, msgspec.structs.replace(state, layout=current().catalogue.layout))
        for piece in current().catalogue.pieces():
            with holding():
                catalogue, vectors = current().catalogue, current().vectors
                rows, names = catalogue.rows(*piece), [name for name in catalogue.columns if name != self._key]
                change = ItemChange(catalogue.key_map.keys_at(rows), catalogue.take(rows, names))
                change = replace(change, vectors=vectors.read(rows)) if vectors else change
            yield self._record(info, change, state)

    def restart(self, info: RecordInfo, parts: Parts, state: State) -> int:
        """Begin again from these parts' items, as the update that `info` describes."""
        seen = self.history.producers.seen_updates({})
        seen += [(info.producer, info.sequence, info.content_hash)] if info.producer else []
        base = Base(root="", snapshot=0, snapshot_digest="", refreshed_at=info.revision, seen_updates=seen)
        self.history.restart(base, info, self._pieces(lambda: parts, state, contextlib.nullcontext), discard=True)
        self.state = state
        return info.updates

    def compact(self, editor: Editor) -> None:
        """The caller holds `maintenance`."""
        if due := self.history.due_for_compaction():
            with editor.writes.exclusive():
                base = msgspec.structs.replace(self.history.base, seen_updates=self.history.producers.seen_updates({}))
                state = self.state
            self.history.compact(due, base, self._pieces(lambda: editor.parts, state, editor.writes.exclusive))
