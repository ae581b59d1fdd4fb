"""An input file, opened as plain UTF-8 whatever it was packed or saved as."""

import codecs
import contextlib
import functools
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
from typing import IO, cast

import pyarrow as pa

from cpu_tbe.datafiles.rows import BadFile
from cpu_tbe.datafiles.text import open_text
from cpu_tbe.errors import printable, shown

STANDARD_STREAM = "-"
_ARROW_CODECS = {
    rb"\x1f\x8b|x\x9c": "gzip",  # or zlib, as in Hadoop's .deflate
    rb"BZh[1-9](1AY|\x17rE)": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb'\x04"M\x18': "lz4",
}
_SKIPPABLE_FRAME = rb"(?s)[P-_]\*M\x18(....)"  # of zstd or lz4, with its length
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
READ_ERRORS = (OSError, EOFError, UnicodeError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Source:
    """One input file."""

    name: str  # for messages: printable, and without a URL's credentials
    path: str
    filesystem: "pa.fs.FileSystem | None" = None  # None for this machine's
    size: int | None = None  # None for a stream, which can be read only once
    modified: int | None = None

    @functools.cached_property
    def folders(self) -> list[str]:
        """The folders above the file, outermost first: those of its real path, then those of the path as given."""
        if self.size is None:
            return []
        paths = [self.path] if self.filesystem is not None else [os.path.realpath(self.path), self.path]
        return [folder.as_posix() for path in paths for folder in reversed(Path(path).parents) if folder.name]

    def open(self) -> IO[bytes]:
        if self.filesystem is not None:
            return cast(IO[bytes], self.filesystem.open_input_file(self.path))
        if self.path == STANDARD_STREAM:
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return open(self.path, "rb")

    def has_changed(self) -> bool:
        """Whether a file of this machine was written since it was found."""
        if self.filesystem is not None or self.size is None or not os.path.exists(self.path):
            return False
        status = os.stat(self.path)
        return (status.st_size, status.st_mtime_ns) != (self.size, self.modified)


def is_visible(relative: str) -> bool:
    """Spark and Hadoop leave _SUCCESS and .crc files beside the data. A folder such as _day=1 is a partition."""
    return not any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in Path(relative).parts)


class Peekable(io.RawIOBase):
    """Bytes that can be looked at before they are read. A read is short only at the end."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._ahead = read, b""
        self.taken = 0  # from `read`

    @property
    def fraction_consumed(self) -> float:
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


class _XzReader:
    """`lzma.LZMAFile` takes a damaged second stream for the end of the file."""

    def __init__(self, packed: Peekable) -> None:
        self._packed, self._stream = packed, lzma.LZMADecompressor()

    def read(self, size: int) -> bytes:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(b"\0")  # padding
                while not data and (more := self._packed.read(1 << 16)):
                    data = more.lstrip(b"\0")
                if not data:
                    return b""
                self._stream = lzma.LZMADecompressor()
            elif self._stream.needs_input and not (data := self._packed.read(1 << 16)):
                raise EOFError("it is cut short")
            if content := self._stream.decompress(data, size):
                return content


class OpenFile:
    """A source, decompressed."""

    def __init__(self, source: Source, cleanup: contextlib.ExitStack) -> None:
        self.source, self._cleanup = source, cleanup
        self._file = cleanup.enter_context(source.open())
        self._stored = self.stream = Peekable(self._file.read)
        self._member: Peekable | None = None  # of a zip
        self._member_info = zipfile.ZipInfo("")
        while frame := re.match(_SKIPPABLE_FRAME, magic := self.stream.peek(8)):
            self.stream.read(8 + int.from_bytes(frame[1], "little"))
        if codec := next((codec for start, codec in _ARROW_CODECS.items() if re.match(start, magic)), None):
            self.stream = Peekable(pa.CompressedInputStream(pa.PythonFile(self._stored, "r"), codec).read)
        elif magic.startswith(b"\xfd7zXZ"):
            self.stream = Peekable(_XzReader(self._stored).read)
        elif magic.startswith(b"PK\x03\x04"):
            try:
                self.stream = self._member = Peekable(self._only_member(zipfile.ZipFile(self.seekable())).read)
            except RuntimeError as error:  # a password, or a method or a version that Python lacks
                raise BadFile(f"cannot unpack {source.name}: {shown(str(error), 200)}") from None

    def _only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise BadFile(f"{self.source.name} is a spreadsheet workbook; save its sheet as CSV")
        members = [m for m in archive.infolist() if not m.is_dir() and is_visible(m.filename)]
        if len(members) != 1 or any("_delta_log/" in name or ".hoodie/" in name for name in archive.namelist()):
            count = len(members) if len(members) != 1 else len(archive.namelist())
            raise BadFile(f"{self.source.name} is a zip of {count} files; unpack it and name the folder")
        self._member_info = members[0]
        return self._cleanup.enter_context(archive.open(members[0]))

    @property
    def partition(self) -> dict[str, str | None]:
        """{column: value} from folders such as land=DE, as Hive, Spark and Arrow name them."""
        folders = [*map(os.path.basename, self.source.folders), *self._member_info.filename.split("/")[:-1]]
        decode = functools.partial(urllib.parse.unquote, errors="surrogateescape")
        pairs = (map(decode, folder.split("=", 1)) for folder in folders if "=" in folder)
        return {name: None if value == _NULL_PARTITION else value for name, value in pairs}

    @property
    def fraction_read(self) -> float:
        """How much has been read, and not only looked at."""
        stream, size = (self._member, self._member_info.file_size) if self._member else (self._stored, self.source.size)
        return min(1.0, stream.taken / size * self.stream.fraction_consumed) if size else 0.0

    def seekable(self) -> IO[bytes]:
        """The whole content, from a temporary copy if it is packed or a stream."""
        if self.stream is self._stored and self.source.size is not None:
            return self._file
        copy = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        try:
            shutil.copyfileobj(self.stream, copy, 1 << 20)
        except OSError as error:
            raise OSError(f"{error}, while copying it to {tempfile.gettempdir()}") from None
        return copy

    def as_text(self, encoding: str | None) -> None:
        """From here on `stream` is UTF-8 without a byte order mark."""
        text = open_text(cast(io.BufferedReader, self.stream), encoding, newline="\n")
        if text.encoding in ("utf-8", "utf-8-sig"):
            text.detach()  # decoding and encoding again would only take time
        else:
            self.stream = Peekable(lambda size: text.read(size).encode(errors="surrogateescape"))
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
    except READ_ERRORS as error:
        advice = "; it is not CSV, TSV, JSON Lines or Parquet, or needs --encoding" * isinstance(error, UnicodeError)
        raise BadFile(f"cannot read {source.name}: {printable(str(error))}{advice}") from None
