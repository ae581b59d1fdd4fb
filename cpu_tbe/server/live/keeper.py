"""The live model in the one process that writes: it logs each change, then shows it to readers.

Locks are taken in this order: `_maintaining` for whatever reads or replaces history (refresh, roll-back,
compaction), then `_writing` for whatever makes a revision. Lookups take neither.
"""

import contextlib
import functools
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from cpu_tbe import updates
from cpu_tbe.arrays import as_count
from cpu_tbe.errors import Error, InvalidInput, SnapshotError
from cpu_tbe.model.root import MAX_NUMBER, Root, Snapshot
from cpu_tbe.server.live import exports, positions, refreshing, rewriting
from cpu_tbe.server.live.background import in_background
from cpu_tbe.server.live.errors import (
    IsReplica,
    OutOfTurn,
    ReadOnly,
    ReplayConflict,
    RevisionMismatch,
    StorageFailed,
    Unavailable,
)
from cpu_tbe.server.live.history import History, storage_errors
from cpu_tbe.server.live.interface import (
    Change,
    Exported,
    LiveModel,
    LiveSettings,
    Refreshed,
    RolledBack,
    Serving,
    Status,
    Updated,
    logger,
)
from cpu_tbe.server.live.pending import Pending, check_revision
from cpu_tbe.server.live.replica import Replica
from cpu_tbe.server.live.reviving import LOOK_SECONDS, Reviver
from cpu_tbe.server.live.state_folder import claim_state_folder
from cpu_tbe.server.live.upkeep import Routine, Watcher
from cpu_tbe.server.live.weights import Host
from cpu_tbe.store.sequence_lock import ThreadGate
from cpu_tbe.store.update_log import Record
from cpu_tbe.stream import PRODUCER, Position, Published

_FOLLOWING = "this server follows a stream, so it takes no update or roll-back of its own; publish to the stream"


def open_live(settings: LiveSettings) -> LiveModel:
    """Verify, load, replay and warm a model that this process alone will serve."""
    return Keeper(settings, Host(settings.threads))


