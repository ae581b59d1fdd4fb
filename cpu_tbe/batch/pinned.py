"""The one snapshot that a job uses from its first row to its last."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cpu_tbe.errors import SnapshotError
from cpu_tbe.model.manifest import Manifest
from cpu_tbe.model.model import open_model
from cpu_tbe.model.root import Root
from cpu_tbe.sharding.actors import PatientShards, RayShards, without_shards
from cpu_tbe.sharding.store import ShardedStore
from cpu_tbe.ssd import SSD
from cpu_tbe.store.headroom import available_bytes
from cpu_tbe.store.row_store import RowStore
from cpu_tbe.store.snapshot import FileLoader, map_verified, read_verified


@dataclass(frozen=True)
class Pin:
    folder: Path
    manifest: Manifest
    storage: Mapping[str, SSD] = field(default_factory=dict)  # the tables that stay on disk

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Pin":
        """A snapshot, or the highest complete one in a folder of numbered snapshots."""
        snapshot = Root(Path(path)).newest()
        return cls(snapshot.folder, snapshot.manifest)

    @property
    def fits_in_memory(self) -> bool:
        """Whether it takes at most half of the free memory."""
        return 2 * sum(record.bytes for record in self.manifest.files.values()) <= available_bytes()


class PinnedModel:
    """The pinned snapshot as a model: a checked copy, or a checked mapping that all processes of a node share."""

    def __init__(self, pin: Pin, copy: bool, ray_shards: str | None = None) -> None:
        manifest = pin.manifest
        store: RowStore | None = None
        load: FileLoader = read_verified if copy else map_verified
        if pin.storage:
            from cpu_tbe.ssd.store import SsdStore

            store = ssd = SsdStore.open(pin.folder, manifest, pin.storage)
            load = ssd.read_verified
        if ray_shards:
            store = ShardedStore(manifest, PatientShards(RayShards.start(pin.folder, manifest, ray_shards)))
            manifest = without_shards(manifest)
        in_use = [pin.folder / name for name in manifest.files] if pin.storage or not copy else []
        self._mapped = {path: path.stat() for path in in_use if path.exists()}
        self.model = open_model(pin.folder, load, 1, manifest=manifest, store=store)

    def check_unchanged(self) -> None:
        """A mapping outlives its file's removal or replacement, but shows any write into the file."""
        for path, before in self._mapped.items():
            try:
                now = path.stat()
            except FileNotFoundError:
                continue
            if os.path.samestat(before, now) and (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
                raise SnapshotError(f"{path} was overwritten during the job")
