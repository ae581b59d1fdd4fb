"""Machine code on disk: one file for each piece, named after all that went into it.

A file repeats its name and has a checksum, so one that is damaged, cut short or copied from another name is never run.
Every failure to read or write is passed over, as the code can always be compiled again.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import xxhash
from numba.core import config

MAX_BYTES = 256 << 20  # of a folder; past it, the files that were used longest ago are removed
_CHECKS_PER_FILL = 16  # of the folder's size, while a process writes that many bytes
_OUR_FILES = re.compile(r"[0-9a-f]{32}\.code(\.[0-9a-f]+)?")
_CHECKSUM_BYTES = 16
_TOUCH_SECONDS = 3600  # a file's time says when it was last used, to within this
_PATIENCE_SECONDS = 30
_PACKAGE = Path(__file__).parents[1]


def _checksum(name: str, content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(name.encode() + content)


def _is_trusted(status: os.stat_result) -> bool:
    """The files are code, so they must come from this user, from root, or from whoever installed the package."""
    if not stat.S_ISREG(status.st_mode):
        return False
    if os.name != "posix":
        return True
    owner_is_known = status.st_uid in (os.geteuid(), 0) or status.st_uid == _PACKAGE.stat().st_uid
    return owner_is_known and not status.st_mode & stat.S_IWOTH


def _lock_byte(descriptor: int, offset: int) -> bool:
    import fcntl

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        return False
    return True


class CodeCache:
    """Reads from all of its folders, and writes to the first that takes the file. Processes may share them."""

    def __init__(self, folders: Sequence[Path], max_bytes: int = MAX_BYTES) -> None:
        self.folders, self._max_bytes = folders, max_bytes
        self.used: set[Path] = set()  # the files that this process has read or written
        self.failure: OSError | None = None  # why the last file that could not be kept was not
        self._unchecked_bytes = max_bytes

    def get(self, key: str) -> bytes | None:
        name = self._name(key)
        for path in (folder / name for folder in self.folders):
            with contextlib.suppress(OSError):
                if not _is_trusted(path.stat()):  # before opening it, as a pipe would block
                    continue
                with path.open("rb") as file:
                    status, checksum, content = os.fstat(file.fileno()), file.read(_CHECKSUM_BYTES), file.read()
                if _is_trusted(status) and checksum == _checksum(name, content):
                    if time.time() - status.st_mtime > _TOUCH_SECONDS:
                        with contextlib.suppress(OSError):
                            path.touch()
                    self.used.add(path)
                    return content
        return None

    def put(self, key: str, content: bytes) -> None:
        name, failure = self._name(key), None
        for folder in self.folders:
            draft = folder / f"{name}.{os.urandom(8).hex()}"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._make_room(folder, len(content))
                with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
                    file.write(_checksum(name, content) + content)
                self.used.add(draft.replace(folder / name))
                return
            except OSError as error:
                failure = error
                with contextlib.suppress(OSError):
                    draft.unlink()
        self.failure = failure

    @contextlib.contextmanager
    def claim(self, key: str, wait: bool = True) -> Iterator[bool]:
        """Keep other processes from compiling the same. Without `wait`, gives False if one of them is doing so.

        Where no folder can be locked, or the other process takes too long, each compiles for itself.
        """
        deadline, offset = time.monotonic() + _PATIENCE_SECONDS, int(self._name(key)[:7], 16)
        with contextlib.ExitStack() as cleanup:
            is_free = True
            for folder in self.folders if os.name == "posix" else ():
                with contextlib.suppress(OSError):
                    folder.mkdir(parents=True, exist_ok=True)
                    descriptor = os.open(folder / "claims", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
                    cleanup.callback(os.close, descriptor)
                    while not (is_free := _lock_byte(descriptor, offset)) and wait and time.monotonic() < deadline:
                        time.sleep(0.01)
                    break
            yield is_free or wait

    def is_writable(self) -> bool:
        """After a `claim`, which makes the folder."""
        return any(os.access(folder, os.W_OK) for folder in self.folders)

    def _name(self, key: str) -> str:
        return f"{xxhash.xxh3_128_hexdigest(key.encode(errors='backslashreplace'))}.code"

    def _make_room(self, folder: Path, size: int) -> None:
        """Listing a large folder is slow, so each listing makes room for several files."""
        slack = self._max_bytes // _CHECKS_PER_FILL
        self._unchecked_bytes += size
        if self._unchecked_bytes <= slack:
            return
        self._unchecked_bytes, files = 0, []
        for path in folder.iterdir():
            with contextlib.suppress(OSError):  # another process has removed it
                files += [(path.stat(), path)] if _OUR_FILES.fullmatch(path.name) else []
        total = size + slack
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total += status.st_size
            if total > self._max_bytes:
                path.unlink(missing_ok=True)


@cache
def current_cache() -> CodeCache:
    if config.CACHE_DIR:
        return CodeCache([Path(config.CACHE_DIR).absolute() / "cpu-tbe"])
    users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    # A relative path, as where there is no home, would run code from whatever folder the process is in.
    return CodeCache([_PACKAGE / "__pycache__" / "kernels", *[users / "cpu-tbe"] * users.is_absolute()])
