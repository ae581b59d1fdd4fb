"""The one module that uses uvicorn's private and undocumented names. Check it when raising uvicorn's version."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cpu_tbe_server.protocols.http.errors import HttpError
from cpu_tbe_server.protocols.http.routes import error_reply


class _CoalescingTransport:
    """Sends one reply's headers with its body. uvicorn writes them alone, which costs a system call and a packet."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._transport, self.close, self.is_closing = transport, close, transport.is_closing
        self._headers: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._headers is None:
            self._headers = data
        else:
            data, self._headers = self._headers + data, b""
            self._transport.write(data)


class UvicornConnection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, with errors as JSON and offers of an upgrade ignored."""

    def __init__(self, server: uvicorn.Server) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self.discarding = False  # the rest of a body that has been refused

    def pipelined_requests(self) -> int:
        return len(self.pipeline)

    def owes_reply(self) -> bool:
        """Whether a request has begun to arrive, and its reply has not begun."""
        answered = self.cycle and self.cycle.response_started and self.cycle.scope is self.scope
        return self.scope is not None and not answered

    def parse(self, data: bytes) -> bytes:
        """Returns nothing, or the data to parse next: a request that offered an upgrade, without the offer.

        Java's client makes one. The parser stops after its headers, so uvicorn would serve it with an empty body.
        """
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if (method := self.parser.get_method()) != b"CONNECT":
                lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
                lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it
                return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
            self.refuse(HttpError(400, "bad_http", "this server is no proxy"))
        except httptools.HttpParserError:
            self.refuse(HttpError(400, "bad_http", "the request is not valid HTTP/1.1"))
        return b""

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            # Other replies may start with a write that no body follows: that to a HEAD, or "100 Continue".
            if self.scope["method"] == "POST" and not self.expect_100_continue:
                self.cycle.transport = _CoalescingTransport(self.transport, self._linger)  # type: ignore[assignment]

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self.on_request_received()
            super().on_message_complete()

    def on_request_received(self) -> None:
        """For a subclass: the last byte of a request has arrived."""

    def refuse(self, error: HttpError) -> None:
        """Send the error, unless a reply is under way, and close."""
        mid_reply = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not mid_reply and not self.transport.is_closing():
            reply = error_reply(error)
            lines = f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}\r\ncontent-type: application/json\r\n"
            lines += f"content-length: {len(reply.body)}\r\nconnection: close\r\n\r\n"
            self.transport.write(lines.encode() + reply.body)
        if self.cycle:
            self.cycle.disconnected = True  # its handler must not write as well
        self.transport.close()

    def _linger(self) -> None:
        """Closing on an unread body resets the connection, and a client that is still sending misses the error."""
        if not (self.cycle.response_complete and self.cycle.more_body):
            self.transport.close()
            return
        self.discarding = True  # until the client closes, or the time for its request is up
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()
