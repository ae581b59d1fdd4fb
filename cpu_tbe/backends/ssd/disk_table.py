"""One table on SSD: the snapshot's rows, which never change, an overlay of updated rows, and a cache."""

import contextlib
import errno
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cpu_tbe.backends.ssd.cache import RowCache
from cpu_tbe.backends.ssd.row_file import RowFile
from cpu_tbe.backends.ssd.settings import Geometry
from cpu_tbe.backends.ssd.updated_rows import UpdatedRows
from cpu_tbe.errors import StorageError
from cpu_tbe.system.arrays import Array, Bytes, Ints


def identity_of(file: int | Path) -> tuple[int, int, int]:
    """Changes if a file is written to, but not if it is renamed or deleted."""
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class TableLocation:
    """Where a table is, in a form that can be sent to another process."""

    name: str
    rows: int
    saved_rows: int  # in the snapshot's file; a keyed table's others are spare
    geometry: Geometry  # of one process's cache
    path: Path
    identity: tuple[int, int, int]
    start: int  # in the snapshot's file
    overlay_start: int  # the overlay is a sparse file with room for every row
    shared_start: int  # in the store's shared memory

    @property
    def nbytes(self) -> int:
        return self.rows * self.geometry.row_bytes

    @property
    def saved_bytes(self) -> int:
        return self.saved_rows * self.geometry.row_bytes


class DiskTable:
    def __init__(self, location: TableLocation, snapshot: RowFile, overlay: RowFile, updated: UpdatedRows) -> None:
        self.location, self.updated = location, updated
        self._snapshot, self._overlay, self._size = snapshot, overlay, location.geometry.row_bytes
        self._process = os.getpid()
        # The store's mutex guards these.
        self.cache = RowCache(location.geometry)
        self.cache_position = 0  # in the ring of updated rows; the cache has dropped all those before it
        self.counts = Counter(hits=0, misses=0, evictions=0, bytes_read=0)

    def invalidate_updated(self) -> None:
        position, rows = self.updated.since(self.cache_position)
        self.cache.drop(rows)
        self.cache_position = position

    def require_usable(self) -> None:
        name = self.location.name
        if os.getpid() != self._process:  # parent and child would write over each other in the one overlay
            raise StorageError(f"table {name!r} is on SSD, which a forked process cannot inherit; load the model in it")
        if code := self.updated.failure:
            raise StorageError(
                f"table {name!r}: an update could not be written to disk ({os.strerror(code)}), so its rows are "
                "incomplete; load the model again, or restart its server"
            )

    @contextlib.contextmanager
    def _trying_to(self, action: str) -> Iterator[None]:
        self.require_usable()
        try:
            yield
        except OSError as error:
            raise StorageError(f"table {self.location.name!r}: cannot {action}: {error.strerror}") from None

    def _read_snapshot(self, rows: Ints, count: int) -> tuple[Bytes, int]:
        with self._trying_to("read its rows from the snapshot"):
            found = self._snapshot.read(self.location.start + rows * self._size, count * self._size)
            if identity_of(self._snapshot.descriptor) != self.location.identity:
                raise OSError(errno.ESTALE, "the file has been written to since it was loaded")
        return found

    def _read_overlay(self, rows: Ints) -> tuple[Bytes, int]:
        with self._trying_to("read its updated rows"):
            return self._overlay.read(self.location.overlay_start + rows * self._size, self._size)

    def _in_overlay(self, rows: Ints) -> Array:
        """It has zeros for a spare row, which only a lookup that overlaps a write can ask for."""
        marked: Array = self.updated.in_overlay(rows) | (rows >= self.location.saved_rows)
        return marked

    def original(self, rows: Ints) -> Bytes:
        return self._read_snapshot(rows, 1)[0]

    def read(self, rows: Ints) -> tuple[Bytes, int]:
        """The rows, and the bytes that reading them took. A row that is updated meanwhile may be stale or torn."""
        in_overlay = self._in_overlay(rows)
        if not in_overlay.any():
            return self._read_snapshot(rows, 1)
        packed = np.empty((len(rows), self._size), np.uint8)
        packed[~in_overlay], first = self._read_snapshot(rows[~in_overlay], 1)
        packed[in_overlay], second = self._read_overlay(rows[in_overlay])
        return packed, first + second

    def read_block(self, block: range) -> Bytes:
        """Consecutive rows, in one read."""
        rows = np.arange(block.start, block.stop)
        packed, saved = np.empty((len(rows), self._size), np.uint8), np.count_nonzero(rows < self.location.saved_rows)
        if saved:
            packed[:saved] = self._read_snapshot(rows[:1], int(saved))[0].reshape(-1, self._size)
        in_overlay = self._in_overlay(rows)
        packed[in_overlay] = self._read_overlay(rows[in_overlay])[0]
        return packed

    def reserve(self, rows: Ints) -> None:
        with self._trying_to("make room on disk for the update"):
            self._overlay.reserve(self.location.overlay_start + rows * self._size, self._size)

    def write(self, rows: Ints, packed: Bytes) -> None:
        earlier, outcome = self.updated.failure, errno.EINTR  # unless this gets to its end
        try:
            self._overlay.write(self.location.overlay_start + rows * self._size, packed)
            self.updated.record(rows)
            outcome = 0
        except OSError as error:
            outcome = error.errno or errno.EIO
        finally:
            self.updated.failure = earlier or outcome
