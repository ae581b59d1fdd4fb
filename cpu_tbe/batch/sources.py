"""Finding input files, and opening each as plain UTF-8 whatever it was packed or saved as."""

import codecs
import contextlib
import fnmatch
import glob
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import urllib.parse
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from cpu_tbe.batch.rows import BadFile
from cpu_tbe.datafiles.text import open_text
from cpu_tbe.errors import printable, shown
from cpu_tbe.ordering import natural_order

STANDARD_STREAM = "-"
_ARROW_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9](1AY|\x17rE)": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb'\x04"M\x18': "lz4",
}
_READ_ERRORS = (OSError, EOFError, UnicodeError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Source:
    """One input file."""

    name: str  # for messages: printable, and without a URL's credentials
    path: str
    filesystem: Any = None  # Arrow's; None for this machine's
    size: int | None = None  # None for a stream, which can be read only once
    modified: int | None = None

    def open(self) -> Any:
        if self.filesystem is not None:
            return self.filesystem.open_input_file(self.path)
        if self.path == STANDARD_STREAM:
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return open(self.path, "rb")

    def has_changed(self) -> bool:
        """Whether a file of this machine was written since it was found."""
        if self.filesystem is not None or self.size is None or not os.path.exists(self.path):
            return False
        status = os.stat(self.path)
        return (status.st_size, status.st_mtime_ns) != (self.size, self.modified)


def is_url(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location))


def local_path(location: str) -> str:
    """A file:// URL as a path; anything else as it is."""
    if not location.startswith("file://"):
        return location
    from urllib.request import url2pathname

    return url2pathname(location.removeprefix("file://").removeprefix("localhost"))


def _is_data(relative: str) -> bool:
    """Spark and Hadoop leave _SUCCESS and .crc files beside the data."""
    return not any(part.startswith((".", "_")) for part in Path(relative).parts)


def _is_asked_for(match: str, pattern: str) -> bool:
    """A wildcard alone does not reach into _temporary or _delta_log, whose files would repeat rows."""
    spelled = [part for part in Path(pattern).parts if not _is_data(part)]
    return all(_is_data(part) or any(fnmatch.fnmatchcase(part, own) for own in spelled) for part in Path(match).parts)


def _local(path: str) -> Source:
    status = os.stat(path)
    size = status.st_size if os.path.isfile(path) else None
    return Source(printable(path), os.path.abspath(path), None, size, status.st_mtime_ns)


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    for name in filter(_is_data, os.listdir(path)):
        yield from _files_under(os.path.join(path, name))


def _find_local(location: str) -> list[Source]:
    if os.path.exists(location):
        found = set(_files_under(location))
    elif glob.has_magic(location):
        folders = "**" in location  # which has already descended
        matches = [p for p in glob.glob(location, recursive=True) if not (folders and os.path.isdir(p))]
        found = {file for path in matches if _is_asked_for(path, location) for file in _files_under(path)}
    else:
        raise BadFile(f"there is no file or folder {printable(location)}")
    return [_local(path) for path in sorted(found, key=natural_order)]


def _matches(path: str, pattern: str) -> bool:
    parts, patterns = path.split("/"), pattern.split("/")
    if "**" in patterns:
        return fnmatch.fnmatchcase(path, pattern.replace("**/", "*"))
    return len(parts) >= len(patterns) and all(map(fnmatch.fnmatchcase, parts, patterns))


def _find_remote(url: str) -> list[Source]:
    from pyarrow import fs

    scheme = url.partition("://")[0]
    try:
        filesystem, path = fs.FileSystem.from_uri(url)
        folder = path[: path.index("*")].rpartition("/")[0] if "*" in path else path
        found = [filesystem.get_file_info(folder)]
        if found[0].type == fs.FileType.Directory:
            listed = filesystem.get_file_info(fs.FileSelector(folder, recursive=True))
            found = [
                i for i in listed if _is_data(i.path[len(folder) :]) and (folder == path or _matches(i.path, path))
            ]
    except (*_READ_ERRORS, ValueError) as error:
        reason = str(error).replace(url, _without_secrets(url))
        raise BadFile(f"cannot open {_without_secrets(url)}: {printable(reason)}") from None
    files = sorted((info for info in found if info.is_file), key=lambda info: natural_order(info.path))
    return [Source(printable(f"{scheme}://{i.path}"), i.path, filesystem, i.size, i.mtime_ns) for i in files]


def _without_secrets(location: str) -> str:
    if is_url(location):
        scheme, _, rest = location.partition("://")
        location = f"{scheme}://{urllib.parse.unquote(rest.rpartition('@')[2].partition('?')[0])}"
    return printable(location)


