"""Compiling for a kind of request that the model has not seen, where it holds up no other kind."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from cpu_tbe_server.errors import Overloaded
from cpu_tbe_server.service.query import Query


def _prepare(query: Query) -> None:
    query.model.prepare(query.batch, query.outputs)
    query.estimate()


class Compiler:
    """One thread compiles one program at a time, for the requests in turn. Only for the event loop."""

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting, self._waiting = max_waiting, 0
        self._thread = ThreadPoolExecutor(1, "cpu-tbe-compile")

    async def prepare(self, query: Query) -> None:
        """Compile all that the query needs, and work out its cost afresh."""
        if self._waiting >= self._max_waiting:
            raise Overloaded(
                f"{self._max_waiting:,} requests are already waiting for the model to be compiled for their contexts "
                "or outputs (--max-queue); try again shortly"
            )
        self._waiting += 1
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, _prepare, query)
        finally:
            self._waiting -= 1
