"""How much memory a process holds, in units of 10^6 bytes."""

import ctypes
import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path


def _megabytes(pid: int, file: str, key: str) -> float:
    return int(Path(f"/proc/{pid}/{file}").read_text().split(f"\n{key}:")[1].split()[0]) * 1024 / 1e6


def peak_megabytes() -> float:
    if sys.platform == "linux":  # where getrusage starts from the peak of the parent
        return resident_peak_megabytes(os.getpid())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def added_megabytes(call: Callable[[], object]) -> float:
    """The most that a call holds beyond what was there before. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)  # or it could reuse free memory unseen
    reset_peak(os.getpid())
    before = peak_megabytes()
    call()
    return peak_megabytes() - before


def resident_megabytes(pid: int) -> float:
    return _megabytes(pid, "status", "VmRSS")


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def resident_peak_megabytes(pid: int) -> float:
    return _megabytes(pid, "status", "VmHWM")


def _with_descendants(pid: int) -> list[int]:
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(each for child in children for each in _with_descendants(int(child)))]


def open_descriptors(pid: int) -> int:
    return sum(len(os.listdir(f"/proc/{each}/fd")) for each in _with_descendants(pid))


def proportional_megabytes(pid: int, with_files: bool = True) -> float:
    """Of a process and its descendants, with what they share counted once. Its share of the files that it maps
    changes as other programs come and go."""
    keys = ["Pss"] if with_files else ["Pss_Anon", "Pss_Shmem"]
    return sum(_megabytes(each, "smaps_rollup", key) for each in _with_descendants(pid) for key in keys)
