"""How a route is declared, what its handler is given, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from cpu_tbe.errors import Error
from cpu_tbe.system.stages import Clock
from cpu_tbe_server.protocols.http.errors import status_of
from cpu_tbe_server.protocols.http.sites import is_local
from cpu_tbe_server.protocols.json_codec import encode_json
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.request import Request
from cpu_tbe_server.service.tracing import Headers, request_id, trace_headers

RECOMMENDER = "/v1/recommenders/{name}"
_JSON = ((b"content-type", b"application/json"),)  # KServe's client wants no charset
_ERROR_HEADERS = {401: ((b"www-authenticate", b"Bearer"),), 503: ((b"retry-after", b"1"),)}
_MAX_ERROR_LENGTH = 2000  # a parser's message can quote a field name of any length


class HttpRequest(Request):
    scope: Mapping[str, Any]  # ASGI's

    def caller(self) -> str | None:
        return client[0] if (client := self.scope.get("client")) else None

    def may_list_keys(self) -> bool:
        return self.service.access.may_list_keys(self.headers.get(b"authorization", b""), is_local(self.headers))


@dataclass(slots=True)
class Reply:
    body: bytes | bytearray
    headers: tuple[tuple[bytes, bytes], ...] = _JSON
    status: int = 200


@dataclass(frozen=True)
class Route:
    """An `async def` handler runs on the event loop and must not block. A plain `def` runs in a thread.

    It returns a `Reply`, or else a message, which is sent as JSON.
    """

    method: str
    path: str
    permission: Permission
    handler: Callable[[HttpRequest], Any]  # its name labels metrics; its docstring goes into /docs
    reply_type: Any  # of the JSON; None for text
    request_type: Any = None
    example: Callable[[Any], Any] = lambda _: {}  # a body that works on this `Model`, or these `Parts`
    takes_deltas: bool = False
    label: str = ""  # for metrics and logs, in place of the handler's name
    binary_types: tuple[str, ...] = ()  # the media types of other bodies that it takes

    @property
    def is_of_recommender(self) -> bool:
        return self.path.startswith(RECOMMENDER)


class ErrorReply(msgspec.Struct):
    """Why a request was refused. `code` is stable; the text may change."""

    error: str
    code: str


def json_reply(content: object) -> Reply:
    return Reply(encode_json(content))


def error_reply(error: Error) -> Reply:
    status, text = status_of(error), str(error)[:_MAX_ERROR_LENGTH].encode(errors="backslashreplace").decode()
    return Reply(msgspec.json.encode(ErrorReply(text, error.code)), _JSON + _ERROR_HEADERS.get(status, ()), status)


def early_refusal(error: Error, headers: Headers) -> Reply:
    """For a request that has reached no route."""
    reply = error_reply(error)
    reply.headers += trace_headers(request_id(headers), Clock(), 0)
    return reply
