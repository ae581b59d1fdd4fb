"""The memory in which workers keep their metrics, and the supervisor tells them of crash loops."""

import mmap
import os
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from cpu_tbe.system.shared_memory import SharedBlock
from cpu_tbe_server.service.counts import COUNTS_BYTES, Counts
from cpu_tbe_server.service.peers import Peers


class Board:
    """It can be given to a process that is being spawned."""

    def __init__(self, workers: int, descriptor: Any = None) -> None:
        size = workers * COUNTS_BYTES + 8
        self._block = SharedBlock(descriptor.detach() if descriptor else os.memfd_create("metrics"))
        os.ftruncate(self._block.descriptor, size)
        memory = np.frombuffer(mmap.mmap(self._block.descriptor, size), np.uint8)  # small pages, as few are used
        self._counts, self._crashing = np.split(memory[:-8], workers), memory[-8:].data.cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return Board, (len(self._counts), DupFd(self._block.descriptor))

    def report_crashing(self, workers: int) -> None:
        self._crashing[0] = workers

    def peers_of(self, number: int, why_no_supervisor: Callable[[], str | None]) -> Peers:
        return Peers(list(map(Counts, self._counts)), number, why_no_supervisor, self._why_workers_fail)

    def _why_workers_fail(self) -> str | None:
        if not (crashing := self._crashing[0]):
            return None
        return f"{crashing} of {len(self._counts)} workers keep dying soon after they start; the server's log says how"
