"""Reading numbers from text, and hashing it. Text is an address and a length, in UTF-8."""

import math
from fractions import Fraction

import numba
import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.intrinsics import address, load_int32, load_int64, load_uint8, operation
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.vectors import I64
from cpu_tbe.system.arrays import Bytes

_ZERO, _PLUS, _MINUS, _POINT, _SPACE, _LOWER_E, _LOWER_X = b"0+-. ex"
_LOWER_CASE = 0x20
_U64 = np.uint64
_MAX_DIGITS = 18  # of a decimal's significand; later ones seldom change a float64
_MAX_EXPONENT = 270
MAX_INTEGER_LENGTH = 21  # a sign and 20 digits


def _split(exact: Fraction) -> tuple[float, float]:
    return float(exact), float(exact - Fraction(float(exact)))


_strtod = operation(numba.float64(numba.int64), lambda e, text: e.call("strtod", ir.DoubleType(), [text, I64(0)]))
_POWERS_OF_TEN = np.array([_split(Fraction(10) ** n) for n in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)])


@native(inline=True)
def _is_space(byte: int) -> bool:
    return byte == _SPACE or 9 <= byte <= 13


@native(inline=True)
def trim(text: int, length: int) -> tuple[int, int]:
    while length and _is_space(load_uint8(text)):
        text, length = text + 1, length - 1
    while length and _is_space(load_uint8(text + length - 1)):
        length -= 1
    return text, length


@native(inline=True)
def _sign(text: int, end: int) -> tuple[bool, int]:
    """Whether a minus sign comes first, and where the rest starts."""
    first = load_uint8(text) if text < end else 0
    return first == _MINUS, text + int(first in (_PLUS, _MINUS))


@native()
def parse_integer(text: int, length: int) -> tuple[bool, bool, np.uint64]:
    """(valid, negative, magnitude). "260.0" is 260, as tables with gaps are often saved that way."""
    end = text + length
    negative, start = _sign(text, end)
    magnitude, at = _U64(0), start
    while at < end and 0 <= load_uint8(at) - _ZERO <= 9:
        digit = _U64(load_uint8(at) - _ZERO)
        if at - start >= 19 and magnitude > (_U64(0xFFFFFFFFFFFFFFFF) - digit) // _U64(10):
            return False, negative, magnitude
        magnitude, at = magnitude * _U64(10) + digit, at + 1
    valid = at > start
    if at < end and load_uint8(at) == _POINT:
        at += 1
        while at < end and load_uint8(at) == _ZERO:
            at += 1
    return valid and at == end, negative and magnitude != 0, magnitude


_HEX_DIGITS = np.array([int(chr(c), 16) if chr(c) in "0123456789abcdefABCDEF" else 16 for c in range(256)], np.uint8)


@native(inline=True)
def parse_hex(text: int, length: int) -> tuple[bool, np.uint64]:
    if length > 2 and load_uint8(text) == _ZERO and load_uint8(text + 1) | _LOWER_CASE == _LOWER_X:
        text, length = text + 2, length - 2
    value, seen = _U64(0), 0
    for at in range(text, text + length):
        digit = _HEX_DIGITS[load_uint8(at)]
        value, seen = value << _U64(4) | _U64(digit), seen | digit
    return seen < 16 and 0 < length <= 16, value


@native(inline=True)
def _halves(value: float) -> tuple[float, float]:
    """Two floats of 26 bits each that add up to `value`, so that products of them are exact."""
    scaled = value * 134217729.0
    high = scaled - (scaled - value)
    return high, value - high


@native(inline=True, borrows=True)
def write_digits(text: Bytes, magnitude: np.uint64) -> int:
    """At the end of `text`. Returns where they start."""
    at = len(text)
    while at == len(text) or magnitude:
        at -= 1
        text[at], magnitude = _U64(_ZERO) + magnitude % _U64(10), magnitude // _U64(10)
    return at


@native()
def _in_libc(significand: int, more: int, end: int, exponent: int) -> float:
    """Slow and always right. `more` has further digits, up to `end`. No point is written, as a locale may change it."""
    text, at = np.full(end - more + 2 * MAX_INTEGER_LENGTH + 3, _ZERO, np.uint8), MAX_INTEGER_LENGTH
    write_digits(text[:at], _U64(significand))
    for place in range(more, end):
        if load_uint8(place) != _POINT:
            text[at], at, exponent = load_uint8(place), at + 1, exponent - 1
    text[at], text[at + 1] = _LOWER_E, _MINUS if exponent < 0 else _PLUS
    write_digits(text[:-1], _U64(abs(exponent)))
    text[-1] = 0
    return _read_in_libc(text)


