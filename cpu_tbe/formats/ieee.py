"""fp32, the values as they are; and fp16, IEEE half precision, rounded to nearest even."""

import numpy as np

from cpu_tbe.codegen.intrinsics import float_bits, to_half
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.vectors import F32, I16
from cpu_tbe.formats.base import DEFAULT_METHOD, ENCODER_TYPES, Format
from cpu_tbe.system.arrays import Array, Bytes, Floats

EXPONENT, HALF_EXPONENT = 0x7F800000, 0x7C00


@native(inline=True, borrows=True)
def _encode(values: Floats, units: Array, is_half: bool, exponent: int) -> int:
    for row in range(len(values)):
        bad = False
        for column in range(values.shape[1]):
            bits = to_half(values[row, column]) if is_half else float_bits(values[row, column])
            units[row, column] = bits
            bad |= bits & exponent == exponent
        if bad:
            return row
    return -1


@native(*ENCODER_TYPES)
def _encode_fp32(values: Floats, packed: Bytes) -> int:
    return _encode(values, packed.view(np.int32), False, EXPONENT)


@native(*ENCODER_TYPES)
def _encode_fp16(values: Floats, packed: Bytes) -> int:
    return _encode(values, packed.view(np.uint16), True, HALF_EXPONENT)


FORMATS = [
    Format(
        "fp32",
        bits=32,
        scaled=False,
        holds="finite values up to 3.4e38 in size",
        encoders={DEFAULT_METHOD: _encode_fp32},
        unpack=lambda units: units.view("<f4"),
        emit_load=lambda e, address, lanes: [e.load(address, F32, lanes)],
        exponent_mask=EXPONENT,
    ),
    Format(
        "fp16",
        bits=16,
        scaled=False,
        holds="finite values from -65504 to 65504",
        encoders={DEFAULT_METHOD: _encode_fp16},
        unpack=lambda units: units.view("<f2"),
        emit_load=lambda e, address, lanes: [e.from_half(e.load(address, I16, lanes))],
        exponent_mask=HALF_EXPONENT,
    ),
]
