"""What every call passes through: access, admission, its message, its handler, and the record of how it went.

gRPC is told that every method takes a stream, which is the same on the wire. It then hands over a call before its
message has arrived, so one without a token, or for a full queue, is refused unread.
"""

import asyncio
from functools import partial
from typing import Any, cast
from urllib.parse import unquote

import grpc

from cpu_tbe.errors import Error
from cpu_tbe_server.errors import Overloaded, Unsupported
from cpu_tbe_server.protocols.grpc.messages import SMALL_BYTES, decode, encode
from cpu_tbe_server.protocols.grpc.methods import INFER, Method
from cpu_tbe_server.protocols.grpc.receiving import Receiver
from cpu_tbe_server.protocols.http.errors import status_of
from cpu_tbe_server.protocols.http.sites import is_local
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.request import LARGE, Request
from cpu_tbe_server.service.service import Service
from cpu_tbe_server.service.settings import is_loopback

CODE_KEY = "cpu-tbe-code"  # in a refusal's trailing metadata
MAX_STREAMS = 64
_BUFFERED_BYTES = 64 * 1024  # a call takes so much of a reply without waiting for its caller
_MAX_ERROR_BYTES = 2000  # clients take little metadata
_CANCELLED = 499
_Status = grpc.StatusCode
_STATUSES = {
    400: _Status.INVALID_ARGUMENT,
    401: _Status.UNAUTHENTICATED,
    403: _Status.PERMISSION_DENIED,
    404: _Status.NOT_FOUND,
    408: _Status.DEADLINE_EXCEEDED,
    409: _Status.FAILED_PRECONDITION,
    413: _Status.RESOURCE_EXHAUSTED,
    503: _Status.UNAVAILABLE,
    507: _Status.RESOURCE_EXHAUSTED,
}


class Calls:
    def __init__(self, service: Service) -> None:
        self._service, self._streams, self._receiver = service, 0, Receiver()

    async def unary(self, method: Method, context: Any) -> bytes:
        request = Request(self._service, method.label or method.handler.__name__, method.permission is Permission.WRITE)
        try:
            self._check_access(method.permission, context)
            if method.queues:
                request.expect(0)
            reply = await _answer(
                request, method, await self._receiver.receive(request, context) if method.request_type else None
            )
        except Exception as cause:
            await _abort(context, self._refused(request, cause, context))
            raise
        except BaseException:
            self._record(request, _CANCELLED, "cancelled", context)
            request.close()
            raise
        self._record(request, 200, None, context)
        if len(reply) > _BUFFERED_BYTES:  # gRPC sends it in this task, once we have returned
            cast(asyncio.Task[None], asyncio.current_task()).add_done_callback(lambda _: request.close())
        else:
            request.close()
        return reply

    async def stream_infer(self, _messages: object, context: Any) -> None:
        """Each message is a request of its own, answered in order. A refusal is a reply, and the stream goes on."""
        try:
            self._check_access(INFER.permission, context)
            if self._streams >= MAX_STREAMS:
                raise Overloaded(f"{MAX_STREAMS} streams are already open; use fewer, or ModelInfer")
        except Error as error:
            await _abort(context, self._refused(Request(self._service, "infer", is_write=False), error, context))
        self._streams += 1
        try:
            while (body := await context.read()) is not grpc.aio.EOF:
                request = Request(self._service, "infer", is_write=False)
                try:
                    await self._answer_in_stream(request, body, context)
                finally:
                    request.close()
        finally:
            self._streams -= 1

    async def _answer_in_stream(self, request: Request, body: bytes, context: Any) -> None:
        try:
            reply = encode("StreamReply", infer_response=await _answer(request, INFER, body))
            self._record(request, 200, None, context)
        except Exception as cause:
            reply = encode("StreamReply", error_message=_text_of(self._refused(request, cause, context)))
        await context.write(reply)

    def _check_access(self, permission: Permission, context: Any) -> None:
        access = self._service.access
        if permission is Permission.OPEN or (permission is Permission.READ and access.may_read(b"")):
            return
        headers = {
            key.encode(): value.encode() for key, value in context.invocation_metadata() if isinstance(value, str)
        }
        if permission is Permission.READ:
            access.check_read(headers.get(b"authorization", b""))
        else:
            access.check_write(
                headers.get(b"authorization", b""), is_loopback(_address_of(context)) and is_local(headers)
            )

    def _refused(self, request: Request, cause: Exception, context: Any) -> Error:
        error = request.error_for(cause)
        self._record(request, status_of(error), error.code, context)
        request.close()
        return error

    def _record(self, request: Request, status: int, code: str | None, context: Any) -> None:
        service = self._service
        is_logged = service.settings.access_log or request.lane is service.writes  # gRPC is slow to say who called
        request.record(status, code, (_address_of(context), 0) if is_logged else None)


def _address_of(context: Any) -> str:
    """From such text as ipv4:127.0.0.1:5000, or ipv6:[::1]:5000 with its brackets escaped."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


def _text_of(error: Error) -> str:
    return str(error).encode(errors="backslashreplace")[:_MAX_ERROR_BYTES].decode(errors="ignore")


async def _abort(context: Any, error: Error) -> None:
    status = (
        _Status.UNIMPLEMENTED if isinstance(error, Unsupported) else _STATUSES.get(status_of(error), _Status.INTERNAL)
    )
    await context.abort(status, _text_of(error), ((CODE_KEY, error.code),))


async def _answer(request: Request, method: Method, body: bytes | None) -> bytes:
    queues = method.queues or len(body or b"") > SMALL_BYTES
    if body is not None:
        request.body = body
        if queues:
            request.expect(len(body))
        request.reserve(3 * len(body))  # decoding it makes two copies
    if queues:
        request.enter()
    try:
        message, handler = None, method.handler
        if body is not None and method.request_type:
            decoded = partial(decode, method.request_type, body, request.limits)
            message = decoded() if len(body) <= SMALL_BYTES else await request.in_thread(decoded)
            if method.names_model:
                request.select_model(message.name, message.version or None)
        if method.is_async:
            reply: bytes = await handler(request, message)
        else:
            threads = request.lane.threads if queues else request.service.status_threads
            reply = await request.run_in(threads, partial(handler, request, message))
    finally:
        if queues:
            request.leave()
    if len(reply) > _BUFFERED_BYTES:  # gRPC cannot take a reply back, so it must not hold the room of small requests
        request.grow_to(LARGE)
        request.hold_only(2 * len(reply))  # gRPC makes a copy
    return reply
