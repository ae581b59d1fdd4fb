"""How much memory and CPU the machine and its control groups allow this process."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMORY_FILES = (  # cgroup v2, v1
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def _cgroup_folders(system: Path) -> Iterator[Path]:
    """This process's control groups and their ancestors: a limit on any of them applies."""
    with contextlib.suppress(OSError, ValueError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            yield from (system / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def available_bytes(system: Path = Path("/")) -> float:
    """The least that the machine and each control group have left, counting file caches as free; or infinity."""
    room = [math.inf]
    with contextlib.suppress(OSError, ValueError, KeyError):
        room.append(1024 * _numbers(system / "proc/meminfo")["MemAvailable:"])
    for folder in _cgroup_folders(system):
        for limit, used, caches in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):  # absent, or "max"
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                room.append(left + sum(_numbers(folder / "memory.stat")[cache] for cache in caches))
    return min(room)


def cpu_quota(system: Path = Path("/")) -> float:
    """In cores, or infinity."""
    quotas = [math.inf]
    for folder in _cgroup_folders(system):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def usable_cpus(system: Path = Path("/")) -> int:
    """Cores allowed by both affinity and container quota. A part of a core is not worth a throttled thread."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cpu_quota(system))))