def find_sources(location: str) -> list[Source]:
    """The files that a path, a folder, a glob, a URL or "-" stands for, in the order of their names."""
    if location == STANDARD_STREAM:
        return [Source("standard input", STANDARD_STREAM)]
    location = local_path(location)
    sources = _find_remote(location) if is_url(location) else _find_local(location)
    if not sources:
        raise BadFile(f"there is no file in or matching {_without_secrets(location)}")
    return sources


class Stream(io.RawIOBase):
    """Bytes that can be looked at before they are read. A read is short only at the end."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._ahead = read, b""
        self.taken = 0  # from `read`

    @property
    def used(self) -> float:
        return 1 - len(self._ahead) / max(1, self.taken)

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        parts, have = [self._ahead], len(self._ahead)
        while have < size and (more := self._read(size - have)):
            parts.append(more)
            have, self.taken = have + len(more), self.taken + len(more)
        self._ahead = b"".join(parts)
        return self._ahead[:size]

    def skip(self, size: int) -> None:
        """Pass over bytes that have been looked at."""
        self._ahead = self._ahead[size:]

    def read(self, size: int = -1, /) -> bytes:
        data = self.peek(size)
        self.skip(size)
        return data


class OpenFile:
    """A source, decompressed."""

    def __init__(self, source: Source, cleanup: contextlib.ExitStack) -> None:
        self.source, self._cleanup = source, cleanup
        self._file = cleanup.enter_context(source.open())
        self._stored = self.stream = Stream(self._file.read)
        self._member: Stream | None = None  # of a zip
        self._member_size = 0
        magic = self.stream.peek(8)
        if codec := next((codec for start, codec in _ARROW_CODECS.items() if re.match(start, magic)), None):
            self.stream = Stream(pa.CompressedInputStream(pa.PythonFile(self._stored, "r"), codec).read)
        elif magic.startswith(b"\xfd7zXZ"):
            self.stream = Stream(lzma.LZMAFile(self._stored).read)  # type: ignore[arg-type]  # noqa: SIM115
        elif magic.startswith(b"PK\x03\x04"):
            self.stream = self._member = Stream(self._only_member().read)

    def _only_member(self) -> Any:
        try:
            return self._cleanup.enter_context(self._open_member(zipfile.ZipFile(self.seekable())))
        except RuntimeError as error:  # a password, or a method or a version that Python lacks
            raise BadFile(f"cannot unpack {self.source.name}: {shown(str(error), 200)}") from None

    def _open_member(self, archive: zipfile.ZipFile) -> Any:
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise BadFile(f"{self.source.name} is a spreadsheet workbook; save its sheet as CSV")
        members = [m for m in archive.infolist() if not m.is_dir() and _is_data(m.filename)]
        if len(members) != 1:
            raise BadFile(f"{self.source.name} is a zip of {len(members)} files; unpack it and name the folder")
        self._member_size = members[0].file_size
        return archive.open(members[0])

    @property
    def share(self) -> float:
        """How much has been read, and not only looked at."""
        stream, size = (self._member, self._member_size) if self._member else (self._stored, self.source.size)
        return min(1.0, stream.taken / size * self.stream.used) if size else 0.0

    def seekable(self) -> Any:
        """The whole content, from a temporary copy if it is packed or a stream."""
        if self.stream is self._stored and self.source.size is not None:
            return self._file
        copy = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self.stream, copy, 1 << 20)
        return copy

    def as_text(self, encoding: str | None) -> None:
        """From here on `stream` is UTF-8 without a byte order mark."""
        text = open_text(self.stream, encoding, newline="\n")
        if text.encoding in ("utf-8", "utf-8-sig"):
            text.detach()  # decoding and encoding again would only take time
        else:
            self.stream = Stream(lambda size: text.read(size).encode(errors="surrogateescape"))
        while self.stream.peek(3) == codecs.BOM_UTF8:
            self.stream.skip(3)
        if re.match(rb"[^\n]*\n?\0", self.stream.peek(256)):
            raise BadFile(f"{self.source.name} is not CSV, TSV, JSON Lines or Parquet; if it is text, give --encoding")


@contextlib.contextmanager
def opened(source: Source) -> Iterator[OpenFile]:
    """Whatever goes wrong with reading the file, inside the block too, is a `BadFile` that names it."""
    try:
        with contextlib.ExitStack() as cleanup:
            yield OpenFile(source, cleanup)
    except _READ_ERRORS as error:
        advice = "; it is not CSV, TSV, JSON Lines or Parquet, or needs --encoding" * isinstance(error, UnicodeError)
        raise BadFile(f"cannot read {source.name}: {printable(str(error))}{advice}") from None
