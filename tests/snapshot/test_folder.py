import itertools

import numpy as np
import pytest
import xxhash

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
