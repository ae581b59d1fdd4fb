"""fp32: the values as they are."""

import numpy as np

from cpu_tbe.codegen.intrinsics import float_bits
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.vectors import F32
from cpu_tbe.formats.base import DEFAULT_METHOD, ENCODER_TYPES, Format
from cpu_tbe.system.arrays import Bytes, Floats

EXPONENT = 0x7F800000


@native(*ENCODER_TYPES)
def _encode(values: Floats, packed: Bytes) -> int:
    words = packed.view(np.int32)
    for row in range(len(values)):
        bad = False
        for column in range(values.shape[1]):
            bits = float_bits(values[row, column])
            words[row, column] = bits
            bad |= bits & EXPONENT == EXPONENT
        if bad:
            return row
    return -1


FORMATS = [
    Format(
        "fp32",
        bits=32,
        scaled=False,
        holds="finite values up to 3.4e38 in size",
        encoders={DEFAULT_METHOD: _encode},
        unpack=lambda units: units.view("<f4"),
        emit_load=lambda e, address, lanes: [e.load(address, F32, lanes)],
        exponent_mask=EXPONENT,
    )
]
