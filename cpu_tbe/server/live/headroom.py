"""Whether another copy of a model fits in memory. Linux would grant it regardless, and then kill the process."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

from cpu_tbe.server.live.errors import NotEnoughMemory

_SPARE_BYTES = 64 << 20  # for compiling, and for the requests that go on meanwhile
_PATIENCE_SECONDS = 1.0  # the weights that the last refresh replaced may be on their way out
_CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def _cgroup_room(system: Path) -> Iterator[int]:
    for line in (system / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            folder = system / "sys/fs/cgroup" / controllers / each
            for limit, used, caches in _CGROUP_FILES:
                with contextlib.suppress(OSError, ValueError, KeyError):  # absent, or "max"
                    room = int((folder / limit).read_text()) - int((folder / used).read_text())
                    yield room + sum(_numbers(folder / "memory.stat")[cache] for cache in caches)


def available_bytes(system: Path = Path("/")) -> float:
    """The least that the machine and each control group have left, counting file caches as free; or infinity."""
    room = [math.inf]
    with contextlib.suppress(OSError, ValueError, KeyError):
        room.append(1024 * _numbers(system / "proc/meminfo")["MemAvailable:"])
    with contextlib.suppress(OSError, ValueError):
        room += _cgroup_room(system)
    return min(room)


def require_room(size: int, what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (room := available_bytes()) < size + _SPARE_BYTES:
        if time.monotonic() > deadline:
            raise NotEnoughMemory(
                f"{what} needs {(size + _SPARE_BYTES) / 1e6:,.0f} MB of memory, and {room / 1e6:,.0f} MB are free; "
                "a running model can instead take a delta (`cpu-tbe diff`, `cpu-tbe push`), with no second copy"
            )
        time.sleep(0.1)
