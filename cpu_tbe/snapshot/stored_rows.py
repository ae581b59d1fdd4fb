"""Some rows of a snapshot's tables, as its file has them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import xxhash

from cpu_tbe.errors import InvalidInput, SnapshotError
from cpu_tbe.snapshot.folder import FileRecord
from cpu_tbe.snapshot.tensor_file import read_header
from cpu_tbe.system.arrays import Bytes, Ints
from cpu_tbe.system.memory import map_copy_on_write

_READ_BYTES = 4 << 20


def read_rows(path: Path, record: FileRecord, wanted: Mapping[str, Ints]) -> dict[str, Bytes]:
    """The given rows, in ascending order, of those of the named tensors that the file has. All of it is verified."""
    digest, changed = xxhash.xxh3_128(), SnapshotError(f"{path} has changed since it was loaded")
    try:
        header = read_header(map_copy_on_write(path))
    except (InvalidInput, ValueError):
        raise changed from None

    # Read, not mapped: a mapped file that someone cuts short kills the process.
    def blocks(size: int, width: int = 1) -> Iterator[tuple[int, Bytes]]:
        buffer = np.empty((max(1, _READ_BYTES // width), width), np.uint8)
        for first in range(0, size // width, len(buffer)):
            block = buffer[: size // width - first]
            if file.readinto(block.data) != block.size:
                raise changed
            digest.update(block.data)
            yield first, block

    def skip_to(offset: int) -> None:
        for _ in blocks(offset - file.tell()):
            pass

    found = {}
    with path.open("rb") as file:
        for name in sorted(wanted.keys() & header.entries, key=lambda name: header.entries[name].data_offsets):
            (start, stop), shape, rows = header.entries[name].data_offsets, header.entries[name].shape, wanted[name]
            if len(shape) != 2 or not shape[1]:
                raise changed
            skip_to(header.size + start)
            found[name] = packed = np.empty((len(rows), shape[1]), np.uint8)
            for first, block in blocks(stop - start, shape[1]):
                low, high = np.searchsorted(rows, [first, first + len(block)])
                packed[low:high] = block[rows[low:high] - first]
        skip_to(record.bytes)
    if digest.hexdigest() != record.xxh3_128:
        raise changed
    return found
