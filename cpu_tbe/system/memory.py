"""Memory for rows and outputs: on a cache line always, and on huge pages where that is possible."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from cpu_tbe.system.arrays import CACHE_LINE, Bytes, address_of
from cpu_tbe.system.huge_pages import HUGE_PAGE, libc, prefer_huge_pages

Allocator: TypeAlias = Callable[[int], Bytes]  # gives zeroed memory, which other processes may share
_MAP_FIXED = 0x10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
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


def reuse_freed_memory(largest: int, total: int) -> None:
    """Let the heap keep `total` bytes, in blocks up to the `largest`, which glibc would unmap and fault back in."""
    if os.name == "posix" and (mallopt := getattr(libc(), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, largest)
        mallopt(_M_TRIM_THRESHOLD, total)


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


def allocate_scattered(size: int) -> Bytes:
    """Zeros of any size, to be written here and there. Huge pages would soon make all of it take memory."""
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with contextlib.suppress(OSError, AttributeError):  # a system without them
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def allocate_parts(allocator: Allocator, sizes: Mapping[str, int]) -> dict[str, Bytes]:
    """Parts of one block, each on a cache line. For no parts, nothing is allocated."""
    starts, end = {}, 0
    for name, size in sizes.items():
        starts[name], end = end, end + size + -size % CACHE_LINE
    block = allocator(end) if sizes else aligned_empty(0)
    return {name: block[start : start + sizes[name]] for name, start in starts.items()}


def map_copy_on_write(path: Path) -> Bytes:
    """A file's bytes, read only when touched. Writes stay in this process."""
    with path.open("rb") as file:
        prefer_huge_pages(memory := _private_mapping(file.fileno(), 0, sparse=True))
    return memory


def map_over(memory: Bytes, descriptor: int, flags: int, offset: int = 0) -> None:
    """Map a file in place of some of `allocate_zeros`' memory, with which it is unmapped. Both start on a page."""
    address, size = ctypes.c_void_p(address_of(memory)), ctypes.c_size_t(len(memory))
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    if libc().mmap(address, size, protection, flags | _MAP_FIXED, descriptor, ctypes.c_long(offset)) == -1:
        raise MemoryError(f"cannot map {len(memory):,} bytes: {os.strerror(ctypes.get_errno())}")
    prefer_huge_pages(memory)


def map_with_room(path: Path, part: range, size: int) -> Bytes:
    """`size` bytes that start with this part of a file, as `map_copy_on_write` gives it. The rest is arbitrary."""
    lead = part.start % HUGE_PAGE
    memory = allocate_zeros(lead + size)
    with path.open("rb") as file:
        if os.name != "posix":
            file.seek(part.start)
            file.readinto(memory[lead : lead + len(part)].data)
        elif part:
            map_over(memory[: lead + len(part)], file.fileno(), mmap.MAP_PRIVATE | _MAP_NORESERVE, part.start - lead)
    return memory[lead:]


def release_pages(memory: Bytes) -> None:
    """Give back the whole pages in part of a mapping, shared or private, where the system can. They stay usable."""
    lead = -address_of(memory) % mmap.PAGESIZE
    if hasattr(mmap, "MADV_REMOVE") and (size := (len(memory) - lead) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        span = ctypes.c_void_p(address_of(memory) + lead), ctypes.c_size_t(size)
        if libc().madvise(*span, mmap.MADV_REMOVE):  # which only shared memory takes
            libc().madvise(*span, mmap.MADV_DONTNEED)
