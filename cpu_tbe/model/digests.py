"""A digest for each packed row, by which a trainer finds the rows in which it differs from a server."""

import numpy as np

from cpu_tbe.codegen.intrinsics import address
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.inputs.text import xxh64
from cpu_tbe.system.arrays import Bytes, Ints


@native(readonly("uint8", 2))
def row_digests(packed: Bytes) -> Ints:
    """XXH64, with seed 0, of each row's bytes."""
    digests, size = np.empty(len(packed), np.int64), packed.shape[1]
    for row in range(len(packed)):
        digests[row] = np.int64(xxh64(address(packed) + row * size, size))
    return digests
