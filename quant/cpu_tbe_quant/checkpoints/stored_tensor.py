"""A tensor in a checkpoint, which is read a block of rows at a time."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from cpu_tbe.embedding.codec import row_blocks
from cpu_tbe.errors import shown
from cpu_tbe.system.arrays import Array, Floats, from_bfloat16
from cpu_tbe_quant.errors import CheckpointError

FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
_IN_NUMPY = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


@dataclass(frozen=True)
class StoredTensor:
    key: str
    dtype: str  # NumPy's name, or "bfloat16", which `read` gives as uint16
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Iterable[Array]]  # runs of whole rows, in order
    packed_as: str | None = None  # the row format, where the checkpoint itself says
    saved_as: str = ""  # its whole key in the file, with any wrappers and outer entries
    position: int = 0  # in the model's state, where the file keeps that order
    is_outside: bool = False  # it was selected in place of the model's state
    parts: tuple["StoredTensor", ...] = ()  # that it is computed from
    take: Callable[[Array], Array] | None = None  # some rows, by number, where the file allows that

    def blocks(self) -> Iterator[Array]:
        """A few megabytes of rows at a time."""
        for run in map(np.atleast_1d, self.read()):
            for rows in row_blocks(len(run), max(1, math.prod(self.shape[1:]))):
                yield from_bfloat16(run[rows]) if self.dtype == "bfloat16" else run[rows]

    def rows(self, numbers: Array) -> Array:
        if self.take:
            return from_bfloat16(self.take(numbers)) if self.dtype == "bfloat16" else self.take(numbers)
        (wanted, order), parts, start = np.unique(numbers, return_inverse=True), [], 0
        for block in self.blocks():
            parts.append(block[wanted[(wanted >= start) & (wanted < start + len(block))] - start])
            start += len(block)
        return np.concatenate(parts)[order]

    def as_matrix(self) -> "StoredTensor":
        """With all its axes after the first as one."""
        if len(self.shape) in (0, 2):
            return self
        shape = (self.shape[0], math.prod(self.shape[1:]))
        return replace(self, shape=shape, read=lambda: (run.reshape(len(run), shape[1]) for run in self.read()))

    def values(self) -> Array:
        """All of a small tensor, which may be a scalar."""
        return np.concatenate(list(self.blocks())).reshape(self.shape)

    def floats(self, ndim: int) -> Floats:
        """All of a small tensor, checked to be finite."""
        if self.dtype not in FLOAT_TYPES or len(self.shape) != ndim or not self.nbytes:
            axes = "axes" if ndim > 1 else "axis"
            raise CheckpointError(f"{self} must hold floating-point numbers, in {ndim} {axes}")
        with np.errstate(over="ignore"):
            values: Floats = np.concatenate(list(self.blocks()), dtype=np.float32)
        if not np.isfinite(values).all():
            at = np.argwhere(~np.isfinite(values))[0].tolist()
            raise CheckpointError(f"{self} holds {values[tuple(at)]} at {at}; weights must be finite")
        return values

    def __str__(self) -> str:
        return f"tensor {shown(self.key, 200)} ({self.dtype} {list(self.shape)})"


def item_type(dtype: str) -> np.dtype[np.generic]:
    """What `read` gives. A type that NumPy lacks, such as a float of 8 bits, comes as its bits."""
    return np.dtype(dtype if _IN_NUMPY.fullmatch(dtype) else "uint16" if dtype == "bfloat16" else "uint8")


def read_rows(
    open_file: Callable[[], IO[bytes]], offset: int, key: str, dtype: np.dtype[np.generic], shape: tuple[int, ...]
) -> Iterator[Array]:
    """Blocks of a row-major tensor. They are read, not mapped, as mapped pages would stay resident."""
    width = math.prod(shape[1:])
    try:
        with open_file() as file:
            file.seek(offset)
            for rows in row_blocks(shape[0] if shape else 1, max(1, width)):
                count = rows.stop - rows.start
                data = file.read(count * width * dtype.itemsize)
                if len(data) < count * width * dtype.itemsize:
                    raise EOFError("the file is cut short")
                yield np.frombuffer(data, dtype).reshape(count, *shape[1:])
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CheckpointError(f"cannot read tensor {shown(key, 200)}: {error}") from None
