"""Bounds on the work in hand. Reads and writes each have a lane, so that a flood of one cannot shut out the other."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from cpu_tbe.server.errors import Overloaded

Result = TypeVar("Result")


class Lane:
    """Counts requests and their bytes, and has the threads for long ones. Used only on the event loop."""

    def __init__(self, name: str, requests: int, size: int, threads: int) -> None:
        self._name, self._max_requests, self._max_bytes = name, requests, size
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=f"cpu-tbe-{name}")
        self.requests = self.bytes = 0

    def check_room(self) -> None:
        if self.requests >= self._max_requests:
            raise Overloaded(f"{self.requests:,} {self._name} are already waiting (--max-queue); try again shortly")

    def reserve(self, size: int) -> None:
        if self.bytes + size > self._max_bytes:
            raise Overloaded(f"other {self._name} already hold {self.bytes:,} bytes; try again shortly")
        self.bytes += size

    def in_thread(self, function: Callable[..., Result], *arguments: Any) -> Awaitable[Result]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
