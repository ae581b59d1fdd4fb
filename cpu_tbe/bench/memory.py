"""How much memory a process holds, in units of 10^6 bytes."""

import ctypes
import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path


def _megabytes(file: str, key: str) -> float:
    return int(Path(file).read_text().split(f"\n{key}:")[1].split()[0]) * 1024 / 1e6


def peak_megabytes() -> float:
    if sys.platform == "linux":  # where getrusage starts from the peak of the parent
        return _megabytes("/proc/self/status", "VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def added_megabytes(call: Callable[[], object]) -> float:
    """The most that a call holds beyond what was there before. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)  # or it could reuse free memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = peak_megabytes()
    call()
    return peak_megabytes() - before


def resident_megabytes(pid: int) -> float:
    return _megabytes(f"/proc/{pid}/status", "VmRSS")


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def resident_peak_megabytes(pid: int) -> float:
    return _megabytes(f"/proc/{pid}/status", "VmHWM")


def _children(pid: int) -> list[int]:
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def open_descriptors(pid: int) -> int:
    """Of a process and its descendants."""
    return len(os.listdir(f"/proc/{pid}/fd")) + sum(map(open_descriptors, _children(pid)))


def allocated_megabytes(pid: int) -> float:
    """As `proportional_megabytes`, less the files that it maps, whose share changes as other programs come and go."""
    taken = sum(_megabytes(f"/proc/{pid}/smaps_rollup", key) for key in ("Pss_Anon", "Pss_Shmem"))
    return taken + sum(map(allocated_megabytes, _children(pid)))


def proportional_megabytes(pid: int) -> float:
    """Of a process and its descendants, with what they share counted once."""
    return _megabytes(f"/proc/{pid}/smaps_rollup", "Pss") + sum(map(proportional_megabytes, _children(pid)))
