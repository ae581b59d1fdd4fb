"""One request, from its arrival until its reply is sent.

A transport checks `service.access`, calls `select_model` and `expect`, and `reserve`s the body as it arrives. It runs a
handler between `enter` and `leave`. It then calls `record`, sends the reply, and calls `close`.
"""

import logging
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import TypeAlias, TypeVar, TypeVarTuple

from cpu_tbe.errors import Error, unknown
from cpu_tbe.live.errors import NotEnoughMemory
from cpu_tbe.live.interface import Serving
from cpu_tbe.live.recommender import LiveRecommender
from cpu_tbe.system.stages import OTHER, WAITING, Clock, current_clock
from cpu_tbe_server.errors import Internal, Overloaded, UnknownModel
from cpu_tbe_server.service.admission import Threads
from cpu_tbe_server.service.freeing import freeing_in_pieces
from cpu_tbe_server.service.service import ServedModel, Service
from cpu_tbe_server.service.settings import MEDIUM_BYTES, SMALL_BODY_BYTES, SMALL_BYTES
from cpu_tbe_server.service.tracing import Headers, request_id, trace_fields, trace_headers

Body: TypeAlias = bytes | bytearray | memoryview
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
SMALL, MEDIUM, LARGE = range(3)
_PROGRESS_BYTES = 256 * 1024  # a transfer has stalled for as long as it takes to move this much
_log = logging.getLogger("cpu_tbe.server")


