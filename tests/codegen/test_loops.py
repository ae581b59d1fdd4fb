"""Native functions, which are compiled our own way, still behave as Numba's do, and leave a user's alone."""

import sys

import numba
import numpy as np
import pytest

from cpu_tbe.codegen.intrinsics import address, fetch_add
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.codegen.parallel import on_threads
from cpu_tbe.kernels.threads import Threaded, new_cursor


@native()
def _doubled(value):
    return 2 * value


@native(readonly("int16"))
def _ends(values):
    pair = np.empty(2, np.int16)
    pair[0], pair[1] = _doubled(values[0]), max(values[-1], np.int16(0))
    return pair, values[1:]


@native(readonly("int16"))
def _first_end(values):
    return _ends(values)[0][0]


def test_a_function_is_called_from_python_and_from_other_loops():
    values = np.arange(3, 7, dtype=np.int16)
    references = sys.getrefcount(values)
    pair, rest = _ends(values)
    assert (pair.tolist(), rest.tolist(), _first_end(values)) == ([6, 6], [4, 5, 6], 6)
    assert sys.getrefcount(values) > references  # the view keeps it alive
    del rest
    assert sys.getrefcount(values) == references
    assert (_doubled(4), _doubled(0.25)) == (8, 0.5)
    with pytest.raises(TypeError, match="No matching definition"):
        _ends(np.zeros(3))


def test_a_users_loop_can_use_what_numba_compiled_for_ours():
    _ends.lower(())
    theirs = numba.njit(error_model="numpy")(lambda value: max(value, np.int16(0)) + len(np.empty(2, np.int16)))
    assert theirs(np.int16(5)) == 7


@native()
def _claim(cursor, size):
    return fetch_add(address(cursor), 1) + 10 * len(np.empty(size, np.uint8))


def _spread(workers, size):
    return on_threads(workers, _claim, (new_cursor(), size))


spread = Threaded(_spread, numba.int64)


@pytest.mark.parametrize("workers", [1, 2])
def test_threads_add_up_their_results_and_pass_on_an_error(workers):
    workers = min(workers, numba.config.NUMBA_NUM_THREADS)
    assert spread(workers, 1) == sum(range(workers)) + 10 * workers
    with pytest.raises(MemoryError):
        spread(workers, 1 << 60)
    assert numba.get_num_threads() == numba.config.NUMBA_NUM_THREADS
