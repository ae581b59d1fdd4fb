"""What every call passes through: access, admission, its message, its handler, and the record of how it went.

gRPC is told that every method takes a stream, which is the same on the wire. It then hands over a call before its
message has arrived, so one without a token, or for a full queue, is refused unread.
"""

import asyncio
from functools import partial
from typing import Any, cast
from urllib.parse import unquote

import grpc

from cpu_tbe.errors import Error, InvalidInput
from cpu_tbe.system.stages import OTHER, PARSING, WAITING
from cpu_tbe_server.errors import Overloaded, Unsupported
from cpu_tbe_server.protocols.grpc.intake import Intake
from cpu_tbe_server.protocols.grpc.messages import SMALL_BYTES, decode, encode
from cpu_tbe_server.protocols.grpc.methods import INFER, METHODS, STREAM_INFER_PATH, Method
from cpu_tbe_server.protocols.http.errors import HttpError, status_of
from cpu_tbe_server.protocols.http.sites import is_local
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.request import LARGE, Request
from cpu_tbe_server.service.service import Service
from cpu_tbe_server.service.settings import MIB, is_loopback

CODE_KEY = "cpu-tbe-code"  # in a refusal's trailing metadata
MAX_STREAMS = 64
_BUFFERED_BYTES = 64 * 1024  # a call takes so much of a reply without waiting for its caller
_MAX_ERROR_BYTES = 2000  # clients take little metadata
_SLOW_SECONDS = 1.0  # for a message to arrive
_SHARE_OF_WAIT = 0.25  # of --max-wait, that a call may spend in the library; the rest is for our queue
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


class _Call(Request):
    """Or one message of a stream."""

    _refusal: Error | None = None  # of a message that is slow to arrive

    def __init__(self, service: Service, method: Method, context: Any) -> None:
        headers = {key.encode(): value.encode() for key, value in context.invocation_metadata() if type(value) is str}
        super().__init__(
            service, method.label or method.handler.__name__, method.permission is Permission.WRITE, headers
        )
        self._method, self._context = method, context

    def caller(self) -> str:
        """From such text as ipv4:127.0.0.1:5000, or ipv6:[::1]:5000 with its brackets escaped."""
        return unquote(self._context.peer() or "").partition(":")[2].rpartition(":")[0].strip("[]")

    def check_access(self) -> None:
        access, authorization = self.service.access, self.headers.get(b"authorization", b"")
        if self._method.permission is Permission.READ:
            access.check_read(authorization)
        elif self._method.permission is Permission.WRITE:
            access.check_write(authorization, is_loopback(self.caller()) and is_local(self.headers))

    async def receive(self) -> bytes:
        task = cast(asyncio.Task[Any], asyncio.current_task())
        self._timer = task.get_loop().call_later(_SLOW_SECONDS, self._count_as_slow, task)
        try:
            body: bytes = await self._context.read()
        except asyncio.CancelledError:
            if self._refusal and not task.uncancel():
                raise self._refusal from None
            raise
        finally:
            self._timer.cancel()
            self.close()  # which gives back the room of a slow one
        if body is grpc.aio.EOF:
            raise InvalidInput("the call has no message")
        return body

    def _count_as_slow(self, task: asyncio.Task[Any]) -> None:
        """gRPC does not say how much of a message has come, so a slow one counts as one of the largest."""

        def drop(refusal: Error) -> None:
            if not self._refusal:
                self._refusal = refusal
                task.cancel()

        seconds = self.limits.transfer_timeout + self.limits.max_body_bytes // MIB
        late = HttpError(408, "too_slow", f"the request did not arrive within {seconds:g} s (--transfer-timeout)")
        self._timer = task.get_loop().call_later(seconds - _SLOW_SECONDS, drop, late)
        try:
            self.reserve(self.limits.max_body_bytes)
            self.wait_for_caller(0, drop)
        except Overloaded as error:
            drop(error)

    async def answer(self, body: bytes | None, intake: Intake | None = None) -> bytes:
        method, self.body = self._method, body or b""
        if queues := method.queues or len(self.body) > SMALL_BYTES:
            self.expect(len(self.body))
        self.reserve(3 * len(self.body))  # decoding it makes two copies
        if queues:
            self.enter()
        try:
            if queues and intake:
                await intake.turn()
                self.check_wait()
            message = None
            if body is not None and method.request_type:
                self.clock.mark(PARSING)
                decoded = partial(decode, method.request_type, body, self.limits)
                message = decoded() if len(body) <= SMALL_BYTES else await self.in_thread(decoded)
                if method.names_model:
                    self.select_model(message.name, message.version or None)
            self.clock.mark(WAITING if method.is_async else OTHER)
            if method.is_async:
                reply: bytes = await method.handler(self, message)
            else:
                threads = self.lane.threads if queues else self.service.status_threads
                reply = await self.run_in(threads, partial(method.handler, self, message))
        finally:
            if queues:
                self.leave()
        if len(reply) > _BUFFERED_BYTES:  # gRPC cannot take a reply back, so it must not hold small requests' room
            self.grow_to(LARGE)
            self.hold_only(2 * len(reply))  # gRPC makes a copy
        self._explain(200, None, len(reply))
        return reply

    def refused(self, cause: Exception) -> Error:
        error = self.error_for(cause)
        self._explain(status_of(error), error.code, 0)
        self.close()
        return error

    def _explain(self, status: int, code: str | None, reply_bytes: int) -> None:
        metadata = [(name.decode(), value.decode()) for name, value in self.record(status, code, reply_bytes)]
        self._context.set_trailing_metadata((*metadata, (CODE_KEY, code)) if code else tuple(metadata))

    async def abort(self, cause: Exception) -> None:
        error = self.refused(cause)
        status = _STATUSES.get(status_of(error), _Status.INTERNAL)
        await self._context.abort(_Status.UNIMPLEMENTED if isinstance(error, Unsupported) else status, _text_of(error))


