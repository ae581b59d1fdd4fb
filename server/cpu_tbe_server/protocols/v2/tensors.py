"""One native pass over all of a request's tensors, JSON or binary, into ids, offsets and floats."""

import math

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import (
    address,
    bits_double,
    bits_float,
    copy_bytes,
    float_bits_64,
    load_int32,
    load_int64,
    load_uint8,
)
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.inputs.text import parse_integer, parse_number, times_power_of_ten
from cpu_tbe.system.arrays import MAX_INT64, Bytes, Floats, Ints
from cpu_tbe_server.protocols.v2.messages import MAX_AXES

# The columns of a tensor's descriptor. DESTINATION is its index in the integers or the floats, and SOURCE its
# offset in the binary data. From SIZES on, it has the number of values in the whole, in each row, and so on.
KIND, ITEM_BYTES, DESTINATION, SOURCE, AXES, SIZES = range(6)
COUNT = SIZES
SIGNED, UNSIGNED, BOOLEAN, FLOAT, FLOAT_BITS, DOUBLE_BITS = range(6)  # as KIND; bits go among the integers
IN_JSON, AS_TEXT = -1, -2  # as SOURCE; `texts` reads the latter
# The columns of a group's descriptor. A group is the bags of one feature, or of all if they are packed. Its bounds
# are its offsets or lengths: BOUNDS_AT is their index in the integers, and BOUNDS_TENSOR their tensor's number.
DIVIDED_BY, BAG_COUNT, ID_COUNT, BOUNDS_AT, BOUNDS_TENSOR, GROUP_COLUMNS = range(6)
EQUAL_PARTS, OFFSETS, LENGTHS = range(3)  # as DIVIDED_BY
_LOWEST, _HIGHEST, _FEWEST, _MOST, _BAGS = range(5)  # the columns of a feature's rule, and how many bags it has

# Error codes.
OK, WRONG_SHAPE, NOT_AN_INTEGER, NOT_FINITE, NOT_A_DOUBLE, BAD_OFFSETS, BAD_LENGTHS = range(7)
OUT_OF_RANGE, WRONG_LENGTH = range(7, 9)
END = b";"  # follows each tensor's JSON
_END, _OPEN, _CLOSE, _COMMA, _SPACE, _ZERO, _MINUS, _POINT, _TRUE, _FALSE = b";[], 0-.tf"
_SAFE_DIGITS = 18
_ROOM_FOR_A_DIGIT = 10 ** (_SAFE_DIGITS - 1)
_DESCRIPTORS, _BYTES = readonly("int64", 2), readonly("uint8")


def descriptor(kind: int, item_bytes: int, destination: int, source: int, shape: tuple[int, ...]) -> list[int]:
    """A size past int64 is refused by a limit, or lies behind an axis of 0."""
    sizes = [min(math.prod(shape[axis:]), MAX_INT64) for axis in range(MAX_AXES)]
    return [kind, item_bytes, destination, source, len(shape), *sizes]


@native(inline=True)
def _ends_value(byte: int) -> bool:
    return byte <= _SPACE or byte in (_COMMA, _CLOSE, _END)


@native(inline=True)
def _value_end(at: int) -> int:
    while not _ends_value(load_uint8(at)):
        at += 1
    return at


@native(inline=True)
def _integer(start: int) -> tuple[bool, int, int]:
    """(valid, value, where it ends). Plain digits, which nearly every id is, take one pass."""
    at, value = start, 0
    while 0 <= load_uint8(at) - _ZERO <= 9:
        at, value = at + 1, value * 10 + load_uint8(at) - _ZERO
    if 0 < at - start <= _SAFE_DIGITS and _ends_value(load_uint8(at)):
        return True, value, at
    at = _value_end(at)
    valid, negative, magnitude = parse_integer(start, at - start)
    value = int(np.int64(magnitude))
    return valid and (value >= 0 or (negative and value == -MAX_INT64 - 1)), -value if negative else value, at


