"""The row store of a model's SSD tables: opening their files, here or in another process."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cpu_tbe.backends.base import SnapshotStore
from cpu_tbe.backends.ssd.disk_table import DiskTable, TableLocation, identity_of
from cpu_tbe.backends.ssd.plan import SsdPlan
from cpu_tbe.backends.ssd.row_file import PAGE, RowFile
from cpu_tbe.backends.ssd.settings import SSD, geometries
from cpu_tbe.backends.ssd.updated_rows import UpdatedRows
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.embedding.row_store import RowWrite
from cpu_tbe.embedding.stored_table import IdMap, StoredTable
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, SnapshotError, StorageError, shown, unknown
from cpu_tbe.formats import format_named
from cpu_tbe.snapshot.folder import FileRecord, check_present
from cpu_tbe.snapshot.manifest import Manifest, table_key
from cpu_tbe.snapshot.tensor_file import read_header
from cpu_tbe.system.arrays import Array, Bytes, Ints
from cpu_tbe.system.memory import Allocator, allocate_zeros, map_copy_on_write

logger = logging.getLogger("cpu_tbe.ssd")


class SsdStore(SnapshotStore):
    """Another process joins it with the same locations, descriptors and shared memory."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        locations: list[TableLocation],
        descriptors: Sequence[int],
        allocator: Allocator,
    ) -> None:
        """Takes copies of the descriptors: the overlay's, then each file's."""
        super().__init__(folder, manifest, allocator)
        self.loads_whole_files = False
        self.handle = self.locations = locations
        self._workers, shared = 1, allocator(locations[-1].shared_start + UpdatedRows.size(locations[-1].rows))
        overlay = RowFile(os.dup(descriptors[0]))
        paths = dict.fromkeys(table.path for table in locations)
        files = {path: RowFile(os.dup(file), direct=True) for path, file in zip(paths, descriptors[1:], strict=True)}
        self.descriptors = [overlay.descriptor, *(file.descriptor for file in files.values())]
        self.direct = all(file.block for file in files.values())
        self._mutex = threading.Lock()
        self._tables = {}
        for table in locations:
            memory = shared[table.shared_start : table.shared_start + UpdatedRows.size(table.rows)]
            self._tables[table.name] = DiskTable(table, files[table.path], overlay, UpdatedRows(memory))

    @classmethod
    def open(
        cls,
        folder: Path,
        manifest: Manifest,
        storage: Mapping[str, SSD],
        overlay_folder: Path | None = None,
        workers: int = 1,
        allocator: Allocator = allocate_zeros,
    ) -> "SsdStore":
        """The overlay is a file without a name, so it vanishes with its last process; a server's log rebuilds it."""
        locations = _locate(folder, manifest, storage, workers)
        last, paths = locations[-1], dict.fromkeys(table.path for table in locations)
        try:
            with tempfile.TemporaryFile(dir=overlay_folder) as overlay:
                overlay.truncate(last.overlay_start + last.nbytes + PAGE)
                files = [RowFile(os.open(path, os.O_RDONLY)) for path in paths]
                descriptors = [overlay.fileno(), *(file.descriptor for file in files)]
                store = cls(folder, manifest, locations, descriptors, allocator)
                store._workers = workers
        except OSError as error:
            raise StorageError(
                f"cannot open the SSD tables of {folder}, or a file for their updates: {error}"
            ) from None
        for table in locations:
            logger.info(
                "table %r on SSD: %d sets, %d ways, cache %d bytes, table %d bytes, %s reads from %s",
                *(table.name, table.geometry.sets * workers, table.geometry.ways, table.geometry.nbytes * workers),
                *(table.nbytes, "direct" if store.direct else "buffered", table.path),
            )
        return store

    def read_verified(self, path: Path, record: FileRecord, memory: Bytes | None = None) -> Bytes:
        """A `FileLoader` that checks all of a file, and loads all but these tables."""
        inside = [table for table in self.locations if table.path == path]
        memory = super().read_verified(path, record, memory)
        if inside and identity_of(path) != inside[0].identity:  # it was checked by name, and is held by descriptor
            raise SnapshotError(f"{path} changed while it was being loaded")
        return memory

    def _left_on_disk(self, path: Path) -> list[range]:
        return [range(table.start, table.start + table.saved_bytes) for table in self.locations if table.path == path]

    @property
    def memory_bytes(self) -> int:
        caches = self._workers * sum(table.geometry.nbytes for table in self.locations)
        return super().memory_bytes + caches - sum(table.saved_bytes for table in self.locations)

    def _open_table(self, codec: RowCodec, rows: int, id_map: IdMap, tensors: Mapping[str, Array]) -> Table:
        table = super()._open_table(codec, rows, id_map, tensors)  # checks its shape, and touches no row
        return Table(codec, rows, id_map, self) if table.name in self._tables else table

    def plan(self, spec: PlanSpec) -> Plan:
        return SsdPlan(spec, self._tables, self._mutex)

    def read(self, table: StoredTable, rows: slice | Ints) -> Bytes:
        disk = self._tables[table.name]
        return disk.read_block(range(table.stored_rows)[rows]) if isinstance(rows, slice) else disk.read(rows)[0]

    def original_rows(self, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        found = super().original_rows({table: rows for table, rows in wanted.items() if table not in self._tables})
        return found | {table: self._tables[table].original(wanted[table]) for table in wanted.keys() - found}

    def stage(self, writes: Sequence[RowWrite]) -> Callable[[], None]:
        for table, rows, _ in writes:
            self._tables[table.name].reserve(rows)

        def write() -> None:
            for table, rows, packed in writes:
                self._tables[table.name].write(rows, packed)

        return write


def _locate(folder: Path, manifest: Manifest, storage: Mapping[str, SSD], workers: int) -> list[TableLocation]:
    if not isinstance(storage, Mapping) or not all(isinstance(ssd, SSD) for ssd in storage.values()):
        raise InvalidInput(f"storage must map table names to cpu_tbe.SSD, not {shown(storage)}")
    if manifest.sharding:
        raise InvalidInput(
            f"{folder} is sharded, and the SSD tier needs whole tables; `cpu-tbe shard --shards 1` merges"
        )
    for table in storage:
        if table not in manifest.tables:
            raise unknown("table for the SSD tier", table, manifest.tables)
    row_bytes = {name: format_named(table.format).row_bytes(table.dim) for name, table in manifest.tables.items()}
    shapes, locations, overlay_start, shared_start = geometries(storage, row_bytes, workers), [], 0, 0
    check_present(folder, manifest.files)
    for path in (folder / name for name in manifest.files):
        try:
            identity, header = identity_of(path), read_header(map_copy_on_write(path))
        except (OSError, InvalidInput) as error:
            raise SnapshotError(f"cannot read {path}: {error}") from None
        for table in storage:
            if entry := header.entries.get(table_key(table)):
                rows, saved = manifest.tables[table].rows, manifest.tables[table].saved_rows
                starts = header.size + entry.data_offsets[0], overlay_start, shared_start
                found = TableLocation(table, rows, saved, shapes[table], path, identity, *starts)
                locations.append(found)
                overlay_start += found.nbytes + -found.nbytes % PAGE
                shared_start += UpdatedRows.size(rows)
    if len(locations) != len(storage):
        raise SnapshotError(f"snapshot {folder} does not hold each of {shown(list(storage), 300)} in one piece")
    return locations
