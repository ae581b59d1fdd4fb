"""A checkpoint, whatever its file type: named tensors that are read a block of rows at a time."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import IO

import numpy as np

from cpu_tbe.arrays import Array, Floats, from_bfloat16
from cpu_tbe.errors import shown, unknown
from cpu_tbe.ordering import natural_order
from cpu_tbe.quant.errors import CheckpointError
from cpu_tbe.table import row_blocks

FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
_WRAPPER = re.compile(r"\A(?:(?:module|_orig_mod|_dmp_wrapped_module)\.)+")  # DataParallel, torch.compile, TorchRec


@dataclass(frozen=True)
class StoredTensor:
    key: str
    dtype: str  # NumPy's name, or "bfloat16", which `read` gives as uint16
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Iterable[Array]]  # runs of whole rows, in order
    packed_as: str | None = None  # the row format, where the checkpoint itself says

    def blocks(self) -> Iterator[Array]:
        """A few megabytes of rows at a time."""
        for run in self.read():
            for rows in row_blocks(len(run), max(1, math.prod(self.shape[1:]))):
                yield from_bfloat16(run[rows]) if self.dtype == "bfloat16" else run[rows]

    def floats(self, ndim: int) -> Floats:
        """All of a small tensor, checked to be finite."""
        if self.dtype not in FLOAT_TYPES or len(self.shape) != ndim or not self.nbytes:
            raise CheckpointError(
                f"{self} must hold floating-point numbers, in {ndim} {'axes' if ndim > 1 else 'axis'}"
            )
        with np.errstate(over="ignore"):
            values: Floats = np.concatenate(list(self.blocks()), dtype=np.float32)
        if not np.isfinite(values).all():
            at = np.argwhere(~np.isfinite(values))[0].tolist()
            raise CheckpointError(f"{self} holds {values[tuple(at)]} at {at}; weights must be finite")
        return values

    def __str__(self) -> str:
        return f"tensor {shown(self.key, 200)} ({self.dtype} {list(self.shape)})"


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, StoredTensor]
    left_out: dict[str, str] = field(default_factory=dict)  # key -> why

    @classmethod
    def of(cls, tensors: Iterable[StoredTensor], left_out: dict[str, str] | None = None) -> "Checkpoint":
        """Keys lose their wrappers' prefixes, and are sorted with numbers in numeric order."""
        found: dict[str, StoredTensor] = {}
        for tensor in tensors:
            key = _WRAPPER.sub("", tensor.key)
            if key in found:
                raise CheckpointError(f"the checkpoint holds tensor {shown(key, 200)} twice")
            found[key] = replace(tensor, key=key)
        return cls({key: found[key] for key in sorted(found, key=natural_order)}, left_out or {})

    def select(self, patterns: Sequence[str]) -> "Checkpoint":
        """Only the tensors whose keys, with or without `.weight`, match a name or a glob. No pattern keeps all."""
        chosen: set[str] = set()
        for pattern in (_WRAPPER.sub("", pattern) for pattern in patterns):
            own = {key for key in self.tensors if matches(key, pattern) or matches(key, f"{pattern}.weight")}
            if not own:
                raise unknown("tensor", pattern, self.tensors)
            chosen |= own | {key + part for key in own for part in ("_qscale", "_qbias")}
        dropped = {key: "not selected" for key in self.tensors if patterns and key not in chosen}
        return Checkpoint({k: t for k, t in self.tensors.items() if k not in dropped}, self.left_out | dropped)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def read_rows(
    open_file: Callable[[], AbstractContextManager[IO[bytes]]],
    offset: int,
    key: str,
    dtype: np.dtype[np.generic],
    shape: tuple[int, ...],
) -> Iterator[Array]:
    """Blocks of a row-major tensor. They are read, not mapped, as mapped pages would stay resident."""
    width = math.prod(shape[1:])
    try:
        with open_file() as file:
            file.seek(offset)
            for rows in row_blocks(shape[0], max(1, width)):
                count = rows.stop - rows.start
                data = file.read(count * width * dtype.itemsize)
                if len(data) < count * width * dtype.itemsize:
                    raise EOFError("the file is cut short")
                yield np.frombuffer(data, dtype).reshape(count, *shape[1:])
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CheckpointError(f"cannot read tensor {shown(key, 200)}: {error}") from None
