"""int8x and int4x: integer codes with no header, so that a row fills its cache lines and touches no others.

A row is blocks of 64 codes. Each block spells a 16-bit header in its codes' parities: bit j is the XOR of the lowest
bits of the four codes in bytes j, j + 16 and so on. Where a parity would be wrong, the encoder rounds the other way
that one of the four values for which it costs least. docs/formats.md specifies the header.
"""

from functools import partial

import numba
import numpy as np
from llvmlite import ir

from cpu_tbe.codegen.intrinsics import float_bits
from cpu_tbe.codegen.jit import native
from cpu_tbe.codegen.vectors import F32, I8, I16, I32, I64, Emitter, Value, constant_like
from cpu_tbe.formats.base import DEFAULT_METHOD, ENCODER_TYPES, Format, Header
from cpu_tbe.formats.ieee import EXPONENT
from cpu_tbe.formats.integer import emit_codes, unpack_codes
from cpu_tbe.system.arrays import Array, Bytes, Floats

BLOCK = 64  # values
_GROUPS = 16  # of four values, each of which spells a bit
_CENTRE_BITS, _CENTRE_SIGN = 7, 64  # the header's low bits; the rest are the scale's


def _small_floats(exponent_bits: int, mantissa_bits: int) -> Array:
    """Each code's value, in units of the smallest: evenly spaced at first, then twice as far apart in each octave."""
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    return np.where(exponent, (mantissa + (1 << mantissa_bits)) * 2.0 ** (exponent - 1), mantissa).astype(np.float32)


_SCALES = _small_floats(5, 4) * np.float32(2.0**-27)
_CENTRES = _small_floats(3, 3) / np.float32(128)  # how far a block's middle is from 0, in its codes' whole range

# A round tries a grid of neighbouring scales and centres. Each rounds differently, so one is luckier than the rest.
_SIDE = 4
_CANDIDATES = _SIDE * _SIDE
_MOST_ROUNDS = 8  # with ever larger scales; only a block that is far from zero needs more than one
_HEADER, _SCALE, _INVERSE, _SHIFT, _ERROR, _END = range(0, 6 * _CANDIDATES, _CANDIDATES)
# RMS errors, as multiples of what min and max are expected to give.
_GOOD_ENOUGH, _WORST = 1.4, 2.0
_FINEST_STEP = 2.0**-24  # that of an fp16 scale
_ZERO, _ONE, _TWO = np.float32(0), np.float32(1), np.float32(2)


@native(inline=True)
def _count_below(ascending: Array, value: np.float32) -> int:
    count, step = 0, len(ascending) // 2
    while step:
        count += step * (ascending[count + step - 1] < value)
        step //= 2
    return count


@native(inline=True)
def _member(group: int, number: int, bits: int) -> int:
    """Where one of a group's four values is in its block."""
    return group + _GROUPS * number if bits == 8 else 2 * group + (number & 1) + _GROUPS * (number & 2)


