"""Loading a snapshot to serve it, and giving its memory back afterwards."""

import gc
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cpu_tbe.backends.base import NewZeros, SnapshotStore
from cpu_tbe.backends.choose import StoreOptions, open_store
from cpu_tbe.backends.sharding.actors import CALL_SECONDS
from cpu_tbe.embedding.change import Change
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.updates import Prepared, prepare
from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.live.errors import NotEnoughMemory
from cpu_tbe.live.interface import Serving
from cpu_tbe.live.memory_check import require_room
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.folder import FileRecord
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.arrays import Bytes
from cpu_tbe.system.background import in_background, lower_priority
from cpu_tbe.system.memory import allocate_zeros

_DRAIN_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class LoadedSnapshot:
    snapshot: Snapshot
    model: Model
    store: SnapshotStore
    files: Sequence[Bytes]

    @cached_property
    def serving(self) -> Serving:
        return Serving(self.model, self.snapshot.number)

    @property
    def lock(self) -> SequenceLock:
        return self.model.tbe.plan.lock

    def prepare(self, change: Change) -> Prepared:
        return prepare(self.model.tbe.tables, change)


def retire(loaded: LoadedSnapshot) -> None:
    """Unmap on a separate thread. That takes long, and would otherwise fall to the last request to finish."""
    model, memory = weakref.ref(loaded.model), list(loaded.files)
    with_actors = [loaded.store] if loaded.model.tbe.plan.waits and loaded.snapshot.manifest.sharding else []

    def outlast_requests() -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while model() is not None and time.monotonic() < deadline:
            time.sleep(0.002)
        if model() is not None:  # perhaps held only by the traceback of a refused request
            gc.collect()
        lower_priority()
        memory.clear()
        if with_actors:  # they end with this reference, and other workers may have requests in hand
            time.sleep(CALL_SECONDS)

    threading.Thread(target=outlast_requests, name="retire", daemon=True).start()


class Loader:
    """Loads snapshots for a server that has a single process."""

    def __init__(self, threads: int | None, workers: int = 1) -> None:
        self._threads, self.options = threads, StoreOptions(workers=workers)

    def stage(self, snapshot: Snapshot) -> LoadedSnapshot:
        """Make it ready to serve, with no request yet seeing it."""
        return self._load(snapshot, allocate_zeros, None)

    def activate(self, loaded: LoadedSnapshot) -> None:
        """Send other processes' requests to a staged snapshot, all at one instant. This cannot fail."""

    def release(self, loaded: LoadedSnapshot) -> None:
        retire(loaded)

    def _load(self, snapshot: Snapshot, new_zeros: NewZeros, lock: SequenceLock | None) -> LoadedSnapshot:
        """Copy, verify and warm."""
        files: list[Bytes] = []

        def load(path: Path, record: FileRecord) -> Bytes:
            files.append(in_background(store.read_verified, path, record, new_zeros(record.bytes)))
            return files[-1]

        store = open_store(snapshot.folder, snapshot.manifest, self.options, new_zeros)
        require_room(store.memory_bytes, f"snapshot {snapshot.number}")
        try:
            model = Model.open(store, load, self._threads, lock)
            model.warm()
        except MemoryError as error:
            raise NotEnoughMemory(f"snapshot {snapshot.number} does not fit in memory: {error}") from None
        except Error as error:
            files.clear()  # the traceback may outlive this call
            raise SnapshotError(str(error)) from None
        return LoadedSnapshot(snapshot, model, store, files)
