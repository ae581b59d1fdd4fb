"""What every HTTP request passes through: access, admission, its body, its handler, and the record of how it went."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.types import Receive, Scope, Send

from cpu_tbe.errors import Error
from cpu_tbe.system.stages import OTHER
from cpu_tbe_server.errors import Forbidden, TooLarge
from cpu_tbe_server.protocols.http.compression import decompress
from cpu_tbe_server.protocols.http.connection import NANOSECONDS_PER_BYTE, Connection
from cpu_tbe_server.protocols.http.errors import HttpError
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, early_refusal, error_reply, json_reply
from cpu_tbe_server.protocols.http.sites import check_site, is_local
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.request import LARGE, Body
from cpu_tbe_server.service.service import Service
from cpu_tbe_server.service.settings import MEDIUM_BYTES, WRITE_TOKEN_VARIABLE

_BUFFERED_BYTES = 64 * 1024  # a connection takes so much of a reply without waiting for its caller
_SENT_AT_ONCE = 256 * 1024


class Endpoint:
    """One route, as an ASGI application. FastAPI's own request handling would cost more than a lookup does."""

    def __init__(self, service: Service, route: Route) -> None:
        self._service, self._route, self._handler = service, route, _as_async(route)
        self._is_write, self._lists_keys = route.permission is Permission.WRITE, route.permission is Permission.KEYS
        self._is_read = route.permission is Permission.READ or self._lists_keys
        self._checks_site = service.access.checks_sites and route.permission not in (Permission.OPEN, Permission.WRITE)
        self._label = route.label or route.handler.__name__
        self._is_of_recommender = route.is_of_recommender
        self._flag = "max-delta-bytes" if route.takes_deltas else "max-body-bytes"
        self._max_bytes: int = getattr(service.settings.limits, self._flag.replace("-", "_"))

    async def __call__(self, scope: Scope, receive: Receive, _send: Send) -> None:
        route, path, error_code = self._route, scope["path_params"], None
        request = HttpRequest(self._service, self._label, self._is_write, headers := dict(scope["headers"]))
        request.scope = scope
        if scope["http_version"] == "1.0":  # which is all that gives away an nginx with its default settings
            headers[b"via"] = b"1.0"
        connection: Connection = scope["state"]["connection"]
        try:
            try:
                self._check_access(request)
                if self._is_of_recommender:
                    request.select_recommender(path["name"])
                elif "name" in path:
                    request.select_model(path["name"], path.get("version"), path.get("label"))
                is_post = route.method == "POST"
                reply = await (self._post(request, receive, connection) if is_post else self._handler(request))
                reply = reply if type(reply) is Reply else json_reply(reply)
                if len(reply.body) > _BUFFERED_BYTES:
                    request.hold_only(len(reply.body))
            except Exception as error:
                error = request.error_for(error)
                reply, error_code = error_reply(error), error.code
            reply.headers += request.record(reply.status, error_code, len(reply.body))
            if len(reply.body) > _BUFFERED_BYTES or connection.is_sending():
                await _send_in_pieces(request, reply, connection)
            else:
                connection.send(reply)
        finally:
            request.close()

    def _check_access(self, request: HttpRequest) -> None:
        access, authorization = self._service.access, request.headers.get(b"authorization", b"")
        if self._checks_site and not (authorization and access.has_write_token(authorization)):
            check_site(self._route.method, request.headers, self._service.settings)
        if self._is_read:
            access.check_read(authorization)
        elif self._is_write:
            access.check_write(authorization, is_local(request.headers))
        if self._lists_keys and not request.may_list_keys():
            raise Forbidden(f"this route lists a table's keys, so it needs the server's {WRITE_TOKEN_VARIABLE}")

    async def _post(self, request: HttpRequest, receive: Receive, connection: Connection) -> Any:
        """A request enters the queue only once its body has arrived, so slow senders cannot fill the queue."""
        size = int(request.headers.get(b"content-length", 0))
        self._check_size(size)
        request.expect(size)
        request.body = await self._receive_body(request, receive, connection)
        request.enter(connection.seconds_unread)
        try:
            if (encoding := request.headers.get(b"content-encoding", b"").lower()) not in (b"", b"identity"):
                request.body = await self._decompress(request, encoding)
                request.reserve(len(request.body))
            return await self._handler(request)
        finally:
            request.leave()

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise TooLarge.beyond(f"the body has at least {size:,} bytes", self._max_bytes, self._flag)

    async def _receive_body(self, request: HttpRequest, receive: Receive, connection: Connection) -> Body:
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            piece: bytes = message["body"]
            self._check_size(len(body) + len(piece))
            request.reserve(len(piece))
            if not body and not message["more_body"]:
                return piece
            body += piece
            if not message["more_body"]:
                return body
            request.wait_for_caller(len(body), connection.refuse)
        raise request.eviction or HttpError(400, "disconnected", "the connection closed before the body was complete")

    async def _decompress(self, request: HttpRequest, encoding: bytes) -> Body:
        """Its size is known only afterwards, so a body that turns out large starts again, as a large request."""
        if request.size_class < LARGE and self._max_bytes > MEDIUM_BYTES:
            try:
                return await request.in_thread(decompress, request.body, encoding, MEDIUM_BYTES, self._flag)
            except TooLarge:
                request.grow_to(LARGE)
        return await request.in_thread(decompress, request.body, encoding, self._max_bytes, self._flag)


def _as_async(route: Route) -> Callable[[HttpRequest], Awaitable[Any]]:
    if inspect.iscoroutinefunction(handler := route.handler):
        return handler

    def answer(request: HttpRequest) -> Reply:
        request.clock.mark(OTHER)
        return reply if type(reply := handler(request)) is Reply else json_reply(reply)

    if route.method == "POST":
        return lambda request: request.in_thread(answer, request)
    return lambda request: request.run_in(request.service.status_threads, partial(answer, request))


async def _send_in_pieces(request: HttpRequest, reply: Reply, connection: Connection) -> None:
    """So that a reply which nobody reads stays counted, and one that is read fast does not keep the event loop."""
    request.wait_for_caller(0, connection.refuse)
    await connection.drain()
    for at in range(0, size := len(reply.body), _SENT_AT_ONCE):
        request.stop_waiting_for_caller()
        if turn := request.service.loop_budget.turn(NANOSECONDS_PER_BYTE * min(size - at, _SENT_AT_ONCE), bulk=True):
            await turn
        if connection.has_gone():
            return
        request.wait_for_caller(at, connection.refuse)
        connection.send(reply, at, at + _SENT_AT_ONCE)
        await connection.drain()


async def refuse_early(scope: Scope, error: Error, *headers: tuple[bytes, bytes]) -> None:
    """Answer a request that has reached no route."""
    connection, reply = scope["state"]["connection"], early_refusal(error, dict(scope["headers"]))
    reply.headers += headers
    await connection.drain()
    connection.send(reply)
