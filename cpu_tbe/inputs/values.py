"""What one raw value means: as a number, or as a row of a table under each kind of id."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpu_tbe.codegen.intrinsics import address, bits_double, float_bits, float_bits_64, load_int64
from cpu_tbe.codegen.jit import native
from cpu_tbe.inputs.cells import BOOLEAN, FLOAT, INTEGER, TAG_BITS, TAG_MASK, TEXT, UNSIGNED
from cpu_tbe.inputs.text import parse_hex, parse_integer, parse_number, write_digits, xxh64
from cpu_tbe.kernels.hash_map import ABSENT, FORM, INTEGERS, find
from cpu_tbe.system.arrays import Array, Bytes, Ints

ROW, INT, HEX, HASH, VOCAB, BUCKET, AS_INTEGER, AS_NUMBER, KEY, AS_DOUBLE = range(10)  # as in `config.IdKind`

REFUSE, AT_START, AT_END = range(3)
NOT_SET, SKIP = -2, -3  # in place of a row number or a separator


class Rule(NamedTuple):
    """How a feature reads its values. Native code is given a row of int64 for each."""

    kind: int
    rows: int
    lowest: int  # id
    missing: int
    unknown: int
    separator: int
    fewest: int  # values in a list
    most: int
    fill: int
    pad: int  # where a shorter list is filled, or REFUSE
    keep: int  # which end of a longer one is kept, or REFUSE
    known: int  # the address of its vocabulary's or its keys' map, or of its boundaries
    boundaries: int  # their number
    first_row: int


# Why a value is refused.
(
    OK,
    IS_MISSING,
    NOT_A_NUMBER,
    NOT_AN_INTEGER,
    NOT_HEX,
    NOT_TEXT,
    OUT_OF_RANGE,
    NOT_IN_VOCABULARY,
    NO_LOGARITHM,
    TOO_LARGE,
    NOT_ONE_VALUE,
    WEIGHT_COUNT,
    TOO_FEW,
    TOO_MANY,
    NOT_INT64,
    UNKNOWN_KEY,
) = range(16)

_U64 = np.uint64
_SIGN_BIT = _U64(1 << 63)


@native(inline=True, borrows=True)
def rule_at(rules: Ints, feature: int) -> Rule:
    r = rules[feature]  # spelled out, as Numba's `to_fixed_tuple` takes 150 ns
    return Rule(r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7], r[8], r[9], r[10], r[11], r[12], r[13])


@native(inline=True)
def as_number(head: int, payload: int) -> float:
    """NaN if the value is not a number."""
    tag = head & TAG_MASK
    if tag == TEXT:
        return parse_number(payload, head >> TAG_BITS)
    if tag == FLOAT:
        return float(bits_double(payload))
    if tag == UNSIGNED:
        return float(_U64(payload))
    return float(payload) if tag in (INTEGER, BOOLEAN) else math.nan


@native(inline=True)
def _as_integer(head: int, payload: int) -> tuple[bool, bool, np.uint64]:
    """(valid, negative, magnitude). A float counts only while its type can tell neighbouring integers apart."""
    tag = head & TAG_MASK
    if tag == TEXT:
        return parse_integer(payload, head >> TAG_BITS)
    if tag == FLOAT:
        value = bits_double(payload)
        whole = abs(value) < float(1 << (head >> TAG_BITS)) and value == float(np.int64(value))
        return whole, value < 0, _U64(abs(value) if whole else 0.0)
    negative = tag == INTEGER and payload < 0
    return tag in (INTEGER, UNSIGNED), negative, _U64(-payload if negative else payload)


@native(inline=True, borrows=True)
def as_text(head: int, payload: int, digits: Bytes) -> tuple[int, int]:
    """An address and a length, which is -1 unless the value is text or an integer, written into `digits`."""
    if head & TAG_MASK == TEXT:
        return payload, head >> TAG_BITS
    valid, negative, magnitude = _as_integer(head, payload)
    at = write_digits(digits, magnitude)
    if negative:
        at -= 1
        digits[at] = 45
    return address(digits) + at, len(digits) - at if valid else -1


@native(inline=True, borrows=True)
def takes_text(rule: Rule) -> bool:
    """Of a feature with a vocabulary or keys."""
    return bool(load_int64(rule.known + 8 * FORM) != INTEGERS)


def bucket_starts(boundaries: Sequence[float]) -> Array:
    """0.7 and 0.699999988079071 spell one float32, so a boundary written as either begins at the lower of the two."""

    def start(boundary: float) -> float:
        if boundary % 1 == 0 or abs(boundary) >= 2**24:
            return boundary
        spellings = float(np.float32(boundary)), float(np.format_float_scientific(np.float32(boundary)))
        return min(spellings) if boundary in spellings else boundary

    return np.maximum.accumulate(np.array([start(boundary) for boundary in boundaries], np.float64))


@native(inline=True, borrows=True)
def _bucket(rule: Rule, value: float) -> int:
    """How many boundaries are at or below the value."""
    low, high = 0, rule.boundaries
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if bits_double(load_int64(rule.known + 8 * middle)) <= value else (low, middle)
    return low


@native(inline=True, borrows=True)
def as_row(rule: Rule, head: int, payload: int, digits: Bytes) -> tuple[int, int]:
    """(fault, row) for a value that is not missing. A key stays a key: an integer, or for a text, its payload."""
    kind, rows = rule.kind, _U64(rule.rows)
    if kind == HEX:
        if head & TAG_MASK != TEXT:
            return NOT_HEX, 0
        valid, number = parse_hex(payload, head >> TAG_BITS)
        return OK if valid else NOT_HEX, int(np.int64(number % rows))
    if kind == AS_NUMBER:
        single = np.float32(as_number(head, payload))
        return OK if math.isfinite(single) else NOT_A_NUMBER, int(np.int64(float_bits(single)))
    if kind == AS_DOUBLE:
        value = as_number(head, payload)
        return OK if math.isfinite(value) else NOT_A_NUMBER, float_bits_64(value)
    if kind == AS_INTEGER and head == BOOLEAN:
        return OK, payload
    if kind == BUCKET:
        value = as_number(head, payload)
        return OK if math.isfinite(value) else NOT_A_NUMBER, _bucket(rule, value)
    if kind == HASH or (kind in (VOCAB, KEY) and takes_text(rule)):
        text, length = as_text(head, payload, digits)
        if length < 0:
            return NOT_TEXT, 0
        if kind == KEY:
            return OK, payload
        row = int(np.int64(xxh64(text, length) % rows)) if kind == HASH else find(rule.known, text, length)
        return NOT_IN_VOCABULARY if row == ABSENT else OK, row
    valid, negative, magnitude = _as_integer(head, payload)
    if not valid:
        return NOT_AN_INTEGER, 0
    if kind == INT:  # the remainder is never negative, as in Python and PyTorch
        rest = magnitude % rows
        return OK, int(np.int64(rows - rest if negative and rest else rest))
    signed = int(-np.int64(magnitude) if negative else np.int64(magnitude))
    if kind == ROW:
        return OK if (magnitude <= -rule.lowest if negative else magnitude < rows) else OUT_OF_RANGE, signed
    fits = magnitude <= _SIGN_BIT if negative else magnitude < _SIGN_BIT
    if kind == AS_INTEGER:
        return OK if magnitude < _SIGN_BIT - _U64(1) else NOT_AN_INTEGER, signed
    if kind == KEY:
        return OK if fits else NOT_INT64, signed
    row = find(rule.known, signed, -1) if fits else ABSENT
    return NOT_IN_VOCABULARY if row == ABSENT else OK, row
