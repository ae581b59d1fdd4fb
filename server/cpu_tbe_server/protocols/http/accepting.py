"""Accepting connections as fast as they come.

The event loop accepts one connection in each iteration. Under overload iterations are long, so callers would wait in
the listen backlog, for many seconds and unseen by any limit, health checks among them.
"""

import asyncio
import contextlib
import errno
import logging
import socket
import ssl
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from cpu_tbe_server.errors import Overloaded
from cpu_tbe_server.protocols.http.connection import Connection
from cpu_tbe_server.protocols.http.open_connections import OpenConnections
from cpu_tbe_server.service.loop_budget import LoopBudget
from cpu_tbe_server.service.settings import Settings, Tls

_log = logging.getLogger("cpu_tbe.server")
_IDLE_QUOTA, _MAX_QUOTA = 2, 2048
_MAX_REFUSED, _REFUSED_SECONDS = 64, 0.1  # connections past the limit, and how long each surely stays open
_IDLE_SECONDS = 75  # above the 60 of most load balancers, which must be the side that closes
_PAUSE_SECONDS, _STARTING_SECONDS = 0.5, 0.02


def _tls_options(tls: Tls | None) -> dict[str, Any]:
    if tls is None:
        return {}
    options = {"ssl_certfile": tls.certfile, "ssl_keyfile": tls.keyfile, "ssl_keyfile_password": tls.keyfile_password}
    return options | ({"ssl_ca_certs": str(tls.ca_certs), "ssl_cert_reqs": ssl.CERT_REQUIRED} if tls.ca_certs else {})


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket, settings: Settings, budget: LoopBudget) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=settings.drain_timeout,
            **_tls_options(settings.tls),
        )
        config.load()
        super().__init__(config)
        self._listener, self._limits, self._budget = listener, settings.limits, budget
        self._open, self._refused = OpenConnections(settings.limits.max_connections), OpenConnections(_MAX_REFUSED)
        self._quota, self._answered = 1, 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._watch()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        await super().shutdown(sockets=[self._listener])

    def stop(self, *_signal: object) -> None:
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        self._open.close_idle(_IDLE_SECONDS)
        return await super().on_tick(counter)

    def _watch(self) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """The quota doubles while connections wait. It starts small, so that idle workers share a burst.

        It keeps in step with the requests answered, so that a crowd which only connects leaves iterations short.
        """
        loop, accepted = asyncio.get_running_loop(), 0
        for _ in range(self._quota):
            try:
                sock, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                break
            except OSError as error:  # out of file descriptors, most likely
                starting = error.errno == errno.EINVAL  # the supervisor listens once every worker is ready
                if not starting:
                    _log.warning("cannot accept connections for now: %s", error)
                loop.remove_reader(self._listener.fileno())
                loop.call_later(_STARTING_SECONDS if starting else _PAUSE_SECONDS, self._watch)
                break
            accepted += 1
            self._take(sock)
        answered, self._answered = self.server_state.total_requests - self._answered, self.server_state.total_requests
        self._quota = max(1, min(2 * accepted, _IDLE_QUOTA + 2 * answered, _MAX_QUOTA))

    def _take(self, sock: socket.socket) -> None:
        """A connection past the limit is opened only to be told so."""
        connections = self._open if self._open.make_room() else self._refused
        if connections is self._refused and not connections.make_room(_REFUSED_SECONDS):
            sock.close()
            return
        connection = Connection(self, connections, self._budget, self._limits.transfer_timeout)
        if connections is self._refused:
            why = f"{self._limits.max_connections:,} connections are in use (--max-connections); try again shortly"
            connection.refusal = Overloaded(why)
        connections.add(connection, asyncio.get_running_loop().create_task(self._handshake(sock, connection)))

    async def _handshake(self, sock: socket.socket, connection: Connection) -> None:
        loop, timeout = asyncio.get_running_loop(), self._limits.transfer_timeout if self.config.ssl else None
        with contextlib.suppress(OSError):  # the caller left, or failed the TLS handshake
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.connect_accepted_socket(
                lambda: connection, sock, ssl=self.config.ssl, ssl_handshake_timeout=timeout
            )
