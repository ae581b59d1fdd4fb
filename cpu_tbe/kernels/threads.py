"""How many threads we may use, and the one door into Numba's thread pool."""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

import numba
import numpy as np

from cpu_tbe.codegen.jit import native, warm
from cpu_tbe.codegen.parallel import link_pool
from cpu_tbe.system.arrays import Ints

Result = TypeVar("Result")

# Below this much work for each thread, waking the pool costs more than it saves.
NANOSECONDS_PER_WORKER = 60_000
# OpenMP's idle threads would spin for milliseconds. This has them sleep after about as long as it takes to wake one.
_BRIEF_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "3000"}


class _Pool:
    """Numba's threads, lent to one caller at a time: its workqueue layer aborts the process on a second."""

    def __init__(self) -> None:
        self.free = threading.Lock()
        self.usable = True
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        # GNU OpenMP kills a child that uses a pool started in its parent, and TBB's behaviour is undefined.
        self.free = threading.Lock()
        try:
            numba.threading_layer()
        except ValueError:  # never started
            return
        self.usable = False


_pool = _Pool()


@cache
def _start_pool() -> int:
    """Start the threads and return how many there are."""
    defaults = {name: value for name, value in _BRIEF_SPINNING.items() if name not in os.environ}
    defaults = {} if "OMP_WAIT_POLICY" in os.environ else defaults
    os.environ.update(defaults)
    try:
        numba.get_num_threads()
    finally:
        for name in defaults:
            del os.environ[name]
    link_pool()
    return int(numba.config.NUMBA_NUM_THREADS)


def workers_for(nanoseconds: float, threads: int) -> int:
    """How many of `threads` a call of this estimated length should use."""
    return max(1, min(threads, int(nanoseconds / NANOSECONDS_PER_WORKER)))


@native()
def new_cursor() -> Ints:
    """A counter from which workers claim their next piece."""
    cursor = np.empty(1, np.int64)
    cursor[0] = 0
    return cursor


class Threaded(Generic[Result]):
    """A native function that gives its first argument, a number of workers, to `on_threads`.

    A caller that finds the pool busy runs as the only worker, as the cores are then busy too.
    """

    def __init__(self, function: Callable[..., Result], *argument_types: Any) -> None:
        self.function = native(numba.int64, *argument_types)(function)

    def __call__(self, workers: int, *arguments: Any) -> Result:
        if workers > 1 and _pool.usable and _pool.free.acquire(blocking=False):
            try:
                workers = min(workers, _start_pool())
                before = numba.get_num_threads()
                try:
                    return self.function(workers, *arguments)
                finally:
                    numba.set_num_threads(before)  # the pool leaves its number in this thread, for the user's loops
            finally:
                _pool.free.release()
        return self.function(1, *arguments)

    def warm(self, threads: int) -> None:
        """Compile and start now whatever calls with up to `threads` workers will need."""
        warm(self.function)
        if threads > 1 and _pool.usable:
            with _pool.free:
                _start_pool()
