"""Waiting for a call's message. gRPC does not say how much has come, so a slow one counts as one of the largest."""

import asyncio
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import grpc

from cpu_tbe.errors import Error, InvalidInput
from cpu_tbe_server.errors import Overloaded
from cpu_tbe_server.protocols.http.errors import HttpError
from cpu_tbe_server.service.request import Request
from cpu_tbe_server.service.settings import MIB

_SLOW_SECONDS, _CHECK_SECONDS = 1.0, 0.25


@dataclass(slots=True)
class _Waiting:
    task: asyncio.Task[Any]
    since: float
    is_slow: bool = False
    refusal: Error | None = None

    def drop(self, refusal: Error) -> None:
        if not self.refusal:
            self.refusal = refusal
            self.task.cancel()


class Receiver:
    """One timer watches all the calls, as a timer for each would cost more than reading its message."""

    def __init__(self) -> None:
        self._waiting: dict[Request, _Waiting] = {}
        self._is_watching = False

    async def receive(self, request: Request, context: Any) -> bytes:
        task = asyncio.current_task()
        assert task
        waiting = self._waiting[request] = _Waiting(task, perf_counter())
        if not self._is_watching:
            self._watch()
        try:
            body: bytes = await context.read()
        except asyncio.CancelledError:
            if waiting.refusal and not task.uncancel():
                raise waiting.refusal from None
            raise
        finally:
            del self._waiting[request]
            if waiting.is_slow:
                request.close()  # which gives its room back
        if body is grpc.aio.EOF:
            raise InvalidInput("the call has no message")
        return body

    def _watch(self) -> None:
        self._is_watching, now = bool(self._waiting), perf_counter()
        if self._is_watching:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._watch)
        for request, waiting in self._waiting.items():
            limits = request.limits
            if now - waiting.since > (seconds := limits.transfer_timeout + limits.max_body_bytes // MIB):
                why = f"the request did not arrive within {seconds:g} s (--transfer-timeout)"
                waiting.drop(HttpError(408, "too_slow", why))
            elif now - waiting.since > _SLOW_SECONDS and not waiting.is_slow:
                waiting.is_slow = True
                try:
                    request.reserve(limits.max_body_bytes)
                    request.wait_for_caller(0, waiting.drop)
                except Overloaded as error:
                    waiting.drop(error)
