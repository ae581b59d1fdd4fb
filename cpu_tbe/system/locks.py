"""Fair readers-writer locks."""

import os
import threading
import weakref
from contextlib import AbstractContextManager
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
        self._queue: list[_Ticket] = []  # holders first, then waiters

    def shared(self) -> AbstractContextManager[None]:
        return _Ticket(self, False)

    def exclusive(self) -> AbstractContextManager[None]:
        return _Ticket(self, True)

    def enter(self, ticket: "_Ticket") -> None:
        with self._mutex:
            self._queue.append(ticket)
            while self._queue[0] is not ticket and not self._can_share(ticket):
                self._changed.wait()

    def _can_share(self, ticket: "_Ticket") -> bool:
        return not any(other.is_exclusive for other in self._queue[: self._queue.index(ticket) + 1])

    def leave(self, ticket: "_Ticket") -> None:
        with self._mutex:
            if ticket in self._queue:  # a fork empties it
                self._queue.remove(ticket)
            if self._queue:
                self._changed.notify_all()


class _Ticket:
    def __init__(self, lock: ThreadLock, is_exclusive: bool) -> None:
        self._lock, self.is_exclusive = lock, is_exclusive

    def __enter__(self) -> None:
        try:
            self._lock.enter(self)
        except BaseException:  # such as KeyboardInterrupt while it waits
            self._lock.leave(self)
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.leave(self)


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
