"""Sharing the event loop: a limit on the work done in one iteration, of which bulk work gets only a part."""

import asyncio
import math
from collections import deque
from time import perf_counter

_NANOSECONDS_PER_ITERATION, _BULK_NANOSECONDS_PER_ITERATION = 4_000_000, 2_000_000
_SMALL_SECONDS = 1.0  # for which bulk work gives way after a small request
_Line = deque[tuple[float, asyncio.Future[None]]]


class LoopBudget:
    """Work past a limit waits, in order of arrival. Costs are estimates, in nanoseconds.

    An iteration that served every waiting request would grow with the load, and all else waits for its end:
    health checks, refusals, and the news that a thread has finished. While there are small requests, an iteration
    takes one piece of bulk work, and more only up to what they take themselves.
    """

    def __init__(self) -> None:
        self._spent = self._spent_on_bulk = 0.0
        self._small, self._bulk = _Line(), _Line()
        self._last_small = -math.inf
        self._refill_scheduled = False

    def turn(self, nanoseconds: float, bulk: bool = False) -> asyncio.Future[None] | None:
        """None if the work may be done now, and otherwise a future that is done once it may."""
        if bulk:
            if self._bulk or self._spent_on_bulk > self._bulk_limit(0):
                return self._wait_in(self._bulk, nanoseconds)
            self._spent_on_bulk += nanoseconds
        else:
            self._last_small = perf_counter()
            if self._small or self._spent >= _NANOSECONDS_PER_ITERATION:
                return self._wait_in(self._small, nanoseconds)
            self._spent += nanoseconds
        return None

    def spend(self, nanoseconds: float, bulk: bool) -> None:
        """For further work by a request that has had its turn. It counts against those of its own kind."""
        if bulk:
            self._spent_on_bulk += nanoseconds
        else:
            self._spent += nanoseconds

    def _bulk_limit(self, spent_on_small: float) -> float:
        gives_way = perf_counter() - self._last_small < _SMALL_SECONDS
        return min(spent_on_small if gives_way else math.inf, _BULK_NANOSECONDS_PER_ITERATION)

    def _wait_in(self, line: _Line, nanoseconds: float) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        line.append((nanoseconds, future))
        self._schedule_refill()
        return future

    def _schedule_refill(self) -> None:
        if not self._refill_scheduled:
            self._refill_scheduled = True
            asyncio.get_running_loop().call_soon(self._refill)

    def _refill(self) -> None:
        """What was overspent is paid off first."""
        bulk_limit, self._refill_scheduled = self._bulk_limit(self._spent), False
        self._spent = max(0.0, self._spent - _NANOSECONDS_PER_ITERATION)
        self._spent_on_bulk = max(0.0, self._spent_on_bulk - _BULK_NANOSECONDS_PER_ITERATION)
        while self._small and self._spent < _NANOSECONDS_PER_ITERATION:
            self._spent += _start_next(self._small)
        while self._bulk and self._spent_on_bulk <= bulk_limit:
            self._spent_on_bulk += _start_next(self._bulk)
        if self._bulk or self._small:
            self._schedule_refill()


def _start_next(line: _Line) -> float:
    nanoseconds, future = line.popleft()
    if future.cancelled():
        return 0.0
    future.set_result(None)
    return nanoseconds
