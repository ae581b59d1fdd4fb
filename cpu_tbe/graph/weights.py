"""One revision of a graph's weights, and the forms in which kernels read them."""

import threading
import weakref
from collections.abc import Mapping, Sequence

import numba
import numpy as np
import xxhash

from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.graph.kernels.base import Packing
from cpu_tbe.graph.kernels.int8_linear import pack_int8, packed_floats
from cpu_tbe.graph.steps import Elements, Step
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe.system.memory import allocate


@native(
    readonly("float32"), readonly("int32"), readonly("int32"), readonly("float32"), numba.int64, writable("float32")
)
def _pack(values: Floats, rows: Elements, columns: Elements, scale: Floats, width: int, packed: Floats) -> None:
    padded = len(packed) // len(rows)
    for first in range(0, padded, width):
        panel, start = min(width, padded - first), first * len(rows)
        for column in range(panel):
            real = first + column < len(columns)
            step, factor = (columns[first + column], scale[first + column]) if real else (columns[0], np.float32(0))
            for row in range(len(rows)):
                packed[start + row * panel + column] = values[~(rows[row] + step)] * factor


class Weights:
    """Never changed: an update makes another, so a request keeps one revision's for as long as it runs."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self.tensors = tensors
        self.since = 0  # how many times the network's programs had been used when these were packed
        self.bound: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()  # by whoever needs them
        self._packed: weakref.WeakValueDictionary[int, Floats] = weakref.WeakValueDictionary()
        self._sharing = threading.Lock()

    def fixed_values(self, count: int, sources: Sequence[tuple[int, str | Floats]], steps: Sequence[Step]) -> Floats:
        """Element ~n is at n: the weights, the constants, and whatever is computed from those alone."""
        values = np.empty(count, np.float32)
        for start, source in sources:
            array = self.tensors[source] if isinstance(source, str) else source
            values[start : start + array.size] = array.ravel()
        with np.errstate(all="ignore"):
            for step in steps:
                values[~step.out] = step.compute_fixed(values)
        return values

    def pack(self, values: Floats, packing: Packing) -> Floats:
        """Programs for other lengths or contexts share the panels that come out equal."""
        outputs = len(packing.columns)
        scale = np.ones(outputs, np.float32) if packing.scale is None else values[~packing.scale]
        rows, columns = np.ascontiguousarray(packing.rows), np.ascontiguousarray(packing.columns)
        padded = outputs + -outputs % packing.multiple
        packed = allocate(4 * len(rows) * padded).view(np.float32)
        _pack(values, rows, columns, scale, padded if packing.int8 else packing.width, packed)
        if packing.int8:
            matrix, packed = packed.reshape(-1, padded), allocate(4 * packed_floats(len(rows), padded)).view(np.float32)
            pack_int8(matrix, packing.width, packed)
        key = xxhash.xxh3_128_intdigest(packed.data)
        with self._sharing:
            return self._packed.setdefault(key, packed)
