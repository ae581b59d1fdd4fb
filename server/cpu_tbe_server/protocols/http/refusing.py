"""Answering in the workers' place while there is none, so that callers do not hang in the listen backlog."""

import socket
import threading

from starlette.types import Receive, Scope, Send

from cpu_tbe.live.errors import Unavailable
from cpu_tbe_server.protocols.http.accepting import HttpServer
from cpu_tbe_server.protocols.http.endpoint import send_reply
from cpu_tbe_server.protocols.http.routes import early_refusal
from cpu_tbe_server.service.loop_budget import LoopBudget
from cpu_tbe_server.service.settings import Settings


async def _refuse(scope: Scope, _receive: Receive, send: Send) -> None:
    reply = early_refusal(Unavailable("no worker is running; the server is starting new ones"), dict(scope["headers"]))
    reply.headers += ((b"connection", b"close"),)
    await send_reply(reply, send)


class StandIn:
    """Refuses every request, on a thread of its own, until `stop`."""

    def __init__(self, listener: socket.socket, settings: Settings) -> None:
        self._server = HttpServer(_refuse, listener.dup(), settings, LoopBudget())
        threading.Thread(target=self._server.run, name="stand-in", daemon=True).start()

    def stop(self) -> None:
        self._server.should_exit = True
