"""The protocol that lets rows change under readers: one revision per answer, and nobody starves.

A writer makes the sequence odd, writes, and makes it even again. A reader takes no lock: it runs, and runs
again if the sequence moved. After two tries it queues at the gate, which keeps writers out for one run.
A reader may see torn rows before it retries, so only row bytes may ever change under this lock.

A writer's process may die part-way. That frees the gate but leaves the sequence odd, so readers wait until a
later write, which must be the replay of the same rows, makes it even.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

import numba
import numpy as np

from cpu_tbe.arrays import Ints
from cpu_tbe.codegen.intrinsics import address, fence_acquire, fence_full, load_acquire, store_release
from cpu_tbe.codegen.jit import native, warm, writable

Result = TypeVar("Result")

SEQUENCE, REVISION = range(2)
COUNTERS = 4  # the last two are spare
_TORN = -1
_OPTIMISTIC_TRIES = 2
_REPLAY_POLL_SECONDS = 0.002


class Gate(Protocol):
    """A fair readers-writer lock."""

    def shared(self) -> AbstractContextManager[None]: ...

    def exclusive(self) -> AbstractContextManager[None]: ...


class ThreadGate:
    """A gate for the threads of one process, served strictly in order of arrival."""

    def __init__(self) -> None:
        self._reset()
        _gates.add(self)

    def _reset(self) -> None:
        self._mutex = threading.RLock()
        self._changed = threading.Condition(self._mutex)
        self._queue: list[list[bool]] = []  # holders first, then waiters; each entry is [exclusive]

    def shared(self) -> AbstractContextManager[None]:
        return self._hold(exclusive=False)

    def exclusive(self) -> AbstractContextManager[None]:
        return self._hold(exclusive=True)

    def _admits(self, ticket: list[bool]) -> bool:
        for earlier in self._queue:
            if earlier is ticket:
                break
            if earlier[0] or ticket[0]:
                return False
        return True

    @contextmanager
    def _hold(self, exclusive: bool) -> Iterator[None]:
        ticket = [exclusive]
        try:
            with self._mutex:
                self._queue.append(ticket)
                while not self._admits(ticket):
                    self._changed.wait()
            yield
        finally:
            with self._mutex:
                self._queue = [other for other in self._queue if other is not ticket]
                if self._queue:
                    self._changed.notify_all()


_gates: weakref.WeakSet[ThreadGate] = weakref.WeakSet()
_writing = ThreadGate()  # shared by all writers and taken by fork, so that no child inherits half an update
_forking = threading.local()


def _before_fork() -> None:
    _forking.hold = _writing.exclusive()
    _forking.hold.__enter__()


def _after_fork(in_child: bool) -> None:
    if in_child:  # the threads that held or awaited a gate do not exist here
        for gate in _gates:
            gate._reset()
    _forking.hold.__exit__(None, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )


@native(writable("int64"), hold_gil=True)
def _begin_read(counters: Ints) -> int:
    return int(load_acquire(address(counters) + 8 * SEQUENCE))


@native(writable("int64"), numba.int64, hold_gil=True)
def _end_read(counters: Ints, sequence: int) -> int:
    revision = load_acquire(address(counters) + 8 * REVISION)
    fence_acquire()
    return int(revision) if load_acquire(address(counters) + 8 * SEQUENCE) == sequence else _TORN


@native(writable("int64"), hold_gil=True)
def _begin_write(counters: Ints) -> None:
    store_release(address(counters) + 8 * SEQUENCE, counters[SEQUENCE] | 1)
    fence_full()


@native(writable("int64"), numba.int64, hold_gil=True)
def _end_write(counters: Ints, revision: int) -> None:
    fence_full()  # large copies use streaming stores, which a release alone does not order
    store_release(address(counters) + 8 * REVISION, revision)
    store_release(address(counters) + 8 * SEQUENCE, (counters[SEQUENCE] | 1) + 1)


class SequenceLock:
    """Guards the rows of some tables. For several processes, give it shared `counters` and a gate that spans them."""

    def __init__(self, counters: Ints | None = None, gate: Gate | None = None) -> None:
        self._counters = np.zeros(COUNTERS, np.int64) if counters is None else counters
        self.spare = self._counters[REVISION + 1 :].data  # for what the owner wants every reader to see
        self._gate = gate or ThreadGate()
        warm(_begin_read, _end_read, _begin_write, _end_write)

    @property
    def revision(self) -> int:
        return int(self._counters[REVISION])

    def read(self, function: Callable[..., Result], *arguments: Any) -> tuple[Result, int]:
        """`function`'s result over exactly one revision, and that revision.

        It may run up to three times, and must neither fail on torn rows nor take this lock itself.
        """
        for _ in range(_OPTIMISTIC_TRIES):
            sequence = _begin_read(self._counters)
            if sequence & 1:
                break
            result = function(*arguments)
            revision = _end_read(self._counters, sequence)
            if revision != _TORN:
                return result, revision
        with self.without_writers():
            return function(*arguments), self.revision

    @contextmanager
    def without_writers(self) -> Iterator[None]:
        """For a read that is too long to repeat. Other reads go on, as the sequence stays still."""
        while True:
            with self._gate.shared():
                if not _begin_read(self._counters) & 1:
                    yield
                    return
            time.sleep(_REPLAY_POLL_SECONDS)

    def write(self, change: Callable[[], None], revision: int | None = None) -> int:
        """Run `change`, which must not fail part-way, as the next revision or as the one given."""
        with self._gate.exclusive(), _writing.shared():
            revision = self.revision + 1 if revision is None else revision
            try:
                _begin_write(self._counters)
                change()
            finally:
                _end_write(self._counters, revision)
        return revision
