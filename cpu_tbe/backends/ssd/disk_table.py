"""One table's rows on disk: the snapshot's, which never change, under an overlay of those that were updated."""

import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cpu_tbe.backends.ssd.changes import Changes
from cpu_tbe.backends.ssd.row_file import RowFile
from cpu_tbe.backends.ssd.settings import Geometry
from cpu_tbe.errors import StorageError
from cpu_tbe.system.arrays import Bytes, Ints


def identity_of(file: int | Path) -> tuple[int, int, int]:
    """Changes if a file is written to, but not if it is renamed or deleted."""
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Placement:
    """Where a table is, in a form that can be sent to another process."""

    table: str
    rows: int
    geometry: Geometry  # of one process's cache
    path: Path
    identity: tuple[int, int, int]
    start: int  # in the snapshot's file
    overlay_start: int  # the overlay is a sparse file with a place for every row
    changes_start: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.geometry.row_bytes


class DiskTable:
    def __init__(self, placement: Placement, snapshot: RowFile, overlay: RowFile, changes: Changes) -> None:
        self.placement, self.changes = placement, changes
        self._snapshot, self._overlay, self._size = snapshot, overlay, placement.geometry.row_bytes
        self._process = os.getpid()

    def require_usable(self) -> None:
        name = self.placement.table
        if os.getpid() != self._process:  # parent and child would write over each other in the one overlay
            raise StorageError(f"table {name!r} is on SSD, which a forked process cannot inherit; load the model in it")
        if code := self.changes.failure:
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
            raise StorageError(f"table {self.placement.table!r}: cannot {action}: {error.strerror}") from None

    def _read_snapshot(self, rows: Ints, count: int) -> tuple[Bytes, int]:
        with self._trying_to("read its rows from the snapshot"):
            found = self._snapshot.read(self.placement.start + rows * self._size, count * self._size)
            if identity_of(self._snapshot.descriptor) != self.placement.identity:
                raise OSError(errno.ESTALE, "the file has been written to since it was loaded")
        return found

    def _read_overlay(self, rows: Ints) -> tuple[Bytes, int]:
        with self._trying_to("read its updated rows"):
            return self._overlay.read(self.placement.overlay_start + rows * self._size, self._size)

    def original(self, rows: Ints) -> Bytes:
        return self._read_snapshot(rows, 1)[0]

    def read(self, rows: Ints) -> tuple[Bytes, int]:
        """The rows, and the bytes that reading them took. A row that is updated meanwhile may be stale or torn."""
        updated = self.changes.in_overlay(rows)
        if not updated.any():
            return self._read_snapshot(rows, 1)
        packed = np.empty((len(rows), self._size), np.uint8)
        packed[~updated], first = self._read_snapshot(rows[~updated], 1)
        packed[updated], second = self._read_overlay(rows[updated])
        return packed, first + second

    def read_block(self, block: range) -> Bytes:
        """Consecutive rows, in one read."""
        rows = np.arange(block.start, block.stop)
        packed, updated = (
            self._read_snapshot(rows[:1], len(rows))[0].reshape(-1, self._size),
            self.changes.in_overlay(rows),
        )
        packed[updated] = self._read_overlay(rows[updated])[0]
        return packed

    def reserve(self, rows: Ints) -> None:
        with self._trying_to("make room on disk for the update"):
            self._overlay.reserve(self.placement.overlay_start + rows * self._size, self._size)

    def write(self, rows: Ints, packed: Bytes) -> None:
        earlier, outcome = self.changes.failure, errno.EINTR  # unless this gets to its end
        try:
            self._overlay.write(self.placement.overlay_start + rows * self._size, packed)
            self.changes.record(rows)
            outcome = 0
        except OSError as error:
            outcome = error.errno or errno.EIO
        finally:
            self.changes.failure = earlier or outcome
