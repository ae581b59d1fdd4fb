"""The one writer of a recommender's memory: it changes items, lets other models take over, and keeps vectors fresh."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from cpu_tbe.catalogue import kernels
from cpu_tbe.catalogue.changes import ItemChange
from cpu_tbe.catalogue.store import Catalogue
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.errors import Error
from cpu_tbe.model.item_tower import TowerChange
from cpu_tbe.recommender.config import RecommenderConfig
from cpu_tbe.recommender.messages import ItemsUpdated
from cpu_tbe.recommender.parts import RANK, RETRIEVE, Members, Parts, unreadable
from cpu_tbe.recommender.reading import BEHIND, Catalogued
from cpu_tbe.recommender.staging import new_catalogue, stage
from cpu_tbe.recommender.vectors import Backlog, Vectors
from cpu_tbe.system.arrays import Bytes, Ints
from cpu_tbe.system.locks import ThreadLock
from cpu_tbe.system.memory import allocate_zeros

logger = logging.getLogger("cpu_tbe.recommender")
_ROWS_AT_ONCE = 8192
_STEP_SECONDS = 0.01  # of recomputing, for which updates to the items wait
_RETRY_SECONDS = 1.0


class Sharing:
    """For a single process. A server with several workers has them follow."""

    def __init__(self) -> None:
        self.lock = SequenceLock()

    def allocate(self, size: int) -> Bytes:
        return allocate_zeros(size)

    def offer(self, parts: Parts) -> None:
        """Make them ready to serve, with no request yet seeing them."""
        parts.warm()

    def activate(self, parts: Parts) -> None:
        """Inside the sequence lock. This cannot fail."""

    def release(self, parts: Parts) -> None: ...


class Editor:
    """Locks are taken in this order: `maintenance` for whatever makes an `Incoming`, then `writes`."""

    def __init__(self, parts: Parts, sharing: Sharing) -> None:
        self.parts, self.config, self.sharing, self.lock = parts, parts.config, sharing, sharing.lock
        self.maintenance, self.writes = ThreadLock(), ThreadLock()
        self.backlog: Backlog | None = None
        self.unsaved = np.zeros_like(parts.catalogue.held)  # a bit for each vector that no change has carried
        self.has_recomputed = False  # since whoever keeps them on disk last cleared this
        self.written: list[Ints] | None = None  # rows, while an `Incoming` is on its way
        self._recomputing, self._closed, self._step = threading.Lock(), False, 1024
        sharing.offer(parts)
        sharing.activate(parts)

    @classmethod
    def of(cls, config: RecommenderConfig, members: Members, items: ItemChange, sharing: Sharing) -> "Editor":
        """Over these items, each with its vector. No model may change meanwhile."""
        catalogue = new_catalogue(config.catalogue.key, items, sharing.allocate)
        editor = cls(Parts(config, catalogue, members, None), sharing)
        editor.take(members, members.keys(), 0)
        return editor

    @property
    def readers(self) -> Catalogued:
        return Catalogued(self.lock, lambda: self.parts)

    @property
    def is_behind(self) -> bool:
        return self.backlog is not None and self.backlog.has_work

    def change(self, change: ItemChange, commit: Callable[[], int]) -> ItemsUpdated:
        """Write a `checked` change. `commit` makes it durable, and gives its revision. The caller holds `writes`."""
        staged, old = stage(self.parts, change, self.sharing.allocate), self.parts
        if staged.parts is not old:
            self.sharing.offer(staged.parts)
        try:
            staged.make_room()
            self.serve(staged.parts, revision := commit(), staged.write)
        finally:
            if staged.parts is not self.parts:
                self.sharing.release(staged.parts)
        if self.written is not None:
            self.written.append(staged.rows)
        return ItemsUpdated(revision, *staged.counts)

    def replace(self, change: ItemChange, commit: Callable[[Parts], int], strict: bool = True) -> ItemsUpdated:
        """The whole catalogue. `commit` is as for `change`. The caller holds `maintenance`."""
        catalogue = new_catalogue(self.parts.catalogue.key, change, self.sharing.allocate)
        with Incoming(self, self.parts.members, self.parts.members.keys(), catalogue, strict) as incoming:
            with self.writes.exclusive():
                incoming.finish()
                before = self.parts.catalogue.key_map.count
                incoming.take_over(revision := commit(incoming.parts))
            return ItemsUpdated(revision, inserted=len(change.keys), deleted=before)

    def take(
        self, members: Members, changed: Collection[str], revision: int | None = None, strict: bool = True
    ) -> None:
        """Let other models take over. The caller holds `maintenance`."""
        with Incoming(self, members, changed, None, strict) as incoming, self.writes.exclusive():
            incoming.finish()
            incoming.take_over(self.lock.revision if revision is None else revision)

    def serve(self, parts: Parts, revision: int, write: Callable[[], None]) -> None:
        """Make a write, after parts that have been offered take over if they are new. The caller holds `writes`."""

        def switch() -> None:
            self.sharing.activate(parts)
            self.parts = parts
            write()

        old = self.parts
        self.lock.write(switch, revision)
        if parts is not old:
            self.sharing.release(old)
            more = max(0, len(parts.catalogue.held) - len(self.unsaved))
            self.unsaved = np.concatenate([self.unsaved, np.zeros(more, np.uint64)])

    def follow(self, backlog: Backlog | None) -> None:
        """Keep the vectors that serve as fresh as this one's tower."""
        if backlog is not self.backlog and backlog is not None:
            if self.backlog is not None:
                self.backlog.on_change = None
            with backlog.mutex:
                self.backlog, backlog.on_change, self.lock.spare[BEHIND] = backlog, self._fell_behind, 0
                self._fell_behind()

    def _fell_behind(self) -> None:
        """Called with the backlog's mutex."""
        if self.is_behind:
            self.lock.spare[BEHIND] = self.parts.catalogue.key_map.count
            if self._recomputing.acquire(blocking=False):
                threading.Thread(target=self._recompute, name="recomputing vectors", daemon=True).start()

    def _recompute(self) -> None:
        while True:
            try:
                with self.writes.exclusive():
                    backlog = self.backlog
                    assert backlog is not None
                    with backlog.mutex:
                        if self._closed or not backlog.has_work:
                            return self._recomputing.release()
                    started = time.perf_counter()
                    self._recompute_some(backlog)
                seconds = time.perf_counter() - started
                self._step = max(
                    64, min(self._step * 2 if seconds < _STEP_SECONDS else self._step // 128 * 64, 1 << 16)
                )
            except Exception as error:
                logger.error("recomputing vectors failed: %s", error, exc_info=not isinstance(error, Error))
                time.sleep(_RETRY_SECONDS)

    def _recompute_some(self, backlog: Backlog) -> None:
        parts, change, self.has_recomputed = self.parts, backlog.in_pass or backlog.start_pass(), True
        vectors, stop = parts.vectors, backlog.next_row + self._step
        assert vectors
        rows, marked = _computed(parts, parts.catalogue.rows(backlog.next_row, stop), change, strict=False)
        if (differs := np.flatnonzero((marked != vectors.read(rows)).any(axis=1))).size:
            self.lock.write(lambda: vectors.write(rows[differs], marked[differs]), self.lock.revision)
            kernels.set_bits(self.unsaved, rows[differs], 1)
        left = int(np.bitwise_count(parts.catalogue.held[stop // kernels.WORD : parts.catalogue.words]).sum())
        with backlog.mutex:
            backlog.next_row, backlog.in_pass = stop, change if left else TowerChange()
            self.lock.spare[BEHIND] = parts.catalogue.key_map.count if backlog.waiting else left

    def close(self) -> None:
        with self.writes.exclusive():
            self._closed = True


def empty_vectors(
    config: RecommenderConfig, catalogue: Catalogue, members: Members, sharing: Sharing
) -> Vectors | None:
    if config.retrieve is None:
        return None
    (tower := members[RETRIEVE].model.item_tower(config.retrieve.item)).check_searchable()
    codec = RowCodec("items", tower.dim, config.retrieve.format)
    return Vectors.empty(codec, catalogue.layout.capacity, catalogue.key_map.end, sharing.allocate)


def _computed(parts: Parts, rows: Ints, change: TowerChange, strict: bool) -> tuple[Ints, Bytes]:
    """Those of these items that the change affects or that have no vector, and their vectors."""
    assert parts.item and parts.vectors
    tower = parts.item.model.item_tower(parts.item.output)
    batch = tower.encode(parts.item.cells(rows))
    if not (due := tower.affected(batch, change) | ~kernels.has_bits(parts.vectors.held, rows)).all():
        batch = tower.encode(parts.item.cells(rows := rows[due]))
    if not len(rows):
        return rows, parts.vectors.read(rows)
    marked, faults = parts.vectors.compute(tower, batch)
    if strict and faults:
        raise unreadable(faults, parts.catalogue.key_map.keys_at(rows), RETRIEVE)
    return rows, marked


class Incoming:
    """Other models, or another catalogue, on their way to taking over. The caller holds `maintenance` throughout.

    Making it reads every item with the models that have `changed`, while updates go on. `finish` catches up with those.
    """

    def __init__(
        self, editor: Editor, members: Members, changed: Collection[str], catalogue: Catalogue | None, strict: bool
    ) -> None:
        self._editor, self._changed, self._strict, self._is_whole = editor, set(changed), strict, bool(catalogue)
        self._backlog, self._offered, config = editor.backlog, False, editor.config
        if config.retrieve and RETRIEVE in changed:
            self._backlog = Backlog(members[RETRIEVE].model, config.retrieve.item)
        with editor.writes.exclusive():
            old, editor.written = editor.parts, []
        try:
            catalogue = catalogue or old.catalogue
            vectors = empty_vectors(config, catalogue, members, editor.sharing) if RETRIEVE in changed else None
            self.parts = Parts(config, catalogue, members, vectors or old.vectors)
            self.parts.warm()
            self._read_all(TowerChange(everything=True), self._changed, editor.writes.exclusive)
        except BaseException:
            editor.written = None
            raise

    def __enter__(self) -> "Incoming":
        return self

    def __exit__(self, *_: object) -> None:
        self._editor.written = None
        if self._offered:
            self._editor.sharing.release(self.parts)

    def _read_all(self, change: TowerChange, changed: set[str], holding: Callable[[], Any]) -> None:
        for start in range(0, self.parts.catalogue.key_map.end, _ROWS_AT_ONCE):
            with holding():
                self._read(self.parts.catalogue.rows(start, start + _ROWS_AT_ONCE), change, changed)

    def _read(self, rows: Ints, change: TowerChange, changed: set[str]) -> None:
        parts, ranker = self.parts, self.parts.ranker if self._strict and RANK in changed else None
        if len(rows) and ranker and (faults := ranker.faults(ranker.cells(rows))):
            raise unreadable(faults, parts.catalogue.key_map.keys_at(rows), RANK)
        if len(rows) and RETRIEVE in changed and parts.vectors:
            parts.vectors.write(*_computed(parts, rows, change, self._strict))

    def finish(self) -> None:
        """The last step that can fail. The caller holds `writes` from here until it has taken over."""
        editor, parts = self._editor, self.parts
        if not self._is_whole:
            catalogue, vectors = editor.parts.catalogue, editor.parts.vectors
            if RETRIEVE in self._changed and parts.vectors:
                vectors = parts.vectors.resized(
                    catalogue.layout.capacity, catalogue.key_map.end, editor.sharing.allocate
                )
                vectors.held[:] &= catalogue.held
            self.parts = Parts(parts.config, catalogue, parts.members, vectors)
            rows = np.unique(np.concatenate([np.empty(0, np.int64), *(editor.written or ())]))
            self._read(rows[kernels.has_bits(catalogue.held, rows)], TowerChange(everything=True), self._changed)
            if RETRIEVE in self._changed and self._backlog and self._backlog.has_work:  # as from a replay
                self._read_all(self._backlog.start_pass(), {RETRIEVE}, contextlib.nullcontext)
                self._backlog.in_pass = TowerChange()
        editor.sharing.offer(self.parts)
        self._offered = True

    def take_over(self, revision: int) -> None:
        editor, held = self._editor, self.parts.catalogue.held
        editor.serve(self.parts, revision, lambda: editor.follow(self._backlog))
        self._offered = False
        if RETRIEVE in self._changed:  # a whole catalogue is committed with its vectors
            editor.unsaved = np.zeros_like(held) if self._is_whole else held.copy()
