"""Group commit: updates that wait together share one sync of the log, and each becomes a revision."""

import contextlib
from collections import deque
from collections.abc import Sequence

from cpu_tbe.embedding.placing import FutureKeys
from cpu_tbe.live.errors import OutOfOrder, StorageFailed
from cpu_tbe.live.interface import Updated
from cpu_tbe.live.pending import PendingUpdate
from cpu_tbe.live.state import LiveState
from cpu_tbe.live.stream import StreamEntry
from cpu_tbe.live.update_log import Record
from cpu_tbe.system.background import in_background

_MOST_WAITING_KEYS = 1 << 14  # each later update in the group must be placed among them


class GroupCommit:
    def __init__(self, state: LiveState) -> None:
        self._state = state
        self.queue: deque[PendingUpdate] = deque()

    def commit(self, updates: list[PendingUpdate]) -> Updated:
        """Returns the result of the last update, or raises the first error."""
        if any(update.change.head for update in updates):  # packing one takes as long as many requests
            return in_background(self._commit, updates)
        return self._commit(updates)

    def _commit(self, updates: list[PendingUpdate]) -> Updated:
        for update in updates:  # quantize in the caller's thread, outside the lock
            update.try_to_prepare(self._state.loaded)
        self.queue.extend(updates)
        with self._state.writes.exclusive():
            while updates[-1].outcome is None:  # the thread that had the lock before may have committed ours
                self._commit_group()
        return [update.result() for update in updates][-1]

    def commit_entries(self, entries: Sequence[StreamEntry]) -> None:
        """Commit a stream's entries. If one cannot be parsed, commit those before it, and then raise."""
        updates: list[PendingUpdate] = []
        try:
            for entry in entries:
                updates.append(PendingUpdate(entry.delta, None, None, None))
                updates[-1].position, updates[-1].after = entry.position, entry.after
        finally:
            with contextlib.suppress(OutOfOrder):
                if updates:
                    self.commit(updates)

    def _next_group(self) -> list[tuple[PendingUpdate, Record]]:
        state, group = self._state, []
        loaded, latest, producers = state.loaded, state.history.latest, set()
        future_keys, keys = dict[str, FutureKeys](), 0
        # A group has one update from each producer, since the check for retries knows only committed ones.
        while self.queue and self.queue[0].producer not in producers and keys <= _MOST_WAITING_KEYS:
            update = self.queue.popleft()
            try:
                state.require_writable()
                if record := update.to_record(state.history, latest, loaded, future_keys):
                    group.append((update, record))
                    producers |= {update.producer} - {None}
                    latest = record.info
                    keys += sum(len(t.keys or ()) + len(t.deleted or ()) for t in record.change.tables.values())
                    # The next head is joined to this one, and the next change to a tower is compared with this one.
                    if record.change.head or (update.prepared and update.prepared.stale is not None):
                        break
                else:
                    update.outcome = Updated(loaded.snapshot.number, loaded.model.revision, 0, 0, duplicate=True)
            except Exception as error:  # it belongs to that update's caller
                update.outcome = error
        return group

    def _commit_group(self) -> None:
        state, group = self._state, self._next_group()
        try:
            if group:
                state.log([record for _, record in group])
            with state.loaded.lock.writing_together():  # or searches would let one update through for each scan
                for update, record in group:
                    if not record.change.head:
                        self._apply(update, record)
            if group and group[-1][1].change.head:  # only the last has one, and no read should wait while it is packed
                self._apply(*group[-1])
        except Exception as error:
            for update, _ in group:
                update.outcome = update.outcome or StorageFailed(f"the update may be kept, but is not served: {error}")

    def _apply(self, update: PendingUpdate, record: Record) -> None:
        assert update.prepared is not None
        state, prepared = self._state, update.prepared
        revision, rows, skipped = state.apply(prepared, record), prepared.rows, prepared.pruned_rows
        counts = prepared.key_counts
        keys = {f"{name}_keys": count for name, count in counts._asdict().items()} if counts else {}
        update.outcome = Updated(state.loaded.snapshot.number, revision, rows, skipped, False, **keys)
        state.counts.update(updates=1, updated_rows=rows, skipped_rows=skipped, **keys)
