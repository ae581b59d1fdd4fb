"""Admission control: limits on the requests in progress, and on the work done in one iteration of the event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from time import perf_counter

from cpu_tbe_server.errors import Overloaded

_NANOSECONDS_PER_ITERATION = 10_000_000
_MIN_QUEUE = 32  # --max-wait never makes the queue shorter than this
_AVERAGED_REQUESTS = 32


class RequestQueue:
    """Counts the requests in progress and their bytes, and refuses more past its limits. Only for the event loop."""

    def __init__(self, name: str, max_requests: int, max_bytes: int, max_wait: float | None = None) -> None:
        self._name, self._max_requests, self._max_bytes, self._max_wait = name, max_requests, max_bytes, max_wait
        self._requests = self._bytes = 0
        self._interval = 0.0  # a moving average of the seconds from one finished request to the next
        self._interval_start = 0.0

    def refuse_if_full(self) -> None:
        if self._requests >= self._max_requests:
            raise Overloaded(f"{self._requests:,} {self._name} are already waiting (--max-queue); try again shortly")
        if self._requests >= _MIN_QUEUE and self._max_wait and self._requests * self._interval > self._max_wait:
            raise Overloaded(
                f"the {self._requests:,} {self._name} that are waiting will take over {self._max_wait:g} s "
                "(--max-wait); try again shortly"
            )

    def enter(self) -> None:
        self.refuse_if_full()
        if not self._requests:
            self._interval_start = perf_counter()
        self._requests += 1

    def leave(self) -> None:
        self._requests -= 1
        if self._max_wait:
            now = perf_counter()
            # Capped, so that one slow request or one pause does not turn the next ones away.
            interval = min(now - self._interval_start, 2 * self._max_wait / _MIN_QUEUE)
            self._interval += (interval - self._interval) / _AVERAGED_REQUESTS
            self._interval_start = now

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """For a request that waits in another queue, where it delays none of those in this one."""
        self._requests -= 1
        try:
            yield
        finally:
            if not self._requests:
                self._interval_start = perf_counter()
            self._requests += 1

    def reserve(self, size: int, already_reserved: int) -> None:
        """A request that is alone is never refused, as trying again could not help it."""
        if self._bytes + size > self._max_bytes and (others := self._bytes - already_reserved):
            raise Overloaded(f"other {self._name} already hold {others:,} bytes; try again shortly")
        self._bytes += size

    def release(self, size: int) -> None:
        self._bytes -= size


class LoopBudget:
    """Limits the work done in each iteration of the event loop. Work past the limit waits, in order of arrival.

    An iteration that served every waiting request would grow with the load, and all else waits for its end:
    health checks, refusals, and the news that a thread has finished.
    """

    def __init__(self) -> None:
        self._spent = 0.0  # estimated nanoseconds
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._refill_scheduled = False

    async def wait_to_spend(self, nanoseconds: float) -> None:
        if self._waiting or self._spent >= _NANOSECONDS_PER_ITERATION:
            future = asyncio.get_running_loop().create_future()
            self._waiting.append((nanoseconds, future))
            await future
        else:
            self.spend(nanoseconds)

    def spend(self, nanoseconds: float) -> None:
        self._spent += nanoseconds
        if not self._refill_scheduled and self._spent >= _NANOSECONDS_PER_ITERATION:
            self._refill_scheduled = True
            asyncio.get_running_loop().call_soon(self._refill)

    def _refill(self) -> None:
        self._spent, self._refill_scheduled = self._spent - _NANOSECONDS_PER_ITERATION, False
        while self._waiting and self._spent < _NANOSECONDS_PER_ITERATION:
            nanoseconds, future = self._waiting.popleft()
            if not future.cancelled():
                self._spent += nanoseconds
                future.set_result(None)
        self.spend(0)  # schedules the next refill, if this budget is used up too
