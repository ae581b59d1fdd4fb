"""What every HTTP request passes through: access, admission, its body, its handler, and the record of how it went."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from starlette.types import Receive, Scope, Send

from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.protocols.http.compression import decompress
from cpu_tbe_server.protocols.http.errors import HttpError
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, error_reply
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.request import Body
from cpu_tbe_server.service.service import Service
from cpu_tbe_server.service.settings import MIB, is_loopback

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip")
# Each queue decompresses one body at a time, as the memory that it takes is known only afterwards.
_DECOMPRESSION_THREADS = {permission: ThreadPoolExecutor(1, "cpu-tbe") for permission in Permission}


class Endpoint:
    """One route, as an ASGI application. FastAPI's own request handling would cost more than a lookup does."""

    def __init__(self, service: Service, route: Route) -> None:
        self._service, self._route, self._handler = service, route, _as_async(route)
        self._is_read, self._is_write = route.permission is Permission.READ, route.permission is Permission.WRITE
        self._flag = "max-delta-bytes" if route.takes_deltas else "max-body-bytes"
        self._max_bytes: int = getattr(service.settings.limits, self._flag.replace("-", "_"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, access, path, error_code = self._route, self._service.access, scope["path_params"], None
        request, headers = HttpRequest(self._service, route.handler.__name__, self._is_write), dict(scope["headers"])
        request.headers, request.query_string = headers, scope["query_string"]
        try:
            try:
                if self._is_read:
                    access.check_read(headers.get(b"authorization", b""))
                elif self._is_write:
                    access.check_write(headers.get(b"authorization", b""), is_local(headers))
                if "name" in path:
                    request.select_model(path["name"], path.get("version"), path.get("label"))
                reply = await (self._post(request, receive) if route.method == "POST" else self._handler(request))
            except Exception as error:
                error = request.error_for(error)
                reply, error_code = error_reply(error), error.code
                if b"expect" in headers:  # the body may never come, and the next request would be taken for it
                    reply.headers += ((b"connection", b"close"),)
            request.record(reply.status, error_code, scope.get("client"))
            await _send(reply, send)
        finally:
            request.close()

    async def _post(self, request: HttpRequest, receive: Receive) -> Reply:
        """A request enters the queue only once its body has arrived, so slow senders cannot fill the queue."""
        request.queue.refuse_if_full()
        request.body = await self._receive_body(request, receive)
        request.queue.enter()
        try:
            if (encoding := request.headers.get(b"content-encoding", b"").lower()) not in (b"", b"identity"):
                loop, thread = asyncio.get_running_loop(), _DECOMPRESSION_THREADS[self._route.permission]
                limit = self._max_bytes, self._flag
                request.body = await loop.run_in_executor(thread, decompress, request.body, encoding, *limit)
                request.reserve(len(request.body))
            return await self._handler(request)
        finally:
            request.queue.leave()

    async def _receive_body(self, request: HttpRequest, receive: Receive) -> Body:
        size, body = int(request.headers.get(b"content-length", 0)), bytearray()
        while size <= self._max_bytes:
            message = await receive()
            if message["type"] != "http.request":
                raise HttpError(400, "disconnected", "the connection closed before the body was complete")
            piece: bytes = message["body"]
            if (size := max(size, len(body) + len(piece))) > self._max_bytes:
                break
            request.reserve(len(piece))
            if not body and not message["more_body"]:
                return piece
            body += piece
            if not message["more_body"]:
                return body
        raise TooLarge.beyond(f"the body has at least {size:,} bytes", self._max_bytes, self._flag)


def _as_async(route: Route) -> Callable[[HttpRequest], Awaitable[Reply]]:
    handler: Callable[[HttpRequest], Any] = route.handler
    if inspect.iscoroutinefunction(handler):
        return handler
    if route.method == "POST":
        return lambda request: request.in_thread(handler, request)
    return lambda request: asyncio.to_thread(handler, request)  # a GET does not queue, so it waits for no POST


def is_local(headers: Mapping[bytes, bytes]) -> bool:
    """Browsers name the page's origin on every POST. The host gives away a page that rebound its own name to us."""
    host = headers.get(b"host", b"localhost")
    try:
        name = urlsplit("//" + host.decode("ascii")).hostname or ""
    except ValueError:
        return False
    return (
        is_loopback(name)
        and headers.get(b"origin") in (None, b"http://" + host, b"https://" + host)
        and headers.get(b"sec-fetch-site") in (None, b"same-origin", b"none")
        and not any(header in headers for header in _PROXY_HEADERS)
    )


async def _send(reply: Reply, send: Send) -> None:
    body = reply.body
    headers = [*reply.headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    # In pieces, so that a reply which nobody reads stays counted against its queue and out of the transport's buffer.
    for at in range(0, len(body), MIB):
        await send({"type": "http.response.body", "body": body[at : at + MIB], "more_body": at + MIB < len(body)})
