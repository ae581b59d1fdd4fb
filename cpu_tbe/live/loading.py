"""Loading a snapshot to serve it, and giving its memory back afterwards."""

import gc
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cpu_tbe.backends.base import SnapshotStore
from cpu_tbe.backends.choose import StoreOptions, open_store
from cpu_tbe.backends.sharding.actors import CALL_SECONDS
from cpu_tbe.embedding.change import Change
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.updates import Prepared, prepare
from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.live.errors import NotEnoughMemory
from cpu_tbe.live.interface import Serving, logger
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.folder import FileRecord
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.arrays import Bytes
from cpu_tbe.system.background import in_background, lower_priority
from cpu_tbe.system.cgroups import available_bytes
from cpu_tbe.system.huge_pages import MemoryUse, memory_use
from cpu_tbe.system.memory import Allocator, allocate_zeros

_DRAIN_SECONDS = 2.0
_SPARE_BYTES = 64 << 20  # for compiling, and for the requests that go on meanwhile
_UNMAP_SECONDS = 1.0  # the snapshot that the last refresh replaced may still be in memory


@dataclass(frozen=True, eq=False)
class LoadedSnapshot:
    snapshot: Snapshot
    model: Model
    store: SnapshotStore
    files: Sequence[Bytes]
    memory: MemoryUse | None = None  # measured once, by the process that loaded it, as that takes milliseconds
    pack_head: Callable[[], None] | None = None  # in every worker, where there are several

    @cached_property
    def serving(self) -> Serving:
        return Serving(self.model, self.snapshot.number)

    @property
    def lock(self) -> SequenceLock:
        return self.model.tbe.plan.lock

    def prepare(self, change: Change) -> Prepared:
        return prepare(self.model.tbe.tables, change, self.model.tbe.head_store)

    def apply(self, prepared: Prepared, revision: int | None = None) -> int:
        return prepared.apply(self.lock, revision, self.pack_head)


def retire(loaded: LoadedSnapshot) -> None:
    """Unmap on a separate thread. That takes long, and would otherwise fall to the last request to finish."""
    model, memory = weakref.ref(loaded.model), [*loaded.files, *loaded.store.other_memory]
    with_actors = [loaded.store] if loaded.model.tbe.plan.waits and loaded.snapshot.manifest.sharding else []

    def unmap_after_requests() -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while model() is not None and time.monotonic() < deadline:
            time.sleep(0.002)
        if model() is not None:  # perhaps held only by the traceback of a refused request
            gc.collect()
        lower_priority()
        memory.clear()
        if with_actors:  # they end with this reference, and other workers may still be calling them
            time.sleep(CALL_SECONDS)

    threading.Thread(target=unmap_after_requests, name="retire", daemon=True).start()


def _require_free_memory(size: int, what: str) -> None:
    """Linux would grant the memory regardless, and then kill the process."""
    deadline = time.monotonic() + _UNMAP_SECONDS
    while (room := available_bytes()) < size + _SPARE_BYTES:
        if time.monotonic() > deadline:
            raise NotEnoughMemory(
                f"{what} needs {(size + _SPARE_BYTES) / 1e6:,.0f} MB of memory, and {room / 1e6:,.0f} MB are free; "
                "a running model can instead take a delta (`cpu-tbe diff`, `cpu-tbe push`), with no second copy"
            )
        time.sleep(0.1)


class Loader:
    """Loads snapshots for a server that has a single process."""

    def __init__(self, threads: int | None, workers: int = 1) -> None:
        self._threads, self.options = threads, StoreOptions(workers=workers)

    def load(self, snapshot: Snapshot) -> LoadedSnapshot:
        """Make it ready to serve, with no request yet seeing it."""
        return self._copy_and_warm(snapshot, allocate_zeros, None)

    def activate(self, loaded: LoadedSnapshot, canary: LoadedSnapshot | None = None) -> None:
        """Send other processes' requests to these loaded snapshots, all at one instant. This cannot fail."""

    def release(self, loaded: LoadedSnapshot) -> None:
        retire(loaded)

    def _copy_and_warm(self, snapshot: Snapshot, allocator: Allocator, lock: SequenceLock | None) -> LoadedSnapshot:
        files: list[Bytes] = []

        def load(path: Path, record: FileRecord) -> Bytes:
            files.append(in_background(store.read_verified, path, record, allocator(record.bytes)))
            return files[-1]

        store = open_store(snapshot.folder, snapshot.manifest, self.options, allocator)
        _require_free_memory(store.memory_bytes, f"snapshot {snapshot.number}")
        try:
            model = Model.open(store, load, self._threads, lock)
            model.warm()
        except MemoryError as error:
            raise NotEnoughMemory(f"snapshot {snapshot.number} does not fit in memory: {error}") from None
        except Error as error:
            files.clear()  # the traceback may outlive this call
            raise SnapshotError(str(error)) from None
        if use := memory_use([*files, *store.other_memory]):
            message = "%s takes %.0f MB of memory, of which %.0f MB are on huge pages"
            logger.info(message, snapshot.folder, use.resident_bytes / 1e6, use.huge_page_bytes / 1e6)
        return LoadedSnapshot(snapshot, model, store, files, use)