@native(inline=True)
def _nearest(exact: np.float32, top: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    """The nearest code, its squared error, and what the nearest of the other parity would add to that."""
    inside = exact if exact > _ZERO else _ZERO
    inside = inside if inside < top else top
    code = np.rint(inside)
    return code, (exact - code) * (exact - code), _ONE + _TWO * (abs(exact - inside) - abs(inside - code))


@native(inline=True)
def _less(left: np.float32, right: np.float32) -> np.float32:
    return left if left < right else right


@native(inline=True, borrows=True)
def _propose(first_scale: int, middle: np.float32, codes: np.float32, work: Floats) -> None:
    for across in range(_SIDE):
        scale = min(first_scale + across, len(_SCALES) - 1)
        ideal = (middle / _SCALES[scale] + _ONE / _TWO) / codes
        above = _count_below(_CENTRES, abs(ideal))
        for down in range(_SIDE):
            at, centre = across * _SIDE + down, min(above + down - _SIDE // 2, len(_CENTRES) - 1)
            negative = (centre < 0) != (ideal < 0)
            work[_HEADER + at] = scale << _CENTRE_BITS | negative * _CENTRE_SIGN | abs(centre)
            work[_SCALE + at], work[_INVERSE + at] = _SCALES[scale], _ONE / _SCALES[scale]
            work[_SHIFT + at] = _CENTRES[abs(centre)] * (-codes if negative else codes) - codes / _TWO
            work[_ERROR + at] = 0


@native(inline=True, borrows=True)
def _measure(block: Floats, bits: int, top: np.float32, work: Floats) -> None:
    """The inner loop runs across the candidates, so it vectorises with no sum reordered: every CPU finds the same."""
    for group in range(_GROUPS):
        a, b = block[_member(group, 0, bits)], block[_member(group, 1, bits)]
        c, d = block[_member(group, 2, bits)], block[_member(group, 3, bits)]
        bit = np.int32(1 << group)
        for at in range(_CANDIDATES):
            inverse, shift = work[_INVERSE + at], work[_SHIFT + at]
            w, x = _nearest(a * inverse - shift, top), _nearest(b * inverse - shift, top)
            y, z = _nearest(c * inverse - shift, top), _nearest(d * inverse - shift, top)
            is_odd = np.int32(w[0] + x[0] + y[0] + z[0]) & 1 != 0
            extra = _less(_less(w[2], x[2]), _less(y[2], z[2]))
            is_wrong = is_odd != (np.int32(work[_HEADER + at]) & bit != 0)
            work[_ERROR + at] += w[1] + x[1] + y[1] + z[1] + (extra if is_wrong else _ZERO)


@native(inline=True, borrows=True)
def _write(
    block: Floats, bits: int, top: np.float32, header: int, inverse: np.float32, shift: np.float32, out: Bytes
) -> None:
    for group in range(_GROUPS):
        codes = parity = cheapest = 0  # the four codes, a byte for each
        least = np.float32(np.inf)
        for number in range(4):
            exact = block[_member(group, number, bits)] * inverse - shift
            code, _, extra = _nearest(exact, top)
            up = (code == 0) | ((exact > code) & (code < top))
            codes, parity = codes | int(code) << 8 * number, parity ^ int(code)
            cheapest, least = (2 * up - 1) << 8 * number if extra < least else cheapest, _less(extra, least)
        codes += cheapest * ((parity ^ header >> group) & 1)
        for number in range(bits // 2):
            out[group + _GROUPS * number] = codes if bits == 8 else codes | codes >> 4
            codes >>= 64 // bits


@native(inline=True)
def _expected_error(low: np.float32, high: np.float32, top: np.float32) -> float:
    """Squared, for one value, with min and max."""
    step = max((np.float64(high) - low) / top, _FINEST_STEP)
    return float(step * step / 12)


@native(borrows=True)
def _encode_block(block: Floats, bits: int, low: np.float32, high: np.float32, work: Floats, out: Bytes) -> float:
    """Returns its squared error."""
    if low == high == 0:
        for at in range(len(out)):
            out[at] = 0
        return 0.0
    codes, middle = np.float32(1 << bits), low / _TWO + high / _TWO
    top, narrowing = codes - _ONE, np.float32(1 if bits == 8 else 0.89)  # few codes are better spent on fewer values
    smallest = max((high - low) * narrowing / top, abs(middle) / (_CENTRES[-1] * codes))
    first, good = max(1, _count_below(_SCALES, smallest) - 1), _GOOD_ENOUGH**2 * BLOCK * _expected_error(low, high, top)
    least, header, inverse, shift = np.inf, 0, _ONE, _ZERO
    for round in range(_MOST_ROUNDS):
        _propose(first + round * _SIDE, middle, codes, work)
        _measure(block, bits, top, work)
        for at in range(_CANDIDATES):
            error = np.float64(work[_ERROR + at]) * work[_SCALE + at] * work[_SCALE + at]
            if error < least:
                least = error
                header = int(work[_HEADER + at])
                inverse = work[_INVERSE + at]
                shift = work[_SHIFT + at]
        if least <= good:
            break
    _write(block, bits, top, header, inverse, shift, out)
    return float(least)


@native(*ENCODER_TYPES, numba.int64)
def _encode(values: Floats, packed: Bytes, bits: int) -> int:
    work, size, dim = np.empty(_END, np.float32), BLOCK * bits // 8, values.shape[1]
    for row in range(len(values)):
        error, lowest, highest = 0.0, values[row, 0], values[row, 0]
        for number in range(dim // BLOCK):
            block, finite = values[row, number * BLOCK : (number + 1) * BLOCK], True
            low = high = block[0]
            for value in block:
                low, high = _less(value, low), value if value > high else high
                finite &= float_bits(value) & EXPONENT != EXPONENT
            if not finite:
                return row
            error += _encode_block(block, bits, low, high, work, packed[row, number * size : (number + 1) * size])
            lowest, highest = _less(low, lowest), max(high, highest)
        # A constant row has no differences to lose, so it need only come as near as the finest scale for it allows.
        lowest -= abs(lowest) / _CENTRES[-1] if lowest == highest else _ZERO
        if not error <= _WORST**2 * dim * _expected_error(lowest, highest, np.float32((1 << bits) - 1)):
            return row
    return -1


def _encode_rows(bits: int, values: Floats, packed: Bytes) -> int:
    return _encode(values, packed, bits)


def _shifts(bits: int) -> Floats:
    """What is added to a code before it is scaled, for each value of a header's low bits."""
    return np.concatenate([_CENTRES, -_CENTRES]) * np.float32(1 << bits) - np.float32(1 << bits - 1)


def _read_headers(bits: int, packed: Bytes) -> tuple[Floats, Floats]:
    folded = np.bitwise_xor.reduce(
        packed.reshape(len(packed), packed.shape[1] // (8 * bits), bits // 2, _GROUPS), axis=2
    )
    parities = (folded if bits == 8 else folded ^ folded >> 4) & 1
    headers = np.packbits(parities, axis=2, bitorder="little").view("<u2")[:, :, 0]
    scales = _SCALES[headers >> _CENTRE_BITS]
    return scales, scales * _shifts(bits)[headers & (1 << _CENTRE_BITS) - 1]


def _emit_header(bits: int, e: Emitter, block: Value) -> Header:
    b = e.ir
    low, high = (e.load(e.offset(block, half), I8, 32) for half in (0, 32 if bits == 8 else 0))
    words = b.bitcast(high, ir.VectorType(I16, 16))
    folded = b.xor(low, high if bits == 8 else b.bitcast(b.lshr(words, constant_like(words, 4)), low.type))
    parities = b.zext(b.bitcast(b.trunc(folded, ir.VectorType(ir.IntType(1), 32)), I32), I64)
    header = b.and_(b.xor(parities, b.lshr(parities, I64(16))), I64(0xFFFF))
    # Tables, as a load leaves the vector units to the codes.
    scale = e.load(e.offset(e.constants(_SCALES), b.lshr(header, I64(_CENTRE_BITS)), 4), F32)
    factors = e.constants(np.stack([np.ones_like(_shifts(bits)), _shifts(bits)], axis=1))
    pair = e.load(e.offset(factors, b.and_(header, I64((1 << _CENTRE_BITS) - 1)), 8), F32, 2)
    return Header(scale, b.fmul(e.splat(scale, 2), pair, flags=["contract"]))  # exact, so fusing it changes no bit


FORMATS = [
    Format(
        f"int{bits}x",
        bits=bits,
        scaled=True,
        block=BLOCK,
        holds=(
            f"finite rows with at most {_WORST:g} times int{bits}'s error, which rules out one that spans over "
            f"{_SCALES[-1] * (2**bits - 1):g}, or is over about 8 times as far from zero as it spans; "
            f"int{bits} holds more"
        ),
        encoders={DEFAULT_METHOD: partial(_encode_rows, bits)},
        unpack=partial(unpack_codes, bits),
        read_headers=partial(_read_headers, bits),
        emit_load=partial(emit_codes, bits),
        emit_header=partial(_emit_header, bits),
        exponent_mask=0,
    )
    for bits in (8, 4)
]
