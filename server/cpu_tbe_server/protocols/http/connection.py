"""One connection: limits on a request's headers and on the time that it may take, and its share of the event loop.

The parser cannot pause, so it is fed one part of one request at a time. Headers are then measured before they become
objects, and a pipelined request stays bytes until the one before it is answered.
"""

import asyncio
import socket
import struct
import sys
from typing import Protocol

import uvicorn

from cpu_tbe.errors import Error
from cpu_tbe_server.protocols.http.errors import HttpError
from cpu_tbe_server.protocols.http.uvicorn_internals import UvicornConnection
from cpu_tbe_server.service.loop_budget import LoopBudget
from cpu_tbe_server.service.settings import MIB

MAX_HEADER_BYTES, MAX_HEADERS = 64 * 1024, 256
NANOSECONDS_PER_BYTE = 1  # to move it between a socket and a body
_BLANK_LINE = b"\r\n\r\n"  # it ends the headers, and a chunked body
_FED_AT_ONCE = 8192  # of headers or chunks
_BULK_BYTES = 32 * 1024  # in one read
_STEPS_PER_TURN, _NANOSECONDS_PER_STEP = 256, 1000  # a step is one feed, or one chunk of a body
_NANOSECONDS_PER_PIPELINED_REQUEST = 150_000
_LINGER_SECONDS = 5.0
_TCP_INFO = struct.Struct("52xI")  # as far as tcpi_last_data_recv, in milliseconds


class Registry(Protocol):
    def touch(self, connection: "Connection") -> None:
        """It has just been of use to its caller."""

    def remove(self, connection: "Connection") -> None: ...


