"""int8, int4 and int2: an fp16 scale and bias, then unsigned codes, the first in the lowest bits of its byte."""

from collections.abc import Callable
from functools import partial

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, call, from_half, to_half
from cpu_tbe.codegen.jit import compile_kernel, native
from cpu_tbe.codegen.vectors import F32, I8, I32, Emitter, Value, constant_like, shaped_like
from cpu_tbe.formats.base import DEFAULT_METHOD, ENCODER_TYPES, Format
from cpu_tbe.formats.ieee import HALF_EXPONENT
from cpu_tbe.formats.range_search import best_header, new_workspace
from cpu_tbe.formats.row_passes import BYTES_AT_ONCE, RowCodes, RowRanges
from cpu_tbe.system.arrays import Array, Bytes, Floats

_HALF_ONE = 0x3C00
_METHOD_TYPES = (*ENCODER_TYPES, numba.int64, numba.int64, numba.int64)


@native(inline=True)
def header_for(low: np.float32, high: np.float32, top: np.float32) -> tuple[np.uint16, np.uint16]:
    """The fp16 bits of TorchRec's scale and bias for codes 0 to `top`. Each step is float32, in its order."""
    bias = to_half(low)
    scale = to_half((high - from_half(bias)) / top)
    return (scale if scale & 0x7FFF else np.uint16(_HALF_ONE)), bias


@native(inline=True)
def _is_finite(header: tuple[np.uint16, np.uint16]) -> bool:
    return bool((header[0] & HALF_EXPONENT != HALF_EXPONENT) & (header[1] & HALF_EXPONENT != HALF_EXPONENT))


@native(inline=True)
def code_for(value: np.float32, bias: np.float32, inverse_scale: np.float32, top: np.float32) -> np.int32:
    return np.int32(np.rint(min(max((value - bias) * inverse_scale, np.float32(0)), top)))


@native(inline=True, borrows=True)
def _plain_headers(ranges: int, values: Floats, top: np.float32, ends: Floats, headers: Array) -> int:
    """Fill `ends` [lows, highs] and `headers` [scales, biases]. Returns the first row that has no header, or -1."""
    call(ranges, (address(values), len(values), address(ends[0]), address(ends[1])))
    lows, highs, scales, biases, sound = ends[0], ends[1], headers[0], headers[1], True
    for at in range(len(values)):
        scales[at], biases[at] = header = header_for(lows[at], highs[at], top)
        sound &= _is_finite(header)
    for at in range(0 if sound else len(values)):
        if not _is_finite((scales[at], biases[at])):
            return at
    return -1


@native(inline=True, borrows=True)
def _write_rows(codes: int, values: Floats, headers: Array, packed: Bytes) -> None:
    call(codes, (address(values), len(values), address(headers[0]), address(headers[1]), address(packed)))


@native(*_METHOD_TYPES)
def _min_max(values: Floats, packed: Bytes, bits: int, ranges: int, codes: int) -> int:
    """In three passes over a few rows. One row alone is a chain of slow steps; apart, the CPU overlaps them."""
    step, top = max(1, BYTES_AT_ONCE // (4 * values.shape[1])), np.float32((1 << bits) - 1)
    ends, headers = np.empty((2, step), np.float32), np.empty((2, step), np.uint16)
    for first in range(0, len(values), step):
        block = values[first : first + step]
        bad = _plain_headers(ranges, block, top, ends, headers)
        if bad >= 0:
            return first + bad
        _write_rows(codes, block, headers, packed[first:])
    return -1


@native(borrows=True)
def _squared_error(row: Array, top: np.float32, header: tuple[np.uint16, np.uint16]) -> float:
    """Of the values that the row would decode to."""
    scale, bias, total = from_half(header[0]), from_half(header[1]), 0.0
    inverse = np.float32(1) / scale
    for value in row:
        total += (np.float64(np.float32(code_for(value, bias, inverse, top)) * scale + bias) - value) ** 2
    return total


@native(*_METHOD_TYPES)
def _search(values: Floats, packed: Bytes, bits: int, ranges: int, codes: int) -> int:
    """Accepts the rows that min and max do, and keeps their header unless the search's is strictly better."""
    top, work = np.float32((1 << bits) - 1), new_workspace()
    ends, headers = np.empty((2, 1), np.float32), np.empty((2, 1), np.uint16)
    for row in range(len(values)):
        if _plain_headers(ranges, values[row : row + 1], top, ends, headers) >= 0:
            return row
        plain, found = (headers[0, 0], headers[1, 0]), best_header(values[row], ends[0, 0], ends[1, 0], top, work)
        if _is_finite(found) and _squared_error(values[row], top, found) < _squared_error(values[row], top, plain):
            headers[0, 0], headers[1, 0] = found
        _write_rows(codes, values[row : row + 1], headers, packed[row:])
    return -1


def _encode(method: Callable[..., int], bits: int, values: Floats, packed: Bytes) -> int:
    dim = values.shape[1]
    return method(values, packed, bits, compile_kernel(RowRanges(dim)), compile_kernel(RowCodes(dim, bits)))


def unpack_codes(bits: int, units: Bytes) -> Array:
    if bits == 8:
        return units
    planes = [units >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(planes, axis=2).reshape(len(units), units.shape[1] * len(planes))


def emit_codes(bits: int, e: Emitter, at: Value, lanes: int) -> list[Value]:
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
        encoders={DEFAULT_METHOD: partial(_encode, _min_max, bits), "search": partial(_encode, _search, bits)},
        unpack=partial(unpack_codes, bits),
        emit_load=partial(emit_codes, bits),
        exponent_mask=HALF_EXPONENT,
    )
    for bits in (8, 4, 2)
]
