"""Reading and writing many equal-sized pieces of a file at once. Every failure is an OSError."""

import contextlib
import ctypes
import errno
import fcntl
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np

from cpu_tbe.backends.ssd import direct_io
from cpu_tbe.codegen.intrinsics import call
from cpu_tbe.codegen.jit import native, readonly, warm
from cpu_tbe.system.arrays import Bytes, Ints, address_of
from cpu_tbe.system.memory import aligned_empty

PAGE = 4096
_BLOCK_SIZES = (512, PAGE)
_BUFFER_BYTES = 8 << 20
_READS_PER_THREAD, _MAX_THREADS = 64, 16


@cache
def _libc_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value or 0


@native(numba.int64, numba.int64, numba.int64, numba.int64, readonly("int64"))
def _transfer(function: int, descriptor: int, memory: int, size: int, offsets: Ints) -> int:
    """Call pread or pwrite for each piece in turn, and return how many were whole."""
    for piece in range(len(offsets)):
        if call(function, (descriptor, memory + piece * size, size, offsets[piece])) != size:
            return piece
    return len(offsets)


@native(numba.int64, numba.int64, readonly("int64"), readonly("int64"))
def _allocate(posix_fallocate: int, descriptor: int, starts: Ints, stops: Ints) -> int:
    for span in range(len(starts)):
        code = np.int32(call(posix_fallocate, (descriptor, starts[span], stops[span] - starts[span])))
        if code:
            return int(code)
    return 0


def _cut_short() -> OSError:
    return OSError(errno.EIO, "the file ends early")


class RowFile:
    """Owns an open file. With `direct`, reads bypass the page cache if the file system allows."""

    def __init__(self, descriptor: int, direct: bool = False) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.block = self._go_direct() if direct and direct_io.available() else 0  # 0: through the page cache
        if not self.block and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        warm(_transfer, _allocate)

    def _go_direct(self) -> int:
        flags = fcntl.fcntl(self.descriptor, fcntl.F_GETFL)
        for block in _BLOCK_SIZES:
            with contextlib.suppress(OSError):
                fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
                direct_io.read_spans(self.descriptor, np.array([0]), np.array([block]), aligned_empty(PAGE, PAGE)[None])
                return block
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags & ~os.O_DIRECT)
        return 0

    def read(self, offsets: Ints, size: int) -> tuple[Bytes, int]:
        """uint8 [pieces, size], and how many bytes were asked of the disk for them."""
        pieces = np.empty((len(offsets), size), np.uint8)
        if self.block:
            step = max(1, _BUFFER_BYTES // (size + 2 * self.block))
            groups = [slice(start, start + step) for start in range(0, len(offsets), step)]
            return pieces, sum(self._read_direct(offsets[group], pieces[group]) for group in groups)
        if (threads := min(len(offsets) // _READS_PER_THREAD, _MAX_THREADS)) <= 1:
            self._read_buffered(offsets, pieces)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._read_buffered, np.array_split(offsets, threads), np.array_split(pieces, threads)))
        return pieces, pieces.size

    def _read_direct(self, offsets: Ints, pieces: Bytes) -> int:
        size, lead = pieces.shape[1], offsets % self.block
        lengths = lead + size + -(lead + size) % self.block
        stride = int(lengths.max())
        buffer = aligned_empty(len(offsets) * stride, PAGE)
        counts = direct_io.read_spans(self.descriptor, offsets - lead, lengths, buffer.reshape(-1, stride))
        if (counts < lead + size).any():
            raise _cut_short()
        pieces[:] = np.lib.stride_tricks.sliding_window_view(buffer, size)[np.arange(len(offsets)) * stride + lead]
        return int(counts.sum())

    def _read_buffered(self, offsets: Ints, pieces: Bytes) -> None:
        whole = _transfer(_libc_function("pread"), self.descriptor, address_of(pieces), pieces.shape[1], offsets)
        for piece, offset in zip(pieces[whole:], offsets[whole:].tolist(), strict=True):  # Python knows the cause
            if len(data := os.pread(self.descriptor, len(piece), offset)) < len(piece):
                raise _cut_short()
            piece[:] = np.frombuffer(data, np.uint8)

    def write(self, offsets: Ints, pieces: Bytes) -> None:
        """In order, so the last of a repeated offset wins."""
        whole = _transfer(_libc_function("pwrite"), self.descriptor, address_of(pieces), pieces.shape[1], offsets)
        for piece, offset in zip(pieces[whole:], offsets[whole:].tolist(), strict=True):
            if os.pwrite(self.descriptor, piece.data, offset) < len(piece):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def reserve(self, offsets: Ints, size: int) -> None:
        """Claim the disk space of these pieces, so that a full disk shows now rather than in `write`."""
        if not len(offsets) or not hasattr(os, "posix_fallocate"):
            return
        ordered = np.sort(offsets)
        starts, stops = ordered // PAGE * PAGE, -(-(ordered + size) // PAGE) * PAGE
        apart = starts[1:] > stops[:-1]
        spans = starts[np.r_[True, apart]], stops[np.r_[apart, True]]
        code = _allocate(_libc_function("posix_fallocate"), self.descriptor, *spans)
        if code not in (0, errno.EOPNOTSUPP, errno.EINVAL):
            raise OSError(code, os.strerror(code))
