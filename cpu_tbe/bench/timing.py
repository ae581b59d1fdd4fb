"""Timing contenders fairly: in turns, on the same fresh inputs, so that a drifting machine affects all alike."""

import contextlib
import gc
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cpu_tbe.bench import WrongResult
from cpu_tbe.system.arrays import Array

T = TypeVar("T")
_ROUNDS = 6
_CALLS_PER_ROUND = (2, 400)  # least and most
_WARM_UP_SHARE = 4  # the first quarter of a turn refills the caches that the last contender emptied


@dataclass(frozen=True)
class Contender:
    call: Callable[..., Any]
    convert: Callable[..., Sequence[Any]] = lambda *arguments: arguments  # into the types that it takes; not timed
    callers: int = 1  # above 1, a time is the wall clock per call with this many threads calling at once
    tolerance: float | None = None  # of its answers, in place of the race's; infinite if it gives none

    def result(self, *arguments: object) -> Array:
        return np.asarray(self.call(*self.convert(*arguments)))


class Timing(NamedTuple):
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


def require_close(who: str, found: Array, expected: Array, tolerance: float) -> None:
    if found.shape != expected.shape:
        raise WrongResult(f"{who} gave shape {found.shape}, not {expected.shape}")
    if not (error := np.abs(found - expected).max(initial=0)) <= tolerance:
        raise WrongResult(f"{who} is off by {error:g}, where {tolerance:g} is allowed")


def race(
    contenders: Mapping[str, Contender],
    make_input: Callable[[], Sequence[Any]],
    seconds: float,
    answer: Callable[..., Array] | None = None,
    tolerance: float = 0,
) -> dict[str, Timing]:
    """Check each against the `answer` for one input, and time it for roughly `seconds` on inputs that are new to it."""
    sample = make_input()
    expected = answer(*sample) if answer else None
    calls, (least, most) = {}, _CALLS_PER_ROUND
    for name, contender in contenders.items():
        if expected is not None and contender.tolerance != np.inf:
            require_close(name, contender.result(*sample), expected, contender.tolerance or tolerance)
        call_seconds = min(_take_turn(contender, [make_input() for _ in range(least * contender.callers)]))
        calls[name] = max(least * contender.callers, min(int(seconds / _ROUNDS / call_seconds), most))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with no_collections():
        for _ in range(_ROUNDS):
            inputs = [make_input() for _ in range(max(calls.values()))]
            for name, contender in contenders.items():
                times[name] += _take_turn(contender, inputs[: calls[name]])
    return {name: Timing(*np.percentile(times[name], [50, 99]).tolist()) for name in times}


def in_turns(works: Mapping[T, Callable[[], Any]], rounds: int, pick: Any = np.median) -> dict[T, Any]:
    """For work that measures itself: the median over the rounds of each figure that it gives."""
    found = [[work() for work in works.values()] for _ in range(rounds)]
    return dict(zip(works, pick(found, axis=0).tolist(), strict=True))


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    return _time_each(work, [arguments])[0]


def _pin(cores: int | None) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def in_new_process(work: Callable[..., T], *arguments: object, cores: int | None = None) -> T:
    """Where peak memory is the work's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _pin, (cores,)) as pool:
        return pool.submit(work, *arguments).result()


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
