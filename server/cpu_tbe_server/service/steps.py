"""Work whose cost comes to light as it goes, as a generator: before each step, it yields that step's nanoseconds."""

import math
from collections.abc import Generator
from typing import TypeAlias, TypeVar, cast

T = TypeVar("T")
Steps: TypeAlias = Generator[float, None, T]
LONG_STEP = math.inf  # the cost of one that must go to a thread


def finish(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return cast(T, done.value)
