"""The row store of one snapshot. This one keeps every table in memory, and the others extend it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.row_store import MemoryStore
from cpu_tbe.embedding.table import Table
from cpu_tbe.snapshot.folder import FileRecord, read_verified, tensor_named
from cpu_tbe.snapshot.manifest import Manifest, table_key
from cpu_tbe.snapshot.stored_rows import read_rows
from cpu_tbe.system.arrays import Array, Bytes, Ints

Allocator: TypeAlias = Callable[[int], Bytes]  # gives zeroed memory, which all processes of one store share


class SnapshotStore(MemoryStore):
    loads_whole_files = True  # False if parts of a loaded file are never touched

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.files: Mapping[str, FileRecord] = manifest.files  # those that this process loads
        # What another process needs in order to join this store.
        self.handle: object = None
        self.descriptors: Sequence[int] = ()

    @property
    def memory_bytes(self) -> int:
        """The memory that it will take on this machine, over all workers."""
        return sum(record.bytes for record in self.files.values())

    def why_unavailable(self) -> str | None:
        """Why some rows cannot be read now, as far as is already known. It never waits."""
        return None

    def read_verified(self, path: Path, record: FileRecord, memory: Bytes | None = None) -> Bytes:
        """A `FileLoader` that checks all of a file, and loads what belongs in memory."""
        return read_verified(path, record, memory)

    def open_tables(self, tensors: Mapping[str, Array]) -> list[Table]:
        """Tables over the loaded files, without a copy."""
        tables = []
        for name, record in self.manifest.tables.items():
            codec, pruning = RowCodec(name, record.dim, record.format, record.method), None
            if kept := record.pruning:
                dtype, shape = ("int32", (kept.rows,)) if kept.kind == "array" else ("int64", (None, 2))
                entries = tensor_named(tensors, f"pruning/{name}", dtype, shape)
                pruning = Pruning.from_entries(entries, kept.rows, kept.kind)
            tables.append(self._open_table(codec, record.rows, pruning, tensors))
        return tables

    def _open_table(self, codec: RowCodec, rows: int, pruning: Pruning | None, tensors: Mapping[str, Array]) -> Table:
        return Table(codec, tensor_named(tensors, table_key(codec.table), "uint8", (rows, codec.row_bytes)), pruning)

    def original_rows(self, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
        """These stored rows, which ascend, as the snapshot has them. Its files are verified once more."""
        keyed, found = {table_key(table): rows for table, rows in wanted.items()}, dict[str, Bytes]()
        for name, record in self.files.items() if wanted else ():
            found |= read_rows(self.folder / name, record, keyed)
        return {table: found[table_key(table)] for table in wanted}
