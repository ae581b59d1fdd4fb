"""bf16: the upper half of a float32, rounded to nearest even as PyTorch does."""

import numpy as np

from cpu_tbe.codegen.intrinsics import float_bits
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.vectors import F32, I16, I32, Emitter, Value, constant_like, shaped_like
from cpu_tbe.formats.base import DEFAULT_METHOD, ENCODER_TYPES, Format
from cpu_tbe.system.arrays import Bytes, Floats, from_bfloat16

_ROUNDS_TO_INFINITY = 0x7F7F8000


@native(*ENCODER_TYPES)
def _encode(values: Floats, packed: Bytes) -> int:
    halves = packed.view(np.uint16)
    for row in range(len(values)):
        bad = False
        for column in range(values.shape[1]):
            bits = float_bits(values[row, column])
            halves[row, column] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            bad |= bits & 0x7FFFFFFF >= _ROUNDS_TO_INFINITY
        if bad:
            return row
    return -1


def _emit_load(e: Emitter, address: Value, lanes: int) -> list[Value]:
    halves = e.load(address, I16, lanes)
    wide = e.ir.zext(halves, shaped_like(halves, I32))
    return [e.ir.bitcast(e.ir.shl(wide, constant_like(wide, 16)), shaped_like(wide, F32))]


FORMATS = [
    Format(
        "bf16",
        bits=16,
        scaled=False,
        holds="finite values up to 3.39e38 in size",
        encoders={DEFAULT_METHOD: _encode},
        unpack=lambda units: from_bfloat16(units.view("<u2")),
        emit_load=_emit_load,
        exponent_mask=0x7F80,
    )
]
