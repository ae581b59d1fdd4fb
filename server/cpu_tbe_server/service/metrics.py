"""Prometheus metrics. Each worker counts into a file, and the one that answers a scrape adds them all up."""

import os
import time
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import prometheus_client as prometheus
from msgspec.structs import asdict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from cpu_tbe.live.interface import LiveModel, Status
from cpu_tbe.model.model import Model
from cpu_tbe_server.service.per_model import per_model

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # the library reads it on import, so it is set before workers start
STAGES = ("compute_input", "queue", "compute_infer", "compute_output")  # Triton's names: parse, wait, run, encode
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_SAMPLES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384)
# A model's live state is the same in every worker, so it is read, not added up. Each is named after its field.
_LIVE_GAUGES = {
    "snapshot": "The number of the snapshot being served.",
    "revision": "The revision being served.",
    "oldest_revision": "The oldest revision that a roll-back can reach.",
    "log_bytes": "The size of the update log.",
    "update_age_seconds": "Time since the last update.",
    "stream_position": "The last entry of its stream that a replica has applied.",
    "stream_lag": "Entries that a replica has yet to apply.",
    "stream_stale": "1 while a replica cannot read or apply its next entry.",
}
_LIVE_COUNTERS = {
    "updates": "Updates applied.",
    "updated_rows": "Rows written by updates.",
    "skipped_rows": "Updated rows that were left out because they are pruned.",
    "refreshes": "Snapshots swapped in.",
    "failed_refreshes": "Refreshes that failed and changed nothing.",
    "compactions": "Compactions of the update log.",
}
_CACHE_COUNTERS = {
    "hits": "Rows of an SSD table that were found in its cache.",
    "misses": "Rows of an SSD table that were not.",
    "evictions": "Rows dropped from an SSD table's cache.",
    "bytes_read": "Bytes read for an SSD table.",
}
_counted_cache_events = per_model(lambda _: dict[tuple[str, str], int]())  # by table and event


class _LiveState(Collector):
    def __init__(self, models: Mapping[str, LiveModel]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        states = {name: _fields(live.status()) for name, live in self._models.items()}
        for field, meaning in (_LIVE_GAUGES | _LIVE_COUNTERS).items():
            kind = CounterMetricFamily if field in _LIVE_COUNTERS else GaugeMetricFamily
            family = kind(f"cpu_tbe_{field}", meaning, labels=["model"])
            for name, state in states.items():
                if field in state:
                    family.add_metric([name], state[field])
            yield family


def _fields(status: Status) -> dict[str, Any]:
    fields = asdict(status)
    if status.last_update_time is not None:
        fields["update_age_seconds"] = max(0.0, time.time() - status.last_update_time)
    stream = asdict(status.stream) if status.stream else {}
    return fields | {f"stream_{name}": value for name, value in stream.items()}


class Metrics:
    def __init__(self, models: Mapping[str, LiveModel]) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(_LiveState(models))
        registry = None if FOLDER_VARIABLE in os.environ else self.registry  # None: they are collected from the files
        if registry is None:
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
        options: dict[str, Any] = {"namespace": "cpu_tbe", "registry": registry}

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, ["model", *labels], **options)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(name, meaning, ["model", *labels], buckets=buckets, **options)

        latency = histogram("request_seconds", "From a request's headers to its reply.", _SECONDS, "route", "status")
        self.latency = cache(latency.labels)
        self.errors = cache(counter("errors", "Refused requests.", "route", "code").labels)
        self.batch_size = histogram("batch_size", "Samples in each answered request.", _SAMPLES)
        self.merged_size = histogram("merged_batch_size", "Samples in each call into the kernels.", _SAMPLES)
        self.stages = counter("stage_seconds", "Time that answered requests spent in each stage.", "stage")
        self.unknown_values = counter("skipped_ids", "Raw values outside a vocabulary that took its `unknown` rule.")
        self.ssd = {name: counter(f"ssd_{name}", meaning, "table") for name, meaning in _CACHE_COUNTERS.items()}
        name, meaning = "last_inference_timestamp_seconds", "When a request for scores or embeddings was last answered."
        self.last_inference = prometheus.Gauge(name, meaning, ["model"], multiprocess_mode="max", **options)


class ModelMetrics:
    """One model's series, looked up once."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._name, self._ssd = name, metrics.ssd
        self.count_run = metrics.merged_size.labels(name).observe
        self.count_unknown_values = metrics.unknown_values.labels(name).inc
        self._batch_size = metrics.batch_size.labels(name).observe
        self._parse, self._wait, self._run, self._encode = (metrics.stages.labels(name, stage).inc for stage in STAGES)
        self._last_inference = metrics.last_inference.labels(name).set

    def count_inference(self, samples: int, parsing: float, waiting: float, running: float, encoding: float) -> None:
        self._batch_size(samples)
        self._last_inference(time.time())
        self._parse(parsing)
        self._wait(waiting)
        self._run(running)
        self._encode(encoding)

    def count_ssd_caches(self, model: Model) -> None:
        """Add what is new in a model's totals, which start from 0 at each refresh."""
        counted = _counted_cache_events(model)
        for table, totals in model.tbe.cache_stats().items():
            for event, counter in self._ssd.items():
                if (new := totals[event] - counted.get((table, event), 0)) > 0:
                    counted[table, event] = totals[event]
                    counter.labels(self._name, table).inc(new)
