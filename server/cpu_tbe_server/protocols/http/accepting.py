"""Accepting connections as fast as they come.

The event loop accepts one connection in each iteration. Under overload iterations are long, so callers would wait in
the listen backlog, for many seconds and unseen by any limit, health checks among them.
"""

import asyncio
import contextlib
import errno
import logging
import socket
from functools import partial

import uvicorn

from cpu_tbe_server.protocols.http.connection import Connection

_log = logging.getLogger("cpu_tbe.server")
_MAX_QUOTA = 2048
_PAUSE_SECONDS, _STARTING_SECONDS = 0.5, 0.02


class HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, listener: socket.socket, transfer_timeout: float) -> None:
        super().__init__(config)
        self._listener, self._new_connection = listener, partial(Connection, self, transfer_timeout)
        self._quota = 1
        self._opening: set[asyncio.Task[None]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._watch()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        await super().shutdown(sockets=[self._listener])

    def _watch(self) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """The quota doubles while connections wait. It starts small, so that idle workers share a burst."""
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
            task = loop.create_task(self._open(sock))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)
        self._quota = max(1, min(2 * accepted, _MAX_QUOTA))

    async def _open(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the caller left, or failed the TLS handshake
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(self._new_connection, sock, ssl=self.config.ssl)
