"""Files of checksummed records, each a change and the revision that it makes. docs/formats.md gives the bytes."""

import contextlib
import errno
import fcntl
import math
import os
import secrets
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec
import numpy as np
import xxhash

from cpu_tbe.embedding.change import Change, Placement, TableChange
from cpu_tbe.errors import Error
from cpu_tbe.snapshot.delta import key_parts, keys_from_parts
from cpu_tbe.system.arrays import Array, Bytes
from cpu_tbe.system.background import when_idle

FORMAT_VERSION = 3
DRAFT_SUFFIX = ".partial"
_FILE_MAGIC, _RECORD_MAGIC = b"CPUTBLOG", b"TBER"
_FILE = struct.Struct("<8sII")  # magic, version, salt
_RECORD = struct.Struct("<4sIQQQ")  # magic, description bytes, row bytes, where its group starts, content checksum
_CHECKSUM = struct.Struct("<Q")  # follows a file's header, and a record's
_FILE_BYTES, _RECORD_BYTES = _FILE.size + _CHECKSUM.size, _RECORD.size + _CHECKSUM.size
_MAX_BUFFERS = 1024  # IOV_MAX
_SYNC_EVERY = 16 << 20  # so that a long file's last sync does not hold up the log's
_SEARCH_BYTES = 1 << 20


class LogError(Error):
    """A log file that is damaged or too new."""

    code = "bad_log"


