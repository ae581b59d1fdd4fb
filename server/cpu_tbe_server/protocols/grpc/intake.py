"""Taking calls from gRPC's library before working on any.

The library hands over one call at a time, each after some iterations of the event loop. Work makes iterations long, so
under overload calls would wait in the library, where no limit of ours sees them. Work is therefore held back while
calls keep coming. They then wait in our queue, which refuses what it cannot serve in time, and they can be merged.
"""

import asyncio
import json
from collections import deque
from collections.abc import Callable
from time import perf_counter

from grpc._cython.cygrpc import channelz_get_servers  # the call behind the package grpcio-channelz

MAX_PENDING_CALLS = 256  # in the library, which cancels any more
_CALLS_PER_LOOK = 16  # at how far behind we are
_HANDOVER_ITERATIONS = 4  # of the event loop, that the library takes to start a call which it has at hand
_RELEASED_AT_ONCE = 8
_TICK_SECONDS, _MOST_TICKS = 0.005, 2  # work is held for at most so many ticks in a row


class Intake:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._taken = self._lost = self._in_a_row = 0
        self._looks = deque[float](maxlen=MAX_PENDING_CALLS // _CALLS_PER_LOOK)  # their times, since it was last idle
        self.seconds_behind = 0.0  # that the calls in the library will wait there, roughly
        self._settled = 0  # the number of the latest call to have had an answer from the library
        self._held = deque[asyncio.Future[None]]()
        self._timer: asyncio.TimerHandle | None = None

    def take(self) -> int:
        """A call has been handed over. Returns its number."""
        self._taken, self._in_a_row = self._taken + 1, self._in_a_row + 1
        if not self._in_a_row % _CALLS_PER_LOOK:
            if self._looks:
                pending = min(_calls_started() - self._taken - self._lost, MAX_PENDING_CALLS)
                self.seconds_behind = pending * (perf_counter() - self._looks[0]) / _CALLS_PER_LOOK / len(self._looks)
            self._looks.append(perf_counter())
        return self._taken

    def settle(self, number: int) -> None:
        """Its message has come, or its refusal has gone. Any call that waited behind it is then at hand."""
        self._settled = max(self._settled, number)
        self._release_if_idle(_HANDOVER_ITERATIONS)

    def turn(self) -> asyncio.Future[None]:
        """Done once a call may be worked on. Ask for it straight after `settle`."""
        self._held.append(future := self._loop.create_future())
        return future

    def _release_if_idle(self, iterations: int = 0) -> None:
        if iterations:
            self._loop.call_soon(self._release_if_idle, iterations - 1 if self._settled == self._taken else 0)
        elif self._settled == self._taken:
            self._in_a_row, self.seconds_behind = 0, 0.0
            self._looks.clear()
            self._release()
        elif self._held and not self._timer:
            self._timer = self._loop.call_later(_TICK_SECONDS, self._tick, self._taken, 1)

    def _tick(self, taken_before: int, ticks: int) -> None:
        """Neither a slow sender nor an endless flood may hold the others for long."""
        if self._taken == taken_before or ticks == _MOST_TICKS:
            self._release()
        else:
            self._timer = self._loop.call_later(_TICK_SECONDS, self._tick, self._taken, ticks + 1)

    def _release(self) -> None:
        for _ in range(min(len(self._held), _RELEASED_AT_ONCE)):
            if not (future := self._held.popleft()).cancelled():
                future.set_result(None)
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._held:
            self._loop.call_soon(self._release_if_idle)

    async def count_lost(self, count: Callable[[int], None]) -> None:
        """For ever, the calls that were cancelled before they were handed over, by their callers or by the library.

        Until a second passes with no call, some of those that are missing may yet come, and are not counted.
        """
        while True:
            started, taken = _calls_started(), self._taken
            for _ in range(4):  # one long pause of the process must not pass for a quiet second
                await asyncio.sleep(0.25)
            lost = started - self._taken - (0 if self._taken == taken else MAX_PENDING_CALLS)
            if lost > self._lost:
                count(lost - self._lost)
                self._lost = lost


def _calls_started() -> int:
    return sum(int(server["data"].get("callsStarted", 0)) for server in json.loads(channelz_get_servers(0))["server"])
