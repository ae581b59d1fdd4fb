"""Memory for rows and outputs: on a cache line always, and on huge pages where that is possible."""

import mmap
from pathlib import Path

import numpy as np

from cpu_tbe.system.arrays import CACHE_LINE, Bytes, address_of
from cpu_tbe.system.huge_pages import HUGE_PAGE, prefer_huge_pages

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MADV_HUGEPAGE") else 0)


def _aligned(raw: Bytes, size: int, alignment: int) -> Bytes:
    start = -address_of(raw) % alignment
    return raw[start : start + size]


def _private_mapping(descriptor: int, size: int, sparse: bool) -> Bytes:
    if sparse and _MAP_NORESERVE:  # else Linux refuses one that is larger than memory
        mapping = mmap.mmap(descriptor, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    else:
        mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
    return np.frombuffer(mapping, np.uint8)


def aligned_empty(size: int, alignment: int = CACHE_LINE) -> Bytes:
    """Short-lived bytes from the heap, which reuses them without page faults."""
    return _aligned(np.empty(size + alignment, np.uint8), size, alignment)


def allocate(size: int) -> Bytes:
    """Long-lived bytes. Large ones are a mapping of their own, returned to the system with their last view."""
    return aligned_empty(size) if size < HUGE_PAGE else allocate_zeros(size, sparse=False)


def allocate_zeros(size: int, sparse: bool = True) -> Bytes:
    """A mapping that takes memory only where it is touched. A `sparse` one may be larger than memory."""
    try:
        mapping = _private_mapping(-1, size + HUGE_PAGE, sparse)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from None
    # Leaving out the slack also keeps Linux from merging this mapping with the next, so each can be measured.
    prefer_huge_pages(memory := _aligned(mapping, size, HUGE_PAGE))
    return memory


def map_copy_on_write(path: Path) -> Bytes:
    """A file's bytes, read only when touched. Writes stay in this process."""
    with path.open("rb") as file:
        prefer_huge_pages(memory := _private_mapping(file.fileno(), 0, sparse=True))
    return memory
