"""uvicorn's HTTP/1.1, with limits on a request's head and on the time to send a request or read a reply."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cpu_tbe_server.errors import HeadersTooLarge, HttpError, TooSlow
from cpu_tbe_server.replies import error_reply
from cpu_tbe_server.settings import MIB

MAX_HEAD_BYTES = 64 * 1024
_MAX_PIPELINED = 1024


class MalformedHttp(HttpError):
    code = "bad_http"


class _HeadWithBody:
    """A transport for one reply. uvicorn writes the head alone, which costs a system call and a packet."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._transport, self.close, self.is_closing = transport, close, transport.is_closing
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            data, self._head = self._head + data, b""
            self._transport.write(data)


class BoundedConnection(HttpToolsProtocol):
    """A request that arrives in one piece starts no timer."""

    def __init__(self, *arguments: Any, transfer_timeout: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._timeout = transfer_timeout
        self._receiving = True  # a new connection owes us a request
        self._discarding = False
        self._head_bytes = self._body_bytes = 0
        self._receive_timer: asyncio.TimerHandle | None = None
        self._send_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_rest(self._timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._receive_timer, self._send_timer):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._discarding:
            return
        self._receiving = True
        self._head_bytes += len(data)  # until a callback says otherwise; this also counts a chunked body's trailers
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(HeadersTooLarge(f"the request's line and headers exceed {MAX_HEAD_BYTES:,} bytes"))
        elif len(self.pipeline) > _MAX_PIPELINED:
            self.transport.abort()
        elif self._receiving and not self._receive_timer:
            self._await_rest(self._timeout)

    def _parse(self, data: bytes) -> None:
        """A request that offers an upgrade, as Java's client does, is read again without the offer.

        The parser stops at the end of its head, so uvicorn would serve it with an empty body.
        """
        while len(self.pipeline) <= _MAX_PIPELINED:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if (method := self.parser.get_method()) == b"CONNECT":
                    self._refuse(MalformedHttp("this server is no proxy"))
                    return
                lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
                lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it
            except httptools.HttpParserError:
                self._refuse(MalformedHttp("the request is not valid HTTP/1.1"))
                return

    def on_message_begin(self) -> None:
        self._receiving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        # Only then is the first write sure to be a head that a body follows.
        if self.scope["method"] == "POST" and not self.expect_100_continue:
            self.cycle.transport = _HeadWithBody(self.transport, self._close_gently)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._receiving, self._head_bytes, self._body_bytes = False, 0, 0
        if self._receive_timer:
            self._receive_timer.cancel()
            self._receive_timer = None
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._send_timer = self.loop.call_later(self._timeout, self.transport.abort)

    def resume_writing(self) -> None:
        if self._send_timer:
            self._send_timer.cancel()
        super().resume_writing()

    def _close_gently(self) -> None:
        """Closing on an unread body resets the connection, and a client that is still sending misses the refusal."""
        if not (self.cycle.response_complete and self.cycle.more_body):
            self.transport.close()
            return
        self._discarding = True  # until the client closes, or the time for its request is up
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()

    def _await_rest(self, seconds: float) -> None:
        self._receive_timer = self.loop.call_later(seconds, self._time_is_up)

    def _time_is_up(self) -> None:
        earned, self._body_bytes = self._body_bytes // MIB, 0  # a second for each MiB, so that large deltas get through
        if self.pipeline:  # it is we who are not reading
            self._await_rest(self._timeout)
        elif earned:
            self._await_rest(earned)
        elif self.scope is None or (self.cycle and self.cycle.response_started and self.cycle.scope is self.scope):
            self.transport.close()  # nothing was asked, or it has been answered
        else:
            self._refuse(TooSlow(f"the request did not arrive within {self._timeout:g} s (--transfer-timeout)"))

    def _refuse(self, error: HttpError) -> None:
        mid_reply = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not mid_reply and not self.transport.is_closing():
            reply = error_reply(error)
            head = f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}\r\ncontent-type: application/json\r\n"
            head += f"content-length: {len(reply.body)}\r\nconnection: close\r\n\r\n"
            self.transport.write(head.encode() + reply.body)
        if self.cycle:
            self.cycle.disconnected = True  # its handler must not write as well
        self.transport.close()
