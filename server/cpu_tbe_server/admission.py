"""Bounds on the work in hand. Reads and writes each have a lane, so that a flood of one cannot shut out the other."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, TypeVar

from cpu_tbe_server.errors import Overloaded

Result = TypeVar("Result")
_NANOSECONDS_PER_TURN = 10_000_000
_ALWAYS_ADMITTED = 32  # however slow they are; the pace is averaged over as many


class Threads:
    """Runs a function off the event loop."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="cpu-tbe")

    def __call__(self, function: Callable[..., Result], *arguments: Any) -> Awaitable[Result]:
        return asyncio.get_running_loop().run_in_executor(self._pool, function, *arguments)


class Lane:
    """Counts requests and their bytes, and has the threads for long ones. Used only on the event loop."""

    def __init__(self, name: str, requests: int, size: int, threads: int, max_wait: float | None = None) -> None:
        self._name, self._max_requests, self._max_bytes, self._max_wait = name, requests, size, max_wait
        self.in_thread = Threads(threads)
        self.one_at_a_time = Threads(1)  # for work whose memory is known only afterwards
        self._requests = self.bytes = 0
        self._pace = self._last_progress = 0.0  # seconds from one answer to the next, and when that time began

    def check_room(self) -> None:
        if self._requests >= self._max_requests:
            raise Overloaded(f"{self._requests:,} {self._name} are already waiting (--max-queue); try again shortly")
        if self._requests >= _ALWAYS_ADMITTED and self._max_wait and self._requests * self._pace > self._max_wait:
            raise Overloaded(
                f"the {self._requests:,} {self._name} that are waiting will take over {self._max_wait:g} s "
                "(--max-wait); try again shortly"
            )

    def enter(self) -> None:
        self.check_room()
        if not self._requests:
            self._last_progress = perf_counter()
        self._requests += 1

    def leave(self) -> None:
        self._requests -= 1
        if self._max_wait:
            now = perf_counter()
            # Capped, so that one slow request or one pause does not turn the next ones away.
            took = min(now - self._last_progress, 2 * self._max_wait / _ALWAYS_ADMITTED)
            self._pace += (took - self._pace) / _ALWAYS_ADMITTED
            self._last_progress = now

    def reserve(self, size: int, already_held: int) -> None:
        """A request that is alone is never refused, as trying again could not help it."""
        if self.bytes + size > self._max_bytes and (others := self.bytes - already_held):
            raise Overloaded(f"other {self._name} already hold {others:,} bytes; try again shortly")
        self.bytes += size


class Pacer:
    """Rations the work done on the event loop, in order of arrival.

    A turn of the loop that served every waiting request would grow with the load, and all else waits for its end:
    health checks, refusals, and the news that a thread has finished.
    """

    def __init__(self) -> None:
        self._spent = 0.0  # estimated nanoseconds
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._turning = False

    async def wait_for(self, nanoseconds: float) -> None:
        if self._waiting or self._spent >= _NANOSECONDS_PER_TURN:
            future = asyncio.get_running_loop().create_future()
            self._waiting.append((nanoseconds, future))
            await future
        else:
            self.charge(nanoseconds)

    def charge(self, nanoseconds: float) -> None:
        self._spent += nanoseconds
        if not self._turning and self._spent >= _NANOSECONDS_PER_TURN:
            self._turning = True
            asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._spent, self._turning = self._spent - _NANOSECONDS_PER_TURN, False
        while self._waiting and self._spent < _NANOSECONDS_PER_TURN:
            nanoseconds, future = self._waiting.popleft()
            if not future.cancelled():
                self._spent += nanoseconds
                future.set_result(None)
        self.charge(0)
