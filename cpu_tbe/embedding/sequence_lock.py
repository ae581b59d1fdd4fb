"""The protocol that lets rows change under readers: one revision per answer, and nobody starves.

A writer makes the sequence odd, writes, and makes it even again. A reader takes no lock: it runs, and runs
again if the sequence moved. After two tries it queues at the readers-writer lock, which keeps writers out for one run.
A reader may see torn rows and keys before it retries, so what changes under this lock must keep its address.

A writer's process may die part-way. That frees its lock but leaves the sequence odd, so readers wait until a
later write, which must be the replay of the same rows, makes it even.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from cpu_tbe.codegen.jit import warm
from cpu_tbe.errors import InvalidInput
from cpu_tbe.kernels.sequence import REVISION, TORN, begin_read, begin_write, end_read, end_write
from cpu_tbe.system.arrays import Ints, address_of
from cpu_tbe.system.locks import ReadWriteLock, ThreadLock, fork_lock

Result = TypeVar("Result")

COUNTERS = 8  # those after the marks are spare
_MARKS = REVISION + 1
_OPTIMISTIC_TRIES = 2
_REPLAY_POLL_SECONDS = 0.002


class _Held(threading.local):
    """What one thread has of the readers-writer lock."""

    shared = exclusive = False
    together: ExitStack | None = None


class SequenceLock:
    """Guards the rows of some tables. For several processes, give it shared `counters` and a lock that spans them."""

    def __init__(self, counters: Ints | None = None, queue_lock: ReadWriteLock | None = None) -> None:
        self._counters = np.zeros(COUNTERS, np.int64) if counters is None else counters
        self.address = address_of(self._counters)  # for native readers
        self.spare = self._counters[_MARKS + 1 :].data  # for what the owner wants every reader to see
        self._queue_lock, self._held = queue_lock or ThreadLock(), _Held()
        self.placing = ThreadLock()  # held from placing a change until it is written; readers ignore it
        warm(begin_read, end_read, begin_write, end_write)

    @property
    def revision(self) -> int:
        return int(self._counters[REVISION])

    @property
    def marks(self) -> int:
        """Bits that writes have set, for every process to see."""
        return int(self._counters[_MARKS])

    @marks.setter
    def marks(self, bits: int) -> None:
        self._counters[_MARKS] = bits

    def read(self, function: Callable[..., Result], *arguments: Any, tried: int = 0) -> tuple[Result, int]:
        """`function`'s result over exactly one revision, and that revision.

        It may run up to three times, and must neither fail on torn rows nor take this lock itself.
        """
        for _ in range(tried, _OPTIMISTIC_TRIES):
            sequence = begin_read(self.address)
            if sequence & 1:
                break
            result = function(*arguments)
            revision = end_read(self.address, sequence)
            if revision != TORN:
                return result, revision
        with self.without_writers():
            return function(*arguments), self.revision

    def read_or_refuse(self, function: Callable[..., Result], *arguments: Any) -> tuple[Result, int]:
        """As `read`, for a function that may refuse its input. A torn read can cause that, and is then made again."""

        def attempt() -> Result | InvalidInput:
            try:
                return function(*arguments)
            except InvalidInput as error:
                return error

        result, revision = self.read(attempt)
        if isinstance(result, InvalidInput):
            try:
                raise result
            finally:
                del result  # or this frame would be in a cycle with the traceback, and keep the tables
        return result, revision

    @contextmanager
    def without_writers(self) -> Iterator[None]:
        """For a read that is too long to repeat. Other reads go on, as the sequence stays still."""
        if (held := self._held).shared:  # to queue again behind a writer would be a deadlock
            yield
            return
        while True:
            with self._queue_lock.shared():
                if not begin_read(self.address) & 1:
                    try:
                        held.shared = True
                        yield
                    finally:
                        held.shared = False
                    return
            time.sleep(_REPLAY_POLL_SECONDS)

    @contextmanager
    def writing_together(self) -> Iterator[None]:
        """This thread's writes meanwhile queue once between them, and not each behind a long read of its own."""
        held = self._held
        with ExitStack() as together:
            try:
                held.together = together
                yield
            finally:
                held.together, held.exclusive = None, False

    def write(self, action: Callable[[], None], revision: int | None = None) -> int:
        """Run `action`, which must not fail part-way, as the next revision or as the one given."""
        if (held := self._held).together and not held.exclusive:
            held.together.enter_context(self._queue_lock.exclusive())
            held.exclusive = True
        with nullcontext() if held.exclusive else self._queue_lock.exclusive(), fork_lock.shared():
            revision = self.revision + 1 if revision is None else revision
            try:
                begin_write(self.address)
                action()
            finally:
                end_write(self.address, revision)
        return revision
