"""Serving gRPC beside HTTP: its port, and one event loop that starts and drains both."""

import asyncio
import contextlib
import importlib.util
import socket
from collections.abc import Callable, Iterator
from typing import Any

from starlette.types import ASGIApp

from cpu_tbe.errors import InvalidInput
from cpu_tbe_server.protocols.http.accepting import HttpServer
from cpu_tbe_server.service.service import Service


@contextlib.contextmanager
def hold_port(listener: socket.socket, port: int) -> Iterator[int]:
    """With a socket beside the listener that never listens. Our workers can share its port, and no other server can."""
    if not all(map(importlib.util.find_spec, ("grpc", "google"))) or not importlib.util.find_spec("google.protobuf"):
        raise InvalidInput("--grpc-port needs gRPC: pip install 'cpu-tbe[grpc]'")
    host, taken = listener.getsockname()[:2]
    with contextlib.ExitStack() as sockets:
        held = sockets.enter_context(socket.socket(listener.family))
        try:
            if port == taken:
                raise OSError("HTTP has that port")
            try:
                held.bind((host, port))
            except OSError:  # an earlier server's connections may linger
                held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                held.bind((host, port))
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            port = held.getsockname()[1]
            # gRPC takes 0.0.0.0 to mean IPv6 as well, and does without that only if it finds the port taken there.
            if host == "0.0.0.0" and socket.has_dualstack_ipv6():
                blocker = sockets.enter_context(socket.socket(socket.AF_INET6))
                blocker.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                blocker.bind(("::", port))
        except OSError as error:
            raise InvalidInput(f"cannot listen on {host!r}, port {port}: {error}; see --grpc-port") from None
        yield port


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
