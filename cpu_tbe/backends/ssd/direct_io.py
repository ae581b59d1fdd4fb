"""Many reads in flight from one thread, past the page cache: Linux's native asynchronous I/O, through libc."""

import contextlib
import ctypes
import errno
import os
import platform
import sys
from collections.abc import Iterator
from functools import cache

import numpy as np

from cpu_tbe.system.arrays import Array, Bytes, Ints, address_of

DEPTH = 128  # reads in flight
_REFILL = DEPTH // 4
_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}  # io_setup, io_submit, io_getevents
# struct iocb and struct io_event as 64-bit words. A zero opcode is a read.
_REQUEST_WORDS, _DATA, _DESCRIPTOR, _BUFFER, _LENGTH, _OFFSET = 8, 0, 2, 3, 4, 5
_EVENT_WORDS, _RESULT = 4, 2

_idle: dict[int, list[int]] = {}  # contexts by process; destroying one takes tens of milliseconds, so they are kept


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall.restype = ctypes.c_long
    return libc


def _system_call(*arguments: int) -> int:
    while (result := _libc().syscall(*map(ctypes.c_long, arguments))) < 0:
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return int(result)


@contextlib.contextmanager
def _context() -> Iterator[int]:
    idle = _idle.setdefault(os.getpid(), [])
    try:
        context = idle.pop()
    except IndexError:
        made = ctypes.c_ulong(0)
        _system_call(_CALLS[platform.machine()][0], DEPTH, ctypes.addressof(made))
        context = made.value
    try:
        yield context
    finally:
        idle.append(context)


def available() -> bool:
    """Some sandboxes forbid these calls."""
    if sys.platform != "linux" or platform.machine() not in _CALLS:
        return False
    with contextlib.suppress(OSError), _context():
        return True
    return False


def read_spans(descriptor: int, starts: Ints, lengths: Ints, buffer: Bytes) -> Ints:
    """Read each span into its row of `buffer`, all aligned as the device needs. Returns each one's byte count."""
    _, submit, collect = _CALLS[platform.machine()]
    count = len(starts)
    requests, events = np.zeros((count, _REQUEST_WORDS), np.int64), np.empty((count, _EVENT_WORDS), np.int64)
    requests[:, _DATA] = numbers = np.arange(count)
    requests[:, _DESCRIPTOR], requests[:, _LENGTH], requests[:, _OFFSET] = descriptor << 32, lengths, starts
    requests[:, _BUFFER] = address_of(buffer) + numbers * buffer.strides[0]
    pointers: Array = address_of(requests) + numbers * requests.strides[0]
    first_pointer, first_event, sent, done = address_of(pointers), address_of(events), 0, 0

    def wait_for(least: int) -> int:
        return _system_call(collect, context, least, sent - done, first_event + done * events.strides[0], 0)

    with _context() as context:
        try:
            while sent < count:
                sent += _system_call(submit, context, min(count - sent, DEPTH - sent + done), first_pointer + 8 * sent)
                done += wait_for(min(_REFILL, sent - done))
        finally:
            while done < sent:  # the kernel must not be left writing into a freed buffer
                done += wait_for(sent - done)
    results = np.empty(count, np.int64)
    results[events[:, _DATA]] = events[:, _RESULT]
    if (worst := int(results.min())) < 0:
        raise OSError(-worst, os.strerror(-worst))
    return results
