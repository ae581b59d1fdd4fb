"""The one place that decides where a snapshot's rows are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cpu_tbe.backends.base import SnapshotStore
from cpu_tbe.backends.ssd import SSD
from cpu_tbe.errors import InvalidInput
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.system.memory import Allocator, allocate_zeros


@dataclass(frozen=True)
class StoreOptions:
    ssd: Mapping[str, SSD] = field(default_factory=dict)  # the tables that stay on disk
    overlay_folder: Path | None = None  # for their updated rows
    workers: int = 1  # each has its share of their caches
    ray_address: str | None = None  # of a cluster for the shards
    await_restarts: bool = False  # a job waits for a dead shard, where a server refuses at once

    def __post_init__(self) -> None:
        if self.ssd and self.ray_address:
            raise InvalidInput("tables can be on SSD or in shards on Ray, but not both")


def open_store(
    folder: Path,
    manifest: Manifest,
    options: StoreOptions | None = None,
    allocator: Allocator = allocate_zeros,
    handle: object = None,
    descriptors: Sequence[int] = (),
) -> SnapshotStore:
    """With another process's `handle` and `descriptors`, it joins that one's store, and reads nothing from `folder`."""
    options = options or StoreOptions()
    # Each is imported only where it is used, which keeps start-up short.
    if options.ssd:
        from cpu_tbe.backends.ssd.store import SsdStore

        if isinstance(handle, list):
            return SsdStore(folder, manifest, handle, descriptors, allocator)
        return SsdStore.open(folder, manifest, options.ssd, options.overlay_folder, options.workers, allocator)
    if options.ray_address:
        from cpu_tbe.backends.sharding.actors import RayShards
        from cpu_tbe.backends.sharding.shard import ActorNames
        from cpu_tbe.backends.sharding.store import ShardedStore

        if isinstance(handle, ActorNames):
            return ShardedStore(folder, manifest, RayShards.find(handle), allocator)
        actors = RayShards.start(folder, manifest, options.ray_address, options.await_restarts)
        return ShardedStore(folder, manifest, actors, allocator)
    if manifest.sharding:
        from cpu_tbe.backends.sharding.store import ShardedStore

        return ShardedStore(folder, manifest, None, allocator)
    return SnapshotStore(folder, manifest, allocator)
