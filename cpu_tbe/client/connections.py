"""Plain HTTP/1.1 connections for reads. httpx takes longer over a request than a small model does."""

import contextlib
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Mapping

import httptools
import httpx

_IDLE_SECONDS = 5.0  # as httpx keeps them: a request on an older one could cross with its closing
_MAX_IDLE = 20
_READ_BYTES = 1 << 16
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _Reply:
    """The parser calls the `on_` methods."""

    def __init__(self) -> None:
        self.headers: list[tuple[bytes, bytes]] = []
        self.pieces: list[bytes] = []
        self.status, self.is_whole, self.keep_alive = 0, False, False
        self.parser = httptools.HttpResponseParser(self)

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise ValueError("there are two replies to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        self.status = self.parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.pieces.append(body)

    def on_message_complete(self) -> None:
        if self.status < 200:  # such as 100 Continue
            self.status, self.headers = 0, []
        else:
            self.is_whole, self.keep_alive = True, self.parser.should_keep_alive()

    def ends_with_connection(self) -> bool:
        framing = (b"content-length", b"transfer-encoding")
        return self.status >= 200 and not any(name.lower() in framing for name, _ in self.headers)


class Connections:
    """To one server, with no proxy. It raises and returns what httpx would. Safe to share between threads."""

    def __init__(
        self, url: httpx.URL, headers: Mapping[str, str], timeout: float | None, tls: ssl.SSLContext | None
    ) -> None:
        self._address = (url.raw_host.decode(), url.port or (443 if tls else 80))
        self._timeout = timeout
        self._tls = tls
        self._prefix, self._headers = url.raw_path.decode().rstrip("/"), {"Host": url.netloc.decode(), **headers}
        self._idle: deque[tuple[socket.socket, float]] = deque()

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> httpx.Response:
        lines = "".join([f"{name}: {value}\r\n" for name, value in (*self._headers.items(), *headers.items())])
        start = f"POST {self._prefix}{path} HTTP/1.1\r\n{lines}Content-Length: {len(body)}\r\n\r\n".encode()
        connection, is_reusable = self._reuse() or self._connect(), False
        try:
            was_sent, reply = _send(connection, start + body), _receive(connection)
            is_reusable = was_sent and reply.keep_alive and len(self._idle) < _MAX_IDLE
        except OSError as error:
            raise (httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError)(str(error)) from error
        finally:
            if is_reusable:
                self._idle.append((connection, time.monotonic()))
            else:
                connection.close()
        return httpx.Response(reply.status, headers=reply.headers, content=b"".join(reply.pieces))

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def _reuse(self) -> socket.socket | None:
        while True:
            try:
                connection, since = self._idle.pop()
            except IndexError:
                return None
            with _Selector() as selector:  # an idle connection is readable only once the server has closed it
                selector.register(connection, selectors.EVENT_READ)
                if time.monotonic() - since < _IDLE_SECONDS and not selector.select(0):
                    return connection
            connection.close()

    def _connect(self) -> socket.socket:
        try:
            connection = socket.create_connection(self._address, self._timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._tls.wrap_socket(connection, server_hostname=self._address[0]) if self._tls else connection
        except OSError as error:
            raise (httpx.ConnectTimeout if isinstance(error, TimeoutError) else httpx.ConnectError)(
                str(error)
            ) from error


def _send(connection: socket.socket, request: bytes) -> bool:
    """False if the server stopped reading. It may have refused the request early, so its reply is still read."""
    rest = memoryview(request)
    try:
        while rest:  # the timeout is for each step, and not for the whole of a large body
            rest = rest[connection.send(rest) :]
    except TimeoutError as error:
        raise httpx.WriteTimeout(str(error)) from error
    except OSError:
        return False
    return True


def _receive(connection: socket.socket) -> _Reply:
    reply = _Reply()
    try:
        while not reply.is_whole and (data := connection.recv(_READ_BYTES)):
            reply.parser.feed_data(data)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
        raise httpx.RemoteProtocolError(f"the reply is not HTTP: {error}") from error
    finally:
        del reply.parser  # they refer to each other
    if not (reply.is_whole or reply.ends_with_connection()):
        raise httpx.RemoteProtocolError("the server closed the connection before it had answered")
    return reply
