"""All that one worker's requests share."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from cpu_tbe.errors import shown
from cpu_tbe.live.interface import LiveModel, Serving
from cpu_tbe_server.errors import UnknownVersion
from cpu_tbe_server.service.access import Access
from cpu_tbe_server.service.admission import LoopBudget, RequestQueue
from cpu_tbe_server.service.compiling import Compiler
from cpu_tbe_server.service.merging import Merger
from cpu_tbe_server.service.metrics import Metrics, ModelMetrics
from cpu_tbe_server.service.settings import Settings

STABLE = "stable"  # the label of the current snapshot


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
    """Reads and writes have separate queues and threads, so that a flood of one cannot shut out the other."""

    def __init__(self, models: Mapping[str, LiveModel], settings: Settings) -> None:
        self.settings, limits = settings, settings.limits
        self.access, self.metrics, self.loop_budget = Access(settings), Metrics(models), LoopBudget()
        self.models = {name: ServedModel(name, live, self.metrics) for name, live in models.items()}
        # Room for a request of the largest size, compressed and not, beside ordinary ones.
        read_bytes = 2 * (limits.max_body_bytes + limits.max_reply_bytes)
        self.reads = RequestQueue("reads", limits.max_queue, read_bytes, limits.max_wait)
        self.writes = RequestQueue("writes", limits.max_queue, 2 * max(limits.max_body_bytes, limits.max_delta_bytes))
        self.compiler = Compiler(limits.max_queue)
        # The kernels bring their own threads; a second here keeps one long read from holding up the rest.
        self.read_threads = ThreadPoolExecutor(2, "cpu-tbe")
        self.write_threads = ThreadPoolExecutor(16, "cpu-tbe")  # updates that wait together share one sync
        self.io_threads = ThreadPoolExecutor(16, "cpu-tbe")  # for small reads that wait for a disk or a network
