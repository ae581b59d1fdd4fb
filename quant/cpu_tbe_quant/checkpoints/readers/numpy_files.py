"""NumPy's .npy and .npz files. Arrays of objects are listed, but never unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from cpu_tbe.errors import shown
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor, read_rows
from cpu_tbe_quant.errors import CheckpointError

_DAMAGE = (ValueError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def open_npy(path: Path) -> StoredTensor:
    """The one array, named after the file."""
    return _open_array(path, path.stem, lambda: path.open("rb"), path.stat().st_size)


def open_npz(path: Path) -> list[StoredTensor]:
    """No arrays if it is some other zip file."""
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {info.filename: info.file_size for info in archive.infolist() if info.filename.endswith(".npy")}
    except _DAMAGE as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
    return [_open_array(path, name[:-4], partial(_open_member, path, name), size) for name, size in sizes.items()]


def _open_member(path: Path, name: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # its file stays open until the member is closed
        return archive.open(name)


def _open_array(path: Path, key: str, open_file: Callable[[], IO[bytes]], size: int) -> StoredTensor:
    npy = np.lib.format
    try:
        with open_file() as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            (shape, by_columns, dtype), offset = read_header(file), file.tell()
    except _DAMAGE as error:
        raise CheckpointError(f"cannot read {path}: tensor {shown(key, 200)} has a damaged header: {error}") from None
    nbytes = math.prod(shape) * dtype.itemsize
    if (lacking := offset + nbytes - size) > 0 and not dtype.hasobject:
        raise CheckpointError(f"cannot read {path}: it is cut short: tensor {shown(key, 200)} lacks {lacking:,} bytes")

    def read() -> Iterator[Array]:
        if by_columns:  # no row is complete before the last column, so it is read whole
            yield np.concatenate(list(read_rows(open_file, offset, key, dtype, shape[::-1]))).T
        else:
            yield from read_rows(open_file, offset, key, dtype, shape)

    return StoredTensor(key, dtype.name, shape, nbytes, read)
