"""Admission control, for any transport: how many requests may wait, for how long, and with how much memory."""

import asyncio
import contextlib
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import PriorityQueue
from time import perf_counter
from typing import Any, TypeVar

from cpu_tbe.system.background import lower_priority
from cpu_tbe_server.errors import Overloaded

T = TypeVar("T")
_MIN_QUEUE = 32  # so few callers are never refused for --max-wait
_AVERAGED_REQUESTS = 32
_HEADROOM = 0.75  # of --max-wait, as the work on a request that is let in and then refused as late is lost
_NICENESS = 5  # a thread that shares the event loop's core gets a quarter of it while the loop is busy


class RequestQueue:
    """Counts the requests in progress, and refuses more past its limits. Only `check_wait` is for any thread."""

    def __init__(self, name: str, max_requests: int, max_wait: float = 0) -> None:
        self._name, self._max_requests, self._max_wait = name, max_requests, max_wait
        self._requests = 0
        self._interval = 0.0  # a moving average of the seconds from one answered request to the next
        self._interval_start = 0.0
        self._last_refusal = -math.inf

    def refuse_if_full(self) -> None:
        if self._requests >= self._max_requests:
            raise self._refusal(f"{self._requests:,} {self._name} are already waiting (--max-queue)")
        if self._requests >= _MIN_QUEUE and 0 < _HEADROOM * self._max_wait < self._requests * self._interval:
            waiting = f"the {self._requests:,} {self._name} that are waiting"
            raise self._refusal(f"{waiting} could take over {self._max_wait:g} s (--max-wait)")

    def is_overloaded(self) -> bool:
        return perf_counter() - self._last_refusal < self._max_wait

    def check_wait(self, entered: float) -> None:
        """When a request's turn comes. The estimate that let it in can be wrong, most of all as overload begins.

        A late request is still served if no other has been refused meanwhile, as then there is no overload to end.
        """
        if self._last_refusal > entered and self._max_wait and perf_counter() - entered > self._max_wait:
            raise self._refusal(f"the request has waited for over {self._max_wait:g} s (--max-wait)")

    def _refusal(self, why: str) -> Overloaded:
        self._last_refusal = perf_counter()
        return Overloaded(f"{why}; try again shortly")

    def enter(self) -> None:
        self.refuse_if_full()
        self._add()

    def _add(self) -> None:
        if not self._requests:
            self._interval_start = perf_counter()
        self._requests += 1

    def leave(self, served: bool = True) -> None:
        """One that was not `served` says nothing about the time that the others will take."""
        self._requests -= 1
        if self._max_wait and served:
            now = perf_counter()
            # Capped, so that one slow request or one pause does not turn the next ones away.
            interval = min(now - self._interval_start, 2 * self._max_wait / _MIN_QUEUE)
            self._interval += (interval - self._interval) / _AVERAGED_REQUESTS
            self._interval_start = now

    @contextlib.contextmanager
    def moved_to(self, other: "RequestQueue") -> Iterator[None]:
        """For a request that waits in another queue, where it delays none of those in this one."""
        other.enter()
        self._requests -= 1
        try:
            yield
        finally:
            other.leave()
            self._add()


class Room:
    """Counts the bytes that requests hold. Only for the event loop.

    When it is full, it takes room back from requests that have waited `patience` seconds for their callers.
    """

    def __init__(self, name: str, max_bytes: int, patience: float) -> None:
        self._name, self._max_bytes, self._patience = name, max_bytes, patience
        self._bytes = 0
        self._transfers = OrderedDict[Callable[[], None], float]()  # how to evict each, and when it last moved

    def reserve(self, size: int, already_reserved: int, spare: Callable[[], None]) -> None:
        """`spare` is the request's own `evict`. One that is alone is never refused, as trying again could not help."""
        while self._bytes + size > self._max_bytes and (others := self._bytes - already_reserved):
            evict, moved = next((entry for entry in self._transfers.items() if entry[0] != spare), (None, 0.0))
            if evict is None or perf_counter() - moved < self._patience:
                raise Overloaded(f"other {self._name} already hold {others:,} bytes; try again shortly")
            evict()
        self._bytes += size

    def release(self, size: int) -> None:
        self._bytes -= size

    def watch(self, evict: Callable[[], None]) -> None:
        """A request has just moved, and waits for its caller. `evict` must `unwatch` it and release its bytes."""
        self._transfers[evict] = perf_counter()
        self._transfers.move_to_end(evict)

    def unwatch(self, evict: Callable[[], None]) -> None:
        self._transfers.pop(evict, None)


class Threads:
    """Runs the oldest request's step first, so that a request of several steps waits for its turn only once."""

    def __init__(self, count: int, gives_way: bool = False) -> None:
        self._pool = ThreadPoolExecutor(count, "cpu-tbe", lower_priority, (_NICENESS * gives_way,))
        self._numbers = itertools.count()
        self._steps = PriorityQueue[tuple[float, int, Callable[[], Any], Future[Any]]]()

    def run(self, arrived: float, step: Callable[[], T]) -> asyncio.Future[T]:
        future = Future[T]()
        self._steps.put((arrived, next(self._numbers), step, future))
        self._pool.submit(self._run_oldest)
        return asyncio.wrap_future(future)

    def _run_oldest(self) -> None:
        _, _, step, future = self._steps.get_nowait()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(step())
            except BaseException as error:
                future.set_exception(error)
                del step, future  # the error's traceback holds this frame


@dataclass(frozen=True)
class Lane:
    """What one kind of request shares, and no other kind can take."""

    queue: RequestQueue
    room: Room
    threads: Threads
