"""The "search" method: for each row, the scale and bias with the least squared error that a local search finds.

Min and max spend codes on a row's outliers. The search starts from a grid of narrower ranges, and improves each
by turns: round the values to codes, then fit scale and bias to those codes by least squares. The inner loop runs
across the candidates, so it vectorises without reordering any sum, and every CPU finds the same bytes.
"""

import numpy as np

from cpu_tbe.codegen.intrinsics import from_half, to_half
from cpu_tbe.codegen.jit import native
from cpu_tbe.system.arrays import Array, Floats

_SIDE = 4  # of the grid: each end of the range is pulled in by one of this many amounts
_CANDIDATES = _SIDE * _SIDE
_ROUNDS = 5
# One flat array holds a run of each of these, so that the compiler can see that they do not overlap.
_SCALE, _INVERSE, _BIAS, _CODES, _CODES_SQUARED, _MISSES, _PRODUCTS, _ERROR, _END = range(
    0, 9 * _CANDIDATES, _CANDIDATES
)
_ZERO = np.float32(0)


@native()
def new_workspace() -> Floats:
    return np.empty(_END, np.float32)


@native(inline=True)
def _propose(work: Floats, candidate: int, scale: np.float32, bias: np.float32) -> None:
    """Rounded to fp16 at once, so that the errors compared are those of rows that can be stored."""
    work[_SCALE + candidate], work[_BIAS + candidate] = from_half(to_half(scale)), from_half(to_half(bias))
    work[_INVERSE + candidate] = np.float32(1) / work[_SCALE + candidate]


@native(inline=True)
def _measure(row: Array, top: np.float32, work: Floats) -> None:
    for at in range(_CODES, _END):
        work[at] = 0
    for value in row:
        for candidate in range(_CANDIDATES):
            above = value - work[_BIAS + candidate]
            code = np.rint(min(max(above * work[_INVERSE + candidate], _ZERO), top))
            miss = above - code * work[_SCALE + candidate]
            work[_CODES + candidate] += code
            work[_CODES_SQUARED + candidate] += code * code
            work[_MISSES + candidate] += miss
            work[_PRODUCTS + candidate] += miss * code
            work[_ERROR + candidate] += miss * miss


@native(inline=True)
def _refit(count: np.float32, work: Floats) -> None:
    """Regress each candidate's misses on its codes, and move its scale and bias by the result."""
    for candidate in range(_CANDIDATES):
        codes, misses = work[_CODES + candidate], work[_MISSES + candidate]
        spread = count * work[_CODES_SQUARED + candidate] - codes * codes
        slope = (count * work[_PRODUCTS + candidate] - codes * misses) / spread if spread > 0 else _ZERO
        shift = (misses - slope * codes) / count
        _propose(work, candidate, work[_SCALE + candidate] + slope, work[_BIAS + candidate] + shift)


@native(borrows=True)
def best_header(
    row: Array, low: np.float32, high: np.float32, top: np.float32, work: Floats
) -> tuple[np.uint16, np.uint16]:
    """The fp16 bits of a scale and bias for codes 0 to `top`. They may be worse than min and max, or not finite."""
    total = _ZERO
    for value in row:
        total += value
    mean = total / np.float32(len(row))
    pull = min(np.float32(0.6), np.float32(5) / (top + np.float32(1))) / np.float32(_SIDE - 1)  # fewer codes, more gain
    for candidate in range(_CANDIDATES):
        start = low + (mean - low) * pull * np.float32(candidate // _SIDE)
        stop = high - (high - mean) * pull * np.float32(candidate % _SIDE)
        _propose(work, candidate, (stop - start) / top, start)
    least, scale, bias = np.float32(np.inf), np.float32(1), low
    for _ in range(_ROUNDS):
        _measure(row, top, work)
        for candidate in range(_CANDIDATES):
            if work[_ERROR + candidate] < least and work[_SCALE + candidate] > 0:
                least, scale, bias = work[_ERROR + candidate], work[_SCALE + candidate], work[_BIAS + candidate]
        _refit(np.float32(len(row)), work)
    return to_half(scale), to_half(bias)
