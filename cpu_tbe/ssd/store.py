"""The row store of a model's SSD tables: opening their files, here or in another process."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from cpu_tbe.arrays import Bytes, Ints
from cpu_tbe.errors import InvalidInput, SnapshotError, StorageError, shown, unknown
from cpu_tbe.formats import format_named
from cpu_tbe.model.manifest import Manifest
from cpu_tbe.model.storage import table_key
from cpu_tbe.plan import Plan, PlanSpec
from cpu_tbe.ssd.cached_table import CachedTable
from cpu_tbe.ssd.changes import Changes
from cpu_tbe.ssd.disk_table import DiskTable, Placement, identity_of
from cpu_tbe.ssd.plan import SsdPlan
from cpu_tbe.ssd.row_file import PAGE, RowFile
from cpu_tbe.ssd.settings import SSD, geometries
from cpu_tbe.store.memory import allocate_zeros, map_copy_on_write
from cpu_tbe.store.snapshot import FileRecord, check_present, read_verified
from cpu_tbe.store.tensor_file import read_header
from cpu_tbe.table import Table
from cpu_tbe.updates import TableUpdate

logger = logging.getLogger("cpu_tbe.ssd")


class SsdStore:
    """A `RowStore`. Another process joins it with the same placements, descriptors and `changes` memory."""

    def __init__(self, placements: Sequence[Placement], descriptors: Sequence[int], changes: Bytes) -> None:
        """Takes copies of the descriptors: the overlay's, then each of `paths`."""
        self.placements = placements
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
        new_zeros: Callable[[int], Bytes] = allocate_zeros,
    ) -> "SsdStore":
        """The overlay is a file without a name, so it vanishes with its last process; a server's log rebuilds it."""
        placements = _place(folder, manifest, storage, workers)
        last = placements[-1]
        try:
            with tempfile.TemporaryFile(dir=overlay_folder) as overlay:
                overlay.truncate(last.overlay_start + last.nbytes + PAGE)
                files = [RowFile(os.open(path, os.O_RDONLY)) for path in dict.fromkeys(own.path for own in placements)]
                descriptors = [overlay.fileno(), *(file.descriptor for file in files)]
                store = cls(placements, descriptors, new_zeros(last.changes_start + Changes.size(last.rows)))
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

    def holds(self, table: str) -> bool:
        return table in self._tables

    def plan(self, spec: PlanSpec) -> Plan:
        return SsdPlan(spec, self._tables, self._mutex)

    def blocks(self, table: Table) -> Iterator[Bytes]:
        return self._tables[table.name].disk.blocks()

    def original_rows(self, folder: Path, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        return {table: self._tables[table].disk.original(rows) for table, rows in wanted.items()}

    def reserve(self, update: TableUpdate) -> None:
        self._tables[update.table.name].disk.reserve(update.stored_rows)

    def write(self, updates: Sequence[TableUpdate], revision: int) -> None:
        for update in updates:
            self._tables[update.table.name].disk.write(update.stored_rows, update.packed)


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
