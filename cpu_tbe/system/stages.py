"""Where a request's time goes. A server gives each request a clock, and any code that works on it marks its stages."""

from contextvars import ContextVar
from time import perf_counter

STAGES = ("waiting", "parsing", "lookup", "head", "search", "reply")
WAITING, PARSING, LOOKUP, HEAD, SEARCH, REPLY, OTHER = range(len(STAGES) + 1)  # OTHER counts only in the total


class Clock:
    """It is always in one stage, and starts in WAITING. One thread at a time may use it."""

    __slots__ = ("_since", "seconds", "stage", "started")

    def __init__(self) -> None:
        self.seconds, self.stage = [0.0] * (OTHER + 1), WAITING
        self.started = self._since = perf_counter()

    def mark(self, stage: int) -> float:
        """The time from now until the next mark counts for this stage. Returns the present time."""
        now = perf_counter()
        self.seconds[self.stage] += now - self._since
        self.stage, self._since = stage, now
        return now

    def move(self, seconds: float, stage: int) -> None:
        """So much of the present stage's time has really gone to another."""
        self.seconds[stage] += seconds
        self._since += seconds


current_clock = ContextVar[Clock | None]("current_clock", default=None)


def mark(stage: int) -> None:
    """As `Clock.mark`, for the request that this task or thread works on. Outside a server it does nothing."""
    if clock := current_clock.get():
        clock.mark(stage)
