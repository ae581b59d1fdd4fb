"""The one snapshot that a job uses from its first row to its last."""

import os

from cpu_tbe.backends.choose import StoreOptions, open_store
from cpu_tbe.batch.sharing import Sharing
from cpu_tbe.errors import SnapshotError
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.folder import map_verified
from cpu_tbe.snapshot.root import Snapshot


class PinnedModel:
    """The pinned snapshot as a model: a checked copy, or a checked mapping that all processes of a node share."""

    def __init__(self, snapshot: Snapshot, copy: bool, options: StoreOptions | None = None) -> None:
        store, on_ssd = open_store(snapshot.folder, snapshot.manifest, options), bool(options and options.ssd)
        in_use = [snapshot.folder / name for name in store.files] if on_ssd or not copy else []
        self._mapped = {path: path.stat() for path in in_use if path.exists()}
        self.model = Model.open(store, store.read_verified if copy or on_ssd else map_verified, threads=1)
        self.sharing = Sharing(self.model)

    def check_unchanged(self) -> None:
        """A mapping outlives its file's removal or replacement, but shows any write into the file."""
        for path, before in self._mapped.items():
            try:
                now = path.stat()
            except FileNotFoundError:
                continue
            if os.path.samestat(before, now) and (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
                raise SnapshotError(f"{path} was overwritten during the job")
