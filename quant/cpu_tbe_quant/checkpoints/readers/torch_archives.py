"""The two containers that `torch.save` writes: a pickle, and the storages that hold its tensors' bytes."""

import io
import struct
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.system.arrays import Bytes
from cpu_tbe_quant.checkpoints.readers.pickles import PlaceholderReader
from cpu_tbe_quant.checkpoints.stored_tensor import item_type
from cpu_tbe_quant.errors import CheckpointError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MEMBER_HEADER = struct.Struct("<26xHH")  # then a name and an extra field, of these lengths
_TYPES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_TYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"}
_TYPES |= {"QInt32": "int32", "QInt8": "int8", "QUInt8": "uint8", "QUInt4x2": "uint8", "QUInt2x4": "uint8"}
_TYPES |= {"ComplexDouble": "complex128", "ComplexFloat": "complex64"}
STORAGE_TYPES = {f"{kind}Storage": dtype for kind, dtype in _TYPES.items()}


@dataclass
class Storage:
    data: Bytes
    crc: int = 0  # 0: none was written

    @cached_property
    def is_intact(self) -> bool:
        return not self.crc or zlib.crc32(self.data.data) == self.crc

    def unpacked(self, bits: int) -> "Storage":
        """With a byte for each of its codes of so many bits."""
        made = Storage(((self.data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)).ravel())
        made.is_intact = self.is_intact
        return made


@dataclass(frozen=True)
class Archive:
    content: Any  # made of placeholders
    names: list[str]  # of the classes and functions in it
    storages: dict[str, Storage]


class Members:
    """A zip's members, mapped, and named without the one folder that PyTorch puts them in."""

    def __init__(self, source: Path | bytes) -> None:
        self._source = source if isinstance(source, Path) else io.BytesIO(source)
        self._file = _mapped(source) if isinstance(source, Path) else np.frombuffer(source, np.uint8)
        with zipfile.ZipFile(self._source) as archive:
            self.names = archive.namelist()
            self.infos = {info.filename.partition("/")[2]: info for info in archive.infolist()}

    def storage(self, name: str) -> Storage:
        info = self.infos[name]
        if info.compress_type != zipfile.ZIP_STORED:
            with zipfile.ZipFile(self._source) as archive:
                return Storage(np.frombuffer(archive.read(info), np.uint8))
        lengths = _MEMBER_HEADER.unpack_from(self._file.data, info.header_offset)
        start = info.header_offset + _MEMBER_HEADER.size + sum(lengths)
        return Storage(_aligned(self._file[start : start + info.file_size]), info.CRC)

    def read(self, name: str) -> bytes:
        if not (storage := self.storage(name)).is_intact:
            raise zipfile.BadZipFile(f"the checksum of {name} does not match")
        return storage.data.tobytes()


def read_zip(members: Members) -> Archive:
    reader = PlaceholderReader(io.BytesIO(members.read("data.pkl")))
    content, sizes = reader.load(), _item_sizes(reader)
    storages = {key: members.storage(f"data/{key}") for key in sizes}
    if "byteorder" in members.infos and members.read("byteorder") == b"big":
        swapped = {key: storages[key].data.view(f"u{size}").byteswap() for key, size in sizes.items()}
        storages = {key: Storage(items.view(np.uint8)) for key, items in swapped.items()}
    return Archive(content, reader.names, storages)


def read_legacy(path: Path) -> Archive:
    """The format from before PyTorch 1.6: five pickles, then each storage after its number of items."""
    with path.open("rb") as file:
        if PlaceholderReader(file).load() != _LEGACY_MAGIC:
            raise CheckpointError(
                f"{path} was written by pickle or joblib, not by torch.save; "
                "save its weights with torch.save, numpy.savez or safetensors"
            )
        _version, _machine = PlaceholderReader(file).load(), PlaceholderReader(file).load()
        reader = PlaceholderReader(file)
        content, keys, at = reader.load(), PlaceholderReader(file).load(), file.tell()
    mapped, sizes, storages = _mapped(path), _item_sizes(reader), {}
    for key in keys:
        start = at + 8
        if (at := start + int.from_bytes(mapped[at:start].data, "little") * sizes[key]) > len(mapped):
            raise CheckpointError(f"{path} is cut short: it ends within its tensors, after {len(mapped):,} bytes")
        storages[key] = Storage(_aligned(mapped[start:at]))
    return Archive(content, reader.names, storages)


def _item_sizes(reader: PlaceholderReader) -> dict[str, int]:
    return {key: item_type(STORAGE_TYPES[kind]).itemsize for kind, key in reader.references}


def _mapped(path: Path) -> Bytes:
    return np.memmap(path, np.uint8, "r").view(np.ndarray)


def _aligned(data: Bytes) -> Bytes:
    return data.copy() if data.ctypes.data % 8 else data
