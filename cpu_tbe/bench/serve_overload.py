"""Half load, ten times the load that a server can take, and at once half load again, all on one schedule."""

import asyncio
from typing import Any

import numpy as np
import uvloop

from cpu_tbe.bench.dlrm import SHAPES
from cpu_tbe.bench.memory import resident_megabytes
from cpu_tbe.bench.serve_load import (
    READY,
    Request,
    json_request,
    open_loop,
    p99_ms,
    wrk,
)
from cpu_tbe.bench.serve_stress import NAME
from cpu_tbe_server.service.settings import Limits

_MOST_PER_SECOND = 200  # a request must be so dear that one core can send ten times too many
_HEALTH_CHECKS_PER_SECOND = 20


def _ranking(candidates: int, rng: np.random.Generator) -> list[Request]:
    inputs = SHAPES["small"].inputs()
    context = dict.fromkeys(inputs.dense_columns, 1) | dict.fromkeys(list(inputs.features)[1:], "68fd1e64")
    instances = [{"C1": f"{id:x}"} for id in rng.integers(256, size=candidates)]
    return [json_request(f"/v1/models/{NAME}:predict", {"instances": instances, "context": context})]


def measure_overload(port: int, pid: int, connections: int, seconds: float, rng: np.random.Generator) -> dict[str, Any]:
    candidates = 2000
    _ranking(candidates, rng)[0].send(port).raise_for_status()  # compiles for its context
    while (capacity := wrk(port, requests := _ranking(candidates, rng), connections, 2).per_second) > _MOST_PER_SECOND:
        candidates = candidates * 3 // 2

    async def phases() -> dict[str, Any]:
        before = await open_loop(port, requests, capacity / 2, seconds / 2)
        memory = [resident_megabytes(pid)]
        schedule = asyncio.gather(
            open_loop(port, requests, 10 * capacity, seconds),
            open_loop(port, [READY], _HEALTH_CHECKS_PER_SECOND, seconds),
            open_loop(port, requests, capacity / 2, 1 + seconds / 2, delay=seconds),
        )
        for _ in range(2):
            await asyncio.sleep(seconds / 2)
            memory.append(resident_megabytes(pid))
        during, health, after = await schedule
        normal, accepted, later = p99_ms(before), p99_ms(during), p99_ms(after, 1)
        slow = [outcome.due for outcome in after if outcome.status != 200 or outcome.latency > (normal or 0) / 500]
        return {
            "capacity, requests/s": capacity,
            "p99 ms before, at half load": normal,
            "offered, requests/s": len(during) / seconds,
            "p99 ms by which the sender was late": float(np.percentile([o.lateness for o in during], 99)) * 1e3,
            "accepted, requests/s": sum(outcome.status == 200 for outcome in during) / seconds,
            "accepted p99 ms": accepted,
            "accepted p99 over --max-wait": accepted and accepted / 1e3 / Limits.max_wait,
            "replies other than 200 and 503": sum(o.status not in (200, 503) for o in (*before, *during, *after)),
            "health p99 ms": p99_ms(health),
            "failed health checks": sum(outcome.status != 200 for outcome in health),
            "resident MB before, halfway, at the end": ", ".join(f"{value:.0f}" for value in memory),
            "refused afterwards, at half load": sum(outcome.status != 200 for outcome in after),
            "seconds afterwards until the last request over twice normal": max(slow, default=0.0),
            "p99 from a second afterwards, over normal": later and normal and later / normal,
        }

    return {f"overload ({candidates:,} candidates a request), {key}": v for key, v in uvloop.run(phases()).items()}
