"""One request, from its arrival until its reply is sent.

A transport checks `service.access`, calls `select_model`, and runs a handler between `queue.enter` and `queue.leave`.
It then calls `record`, sends the reply, and calls `close`.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import TypeAlias, TypeVar, TypeVarTuple

from cpu_tbe.errors import Error, unknown
from cpu_tbe.live.errors import NotEnoughMemory
from cpu_tbe.live.interface import Serving
from cpu_tbe_server.errors import Internal, UnknownModel
from cpu_tbe_server.service.service import ServedModel, Service

Body: TypeAlias = bytes | bytearray | memoryview
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_log = logging.getLogger("cpu_tbe.server")


class Request:
    served: ServedModel  # set only where the request names a model

    def __init__(self, service: Service, route: str, is_write: bool) -> None:
        self.service, self.limits = service, service.settings.limits
        self.queue = service.writes if is_write else service.reads
        self.body: Body = b""
        self._route, self._is_write, self._started = route, is_write, perf_counter()
        self._model_name, self._reserved_bytes = "", 0

    def select_model(self, name: str, version: str | None, label: str | None = None) -> None:
        if name not in self.service.models:
            raise UnknownModel(str(unknown("model", name, self.service.models)))
        self.served, self._model_name, self._version = self.service.models[name], name, (version, label)

    def current(self) -> Serving:
        """The model and its snapshot's number, for the request's version or label if it names one."""
        return self.served.resolve(*self._version)

    def reserve(self, size: int) -> None:
        """Count memory against the queue until `close`."""
        self.queue.reserve(size, self._reserved_bytes)
        self._reserved_bytes += size

    def in_thread(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> Awaitable[T]:
        threads = self.service.write_threads if self._is_write else self.service.read_threads
        return asyncio.get_running_loop().run_in_executor(threads, function, *arguments)

    def error_for(self, cause: Exception) -> Error:
        """What to tell the caller of any exception. An unexpected one is logged."""
        if isinstance(cause, Error):
            error = cause
        elif isinstance(cause, MemoryError):
            error = NotEnoughMemory("the server has too little memory for this request")
        else:
            _log.error("request failed", exc_info=cause, extra={"fields": {"route": self._route}})
            error = Internal("the server failed; its log has the details")
        cause.__traceback__ = cause.__context__ = None  # their frames hold the body and the model, in a cycle
        return error

    def record(self, status: int, error_code: str | None, client: tuple[str, int] | None) -> None:
        """Count the request and log it. Only our own names are logged, never anything that the caller wrote."""
        seconds, metrics = perf_counter() - self._started, self.service.metrics
        metrics.latency(self._model_name, self._route, status).observe(seconds)
        if error_code:
            metrics.errors(self._model_name, self._route, error_code).inc()
        # A refresh, roll-back or export is logged even without --access-log. Updates are too frequent for that.
        if self.service.settings.access_log or (self._is_write and not error_code and self._route != "update"):
            fields = {"route": self._route, "model": self._model_name, "status": status, "ms": round(seconds * 1e3, 3)}
            fields |= {"client": client[0]} if client else {}
            _log.info("request", extra={"fields": fields | ({"code": error_code} if error_code else {})})

    def close(self) -> None:
        self.queue.release(self._reserved_bytes)
