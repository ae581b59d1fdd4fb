"""Long work that gives way to requests where they share a core, and runs at full speed where they do not."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
_NICENESS = 10  # a tenth of a contested core; with less, it could hold the GIL for long without running


def lower_priority(niceness: int = _NICENESS) -> None:
    """Lower this thread's priority for the rest of its life."""
    if sys.platform == "linux":  # elsewhere the whole process would be lowered
        with contextlib.suppress(OSError):
            os.nice(niceness)


def in_background(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Wait for `function`. It gets a thread of its own, as only root may raise a priority again."""
    if threading.current_thread() is threading.main_thread():  # at start-up, where a signal must interrupt it
        return function(*arguments)
    with ThreadPoolExecutor(1, "background", lower_priority) as pool:
        return pool.submit(function, *arguments).result()
