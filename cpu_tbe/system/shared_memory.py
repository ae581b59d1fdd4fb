"""Memory and a lock that span processes. Linux only; a memfd, unlike /dev/shm, has no size limit of its own."""

import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np

from cpu_tbe.system.arrays import Bytes

_QUEUE, _LOCK = range(2)  # the two bytes of the file that are locked
_FLOCK = struct.Struct("hhqqi4x")


class SharedBlock:
    """Bytes that another process reaches through `descriptor`. They are freed with the last process's last view."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def new(cls, size: int) -> "SharedBlock":
        block = cls(os.memfd_create("cpu-tbe"))
        os.ftruncate(block.descriptor, size)
        return block

    def map(self, populate: bool = False) -> Bytes:
        """`populate` takes the page faults now, which requests would otherwise take."""
        try:
            mapping = mmap.mmap(self.descriptor, 0, mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0))
        except OSError as error:
            raise MemoryError(f"cannot map shared memory: {error.strerror}") from None
        with suppress(OSError):  # granted only where shmem_enabled allows
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8)


class ProcessLock:
    """A readers-writer lock that the kernel frees when its holder dies.

    A waiter holds the queue byte until it has the lock byte, so neither readers nor writers starve.
    """

    def __init__(self, block: SharedBlock) -> None:
        self._block = block

    def shared(self) -> AbstractContextManager[None]:
        return self._hold(fcntl.F_RDLCK)

    def exclusive(self) -> AbstractContextManager[None]:
        return self._hold(fcntl.F_WRLCK)

    @contextmanager
    def _hold(self, mode: int) -> Iterator[None]:
        # These locks belong to an open file, so each holder opens its own, and threads exclude each other too.
        descriptor = os.open(f"/proc/self/fd/{self._block.descriptor}", os.O_RDWR)
        try:
            for kind, byte in ((fcntl.F_WRLCK, _QUEUE), (mode, _LOCK), (fcntl.F_UNLCK, _QUEUE)):
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
            yield
        finally:
            with suppress(OSError):  # closing is not enough while a worker that is being started has a copy
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))
            os.close(descriptor)
