"""Choosing the snapshot that a server starts from, and bringing it up to date from the history."""

import os
from collections.abc import Iterator

from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.live import rewriting
from cpu_tbe.live.errors import ReplayConflict, StateError
from cpu_tbe.live.history import History, storage_errors
from cpu_tbe.live.interface import logger
from cpu_tbe.live.loading import LoadedSnapshot, Loader
from cpu_tbe.live.refreshing import commit_refresh, is_base, log_refresh
from cpu_tbe.snapshot.root import Root, Snapshot


def _candidates(history: History, root: Root, state_follows_root: bool) -> Iterator[Snapshot]:
    """What a server may start from, best first."""
    if history.is_new:
        yield from root.complete()
        return
    base, count = history.base, history.latest.updates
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
            loaded = loader.load(snapshot)
            if history.is_new:
                commit_refresh(history, root, loaded, keep_updates=False)
                return loaded, failure
            history.resume()
            if is_base(history, snapshot):
                with storage_errors("replay the update log"):
                    rewriting.restore(history, loaded)
            else:
                log_refresh(name, commit_refresh(history, root, loaded, snapshot.number > history.base.snapshot))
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
