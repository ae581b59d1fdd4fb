"""Prometheus metrics. Each worker counts in memory that all share, and the one that answers a scrape adds them up."""

import contextlib
import itertools
import math
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import prometheus_client as prometheus
from msgspec.structs import asdict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from cpu_tbe.errors import Error
from cpu_tbe.live.interface import LiveModel, Status
from cpu_tbe.live.recommender import LiveRecommender, RecommenderStatus
from cpu_tbe.model.model import Model
from cpu_tbe.system.stages import PARSING, STAGES
from cpu_tbe_server.service.counts import Key, Row
from cpu_tbe_server.service.peers import Peers
from cpu_tbe_server.service.per_model import per_model

TRITON_STAGES = ("compute_input", "queue", "compute_infer", "compute_output")  # parse, wait, run, encode
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_SAMPLES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384)
# A model's live state is the same in every worker, so it is read, not added up. Each is named after its field.
_LIVE_GAUGES = {
    "snapshot": "The number of the snapshot being served.",
    "canary_snapshot": "The number of the canary's snapshot, until it is promoted or dropped.",
    "revision": "The revision being served.",
    "oldest_revision": "The oldest revision that a roll-back can reach.",
    "log_bytes": "The size of the update log.",
    "update_age_seconds": "Time since the last update.",
    "stale_vectors": "A recommender's vectors that may be behind their model, or a model's stale tables of vectors.",
    "items": "Items in a recommender's catalogue.",
    "items_without_vectors": "Those that its retriever can no longer read.",
    "stream_position": "The last entry of its stream that a replica has applied.",
    "stream_lag": "Entries that a replica has yet to apply.",
    "stream_stale": "1 while a replica cannot read or apply its next entry.",
}
_LIVE_COUNTERS = {
    "updates": "Updates applied.",
    "updated_rows": "Rows written by updates.",
    "updated_items": "Items that updates added to a catalogue or changed.",
    "skipped_rows": "Updated rows that were left out because they are pruned.",
    "inserted_keys": "Keys that updates added to keyed tables.",
    "deleted_keys": "Keys that updates deleted.",
    "evicted_keys": "Keys that were evicted to make room for new ones.",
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
# What workers count: each name's meaning, and its labels after `model`.
_LAST_INFERENCE = "last_inference_timestamp_seconds"  # the one gauge
_COUNTED = {
    "request_seconds": ("From a request's headers to its reply.", "route", "status"),
    "canary_request_seconds": ("Those of request_seconds that reached a canary.", "route", "status"),
    "request_stage_seconds": ("Time in each stage that an answered request went through.", "route", "stage"),
    "errors": ("Refused requests.", "route", "code"),
    "batch_size": ("Samples in each answered request.",),
    "merged_batch_size": ("Samples in each call into the kernels.",),
    "stage_seconds": ("Time that reads of a model spent in each of Triton's stages.", "stage"),
    "skipped_ids": ("Values outside a vocabulary or keyed table that took its `unknown` rule.",),
    **{f"ssd_{event}": (meaning, "table") for event, meaning in _CACHE_COUNTERS.items()},
    _LAST_INFERENCE: ("When a request for scores or embeddings was last answered.",),
}
# A histogram's row holds a count for each bucket and one for the rest, and then the sum.
_BUCKETS: dict[str, tuple[float, ...]] = {
    "request_seconds": _SECONDS,
    "canary_request_seconds": _SECONDS,
    "request_stage_seconds": (0.00001, 0.000025, 0.00005, *_SECONDS),
    "batch_size": _SAMPLES,
    "merged_batch_size": _SAMPLES,
}
_counted_cache_events = per_model(lambda _: dict[tuple[str, str], int]())  # by table and event


class _LiveState(Collector):
    def __init__(self, models: Mapping[str, LiveModel], recommenders: Mapping[str, LiveRecommender]) -> None:
        self._models, self._recommenders = models, recommenders

    def collect(self) -> Iterator[Metric]:
        states = {}
        for name, live in self._models.items():
            with contextlib.suppress(Error):  # the supervisor is stopped, and the workers' counts matter all the more
                states[name] = _fields(live.status()) | {"stale_vectors": len(live.current().model.vectors.stale)}
        for name, recommender in self._recommenders.items():
            with contextlib.suppress(Error):
                states[name] = _fields(recommender.status())
        for field, meaning in (_LIVE_GAUGES | _LIVE_COUNTERS).items():
            kind = CounterMetricFamily if field in _LIVE_COUNTERS else GaugeMetricFamily
            family = kind(f"cpu_tbe_{field}", meaning, labels=["model"])
            for name, state in states.items():
                if field in state:
                    family.add_metric([name], state[field])
            yield family


def _fields(status: Status | RecommenderStatus) -> dict[str, Any]:
    fields = asdict(status)
    if isinstance(status, Status) and status.last_update_time is not None:
        fields["update_age_seconds"] = max(0.0, time.time() - status.last_update_time)
    if isinstance(status, Status) and status.canary:
        fields["canary_snapshot"] = status.canary.snapshot
    stream = asdict(status.stream) if status.stream else {}
    return fields | {f"stream_{name}": value for name, value in stream.items()}


class _Counted(Collector):
    def __init__(self, peers: Peers) -> None:
        self._counts = peers.counts

    def collect(self) -> Iterator[Metric]:
        found: dict[str, dict[Key, list[list[float]]]] = {name: {} for name in _COUNTED}
        for counts in self._counts:
            for key, row in counts.rows():
                found[key[0]].setdefault(key[1:], []).append(list(row))
        for name, (meaning, *labels) in _COUNTED.items():
            is_gauge, bounds = name == _LAST_INFERENCE, _BUCKETS.get(name)
            kind = HistogramMetricFamily if bounds else GaugeMetricFamily if is_gauge else CounterMetricFamily
            family: Any = kind(f"cpu_tbe_{name}", meaning, labels=["model", *labels])
            for values, rows in found[name].items():
                *buckets, total = (max(column) if is_gauge else sum(column) for column in zip(*rows, strict=True))
                if bounds:
                    edges = map(floatToGoString, (*bounds, math.inf))
                    family.add_metric(values, list(zip(edges, itertools.accumulate(buckets), strict=True)), total)
                else:
                    family.add_metric(values, total)
            yield family


class Metrics:
    """Only the event loop counts, so nothing is locked. Any thread may collect."""

    def __init__(
        self, models: Mapping[str, LiveModel], recommenders: Mapping[str, LiveRecommender], peers: Peers
    ) -> None:
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(_LiveState(models, recommenders))
        self.registry.register(_Counted(peers))
        self._counts, self.histogram = peers.counts[peers.number], cache(self._histogram)
        self._stages = cache(lambda *labels: [self.histogram("request_stage_seconds", *labels, s) for s in STAGES])

    def counter(self, name: str, *labels: str) -> Row:
        """Its one number, to be changed in place."""
        return self._counts.row((name, *labels), 1)

    def _histogram(self, name: str, *labels: object) -> Callable[[float], None]:
        """The function that takes an observation."""
        bounds = _BUCKETS[name]
        row = self._counts.row((name, *map(str, labels)), len(bounds) + 2)

        def observe(value: float) -> None:
            row[bisect_left(bounds, value)] += 1
            row[-1] += value

        return observe

    def count_request(
        self, model: str, route: str, status: int, error_code: str | None, seconds: float, stages: Sequence[float]
    ) -> None:
        self.histogram("request_seconds", model, route, status)(seconds)
        if error_code:
            self.counter("errors", model, route, error_code)[0] += 1
        elif stages[PARSING]:
            for observe, spent in zip(self._stages(model, route), stages, strict=False):
                if spent:
                    observe(spent)


class ModelMetrics:
    """One model's series, looked up once."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._name, self._metrics = name, metrics
        self.count_run = metrics.histogram("merged_batch_size", name)
        self._unknown_values = metrics.counter("skipped_ids", name)
        self._batch_size = metrics.histogram("batch_size", name)
        self._stages = [metrics.counter("stage_seconds", name, stage) for stage in TRITON_STAGES]
        self._last_inference = metrics.counter(_LAST_INFERENCE, name)

    def count_canary_request(self, route: str, status: int, seconds: float) -> None:
        self._metrics.histogram("canary_request_seconds", self._name, route, status)(seconds)

    def count_unknown_values(self, count: int) -> None:
        self._unknown_values[0] += count

    def count_inference(self, samples: int, stages: Sequence[float]) -> None:
        self._batch_size(samples)
        self._last_inference[0] = time.time()
        (parse, wait, run, encode), (waiting, parsing, lookup, head, search, reply, _) = self._stages, stages
        parse[0] += parsing
        wait[0] += waiting
        run[0] += lookup + head + search
        encode[0] += reply

    def count_ssd_caches(self, model: Model) -> None:
        """Add what is new in a model's totals, which start from 0 at each refresh."""
        counted = _counted_cache_events(model)
        for table, totals in model.tbe.cache_stats().items():
            for event in _CACHE_COUNTERS:
                if (new := totals[event] - counted.get((table, event), 0)) > 0:
                    counted[table, event] = totals[event]
                    self._metrics.counter(f"ssd_{event}", self._name, table)[0] += new
