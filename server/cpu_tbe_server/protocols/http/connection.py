"""A connection's limits: on a request's headers, and on the time to send a request or read a reply."""

import asyncio

import uvicorn

from cpu_tbe_server.protocols.http.errors import HttpError
from cpu_tbe_server.protocols.http.uvicorn_internals import UvicornConnection
from cpu_tbe_server.service.settings import MIB

_MAX_HEADER_BYTES, _MAX_PIPELINED = 64 * 1024, 1024


class Connection(UvicornConnection):
    """A request that arrives in one piece starts no timer. The parser calls the `on_` methods."""

    def __init__(self, server: uvicorn.Server, transfer_timeout: float) -> None:
        super().__init__(server)
        self._timeout = transfer_timeout
        self._receiving = True  # a new connection owes us a request
        self._header_bytes = self._body_bytes = 0
        self._receive_timer: asyncio.TimerHandle | None = None
        self._send_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_receive_timer(self._timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._receive_timer, self._send_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.discarding:
            return
        self._receiving = True
        self._header_bytes += len(data)  # until a callback resets it; this also counts a chunked body's trailers
        while data and self.pipelined_requests() <= _MAX_PIPELINED:
            data = self.parse(data)
        if self._header_bytes > _MAX_HEADER_BYTES:
            message = f"the request's line and headers exceed {_MAX_HEADER_BYTES:,} bytes"
            self.refuse(HttpError(431, "headers_too_large", message))
        elif self.pipelined_requests() > _MAX_PIPELINED:
            self.transport.abort()
        elif self._receiving and not self._receive_timer:
            self._start_receive_timer(self._timeout)

    def on_message_begin(self) -> None:
        self._receiving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._body_bytes = 0, self._body_bytes + len(body)
        super().on_body(body)

    def on_request_received(self) -> None:
        self._receiving, self._header_bytes, self._body_bytes = False, 0, 0
        if self._receive_timer:
            self._receive_timer.cancel()
            self._receive_timer = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._send_timer = asyncio.get_running_loop().call_later(self._timeout, self.transport.abort)

    def resume_writing(self) -> None:
        if self._send_timer:
            self._send_timer.cancel()
        super().resume_writing()

    def _start_receive_timer(self, seconds: float) -> None:
        self._receive_timer = asyncio.get_running_loop().call_later(seconds, self._receive_timed_out)

    def _receive_timed_out(self) -> None:
        extra_seconds, self._body_bytes = self._body_bytes // MIB, 0  # one for each MiB, so large deltas get through
        if self.pipelined_requests():  # reading is paused until they are answered, so the client is not at fault
            self._start_receive_timer(self._timeout)
        elif extra_seconds:
            self._start_receive_timer(extra_seconds)
        elif self.owes_reply():
            message = f"the request did not arrive within {self._timeout:g} s (--transfer-timeout)"
            self.refuse(HttpError(408, "too_slow", message))
        else:
            self.transport.close()
