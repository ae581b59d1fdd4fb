"""All that one worker's requests share."""

from collections.abc import Mapping

from cpu_tbe.errors import shown
from cpu_tbe.live.interface import LiveModel, Serving
from cpu_tbe_server.errors import UnknownVersion
from cpu_tbe_server.service.access import Access
from cpu_tbe_server.service.admission import Lane, RequestQueue, Room, Threads
from cpu_tbe_server.service.compiling import Compiler
from cpu_tbe_server.service.health import Health
from cpu_tbe_server.service.loop_budget import LoopBudget
from cpu_tbe_server.service.merging import Merger
from cpu_tbe_server.service.metrics import Metrics, ModelMetrics
from cpu_tbe_server.service.peers import Peers
from cpu_tbe_server.service.settings import LARGE_BYTES, Limits, Settings

STABLE = "stable"  # the label of the current snapshot
_SMALL_TRANSFERS = 32  # that have room beside a full queue
_STALLED_SECONDS = 1.0


class ServedModel:
    def __init__(self, name: str, live: LiveModel, metrics: Metrics) -> None:
        self.name, self.live = name, live
        self.metrics = ModelMetrics(metrics, name)
        self.merger = Merger(self.metrics.count_run)

    def versions(self) -> dict[str, Serving]:
        """Every snapshot that is being served, by its label."""
        return {STABLE: self.live.current()}

    def resolve(self, version: str | None, label: str | None) -> Serving:
        """The one that a request names by its number or its label; if it names neither, the current one."""
        if version is None and label is None:
            return self.live.current()
        versions = self.versions()
        for name, serving in versions.items():
            if name == label or str(serving.snapshot) == version:
                return serving
        served = " and ".join(f"version {serving.snapshot} (label {name!r})" for name, serving in versions.items())
        asked = f"version {shown(version, 40)}" if label is None else f"label {shown(label, 40)}"
        raise UnknownVersion(f"model {self.name!r} is serving {served}, not {asked}")


class Service:
    """Reads and writes, small and large, have separate lanes, so that a flood of one kind cannot shut out another."""

    def __init__(self, models: Mapping[str, LiveModel], settings: Settings, peers: Peers | None = None) -> None:
        self.settings, limits, peers = settings, settings.limits, peers or Peers()
        self.access, self.loop_budget = Access(settings), LoopBudget()
        self.metrics, self.health = Metrics(models, peers), Health(models, peers)
        self.models = {name: ServedModel(name, live, self.metrics) for name, live in models.items()}
        self.compiler = Compiler(limits.max_queue)
        # Room for a request of the largest size, compressed and not.
        read_bytes = 2 * (limits.max_body_bytes + limits.max_reply_bytes)
        write_bytes = 2 * max(limits.max_body_bytes, limits.max_delta_bytes)
        # The kernels bring their own threads, so two are enough for reads. Updates that wait together share one sync.
        self.reads = _small_lane("reads", limits, limits.max_wait, read_bytes, threads=2)
        self.writes = _small_lane("writes", limits, None, write_bytes, threads=16)
        self.large_reads = _large_lane("large reads", limits, limits.max_wait, read_bytes)
        self.large_writes = _large_lane("large writes", limits, None, write_bytes)
        self.io_threads = Threads(16)  # for small reads that wait for a disk or a network
        self.status_threads = Threads(2)  # for requests that do not queue


def _small_lane(name: str, limits: Limits, max_wait: float | None, max_bytes: int, threads: int) -> Lane:
    """With the default limits a full queue cannot fill its room, and slow callers lose their part of it at once."""
    room = Room(name, min(max_bytes, (limits.max_queue + _SMALL_TRANSFERS) * LARGE_BYTES), patience=0)
    return Lane(RequestQueue(name, limits.max_queue, max_wait), room, Threads(threads))


def _large_lane(name: str, limits: Limits, max_wait: float | None, max_bytes: int) -> Lane:
    return Lane(RequestQueue(name, limits.max_queue, max_wait), Room(name, max_bytes, _STALLED_SECONDS), Threads(2))
