"""The one snapshot that a job uses from its first row to its last."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cpu_tbe.backends.choose import StoreOptions, open_store
from cpu_tbe.backends.ssd import SSD
from cpu_tbe.errors import SnapshotError
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.folder import map_verified
from cpu_tbe.snapshot.manifest import Manifest
from cpu_tbe.snapshot.root import Root
from cpu_tbe.system.cgroups import available_bytes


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
        store = open_store(
            pin.folder, pin.manifest, StoreOptions(pin.storage, ray_address=ray_shards, await_restarts=True)
        )
        in_use = [pin.folder / name for name in store.files] if pin.storage or not copy else []
        self._mapped = {path: path.stat() for path in in_use if path.exists()}
        self.model = Model.open(store, store.read_verified if copy or pin.storage else map_verified, threads=1)

    def check_unchanged(self) -> None:
        """A mapping outlives its file's removal or replacement, but shows any write into the file."""
        for path, before in self._mapped.items():
            try:
                now = path.stat()
            except FileNotFoundError:
                continue
            if os.path.samestat(before, now) and (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
                raise SnapshotError(f"{path} was overwritten during the job")
