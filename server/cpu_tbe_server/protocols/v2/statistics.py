"""Triton's statistics, worked out from the metrics, which are the sum over all workers."""

from collections import defaultdict
from typing import Any

from cpu_tbe_server.protocols.v2.messages import Statistics
from cpu_tbe_server.service.metrics import TRITON_STAGES, Metrics

_INFERENCE_ROUTES = ("predict", "lookup", "infer")


def statistics(metrics: Metrics, snapshots: dict[str, int]) -> Statistics:
    """`snapshots` names the models to report, each with the number of the snapshot being served."""
    totals: dict[tuple[str, str, str], float] = defaultdict(float)
    for family in metrics.registry.collect():
        for sample in family.samples:
            labels, part = sample.labels, sample.labels.get("stage", "")
            if labels.get("route") in _INFERENCE_ROUTES:
                part = "success" if labels.get("status") == "200" else "fail"
            totals[labels["model"], sample.name.removeprefix("cpu_tbe_"), part] += sample.value

    def entry(name: str) -> dict[str, Any]:
        def total(metric: str, part: str = "", scale: float = 1) -> int:
            return round(totals[name, metric, part] * scale)

        times = {
            part: {"count": total("request_seconds_count", part), "ns": total("request_seconds_sum", part, 1e9)}
            for part in ("success", "fail")
        }
        for stage in TRITON_STAGES:
            times[stage] = {"count": total("batch_size_count"), "ns": total("stage_seconds_total", stage, 1e9)}
        return {
            "name": name,
            "version": str(snapshots[name]),
            "last_inference": total("last_inference_timestamp_seconds", scale=1e3),
            "inference_count": total("batch_size_sum"),
            "execution_count": total("merged_batch_size_count"),
            "inference_stats": times | {part: {"count": 0, "ns": 0} for part in ("cache_hit", "cache_miss")},
            "response_stats": {},
            "batch_stats": [],
            "memory_usage": [],
        }

    return Statistics([entry(name) for name in snapshots])
