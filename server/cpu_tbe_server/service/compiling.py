"""Compiling for a kind of request that the model has not seen, where it holds up no other kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cpu_tbe.errors import ConfigError, InvalidInput
from cpu_tbe.graph.network import MAX_PROGRAMS
from cpu_tbe_server.errors import Overloaded, TooLarge
from cpu_tbe_server.service.query import Query

T = TypeVar("T")
_LONG_SEQUENCE = 1024  # compiling takes time in proportion to the length, so longer ones have a thread to themselves


class Compiler:
    """Each thread compiles one program at a time, for its requests in turn. Only for the event loop."""

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._threads = [ThreadPoolExecutor(1, "cpu-tbe-compile") for _ in ("short", "long")]
        self._waiting = [0, 0]

    async def prepare(self, query: Query) -> None:
        """Compile all that the query needs, and work out its cost afresh."""
        programs = await self._in_thread(False, query.model.programs_for, query.batch, query.outputs)
        if len(programs) > MAX_PROGRAMS:
            raise TooLarge(
                f"the request has sequences of {len(programs):,} different lengths; the limit is {MAX_PROGRAMS}, so "
                "split it, or pad them to fewer lengths"
            )
        for program in programs:
            try:
                await self._in_thread(program.longest > _LONG_SEQUENCE, program.prepare)
            except ConfigError as error:
                raise InvalidInput(f"the model cannot run a sequence of {program.longest:,} steps: {error}") from None
        await self._in_thread(False, query.estimate)

    async def run(self, work: Callable[[], T]) -> T:
        """For a query whose programs are too large to be kept together, and so are compiled again as it runs."""
        return await self._in_thread(True, work)

    async def _in_thread(self, is_long: bool, function: Callable[..., T], *arguments: object) -> T:
        if self._waiting[is_long] >= self._max_waiting:
            raise Overloaded(
                f"{self._max_waiting:,} requests are already waiting for the model to be compiled for their contexts, "
                "outputs or lengths (--max-queue); try again shortly"
            )
        self._waiting[is_long] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads[is_long], function, *arguments)
        finally:
            self._waiting[is_long] -= 1
