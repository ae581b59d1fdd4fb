"""Sharing the event loop: a limit on the work done in one iteration, of which bulk work gets only a part."""

import asyncio
import math
from collections import deque
from time import perf_counter

_NANOSECONDS_PER_ITERATION = 10_000_000
_BULK_NANOSECONDS_PER_ITERATION = 1_000_000  # a small request takes three iterations
_SMALL_NANOSECONDS = 200_000  # a request that costs more is bulk work
_SMALL_SECONDS = 1.0  # with no small request for so long, bulk work may fill an iteration


class LoopBudget:
    """Work past a limit waits, in order of arrival. Costs are estimates, in nanoseconds.

    An iteration that served every waiting request would grow with the load, and all else waits for its end:
    health checks, refusals, and the news that a thread has finished.
    """

    def __init__(self) -> None:
        self._spent = self._spent_on_bulk = 0.0
        self._small: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._bulk: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._last_small = -math.inf
        self._refill_scheduled = False

    def turn(self, nanoseconds: float, bulk: bool = False) -> asyncio.Future[None] | None:
        """None if the work may be done now, and otherwise a future that is done once it may."""
        if bulk or nanoseconds > _SMALL_NANOSECONDS:
            if self._bulk or self._spent >= _NANOSECONDS_PER_ITERATION or self._spent_on_bulk >= self._bulk_limit():
                return self._wait_in(self._bulk, nanoseconds)
            self._spent_on_bulk += nanoseconds
        else:
            self._last_small = perf_counter()
            if self._small or self._spent >= _NANOSECONDS_PER_ITERATION:
                return self._wait_in(self._small, nanoseconds)
        self._spent += nanoseconds
        return None

    def spend(self, nanoseconds: float) -> None:
        """For further work by a request that has had its turn."""
        self._spent += nanoseconds
        if nanoseconds > _SMALL_NANOSECONDS:
            self._spent_on_bulk += nanoseconds

    def _bulk_limit(self) -> int:
        gives_way = perf_counter() - self._last_small < _SMALL_SECONDS
        return _BULK_NANOSECONDS_PER_ITERATION if gives_way else _NANOSECONDS_PER_ITERATION

    def _wait_in(self, line: deque[tuple[float, asyncio.Future[None]]], nanoseconds: float) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        line.append((nanoseconds, future))
        self._schedule_refill()
        return future

    def _schedule_refill(self) -> None:
        if not self._refill_scheduled:
            self._refill_scheduled = True
            asyncio.get_running_loop().call_soon(self._refill)

    def _refill(self) -> None:
        """What was overspent carries over. Bulk work goes first, so that small requests cannot starve it."""
        bulk_limit, self._refill_scheduled = self._bulk_limit(), False
        self._spent = max(0.0, self._spent - _NANOSECONDS_PER_ITERATION)
        self._spent_on_bulk = min(max(0.0, self._spent_on_bulk - bulk_limit), _NANOSECONDS_PER_ITERATION)
        while self._bulk and self._spent < _NANOSECONDS_PER_ITERATION and self._spent_on_bulk < bulk_limit:
            self._spent_on_bulk += self._start_next(self._bulk)
        while self._small and self._spent < _NANOSECONDS_PER_ITERATION:
            self._start_next(self._small)
        if self._bulk or self._small:
            self._schedule_refill()

    def _start_next(self, line: deque[tuple[float, asyncio.Future[None]]]) -> float:
        nanoseconds, future = line.popleft()
        if future.cancelled():
            return 0.0
        future.set_result(None)
        self._spent += nanoseconds
        return nanoseconds
