"""Moving a history to another snapshot, and choosing the one to start from."""

import contextlib
import os
from collections.abc import Iterator

from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.live import positions, rewriting
from cpu_tbe.live.errors import ReplayConflict, StateError, UnknownSnapshot
from cpu_tbe.live.history import Base, History, storage_errors
from cpu_tbe.live.interface import Refreshed, logger
from cpu_tbe.live.loading import LoadedSnapshot, Loader
from cpu_tbe.live.update_log import Entry, RecordLocation
from cpu_tbe.model.files import WEIGHTS, read_id_rules
from cpu_tbe.model.id_rules import IdRules
from cpu_tbe.snapshot.folder import load_tensors, map_verified
from cpu_tbe.snapshot.position import Position
from cpu_tbe.snapshot.root import Root, Snapshot


def numbered(root: Root, number: int) -> Snapshot:
    folders = root.folders()
    if number not in folders:
        listed = ", ".join(map(str, list(folders)[-12:])) or "none"
        raise UnknownSnapshot(f"there is no snapshot {number}; the root holds {listed}")
    return Snapshot.at(number, folders[number])


def is_base(history: History, snapshot: Snapshot) -> bool:
    return (snapshot.number, snapshot.manifest.digest) == (history.base.snapshot, history.base.snapshot_digest)


def to_replay(history: History, snapshot: Snapshot, keep_updates: bool) -> tuple[Position | None, list[RecordLocation]]:
    """A replica's position once the snapshot takes over, and the updates that it lacks."""
    if history.follows_stream:
        return positions.after_refresh(history, snapshot.manifest, keep_updates)
    keep = keep_updates and not history.is_new
    return None, rewriting.missing_from(history, snapshot.manifest.producers) if keep else []


def _digest_after(history: History, digest: str, later: list[RecordLocation]) -> str | None:
    """Replayed deltas keep their chain, if they followed one another from the very weights that have `digest`."""
    if not later:
        return digest
    first, last = later[0].entry, later[-1].entry
    entries = [history.start, *(location.entry for location in history.checkpointed() + history.logged())]
    from_there = any((entry.revision, entry.digest) == (first.revision - 1, digest) for entry in entries)
    return last.digest if from_there and last.revision - first.revision == len(later) - 1 else None


def _made_under(history: History, root: Root, served: IdRules | None) -> rewriting.RuleOf:
    """The id rule of the history's updates: from their snapshot if it is at hand, else as the checkpoint has it."""
    if served is None:
        with contextlib.suppress(Error):
            if is_base(history, snapshot := numbered(root, history.base.snapshot)):
                files = {WEIGHTS: snapshot.manifest.files[WEIGHTS]}
                served = read_id_rules(snapshot.manifest, load_tensors(snapshot.folder, files, map_verified))
    recorded = history.base.id_rules
    return served.describe if served else lambda table, _rows: None if recorded is None else recorded.get(table, "{}")


def adopt(
    history: History,
    root: Root,
    loaded: LoadedSnapshot,
    keep_updates: bool,
    pinned: bool = False,
    served: IdRules | None = None,
) -> Refreshed:
    """Commit to staged weights as the next revision. If this raises, the history is as it was.

    `served` has the id rules of the weights that are being replaced, if those are loaded.
    """
    snapshot, included = loaded.snapshot, loaded.snapshot.manifest.producers
    tip = Entry(kind="checkpoint", revision=-1) if history.is_new else history.tip
    position, later = to_replay(history, snapshot, keep_updates)
    applied = history.producers.highest()
    base = Base(
        root=ascii(os.path.abspath(root.path)),
        snapshot=snapshot.number,
        snapshot_digest=snapshot.manifest.digest,
        refreshed_at=tip.revision + 1,
        pinned=pinned,
        merged={name: min(sequence, applied[name]) for name, sequence in included.items() if name in applied},
        sent=history.producers.sent(included),
        id_rules=loaded.model.id_rules.describe_all(),
    )
    start = Entry(
        kind="checkpoint",
        revision=tip.revision + 1,
        updates=len(later),
        digest=_digest_after(history, snapshot.manifest.digest, later),
        position=position and str(position),
        time=tip.time,
    )
    loaded.lock.write(lambda: None, start.revision)
    history.restart(base, start, rewriting.replay(later, loaded, _made_under(history, root, served)) if later else ())
    history.is_new = False
    if position:
        positions.mark(loaded.model, position)
    return Refreshed(snapshot.number, start.revision, True, pinned, tip.updates - len(later), len(later))


def log_refresh(name: str, done: Refreshed) -> None:
    logger.info(
        "%s: serving snapshot %d%s as revision %d; %d updates superseded, %d replayed",
        *(name, done.snapshot, " (pinned)" if done.pinned else "", done.revision),
        *(done.superseded_updates, done.replayed_updates),
    )


def _candidates(history: History, root: Root, state_follows_root: bool) -> Iterator[Snapshot]:
    """What a server may start from, best first."""
    if history.is_new:
        yield from root.complete()
        return
    base, count = history.base, history.tip.updates
    found = next((snapshot for snapshot in root.complete(base.snapshot) if snapshot.number == base.snapshot), None)
    if found and is_base(history, found):
        yield from [found] if base.pinned else root.complete(base.snapshot)
    elif not count and not base.pinned:  # nothing to lose, as when a model is converted again
        yield from root.complete()
    else:
        same_root = state_follows_root or base.root == ascii(os.path.abspath(root.path))
        if found is None and same_root and not base.pinned:  # old snapshots were cleared out
            yield from root.complete(base.snapshot + 1)
        raise StateError(
            f"the state folder {history.folder} holds {f'{count:,} updates to' if count else 'a pin on'} snapshot "
            f"{base.snapshot} with digest {base.snapshot_digest}, but "
            f"{f'{found.folder} now has different weights' if found else f'that is not complete in {root.path}'}. "
            "Put that snapshot back, or start afresh: delete the state folder, or choose another --state-dir"
        )


def start_from(
    name: str, history: History, root: Root, loader: Loader, state_follows_root: bool
) -> tuple[LoadedSnapshot, str | None]:
    """The weights to serve first, and why a newer snapshot was passed over, if one was.

    They are at the history's last revision, or at one more if a newer snapshot has come.
    """
    failure = None
    for snapshot in _candidates(history, root, state_follows_root):
        loaded = None
        try:
            loaded = loader.stage(snapshot)
            if history.is_new:
                adopt(history, root, loaded, keep_updates=False)
                return loaded, failure
            history.resume()
            if is_base(history, snapshot):
                with storage_errors("replay the update log"):
                    rewriting.restore(history, loaded)
            else:
                log_refresh(name, adopt(history, root, loaded, snapshot.number > history.base.snapshot))
            return loaded, failure
        except Error as error:
            is_refresh = not history.is_new and snapshot.number > history.base.snapshot
            if history.broken:  # the refresh may have been committed
                raise
            if not (is_refresh or isinstance(error, SnapshotError | ReplayConflict)):
                raise
            logger.warning("%s: passing over snapshot %d: %s", name, snapshot.number, error)
            failure = failure or str(error)
            if loaded:
                loader.release(loaded)
    raise SnapshotError(failure or f"the snapshots in {root.path} changed while the server was starting")
