"""Choosing a model's state folder, and holding it against other servers."""

import errno
import fcntl
import os
from collections.abc import Sequence
from pathlib import Path

from cpu_tbe.live.errors import StateError
from cpu_tbe.snapshot.folder import MANIFEST, make_folders
from cpu_tbe.snapshot.root import Root

CHECKPOINT = "checkpoint"
_LOCK = "lock"
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


def state_dirs(base: Path | None, names: Sequence[str]) -> dict[str, Path | None]:
    """Each model's folder, given `--state-dir`: that itself for one model, and one inside it for each of several."""
    if base is None:
        return dict.fromkeys(names)
    if len(names) == 1 and not os.path.exists(base / names[0] / CHECKPOINT):
        return {names[0]: base}
    if os.path.isfile(base / CHECKPOINT):
        raise StateError(f"{base} holds one model's state; move its files to {base / '<that model name>'}")
    return {name: base / name for name in names}


def default_state_dir(root: Root) -> Path:
    """With the snapshots, so that it is moved and deleted with them, but inside none."""
    path = Path(os.path.abspath(root.path))
    return path.with_name(f"{path.name}.state") if root.is_snapshot or path.is_file() else path / ".state"


class StateFolder:
    """Held until `close`, or until this process ends in any way."""

    def __init__(self, path: Path) -> None:
        """Raises OSError if it cannot be written."""
        self.path = path = path.absolute()
        for folder in (path.resolve(), *path.resolve().parents):
            if os.path.exists(folder / MANIFEST) and any(folder.glob("*.safetensors")):
                raise StateError(f"the state folder cannot be inside the snapshot {folder}; choose another --state-dir")
        make_folders(path)
        self._lock = (path / _LOCK).open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise StateError(
                    f"another server is using the state folder {path}; stop it, or give this one its own --state-dir"
                ) from None
            raise

    def is_held(self) -> bool:
        """False once the folder is deleted or moved, after which its path may be another server's."""
        try:
            return os.path.samestat(os.fstat(self._lock.fileno()), os.stat(self.path / _LOCK))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def close(self) -> None:
        self._lock.close()


def claim_state_folder(default: Path, chosen: Path | None) -> StateFolder | str:
    """The folder, or why there is none. A server starts without one only if it is the default and holds no state."""
    path = chosen or default
    try:
        return StateFolder(path)
    except OSError as error:
        problem = f"the state folder {path} cannot be written ({error.strerror})"
        if chosen is None and error.errno in _NOT_WRITABLE and not os.path.exists(path / CHECKPOINT):
            return f"{problem}; restart with --state-dir naming one that can"
        raise StateError(f"{problem}; make it writable, or choose another --state-dir") from None
