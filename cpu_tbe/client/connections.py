"""Plain HTTP/1.1 connections for reads. httpx takes longer over a request than a small model does."""

import contextlib
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import httptools
import httpx

_IDLE_SECONDS = 5.0  # as httpx keeps them: a request on an older one could cross with its closing
_MAX_IDLE = 20
_READ_BYTES = 1 << 16
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by names in lower case
    content: bytes


class _Reader:
    """Of one reply. The parser calls the `on_` methods."""

    def __init__(self) -> None:
        self.headers: list[tuple[str, str]] = []
        self.pieces: list[bytes] = []
        self.status, self.is_whole, self.keep_alive = 0, False, False
        self._parser = httptools.HttpResponseParser(self)

    def read(self, connection: socket.socket) -> Response:
        try:
            while not self.is_whole and (data := connection.recv(_READ_BYTES)):
                self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpx.RemoteProtocolError(f"the reply is not HTTP: {error}") from error
        finally:
            del self._parser  # they refer to each other
        headers = dict(self.headers)
        if not self.is_whole and (self.status < 200 or headers.keys() & {"content-length", "transfer-encoding"}):
            raise httpx.RemoteProtocolError("the server closed the connection before it had answered")
        return Response(self.status, headers, b"".join(self.pieces))

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise ValueError("there are two replies to one request")
        self.status, self.headers = 0, []  # those of an interim reply, such as 100 Continue

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.decode("latin-1").lower(), value.decode("latin-1")))

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.pieces.append(body)

    def on_message_complete(self) -> None:
        self.is_whole, self.keep_alive = self.status >= 200, self._parser.should_keep_alive()


class Connections:
    """To the server of an httpx client, with no proxy. It raises what httpx would. Safe to share between threads."""

    def __init__(self, http: httpx.Client, tls: ssl.SSLContext | None) -> None:
        self._http, self._tls, url = http, tls, http.base_url
        self._address = (url.raw_host.decode(), url.port or (443 if tls else 80))
        self._prefix, self._headers = url.raw_path.decode().rstrip("/"), {"Host": url.netloc.decode(), **http.headers}
        self._idle: deque[tuple[socket.socket, float]] = deque()

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> Response:
        lines = "".join([f"{name}: {value}\r\n" for name, value in (*self._headers.items(), *headers.items())])
        start = f"POST {self._prefix}{path} HTTP/1.1\r\n{lines}Content-Length: {len(body)}\r\n\r\n".encode()
        connection, is_reusable = self._reuse() or self._connect(), False
        try:
            was_sent, reader = _send(connection, start + body), _Reader()
            response = reader.read(connection)
            is_reusable = was_sent and reader.is_whole and reader.keep_alive and len(self._idle) < _MAX_IDLE
        except OSError as error:
            raise (httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError)(str(error)) from error
        finally:
            if is_reusable:
                self._idle.append((connection, time.monotonic()))
            else:
                connection.close()
        if "set-cookie" in response.headers:  # a load balancer's, which later requests must send back
            request = self._http.build_request("POST", path)
            self._http.cookies.extract_cookies(httpx.Response(200, headers=reader.headers, request=request))
        return response

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def _reuse(self) -> socket.socket | None:
        with contextlib.suppress(IndexError):
            while True:
                connection, since = self._idle.pop()
                with _Selector() as selector:  # an idle connection is readable only once the server has closed it
                    selector.register(connection, selectors.EVENT_READ)
                    if time.monotonic() - since < _IDLE_SECONDS and not selector.select(0):
                        return connection
                connection.close()
        return None

    def _connect(self) -> socket.socket:
        try:
            connection = socket.create_connection(self._address, self._http.timeout.read)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._tls.wrap_socket(connection, server_hostname=self._address[0]) if self._tls else connection
        except OSError as error:
            kind = httpx.ConnectTimeout if isinstance(error, TimeoutError) else httpx.ConnectError
            raise kind(str(error)) from error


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