class Keeper:
    """A `LiveModel`, where the methods are described."""

    def __init__(self, settings: LiveSettings, host: Host) -> None:
        self.name, self._root, self._host = settings.name, Root(settings.root), host
        self._maintaining, self._writing = ThreadGate(), ThreadGate()  # fair, unlike plain locks
        self._queue: deque[Pending] = deque()
        self._counts: Counter[str] = Counter()
        self._closed = False
        self._root.newest()  # before a state folder is made for a mistyped path
        with contextlib.ExitStack() as cleanup:
            state = claim_state_folder(self._root, settings.state_dir)
            self._read_only = state if isinstance(state, str) else None
            folder = None if isinstance(state, str) else cleanup.enter_context(contextlib.closing(state))
            self._history = history = cleanup.enter_context(contextlib.closing(History(folder, settings.log_bytes)))
            if history.is_new and history.folder:
                exports.set_aside(history.folder)
            if settings.follow:
                self._require_writable()
                positions.require_followable(history)
                history.follows_stream = True
            host.keep_on_ssd(settings.storage, history.folder)
            host.keep_on_ray(settings.ray_shards)
            self._weights, self._refresh_error = refreshing.start_from(
                self.name, history, self._root, host, settings.state_dir is None
            )
            self._replica = None
            if settings.follow:
                self._replica = Replica(self.name, settings.follow, self._position, self._follow, self._mark_stale)
                positions.mark(self._weights.model, self._position(), stale=True)
            host.activate(self._weights)
            rewriting.warm_rewriting()
            self._cleanup = cleanup.pop_all()
        if self._read_only:
            logger.warning("%s: updates will be refused: %s", self.name, self._read_only)
        else:
            count = history.tip.updates
            logger.info(
                "%s: updates are kept in %s, which holds %d for this snapshot", self.name, history.folder, count
            )
        self._compactor = Routine(f"{self.name}: compaction", self._compact)
        self._compactor.wake()
        self._routines: list[Routine | Replica] = [self._compactor]
        if self._replica:
            self._replica.start()
            self._routines.append(self._replica)
        if settings.ray_shards:
            reviver = Reviver(self.name, history, lambda: self._weights, self._still)
            self._routines.append(Routine(f"{self.name}: shards", reviver.look, LOOK_SECONDS))
        if settings.watch_seconds:
            watcher = Watcher(self._root, lambda: history.base.snapshot, self._take_watched)
            self._routines.append(Routine(f"{self.name}: watching", watcher.look, settings.watch_seconds))

    def current(self) -> Serving:
        return self._weights.serving

    def update(
        self,
        change: Change,
        *,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
    ) -> Updated:
        self._require_direct_writes()
        return self._commit([Pending(change, producer, sequence, if_revision)])

    def _commit(self, waiting: list[Pending]) -> Updated:
        """The last one's result, or the first error."""
        for pending in waiting:
            pending.try_to_prepare(self._weights.model)
        self._queue.extend(waiting)
        with self._writing.exclusive():
            while waiting[-1].outcome is None:
                self._commit_group()
        return [pending.result() for pending in waiting][-1]

    def _position(self) -> Position:
        return positions.position_at(self._history.tip, self._weights.snapshot.manifest)

    def _mark_stale(self, stale: bool) -> None:
        positions.mark(self._weights.model, stale=stale)

    def _follow(self, entries: Sequence[Published]) -> None:
        waiting: list[Pending] = []
        try:
            for entry in entries:
                waiting.append(Pending(entry.delta, None, None, None))
                waiting[-1].position, waiting[-1].after = entry.position, entry.after
        finally:  # those before an unreadable one still count
            with contextlib.suppress(OutOfTurn):
                if waiting:
                    self._commit(waiting)

    def _commit_group(self) -> None:
        """Log the waiting updates with one sync, then apply each as its own revision."""
        group: list[tuple[Pending, Record]] = []
        weights, tip, producers = self._weights, self._history.tip, set()
        # A producer's second update is judged only once its first is certain.
        while self._queue and self._queue[0].producer not in producers:
            pending = self._queue.popleft()
            try:
                self._require_writable()
                if record := pending.admit(self._history, tip, weights):
                    group.append((pending, record))
                    producers |= {pending.producer} - {None}
                    tip = record.entry
                else:
                    pending.outcome = Updated(weights.snapshot.number, weights.model.revision, 0, 0, duplicate=True)
            except Exception as error:  # it belongs to that update's caller
                pending.outcome = error
        try:
            if group:
                self._append([record for _, record in group])
            for pending, record in group:
                revision = self._show(pending.prepared, record)
                rows = sum(len(own.stored_rows) for own in pending.prepared)
                skipped = sum(own.pruned for own in pending.prepared)
                pending.outcome = Updated(weights.snapshot.number, revision, rows, skipped, duplicate=False)
                self._counts.update(updates=1, updated_rows=rows, skipped_rows=skipped)
        except Exception as error:
            for pending, _ in group:
                pending.outcome = pending.outcome or StorageFailed(f"the update was not applied: {error}")

    def _show(self, prepared: list[updates.TableUpdate], record: Record) -> int:
        """Apply a logged record. Only taking the lock can fail, for want of a descriptor."""
        try:
            return updates.apply(prepared, self._weights.lock, record.entry.revision)
        except OSError as error:
            self._history.broken = f"a logged write could not be served ({error.strerror}); a restart will apply it"
            raise StorageFailed(self._history.broken) from None

    def _append(self, records: list[Record]) -> None:
        try:
            self._history.append(records)
        except StorageFailed as error:
            logger.error("%s: %s", self.name, error)
            raise
        finally:
            if self._history.due_for_compaction():
                self._compactor.wake()

    def refresh(
        self, snapshot: int | None = None, *, discard_updates: bool = False, if_revision: int | None = None
    ) -> Refreshed:
        with self._maintaining.exclusive():
            check_revision(if_revision, self._history.tip.revision)
            served = self._history.base.snapshot
            with self._noting_failure():
                if snapshot is None:
                    chosen, pinned = self._root.newest(served), False
                    if chosen.number < served:  # the newest was deleted, which is no request to go back
                        chosen = self._weights.snapshot
                else:
                    chosen = refreshing.numbered(self._root, as_count(snapshot, "snapshot", 0, MAX_NUMBER))
                    pinned = chosen.number < served or any(self._root.complete(chosen.number + 1))
                return self._refresh_to(chosen, pinned, discard_updates, if_revision)

    def _take_watched(self, snapshot: Snapshot) -> None:
        with self._maintaining.exclusive():
            base, tip = self._history.base, self._history.tip
            if base.pinned or snapshot.number < base.snapshot or refreshing.is_base(self._history, snapshot):
                return
            with self._noting_failure():
                replaced = snapshot.number == base.snapshot
                if replaced and tip.updates:
                    raise ReplayConflict(
                        f"snapshot {snapshot.number} was replaced on disk; a refresh would drop its updates"
                    )
                self._refresh_to(snapshot, False, False, tip.revision if replaced else None)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except RevisionMismatch:
            raise
        except Error as error:
            self._counts["failed_refreshes"] += 1
            self._refresh_error = str(error)
            logger.error("%s: snapshot %d serves on: %s", self.name, self._history.base.snapshot, error)
            raise
        self._refresh_error = None

    def _refresh_to(self, snapshot: Snapshot, pinned: bool, discard: bool, if_revision: int | None) -> Refreshed:
        history = self._history
        self._require_open()
        if refreshing.is_base(history, snapshot) and not (discard and history.tip.updates):
            if pinned != history.base.pinned:
                history.pin(pinned)
            return Refreshed(snapshot.number, self._weights.model.revision, False, pinned, 0, 0)
        keep = not discard and snapshot.number >= history.base.snapshot
        refreshing.to_replay(history, snapshot, keep)  # refuse before the long load
        try:
            spare = self._host.stage(snapshot)
        except InvalidInput as error:  # the request is sound
            raise SnapshotError(f"snapshot {snapshot.number} does not suit this server's settings: {error}") from None
        try:
            with self._writing.exclusive():
                check_revision(if_revision, history.tip.revision)
                done = refreshing.adopt(history, self._root, spare, keep, pinned, self._weights.model.id_rules)
                if self._replica:
                    positions.mark(spare.model, stale=self._replica.problem is not None)
                self._host.activate(spare)
                self._weights, spare = spare, self._weights
        finally:
            self._host.release(spare)
            del spare  # a traceback would keep it
        self._counts["refreshes"] += 1
        refreshing.log_refresh(self.name, done)
        return done

    def rollback(self, revision: int, *, if_revision: int | None = None) -> RolledBack:
        target = as_count(revision, "revision", 0, MAX_NUMBER)
        with self._maintaining.exclusive(), self._writing.exclusive():
            self._require_direct_writes()
            history, weights = self._history, self._weights
            check_revision(if_revision, history.tip.revision)
            with storage_errors("read the update log"):
                record = rewriting.rolled_back(history, weights, target)
            undone = max(0, history.tip.updates - record.entry.updates)
            prepared = rewriting.prepare_rows(weights, record.rows)
            self._append([record])
            revision = self._show(prepared, record)
        logger.info("%s: revision %d rolls back to revision %d", self.name, revision, target)
        return RolledBack(weights.snapshot.number, revision, sum(len(rows.ids) for rows in record.rows), undone)

    def export(self, *, if_revision: int | None = None) -> Exported:
        with self._writing.exclusive():  # a writer that queued at the readers' gate would hold them up as well
            self._require_writable()
            check_revision(if_revision, self._history.tip.revision)
            self._history.require_folder()  # with a broken log, an export is the way to save the updates
            assert self._history.folder is not None
            included: dict[str, int | str] = {**self._history.producers.highest()}
            if self._replica:
                included[PRODUCER] = str(self._position())
            return exports.export(self._history.folder, self._weights, included)

    @contextlib.contextmanager
    def _still(self) -> Iterator[None]:
        with self._maintaining.exclusive(), self._writing.exclusive():
            yield

    def _compact(self) -> None:
        with self._maintaining.exclusive():
            if due := self._history.due_for_compaction():
                with self._writing.exclusive():
                    sent = self._history.producers.sent({})
                compact = functools.partial(rewriting.compact, self._history, due, self._weights, sent)
                if self._history.compaction_is_behind:
                    compact()
                else:
                    in_background(compact)
                self._counts["compactions"] += 1

    def status(self) -> Status:
        history, (model, snapshot) = self._history, self.current()
        revision, replica = model.revision, self._replica
        why_not = self._read_only or history.broken or (_FOLLOWING if replica else None)
        return Status(
            snapshot=snapshot,
            revision=revision,
            oldest_revision=min(history.start.revision, revision),
            pinned=history.base.pinned,
            snapshots=self._root.complete_numbers(),
            digest=history.tip.digest,
            log_bytes=history.log_bytes,
            last_update_time=history.tip.time,
            refresh_error=self._refresh_error,
            writable=why_not is None,
            why_not_writable=why_not,
            state_dir=str(history.folder) if history.folder else None,
            stream=replica.status(positions.stream_fields(model, revision)["position"]) if replica else None,
            **self._counts,
        )

    def close(self) -> None:
        for routine in self._routines:
            routine.stop()
        with self._maintaining.exclusive(), self._writing.exclusive():
            self._closed = True
            self._cleanup.close()

    def _require_open(self) -> None:
        if self._closed:
            raise Unavailable("the server is stopping")

    def _require_direct_writes(self) -> None:
        if self._replica:
            raise IsReplica(_FOLLOWING)
        self._require_writable()

    def _require_writable(self) -> None:
        self._require_open()
        if self._read_only:
            raise ReadOnly(f"there is nowhere to keep writes: {self._read_only}")
