"""Long work that gives way to requests where they share a core, and runs at full speed where they do not."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
_NICENESS = 10  # a tenth of a contested core; with less, it could hold the GIL for long without running
_STARVED_SECONDS = 0.25  # for one step
_own = threading.local()  # of a thread of `in_background`: `idle`, a pool of one thread


def lower_priority(niceness: int = _NICENESS) -> None:
    """Lower this thread's priority for the rest of its life."""
    if sys.platform == "linux":  # elsewhere the whole process would be lowered
        with contextlib.suppress(OSError):
            os.nice(niceness)


def in_background(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Wait for `function`. It gets a thread of its own, as only root may raise a priority again."""
    if threading.current_thread() is threading.main_thread():  # at start-up, where a signal must interrupt it
        return function(*arguments)
    with (
        ThreadPoolExecutor(1, "idle", _become_idle) as idle,
        ThreadPoolExecutor(1, "background", _start, (idle,)) as pool,
    ):
        return pool.submit(function, *arguments).result()


def when_idle(step: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """A short step of long work, which holds no lock. Inside `in_background`, any request interrupts it at once.

    A low priority alone lets it keep the core until the next tick. But a thread that runs only on an idle core can
    starve, so once a step has, the rest run in the caller.
    """
    if (idle := getattr(_own, "idle", None)) is None:
        return step(*arguments)
    started = time.monotonic()
    result: Result = idle.submit(step, *arguments).result()
    if time.monotonic() - started > _STARVED_SECONDS:
        _own.idle = None
    return result


def _start(idle: ThreadPoolExecutor) -> None:
    lower_priority()
    _own.idle = idle


def _become_idle() -> None:
    with contextlib.suppress(OSError, AttributeError):  # a system without that policy
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
