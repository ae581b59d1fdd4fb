"""Run as a program: looks up tables that end or start at a protected page. A stray access kills it."""

import ctypes
import itertools
import mmap

import numpy as np

from cpu_tbe import TBE, Feature, Table
from cpu_tbe.kernels import driver
from tests.reference import FORMATS, HEADERLESS, assert_pooled, pool, values_of

libc = ctypes.CDLL(None, use_errno=True)


def guarded(array, at_end):
    """A copy of the array with a protected page right after it, or right before it."""
    inner = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, inner + mmap.PAGESIZE):
        assert libc.mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


def check(format, dim, at_end):
    floats = guarded(np.random.default_rng(dim).standard_normal((3, dim), np.float32), at_end)
    plain = Table.from_float("t", floats, format)
    plain.codec.encode(floats, guarded(plain.packed(), at_end))
    tbe = TBE([Table(plain.codec, guarded(plain.packed(), at_end))], [Feature("t", pooling="mean")], threads=1)
    tbe.plan.tuner.notice = lambda *_: None
    tbe.update({"t": {"ids": [0, 2], "rows": plain.packed()[[0, 2]], "format": format}})
    ids = guarded(np.array([0, 2, 2, 0, 1, 2, 0, 2, 2], np.int32), at_end)
    weights = guarded(np.linspace(1, 2, 9, dtype=np.float32), at_end)
    for offsets, own_weights, streams in itertools.product(
        (np.arange(10), np.array([0, 0, 9])), (None, weights), (0, 1)
    ):
        tbe.plan.descriptors[:, [driver.STREAMS, driver.EXPECT_ONE_ID]] = streams, 1
        out = guarded(np.zeros((len(offsets) - 1, dim), np.float32), at_end)
        tbe.lookup(ids, guarded(offsets, at_end), own_weights, out=out)
        assert_pooled(out, pool(values_of(plain), ids, offsets, own_weights, "mean"))


if __name__ == "__main__":
    cases = list(itertools.product(FORMATS, (1, 2, 5, 15, 17, 67, 261), (False, True)))
    cases += itertools.product(HEADERLESS, (64, 192), (False, True))
    for case in cases:
        check(*case)
    print(f"{len(cases)} tables checked")