@native(borrows=True)
def _read_in_libc(text: Bytes) -> float:
    """A function of its own, so that `text` outlives the call."""
    return float(_strtod(address(text)))


@native(inline=True)
def _nearest(significand: int, exponent: int, spread: float) -> float:
    """The float nearest to all from significand to significand + spread, times 10^exponent; or NaN if that is unsure.

    It is worked to about 100 bits.
    """
    if abs(exponent) > _MAX_EXPONENT:
        return math.nan
    high = float(significand)
    power, power_rest = _POWERS_OF_TEN[exponent + _MAX_EXPONENT, 0], _POWERS_OF_TEN[exponent + _MAX_EXPONENT, 1]
    (a, b), (c, d), product = _halves(high), _halves(power), high * power
    error = a * c - product + a * d + b * c + b * d
    rest, doubt = error + high * power_rest + float(significand - int(high)) * power, product * 2.0**-90
    lowest = product + (rest - doubt)
    return float(lowest) if lowest == product + (rest + doubt + spread * power) else math.nan


@native()
def times_power_of_ten(significand: int, exponent: int) -> float:
    """significand * 10^exponent, rounded as Python's float() does."""
    value = _nearest(significand, exponent, 0.0)
    return _in_libc(significand, 0, 0, exponent) if math.isnan(value) else value


@native()
def parse_number(text: int, length: int) -> float:
    """A decimal number with an optional exponent, or NaN. "nan" and "inf" are not numbers."""
    end = text + length
    negative, at = _sign(text, end)
    significand = digits = kept = exponent = more = 0
    fraction = False
    while at < end:
        byte = load_uint8(at)
        if byte == _POINT and not fraction:
            fraction = True
        elif not 0 <= byte - _ZERO <= 9:
            break
        elif kept < _MAX_DIGITS:
            significand = significand * 10 + byte - _ZERO
            digits, kept, exponent = digits + 1, kept + int(significand > 0), exponent - int(fraction)
        else:
            exponent, more = exponent + int(not fraction), more or at
        at += 1
    last = at
    if at < end and load_uint8(at) | _LOWER_CASE == _LOWER_E:
        valid, minus, power = parse_integer(at + 1, end - at - 1)
        for place in range(at + 1, end):  # an integer may end in ".0", but an exponent may not
            valid &= load_uint8(place) != _POINT
        if not valid:
            return math.nan
        at, exponent = end, exponent + (-1 if minus else 1) * int(np.int64(min(power, _U64(1 << 40))))
    if at < end or not digits:
        return math.nan
    value = _nearest(significand, exponent, 1.0 if more else 0.0) if exponent or more else float(significand)
    if math.isnan(value):
        value = _in_libc(significand, more or last, last, exponent)
    return -value if negative else value


_P1, _P2, _P3 = _U64(0x9E3779B185EBCA87), _U64(0xC2B2AE3D27D4EB4F), _U64(0x165667B19E3779F9)
_P4, _P5 = _U64(0x85EBCA77C2B2AE63), _U64(0x27D4EB2F165667C5)


@native(inline=True)
def _rotate(value: np.uint64, bits: int) -> np.uint64:
    return value << _U64(bits) | value >> _U64(64 - bits)


@native(inline=True)
def _absorb(state: np.uint64, word: int | np.uint64) -> np.uint64:
    return _rotate(state + _U64(word) * _P2, 31) * _P1


@native()
def xxh64(text: int, length: int) -> np.uint64:
    """XXH64 with seed 0. The xxhash package gives the same, but only through one Python call for each value."""
    at, end, state = text, text + length, _P5
    if length >= 32:
        a, b, c, d = _P1 + _P2, _P2, _U64(0), _U64(0) - _P1
        while at + 32 <= end:
            a, b = _absorb(a, load_int64(at)), _absorb(b, load_int64(at + 8))
            c, d = _absorb(c, load_int64(at + 16)), _absorb(d, load_int64(at + 24))
            at += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _absorb(_U64(0), lane)) * _P1 + _P4
    state += _U64(length)
    while at + 8 <= end:
        state, at = _rotate(state ^ _absorb(_U64(0), load_int64(at)), 27) * _P1 + _P4, at + 8
    if at + 4 <= end:
        state, at = _rotate(state ^ _U64(load_int32(at) & 0xFFFFFFFF) * _P1, 23) * _P2 + _P3, at + 4
    while at < end:
        state, at = _rotate(state ^ _U64(load_uint8(at)) * _P5, 11) * _P1, at + 1
    state = (state ^ state >> _U64(33)) * _P2
    state = (state ^ state >> _U64(29)) * _P3
    return state ^ state >> _U64(32)
