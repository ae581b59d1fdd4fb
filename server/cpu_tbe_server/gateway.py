"""What every request passes through: access, admission, its body, its handler, and the record of how it went."""

import logging
from time import perf_counter

from starlette.types import Receive, Scope, Send

from cpu_tbe.errors import Error
from cpu_tbe.live.errors import NotEnoughMemory
from cpu_tbe_server.bodies import Body, decompress
from cpu_tbe_server.calls import Call, Needs, Route, Service
from cpu_tbe_server.errors import HttpError, Internal, TooLarge
from cpu_tbe_server.replies import Reply, error_reply
from cpu_tbe_server.settings import MIB

_log = logging.getLogger("cpu_tbe.server")


class _Disconnected(HttpError):
    code = "disconnected"


class Gateway:
    """One route, as an ASGI application. FastAPI's own request handling would cost more than a lookup does."""

    def __init__(self, service: Service, route: Route) -> None:
        self._service, self._route, self._name = service, route, route.handler.__name__
        self._lane = service.writes if route.needs is Needs.WRITE else service.reads
        limits = service.settings.limits
        self._max_bytes, self._flag = limits.max_body_bytes, "max-body-bytes"
        if route.takes_deltas:
            self._max_bytes, self._flag = limits.max_delta_bytes, "max-delta-bytes"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, service, route, lane = perf_counter(), self._service, self._route, self._lane
        path, headers, model, code = scope["path_params"], dict(scope["headers"]), "", None
        call = Call(service, lane, headers, scope["query_string"], path.get("version"))
        try:
            try:
                if route.needs is Needs.READ:
                    service.access.check_read(headers)
                elif route.needs is Needs.WRITE:
                    service.access.check_write(headers)
                if "name" in path:
                    call.hosted = service.model_named(path["name"])
                    model = call.hosted.name
                reply = await (self._admit(call, receive) if route.method == "POST" else route.handler(call))
            except Exception as cause:
                reply, code = self._refusal(cause)
                if b"expect" in headers:  # the body may never come, and the next request would be taken for it
                    reply.headers += ((b"connection", b"close"),)
            seconds = perf_counter() - started
            service.metrics.latency(model, self._name, reply.status).observe(seconds)
            if code:
                service.metrics.errors(model, self._name, code).inc()
            if service.settings.access_log or route.needs is Needs.WRITE:
                self._record(scope, model, reply.status, code, seconds)
            await _send(reply, send)
        finally:
            lane.bytes -= call.held

    async def _admit(self, call: Call, receive: Receive) -> Reply:
        """A request takes its place in the queue once it has arrived, so slow senders cannot fill the queue."""
        lane = self._lane
        lane.check_room()
        call.body = await self._receive(call, receive)
        lane.enter()
        try:
            if (encoding := call.headers.get(b"content-encoding", b"").lower()) not in (b"", b"identity"):
                call.body = await lane.one_at_a_time(decompress, call.body, encoding, self._max_bytes, self._flag)
                call.hold(len(call.body))
            return await self._route.handler(call)
        finally:
            lane.leave()

    async def _receive(self, call: Call, receive: Receive) -> Body:
        declared, body = int(call.headers.get(b"content-length", 0)), bytearray()
        while declared <= self._max_bytes:
            message = await receive()
            if message["type"] != "http.request":
                raise _Disconnected("the connection closed before the body was complete")
            piece: bytes = message["body"]
            if (declared := max(declared, len(body) + len(piece))) > self._max_bytes:
                break
            call.hold(len(piece))
            if not body and not message["more_body"]:
                return piece
            body += piece
            if not message["more_body"]:
                return body
        raise TooLarge.beyond(f"the body has at least {declared:,} bytes", self._max_bytes, self._flag)

    def _refusal(self, cause: Exception) -> tuple[Reply, str]:
        if isinstance(cause, Error):
            error = cause
        elif isinstance(cause, MemoryError):
            error = NotEnoughMemory("the server has too little memory for this request")
        else:
            _log.error("request failed", exc_info=cause, extra={"fields": {"route": self._name}})
            error = Internal("the server failed; its log has the details")
        reply = error_reply(error)
        cause.__traceback__ = cause.__context__ = None  # their frames hold the body and the model, in a cycle
        return reply, error.code

    def _record(self, scope: Scope, model: str, status: int, code: str | None, seconds: float) -> None:
        """Only our own names are logged, never a header, a query or a body. Rare writes always leave a trace."""
        if self._service.settings.access_log or (not code and not self._route.takes_deltas):
            fields = {"route": self._name, "model": model, "status": status, "ms": round(seconds * 1e3, 3)}
            fields |= {"client": scope["client"][0]} if scope.get("client") else {}
            _log.info("request", extra={"fields": fields | ({"code": code} if code else {})})


async def _send(reply: Reply, send: Send) -> None:
    body = reply.body
    headers = [*reply.headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    # In pieces, so that a reply which nobody reads stays counted against its lane and out of the transport's buffer.
    for at in range(0, len(body), MIB):
        await send({"type": "http.response.body", "body": body[at : at + MIB], "more_body": at + MIB < len(body)})
