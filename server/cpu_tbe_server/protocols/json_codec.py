"""JSON in and out, in bounded time and memory."""

import codecs
from typing import Any, TypeVar

import msgspec
import numpy as np

from cpu_tbe.codegen.intrinsics import address, load_int64, load_uint8
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.errors import InvalidInput
from cpu_tbe.system.arrays import UINT8, Bytes, Floats
from cpu_tbe_server.errors import BadJson, TooLarge
from cpu_tbe_server.service.request import Body
from cpu_tbe_server.service.settings import Limits

Decoded = TypeVar("Decoded")
_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE = b'"\\,{}'
_SQUARE_TO_CURLY = 0x20  # the bit that turns [ and ] into { and }
_BRACKET_BIT = 0x40  # set in all four, and clear in digits and commas
_ONES = 0x0101010101010101
_FLOATS_AT_ONCE = 1 << 15

encode_json = msgspec.json.Encoder().encode


def decode_json(body: Body, decoder: msgspec.json.Decoder[Decoded], limits: Limits) -> Decoded:
    """An empty body reads as {}. The limits are checked first, as Python objects can be 25 times their JSON."""
    if body[:3] == codecs.BOM_UTF8:
        body = memoryview(body)[3:]
    check_json_limits(body, limits)
    try:
        return decoder.decode(body or b"{}")
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadJson(f"the body is not JSON in UTF-8: {error}") from None


def check_json_limits(body: Body, limits: Limits) -> None:
    if len(body) > limits.max_body_bytes:
        raise TooLarge.beyond(f"the JSON has {len(body):,} bytes", limits.max_body_bytes, "max-body-bytes")
    depth, values = measure_json(np.frombuffer(body, UINT8))
    if depth > limits.max_depth:
        raise BadJson(f"the JSON nests {depth:,} deep; the limit is {limits.max_depth} (--max-depth)")
    if values > limits.max_json_values:
        raise TooLarge.beyond(f"the JSON has {values:,} values", limits.max_json_values, "max-json-values")


def json_floats(array: Floats) -> Any:
    """For `encode_json`. Each float32 is written as the double that equals it, so any parser gets its bits back."""
    if array.size <= _FLOATS_AT_ONCE:
        return array.tolist()
    # In pieces, so that a large reply neither holds the GIL for long nor exists as Python floats all at once.
    step = max(1, _FLOATS_AT_ONCE * len(array) // array.size)
    return [msgspec.Raw(encode_json(array[at : at + step].tolist())[1:-1]) for at in range(0, len(array), step)]


def json_records(arrays: dict[str, Floats]) -> Any:
    """As `json_floats`, but an object for each row of the arrays, by their names."""
    rows, size = len(next(iter(arrays.values()))), sum(array.size for array in arrays.values())
    step, pieces = max(1, _FLOATS_AT_ONCE * rows // max(size, 1) // 4), []
    for at in range(0, rows, step):
        columns = [array[at : at + step].tolist() for array in arrays.values()]
        records = [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]
        pieces.append(msgspec.Raw(encode_json(records)[1:-1]))
    return pieces


@native(inline=True)
def _matches(word: int, byte: int) -> int:
    """Eight bytes that are 1 where the word's equal `byte`, and else 0."""
    differences = word ^ byte * _ONES
    return ~((differences & 0x7F * _ONES) + 0x7F * _ONES | differences) >> 7 & _ONES


@native(readonly("uint8"), hold_gil=True, borrows=True)
def measure_json(text: Bytes) -> tuple[int, int]:
    """How deeply the text nests, and about how many values it has, as msgspec limits neither. It may be invalid."""
    depth = deepest = values = 0
    at, end = address(text), address(text) + len(text)
    while at < end:
        while at + 8 < end:  # numbers and commas, eight bytes at a time
            word = load_int64(at)
            if word & _BRACKET_BIT * _ONES | _matches(word, _QUOTE):
                break
            at, values = at + 8, values + (_matches(word, _COMMA) * _ONES >> 56)
        byte, at = load_uint8(at), at + 1
        if byte == _QUOTE:
            while at < end and load_uint8(at) != _QUOTE:
                at += 2 if load_uint8(at) == _BACKSLASH else 1
            at += 1
        elif byte == _COMMA:
            values += 1
        elif byte | _SQUARE_TO_CURLY == _OPEN:
            depth, values, deepest = depth + 1, values + 1, max(deepest, depth + 1)
        elif byte | _SQUARE_TO_CURLY == _CLOSE:
            depth -= 1
    return deepest, values
