"""Room on the state disk: a reserve with which a full log can still be discarded, and whether a write would fit."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from cpu_tbe.live.update_log import write_all

_RESERVE = "reserve"
_STEP_BYTES = 16 << 10  # also enough for the headers and the last blocks of a checkpoint and a segment
_PROBE_BYTES = 1 << 20


def _fill(descriptor: int, size: int) -> None:
    write_all(descriptor, [memoryview(os.urandom(size))])  # a file system that compresses would store no zeros


class Room:
    def __init__(self, folder: Path) -> None:
        self._folder, self._reserved = folder, 0
        self.doubted = 1  # the size of a write that may not fit, or 0

    def reserve(self, size: int) -> None:
        """Hold room for a checkpoint of this size."""
        if self._reserved < size + _STEP_BYTES:
            wanted = size + 2 * _STEP_BYTES
            with (self._folder / _RESERVE).open("ab", buffering=0) as file:
                if (lacking := wanted - file.tell()) > 0:
                    _fill(file.fileno(), lacking)
            self._reserved = wanted

    def release(self) -> None:
        self._reserved = 0
        with contextlib.suppress(FileNotFoundError):
            (self._folder / _RESERVE).unlink()

    def why_none(self) -> str | None:
        """Why a write as large as the last one that failed would fail again. Only trying shows a quota."""
        if size := self.doubted:
            try:
                with tempfile.TemporaryFile(buffering=0, dir=self._folder) as file:
                    _fill(file.fileno(), min(size, _PROBE_BYTES))
                if size > _PROBE_BYTES and shutil.disk_usage(self._folder).free < size:
                    return "the state folder has no room for the last update"
            except OSError as error:
                return f"the state folder cannot be written: {error.strerror}"
            self.doubted = 0
        return None
