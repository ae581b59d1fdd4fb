"""Profile-guided choices: watch a sample of real calls, then pick each feature's kernel and prefetch distance.

Every variant is compiled before the first call and all give the same bits, so a choice affects speed alone.
"""

import threading
from collections.abc import Sequence

import numba
import numpy as np

from cpu_tbe.codegen.intrinsics import address, load_integer
from cpu_tbe.codegen.jit import native, readonly, warm, writable
from cpu_tbe.codegen.target import current_target
from cpu_tbe.kernels.driver import (
    AHEAD,
    BAGS,
    BAGS_PER_SEGMENT,
    EXPECT_ONE_ID,
    FEATURE,
    GUARD_MISSES,
    MAX_AHEAD,
    STREAMS,
)
from cpu_tbe.kernels.resolve import ROW_BYTES, STORED_ROWS
from cpu_tbe.kernels.threads import workers_for
from cpu_tbe.system.arrays import CACHE_LINE, Array, Bytes, Ints

# A feature's profile. The first four fade with each observed call, so that changed traffic is noticed.
CALLS, ONE_ID_CALLS, SEEN_BAGS, SEEN_IDS, SAMPLED, WORKING_ROWS = range(6)
_KEPT_PER_CALL = 7 / 8
_FIRST_CALLS, _THEN_EVERY = 8, 64  # which calls are observed
_SAMPLE, _SAMPLED_PER_CALL, _SMALLEST_SAMPLE = 1024, 256, 64
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # for Fibonacci hashing
_HORIZON = 1 << 20  # the working set is the rows that this many ids touch

# Rows come from memory when all working sets together outgrow a share of a typical last-level cache,
# unless a feature's own is so small that it is read again before it can be evicted.
_SHARED_CACHE, _ALWAYS_CACHED = 8 << 20, 128 << 10
_CACHED_BYTES_AHEAD = 6144  # even a shared cache is many short rows away
_NANOSECONDS_PER_LINE = (1.5, 5.0)  # only to tell a call worth waking threads for; a factor of 2 is close enough
_NANOSECONDS_PER_OUTPUT_BYTE = 0.03


@native()
def _working_rows(sample: Ints) -> float:
    """Extrapolate by Heaps' law: distinct ids grow as ids^a, where a is the share of them seen exactly once."""
    keys, counts = np.empty(4 * _SAMPLE, np.int64), np.zeros(4 * _SAMPLE, np.int16)
    distinct = once = 0
    for key in sample:
        slot = np.int64(np.uint64(key) * _GOLDEN_RATIO >> np.uint64(32)) & len(keys) - 1
        while counts[slot] and keys[slot] != key:
            slot = slot + 1 & len(keys) - 1
        keys[slot] = key
        counts[slot] += 1
        distinct += int(counts[slot] == 1)
        once += int(counts[slot] == 1) - int(counts[slot] == 2)
    return float(distinct * (_HORIZON / len(sample)) ** (once / distinct))


