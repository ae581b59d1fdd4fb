"""Asking Linux for huge pages, and counting those that it gave.

A lookup in a large table misses the TLB for nearly every row unless the table is on huge pages. Linux gives none to
shared memory by default, but since 6.1 MADV_COLLAPSE makes them whatever the host's settings say.
"""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cpu_tbe.system.arrays import Array, address_of
from cpu_tbe.system.background import when_idle

HUGE_PAGE = 2 * 1024 * 1024
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 14, 23, 25
_MAX_FAILURES = 8  # in a row; each makes the kernel compact memory in vain, which is slow
_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) .*\n((?:\w+:.*\n)+)", re.MULTILINE)
_RESIDENT = re.compile(r"^Rss: +(\d+) kB", re.MULTILINE)
_HUGE = re.compile(r"^(?:AnonHugePages|ShmemPmdMapped|FilePmdMapped): +(\d+) kB", re.MULTILINE)


class MemoryUse(NamedTuple):
    resident_bytes: int
    huge_page_bytes: int


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _advise(address: int, size: int, advice: int) -> bool:
    """Whether the advice was taken."""
    return sys.platform == "linux" and not libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def prefer_huge_pages(memory: Array) -> None:
    """Ask for them at each first touch, where the host allows that. `memory` starts on a page, and is not touched."""
    _advise(address_of(memory), memory.nbytes, _MADV_HUGEPAGE)


def commit_huge_pages(memory: Array) -> None:
    """Put each whole huge page of this contiguous array on one now, if Linux can. Its contents do not change.

    That takes the memory, so leave out what should stay untouched. It is many times faster before the memory is filled.
    Other processes that map the same shared memory get the huge pages too.
    """
    start, failures = address_of(memory), 0
    for page in range(start + -start % HUGE_PAGE, start + memory.nbytes - HUGE_PAGE + 1, HUGE_PAGE):
        failures = 0 if when_idle(_commit, page) else failures + 1
        if failures == _MAX_FAILURES:
            return


def _commit(page: int) -> bool:
    _advise(page, 1, _MADV_POPULATE_WRITE)  # an empty range cannot be collapsed
    return _advise(page, HUGE_PAGE, _MADV_COLLAPSE)


def memory_use(arrays: Iterable[Array]) -> MemoryUse | None:
    """Of the mappings that hold these arrays, in this process. None where the system does not tell."""
    spans = [(address_of(array), address_of(array) + array.nbytes) for array in arrays]
    with contextlib.suppress(OSError):
        mappings = _MAPPING.findall(Path("/proc/self/smaps").read_text(errors="replace"))
        found = "".join(
            fields
            for low, high, fields in mappings
            if any(start < int(high, 16) and int(low, 16) < stop for start, stop in spans)
        )
        return MemoryUse(*(1024 * sum(map(int, field.findall(found))) for field in (_RESIDENT, _HUGE)))
    return None
