"""From a request's bytes to checked values, in bounded time and memory."""

import codecs
import zlib
from typing import TypeAlias, TypeVar

import msgspec
import numpy as np

from cpu_tbe.codegen.intrinsics import address, load_int64, load_uint8
from cpu_tbe.codegen.jit import native, readonly
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.system.arrays import UINT8, Bytes
from cpu_tbe_server.errors import BadEncoding, BadJson, TooLarge
from cpu_tbe_server.settings import Limits

Body: TypeAlias = bytes | bytearray | memoryview
Decoded = TypeVar("Decoded")

_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_INFLATED_AT_ONCE = 4096  # of compressed bytes, which grow at most a thousandfold
_MAX_MEMBERS = 65_536
_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE = b'"\\,{}'
_SQUARE_TO_CURLY, _IN_BRACKETS_NOT_DIGITS = 0x20, 0x40  # bits
_ONES = 0x0101010101010101


def decompress(body: Body, encoding: bytes, limit: int, flag: str) -> bytearray:
    if encoding not in _WINDOW_BITS:
        raise BadEncoding(f"Content-Encoding must be gzip or deflate, not {shown(encoding.decode('latin-1'))}")
    plain, view, at, members = bytearray(), memoryview(body), 0, 0
    while at < len(view):  # gzip files may be joined end to end
        stream, members = zlib.decompressobj(_WINDOW_BITS[encoding]), members + 1
        while at < len(view) and not stream.eof:
            piece = view[at : at + _INFLATED_AT_ONCE]
            try:
                plain += stream.decompress(piece, limit + 1 - len(plain))
            except zlib.error as error:
                raise BadEncoding(f"the body is not valid {encoding.decode()}: {error}") from None
            if len(plain) > limit:
                raise TooLarge.beyond("the body has too many bytes once decompressed", limit, flag)
            at += len(piece) - len(stream.unused_data)
        if not stream.eof:
            raise BadEncoding(f"the {encoding.decode()} body is cut short")
        if members > _MAX_MEMBERS:
            raise BadEncoding(f"the body joins more than {_MAX_MEMBERS:,} compressed streams")
    return plain


@native(inline=True)
def _matches(word: int, byte: int) -> int:
    """Eight bytes that are 1 where the word's equal `byte`, and else 0."""
    differences = word ^ byte * _ONES
    return ~((differences & 0x7F * _ONES) + 0x7F * _ONES | differences) >> 7 & _ONES


@native(readonly("uint8"), hold_gil=True, borrows=True)
def measure_json(text: Bytes) -> tuple[int, int]:
    """How deeply it nests, and about how many values it has. It need not be valid."""
    depth = deepest = values = 0
    at, end = address(text), address(text) + len(text)
    while at < end:
        while at + 8 < end:  # numbers and commas, eight bytes at a time
            word = load_int64(at)
            if word & _IN_BRACKETS_NOT_DIGITS * _ONES | _matches(word, _QUOTE):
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


def decode_json(body: Body, decoder: msgspec.json.Decoder[Decoded], limits: Limits) -> Decoded:
    """An empty body reads as {}. The limits are checked first, as Python objects can be 25 times their JSON."""
    if body[:3] == codecs.BOM_UTF8:
        body = memoryview(body)[3:]
    if len(body) > limits.max_body_bytes:
        raise TooLarge.beyond(f"the JSON has {len(body):,} bytes", limits.max_body_bytes, "max-body-bytes")
    depth, values = measure_json(np.frombuffer(body, UINT8))
    if depth > limits.max_depth:
        raise BadJson(f"the JSON nests {depth:,} deep; the limit is {limits.max_depth} (--max-depth)")
    if values > limits.max_json_values:
        raise TooLarge.beyond(f"the JSON has {values:,} values", limits.max_json_values, "max-json-values")
    try:
        return decoder.decode(body or b"{}")
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadJson(f"the body is not JSON in UTF-8: {error}") from None