class Connection(UvicornConnection):
    """A request that arrives in one piece starts no timer. The parser calls the `on_` methods."""

    def __init__(self, server: uvicorn.Server, registry: Registry, budget: LoopBudget, transfer_timeout: float) -> None:
        super().__init__(server)
        self._registry, self._budget, self._timeout = registry, budget, transfer_timeout
        self._receiving, self._in_headers = True, True  # a new connection owes us a request
        self._unparsed, self._at = b"", 0
        self._header_bytes = self._header_lines = self._body_bytes = self._body_left = self._steps = 0
        self._waiting_for_turn = False
        self.refusal: Error | None = None  # all that it will say
        self._receive_timer: asyncio.TimerHandle | None = None
        self._send_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.refusal:
            self.refuse(self.refusal)
        else:
            self._start_receive_timer(self._timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._receive_timer, self._send_timer)):
            timer.cancel()
        self._unparsed = b""
        self._registry.remove(self)
        super().connection_lost(exc)

    def waits_for_caller(self) -> bool:
        """Whether it is idle, or waits for a request to be sent or a reply to be read."""
        return self._receiving or self.is_sending() or not (self.is_answering() or self._unparsed)

    def seconds_unread(self) -> float:
        """Since the last bytes reached this machine, which only Linux tells."""
        if sys.platform != "linux" or self.transport.is_closing():
            return 0.0
        info = self.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        return float(_TCP_INFO.unpack(info)[0] / 1000)

    def data_received(self, data: bytes) -> None:
        if not self.discarding:
            self._unparsed, self._at = self._unparsed[self._at :] + data, 0
            if not self._waiting_for_turn:
                self._parse_unparsed()
        if len(data) >= _BULK_BYTES and self._receiving:
            self._registry.touch(self)
            self._take_turn(NANOSECONDS_PER_BYTE * len(data))

    def _take_turn(self, nanoseconds: int) -> bool:
        """Whether it may go on now. If not, it reads and parses nothing until its turn."""
        if not self._waiting_for_turn and (turn := self._budget.turn(nanoseconds, bulk=True)):
            self._waiting_for_turn = True
            self.hold_reading(True)
            turn.add_done_callback(self._on_turn)
        return not self._waiting_for_turn

    def _on_turn(self, _turn: object) -> None:
        self._waiting_for_turn = False
        self._parse_unparsed()

    def _parse_unparsed(self) -> None:
        data, hold = self._unparsed, False
        while (at := self._at) < len(data) and not (self.discarding or self.transport.is_closing()):
            if self._body_left:
                end = min(len(data), at + self._body_left)
                self._body_left -= end - at
            else:
                if hold := not self._receiving and self.is_answering():
                    break
                if self._steps >= _STEPS_PER_TURN:
                    steps, self._steps = self._steps, 0
                    if hold := not self._take_turn(_NANOSECONDS_PER_STEP * steps):
                        break
                self._receiving, end = True, _end_of_part(data, at)
                if end == at or not self._count_headers(data, at, end):
                    break
            self._at, self._steps = end, self._steps + 1
            self.parse(memoryview(data)[at:end])
            if len(self.headers or ()) > MAX_HEADERS and not self.discarding:  # with a chunked body's trailers
                self._refuse_headers(f"the request has more than {MAX_HEADERS} headers")
        if not hold:
            self._unparsed, self._at = b"" if self.discarding else data[self._at :], 0
        self.hold_reading(hold)
        if self._receiving and not self._receive_timer and not self.transport.is_closing():
            self._start_receive_timer(self._timeout)

    def _count_headers(self, data: bytes, at: int, end: int) -> bool:
        """Whether they keep to the limits. Chunks reset the count of bytes, which so limits their trailers too."""
        self._header_bytes += end - at
        if self._in_headers:
            self._header_lines += data.count(b"\n", at, end)
        if self._header_lines > MAX_HEADERS + 2:  # with the request's line, and the blank one
            self._refuse_headers(f"the request has more than {MAX_HEADERS} headers")
        elif self._header_bytes > MAX_HEADER_BYTES:
            self._refuse_headers(f"the request's line and headers exceed {MAX_HEADER_BYTES:,} bytes")
        return not self.discarding

    def _refuse_headers(self, why: str) -> None:
        self.refuse(HttpError(431, "headers_too_large", why))

    def refuse(self, error: Error) -> None:
        super().refuse(error)
        self._receiving, self._unparsed, self._at = True, b"", 0
        self.hold_reading(self._waiting_for_turn)
        if self._receive_timer:
            self._receive_timer.cancel()
        self._receive_timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def on_request_started(self, content_length: int) -> None:
        self._in_headers, self._header_bytes, self._header_lines, self._body_left = False, 0, 0, content_length

    def on_body(self, body: bytes) -> None:
        self._header_bytes, self._body_bytes, self._steps = 0, self._body_bytes + len(body), self._steps + 1
        super().on_body(body)

    def on_request_received(self) -> None:
        self._receiving, self._in_headers = False, True
        self._header_bytes = self._body_bytes = self._steps = 0
        if self._receive_timer:
            self._receive_timer.cancel()
            self._receive_timer = None

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.transport.is_closing():
            self._start_send_timer()  # closing waits until the reply has been read
        else:
            self._registry.touch(self)
            if self._unparsed and self._take_turn(_NANOSECONDS_PER_PIPELINED_REQUEST):
                self._parse_unparsed()

    def close_if_idle(self) -> None:
        if not (self._receiving or self.is_answering()):
            self.transport.close()
            self._start_send_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_send_timer()

    def resume_writing(self) -> None:
        if self._send_timer and not self.transport.is_closing():
            self._send_timer.cancel()
            self._send_timer = None
        self._registry.touch(self)
        super().resume_writing()

    def _start_send_timer(self) -> None:
        if not self._send_timer:
            self._send_timer = self.loop.call_later(self._timeout, self.transport.abort)

    def _start_receive_timer(self, seconds: float) -> None:
        self._receive_timer = self.loop.call_later(seconds, self._receive_timed_out)

    def _receive_timed_out(self) -> None:
        extra_seconds, self._body_bytes = divmod(self._body_bytes, MIB)  # one for each MiB, so large deltas get through
        if extra_seconds:
            self._start_receive_timer(extra_seconds)
        elif self.owes_reply():
            message = f"the request did not arrive within {self._timeout:g} s (--transfer-timeout)"
            self.refuse(HttpError(408, "too_slow", message))
        else:
            self.transport.close()
            self._start_send_timer()


def _end_of_part(data: bytes, at: int) -> int:
    """Just past the next blank line. Without one, before any start of one, so that none is ever split."""
    end = at + _FED_AT_ONCE
    if (found := data.find(_BLANK_LINE, at, end)) >= 0:
        return found + len(_BLANK_LINE)
    end = min(end, len(data))
    return end - next(size for size in (3, 2, 1, 0) if data.endswith(_BLANK_LINE[:size], at, end))
