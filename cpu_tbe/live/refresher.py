"""Swapping in another snapshot while requests go on, when asked or when the watcher finds one."""

import contextlib
from collections.abc import Iterator

from cpu_tbe.errors import Error, InvalidInput, SnapshotError
from cpu_tbe.live import positions, refreshing
from cpu_tbe.live.errors import ReplayConflict, RevisionMismatch
from cpu_tbe.live.interface import Refreshed, logger
from cpu_tbe.live.loading import Loader
from cpu_tbe.live.pending import check_revision
from cpu_tbe.live.state import LiveState
from cpu_tbe.snapshot.root import MAX_NUMBER, Root, Snapshot
from cpu_tbe.system.arrays import as_count


class Refresher:
    def __init__(self, state: LiveState, root: Root, loader: Loader, last_error: str | None) -> None:
        self._state, self._root, self._loader, self.last_error = state, root, loader, last_error

    def refresh(self, number: int | None, discard_updates: bool, if_revision: int | None) -> Refreshed:
        state, root = self._state, self._root
        with state.maintenance.exclusive():
            check_revision(if_revision, state.history.tip.revision)
            served = state.history.base.snapshot
            with self._recording_failure():
                if number is None:
                    chosen, pinned = root.newest(served), False
                    if chosen.number < served:  # the newest was deleted, which is no request to go back
                        chosen = state.loaded.snapshot
                else:
                    chosen = refreshing.numbered(root, as_count(number, "snapshot", 0, MAX_NUMBER))
                    pinned = chosen.number < served or any(root.complete(chosen.number + 1))
                return self._swap_to(chosen, pinned, discard_updates, if_revision)

    def take_watched(self, snapshot: Snapshot) -> None:
        history = self._state.history
        with self._state.maintenance.exclusive():
            base, tip = history.base, history.tip
            if base.pinned or snapshot.number < base.snapshot or refreshing.is_base(history, snapshot):
                return
            with self._recording_failure():
                replaced = snapshot.number == base.snapshot
                if replaced and tip.updates:
                    raise ReplayConflict(
                        f"snapshot {snapshot.number} was replaced on disk; a refresh would drop its updates"
                    )
                self._swap_to(snapshot, False, False, tip.revision if replaced else None)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        state = self._state
        try:
            yield
        except RevisionMismatch:
            raise
        except Error as error:
            state.counts["failed_refreshes"] += 1
            self.last_error = str(error)
            logger.error("%s: snapshot %d serves on: %s", state.name, state.history.base.snapshot, error)
            raise
        self.last_error = None

    def _swap_to(self, snapshot: Snapshot, pinned: bool, discard: bool, if_revision: int | None) -> Refreshed:
        state, history = self._state, self._state.history
        state.require_open()
        if refreshing.is_base(history, snapshot) and not (discard and history.tip.updates):
            if pinned != history.base.pinned:
                history.pin(pinned)
            return Refreshed(snapshot.number, state.loaded.model.revision, False, pinned, 0, 0)
        keep = not discard and snapshot.number >= history.base.snapshot
        refreshing.to_replay(history, snapshot, keep)  # refuse before the long load
        try:
            spare = self._loader.stage(snapshot)
        except InvalidInput as error:  # the request is valid
            raise SnapshotError(f"snapshot {snapshot.number} does not suit this server's settings: {error}") from None
        try:
            with state.writes.exclusive():
                check_revision(if_revision, history.tip.revision)
                done = refreshing.adopt(history, self._root, spare, keep, pinned, state.loaded.model.id_rules)
                if history.follows_stream:
                    positions.mark(spare.model, stale=positions.stream_fields(state.loaded.model, 0)["stale"])
                self._loader.activate(spare)
                state.loaded, spare = spare, state.loaded
        finally:
            self._loader.release(spare)
            del spare  # a traceback would keep it
        state.counts["refreshes"] += 1
        refreshing.log_refresh(state.name, done)
        return done
