"""Huge pages for shared memory, against what /proc says."""

import mmap
import os
import re
import sys
from pathlib import Path

import pytest

from cpu_tbe.system.huge_pages import HUGE_PAGE, commit_huge_pages, memory_use
from cpu_tbe.system.memory import allocate_zeros
from cpu_tbe.system.shared_memory import SharedBlock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="huge pages need Linux")


def can_collapse():
    """Whether this kernel has MADV_COLLAPSE, and lets this process use it."""
    with mmap.mmap(-1, 2 * HUGE_PAGE, mmap.MAP_PRIVATE) as memory:
        memory.write(bytes(2 * HUGE_PAGE))
        try:
            memory.madvise(25)
        except OSError:
            return False
    return "[deny]" not in Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled").read_text()


def shared_huge_bytes(pid):
    return 1024 * int(re.search(r"ShmemPmdMapped: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])


def test_every_mapping_of_a_block_gets_its_huge_pages_and_the_rest_stays_untouched():
    block = SharedBlock.new(16 * HUGE_PAGE + 100)
    ours, theirs = block.map(), block.map()
    ours[HUGE_PAGE + 5] = 7
    commit_huge_pages(ours[1 : 4 * HUGE_PAGE + 1])
    assert theirs[HUGE_PAGE : 4 * HUGE_PAGE].sum() == 7
    for memory in (ours, theirs):
        assert memory_use([memory]).huge_page_bytes == 3 * HUGE_PAGE or not can_collapse()
    assert os.fstat(block.descriptor).st_blocks * 512 <= 3 * HUGE_PAGE


def test_neighbouring_mappings_are_measured_apart():
    arrays = [allocate_zeros(count * HUGE_PAGE) for count in (1, 2, 3)]
    for array in arrays:
        array[:] = 1
    assert [memory_use([array]).resident_bytes for array in arrays] == [array.nbytes for array in arrays]
    assert memory_use(arrays).resident_bytes == 6 * HUGE_PAGE


def test_a_block_is_unmapped_with_its_last_view():
    block = SharedBlock.new(HUGE_PAGE)
    view, inode = block.map()[10:], f" {os.fstat(block.descriptor).st_ino} "
    assert inode in Path("/proc/self/maps").read_text()
    del view
    assert inode not in Path("/proc/self/maps").read_text()
