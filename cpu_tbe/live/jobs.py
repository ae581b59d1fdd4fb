"""A thread that repeats a job, and the jobs that watch a root and bring back dead shards."""

import contextlib
import threading
from collections.abc import Callable

from cpu_tbe.backends.sharding.store import ShardedStore
from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.live.errors import ReplayConflict
from cpu_tbe.live.history import storage_errors
from cpu_tbe.live.interface import logger
from cpu_tbe.live.state import LiveState
from cpu_tbe.snapshot.root import Root, Snapshot

SHARD_CHECK_SECONDS = 0.25
_RETRY_SECONDS = 5.0


class BackgroundJob:
    """Runs `job` when woken, and every so many `seconds` if given. The job may return a pause, in seconds."""

    def __init__(self, name: str, job: Callable[[], float | None], seconds: float | None = None) -> None:
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._repeat, args=(job, seconds), name=name, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()
        self._thread.join()

    def _repeat(self, job: Callable[[], float | None], seconds: float | None) -> None:
        reported = None
        while not self._stopping.is_set():
            self._woken.wait(seconds and min(seconds, threading.TIMEOUT_MAX))
            self._woken.clear()
            if self._stopping.is_set():
                return
            try:
                pause, reported = job(), None
            except Exception as error:
                if reported is not type(error):
                    logger.error("%s: %s", self._thread.name, error, exc_info=not isinstance(error, Error))
                pause, reported = _RETRY_SECONDS, type(error)
                self._woken.set()
            self._stopping.wait(pause or 0)


class Watcher:
    """Offers `take` the newest complete snapshot. One that was refused is offered again only if its files change."""

    def __init__(self, root: Root, lowest: Callable[[], int], take: Callable[[Snapshot], None]) -> None:
        self._root, self._lowest, self._take = root, lowest, take
        self._refused: dict[int, object] = {}

    def check(self) -> None:
        for snapshot in self._root.complete(self._lowest()):
            with contextlib.suppress(FileNotFoundError):  # deleted just now
                stats = [(snapshot.folder / name).stat() for name in snapshot.manifest.files]
                signature = snapshot.manifest.digest, [(stat.st_ino, stat.st_ctime_ns) for stat in stats]
                if self._refused.get(snapshot.number) != signature:
                    try:
                        return self._take(snapshot)
                    except (SnapshotError, ReplayConflict):  # logged, and shown in the status
                        self._refused[snapshot.number] = signature
        return None


class ShardRecovery:
    """Ray restarts a dead shard from its file. This replays its updates from the log."""

    def __init__(self, state: LiveState) -> None:
        self._state = state
        self._reported: dict[int, str] = {}

    def check(self) -> None:
        state, loaded = self._state, self._state.loaded
        assert isinstance(loaded.store, ShardedStore)
        behind, failures = loaded.store.health_check()
        for shard, error in failures.items():
            if self._reported.get(shard) != str(error):
                logger.error("%s: %s", state.name, error)
            self._reported[shard] = str(error)
        if behind:
            with state.paused(), storage_errors("replay the update log"):
                if state.loaded is not loaded:  # a refresh came between
                    return
                changes = (location.read().change for location in state.history.records())
                back = loaded.store.catch_up(behind, (loaded.prepare(change).writes for change in changes))
            for shard in back:
                if self._reported.pop(shard, None):
                    logger.info("%s: shard %d is back, with its updates", state.name, shard)
