"""A snapshot's verified bytes in live memory, and the model over them."""

import gc
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from cpu_tbe.arrays import Bytes, Ints
from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.model.model import Model, open_model
from cpu_tbe.model.root import Snapshot
from cpu_tbe.model.storage import table_key
from cpu_tbe.server.live.background import in_background, lower_priority
from cpu_tbe.server.live.errors import NotEnoughMemory
from cpu_tbe.server.live.headroom import require_room
from cpu_tbe.server.live.interface import Serving
from cpu_tbe.sharding.actors import CALL_SECONDS, RayShards, without_shards
from cpu_tbe.sharding.store import ShardedStore
from cpu_tbe.ssd import SSD
from cpu_tbe.ssd.store import SsdStore
from cpu_tbe.store.memory import allocate_zeros
from cpu_tbe.store.sequence_lock import SequenceLock
from cpu_tbe.store.snapshot import FileRecord, read_verified
from cpu_tbe.store.stored_rows import read_rows

_DRAIN_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class Weights:
    snapshot: Snapshot
    serving: Serving
    files: Mapping[str, Bytes]
    ssd: SsdStore | None = None
    shards: ShardedStore | None = None  # only if they are in Ray actors

    @property
    def model(self) -> Model:
        return self.serving.model

    @property
    def lock(self) -> SequenceLock:
        return self.model.tbe._plan.lock

    def original_rows(self, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        """The given stored rows, in ascending order, as the snapshot has them. Its files are verified once more."""
        folder, tables = self.snapshot.folder, self.model.tbe.tables
        found: dict[str, Bytes] = {}
        for store in {tables[table]._store for table in wanted}:
            own = {table: rows for table, rows in wanted.items() if tables[table]._store is store}
            found |= store.original_rows(folder, own) if store else self._rows_in_files(own)
        return found

    def _rows_in_files(self, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        keyed = {table_key(table): rows for table, rows in wanted.items()}
        found: dict[str, Bytes] = {}
        for name, record in self.snapshot.manifest.files.items():
            found |= read_rows(self.snapshot.folder / name, record, keyed)
        return {table: found[table_key(table)] for table in wanted}


@dataclass(frozen=True)
class Tier:
    """Which tables stay on SSD, or on which Ray cluster the shards are."""

    storage: Mapping[str, SSD] = field(default_factory=dict)
    overlay_folder: Path | None = None
    workers: int = 1  # each has its share of the caches
    ray_shards: str | None = None


def load_weights(
    snapshot: Snapshot,
    threads: int | None,
    tier: Tier,
    new_zeros: Callable[[int], Bytes] = allocate_zeros,
    lock: SequenceLock | None = None,
) -> Weights:
    """Copy, verify and warm."""
    files: dict[str, Bytes] = {}
    folder, manifest, ssd, shards = snapshot.folder, snapshot.manifest, None, None

    def load(path: Path, record: FileRecord) -> Bytes:
        read = ssd.read_verified if ssd else read_verified
        files[path.name] = in_background(read, path, record, new_zeros(record.bytes))
        return files[path.name]

    if tier.ray_shards:
        actors = RayShards.start(folder, manifest, tier.ray_shards)
        shards, manifest = ShardedStore(manifest, actors, new_zeros), without_shards(manifest)
    size = sum(record.bytes for record in manifest.files.values())
    if tier.storage:
        ssd = SsdStore.open(folder, manifest, tier.storage, tier.overlay_folder, tier.workers, new_zeros)
        size += sum(tier.workers * own.geometry.nbytes - own.nbytes for own in ssd.placements)
    require_room(size, f"snapshot {snapshot.number}")
    try:
        model = open_model(folder, load, threads, lock, manifest, ssd or shards)
        model._warm()
    except MemoryError as error:
        raise NotEnoughMemory(f"snapshot {snapshot.number} does not fit in memory: {error}") from None
    except Error as error:
        files.clear()  # the traceback may outlive this call
        raise SnapshotError(str(error)) from None
    return Weights(snapshot, Serving(model, snapshot.number), files, ssd, shards)


def retire(weights: Weights) -> None:
    """Unmap on a thread of its own. That takes long, and would otherwise fall to the last request to finish."""
    model, memory = weakref.ref(weights.model), list(weights.files.values())
    shards = weights.shards

    def outlast_requests() -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while model() is not None and time.monotonic() < deadline:
            time.sleep(0.002)
        if model() is not None:  # perhaps held only by the traceback of a refused request
            gc.collect()
        lower_priority()
        memory.clear()
        if shards:  # their actors end with this reference, and other workers may have requests in hand
            time.sleep(CALL_SECONDS)

    threading.Thread(target=outlast_requests, name="retire", daemon=True).start()


class Host:
    """Where weights live, and who must hear of new ones. This one serves a single process."""

    def __init__(self, threads: int | None, workers: int = 1) -> None:
        self._threads, self._tier = threads, Tier(workers=workers)

    def keep_on_ssd(self, storage: Mapping[str, SSD], overlay_folder: Path | None) -> None:
        self._tier = replace(self._tier, storage=storage, overlay_folder=overlay_folder)

    def keep_on_ray(self, address: str | None) -> None:
        self._tier = replace(self._tier, ray_shards=address)

    def stage(self, snapshot: Snapshot) -> Weights:
        """Make them ready to serve, with no request yet seeing them."""
        return load_weights(snapshot, self._threads, self._tier)

    def activate(self, weights: Weights) -> None:
        """Send other processes' requests to these staged weights, all at one instant. This cannot fail."""

    def release(self, weights: Weights) -> None:
        retire(weights)
