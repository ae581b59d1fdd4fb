"""Finding snapshots in the folder that a server or a job was given: one snapshot, or numbered ones."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cpu_tbe.errors import SnapshotError
from cpu_tbe.snapshot.folder import MANIFEST
from cpu_tbe.snapshot.manifest import Manifest, numbered_snapshots, read_complete_manifest
from cpu_tbe.system.arrays import MAX_INT64
from cpu_tbe.system.descriptors import OutOfDescriptors, naming_lack_of_descriptors, raise_if_out_of_descriptors


@dataclass(frozen=True)
class Snapshot:
    """A snapshot whose files are all there at their full size. Their checksums are checked as they load."""

    number: int
    folder: Path
    manifest: Manifest

    @classmethod
    def at(cls, number: int, folder: Path) -> "Snapshot":
        manifest = read_complete_manifest(folder)
        return cls(number, folder.resolve(), manifest)  # a link may later point elsewhere


class Root:
    """A model's folder. If it is itself a snapshot, that has the number 1."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def is_snapshot(self) -> bool:
        return os.path.exists(self.path / MANIFEST)

    def folders(self) -> dict[int, Path]:
        """Every snapshot's folder, complete or not, by ascending number."""
        try:
            found = {1: self.path} if self.is_snapshot else numbered_snapshots(self.path)
        except OSError as error:
            raise_if_out_of_descriptors(error)
            return {}
        return {number: folder for number, folder in found.items() if number <= MAX_INT64}

    def complete(self, lowest: int = 0) -> Iterator[Snapshot]:
        """The complete snapshots numbered `lowest` or above, newest first."""
        for number, folder in reversed(self.folders().items()):
            if number >= lowest:
                with contextlib.suppress(SnapshotError), naming_lack_of_descriptors():
                    yield Snapshot.at(number, folder)

    def complete_numbers(self) -> list[int]:
        """Cheap enough for every status request: a manifest is written last, so having one stands for complete."""
        with contextlib.suppress(OutOfDescriptors):
            return [number for number, folder in self.folders().items() if os.path.exists(folder / MANIFEST)]
        return []

    def newest(self, served: int = -1) -> Snapshot:
        """The highest complete snapshot above the one `served`, else the highest folder's, which may raise why not."""
        found = next(self.complete(served + 1), None)
        return found or Snapshot.at(*max(self.folders().items(), default=(1, self.path)))
