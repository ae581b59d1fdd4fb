"""Swapping in another snapshot while requests go on, when asked or when the watcher finds one."""

import contextlib
import os
from collections.abc import Iterator

from cpu_tbe.errors import Error, InvalidInput, SnapshotError
from cpu_tbe.live import positions, rewriting
from cpu_tbe.live.errors import ReplayConflict, RevisionMismatch, UnknownSnapshot
from cpu_tbe.live.history import Base, History
from cpu_tbe.live.interface import Refreshed, logger
from cpu_tbe.live.loading import LoadedSnapshot, Loader
from cpu_tbe.live.pending import check_revision
from cpu_tbe.live.state import LiveState
from cpu_tbe.live.update_log import RecordInfo, RecordLocation
from cpu_tbe.model.files import WEIGHTS, read_id_rules
from cpu_tbe.model.id_rules import IdRules
from cpu_tbe.snapshot.folder import load_tensors, map_verified
from cpu_tbe.snapshot.position import Position
from cpu_tbe.snapshot.root import Root, Snapshot
from cpu_tbe.system.arrays import MAX_INT64, as_count
from cpu_tbe.system.descriptors import naming_lack_of_descriptors


class Refresher:
    def __init__(self, state: LiveState, root: Root, loader: Loader, last_error: str | None) -> None:
        self._state, self._root, self._loader, self.last_error = state, root, loader, last_error

    def refresh(self, number: int | None, discard_updates: bool, if_revision: int | None) -> Refreshed:
        state, root = self._state, self._root
        with state.maintenance.exclusive():
            check_revision(if_revision, state.history.latest.revision)
            served = state.history.base.snapshot
            with self._recording_failure():
                if number is None:
                    chosen, pinned = root.newest(served), False
                    if chosen.number < served:  # the newest was deleted, which is no request to go back
                        chosen = state.loaded.snapshot
                else:
                    chosen = _numbered(root, as_count(number, "snapshot", 0, MAX_INT64))
                    pinned = chosen.number < served or any(root.complete(chosen.number + 1))
                return self._swap_to(chosen, pinned, discard_updates, if_revision)

    def take_watched(self, snapshot: Snapshot) -> None:
        history = self._state.history
        with self._state.maintenance.exclusive():
            base, latest, number = history.base, history.latest, snapshot.number
            if base.pinned or number < base.snapshot or is_base(history, snapshot):
                return
            with self._recording_failure():
                replaced = number == base.snapshot
                if replaced and latest.updates:
                    raise ReplayConflict(f"snapshot {number} was replaced on disk; a refresh would drop its updates")
                self._swap_to(snapshot, False, False, latest.revision if replaced else None)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        state = self._state
        try:
            with naming_lack_of_descriptors():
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
        if is_base(history, snapshot) and not (discard and history.latest.updates):
            if pinned != history.base.pinned:
                history.pin(pinned)
            return Refreshed(snapshot.number, state.loaded.model.revision, False, pinned, 0, 0)
        keep = not discard and snapshot.number >= history.base.snapshot
        _to_replay(history, snapshot, keep)  # refuse before the long load
        try:
            spare = self._loader.load(snapshot)
        except InvalidInput as error:  # the request is valid
            raise SnapshotError(f"snapshot {snapshot.number} does not suit this server's settings: {error}") from None
        try:
            with state.writes.exclusive():
                check_revision(if_revision, history.latest.revision)
                done = commit_refresh(history, self._root, spare, keep, pinned, state.loaded.model.id_rules)
                if history.follows_stream:
                    positions.share(spare.model, stale=positions.stream_fields(state.loaded.model, 0)["stale"])
                self._loader.activate(spare)
                state.loaded, spare = spare, state.loaded
        finally:
            self._loader.release(spare)
            del spare  # a traceback would keep it
        state.counts["refreshes"] += 1
        log_refresh(state.name, done)
        return done