class Request:
    served: ServedModel  # set only where the request names a model
    recommender: LiveRecommender  # likewise
    eviction: Overloaded | None = None  # set once its room has been taken back
    size_class = SMALL
    _entered: float | None = None  # when it joined the queue, while it is there
    _has_waited_for: Threads | None = None
    _drop: Callable[[Error], None] | None = None  # set while it waits for its caller
    _moved_bytes = _body_bytes = 0
    samples = ids = 0  # of its batch, for the log
    _timed_out = _is_bulk = _to_canary = False

    def __init__(self, service: Service, route: str, is_write: bool, headers: Headers | None = None) -> None:
        """In the task that will serve it, which is where `mark` then finds its clock."""
        self.clock = Clock()
        current_clock.set(self.clock)
        self.service, self.limits, self.headers = service, service.settings.limits, headers or {}
        self.id = request_id(self.headers)
        self._lanes = service.write_lanes if is_write else service.read_lanes
        self.lane = self._lanes[SMALL]
        self.body: Body = b""
        self._route, self._is_write = route, is_write
        self._model_name, self._reserved_bytes = "", 0

    def select_model(self, name: str, version: str | None, label: str | None = None) -> None:
        if name not in self.service.models:
            other = f"; {name!r} is a recommender" * (name in self.service.recommenders)
            raise UnknownModel(f"{unknown('model', name, self.service.models)}{other}")
        self.served, self._model_name, self._version = self.service.models[name], name, (version, label)

    def select_recommender(self, name: str) -> None:
        if name not in self.service.recommenders:
            raise UnknownModel(str(unknown("recommender", name, self.service.recommenders)))
        self.recommender, self._model_name = self.service.recommenders[name], name

    def current(self) -> Serving:
        """The model and its snapshot's number, for the request's version or label if it names one."""
        if self._version == (None, None):
            return self.served.live.current()
        serving, self._to_canary = self.served.resolve(*self._version)
        return serving

    def expect(self, size: int) -> None:
        """Before a body of at least this size is read, which is not worth doing if its queue is full."""
        if size > SMALL_BODY_BYTES:
            self.grow_to(LARGE if size > MEDIUM_BYTES else MEDIUM)
        self.lane.queue.refuse_if_full()

    def reserve(self, size: int) -> None:
        """Count memory until `close`. Only on the event loop, as lanes take no lock."""
        if (total := self._reserved_bytes + size) > SMALL_BYTES:
            self.grow_to(LARGE if total > MEDIUM_BYTES else MEDIUM)
        self.lane.room.reserve(size, self._reserved_bytes, self._evict)
        self._reserved_bytes += size

    def hold_only(self, size: int) -> None:
        """Count its finished reply in place of all else."""
        self.body = b""
        self._release()
        self.reserve(size)

    def grow_to(self, size_class: int) -> None:
        """Move to the lane for `MEDIUM` or `LARGE` requests, unless it is already past it."""
        if size_class <= self.size_class:
            return
        old, new = self.lane, self._lanes[size_class]
        if new is not old:
            if self._entered:
                new.queue.refuse_if_full()
            new.room.reserve(self._reserved_bytes, 0, self._evict)
            old.room.release(self._reserved_bytes)
            self.stop_waiting_for_caller()
            if self._entered:
                old.queue.leave()
                new.queue.enter()
        self.lane, self.size_class = new, size_class

    def enter(self, seconds_unread: Callable[[], float] = lambda: 0.0) -> None:
        """Under overload a request also waits before it is read, for as long as `seconds_unread` says."""
        if self._drop:
            self.stop_waiting_for_caller()
        queue, arrived = self.lane.queue, perf_counter()
        if queue.is_overloaded():
            queue.refuse_if_full()
            queue.check_wait(arrived := arrived - seconds_unread())
        queue.enter()
        self._entered, self._body_bytes = arrived, len(self.body)

    def leave(self) -> None:
        self.lane.queue.leave(served=not self._timed_out)
        self._entered = None

    def wait_for_caller(self, moved_bytes: int, drop: Callable[[Error], None]) -> None:
        """While a body arrives or a reply is read. If that stalls and its room is needed, `drop` must end it."""
        if not self._drop or moved_bytes - self._moved_bytes >= _PROGRESS_BYTES:
            self._drop, self._moved_bytes = drop, moved_bytes
            self.lane.room.watch(self._evict)

    def stop_waiting_for_caller(self) -> None:
        self.lane.room.unwatch(self._evict)
        self._drop = None

    def _evict(self) -> None:
        assert self._drop
        self.eviction = Overloaded("the request was moving slowly, and others needed its memory; try again shortly")
        self._drop(self.eviction)
        self.close()

    async def wait_for_loop(self, nanoseconds: float) -> None:
        """Before work of about this length on the event loop."""
        self._is_bulk = self.size_class > SMALL
        if turn := self.service.loop_budget.turn(nanoseconds, self._is_bulk):
            await turn
            self.check_wait()

    def spend_on_loop(self, nanoseconds: float) -> None:
        """For work that `wait_for_loop` did not foresee."""
        self.service.loop_budget.spend(nanoseconds, self._is_bulk)

    def in_thread(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> Awaitable[T]:
        return self.run_in(self.lane.threads, lambda: function(*arguments))

    def run_in(self, threads: Threads, step: Callable[[], T]) -> Awaitable[T]:
        """The step goes on in the present stage. The time until it starts, and after it ends, counts as waiting."""
        is_first, self._has_waited_for = threads is not self._has_waited_for, threads
        clock, stage = self.clock, self.clock.stage
        clock.mark(WAITING)

        def unless_late() -> T:
            if is_first:
                self.check_wait()
            current_clock.set(clock)
            clock.mark(stage)
            try:
                return freeing_in_pieces(step)
            finally:
                clock.mark(WAITING)

        return threads.run(self._entered or clock.started, unless_late)

    def check_wait(self) -> None:
        """When its turn has come."""
        if self._entered:
            self._timed_out = True
            self.lane.queue.check_wait(self._entered)
            self._timed_out = False

    def error_for(self, cause: Exception) -> Error:
        """What to tell the caller of any exception. An unexpected one is logged."""
        if isinstance(cause, Error):
            error = cause
        elif isinstance(cause, MemoryError):
            error = NotEnoughMemory("the server has too little memory for this request")
        else:
            fields = {"route": self._route, "id": self.id.decode()}
            _log.error("request failed", exc_info=cause, extra={"fields": fields})
            error = Internal("the server failed; its log has the details")
        cause.__traceback__ = cause.__context__ = None  # their frames hold the body and the model, in a cycle
        return error

    def record(self, status: int, error_code: str | None, reply_bytes: int) -> tuple[tuple[bytes, bytes], ...]:
        """Count the request and log it, with none of its values. Returns the headers that explain it."""
        service, clock, route = self.service, self.clock, self._route
        seconds = clock.mark(OTHER) - clock.started
        service.metrics.count_request(self._model_name, route, status, error_code, seconds, clock.seconds)
        if self._to_canary:
            self.served.metrics.count_canary_request(route, status, seconds)
        # A refresh, roll-back or export is always logged, and may take long. Updates are too frequent for that.
        is_event = self._is_write and not error_code and route != "update"
        is_slow = not is_event and 0 < service.settings.slow_request <= seconds
        if is_event or is_slow or service.settings.access_log:
            fields = {"route": route, "model": self._model_name, "status": status, "ms": round(seconds * 1e3, 3)}
            more = {"code": error_code, "client": self.caller(), "canary": self._to_canary, "samples": self.samples}
            more |= {"ids": self.ids, "body_bytes": self._body_bytes, "reply_bytes": reply_bytes}
            fields |= {name: value for name, value in more.items() if value} | trace_fields(
                self.id, self.headers, clock
            )
            if is_slow:
                service.slow_log.write(fields)
            if is_event or service.settings.access_log:
                _log.info("request", extra={"fields": fields})
        return trace_headers(self.id, clock, seconds)

    def caller(self) -> str | None:
        """Its address, where the transport knows it."""
        return None

    def close(self) -> None:
        if self._drop:
            self.stop_waiting_for_caller()
        self._release()

    def _release(self) -> None:
        self.lane.room.release(self._reserved_bytes)
        self._reserved_bytes = 0