class RecordInfo(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What a record is, and how the model stands once it is applied."""

    kind: Literal["update", "rollback", "merged", "checkpoint"]
    revision: int
    updates: int = 0  # how many are in effect on top of the snapshot
    digest: str | None = None  # of the snapshot that the weights are known to equal
    position: str | None = None  # in the stream that the server follows
    time: float | None = None  # of the last update
    producer: str | None = None
    sequence: int = 0
    content_hash: str = msgspec.field(default="", name="content")  # of the request, by which a retry is recognised
    target: int = 0  # the revision that a roll-back returns to
    stale_vectors: tuple[str, ...] | None = None  # tables; None for a model without item vectors, or if not known


_NO_CHANGE = Change({})


class Record(NamedTuple):
    info: RecordInfo
    change: Change = _NO_CHANGE  # with int64 ids and contiguous packed rows
    state: bytes = b"null"  # a checkpoint's JSON, or a catalogue's
    items: memoryview = memoryview(b"")  # a change to a catalogue

    @property
    def format_version(self) -> int:
        return 3 if self.items else self.change.format_version

    @property
    def size(self) -> int:
        return sum(map(len, _encode(self, 0, 0)))


class _Description(msgspec.Struct, rename={"info": "entry"}, omit_defaults=True):
    info: RecordInfo
    tables: list[tuple[str, str, int, int, int]]  # name, format, dim, rows, bytes a row
    state: msgspec.Raw
    tensors: tuple[tuple[str, Literal["int64", "uint8", "float32"], tuple[int, ...]], ...] = ()  # since version 2
    head: tuple[tuple[str, tuple[int, ...]], ...] = ()  # likewise: the name and shape of each float32 weight
    items: int = 0  # since version 3: how many bytes they take


class RecordLocation(msgspec.Struct, frozen=True, gc=False):
    info: RecordInfo
    file: "LogFile"
    offset: int
    size: int

    def read(self) -> Record:
        return self.file.read(self)


_decode = msgspec.json.Decoder(_Description).decode


def _with_checksum(header: bytes, salt: int) -> bytes:
    return header + _CHECKSUM.pack(xxhash.xxh3_64_intdigest(header, salt))


def _encode(record: Record, salt: int, group: int) -> list[memoryview]:
    tables, arrays, named = [], [], dict[str, Array]()
    for name, rows in record.change.tables.items():
        tables.append((name, rows.format or "", rows.dim or 0, len(rows.ids), rows.rows.shape[1]))
        arrays += [rows.ids, rows.rows[: len(rows.ids)]]
        if rows.placement:
            by_key = {"packed": rows.rows[len(rows.ids) :], **key_parts(rows), **rows.placement._asdict()}
            named |= {f"{name}/{part}": array for part, array in by_key.items()}
    tensors: Any = tuple((name, array.dtype.name, array.shape) for name, array in named.items())
    head = tuple((name, array.shape) for name, array in record.change.head.items())
    items = np.frombuffer(record.items, np.uint8)
    text = msgspec.json.encode(_Description(record.info, tables, msgspec.Raw(record.state), tensors, head, len(items)))
    parts = [memoryview(text + b" " * (-len(text) % 8))]
    for array in (*arrays, *named.values(), *record.change.head.values(), items):
        parts += [array.reshape(-1).view(np.uint8).data, memoryview(bytes(-array.nbytes % 8))]
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    header = _RECORD.pack(_RECORD_MAGIC, len(parts[0]), sum(map(len, parts[1:])), group, digest.intdigest())
    return [memoryview(_with_checksum(header, salt)), *filter(len, parts)]


def _parse(content: Bytes, at: int) -> Record:
    """`at` is where the description ends."""
    description, tables = _decode(content[:at].data), {}
    for table, format, dim, count, width in description.tables:
        if count < 0 or width < 1 or at + count * (8 + width) > len(content):
            raise ValueError("its rows do not fit in it")
        ids, at = content[at : at + 8 * count].view(np.int64), at + 8 * count
        tables[table] = TableChange(ids, content[at : at + count * width].reshape(count, width), format, dim)
        at += count * width + -(count * width) % 8

    def next_tensor(dtype: str, shape: tuple[int, ...]) -> Array:
        nonlocal at
        start, size = at, math.prod(shape) * np.dtype(dtype).itemsize
        at += size + -size % 8
        return content[start : start + size].view(dtype).reshape(shape)

    named: dict[str, dict[str, Array]] = {}
    for name, dtype, shape in description.tensors:
        table, _, part = name.rpartition("/")
        named.setdefault(table, {})[part] = next_tensor(dtype, shape)
    head = {name: next_tensor("float32", shape) for name, shape in description.head}
    for table, parts in named.items():
        tables[table] = _with_keys(tables[table], parts)
    items = next_tensor("uint8", (description.items,)).data
    return Record(description.info, Change(tables, head=head), bytes(description.state), items)


def _with_keys(change: TableChange, parts: dict[str, Array]) -> TableChange:
    keys, deleted = (keys_from_parts(parts, name, "a table") for name in ("keys", "delete"))
    placement, packed = Placement(*(parts[name] for name in Placement._fields)), parts["packed"]
    if keys is None or not len(keys) == len(packed) == len(placement.rows) == len(placement.stamps):
        raise ValueError("its keys do not fit its rows")
    rows = np.concatenate([change.rows, packed]) if len(change.ids) else packed
    return change._replace(rows=rows, keys=keys, deleted=deleted, placement=placement)


def write_all(descriptor: int, parts: list[memoryview]) -> None:
    at = 0
    while at < len(parts):
        written = os.writev(descriptor, parts[at : at + _MAX_BUFFERS])
        while at < len(parts) and written >= len(parts[at]):
            written -= len(parts[at])
            at += 1
        if written:
            parts[at] = parts[at][written:]


def _sync(descriptor: int) -> None:
    if hasattr(os, "fdatasync"):
        os.fdatasync(descriptor)
    else:  # macOS, where fsync stops at the drive's cache
        fcntl.fcntl(descriptor, getattr(fcntl, "F_FULLFSYNC"))  # noqa: B009 - absent from other systems' type stubs


class LogFile:
    """One file and the locations of its records. One thread appends; any may read."""

    def __init__(self, path: Path, salt: int, version: int) -> None:
        self.path, self.size, self.version = path, _FILE_BYTES, version
        self.locations: list[RecordLocation] = []
        self._salt = salt  # keeps a caller's rows from ever passing for a record
        self._descriptor: int | None = None
        self._inode = 0

    @classmethod
    def draft(cls, path: Path, records: Iterable[Record] = (), version: int = 1) -> "LogFile":
        """Write and sync a file under another name, for `publish`. It gets a higher version if its records need one."""
        file = cls(path, secrets.randbits(32), version)
        descriptor = os.open(file._draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            file._inode = os.fstat(descriptor).st_ino
            write_all(descriptor, [file._start()])
            synced = 0
            for record in records:
                file._add(when_idle(file._write_group, descriptor, [record]))
                file.version = max(file.version, record.format_version)
                if file.size - synced > _SYNC_EVERY:
                    _sync(descriptor)
                    synced = file.size
            if file.version != version:
                os.lseek(descriptor, 0, os.SEEK_SET)
                write_all(descriptor, [file._start()])
            _sync(descriptor)
        except BaseException:
            with contextlib.suppress(OSError):
                file._draft.unlink()
            raise
        finally:
            os.close(descriptor)
        return file

    def publish(self) -> "LogFile":
        """Rename the draft, so that `path` is replaced whole or not at all. The caller syncs the folder."""
        try:
            os.replace(self._draft, self.path)
        except OSError:
            with contextlib.suppress(OSError):
                self._draft.unlink()
            raise
        return self

    def _start(self) -> memoryview:
        return memoryview(_with_checksum(_FILE.pack(_FILE_MAGIC, self.version, self._salt), 0))

    @property
    def _draft(self) -> Path:
        return self.path.with_name(self.path.name + DRAFT_SUFFIX)

    def is_in_place(self) -> bool:
        """False once the file has been deleted, replaced or cut. Writes to a deleted one succeed, and are lost."""
        size = self.size  # first, as an append may be under way
        try:
            found = os.stat(self.path)
        except FileNotFoundError:
            return False
        return found.st_ino == self._inode and found.st_size >= size

    @classmethod
    def scan(cls, path: Path, may_be_torn: bool = False) -> "LogFile":
        """Check every record. If it `may_be_torn`, a last group that was never synced is left out of `size`."""
        with path.open("rb") as stream:
            header, end = stream.read(_FILE_BYTES), os.fstat(stream.fileno()).st_size
            if len(header) < _FILE_BYTES or header != _with_checksum(_FILE_MAGIC + header[8 : _FILE.size], 0):
                raise LogError(f"{path} is damaged at its start, or is not a cpu-tbe log")
            _, version, salt = _FILE.unpack_from(header)
            if not 1 <= version <= FORMAT_VERSION:
                raise LogError(f"{path} has format version {version}, and this cpu-tbe reads up to {FORMAT_VERSION}")
            file = cls(path, salt, version)
            file._inode = os.fstat(stream.fileno()).st_ino
            while record := file._read_at(stream, file.size, end):
                file._add([RecordLocation(record.info, file, file.size, stream.tell() - file.size)])
            if file.size < end and (not may_be_torn or file._has_later_group(stream)):
                raise LogError(f"{path} is damaged at byte {file.size:,}")
        return file

    def read(self, location: RecordLocation) -> Record:
        with self.path.open("rb") as stream:
            record = self._read_at(stream, location.offset, location.offset + location.size)
        if record is None:
            raise LogError(f"{self.path} is damaged at byte {location.offset:,}")
        return record

    def append(self, records: Sequence[Record]) -> None:
        """Make all of them durable with one sync. On OSError none counts, and a later append may still succeed."""
        try:
            descriptor = self.open_at_end()
            locations = self._write_group(descriptor, records)
            _sync(descriptor)
        except OSError:
            self.close()
            with contextlib.suppress(OSError):  # else the next append tries again
                self.open_at_end()
            raise
        self._add(locations)

    def open_at_end(self) -> int:
        """Cut off whatever follows the last good record, and make sure that the rest is on disk."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                if not self.is_in_place():  # cutting would pad it with zeros
                    raise OSError(errno.ESTALE, f"{self.path.name} was replaced or cut")
                os.ftruncate(self._descriptor, self.size)
                _sync(self._descriptor)
            except OSError:
                self.close()
                raise
        return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):  # all that counts was synced
                os.close(descriptor)

    def forget(self) -> None:
        self.close()
        self.locations = []  # they point back to it

    def _write_group(self, descriptor: int, records: Sequence[Record]) -> list[RecordLocation]:
        parts, locations, offset = [], [], self.size
        for record in records:
            encoded = _encode(record, self._salt, self.size)
            locations.append(RecordLocation(record.info, self, offset, sum(map(len, encoded))))
            parts += encoded
            offset += locations[-1].size
        write_all(descriptor, parts)
        return locations

    def _add(self, locations: list[RecordLocation]) -> None:
        self.locations += locations
        self.size += sum(location.size for location in locations)

    def _header(self, header: bytes) -> tuple[int, ...] | None:
        if len(header) == _RECORD_BYTES and header == _with_checksum(header[: _RECORD.size], self._salt):
            return _RECORD.unpack_from(header)[1:]
        return None

    def _read_at(self, stream: BinaryIO, offset: int, end: int) -> Record | None:
        stream.seek(offset)
        if (header := self._header(stream.read(_RECORD_BYTES))) is None:
            return None
        at, row_bytes, _, checksum = header
        if offset + _RECORD_BYTES + at + row_bytes > end:
            return None
        content = np.frombuffer(stream.read(at + row_bytes), np.uint8)
        if xxhash.xxh3_64(content.data).intdigest() != checksum:
            return None
        try:
            return _parse(content, at)
        except (msgspec.DecodeError, ValueError, KeyError, OverflowError, RecursionError) as error:
            raise LogError(f"{self.path} has a record at byte {offset:,} that cannot be understood: {error}") from None

    def _has_later_group(self, stream: BinaryIO) -> bool:
        """A group is begun only once the one before is synced, so a later one proves that this is no torn write."""
        return any(group > self.size for _, _, group, _ in self._headers_from(stream, self.size))

    def _headers_from(self, stream: BinaryIO, start: int) -> Iterator[tuple[int, ...]]:
        while stream.seek(start) and (block := stream.read(_SEARCH_BYTES + _RECORD_BYTES)):
            at = -1
            while (at := block.find(_RECORD_MAGIC, at + 1)) >= 0:
                if header := self._header(block[at : at + _RECORD_BYTES]):
                    yield header
            start += _SEARCH_BYTES
