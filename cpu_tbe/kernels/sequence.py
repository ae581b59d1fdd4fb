"""The native half of the sequence lock. Each function takes the address of the lock's counters."""

import numba

from cpu_tbe.codegen.intrinsics import fence_acquire, fence_full, load_acquire, store_release
from cpu_tbe.codegen.jit import native

SEQUENCE, REVISION = range(2)
TORN = -1


@native(numba.int64, hold_gil=True)
def begin_read(counters: int) -> int:
    """The sequence, which is odd while a write is under way."""
    return int(load_acquire(counters + 8 * SEQUENCE))


@native(numba.int64, numba.int64, hold_gil=True)
def end_read(counters: int, sequence: int) -> int:
    """The revision that was read, or TORN."""
    revision = load_acquire(counters + 8 * REVISION)
    fence_acquire()
    return int(revision) if load_acquire(counters + 8 * SEQUENCE) == sequence else TORN


@native(numba.int64, hold_gil=True)
def begin_write(counters: int) -> None:
    store_release(counters + 8 * SEQUENCE, load_acquire(counters + 8 * SEQUENCE) | 1)
    fence_full()


@native(numba.int64, numba.int64, hold_gil=True)
def end_write(counters: int, revision: int) -> None:
    fence_full()  # large copies use streaming stores, which a release alone does not order
    store_release(counters + 8 * REVISION, revision)
    store_release(counters + 8 * SEQUENCE, (load_acquire(counters + 8 * SEQUENCE) | 1) + 1)