class Calls(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, service: Service) -> None:
        self._service, self._streams, self._intake, self._number = service, 0, Intake(), 0
        self._handlers = {path: self._handler_of(method) for path, method in METHODS.items()}
        self._handlers[STREAM_INFER_PATH] = grpc.stream_stream_rpc_method_handler(self._stream_infer)
        self._counting = asyncio.create_task(self._intake.count_lost(self._count_lost))

    def _handler_of(self, method: Method) -> Any:
        async def answer(_messages: object, context: Any) -> bytes:  # gRPC would inspect a partial for each call
            return await self._unary(method, context)

        return grpc.stream_unary_rpc_method_handler(answer)

    def _count_lost(self, calls: int) -> None:
        self._service.metrics.counter("errors", "", "grpc", "cancelled")[0] += calls

    def service(self, call: Any) -> Any:
        """gRPC asks this for each call, and then at once runs the handler."""
        self._number, handler = self._intake.take(), self._handlers.get(call.method)
        if not handler or handler.response_streaming:
            self._intake.settle(self._number)
        return handler

    async def _unary(self, method: Method, context: Any) -> bytes:
        call, number, has_settled = _Call(self._service, method, context), self._number, False
        try:
            call.check_access()
            if method.queues:
                call.expect(0)
            if method is INFER and 0 < _SHARE_OF_WAIT * call.limits.max_wait < self._intake.seconds_behind:
                raise Overloaded("calls are arriving faster than they can be read (--max-wait); try again shortly")
            body = await call.receive() if method.request_type else None
            self._intake.settle(number)
            has_settled = True
            reply = await call.answer(body, self._intake)
        except Exception as cause:
            await call.abort(cause)
            raise
        except BaseException:
            call.record(_CANCELLED, "cancelled", 0)
            call.close()
            raise
        finally:
            if not has_settled:
                self._intake.settle(number)
        if len(reply) > _BUFFERED_BYTES:  # gRPC sends it in this task, once we have returned
            cast(asyncio.Task[None], asyncio.current_task()).add_done_callback(lambda _: call.close())
        else:
            call.close()
        return reply

    async def _stream_infer(self, _messages: object, context: Any) -> None:
        """Each message is a request of its own, answered in order. A refusal is a reply, and the stream goes on."""
        call = _Call(self._service, INFER, context)
        try:
            call.check_access()
            if self._streams >= MAX_STREAMS:
                raise Overloaded(f"{MAX_STREAMS} streams are already open; use fewer, or ModelInfer")
        except Error as error:
            await call.abort(error)
        self._streams += 1
        try:
            while (body := await context.read()) is not grpc.aio.EOF:
                call = _Call(self._service, INFER, context)
                try:
                    reply = encode("StreamReply", infer_response=await call.answer(body))
                except Exception as cause:
                    reply = encode("StreamReply", error_message=_text_of(call.refused(cause)))
                await context.write(reply)
                call.close()
        finally:
            self._streams -= 1
            call.close()


def _text_of(error: Error) -> str:
    return str(error).encode(errors="backslashreplace")[:_MAX_ERROR_BYTES].decode(errors="ignore")
