"""The row store of a model's SSD tables: opening their files, here or in another process."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cpu_tbe.backends.base import NewZeros, SnapshotStore
from cpu_tbe.backends.ssd.cached_table import CachedTable
from cpu_tbe.backends.ssd.changes import Changes
from cpu_tbe.backends.ssd.disk_table import DiskTable, Placement, identity_of
from cpu_tbe.backends.ssd.plan import SsdPlan
from cpu_tbe.backends.ssd.row_file import PAGE, RowFile
from cpu_tbe.backends.ssd.settings import SSD, geometries
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.row_store import RowWrite
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, SnapshotError, StorageError, shown, unknown
from cpu_tbe.formats import format_named
from cpu_tbe.snapshot.folder import FileRecord, check_present, read_verified
from cpu_tbe.snapshot.manifest import Manifest, table_key
from cpu_tbe.snapshot.tensor_file import read_header
from cpu_tbe.system.arrays import Array, Bytes, Ints
from cpu_tbe.system.memory import allocate_zeros, map_copy_on_write

logger = logging.getLogger("cpu_tbe.ssd")


class SsdStore(SnapshotStore):
    """Another process joins it with the same placements, descriptors and zeros."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        placements: list[Placement],
        descriptors: Sequence[int],
        new_zeros: NewZeros,
    ) -> None:
        """Takes copies of the descriptors: the overlay's, then each file's."""
        super().__init__(folder, manifest)
        self.handle = self.placements = placements
        self._workers, changes = 1, new_zeros(placements[-1].changes_start + Changes.size(placements[-1].rows))
        overlay = RowFile(os.dup(descriptors[0]))
        paths = dict.fromkeys(own.path for own in placements)
        files = {path: RowFile(os.dup(own), direct=True) for path, own in zip(paths, descriptors[1:], strict=True)}
        self.descriptors = [overlay.descriptor, *(file.descriptor for file in files.values())]
        self.direct = all(file.block for file in files.values())
        self._mutex = threading.Lock()
        self._tables = {}
        for own in placements:
            memory = changes[own.changes_start : own.changes_start + Changes.size(own.rows)]
            self._tables[own.table] = CachedTable(DiskTable(own, files[own.path], overlay, Changes(memory)))

    @classmethod
    def open(
        cls,
        folder: Path,
        manifest: Manifest,
        storage: Mapping[str, SSD],
        overlay_folder: Path | None = None,
        workers: int = 1,
        new_zeros: NewZeros = allocate_zeros,
    ) -> "SsdStore":
        """The overlay is a file without a name, so it vanishes with its last process; a server's log rebuilds it."""
        placements = _place(folder, manifest, storage, workers)
        last = placements[-1]
        try:
            with tempfile.TemporaryFile(dir=overlay_folder) as overlay:
                overlay.truncate(last.overlay_start + last.nbytes + PAGE)
                files = [RowFile(os.open(path, os.O_RDONLY)) for path in dict.fromkeys(own.path for own in placements)]
                descriptors = [overlay.fileno(), *(file.descriptor for file in files)]
                store = cls(folder, manifest, placements, descriptors, new_zeros)
                store._workers = workers
        except OSError as error:
            raise StorageError(
                f"cannot open the SSD tables of {folder}, or a file for their updates: {error}"
            ) from None
        for own in placements:
            logger.info(
                "table %r on SSD: %d sets, %d ways, cache %d bytes, table %d bytes, %s reads from %s",
                *(own.table, own.geometry.sets * workers, own.geometry.ways, own.geometry.nbytes * workers),
                *(own.nbytes, "direct" if store.direct else "buffered", own.path),
            )
        return store

    def read_verified(self, path: Path, record: FileRecord, memory: Bytes | None = None) -> Bytes:
        """A `FileLoader` that checks all of a file, and loads all but these tables."""
        inside = [own for own in self.placements if own.path == path]
        memory = read_verified(path, record, memory, [range(own.start, own.start + own.nbytes) for own in inside])
        if inside and identity_of(path) != inside[0].identity:  # it was checked by name, and is held by descriptor
            raise SnapshotError(f"{path} changed while it was being loaded")
        return memory

    @property
    def memory_bytes(self) -> int:
        return super().memory_bytes + sum(
            self._workers * place.geometry.nbytes - place.nbytes for place in self.placements
        )

    @property
    def loads_whole_files(self) -> bool:
        return False

    def _open_table(self, codec: RowCodec, rows: int, pruning: Pruning | None, tensors: Mapping[str, Array]) -> Table:
        table = super()._open_table(codec, rows, pruning, tensors)  # checks its shape, and touches no row
        return Table(codec, rows, pruning, self) if table.name in self._tables else table

    def plan(self, spec: PlanSpec) -> Plan:
        return SsdPlan(spec, self._tables, self._mutex)

    def read(self, table: StoredTable, rows: slice | Ints) -> Bytes:
        disk = self._tables[table.name].disk
        return disk.read_block(range(table.stored_rows)[rows]) if isinstance(rows, slice) else disk.read(rows)[0]

    def original_rows(self, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        found = super().original_rows({table: rows for table, rows in wanted.items() if table not in self._tables})
        return found | {table: self._tables[table].disk.original(wanted[table]) for table in wanted.keys() - found}

    def stage(self, writes: Sequence[RowWrite]) -> Callable[[], None]:
        for table, rows, _ in writes:
            self._tables[table.name].disk.reserve(rows)

        def write() -> None:
            for table, rows, packed in writes:
                self._tables[table.name].disk.write(rows, packed)

        return write


def _place(folder: Path, manifest: Manifest, storage: Mapping[str, SSD], workers: int) -> list[Placement]:
    if not isinstance(storage, Mapping) or not all(isinstance(ssd, SSD) for ssd in storage.values()):
        raise InvalidInput(f"storage must map table names to cpu_tbe.SSD, not {shown(storage)}")
    if manifest.sharding:
        raise InvalidInput(
            f"{folder} is sharded, and the SSD tier needs whole tables; `cpu-tbe shard --shards 1` merges"
        )
    for table in storage:
        if table not in manifest.tables:
            raise unknown("table for the SSD tier", table, manifest.tables)
    row_bytes = {name: format_named(own.format).row_bytes(own.dim) for name, own in manifest.tables.items()}
    shapes, placements, overlay_start, changes_start = geometries(storage, row_bytes, workers), [], 0, 0
    check_present(folder, manifest.files)
    for path in (folder / name for name in manifest.files):
        try:
            identity, header = identity_of(path), read_header(map_copy_on_write(path))
        except (OSError, InvalidInput) as error:
            raise SnapshotError(f"cannot read {path}: {error}") from None
        for table in storage:
            if entry := header.entries.get(table_key(table)):
                rows, start = manifest.tables[table].rows, header.size + entry.data_offsets[0]
                placements.append(
                    Placement(table, rows, shapes[table], path, identity, start, overlay_start, changes_start)
                )
                overlay_start += placements[-1].nbytes + -placements[-1].nbytes % PAGE
                changes_start += Changes.size(rows)
    if len(placements) != len(storage):
        raise SnapshotError(f"snapshot {folder} does not hold each of {shown(list(storage), 300)} in one piece")
    return placements
