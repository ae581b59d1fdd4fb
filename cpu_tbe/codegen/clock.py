"""The time, for native code."""

import time

from numba import types
from numba.core.cgutils import alloca_once

from cpu_tbe.codegen.intrinsics import operation
from cpu_tbe.codegen.vectors import I32, I64, Emitter, Value


def _emit_nanoseconds(e: Emitter) -> Value:
    timespec = e.ir.ptrtoint(alloca_once(e.ir, I64, 2), I64)
    e.call("clock_gettime", I32, [I32(time.CLOCK_MONOTONIC), timespec])
    return e.ir.add(e.ir.mul(e.load(timespec, I64), I64(10**9)), e.load(e.ir.add(timespec, I64(8)), I64))


monotonic_nanoseconds = operation(types.int64(), _emit_nanoseconds)
