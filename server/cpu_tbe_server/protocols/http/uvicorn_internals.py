"""The one module that uses uvicorn's private and undocumented names. Check it when raising uvicorn's version."""

import asyncio
import sys
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from cpu_tbe.errors import Error
from cpu_tbe_server.protocols.http.errors import HttpError
from cpu_tbe_server.protocols.http.routes import Reply, early_refusal


class _Flow(FlowControl):
    """Reading is paused while either uvicorn or the connection wants it to be."""

    held = False
    _is_paused = False

    def pause_reading(self) -> None:
        self.read_paused = True
        self.apply()

    def resume_reading(self) -> None:
        if self.read_paused:
            self.read_paused = False
            self.apply()

    def apply(self) -> None:
        if self._is_paused != (self.held or self.read_paused) and not self._transport.is_closing():
            self._is_paused = not self._is_paused
            (self._transport.pause_reading if self._is_paused else self._transport.resume_reading)()


class UvicornConnection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, with errors as JSON and offers of an upgrade ignored. It is in each scope's `state`."""

    flow: _Flow

    def __init__(self, server: uvicorn.Server) -> None:
        super().__init__(server.config, server.server_state, app_state={"connection": self})
        self.discarding = False  # the rest of a request that has been refused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state, self.scope, self.cycle = {}, None, None  # type: ignore[assignment]  # they refer back to this

    def hold_reading(self, held: bool) -> None:
        if held != self.flow.held:
            self.flow.held = held
            self.flow.apply()

    def is_answering(self) -> bool:
        return bool(self.cycle) and not self.cycle.response_complete

    def is_sending(self) -> bool:
        """Whether it waits for the caller to read."""
        return self.flow.write_paused

    def has_gone(self) -> bool:
        return not self.cycle or self.cycle.disconnected

    async def drain(self) -> None:
        if self.flow.write_paused:
            await self.flow.drain()

    def owes_reply(self) -> bool:
        """Whether a request has begun to arrive, and its reply has not begun."""
        answered = self.cycle and self.cycle.response_started and self.cycle.scope is self.scope
        return self.scope is not None and not answered

    def parse(self, data: bytes | memoryview) -> None:
        """A request that offers an upgrade, as Java's client does, is parsed again without the offer.

        The parser stops after its headers, so uvicorn would serve it with an empty body.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if (method := self.parser.get_method()) != b"CONNECT":
                lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
                lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it
                self.parse(b"\r\n".join([*lines, b"", data[upgrade.args[0] :]]))
            else:
                self.refuse(HttpError(400, "bad_http", "this server is no proxy"))
        except httptools.HttpParserError:
            self.refuse(HttpError(400, "bad_http", "the request is not valid HTTP/1.1"))

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self.on_request_started(int(dict(self.headers).get(b"content-length", 0)))
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        # A lone piece is added to empty bytes without a copy. Later ones need a buffer that can grow.
        held: Any = self.cycle.body or b""
        self.cycle.body = bytearray(held) if held and type(held) is bytes else held
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self.on_request_received()
            super().on_message_complete()

    def on_request_started(self, content_length: int) -> None:
        """For a subclass: a request's headers have arrived. A chunked body has the length 0."""

    def on_request_received(self) -> None:
        """For a subclass: the last byte of a request has arrived."""

    def on_response_complete(self) -> None:
        """Without uvicorn's timer for an idle connection, which costs each request more than a sweep of them all."""
        self.server_state.total_requests += 1
        self.flow.resume_reading()

    def send(self, reply: Reply, start: int = 0, stop: int = sys.maxsize) -> None:
        """A reply, or its next piece. ASGI would send the headers alone, which costs a system call and a packet."""
        if self.has_gone():
            return
        cycle, head = self.cycle, b""
        if not cycle.response_started:
            # A body that was never asked for may never come, and the next request would be taken for it.
            cycle.keep_alive &= not (cycle.waiting_for_100_continue and cycle.more_body)
            cycle.response_started, head = True, self._head_of(reply, cycle.keep_alive)
        self.transport.write(head if cycle.scope["method"] == "HEAD" else head + reply.body[start:stop])
        if stop >= len(reply.body):
            cycle.response_complete = True
            if not cycle.keep_alive:
                (self._discard_the_rest if cycle.more_body else self.transport.close)()
            self.on_response_complete()

    def _head_of(self, reply: Reply, keep_alive: bool) -> bytes:
        lines = b"\r\n".join(map(b": ".join, (*self.server_state.default_headers, *reply.headers)))
        closing = b"" if keep_alive else b"connection: close\r\n"
        return b"%s%s\r\ncontent-length: %d\r\n%s\r\n" % (STATUS_LINE[reply.status], lines, len(reply.body), closing)

    def refuse(self, error: Error) -> None:
        """Send the error, unless a reply is under way, and take no more requests."""
        cycle = self.cycle
        under_way = cycle and cycle.response_started and not cycle.response_complete
        if under_way or self.is_sending() or self.discarding or self.transport.is_closing():
            self.transport.abort()
        else:
            reply = early_refusal(error, dict(self.headers or ()))
            self.transport.write(self._head_of(reply, keep_alive=False) + reply.body)
            self._discard_the_rest()
        self.discarding = True
        if cycle:
            cycle.disconnected = True  # its handler must not write as well
            cycle.message_event.set()

    def _discard_the_rest(self) -> None:
        """Closing on an unread request resets the connection, and a client that is still sending misses the error."""
        self.discarding = True  # until the client closes, or its time is up
        self.flow.resume_reading()
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()
