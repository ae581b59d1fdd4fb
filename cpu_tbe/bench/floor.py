"""The floor: a loop that reads a byte from each cache line of each row, and computes nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numba
import numpy as np

from cpu_tbe.bench.timing import Contender
from cpu_tbe.codegen.intrinsics import address, call
from cpu_tbe.codegen.jit import compile_kernel, native, readonly, writable
from cpu_tbe.codegen.vectors import I8, I32, I64, Emitter, Value, cover, line_offsets
from cpu_tbe.embedding.table import Table
from cpu_tbe.system.arrays import Array, Bytes, Ints, address_of
from cpu_tbe.system.memory import allocate

_BYTES_AHEAD = (2048, 4096, 8192, 16384)


@dataclass(frozen=True)
class _Touch:
    size: int
    prefetches: int
    written: int  # bytes for each row, one row after another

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
            for start, width in cover(self.written, 4 * e.target.lanes) if self.written else ():
                e.store(e.offset(e.offset(sink, position, self.written), start), e.splat(e.ir.load(seen), width))
        e.store(sink, e.ir.load(seen))


@native(numba.int64, readonly("int64"), numba.int64, writable("uint8", 2), readonly("int32"), readonly("int32"))
def _touch(kernel: int, tables: Ints, ahead: int, sinks: Bytes, ids: Array, offsets: Array) -> None:
    batch = (len(offsets) - 1) // len(tables)
    for table in range(len(tables)):
        start, stop = offsets[table * batch], offsets[(table + 1) * batch]
        call(kernel, (tables[table], address(ids) + 4 * start, stop - start, ahead, address(sinks[table])))


def floor_contenders(tables: Sequence[Table], output_rows: int = 0) -> dict[str, Contender]:
    """One for each prefetch distance, issued once or twice, over the very pages that we read. Ids are not checked.

    With `output_rows`, each table has exactly that many ids, and a row of floats is written for each.
    """
    size, written = tables[0].codec.row_bytes, 4 * tables[0].dim * bool(output_rows)
    sinks = allocate(len(tables) * max(1, output_rows * written)).reshape(len(tables), -1)
    addresses = np.array([address_of(table.data) for table in tables], np.int64)
    contenders = {}
    for ahead, prefetches in itertools.product(_BYTES_AHEAD, (1, 2)):
        kernel, name = compile_kernel(_Touch(size, prefetches, written)), "writing" if written else "floor"
        touch = partial(_touch, kernel, addresses, max(1, ahead // size), sinks)
        contenders[f"{name} {ahead} bytes ahead, {prefetches}x"] = Contender(touch, tolerance=np.inf)
    return contenders
