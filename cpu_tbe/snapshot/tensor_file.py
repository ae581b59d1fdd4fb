"""Safetensors files, read in place and written as a stream.

The safetensors library tells no offsets, aligns no tensor and writes only from memory, and we need all three.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.system.arrays import CACHE_LINE, Array, Bytes

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_MAX_AXES = 8
_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_PADDING = "__padding__/"  # the format allows no gaps, so alignment takes tensors of its own

_NUMPY = {"F64": "f8", "F32": "f4", "F16": "f2", "BOOL": "?", "C64": "c8"}
_NUMPY |= {f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}
_CODES = {np.dtype(dtype): code for code, dtype in _NUMPY.items()}
_NUMPY |= {"BF16": "u2", "F8_E4M3": "u1", "F8_E5M2": "u1", "F8_E8M0": "u1"}  # NumPy sees only their bits


class TensorInfo(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # from the end of the header


@dataclass(frozen=True)
class Header:
    entries: dict[str, TensorInfo]
    metadata: dict[str, str]
    size: int

    def tensor(self, file: Bytes, name: str) -> Array:
        """A view into the file's bytes. It is aligned only if the writer took care."""
        entry = self.entries[name]
        start, stop = entry.data_offsets
        return file[self.size + start : self.size + stop].view(_NUMPY[entry.dtype]).reshape(entry.shape)


def read_header(file: Bytes) -> Header:
    """Parse and check the header of a whole file's bytes. Raises InvalidInput with the cause."""
    length = _LENGTH.unpack(file[: _LENGTH.size].tobytes())[0] if len(file) >= _LENGTH.size else 0
    if not 2 <= length <= MAX_HEADER_BYTES or file[_LENGTH.size : _LENGTH.size + 1].tobytes() != b"{":
        raise InvalidInput("it is not a safetensors file")
    size = _LENGTH.size + length
    if size > len(file):
        raise InvalidInput(f"it is cut short: its header needs {size:,} bytes, but it has {len(file):,}")
    try:
        raw = msgspec.json.decode(file[_LENGTH.size : size].tobytes(), type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(raw.pop(_METADATA, b"null"), type=dict[str, str] | None) or {}
        entries = {name: msgspec.json.decode(entry, type=TensorInfo) for name, entry in raw.items()}
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"its safetensors header is malformed: {error}") from None
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        end = _check_entry(name, entry, end, len(file) - size)
    if size + end != len(file):
        raise InvalidInput(f"it has {len(file) - size - end:,} bytes after its last tensor")
    return Header({name: entry for name, entry in entries.items() if not name.startswith(_PADDING)}, metadata, size)


def read_tensors(file: Bytes) -> dict[str, Array]:
    """Every tensor, as a view of the file's bytes."""
    header = read_header(file)
    return {name: header.tensor(file, name) for name in header.entries}


def _check_entry(name: str, entry: TensorInfo, expected_start: int, available: int) -> int:
    start, stop = entry.data_offsets
    if entry.dtype not in _NUMPY:
        raise InvalidInput(f"tensor {shown(name, 200)} has the unsupported type {shown(entry.dtype)}")
    itemsize = np.dtype(_NUMPY[entry.dtype]).itemsize
    plausible = len(entry.shape) <= _MAX_AXES and min(entry.shape, default=0) >= 0
    plausible = plausible and math.prod(filter(None, entry.shape)) * itemsize < 2**62  # NumPy's limit, even if empty
    if not plausible or start != expected_start or stop - start != math.prod(entry.shape) * itemsize:
        raise InvalidInput(f"tensor {shown(name, 200)} has a shape that does not fit its place in the file")
    if stop > available:
        raise InvalidInput(f"it is cut short: tensor {shown(name, 200)} lacks {stop - available:,} bytes")
    return stop


@dataclass(frozen=True)
class Tensor:
    """A tensor to write. Its `blocks` may be produced lazily, and together are its contents in order."""

    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    blocks: Iterable[Array]

    @classmethod
    def of(cls, name: str, array: Array) -> "Tensor":
        return cls(name, array.dtype, array.shape, [array])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def file_chunks(tensors: Sequence[Tensor], metadata: Mapping[str, str] | None = None) -> Iterator[bytes | memoryview]:
    """The bytes of a file in which every tensor starts on a cache line."""
    entries: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    gaps, end = [], 0
    for number, tensor in enumerate(tensors):
        gaps.append(gap := -end % CACHE_LINE)
        if gap:
            entries[f"{_PADDING}{number}"] = TensorInfo("U8", (gap,), (end, end + gap))
        entries[tensor.name] = TensorInfo(_CODES[tensor.dtype], tensor.shape, (end + gap, end + gap + tensor.nbytes))
        end += gap + tensor.nbytes
    header = msgspec.json.encode(entries)
    header += b" " * (-(_LENGTH.size + len(header)) % CACHE_LINE)
    yield _LENGTH.pack(len(header)) + header
    for tensor, gap in zip(tensors, gaps, strict=True):
        yield bytes(gap)
        written = 0
        for block in tensor.blocks:
            written += block.nbytes
            yield np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
        if written != tensor.nbytes:
            raise ValueError(f"tensor {tensor.name!r} should have {tensor.nbytes} bytes, but its blocks had {written}")
