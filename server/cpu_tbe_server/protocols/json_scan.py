"""One native scan of JSON's brackets and commas, which measures a text and can cut it. The text may be invalid."""

import numpy as np

from cpu_tbe.codegen.intrinsics import address, load_int64, load_uint8
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.system.arrays import UINT8, Bytes, Ints
from cpu_tbe_server.service.request import Body

PIECE_BYTES = 32 * 1024
SMALL = -1  # in place of where a large member's value starts
_QUOTE, _BACKSLASH, _COMMA, _COLON, _OPEN, _CLOSE, _SPACE = b'"\\,:{} '
_SQUARE_TO_CURLY = 0x20  # the bit that turns [ and ] into { and }
_BRACKET_BIT = 0x40  # set in all four, and clear in digits and commas
_ONES = 0x0101010101010101
_HOLDS_GIL_BYTES = 256 * 1024
_NO_RUNS = np.empty((0, 3), np.int64)


def measure_json(text: Body | Bytes) -> tuple[int, int]:
    """How deeply it nests, and how many values its arrays and objects hold."""
    deepest, values, _, _ = (scan_short if len(text) <= _HOLDS_GIL_BYTES else scan)(
        np.frombuffer(text, UINT8), _NO_RUNS
    )
    return deepest, values


def cut_json(text: Body) -> tuple[Ints, int]:
    """The first array or object as runs of members, and where it closes; or no runs, if it never does.

    A run is its start, its end and `SMALL`. A member of over `PIECE_BYTES` is a run by itself, and has the start of its
    value in place of `SMALL`.
    """
    runs = np.empty((2 * len(text) // PIECE_BYTES + 2, 3), np.int64)
    _, _, count, closing = scan(np.frombuffer(text, UINT8), runs)
    return runs[:count], closing


@native(readonly("uint8"), writable("int64", 2), hold_gil=True, borrows=True)
def scan_short(text: Bytes, runs: Ints) -> tuple[int, int, int, int]:
    return _scan(text, runs, False)


@native(readonly("uint8"), writable("int64", 2), borrows=True)
def scan(text: Bytes, runs: Ints) -> tuple[int, int, int, int]:
    return _scan(text, runs, True) if len(runs) else _scan(text, runs, False)


@native(inline=True)
def _matches(word: int, byte: int) -> int:
    """Eight bytes that are 1 where the word's equal `byte`, and else 0."""
    differences = word ^ byte * _ONES
    return ~((differences & 0x7F * _ONES) + 0x7F * _ONES | differences) >> 7 & _ONES


@native(inline=True, borrows=True)
def _scan(text: Bytes, runs: Ints, cuts: bool) -> tuple[int, int, int, int]:
    """(depth, values, runs, the closing bracket's position); the last two only if it `cuts`."""
    depth = deepest = values = count = run = member = value = 0
    start = at = address(text)
    end, in_object = start + len(text), False
    while at < end:
        while at + 8 < end and (depth > 1 or not cuts):  # numbers and commas, eight bytes at a time
            word = load_int64(at)
            if word & _BRACKET_BIT * _ONES | _matches(word, _QUOTE):
                break
            at, values = at + 8, values + (_matches(word, _COMMA) * _ONES >> 56)
        byte, here, at = load_uint8(at), at - start, at + 1
        if byte == _QUOTE:
            while at < end and load_uint8(at) != _QUOTE:
                at += 2 if load_uint8(at) == _BACKSLASH else 1
            at += 1
        elif byte == _COMMA:
            values += 1
        elif byte | _SQUARE_TO_CURLY == _OPEN:
            if not depth:
                run, member, value, in_object = here + 1, here + 1, here + 1, byte == _OPEN
            while at < end and load_uint8(at) <= _SPACE:
                at += 1
            is_empty = at < end and load_uint8(at) | _SQUARE_TO_CURLY == _CLOSE
            depth, values, deepest = depth + 1, values + (not is_empty), max(deepest, depth + 1)
        elif byte | _SQUARE_TO_CURLY == _CLOSE:
            depth -= 1
        if not (cuts and deepest):
            continue
        if depth == 1 and byte == _COLON and in_object and value == member:
            value = here + 1
        elif depth == 0 or (depth == 1 and byte == _COMMA):
            is_large = here - member > PIECE_BYTES
            if is_large and run < member:
                runs[count, 0], runs[count, 1], runs[count, 2] = run, member - 1, SMALL
                count, run = count + 1, member
            if depth == 0 or here - run > PIECE_BYTES:
                runs[count, 0], runs[count, 1], runs[count, 2] = run, here, value if is_large else SMALL
                count, run = count + 1, here + 1
            if depth == 0:
                return deepest, values, count, here
            member = value = here + 1
    return deepest, values, 0, 0
