"""fp8, FBGEMM's default variant: a sign, 4 exponent bits with bias 7, 3 mantissa bits, no NaN or infinity."""

import numpy as np

from cpu_tbe.codegen.intrinsics import float_bits
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.vectors import I8, I16, Emitter, Value, constant_like, shaped_like
from cpu_tbe.formats.base import DEFAULT_METHOD, ENCODER_TYPES, Format
from cpu_tbe.system.arrays import Array, Bytes, Floats

# Shifted left by 7, a code's magnitude is the fp16 of its value over 2^8, subnormals included.
_FROM_HALF = 256.0
# FBGEMM encodes nothing above 240. It clamps what would round higher; we refuse it.
_ROUNDS_ABOVE_240 = 248.0
_SMALLEST_NORMAL = 2.0**-6
_STEPS_PER_UNIT = 512.0  # of the subnormals


@native(*ENCODER_TYPES)
def _encode(values: Floats, packed: Bytes) -> int:
    for row in range(len(values)):
        fits = True
        for column in range(values.shape[1]):
            size = abs(values[row, column])
            fits &= size < _ROUNDS_ABOVE_240
            bits = float_bits(size)
            if size < _SMALLEST_NORMAL:
                code = np.int32(np.rint(size * np.float32(_STEPS_PER_UNIT)))
            else:
                code = np.int32((bits - ((127 - 7) << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20)
            packed[row, column] = code | float_bits(values[row, column]) >> 24 & 0x80
        if not fits:
            return row
    return -1


def _unpack(units: Bytes) -> Array:
    codes = np.arange(256, dtype=np.uint16)
    values: Array = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16) * np.float32(_FROM_HALF)
    return values[units]


def _emit_load(e: Emitter, address: Value, lanes: int) -> list[Value]:
    codes = e.load(address, I8, lanes)
    wide = e.ir.sext(codes, shaped_like(codes, I16))
    # Widening copies the sign into bits 15 and 14; the second copy must go.
    values = e.from_half(e.ir.and_(e.ir.shl(wide, constant_like(wide, 7)), constant_like(wide, ~0x4000)))
    return [e.ir.fmul(values, constant_like(values, _FROM_HALF))]


FORMATS = [
    Format(
        "fp8",
        bits=8,
        scaled=False,
        holds="finite values from -240 to 240",
        encoders={DEFAULT_METHOD: _encode},
        unpack=_unpack,
        emit_load=_emit_load,
        exponent_mask=0,
    )
]
