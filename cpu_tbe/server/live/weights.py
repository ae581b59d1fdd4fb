"""A snapshot's verified bytes in live memory, and the model over them."""

import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from cpu_tbe.arrays import Bytes, Ints, address_of
from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.model.model import Model, open_model
from cpu_tbe.server.live.errors import NotEnoughMemory
from cpu_tbe.server.live.headroom import require_room
from cpu_tbe.server.live.interface import Serving
from cpu_tbe.server.live.root import Snapshot
from cpu_tbe.ssd import SSD
from cpu_tbe.ssd.store import SsdStore
from cpu_tbe.store.memory import allocate_zeros
from cpu_tbe.store.sequence_lock import SequenceLock
from cpu_tbe.store.snapshot import FileRecord, read_verified

_READ_BYTES = 4 << 20
_DRAIN_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class Weights:
    snapshot: Snapshot
    serving: Serving
    files: Mapping[str, Bytes]
    ssd: SsdStore | None = None

    @property
    def model(self) -> Model:
        return self.serving.model

    @property
    def lock(self) -> SequenceLock:
        return self.model.tbe._plan.lock

    def original_rows(self, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        """The given stored rows, in ascending order, as the snapshot has them. Its files are verified once more."""
        tables = self.model.tbe.tables
        found = {t: store.original(tables[t], rows) for t, rows in wanted.items() if (store := tables[t]._store)}
        wanted = {table: rows for table, rows in wanted.items() if table not in found}
        for name, memory in self.files.items():
            starts = {t: address_of(tables[t]._data) - address_of(memory) for t in wanted}
            inside = sorted((start, table) for table, start in starts.items() if 0 <= start < len(memory))
            if inside:
                found |= self._rows_in_file(name, inside, wanted)
        return found

    def _rows_in_file(self, name: str, starts: list[tuple[int, str]], wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        # Read, not mapped: a mapped file that someone cuts short kills the process.
        path, record, digest = self.snapshot.folder / name, self.snapshot.manifest.files[name], xxhash.xxh3_128()
        changed = SnapshotError(f"{path} has changed since it was loaded")

        def blocks(size: int, width: int = 1) -> Iterator[tuple[int, Bytes]]:
            buffer = np.empty((max(1, _READ_BYTES // width), width), np.uint8)
            for first in range(0, size // width, len(buffer)):
                block = buffer[: size // width - first]
                if file.readinto(block.data) != block.size:
                    raise changed
                digest.update(block.data)
                yield first, block

        def skip_to(offset: int) -> None:
            for _ in blocks(offset - file.tell()):
                pass

        found = {}
        with path.open("rb") as file:
            for start, table in starts:
                skip_to(start)
                data, rows = self.model.tbe.tables[table]._data, wanted[table]
                found[table] = packed = np.empty((len(rows), data.shape[1]), np.uint8)
                for first, block in blocks(data.size, data.shape[1]):
                    low, high = np.searchsorted(rows, [first, first + len(block)])
                    packed[low:high] = block[rows[low:high] - first]
            skip_to(record.bytes)
        if digest.hexdigest() != record.xxh3_128:
            raise changed
        return found


@dataclass(frozen=True)
class Tier:
    """Which tables stay on SSD."""

    storage: Mapping[str, SSD] = field(default_factory=dict)
    overlay_folder: Path | None = None
    workers: int = 1  # each has its share of the caches


def load_weights(
    snapshot: Snapshot,
    threads: int | None,
    tier: Tier,
    new_zeros: Callable[[int], Bytes] = allocate_zeros,
    lock: SequenceLock | None = None,
) -> Weights:
    """Copy, verify and warm."""
    files: dict[str, Bytes] = {}
    folder, manifest, ssd = snapshot.folder, snapshot.manifest, None

    def load(path: Path, record: FileRecord) -> Bytes:
        files[path.name] = (ssd.read_verified if ssd else read_verified)(path, record, new_zeros(record.bytes))
        return files[path.name]

    size = sum(record.bytes for record in manifest.files.values())
    if tier.storage:
        ssd = SsdStore.open(folder, manifest, tier.storage, tier.overlay_folder, tier.workers, new_zeros)
        size += sum(tier.workers * own.geometry.nbytes - own.nbytes for own in ssd.placements)
    require_room(size, f"snapshot {snapshot.number}")
    try:
        model = open_model(folder, load, threads, lock, manifest, ssd)
        model._warm()
    except MemoryError as error:
        raise NotEnoughMemory(f"snapshot {snapshot.number} does not fit in memory: {error}") from None
    except Error as error:
        files.clear()  # the traceback may outlive this call
        raise SnapshotError(str(error)) from None
    return Weights(snapshot, Serving(model, snapshot.number), files, ssd)


def retire(weights: Weights) -> None:
    """Unmap on a thread of its own. That takes long, and would otherwise fall to the last request to finish."""
    model, memory = weakref.ref(weights.model), list(weights.files.values())

    def outlast_requests() -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while model() is not None and time.monotonic() < deadline:
            time.sleep(0.002)
        if model() is not None:  # perhaps held only by the traceback of a refused request
            gc.collect()
        memory.clear()

    threading.Thread(target=outlast_requests, name="retire", daemon=True).start()


class Host:
    """Where weights live, and who must hear of new ones. This one serves a single process."""

    def __init__(self, threads: int | None, workers: int = 1) -> None:
        self._threads, self._tier = threads, Tier(workers=workers)

    def keep_on_ssd(self, storage: Mapping[str, SSD], overlay_folder: Path | None) -> None:
        self._tier = Tier(storage, overlay_folder, self._tier.workers)

    def stage(self, snapshot: Snapshot) -> Weights:
        """Make them ready to serve, with no request yet seeing them."""
        return load_weights(snapshot, self._threads, self._tier)

    def activate(self, weights: Weights) -> None:
        """Send other processes' requests to these staged weights, all at one instant. This cannot fail."""

    def release(self, weights: Weights) -> None:
        retire(weights)
