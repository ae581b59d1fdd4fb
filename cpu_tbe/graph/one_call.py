"""A small request's lookups and its program in one native call. Apart, the Python between them outlasts the work."""

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.graph import runtime
from cpu_tbe.graph.lookups import assemble
from cpu_tbe.kernels.driver import BAGS_PER_SEGMENT, pool_bags
from cpu_tbe.kernels.sequence import TORN, begin_read, end_read
from cpu_tbe.system.arrays import Floats, Ints

GIVE_UP = TORN
_WORKERS, _INT_BYTES, _FLAGS = 1, 8, 0
_run = runtime.run.function
_INTS, _MATRIX, _FLOATS = readonly("int64"), readonly("int64", 2), readonly("float32")
_PLAN = writable("int64", 2), numba.int64
_LOOKUPS = _MATRIX, _MATRIX, _INTS
_PROGRAM = _INTS, _MATRIX, _MATRIX, _INTS, _FLOATS
_BATCH = _INTS, _INTS, _FLOATS, readonly("float32", 2)


@native(*_PLAN, *_LOOKUPS, *_PROGRAM, *_BATCH, writable("float32", 2))
def fetch_and_run(
    plan: Ints,
    counters: int,
    sources: Ints,
    instructions: Ints,
    source_sizes: Ints,
    sizes: Ints,
    lone_calls: Ints,
    block_calls: Ints,
    outputs: Ints,
    constants: Floats,
    ids: Ints,
    offsets: Ints,
    weights: Floats,
    dense: Floats,
    out: Floats,
) -> int:
    """The revision; or GIVE_UP if anything is amiss, which the separate calls then find and name."""
    segments, rows, bags, factors, floats, fault = assemble(
        sources, instructions, source_sizes, ids, offsets, weights, dense
    )
    pooled = np.empty(sizes[runtime.SHARED_POOLED] + len(out) * sizes[runtime.POOLED], np.float32)
    sequence = begin_read(counters)
    if fault[0] >= 0 or sequence & 1:
        return GIVE_UP
    raw_rows, raw_bags = rows.view(np.uint8), bags.view(np.uint8)
    if pool_bags(
        _WORKERS, plan, segments, BAGS_PER_SEGMENT, raw_rows, _INT_BYTES, raw_bags, _INT_BYTES, factors,
        address(pooled), _FLAGS,
    ):  # fmt: skip
        return GIVE_UP
    revision = end_read(counters, sequence)
    if revision == TORN:
        return GIVE_UP
    bad_row = _run(_WORKERS, sizes, lone_calls, block_calls, outputs, constants, pooled, floats, out)
    return revision if bad_row < 0 else GIVE_UP
