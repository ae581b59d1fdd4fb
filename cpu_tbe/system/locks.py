"""Fair readers-writer locks."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol


class ReadWriteLock(Protocol):
    def shared(self) -> AbstractContextManager[None]: ...

    def exclusive(self) -> AbstractContextManager[None]: ...


class ThreadLock:
    """A lock for the threads of one process, served strictly in order of arrival."""

    def __init__(self) -> None:
        self._reset()
        _locks.add(self)

    def _reset(self) -> None:
        self._mutex = threading.RLock()
        self._changed = threading.Condition(self._mutex)
        self._queue: list[list[bool]] = []  # holders first, then waiters; each entry is [exclusive]

    def shared(self) -> AbstractContextManager[None]:
        return self._hold(exclusive=False)

    def exclusive(self) -> AbstractContextManager[None]:
        return self._hold(exclusive=True)

    def _may_enter(self, ticket: list[bool]) -> bool:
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
                while not self._may_enter(ticket):
                    self._changed.wait()
            yield
        finally:
            with self._mutex:
                self._queue = [other for other in self._queue if other is not ticket]
                if self._queue:
                    self._changed.notify_all()


_locks: weakref.WeakSet[ThreadLock] = weakref.WeakSet()
fork_lock = ThreadLock()  # shared by all writers and taken by fork, so that no child inherits half an update
_forking = threading.local()


def _before_fork() -> None:
    _forking.hold = fork_lock.exclusive()
    _forking.hold.__enter__()


def _after_fork(in_child: bool) -> None:
    if in_child:  # the threads that held or awaited a lock do not exist here
        for lock in _locks:
            lock._reset()
    _forking.hold.__exit__(None, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
