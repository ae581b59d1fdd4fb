"""A reply, and the JSON forms of errors and arrays."""

from dataclasses import dataclass
from typing import Any

import msgspec

from cpu_tbe.errors import Error
from cpu_tbe.system.arrays import Floats
from cpu_tbe_server.errors import status_of

Header = tuple[bytes, bytes]
JSON: tuple[Header, ...] = ((b"content-type", b"application/json"),)  # KServe's client wants no charset
BYTES_PER_JSON_FLOAT = 24  # at most, with its comma
_MAX_MESSAGE = 2000  # a parser's message can quote a field name of any length
_FLOATS_AT_ONCE = 1 << 15
_HEADERS = {401: ((b"www-authenticate", b"Bearer"),), 503: ((b"retry-after", b"1"),)}

encode = msgspec.json.Encoder().encode


class Problem(msgspec.Struct):
    """Why a request was refused. `code` is stable; the text may change."""

    error: str
    code: str


@dataclass(slots=True)
class Reply:
    body: bytes
    headers: tuple[Header, ...] = JSON
    status: int = 200


def json_reply(content: Any) -> Reply:
    return Reply(encode(content))


def error_reply(error: Error) -> Reply:
    status, text = status_of(error), str(error)[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()
    return Reply(encode(Problem(text, error.code)), JSON + _HEADERS.get(status, ()), status)


def json_floats(array: Floats) -> Any:
    """For `encode`. Each float32 is written as the double that equals it, so any parser gets the same bits back."""
    if array.size <= _FLOATS_AT_ONCE:
        return array.tolist()
    # In pieces, so that a large reply neither holds the GIL for long nor exists as Python floats all at once.
    step = max(1, _FLOATS_AT_ONCE * len(array) // array.size)
    return [msgspec.Raw(encode(array[at : at + step].tolist())[1:-1]) for at in range(0, len(array), step)]
