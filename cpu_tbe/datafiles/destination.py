"""Where output goes, and where it must not."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from cpu_tbe.datafiles.folders import is_url, local_path
from cpu_tbe.datafiles.sources import STANDARD_STREAM, Source
from cpu_tbe.datafiles.writing import OutputFormat
from cpu_tbe.errors import InvalidInput, printable


@dataclass(frozen=True)
class Destination:
    path: Path | None  # None for standard output
    format: OutputFormat
    is_stream: bool  # a pipe or a device, which is written as the job goes, and never replaced

    @classmethod
    def of(cls, location: str, kind: str | None, escape_formulas: bool) -> "Destination":
        if location in (STANDARD_STREAM, "/dev/stdout"):
            format = replace(OutputFormat.of("", kind or "csv", escape_formulas), for_terminal=sys.stdout.isatty())
            if format.for_terminal and format.kind == "parquet":
                raise InvalidInput("Parquet is not text; send it to a file or a pipe")
            return cls(None, format, True)
        if is_url(location := local_path(location)):
            raise InvalidInput("output goes to a file of this machine, or to - for a pipe, and not to a URL")
        path = Path(location)
        if path.is_dir():
            raise InvalidInput(f"{printable(location)} is a folder; name the file to write")
        if path.exists() and not path.is_file():
            return cls(path, OutputFormat.of(location, kind or (None if path.suffix else "csv"), escape_formulas), True)
        return cls(path.resolve(), OutputFormat.of(location, kind, escape_formulas), False)

    def refuse_overwrite(self, sources: Sequence[Source], snapshot: Path) -> None:
        """Refuse to write over an input, under whatever name, or into the snapshot."""
        if self.path is not None and self.path.is_relative_to(snapshot):
            raise InvalidInput(f"{printable(str(self.path))} is inside the snapshot, which is never modified")
        output = _regular_file(self.path or sys.stdout)
        for source in sources if output else ():
            path = sys.stdin if source.path == STANDARD_STREAM else Path(source.path)
            if source.filesystem is None and _regular_file(path) == output:
                raise InvalidInput(f"the output would overwrite an input, {source.name}; choose another place")

    @contextlib.contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        with contextlib.nullcontext(sys.stdout.buffer) if self.path is None else self.path.open("wb") as file:
            yield file
            file.flush()


def _regular_file(file: object) -> tuple[int, int] | None:
    """What identifies the file behind a path or a standard stream."""
    try:
        place = file if isinstance(file, Path) else file.fileno()  # type: ignore[attr-defined]
        status = os.stat(place)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if os.path.isfile(place) else None
