"""What all of the graph's kernels share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cpu_tbe.codegen.jit import Kernel
from cpu_tbe.codegen.vectors import F32, I32, I64, Emitter, Value
from cpu_tbe.graph.steps import Elements, Flags, flags_of
from cpu_tbe.system.arrays import Array

BLOCK = 16  # samples
FLOAT = 4  # bytes
LINE = BLOCK * FLOAT


@dataclass(frozen=True)
class Memory:
    """Where each element is, in bytes, for a block or for a lone sample."""

    wide: bool
    places: Array  # in elements, among the shared ones or among a sample's
    varies: Flags
    constants: Elements  # the fixed elements that steps read, which come first among the shared ones; ascending as ~
    shared_size: int  # a lone sample's elements follow the shared ones

    def offsets(self, elements: Elements) -> Array:
        places = self.places[np.maximum(elements, 0)]
        if (fixed := elements < 0).any():
            places[fixed] = np.searchsorted(~self.constants, ~elements[fixed])
        varies = flags_of(self.varies, elements)
        return np.where(varies, places * LINE if self.wide else (places + self.shared_size) * FLOAT, places * FLOAT)

    def in_lanes(self, elements: Elements) -> bool:
        """Whether an operand is read as a vector of samples."""
        return self.wide and bool(flags_of(self.varies, elements.flat[:1])[0])


@dataclass(frozen=True)
class Packing:
    """A layer's weights in the order in which a kernel reads them: panels of `width` outputs, each [inputs, width].

    The last panel is as narrow as a `multiple` allows.
    """

    rows: Elements
    columns: Elements
    scale: Elements | None
    width: int
    multiple: int
    int8: bool = False


@dataclass(frozen=True)
class KernelCall:
    """A kernel takes: the shared floats, the samples' elements, `table`, `count`, `depth`, and its packed weights."""

    kernel: Kernel
    table: Sequence[Array | Sequence[int]]  # joined as int32
    count: int
    depth: int = 0
    packing: Packing | None = None


def entry(e: Emitter, table: Value, index: Value | int = 0) -> Value:
    return e.ir.zext(e.load(e.offset(table, index, 4), I32), I64)


def read(e: Emitter, address: Value, lanes: int, whole: bool) -> Value:
    """A `whole` vector, or one float in every lane."""
    return e.load(address, F32, lanes) if whole else e.splat(e.load(address, F32), lanes)


def transposed(e: Emitter, rows: Sequence[Value]) -> Iterator[Value]:
    """Four columns, from four floats at each of BLOCK addresses. Every shuffle stays within 128 bits."""

    def join(parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
        return e.shuffle(low, high, range(4 * len(parts)))

    def mix(left: Value, right: Value, pattern: Sequence[int]) -> Value:
        return e.shuffle(left, right, [group + lane for group in range(0, BLOCK, 4) for lane in pattern])

    a, b, c, d = (join([e.load(row, F32, 4) for row in rows[first::4]]) for first in range(4))
    for half in (0, 2):
        low, high = (mix(*pair, (half, BLOCK + half, half + 1, BLOCK + half + 1)) for pair in ((a, b), (c, d)))
        yield from (mix(low, high, (side, side + 1, BLOCK + side, BLOCK + side + 1)) for side in (0, 2))


@dataclass(frozen=True)
class LoadBlock:
    """Turns `count` rows of `width` floats into elements. The last row fills the lanes that are left."""

    def emit(self, e: Emitter, source: Value, count: Value, width: Value, out: Value) -> None:
        b, last = e.ir, e.offset(count, -1)
        starts = [e.offset(source, e.minimum(I64(lane), last), b.mul(width, I64(FLOAT))) for lane in range(BLOCK)]
        whole = b.and_(width, I64(-4))
        with e.loop(0, whole, 4) as column:
            for step, vector in enumerate(transposed(e, [e.offset(start, column, FLOAT) for start in starts])):
                e.store(e.offset(out, e.offset(column, step), LINE), vector)
        with e.loop(whole, width) as column:
            for lane, start in enumerate(starts):
                e.store(e.offset(e.offset(out, column, LINE), lane, FLOAT), e.load(e.offset(start, column, FLOAT), F32))
