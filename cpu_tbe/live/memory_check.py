"""Whether another copy of a model fits in memory. Linux would grant it regardless, and then kill the process."""

import time

from cpu_tbe.live.errors import NotEnoughMemory
from cpu_tbe.system.cgroups import available_bytes

_SPARE_BYTES = 64 << 20  # for compiling, and for the requests that go on meanwhile
_PATIENCE_SECONDS = 1.0  # the weights that the last refresh replaced may be on their way out


def require_room(size: int, what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (room := available_bytes()) < size + _SPARE_BYTES:
        if time.monotonic() > deadline:
            raise NotEnoughMemory(
                f"{what} needs {(size + _SPARE_BYTES) / 1e6:,.0f} MB of memory, and {room / 1e6:,.0f} MB are free; "
                "a running model can instead take a delta (`cpu-tbe diff`, `cpu-tbe push`), with no second copy"
            )
        time.sleep(0.1)
