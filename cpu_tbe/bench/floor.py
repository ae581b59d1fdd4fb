"""The floor: a loop that reads a byte from each cache line of each row, and computes and writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numba
import numpy as np

from cpu_tbe.bench.timing import Contender
from cpu_tbe.codegen.intrinsics import address, call
from cpu_tbe.codegen.jit import compile_kernel, native, readonly, writable
from cpu_tbe.codegen.vectors import I8, I32, I64, Emitter, Value, line_offsets
from cpu_tbe.embedding.table import Table
from cpu_tbe.system.arrays import Array, Ints, address_of

_BYTES_AHEAD = (2048, 4096, 8192, 16384)


@dataclass(frozen=True)
class _Touch:
    size: int
    prefetches: int

    def emit(self, e: Emitter, data: Value, ids: Value, count: Value, ahead: Value, sink: Value) -> None:
        size = self.size

        def row(position: Value) -> Value:
            return e.offset(data, e.ir.sext(e.load(e.offset(ids, position, 4), I32), I64), size)

        seen, last = e.variable(I8(0)), e.offset(count, -1)
        with e.loop(0, count) as position:
            for distance in [ahead, e.ir.lshr(ahead, I64(1))][: self.prefetches]:
                e.prefetch_span(row(e.call("llvm.smin.i64", I64, [e.offset(position, distance), last])), size, size)
            for offset in line_offsets(size, size):
                e.ir.store(e.ir.xor(e.ir.load(seen), e.load(e.offset(row(position), offset), I8)), seen)
        e.store(sink, e.ir.load(seen))


@native(numba.int64, readonly("int64"), numba.int64, writable("int64"), readonly("int32"), readonly("int32"))
def _touch(kernel: int, tables: Ints, ahead: int, sink: Ints, ids: Array, offsets: Array) -> None:
    batch = (len(offsets) - 1) // len(tables)
    for table in range(len(tables)):
        start, stop = offsets[table * batch], offsets[(table + 1) * batch]
        call(kernel, (tables[table], address(ids) + 4 * start, stop - start, ahead, address(sink)))


def floor_contenders(tables: Sequence[Table]) -> dict[str, Contender]:
    """One for each prefetch distance, issued once or twice, over the very pages that we read. Ids are not checked."""
    size = tables[0].codec.row_bytes
    addresses = np.array([address_of(table.data) for table in tables], np.int64)
    return {
        f"floor {ahead} bytes ahead, {prefetches}x": Contender(
            partial(
                _touch,
                compile_kernel(_Touch(size, prefetches)),
                addresses,
                max(1, ahead // size),
                np.zeros(1, np.int64),
            )
        )
        for ahead in _BYTES_AHEAD
        for prefetches in (1, 2)
    }
