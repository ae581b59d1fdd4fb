"""A job's unfinished output: files that only grow, in a hidden folder, and a record of how much of each is good."""

import contextlib
import errno
import os
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType

import msgspec

from cpu_tbe.batch.scorer import Counts
from cpu_tbe.errors import Error
from cpu_tbe.snapshot.folder import sync_folder, write_file

FORMAT_VERSION = 1
CHECKPOINT_SECONDS = 1.0
_RECORD = "progress.json"


class JobError(Error):
    """A job that cannot start, resume or finish."""

    code = "job_failed"


class JobProgress(msgspec.Struct, forbid_unknown_fields=True):
    format_version: int
    job: dict[str, str]  # digests of what decides the output
    source: int = 0  # the file being read
    chunks: int = msgspec.field(default=0, name="pieces")  # of it that are done
    schema: bytes = b""  # Arrow's, once a row has been written
    counts: Counts = msgspec.field(default_factory=Counts)
    sizes: dict[str, int] = msgspec.field(default_factory=dict)


def _sync(path: Path) -> None:
    with path.open("ab" if sys.platform == "win32" else "rb") as file:  # it may have a read-only target's mode
        os.fsync(file.fileno())


class Draft:
    """Removed on leaving, unless the job failed after a checkpoint from which it can resume."""

    def __init__(self, folder: Path, job: dict[str, str], parts: Sequence[str], resume: bool, resumable: bool) -> None:
        """`parts` names its files beside `output` and `rejects`."""
        self.folder, self._resumable = folder, resumable
        self._checkpoint_due: float | None = None
        with contextlib.ExitStack() as cleanup:
            folder.mkdir(0o700, exist_ok=True)  # the file that it will replace may be private
            self._files = {
                name: cleanup.enter_context((folder / name).open("ab")) for name in ("output", "rejects", *parts)
            }
            self._lock()
            self.progress = (self._recorded(job) if resume else None) or JobProgress(FORMAT_VERSION, job)
            if not self.progress.sizes:
                (folder / _RECORD).unlink(missing_ok=True)
            for name, file in self._files.items():
                file.seek(file.truncate(self.progress.sizes.get(name, 0)))
            self._close = cleanup.pop_all().close

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._files["output"], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise JobError(f"another job is writing the same output, in {self.folder}") from None
            except OSError:  # a file system without locks
                return

    def _recorded(self, job: dict[str, str]) -> JobProgress | None:
        try:
            progress = msgspec.json.decode((self.folder / _RECORD).read_bytes(), type=JobProgress)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            progress = JobProgress(0, {})
        if progress.format_version != FORMAT_VERSION:
            reason = f"{self.folder} is damaged or from another version"
        elif changed := [part for part, digest in job.items() if progress.job.get(part) != digest]:
            reason = f"the {changed[0]} changed since the job started"
        elif any(file.tell() < progress.sizes.get(name, 0) for name, file in self._files.items()):
            reason = f"a file in {self.folder} was cut short"
        else:
            return progress
        raise JobError(f"cannot resume: {reason}; leave out --resume to start again")

    def append(self, name: str, data: bytes) -> None:
        self._files[name].write(data)

    def path(self, name: str) -> Path:
        """Of a file with all that was appended to it."""
        self._files[name].flush()
        return self.folder / name

    def checkpoint_if_due(self) -> None:
        """Call between chunks. The files are synced before the record of their sizes is replaced."""
        self._checkpoint_due = self._checkpoint_due or time.monotonic() + CHECKPOINT_SECONDS
        if not self._resumable or time.monotonic() < self._checkpoint_due:
            return
        for name, file in self._files.items():
            if file.tell() != self.progress.sizes.get(name, 0):
                file.flush()
                os.fsync(file.fileno())
            self.progress.sizes[name] = file.tell()
        fresh = self.folder / f"{_RECORD}.new"
        fresh.unlink(missing_ok=True)
        write_file(fresh, [msgspec.json.encode(self.progress)])
        fresh.replace(self.folder / _RECORD)
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS

    def publish(self, files: list[tuple[Path, Path]]) -> None:
        """Move each finished file to its place, where it appears whole."""
        for finished, _ in files:
            _sync(finished)
        if sys.platform == "win32":  # which moves no open file
            self._close()
        for finished, target in files:
            if target == files[-1][1]:  # until now a full disk has left the job resumable
                (self.folder / _RECORD).unlink(missing_ok=True)
            if target.exists():
                shutil.copymode(target, finished)
            try:
                finished.replace(target)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                beside = target.with_name(f".{target.name}.{os.getpid()}.partial")
                try:
                    _sync(Path(shutil.copy(finished, beside)))
                    beside.replace(target)
                finally:
                    beside.unlink(missing_ok=True)
            sync_folder(target.parent)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the job has already failed with the same error
            self._close()
        if error is None or not (self.folder / _RECORD).exists():
            shutil.rmtree(self.folder, ignore_errors=True)
        for unfinished in self.folder.glob("*.finished"):
            unfinished.unlink()
