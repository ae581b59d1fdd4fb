"""Serving gRPC beside HTTP: its port, and one event loop that starts and drains both."""

import asyncio
import importlib.util
import socket
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp

from cpu_tbe.errors import InvalidInput
from cpu_tbe_server.protocols.http.accepting import HttpServer
from cpu_tbe_server.service.service import Service


def hold_port(listener: socket.socket, port: int) -> socket.socket:
    """A socket beside the listener that never listens. Our workers can share its port, and no other server can."""
    if not all(map(importlib.util.find_spec, ("grpc", "google"))) or not importlib.util.find_spec("google.protobuf"):
        raise InvalidInput("--grpc-port needs gRPC: pip install 'cpu-tbe[grpc]'")
    host, taken = listener.getsockname()[:2]
    held = socket.socket(listener.family, socket.SOCK_STREAM)
    try:
        if port == taken:
            raise OSError("HTTP has that port")
        try:
            held.bind((host, port))
        except OSError:  # an earlier server's connections may linger
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind((host, port))
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    except OSError as error:
        held.close()
        raise InvalidInput(f"cannot listen on {host!r}, port {port}: {error}; see --grpc-port") from None
    return held


class HttpAndGrpcServer(HttpServer):
    def __init__(self, app: ASGIApp, listener: socket.socket, service: Service, on_ready: Callable[[], object]) -> None:
        super().__init__(app, listener, service.settings, service.loop_budget)
        self._service, self._on_ready = service, on_ready
        self._grpc: Any = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        from cpu_tbe_server.protocols.grpc.server import start

        self._grpc = await start(self._service)
        self._on_ready()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), self._grpc.stop(self._service.settings.drain_timeout))
