"""What a handler is given, and how a route is declared."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from cpu_tbe.errors import unknown
from cpu_tbe.live.interface import LiveModel
from cpu_tbe.model.model import Model
from cpu_tbe_server.access import Access, Headers
from cpu_tbe_server.admission import Lane, Pacer, Threads
from cpu_tbe_server.bodies import Body
from cpu_tbe_server.errors import NoSuchModel
from cpu_tbe_server.merging import Merger
from cpu_tbe_server.metrics import Metrics, ModelMetrics
from cpu_tbe_server.replies import Reply
from cpu_tbe_server.settings import Settings

_READ_THREADS = 2  # the kernels bring their own; a second keeps one long request from holding up the rest
_WRITE_THREADS = 16  # updates that wait together share one sync
_WAITING_THREADS = 16  # for small lookups that wait for a disk or a network


class Hosted:
    """One of the server's models."""

    def __init__(self, name: str, live: LiveModel, metrics: Metrics) -> None:
        self.name, self.live = name, live
        self.metrics = ModelMetrics(metrics, name)
        self.merger = Merger(self.metrics.count_call)


class Service:
    """All that one worker's requests share."""

    def __init__(self, models: Mapping[str, LiveModel], settings: Settings) -> None:
        self.settings, limits = settings, settings.limits
        self.access, self.metrics = Access(settings), Metrics(models)
        self.models = {name: Hosted(name, live, self.metrics) for name, live in models.items()}
        # Room for a request of the largest size, compressed and not, beside ordinary ones.
        read_bytes = 2 * (limits.max_body_bytes + limits.max_reply_bytes)
        write_bytes = 2 * max(limits.max_body_bytes, limits.max_delta_bytes)
        self.reads = Lane("reads", limits.max_queue, read_bytes, _READ_THREADS, limits.max_wait)
        self.writes = Lane("writes", limits.max_queue, write_bytes, _WRITE_THREADS)
        self.pacer, self.while_waiting = Pacer(), Threads(_WAITING_THREADS)

    def model_named(self, name: str) -> Hosted:
        if name not in self.models:
            raise NoSuchModel(str(unknown("model", name, self.models)))
        return self.models[name]


class Call:
    """One request. `hosted` is set only where the route names a model."""

    __slots__ = ("body", "headers", "held", "hosted", "lane", "limits", "query", "service", "version")
    hosted: Hosted

    def __init__(self, service: Service, lane: Lane, headers: Headers, query: bytes, version: str | None) -> None:
        self.service, self.lane, self.limits = service, lane, service.settings.limits
        self.headers, self.query, self.version = headers, query, version
        self.body: Body = b""
        self.held = 0

    def hold(self, size: int) -> None:
        """Count memory against the lane until the reply has been sent."""
        self.lane.reserve(size, self.held)
        self.held += size


class Needs(Enum):
    NOTHING = "nothing"
    READ = "read"
    WRITE = "write"


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    needs: Needs
    handler: Callable[[Call], Awaitable[Reply]]  # its name labels metrics, and its docstring goes into /docs
    reply: Any  # the type of the JSON; None for text
    request: Any = None
    example: Callable[[Model], Any] | None = None  # a body that works on this model
    takes_deltas: bool = False