def _numbered(root: Root, number: int) -> Snapshot:
    folders = root.folders()
    if number not in folders:
        listed = ", ".join(map(str, list(folders)[-12:])) or "none"
        raise UnknownSnapshot(f"there is no snapshot {number}; the root holds {listed}")
    return Snapshot.at(number, folders[number])


def is_base(history: History, snapshot: Snapshot) -> bool:
    return (snapshot.number, snapshot.manifest.digest) == (history.base.snapshot, history.base.snapshot_digest)


def _to_replay(
    history: History, snapshot: Snapshot, keep_updates: bool
) -> tuple[Position | None, list[RecordLocation]]:
    """A replica's position once the snapshot takes over, and the updates that it lacks."""
    if history.follows_stream:
        return positions.after_refresh(history, snapshot.manifest, keep_updates)
    keep = keep_updates and not history.is_new
    return None, rewriting.missing_from(history, snapshot.manifest.producers) if keep else []


def _digest_after(history: History, digest: str, later: list[RecordLocation]) -> str | None:
    """Replayed deltas keep their chain, if they followed one another from the very weights that have `digest`."""
    if not later:
        return digest
    first, last = later[0].info, later[-1].info
    from_there = any((info.revision, info.digest) == (first.revision - 1, digest) for info in history.revisions())
    return last.digest if from_there and last.revision - first.revision == len(later) - 1 else None


def _made_under(history: History, root: Root, served: IdRules | None) -> tuple[rewriting.RuleOf, IdRules | None]:
    """The id rule of the history's updates: from their snapshot's rules if those are at hand, else the checkpoint's."""
    if served is None:
        with contextlib.suppress(Error):
            if is_base(history, snapshot := _numbered(root, history.base.snapshot)):
                files = {WEIGHTS: snapshot.manifest.files[WEIGHTS]}
                served = read_id_rules(snapshot.manifest, load_tensors(snapshot.folder, files, map_verified))
    recorded = history.base.id_rules
    if served:
        return served.describe, served
    return lambda table, _rows: None if recorded is None else recorded.get(table, "{}"), None


def commit_refresh(
    history: History,
    root: Root,
    loaded: LoadedSnapshot,
    keep_updates: bool,
    pinned: bool = False,
    served: IdRules | None = None,
) -> Refreshed:
    """Commit a loaded snapshot as the next revision. If this raises, the history is as it was.

    `served` has the id rules of the weights that are being replaced, if those are loaded.
    """
    snapshot, included = loaded.snapshot, loaded.snapshot.manifest.producers
    latest = RecordInfo(kind="checkpoint", revision=-1) if history.is_new else history.latest
    position, later = _to_replay(history, snapshot, keep_updates)
    applied = history.producers.highest()
    base = Base(
        root=ascii(os.path.abspath(root.path)),
        snapshot=snapshot.number,
        snapshot_digest=snapshot.manifest.digest,
        refreshed_at=latest.revision + 1,
        pinned=pinned,
        merged={name: min(sequence, applied[name]) for name, sequence in included.items() if name in applied},
        seen_updates=history.producers.seen_updates(included),
        id_rules=loaded.model.id_rules.describe_all(),
    )
    oldest = RecordInfo(
        kind="checkpoint",
        revision=latest.revision + 1,
        updates=len(later),
        digest=_digest_after(history, snapshot.manifest.digest, later),
        position=position and str(position),
        time=latest.time,
    )
    loaded.lock.write(lambda: None, oldest.revision)
    history.restart(base, oldest, rewriting.replay(later, loaded, *_made_under(history, root, served)) if later else ())
    history.is_new = False
    if position:
        positions.share(loaded.model, position)
    return Refreshed(snapshot.number, oldest.revision, True, pinned, latest.updates - len(later), len(later))


def log_refresh(name: str, done: Refreshed) -> None:
    logger.info(
        "%s: serving snapshot %d%s as revision %d; %d updates superseded, %d replayed",
        *(name, done.snapshot, " (pinned)" if done.pinned else "", done.revision),
        *(done.superseded_updates, done.replayed_updates),
    )
