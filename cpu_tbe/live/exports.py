"""Snapshots of the live state, in the state folder."""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from cpu_tbe.errors import SnapshotError
from cpu_tbe.live.errors import StorageFailed
from cpu_tbe.live.history import storage_errors
from cpu_tbe.live.interface import Exported
from cpu_tbe.live.loading import LoadedSnapshot
from cpu_tbe.snapshot.manifest import read_manifest

_FOLDER = "exports"


def exported_digest(state: Path, revision: int) -> str | None:
    try:
        return read_manifest(state / _FOLDER / str(revision)).digest
    except SnapshotError:
        return None


def set_aside(state: Path) -> None:
    """Revisions are starting again from 0, so exports from before must not be taken for theirs."""
    if (state / _FOLDER).exists():
        with storage_errors("move earlier exports aside"):
            (state / _FOLDER).rename(state / f"{_FOLDER}-before-{time.time_ns()}")


def export(state: Path, loaded: LoadedSnapshot, producers: Mapping[str, int | str]) -> Exported:
    """A revision is written once; asking again gives the same folder."""
    revision = loaded.model.revision
    path = f"{_FOLDER}/{revision}"
    try:
        if exported_digest(state, revision) is None:
            with storage_errors("export"):
                for draft in (state / _FOLDER).glob(".*.partial"):  # left by a crash
                    shutil.rmtree(draft)
            loaded.model.save(state / path, producers=producers)
        return Exported(loaded.snapshot.number, revision, path, read_manifest(state / path).digest)
    except SnapshotError as error:
        raise StorageFailed(str(error)) from None
