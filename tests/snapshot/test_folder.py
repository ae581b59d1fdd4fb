import itertools
import os
import stat

import numpy as np
import pytest
import xxhash

import cpu_tbe
from cpu_tbe.snapshot.folder import _in_huge_pages, write_file
from cpu_tbe.system.huge_pages import HUGE_PAGE


@pytest.mark.parametrize(
    "sizes",
    [[], [0, 5, 0], [HUGE_PAGE, HUGE_PAGE], [1, HUGE_PAGE - 1, 7], [100, 3 * HUGE_PAGE + 9, 4], [HUGE_PAGE // 3] * 10],
)
def test_a_file_is_written_whole_and_in_huge_pages(sizes, tmp_path):
    chunks = [np.random.default_rng(number).bytes(size) for number, size in enumerate(sizes)]
    record, whole = write_file(tmp_path / "file", chunks), b"".join(chunks)
    assert (tmp_path / "file").read_bytes() == whole
    assert (record.bytes, record.xxh3_128) == (len(whole), xxhash.xxh3_128_hexdigest(whole))
    *cuts, _ = itertools.accumulate(map(len, _in_huge_pages(chunks)))
    assert not any(cut % HUGE_PAGE for cut in cuts)


def test_new_parent_folders_are_synced(tmp_path, monkeypatch):
    synced, real = set(), os.fsync

    def fsync(descriptor):
        if stat.S_ISDIR((found := os.fstat(descriptor)).st_mode):
            synced.update((found.st_ino, name) for name in os.listdir(descriptor))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    path = tmp_path / "models/shop/1"
    cpu_tbe.Model.from_tbe(cpu_tbe.TBE([cpu_tbe.Table.from_float("t", [[1.0]])])).save(path)
    assert {(folder.parent.stat().st_ino, folder.name) for folder in (path, *path.parents[:2])} <= synced