@native()
def _sample(profile: Array, sample: Ints, ids: Bytes, id_bytes: int, start: int, stop: int) -> None:
    """Add to a feature's sample, and estimate its working set when the first has doubled or a later one is full."""
    for at in range(start, stop, (stop - start) // _SAMPLED_PER_CALL + 1):
        count = int(profile[SAMPLED]) + 1
        sample[(count - 1) % _SAMPLE] = load_integer(address(ids), id_bytes, at)
        profile[SAMPLED] = count
        if count % _SAMPLE == 0 or (_SMALLEST_SAMPLE <= count < _SAMPLE and count & count - 1 == 0):
            profile[WORKING_ROWS] = _working_rows(sample[: min(count, _SAMPLE)])


@native(
    writable("float64", 2),
    writable("int64", 2),
    readonly("int64", 2),
    numba.int64,
    readonly("uint8"),
    numba.int64,
    readonly("uint8"),
    numba.int64,
    hold_gil=True,
)
def _observe(
    profiles: Array, samples: Ints, segments: Ints, batch: int, ids: Bytes, id_bytes: int, offsets: Bytes, width: int
) -> None:
    first = 0
    for segment in segments:
        feature, bags = segment[FEATURE], segment[BAGS] if batch == BAGS_PER_SEGMENT else batch
        if not bags:
            continue
        # The driver accepted these offsets, but they are the caller's and may have changed since.
        stop = min(load_integer(address(offsets), width, first + bags), len(ids) // id_bytes)
        start = min(max(load_integer(address(offsets), width, first), 0), stop)
        one_each = stop - start == bags
        for bag in range(bags if one_each else 0):
            one_each &= load_integer(address(offsets), width, first + bag) == start + bag
        profile = profiles[feature]
        for column, seen in enumerate((1, int(one_each), int(bags), stop - start)):
            profile[column] = profile[column] * _KEPT_PER_CALL + seen
        _sample(profile, samples[feature], ids, id_bytes, start, stop)
        first += bags


@native(inline=True)
def _working_bytes(profiles: Array, plan: Ints, feature: int) -> float:
    return float(min(profiles[feature, WORKING_ROWS], plan[feature, STORED_ROWS]) * plan[feature, ROW_BYTES])


@native(readonly("float64", 2), writable("int64", 2), numba.int64, hold_gil=True)
def _choose(profiles: Array, plan: Ints, streaming_bytes_ahead: int) -> float:
    """Write each feature's choices into the plan, and return the expected nanoseconds for an id."""
    total = ids = nanoseconds = 0.0
    for feature in range(len(plan)):
        total += _working_bytes(profiles, plan, feature)
    for feature in range(len(plan)):
        streams = int(total > _SHARED_CACHE and _working_bytes(profiles, plan, feature) > _ALWAYS_CACHED)
        span = plan[feature, ROW_BYTES] + CACHE_LINE
        plan[feature, STREAMS] = streams
        bytes_ahead = streaming_bytes_ahead if streams else _CACHED_BYTES_AHEAD
        plan[feature, AHEAD] = min(max(bytes_ahead // span, 4), MAX_AHEAD)
        plan[feature, EXPECT_ONE_ID] = 2 * profiles[feature, ONE_ID_CALLS] > profiles[feature, CALLS]
        share = profiles[feature, SEEN_IDS] + 1e-3
        ids += share
        nanoseconds += share * _NANOSECONDS_PER_LINE[streams] * span / CACHE_LINE
    return nanoseconds / ids


class Tuner:
    """Keeps the tunable columns of one plan in step with its traffic, in a fixed amount of memory."""

    def __init__(self, plan: Ints, threads: int) -> None:
        self._plan, self._threads = plan, threads
        self._profiles = np.zeros((len(plan), WORKING_ROWS + 1))
        self._profiles[:, WORKING_ROWS] = np.inf  # until there is a sample, the whole table
        self._samples = np.empty((len(plan), _SAMPLE), np.int64)
        self._observing = threading.Lock()
        self._calls = 0
        self._last_call = (0, 0)
        self._nanoseconds_per_id = _choose(self._profiles, plan, current_target().bytes_ahead)
        warm(_observe)

    def workers(self, ids: int, output_bytes: int) -> int:
        return 1 if self._threads == 1 else workers_for(self._nanoseconds(ids, output_bytes), self._threads)

    def _nanoseconds(self, ids: int, output_bytes: int) -> float:
        return ids * self._nanoseconds_per_id + output_bytes * _NANOSECONDS_PER_OUTPUT_BYTE

    def can_skip_notice(self) -> bool:
        """Whether the next call would go unobserved. If so, it is counted."""
        if self._calls < _FIRST_CALLS or not (self._calls + 1) % _THEN_EVERY:
            return False
        self._calls += 1
        return True

    def notice(self, segments: Ints, batch: int, ids: Array, offsets: Array, output_bytes: int) -> None:
        """Take note of a call that the driver accepted."""
        self._calls += 1
        if (self._calls % _THEN_EVERY and self._calls > _FIRST_CALLS) or not self._observing.acquire(blocking=False):
            return
        try:
            raw = ids.view(np.uint8), ids.itemsize, offsets.view(np.uint8), offsets.itemsize
            _observe(self._profiles, self._samples, segments, batch, *raw)
            self._nanoseconds_per_id = _choose(self._profiles, self._plan, current_target().bytes_ahead)
            self._last_call = len(ids), output_bytes
        finally:
            self._observing.release()

    def explain(self, labels: Sequence[str]) -> str:
        workers = self.workers(*self._last_call)
        lines = [
            f"{self._calls:,} calls so far. The last one observed had {self._last_call[0]:,} ids, about "
            f"{self._nanoseconds(*self._last_call) / 1000:,.0f} microseconds of work: "
            + (f"parallel, on {workers} of {self._threads} threads." if workers > 1 else "serial.")
        ]
        for label, profile, row in zip(labels, self._profiles, self._plan, strict=True):
            lines += [label, f"  kernel: {_explain_kernel(profile, row)}", f"  rows: {_explain_rows(profile, row)}"]
        return "\n".join(lines)


def _explain_kernel(profile: Array, row: Ints) -> str:
    if not profile[CALLS]:
        return "general, as no call has been observed"
    share = f"{profile[ONE_ID_CALLS] / profile[CALLS]:.0%} of recent calls had exactly one id in every bag"
    if row[EXPECT_ONE_ID]:
        return f"one-id, as {share}; its guard has fallen back to the general kernel {row[GUARD_MISSES]:,} times"
    return f"general, as bags average {profile[SEEN_IDS] / profile[SEEN_BAGS]:.1f} ids and {share}"


def _explain_rows(profile: Array, row: Ints) -> str:
    size = min(profile[WORKING_ROWS], row[STORED_ROWS]) * row[ROW_BYTES]
    source = "taken as the whole table" if np.isinf(profile[WORKING_ROWS]) else "estimated"
    choice, where = ("streaming", "competes for the cache") if row[STREAMS] else ("cached", "stays in cache")
    return f"{choice}, prefetched {row[AHEAD]} ahead, as the working set ({source}: {size / 1024:,.0f} KiB) {where}"
