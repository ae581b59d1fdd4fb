"""Timing contenders fairly: in turns, on the same fresh inputs, so that a drifting machine affects all alike."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpu_tbe.system.arrays import Array

_ROUNDS = 6
_CALLS_PER_ROUND = (2, 400)  # least and most
_WARM_UP_SHARE = 4  # the first quarter of a turn refills the caches that the last contender emptied


@dataclass(frozen=True)
class Contender:
    call: Callable[..., Any]
    convert: Callable[..., Sequence[Any]] = lambda *arguments: arguments  # into the types that it takes; not timed
    callers: int = 1  # above 1, a time is the wall clock per call with this many threads calling at once

    def result(self, *arguments: object) -> Array:
        return np.asarray(self.call(*self.convert(*arguments)))


@dataclass(frozen=True)
class Timing:
    p50: float  # seconds
    p99: float


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """A full garbage collection in the measuring process takes about 0.1 s, which would be charged to the measured."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _time_each(call: Callable[..., Any], inputs: Sequence[Sequence[Any]]) -> list[float]:
    times = []
    for arguments in inputs:
        start = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - start)
    return times


def _take_turn(contender: Contender, inputs: Sequence[Sequence[Any]]) -> list[float]:
    converted = [contender.convert(*arguments) for arguments in inputs]
    warm_up = len(converted) // _WARM_UP_SHARE + 1
    if contender.callers == 1:
        return _time_each(contender.call, converted)[warm_up:]
    with ThreadPoolExecutor(contender.callers) as pool:
        shares = [converted[caller :: contender.callers] for caller in range(contender.callers)]
        times = pool.map(lambda share: _time_each(contender.call, share)[warm_up // contender.callers :], shares)
        return [seconds / contender.callers for share in times for seconds in share]


def race(
    contenders: Mapping[str, Contender], make_input: Callable[[], Sequence[Any]], seconds: float
) -> dict[str, Timing]:
    """Time each for roughly `seconds`. No contender sees an input twice."""
    calls, (least, most) = {}, _CALLS_PER_ROUND
    for name, contender in contenders.items():
        call_seconds = min(_take_turn(contender, [make_input() for _ in range(least * contender.callers)]))
        calls[name] = max(least * contender.callers, min(int(seconds / _ROUNDS / call_seconds), most))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with no_collections():
        for _ in range(_ROUNDS):
            inputs = [make_input() for _ in range(max(calls.values()))]
            for name, contender in contenders.items():
                times[name] += _take_turn(contender, inputs[: calls[name]])
    return {name: Timing(*np.percentile(times[name], [50, 99]).tolist()) for name in times}


def fastest(timings: Mapping[str, Timing], prefix: str) -> Timing | None:
    """The best of the contenders whose names start with `prefix`."""
    matching = [timing for name, timing in timings.items() if name.startswith(prefix)]
    return min(matching, key=lambda timing: timing.p50, default=None)


def versus(timings: Mapping[str, Timing], peer_name: str) -> dict[str, float]:
    """Report columns for the contender "us" and for the best of those named "peer"."""
    us = timings["us"]
    columns = {"p50 us": us.p50 * 1e6, "p99 us": us.p99 * 1e6}
    if peer := fastest(timings, "peer"):
        columns |= {f"{peer_name} p50 us": peer.p50 * 1e6, f"{peer_name} p99 us": peer.p99 * 1e6}
        columns["speedup"] = peer.p50 / us.p50
    return columns
