"""What explains a request afterwards: its id, the times of its stages, and the log of slow ones."""

import logging
import math
import random
import re
from collections.abc import Mapping
from time import perf_counter
from typing import Any, TypeAlias

from cpu_tbe.system.stages import STAGES, Clock

Headers: TypeAlias = Mapping[bytes, bytes]  # by names in lower case
# A caller's text reaches a reply or the log only if it is one of these.
_REQUEST_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_SERVER_TIMING = ", ".join(f"{name};dur=%.3f" for name in (*STAGES, "total")).encode()
_SLOW_LINES_PER_SECOND = 10
_log = logging.getLogger("cpu_tbe.server")


def request_id(headers: Headers) -> bytes:
    given = headers.get(b"x-request-id")
    return given if given and _REQUEST_ID.fullmatch(given) else b"%016x" % random.getrandbits(64)


def trace_headers(id: bytes, clock: Clock, seconds: float) -> tuple[tuple[bytes, bytes], ...]:
    """For a reply that is ready `seconds` after its clock started."""
    times = [1e3 * stage for stage in clock.seconds]
    times[-1] = 1e3 * seconds
    return (b"x-request-id", id), (b"server-timing", _SERVER_TIMING % tuple(times))


def trace_fields(id: bytes, headers: Headers, clock: Clock) -> dict[str, Any]:
    """For the log."""
    fields: dict[str, Any] = {"id": id.decode()}
    if _TRACEPARENT.fullmatch(traceparent := headers.get(b"traceparent", b"")):
        fields["traceparent"] = traceparent.decode()
    return fields | {f"{name}_ms": round(1e3 * stage, 3) for name, stage in zip(STAGES, clock.seconds, strict=False)}


class SlowLog:
    """Under overload every request is slow, so only some lines a second are written. Only for the event loop."""

    def __init__(self) -> None:
        self._second_ends, self._lines, self._left_out = -math.inf, 0, 0

    def write(self, fields: dict[str, Any]) -> None:
        if (now := perf_counter()) >= self._second_ends:
            self._second_ends, self._lines = now + 1, 0
        if self._lines == _SLOW_LINES_PER_SECOND:
            self._left_out += 1
            return
        _log.warning(
            "slow request", extra={"fields": fields | ({"left_out": self._left_out} if self._left_out else {})}
        )
        self._lines, self._left_out = self._lines + 1, 0
