"""All that one worker's requests share."""

from collections.abc import Mapping

from cpu_tbe.errors import shown
from cpu_tbe.live.interface import LiveModel, Serving
from cpu_tbe.live.recommender import LiveRecommender
from cpu_tbe_server.errors import UnknownVersion
from cpu_tbe_server.service.access import Access
from cpu_tbe_server.service.admission import Lane, RequestQueue, Room, Threads
from cpu_tbe_server.service.health import Health
from cpu_tbe_server.service.loop_budget import LoopBudget
from cpu_tbe_server.service.merging import Merger
from cpu_tbe_server.service.metrics import Metrics, ModelMetrics
from cpu_tbe_server.service.peers import Peers
from cpu_tbe_server.service.settings import MEDIUM_BYTES, SMALL_BYTES, Limits, Settings
from cpu_tbe_server.service.tracing import SlowLog

STABLE, CANARY = "stable", "canary"  # the labels of the current snapshot, and of the one beside it
_TRANSFERS = 32  # that have room beside a full queue
_STALLED_SECONDS = 1.0


class ServedModel:
    def __init__(self, name: str, live: LiveModel, metrics: Metrics) -> None:
        self.name, self.live = name, live
        self.metrics = ModelMetrics(metrics, name)
        self.merger = Merger(self.metrics.count_run)

    def versions(self) -> dict[str, Serving]:
        """Every snapshot that is being served, by its label. A promoted canary has both."""
        canary, stable = self.live.canary(), self.live.current()
        return {STABLE: stable, CANARY: canary} if canary else {STABLE: stable}

    def numbers(self) -> list[int]:
        return list(dict.fromkeys(serving.snapshot for serving in self.versions().values()))

    def resolve(self, version: str | None, label: str | None) -> tuple[Serving, bool]:
        """The one that a request names by its number or its label, and whether that is not the stable one."""
        versions = self.versions()
        for name, serving in versions.items():
            if name == label or str(serving.snapshot) == version:
                return serving, serving.model is not versions[STABLE].model
        served = " and ".join(f"version {serving.snapshot} (label {name!r})" for name, serving in versions.items())
        asked = f"version {shown(version, 40)}" if label is None else f"label {shown(label, 40)}"
        raise UnknownVersion(f"model {self.name!r} is serving {served}, not {asked}")


class Service:
    """Reads and writes of each size have separate lanes, so that a flood of one kind cannot shut out another."""

    def __init__(
        self,
        models: Mapping[str, LiveModel],
        settings: Settings,
        peers: Peers | None = None,
        recommenders: Mapping[str, LiveRecommender] | None = None,
    ) -> None:
        self.settings, limits, peers = settings, settings.limits, peers or Peers()
        self.access, self.loop_budget, self.slow_log = Access(settings), LoopBudget(), SlowLog()
        self.recommenders = recommenders or {}
        self.metrics, self.health = Metrics(models, self.recommenders, peers), Health(models, peers)
        self.models = {name: ServedModel(name, live, self.metrics) for name, live in models.items()}
        # A kind of request that a model has not seen waits here, where it holds up no other kind.
        self.compiler = Threads(1)
        self.compiler_queue = RequestQueue("requests with a program to be compiled", limits.max_queue)
        # Room for a request of the largest size, compressed and not.
        read_bytes = 2 * (limits.max_body_bytes + limits.max_reply_bytes)
        write_bytes = 2 * max(limits.max_body_bytes, limits.max_delta_bytes)
        # The kernels bring their own threads, so two are enough for reads. Updates that wait together share one sync.
        self.writes = _lane("writes", limits, 0, write_bytes, MEDIUM_BYTES, Threads(16))
        self.write_lanes = self.writes, self.writes, _lane("large writes", limits, 0, write_bytes, None, Threads(2))
        # Under a flood of medium reads the event loop must keep up with refusing them. The threads of large ones do
        # not give way, as they would then be kept from a busy core while they hold the GIL.
        self.read_lanes = (
            _lane("small reads", limits, limits.max_wait, read_bytes, SMALL_BYTES, Threads(2)),
            _lane("reads", limits, limits.max_wait, read_bytes, MEDIUM_BYTES, Threads(2, gives_way=True)),
            _lane("large reads", limits, limits.max_wait, read_bytes, None, Threads(2)),
        )
        self.io_threads = Threads(16)  # for small reads that wait for a disk or a network
        self.status_threads = Threads(2)  # for requests that do not queue


def _lane(name: str, limits: Limits, max_wait: float, max_bytes: int, bytes_each: int | None, threads: Threads) -> Lane:
    """Where each request's bytes are bounded, there is room for a full queue, and slow callers lose theirs at once."""
    if bytes_each:
        room = Room(name, min(max_bytes, (limits.max_queue + _TRANSFERS) * bytes_each), patience=0)
    else:
        room = Room(name, max_bytes, _STALLED_SECONDS)
    return Lane(RequestQueue(name, limits.max_queue, max_wait), room, threads)
