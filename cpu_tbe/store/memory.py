"""Memory for rows and outputs: on a cache line always, and on huge pages where that is possible."""

import contextlib
import mmap
from pathlib import Path

import numpy as np

from cpu_tbe.arrays import CACHE_LINE, Bytes, address_of

HUGE_PAGE = 2 * 1024 * 1024
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MADV_HUGEPAGE") else 0)


def _aligned(raw: Bytes, size: int, alignment: int) -> Bytes:
    start = -address_of(raw) % alignment
    return raw[start : start + size]


def _ask_for_huge_pages(mapping: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)


def aligned_empty(size: int) -> Bytes:
    """Short-lived bytes from the heap, which reuses them without page faults."""
    return _aligned(np.empty(size + CACHE_LINE, np.uint8), size, CACHE_LINE)


def allocate(size: int) -> Bytes:
    """Long-lived bytes. Large ones are a mapping of their own, returned to the system with their last view."""
    if size < HUGE_PAGE:
        return aligned_empty(size)
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from None
    _ask_for_huge_pages(mapping)
    return _aligned(np.frombuffer(mapping, np.uint8), size, HUGE_PAGE)


def map_copy_on_write(path: Path) -> Bytes:
    """A file's bytes, read only when touched. Writes stay in this process."""
    with path.open("rb") as file:
        if _MAP_NORESERVE:  # else Linux refuses a private mapping that is larger than memory
            mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE, mmap.PROT_READ | mmap.PROT_WRITE)
        else:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    _ask_for_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)
