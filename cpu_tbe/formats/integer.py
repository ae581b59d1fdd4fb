"""int8, int4 and int2: an fp16 scale and bias, then unsigned codes, the first in the lowest bits of its byte."""

from functools import partial

import numpy as np

from cpu_tbe.arrays import Array, Bytes, Floats
from cpu_tbe.codegen.intrinsics import address, from_half, to_half
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.vectors import F32, I8, I32, Emitter, Value, constant_like, shaped_like
from cpu_tbe.formats.base import DEFAULT_METHOD, ENCODER_TYPES, HEADER_BYTES, Format
from cpu_tbe.formats.fp16 import EXPONENT
from cpu_tbe.formats.range_search import best_header, new_workspace
from cpu_tbe.formats.row_passes import BYTES_AT_ONCE, value_range, write_whole_bytes

_HALF_ONE = 0x3C00


@native(inline=True, borrows=True)
def row_range(values: Floats, row: int) -> tuple[np.float32, np.float32]:
    low, high = value_range(address(values) + 4 * row * values.shape[1], values.shape[1])
    return low, high


@native(inline=True)
def header_for(low: np.float32, high: np.float32, top: np.float32) -> tuple[np.uint16, np.uint16]:
    """The fp16 bits of TorchRec's scale and bias for codes 0 to `top`. Each step is float32, in its order."""
    bias = to_half(low)
    scale = to_half((high - from_half(bias)) / top)
    return (scale if scale & 0x7FFF else np.uint16(_HALF_ONE)), bias


@native(inline=True)
def _is_finite(header: tuple[np.uint16, np.uint16]) -> bool:
    return bool(header[0] & EXPONENT != EXPONENT and header[1] & EXPONENT != EXPONENT)


@native(inline=True)
def code_for(value: np.float32, bias: np.float32, inverse_scale: np.float32, top: np.float32) -> np.int32:
    return np.int32(np.rint(min(max((value - bias) * inverse_scale, np.float32(0)), top)))


@native(inline=True, borrows=True)
def write_row(values: Floats, packed: Bytes, row: int, bits: int, header: tuple[np.uint16, np.uint16]) -> None:
    """Store a header, and the codes that come nearest to the row's values under it."""
    for entry in range(2):
        packed[row, 2 * entry] = header[entry] & 0xFF
        packed[row, 2 * entry + 1] = header[entry] >> 8
    inverse, bias, top = np.float32(1) / from_half(header[0]), from_half(header[1]), np.float32((1 << bits) - 1)
    per_byte = 8 // bits
    whole, rest = divmod(values.shape[1], per_byte)
    source, codes_at = address(values) + 4 * row * values.shape[1], address(packed) + row * packed.shape[1]
    write_whole_bytes(bits, source, values.shape[1], bias, inverse, codes_at + HEADER_BYTES)
    if rest:
        codes = 0
        for slot in range(rest):
            codes |= int(code_for(values[row, whole * per_byte + slot], bias, inverse, top)) << slot * bits
        packed[row, HEADER_BYTES + whole] = codes


@native(inline=True)
def _encode_min_max(values: Floats, packed: Bytes, bits: int) -> int:
    """In three passes over a few rows. One row alone is a chain of slow steps; apart, the CPU overlaps them."""
    step = max(1, BYTES_AT_ONCE // (4 * values.shape[1]))
    lows, highs = np.empty(step, np.float32), np.empty(step, np.float32)
    scales, biases = np.empty(step, np.uint16), np.empty(step, np.uint16)
    for first in range(0, len(values), step):
        count = min(step, len(values) - first)
        for at in range(count):
            lows[at], highs[at] = row_range(values, first + at)
        for at in range(count):
            scales[at], biases[at] = header_for(lows[at], highs[at], np.float32((1 << bits) - 1))
        for at in range(count):
            if not _is_finite((scales[at], biases[at])):
                return first + at
            write_row(values, packed, first + at, bits, (scales[at], biases[at]))
    return -1


# One entry point for each width: `bits` must be a constant for the divisions to fold.
@native(*ENCODER_TYPES)
def _encode_int8(values: Floats, packed: Bytes) -> int:
    return _encode_min_max(values, packed, 8)


@native(*ENCODER_TYPES)
def _encode_int4(values: Floats, packed: Bytes) -> int:
    return _encode_min_max(values, packed, 4)


@native(*ENCODER_TYPES)
def _encode_int2(values: Floats, packed: Bytes) -> int:
    return _encode_min_max(values, packed, 2)


@native(borrows=True)
def _squared_error(row: Array, top: np.float32, header: tuple[np.uint16, np.uint16]) -> float:
    """Of the values that the row would decode to."""
    scale, bias, total = from_half(header[0]), from_half(header[1]), 0.0
    inverse = np.float32(1) / scale
    for value in row:
        total += (np.float64(np.float32(code_for(value, bias, inverse, top)) * scale + bias) - value) ** 2
    return total


@native()
def _encode_searched(values: Floats, packed: Bytes, bits: int) -> int:
    """Accepts the rows that min and max do, and keeps their header unless the search's is strictly better."""
    top, work = np.float32((1 << bits) - 1), new_workspace()
    for row in range(len(values)):
        low, high = row_range(values, row)
        plain = header_for(low, high, top)
        if not _is_finite(plain):
            return row
        found = best_header(values[row], low, high, top, work)
        better = _is_finite(found) and _squared_error(values[row], top, found) < _squared_error(values[row], top, plain)
        write_row(values, packed, row, bits, found if better else plain)
    return -1


@native(*ENCODER_TYPES)
def _search_int8(values: Floats, packed: Bytes) -> int:
    return _encode_searched(values, packed, 8)


@native(*ENCODER_TYPES)
def _search_int4(values: Floats, packed: Bytes) -> int:
    return _encode_searched(values, packed, 4)


@native(*ENCODER_TYPES)
def _search_int2(values: Floats, packed: Bytes) -> int:
    return _encode_searched(values, packed, 2)


def _unpack(bits: int, units: Bytes) -> Array:
    if bits == 8:
        return units
    planes = [units >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(planes, axis=2).reshape(len(units), units.shape[1] * len(planes))


def _emit_load(bits: int, e: Emitter, at: Value, lanes: int) -> list[Value]:
    units = e.load(at, I8, lanes)
    wide = e.ir.zext(units, shaped_like(units, I32))
    shifted = [e.ir.lshr(wide, constant_like(wide, shift)) for shift in range(0, 8, bits)]
    mask = constant_like(wide, (1 << bits) - 1)
    return [e.ir.sitofp(e.ir.and_(codes, mask), shaped_like(wide, F32)) for codes in shifted]


FORMATS = [
    Format(
        f"int{bits}",
        bits=bits,
        scaled=True,
        holds=f"finite rows whose minimum is from -65504 to 65504 and whose range is at most {65504 * (2**bits - 1)}",
        encoders={DEFAULT_METHOD: encode, "search": search},
        unpack=partial(_unpack, bits),
        emit_load=partial(_emit_load, bits),
        exponent_mask=EXPONENT,
    )
    for bits, encode, search in (
        (8, _encode_int8, _search_int8),
        (4, _encode_int4, _search_int4),
        (2, _encode_int2, _search_int2),
    )
]
