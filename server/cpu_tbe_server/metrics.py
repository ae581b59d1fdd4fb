"""Prometheus metrics. Workers count into files of their own, which whoever answers a scrape adds up."""

import os
import time
from collections.abc import Iterator, Mapping
from functools import cache

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from cpu_tbe.live.interface import LiveModel

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # the library reads it on import, so it is set before workers start
STAGES = ("compute_input", "queue", "compute_infer", "compute_output")
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_SAMPLES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384)
# A model's live state is the same in every worker, so it is read, not added up. Each is named after its field.
_GAUGES = {
    "snapshot": "The number of the snapshot being served.",
    "revision": "The revision being served.",
    "oldest_revision": "The oldest revision that a roll-back can reach.",
    "log_bytes": "The size of the update log.",
}
_COUNTERS = {
    "updates": "Updates applied.",
    "updated_rows": "Rows written by updates.",
    "skipped_rows": "Updated rows that were left out because they are pruned.",
    "refreshes": "Snapshots swapped in.",
    "failed_refreshes": "Refreshes that failed and changed nothing.",
    "compactions": "Compactions of the update log.",
}
_STREAM_GAUGES = {
    "position": "The last entry of its stream that a replica has applied.",
    "lag": "Entries that a replica has yet to apply.",
    "stale": "1 while a replica cannot read or apply its next entry.",
}
_CACHE_COUNTERS = {
    "hits": "Rows of an SSD table that were found in its cache.",
    "misses": "Rows of an SSD table that were not.",
    "evictions": "Rows dropped from an SSD table's cache.",
    "bytes_read": "Bytes read for an SSD table.",
}


class _LiveState(Collector):
    def __init__(self, models: Mapping[str, LiveModel]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        statuses = {name: live.status() for name, live in self._models.items()}
        for kind, listed in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, meaning in listed.items():
                family = kind(f"cpu_tbe_{field}", meaning, labels=["model"])
                for name, status in statuses.items():
                    family.add_metric([name], getattr(status, field))
                yield family
        age = GaugeMetricFamily("cpu_tbe_update_age_seconds", "Time since the last update.", labels=["model"])
        for name, status in statuses.items():
            if status.last_update_time is not None:
                age.add_metric([name], max(0.0, time.time() - status.last_update_time))
        yield age
        for field, meaning in _STREAM_GAUGES.items():
            gauge = GaugeMetricFamily(f"cpu_tbe_stream_{field}", meaning, labels=["model"])
            for name, status in statuses.items():
                if status.stream:
                    gauge.add_metric([name], getattr(status.stream, field))
            yield gauge


class Metrics:
    def __init__(self, models: Mapping[str, LiveModel]) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(_LiveState(models))
        own: prometheus.CollectorRegistry | None = self.registry
        if FOLDER_VARIABLE in os.environ:
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
            own = None

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"cpu_tbe_{name}", meaning, ["model", *labels], registry=own)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"cpu_tbe_{name}", meaning, ["model", *labels], registry=own, buckets=buckets)

        latency = histogram("request_seconds", "From a request's headers to its reply.", _SECONDS, "route", "status")
        self.latency = cache(latency.labels)
        self.errors = cache(counter("errors", "Refused requests.", "route", "code").labels)
        self.batch_size = histogram("batch_size", "Samples in each answered request.", _SAMPLES)
        self.merged_size = histogram("merged_batch_size", "Samples in each call into the kernels.", _SAMPLES)
        self.stages = counter("stage_seconds", "Time that answered requests spent in each stage.", "stage")
        self.skipped_ids = counter("skipped_ids", "Raw values outside a vocabulary that took its `unknown` rule.")
        self.ssd = {name: counter(f"ssd_{name}", meaning, "table") for name, meaning in _CACHE_COUNTERS.items()}
        self.last_inference = prometheus.Gauge(
            "cpu_tbe_last_inference_timestamp_seconds",
            "When a request for scores or embeddings was last answered.",
            ["model"],
            registry=own,
            multiprocess_mode="max",
        )


class ModelMetrics:
    """One model's series, looked up once."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._name, self._ssd = name, metrics.ssd
        self.count_call = metrics.merged_size.labels(name).observe
        self.count_skipped = metrics.skipped_ids.labels(name).inc
        self._batch_size = metrics.batch_size.labels(name).observe
        self._stages = [metrics.stages.labels(name, stage).inc for stage in STAGES]
        self._last_inference = metrics.last_inference.labels(name).set

    def count_answer(self, samples: int, *stage_seconds: float) -> None:
        self._batch_size(samples)
        self._last_inference(time.time())
        for add, seconds in zip(self._stages, stage_seconds, strict=True):
            add(seconds)

    def count_cache(self, totals: Mapping[str, Mapping[str, int]], counted: dict[tuple[str, str], int]) -> None:
        """Add what is new in one snapshot's totals, which start from 0 at each refresh."""
        for table, own in totals.items():
            for event, counter in self._ssd.items():
                if (new := own[event] - counted.get((table, event), 0)) > 0:
                    counted[table, event] = own[event]
                    counter.labels(self._name, table).inc(new)