@native(inline=True)
def _number(start: int) -> tuple[float, int]:
    """(value or NaN, where it ends). A plain decimal takes one pass."""
    negative = load_uint8(start) == _MINUS
    first = at = start + int(negative)
    significand = point = 0
    while significand < _ROOM_FOR_A_DIGIT:
        byte = load_uint8(at)
        if 0 <= byte - _ZERO <= 9:
            significand = significand * 10 + byte - _ZERO
        elif byte == _POINT:
            point = at
        else:
            break
        at += 1
    if at > first and _ends_value(load_uint8(at)):
        value = times_power_of_ten(significand, point + 1 - at if point else 0)
        return -value if negative else value, at
    at = _value_end(at)
    return parse_number(start, at - start), at


@native(borrows=True)
def _from_json(tensor: Ints, at: int, integers: Ints, floats: Floats, starts: Ints) -> tuple[int, int, int]:
    """(error, values read, next address). The text is a valid JSON value, or nothing, and then END.

    Values lie all in the outer array, or all in the innermost ones. `starts` is room for where each open one began.
    """
    count = depth = 0
    values_depth, is_float = 1, tensor[KIND] in (FLOAT, FLOAT_BITS)
    if load_uint8(at) != _OPEN:
        return WRONG_SHAPE, 0, at
    while True:
        byte = load_uint8(at)
        if byte == _COMMA or byte <= _SPACE:
            at += 1
        elif byte == _OPEN:
            if depth == tensor[AXES] or (depth and count and values_depth == 1):
                return WRONG_SHAPE, count, at
            values_depth, starts[depth] = tensor[AXES] if depth else 1, count
            at, depth = at + 1, depth + 1
        elif byte == _CLOSE:
            at, depth = at + 1, depth - 1
            if count - starts[depth] != tensor[SIZES + depth]:
                return WRONG_SHAPE, count, at
            if not depth:
                return OK if load_uint8(at) == _END else WRONG_SHAPE, count, at + 1
        elif byte == _END or count == tensor[COUNT] or depth != values_depth:
            return WRONG_SHAPE, count, at
        elif is_float:
            floats[count], at = _number(at)
            if not math.isfinite(floats[count]):
                return NOT_FINITE, count, at
            count += 1
        elif tensor[KIND] == DOUBLE_BITS:
            value, at = _number(at)
            if not math.isfinite(value):
                return NOT_A_DOUBLE, count, at
            integers[count], count = float_bits_64(value), count + 1
        elif tensor[KIND] == BOOLEAN and byte in (_TRUE, _FALSE):
            integers[count], at, count = byte == _TRUE, _value_end(at), count + 1
        else:
            valid, integers[count], at = _integer(at)
            if not valid:
                return NOT_AN_INTEGER, count, at
            count += 1


@native(borrows=True)
def _binary_floats(source: int, size: int, out: Floats) -> tuple[int, int]:
    if size == 4:
        copy_bytes(address(out), source, 4 * len(out))
    else:
        for at in range(len(out)):
            out[at] = np.int64(load_int64(source + 8 * at)).view(np.float64)
    for at in range(len(out)):
        if not math.isfinite(out[at]):
            return NOT_FINITE, at
    return OK, 0


@native(borrows=True)
def _binary_doubles(source: int, size: int, out: Ints) -> tuple[int, int]:
    for at in range(len(out)):
        place = source + size * at
        value = bits_double(load_int64(place)) if size == 8 else np.float64(bits_float(load_int32(place)))
        if not math.isfinite(value):
            return NOT_A_DOUBLE, at
        out[at] = float_bits_64(value)
    return OK, 0


@native(borrows=True)
def _binary_integers(source: int, size: int, signed: bool, out: Ints) -> tuple[int, int]:
    if size == 8:
        copy_bytes(address(out), source, 8 * len(out))
        for at in range(0 if signed else len(out)):
            if out[at] < 0:
                return NOT_AN_INTEGER, at
    elif size == 4:
        mask = -1 if signed else 0xFFFFFFFF
        for at in range(len(out)):
            out[at] = load_int32(source + 4 * at) & mask
    else:
        for at in range(len(out)):
            value = load_uint8(source + size * at) | (load_uint8(source + 2 * at + 1) << 8 if size == 2 else 0)
            out[at] = value - (1 << 8 * size) if signed and value >> 8 * size - 1 else value
    return OK, 0


