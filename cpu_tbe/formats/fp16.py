"""fp16: IEEE half precision, rounded to nearest even."""

import numpy as np

from cpu_tbe.codegen.intrinsics import to_half
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.vectors import I16
from cpu_tbe.formats.base import DEFAULT_METHOD, ENCODER_TYPES, Format
from cpu_tbe.system.arrays import Bytes, Floats

EXPONENT = 0x7C00


@native(*ENCODER_TYPES)
def _encode(values: Floats, packed: Bytes) -> int:
    halves = packed.view(np.uint16)
    for row in range(len(values)):
        bad = False
        for column in range(values.shape[1]):
            bits = to_half(values[row, column])
            halves[row, column] = bits
            bad |= bits & EXPONENT == EXPONENT
        if bad:
            return row
    return -1


FORMATS = [
    Format(
        "fp16",
        bits=16,
        scaled=False,
        holds="finite values from -65504 to 65504",
        encoders={DEFAULT_METHOD: _encode},
        unpack=lambda units: units.view("<f2"),
        emit_load=lambda e, address, lanes: [e.from_half(e.load(address, I16, lanes))],
        exponent_mask=EXPONENT,
    )
]
