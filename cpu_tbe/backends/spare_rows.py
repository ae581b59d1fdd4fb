"""Memory for the rows of keyed tables, and of their pieces, that have room for more rows than their file holds."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from cpu_tbe.errors import SnapshotError
from cpu_tbe.formats import format_named
from cpu_tbe.snapshot.folder import FileRecord, read_verified, tensor_named
from cpu_tbe.snapshot.manifest import Manifest, table_key
from cpu_tbe.snapshot.shard_layout import piece_key, shard_file
from cpu_tbe.snapshot.tensor_file import read_header
from cpu_tbe.system.arrays import CACHE_LINE, Array, Bytes
from cpu_tbe.system.memory import Allocator, allocate_parts, map_copy_on_write, map_with_room


class _Shape(NamedTuple):
    saved_rows: int
    rows: int
    row_bytes: int


def _shapes(manifest: Manifest) -> Iterator[tuple[str, _Shape]]:
    """Of each tensor of a keyed table."""
    for name, table in manifest.tables.items():
        if table.keys and not manifest.sharding:
            yield table_key(name), _Shape(table.saved_rows, table.rows, format_named(table.format).row_bytes(table.dim))
        for piece in manifest.sharding.tables[name].pieces if table.keys and manifest.sharding else ():
            row_bytes = format_named(table.format).row_bytes(piece.sizes[1])
            yield piece_key(piece.shard, name), _Shape(len(piece.below(table.saved_rows)), len(piece.rows), row_bytes)


class SpareRows:
    """Such a tensor is read straight into memory that has the room. Where files are only mapped, it is mapped there."""

    def __init__(self, folder: Path, manifest: Manifest, allocator: Allocator) -> None:
        self._folder, self._manifest = folder, manifest
        self._shapes = {key: shape for key, shape in _shapes(manifest) if shape.saved_rows < shape.rows}
        # Each starts with a line that says, to other processes too, whether its rows have been read into it.
        sizes = {key: CACHE_LINE + shape.rows * shape.row_bytes for key, shape in self._shapes.items()}
        self.memory = allocate_parts(allocator, sizes)

    def __bool__(self) -> bool:
        return bool(self._shapes)

    def read_verified(
        self, path: Path, record: FileRecord, memory: Bytes | None = None, left_on_disk: Iterable[range] = ()
    ) -> Bytes:
        """A `FileLoader` that puts those tensors where they have room."""
        holes: dict[range, Bytes | None] = {}
        for key, part in self._parts_of(path).items():
            self.memory[key][0], holes[part] = 1, self.memory[key][CACHE_LINE : CACHE_LINE + len(part)]
        return read_verified(path, record, memory, holes | dict.fromkeys(left_on_disk))

    def extended(self, tensors: Mapping[str, Array], keys: Iterable[str]) -> dict[str, Array]:
        """Those of the named tensors that were loaded, each with its spare rows."""
        found = {key: tensors[key] for key in keys if key in tensors}
        for key in found.keys() & self._shapes:
            shape, memory = self._shapes[key], self.memory[key]
            tensor_named(tensors, key, "uint8", (shape.saved_rows, shape.row_bytes))
            found[key] = (memory[CACHE_LINE:] if memory[0] else self._mapped(key, shape)).reshape(shape[1:])
        return found

    def _parts_of(self, path: Path) -> dict[str, range]:
        if not self._shapes:
            return {}
        header, parts = read_header(map_copy_on_write(path)), {}
        for key in self._shapes.keys() & header.entries:
            (start, stop), shape = header.entries[key].data_offsets, self._shapes[key]
            if stop - start == shape.saved_rows * shape.row_bytes:  # else `extended` will refuse it
                parts[key] = range(header.size + start, header.size + stop)
        return parts

    def _mapped(self, key: str, shape: _Shape) -> Bytes:
        names = [shard_file(int(key.split("/")[1]))] if self._manifest.sharding else self._manifest.files
        for path in (self._folder / name for name in names):
            if (part := self._parts_of(path).get(key)) is not None:
                return map_with_room(path, part, shape.rows * shape.row_bytes)
        raise SnapshotError("its files changed while they were being loaded")