@native(borrows=True)
def _fill_offsets(group: Ints, integers: Ints, offsets: Ints) -> tuple[int, int]:
    """Fill `offsets[1:]`, going on from `offsets[0]`."""
    first, bags, ids, bounds = offsets[0], group[BAG_COUNT], group[ID_COUNT], integers[group[BOUNDS_AT] :]
    if group[DIVIDED_BY] == EQUAL_PARTS:
        each = ids // max(bags, 1)
        for bag in range(bags + 1):
            offsets[bag] = first + bag * each
        return OK, 0
    by_offsets, end = group[DIVIDED_BY] == OFFSETS, 0
    error = BAD_OFFSETS if by_offsets else BAD_LENGTHS
    if by_offsets and bounds[0] != 0:
        return error, 0
    for bag in range(bags):
        at = bag + int(by_offsets)
        least, most = (end, ids) if by_offsets else (0, ids - end)
        if not least <= bounds[at] <= most:
            return error, at
        end = bounds[at] if by_offsets else end + bounds[at]
        offsets[bag + 1] = first + end
    return OK if end == ids else error, max(0, bags - int(not by_offsets))


@native(_DESCRIPTORS, _DESCRIPTORS, _BYTES, _BYTES, writable("int64"), writable("float32"), numba.int64)
def read_tensors(
    tensors: Ints, groups: Ints, text: Bytes, binary: Bytes, integers: Ints, floats: Floats, offsets_at: int
) -> tuple[int, int, int]:
    """(error, tensor, position). The batch's offsets go to `integers[offsets_at:]`.

    The caller vouches that every tensor fits at its destination, and that `text` has an END for each JSON tensor.
    Binary data may lie at any address.
    """
    cursor, starts = address(text), np.empty(MAX_AXES, np.int64)
    for number in range(len(tensors)):
        tensor = tensors[number]
        if tensor[SOURCE] == AS_TEXT:
            continue
        start, source = tensor[DESTINATION], address(binary) + tensor[SOURCE]
        stop = start + tensor[COUNT]
        as_integers = integers[start:stop]
        as_floats = np.empty(stop - start, np.float32) if tensor[KIND] == FLOAT_BITS else floats[start:stop]
        if tensor[SOURCE] == IN_JSON:
            error, position, cursor = _from_json(tensor, cursor, as_integers, as_floats, starts)
        elif tensor[KIND] == DOUBLE_BITS:
            error, position = _binary_doubles(source, tensor[ITEM_BYTES], as_integers)
        elif tensor[KIND] >= FLOAT:
            error, position = _binary_floats(source, tensor[ITEM_BYTES], as_floats)
        else:
            error, position = _binary_integers(source, tensor[ITEM_BYTES], tensor[KIND] == SIGNED, as_integers)
        if tensor[KIND] == FLOAT_BITS and error == OK:
            for at, bits in enumerate(as_floats.view(np.int32)):
                as_integers[at] = bits
        if error != OK:
            return error, number, position
    integers[offsets_at] = 0
    for group in groups:
        error, position = _fill_offsets(group, integers, integers[offsets_at:])
        if error != OK:
            return error, group[BOUNDS_TENSOR], position
        offsets_at += group[BAG_COUNT]
    return OK, 0, 0


@native(_DESCRIPTORS, readonly("int64"), readonly("int64"), borrows=True)
def check_rules(rules: Ints, ids: Ints, offsets: Ints) -> tuple[int, int, int, int]:
    """(error, feature, sample, the value or the length at fault), for a batch that `read_tensors` has filled."""
    bag = 0
    for feature in range(len(rules)):
        lowest, highest = rules[feature, _LOWEST], rules[feature, _HIGHEST]
        for sample in range(rules[feature, _BAGS]):
            start, stop, bag = offsets[bag], offsets[bag + 1], bag + 1
            if not rules[feature, _FEWEST] <= stop - start <= rules[feature, _MOST]:
                return WRONG_LENGTH, feature, sample, stop - start
            for at in range(start, stop):
                if not lowest <= ids[at] <= highest:
                    return OUT_OF_RANGE, feature, sample, ids[at]
    return OK, 0, 0, 0
