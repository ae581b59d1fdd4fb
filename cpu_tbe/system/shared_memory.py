"""Memory and a lock that span processes. Linux only; a memfd, unlike /dev/shm, has no size limit of its own."""

import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from cpu_tbe.system.arrays import Bytes
from cpu_tbe.system.descriptors import naming_lack_of_descriptors
from cpu_tbe.system.memory import allocate_zeros, map_over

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
        # Only a mapping that starts on a huge page can use them. Python's mmap takes no address, so the block is
        # mapped over a private mapping that does start there, and is unmapped with it.
        memory = allocate_zeros(os.fstat(self.descriptor).st_size)
        map_over(memory, self.descriptor, mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0))
        return memory


class ProcessLock:
    """A readers-writer lock that the kernel frees when its holder dies.

    A waiter holds the queue byte until it has the lock byte, so neither readers nor writers starve.
    """

    def __init__(self, block: SharedBlock) -> None:
        self._block = block
        # These locks belong to an open file, so each holder needs its own, and threads exclude each other too.
        # One is opened now, so that a write which has been logged cannot fail for lack of a descriptor.
        self._idle = [self._reopen()]

    def _reopen(self) -> SharedBlock:
        return SharedBlock(os.open(f"/proc/self/fd/{self._block.descriptor}", os.O_RDWR))

    def shared(self) -> AbstractContextManager[None]:
        return self._hold(fcntl.F_RDLCK)

    def exclusive(self) -> AbstractContextManager[None]:
        return self._hold(fcntl.F_WRLCK)

    @contextmanager
    def _hold(self, mode: int) -> Iterator[None]:
        try:
            file = self._idle.pop()
        except IndexError:
            with naming_lack_of_descriptors():
                file = self._reopen()
        try:
            for kind, byte in ((fcntl.F_WRLCK, _QUEUE), (mode, _LOCK), (fcntl.F_UNLCK, _QUEUE)):
                fcntl.fcntl(file.descriptor, fcntl.F_OFD_SETLKW, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
            yield
        finally:
            fcntl.fcntl(file.descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))
            self._idle.append(file)
