"""The row store of one snapshot. This one keeps every table in memory, and the others extend it."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from cpu_tbe.backends.id_maps import IdMaps, id_map_bytes
from cpu_tbe.backends.spare_rows import SpareRows
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.row_store import MemoryStore
from cpu_tbe.embedding.stored_table import IdMap
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput
from cpu_tbe.snapshot.folder import FileRecord, tensor_named
from cpu_tbe.snapshot.key_file import KEYS
from cpu_tbe.snapshot.manifest import Manifest, table_key
from cpu_tbe.snapshot.stored_rows import read_rows
from cpu_tbe.snapshot.tensor_file import read_header
from cpu_tbe.system.arrays import Array, Bytes, Ints
from cpu_tbe.system.memory import Allocator, allocate_zeros, map_copy_on_write


class SnapshotStore(MemoryStore):
    """Every process of one store asks its allocator for the same blocks, in the same order."""

    def __init__(self, folder: Path, manifest: Manifest, allocator: Allocator = allocate_zeros) -> None:
        self.folder, self.manifest, self.allocator = folder, manifest, allocator
        # Those that this process keeps in memory.
        self.files: Mapping[str, FileRecord] = {name: record for name, record in manifest.files.items() if name != KEYS}
        self.spare, self.id_maps = SpareRows(folder, manifest, allocator), IdMaps(folder, manifest, allocator)
        self.loads_whole_files = not self.spare  # False if parts of a loaded file are never touched
        # What another process needs in order to join this store.
        self.handle: object = None
        self.descriptors: Sequence[int] = ()

    @property
    def memory_bytes(self) -> int:
        """The most memory that loading it will take on this machine, over all workers. Spare rows take none."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name in self.files:
            with contextlib.suppress(OSError, ValueError, InvalidInput):  # loading it will say what is wrong
                entries = read_header(map_copy_on_write(self.folder / name)).entries
                shapes |= {key: entry.shape for key, entry in entries.items()}
        return sum(record.bytes for record in self.files.values()) + id_map_bytes(self.manifest, shapes)

    @property
    def other_memory(self) -> list[Bytes]:
        """What it holds besides its loaded files."""
        return [*self.spare.memory.values(), *self.id_maps.memory.values()]

    def why_unavailable(self) -> str | None:
        """Why some rows cannot be read now, as far as is already known. It never waits."""
        return None

    def read_verified(self, path: Path, record: FileRecord, memory: Bytes | None = None) -> Bytes:
        """A `FileLoader` that checks all of a file, and loads what belongs in memory."""
        self.id_maps.start()
        return self.spare.read_verified(path, record, memory, self._left_on_disk(path))

    def _left_on_disk(self, path: Path) -> list[range]:
        return []

    def open_tables(self, tensors: Mapping[str, Array]) -> list[Table]:
        """Tables over the loaded files, without a copy."""
        id_maps, tables = self.id_maps.open(tensors), []
        for name, record in self.manifest.tables.items():
            codec = RowCodec(name, record.dim, record.format, record.method)
            tables.append(self._open_table(codec, record.rows, id_maps.get(name), tensors))
        return tables

    def _open_table(self, codec: RowCodec, rows: int, id_map: IdMap, tensors: Mapping[str, Array]) -> Table:
        key = table_key(codec.table)
        data = tensor_named(self.spare.extended(tensors, [key]), key, "uint8", (rows, codec.row_bytes))
        return Table(codec, data, id_map)

    def original_rows(self, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        """These stored rows, which ascend, as the snapshot has them. Its files are verified once more."""
        keyed, found = {table_key(table): rows for table, rows in wanted.items()}, dict[str, Bytes]()
        for name, record in self.files.items() if wanted else ():
            found |= read_rows(self.folder / name, record, keyed)
        return {table: found[table_key(table)] for table in wanted}
