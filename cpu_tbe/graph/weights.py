"""One revision of a graph's weights, and the forms in which kernels read them."""

import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from cpu_tbe.graph.ir.arithmetic import Format
from cpu_tbe.graph.ir.interpreter import Interpreter
from cpu_tbe.graph.ir.leaves import Weight
from cpu_tbe.graph.ir.sizes import count
from cpu_tbe.graph.ir.values import Value, in_order
from cpu_tbe.graph.kernels.base import FLOAT, LANES, LINE
from cpu_tbe.graph.kernels.quantize import entries_for, input_sizes, quantized_weights
from cpu_tbe.system.arrays import Array, Bytes, Ints
from cpu_tbe.system.memory import allocate

SLACK = 4 * LINE  # after an array, as a vector may be read past its end


class Packing(NamedTuple):
    """A value that depends on weights alone, as it is. A layer's, of [..., inputs, outputs], may instead be:

    - in panels of 16 outputs, in a `format`;
    - the `sizes` of its inputs.
    """

    value: Value
    format: Format | None = None
    sizes: bool = False


def packed_bytes(packing: Packing) -> int:
    value, format, sizes = packing
    if sizes:
        return count(value.shape[-2:-1]) * FLOAT
    if not format:
        return count(value.shape) * value.dtype.itemsize
    inputs, outputs = (count([size]) for size in value.shape[-2:])
    return (
        count(value.shape[:-2])
        * -(-outputs // LANES)
        * (inputs if format == "fp32" else entries_for(inputs, format))
        * LINE
    )


def _pack(packing: Packing, array: Array, out: Bytes) -> None:
    if not packing.format:
        array = input_sizes(array) if packing.sizes else array
        out.view(array.dtype).reshape(array.shape)[...] = array
        return
    array = array if packing.format == "fp32" else quantized_weights(array, packing.format)
    *lead, entries, outputs = array.shape
    panels, whole = out.view(np.float32).reshape(*lead, -1, entries, LANES), outputs // LANES
    panels[..., :whole, :, :] = array[..., : whole * LANES].reshape(*lead, entries, whole, LANES).swapaxes(-2, -3)
    if rest := outputs % LANES:
        panels[..., -1, :, :rest], panels[..., -1, :, rest:] = array[..., -rest:], 0


# For all programs, revisions and snapshots, by the digests of the weights that each is made of.
_packed: weakref.WeakValueDictionary[tuple[Packing, tuple[int, ...]], Bytes] = weakref.WeakValueDictionary()
_packing = threading.Lock()


class Bound(NamedTuple):
    """A program's first frame, and the packed weights that it points into."""

    frame: Ints
    packed: list[Bytes]


class Weights:
    """Never changed: an update makes another, so a request keeps one revision's for as long as it runs."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self.tensors = tensors
        self.since = 0  # how many times the network's programs had been used when these were packed
        self.bound: weakref.WeakKeyDictionary[object, Bound] = weakref.WeakKeyDictionary()  # by their code
        self.sessions: dict[object, object] = {}  # of onnxruntime
        self._digests: dict[str, int] = {}

    def _digest(self, name: str) -> int:
        if name not in self._digests:
            self._digests[name] = xxhash.xxh3_128_intdigest(np.ascontiguousarray(self.tensors[name]).data)
        return self._digests[name]

    def values(self, values: Iterable[Value]) -> list[Array]:
        return Interpreter(self.tensors).run(values)

    def pack_together(self, offsets: Mapping[Packing, int], size: int) -> Bytes:
        out = allocate(size + SLACK)
        out.fill(0)
        for (packing, start), array in zip(offsets.items(), self.values(x.value for x in offsets), strict=True):
            _pack(packing, array, out[start : start + packed_bytes(packing)])
        return out

    def pack(self, packing: Packing) -> Bytes:
        """Or find the copy that is there already."""
        names = (value.op.name for value in in_order([packing.value]) if isinstance(value.op, Weight))
        key = packing, tuple(map(self._digest, names))
        if (packed := _packed.get(key)) is None:
            packed = allocate(packed_bytes(packing) + SLACK)
            packed[-SLACK:] = 0
            _pack(packing, self.values([packing.value])[0], packed[:-SLACK])
            with _packing:
                packed = _packed.setdefault(key, packed)
        return packed
