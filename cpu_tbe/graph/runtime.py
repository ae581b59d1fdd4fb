"""The one native call that runs a program: what samples share, then blocks of samples, then the few left over."""

import math

import numpy as np

from cpu_tbe.codegen.intrinsics import address, call, copy_bytes, fetch_add, load_float
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.codegen.parallel import on_threads
from cpu_tbe.graph.kernels.base import BLOCK, FLOAT, LINE
from cpu_tbe.kernels.threads import Threaded, new_cursor
from cpu_tbe.system.arrays import Floats, Ints

KERNEL, TABLE, COUNT, DEPTH, WEIGHTS, CALL_COLUMNS = range(6)
# A program's sizes, in elements. Each input is the floats that all samples share, then a row for each sample.
SHARED_POOLED, SHARED_FLOATS, POOLED, FLOATS, SHARED_SIZE, SAMPLE_SIZE, SHARED_CALLS, LOAD_BLOCK = range(8)
MOST_LONE_SAMPLES = 3  # more than these cost less as a block, spare lanes and all


@native(inline=True, borrows=True)
def _run_calls(calls: Ints, shared: int, samples: int) -> None:
    for at in range(len(calls)):
        call(
            calls[at, KERNEL],
            (shared, samples, calls[at, TABLE], calls[at, COUNT], calls[at, DEPTH], calls[at, WEIGHTS]),
        )


@native(borrows=True)
def _store(outputs: Ints, first: int, step: int, out: Floats) -> None:
    for row in range(len(out)):
        for column in range(len(outputs)):
            out[row, column] = load_float(first + outputs[column] * step + row * FLOAT)


@native()
def _run_blocks(
    sizes: Ints, calls: Ints, outputs: Ints, cursor: Ints, shared: int, pooled: int, floats: int, out: Floats
) -> None:
    scratch = np.empty((sizes[SAMPLE_SIZE] + 1) * BLOCK, np.float32)
    _claim_blocks(sizes, calls, outputs, cursor, shared, pooled, floats, out, scratch)


@native(borrows=True)
def _claim_blocks(
    sizes: Ints,
    calls: Ints,
    outputs: Ints,
    cursor: Ints,
    shared: int,
    pooled: int,
    floats: int,
    out: Floats,
    scratch: Floats,
) -> None:
    samples = address(scratch) + LINE - 1 & -LINE
    while True:
        first = fetch_add(address(cursor), BLOCK)
        if first >= len(out):
            return
        count = min(BLOCK, len(out) - first)
        call(sizes[LOAD_BLOCK], (pooled + first * sizes[POOLED] * FLOAT, count, sizes[POOLED], samples))
        call(
            sizes[LOAD_BLOCK],
            (floats + first * sizes[FLOATS] * FLOAT, count, sizes[FLOATS], samples + sizes[POOLED] * LINE),
        )
        _run_calls(calls, shared, samples)
        _store(outputs, samples, LINE, out[first : first + count])


@native(borrows=True)
def _run_shared(sizes: Ints, calls: Ints, constants: Floats, pooled: int, floats: int, scratch: Floats) -> int:
    shared = address(scratch) + LINE - 1 & -LINE
    copy_bytes(shared, address(constants), FLOAT * len(constants))
    copy_bytes(shared + FLOAT * len(constants), pooled, FLOAT * sizes[SHARED_POOLED])
    copy_bytes(shared + FLOAT * (len(constants) + sizes[SHARED_POOLED]), floats, FLOAT * sizes[SHARED_FLOATS])
    _run_calls(calls[: sizes[SHARED_CALLS]], shared, shared)
    return int(shared)


@native(borrows=True)
def _run_lone(
    sizes: Ints,
    calls: Ints,
    outputs: Ints,
    shared: int,
    pooled: int,
    floats: int,
    first: int,
    out: Floats,
    _scratch: Floats,  # keeps the memory at `shared` alive
) -> int:
    """The rows from `first` on. Returns the first of all rows that has a result that is not finite, or -1."""
    sample = shared + FLOAT * sizes[SHARED_SIZE]
    for row in range(first, len(out)):
        copy_bytes(sample, pooled + row * sizes[POOLED] * FLOAT, sizes[POOLED] * FLOAT)
        copy_bytes(sample + sizes[POOLED] * FLOAT, floats + row * sizes[FLOATS] * FLOAT, sizes[FLOATS] * FLOAT)
        _run_calls(calls[sizes[SHARED_CALLS] :], shared, shared)
        _store(outputs, sample, FLOAT, out[row : row + 1])
    for row in range(len(out)):
        for column in range(out.shape[1]):
            if not math.isfinite(out[row, column]):
                return row
    return -1


@native()
def _new_scratch(sizes: Ints, lone: bool) -> Floats:
    """Zeros, as a vector may stick out past its operand, and arbitrary bits can be slow to compute with."""
    return np.zeros(sizes[SHARED_SIZE] + (sizes[SAMPLE_SIZE] if lone else 0) + BLOCK, np.float32)


def _run(
    workers: int,
    sizes: Ints,
    lone_calls: Ints,
    block_calls: Ints,
    outputs: Ints,
    constants: Floats,
    pooled: Floats,
    floats: Floats,
    out: Floats,
) -> int:
    rest = len(out) % BLOCK
    in_blocks = len(out) - (rest if rest <= MOST_LONE_SAMPLES else 0)
    scratch, cursor = _new_scratch(sizes, in_blocks < len(out)), new_cursor()
    shared = _run_shared(sizes, lone_calls, constants, address(pooled), address(floats), scratch)
    pooled_rows, float_rows = (
        address(pooled) + FLOAT * sizes[SHARED_POOLED],
        address(floats) + FLOAT * sizes[SHARED_FLOATS],
    )
    blocks = out[:in_blocks]
    if in_blocks:
        on_threads(workers, _run_blocks, (sizes, block_calls, outputs, cursor, shared, pooled_rows, float_rows, blocks))
    return _run_lone(sizes, lone_calls, outputs, shared, pooled_rows, float_rows, in_blocks, out, scratch)


_INTS, _CALLS, _FLOATS = readonly("int64"), readonly("int64", 2), readonly("float32")
run = Threaded(_run, _INTS, _CALLS, _CALLS, _INTS, _FLOATS, _FLOATS, _FLOATS, writable("float32", 2))
