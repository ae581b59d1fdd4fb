"""Choosing the snapshot that a server starts from, and bringing it up to date from the history."""

import os
from collections.abc import Iterator

from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.live import rewriting
from cpu_tbe.live.errors import ReplayConflict, StateError
from cpu_tbe.live.history import History, storage_errors
from cpu_tbe.live.interface import LiveSettings, logger
from cpu_tbe.live.loading import LoadedSnapshot, Loader
from cpu_tbe.live.refreshing import RefreshPlan, commit_refresh, is_base, log_refresh
from cpu_tbe.snapshot.root import Root, Snapshot


def _candidates(history: History, root: Root, settings: LiveSettings) -> Iterator[Snapshot]:
    """What a server may start from, best first. The snapshot that was being served has no rival but under `--watch`."""
    if history.is_new:
        yield from root.complete()
        return
    base, count = history.base, history.latest.updates
    found = next((snapshot for snapshot in root.complete(base.snapshot) if snapshot.number == base.snapshot), None)
    same_root = settings.state_dir is None or base.root == ascii(os.path.abspath(root.path))
    is_there = found is not None and is_base(history, found)
    if settings.watch_seconds and not base.pinned and (not settings.in_recommender if is_there else same_root):
        yield from root.complete(base.snapshot + 1)
    if found and is_there:
        yield found
    elif not count and not base.pinned:  # nothing to lose, as when a model is converted again
        logger.warning("%s: snapshot %d, which was being served, is gone or replaced", settings.name, base.snapshot)
        yield from [found] if found else root.complete()
    else:
        watching = ", pass --watch to take a newer one" * (same_root and not (base.pinned or settings.watch_seconds))
        raise StateError(
            f"the state folder {history.folder} holds {f'{count:,} updates to' if count else 'a pin on'} snapshot "
            f"{base.snapshot} with digest {base.snapshot_digest}, but "
            f"{f'{found.folder} now has different weights' if found else f'that is not complete in {root.path}'}. "
            f"Put that snapshot back{watching}, or start afresh: delete the state folder, or choose another --state-dir"
        )


def start_from(
    settings: LiveSettings, history: History, root: Root, loader: Loader
) -> tuple[LoadedSnapshot, str | None]:
    """The weights to serve first, and why a newer snapshot was passed over, if one was.

    They are at the history's last revision, or at one more if another snapshot takes over.
    """
    name, failure = settings.name, None
    for snapshot in _candidates(history, root, settings):
        loaded = None
        try:
            loaded = loader.load(snapshot)
            if history.is_new:
                commit_refresh(history, root, loaded, RefreshPlan())
                return loaded, failure
            history.resume()
            if is_base(history, snapshot):
                with storage_errors("replay the update log"):
                    rewriting.restore(history, loaded)
            else:
                log_refresh(name, commit_refresh(history, root, loaded, RefreshPlan.of(history, snapshot)))
            return loaded, failure
        except Error as error:
            is_refresh = not history.is_new and snapshot.number > history.base.snapshot
            if history.failure:  # the refresh may have been committed
                raise
            if not (is_refresh or isinstance(error, SnapshotError | ReplayConflict)):
                raise
            logger.warning("%s: passing over snapshot %d: %s", name, snapshot.number, error)
            failure = failure or str(error)
            if loaded:
                loader.release(loaded)
    raise SnapshotError(failure or f"the snapshots in {root.path} changed while the server was starting")
