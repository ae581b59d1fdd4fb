"""JSON in and out, in bounded time and memory."""

import codecs
import contextlib
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import msgspec

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.system.arrays import Array
from cpu_tbe_server.errors import BadJson, TooLarge
from cpu_tbe_server.protocols.json_pieces import decode_in_pieces
from cpu_tbe_server.protocols.json_scan import measure_json
from cpu_tbe_server.service.request import Body
from cpu_tbe_server.service.settings import MEDIUM_BYTES, Limits

Decoded = TypeVar("Decoded")
_LISTED_FLOATS, _FLOATS_AT_ONCE = 2048, 4096
_BYTES_PER_NUMBER = 20  # about; a reply that is not of a large request then never waits for one that is
_AT_ONCE = 256 * 1024  # bytes. Longer work is done in pieces, between which the event loop can have the GIL
_GAP = b"\0"  # in JSON that is being encoded; no other such byte can be there

_encode = msgspec.json.Encoder().encode
_large_work = threading.Lock()


def _one_at_a_time(size: int) -> contextlib.AbstractContextManager[object]:
    """Two threads would be no faster, and would pass the GIL between them while the event loop waits for it."""
    return _large_work if size > MEDIUM_BYTES else contextlib.nullcontext()


class _Array:
    """A JSON array that is too long to encode at once."""

    def __init__(self, pieces: Iterable[list[Any]], numbers: int) -> None:
        self.pieces, self.numbers = pieces, numbers

    def append_to(self, text: bytearray) -> None:
        for number, piece in enumerate(self.pieces):
            text += b"," if number else b"["
            text += memoryview(_encode(piece))[1:-1]
        text += b"]"


def encode_json(content: object) -> bytes | bytearray:
    arrays: list[_Array] = []

    def leave_gap(array: _Array) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_GAP)

    text = msgspec.json.encode(content, enc_hook=leave_gap)
    if not arrays:
        return text
    first, *others = text.split(_GAP)
    whole = bytearray(first)
    with _one_at_a_time(_BYTES_PER_NUMBER * sum(array.numbers for array in arrays)):
        for array, after in zip(arrays, others, strict=True):
            array.append_to(whole)
            whole += after
    return whole


def join_bytes(parts: Sequence[Any]) -> bytes | bytearray:
    """As `b"".join`, for contiguous buffers of bytes."""
    if sum(map(len, parts)) <= _AT_ONCE:
        return b"".join(parts)
    whole = bytearray()
    for part in [memoryview(part) for part in parts]:
        for at in range(0, len(part), _AT_ONCE):
            whole += part[at : at + _AT_ONCE]
    return whole


def is_utf8(text: bytes | bytearray) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for at in range(0, len(text), _AT_ONCE):
            decoder.decode(text[at : at + _AT_ONCE], final=at + _AT_ONCE >= len(text))
    except UnicodeError:
        return False
    return True


def decode_json(body: Body, decoder: msgspec.json.Decoder[Decoded], limits: Limits) -> Decoded:
    """An empty body reads as {}. The limits are checked first, as Python objects can be 25 times their JSON."""
    if body[:3] == codecs.BOM_UTF8:
        body = memoryview(body)[3:]
    check_json_limits(body, limits)
    try:
        if len(body) > _AT_ONCE:
            with _one_at_a_time(len(body)):
                return cast(Decoded, decode_in_pieces(memoryview(body), decoder.type))
        return decoder.decode(body or b"{}")
    except msgspec.ValidationError as error:
        raise InvalidInput(str(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadJson(_not_a_number(body, error) or f"the body is not JSON in UTF-8: {error}") from None


def _not_a_number(body: Body, error: Exception) -> str | None:
    """Python's `json` writes NaN and Infinity, for which msgspec says only "invalid character"."""
    at = int(place[1]) if (place := re.search(r"\(byte (\d+)\)", str(error))) else len(body)
    if not (found := re.match(rb"NaN|Infinity", body[at : at + 8])):
        return None
    near = bytes(body[max(at - 40, 0) : at + found.end()]).decode(errors="ignore")
    return (
        f"the body has {found[0].decode()} at byte {at}, in {shown(near, 120)}; numbers must be finite, and in a raw "
        "column null stands for a missing value"
    )


def check_json_limits(body: Body, limits: Limits) -> None:
    if len(body) > limits.max_body_bytes:
        raise TooLarge.beyond(f"the JSON has {len(body):,} bytes", limits.max_body_bytes, "max-body-bytes")
    depth, values = measure_json(body)
    if depth > limits.max_depth:
        raise BadJson(f"the JSON nests {depth:,} deep; the limit is {limits.max_depth} (--max-depth)")
    if values > limits.max_json_values:
        raise TooLarge.beyond(f"the JSON has {values:,} values", limits.max_json_values, "max-json-values")


def json_floats(array: Array) -> Any:
    """For `encode_json`. Each float32 is written as the double that equals it, so any parser gets its bits back."""
    if array.size <= _LISTED_FLOATS:
        return array.tolist()
    # In pieces, so that a large reply neither holds the GIL for long nor exists as Python floats all at once.
    step = max(1, _FLOATS_AT_ONCE * len(array) // array.size)
    return _Array((array[at : at + step].tolist() for at in range(0, len(array), step)), array.size)


def json_records(arrays: dict[str, Array]) -> Any:
    """As `json_floats`, but an object for each row of the arrays, by their names."""
    rows, size = len(next(iter(arrays.values()))), sum(array.size for array in arrays.values())
    step = max(1, _FLOATS_AT_ONCE * rows // max(size, 1) // 4)

    def pieces() -> Iterator[list[Any]]:
        for at in range(0, rows, step):
            columns = [array[at : at + step].tolist() for array in arrays.values()]
            yield [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]

    return _Array(pieces(), size) if rows else []
