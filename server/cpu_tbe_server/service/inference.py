"""The steps of a request for outputs or embeddings: parse, run, reply. Quick ones run on the event loop."""

import math
from collections.abc import Callable
from typing import Any, Self, cast

from cpu_tbe.live.positions import stream_fields
from cpu_tbe.model.model import Result
from cpu_tbe.system.stages import HEAD, LOOKUP, PARSING, REPLY, WAITING
from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.service.query import BYTES_PER_JSON_FLOAT, Query
from cpu_tbe_server.service.request import LARGE, MEDIUM, Arguments, Request, T
from cpu_tbe_server.service.steps import Steps, finish

# A hand-over to a thread costs about 0.1 ms, so a step is quick up to about ten times that.
_QUICK_NANOSECONDS = 1_000_000
_LARGE_NANOSECONDS = 50_000_000  # a longer run would keep a thread from ordinary requests
_NANOSECONDS_PER_REQUEST, _NANOSECONDS_PER_BYTE, _NANOSECONDS_PER_JSON_FLOAT = 50_000, 20, 80
_QUICK_PARSING_NANOSECONDS = 128 * 1024 * _NANOSECONDS_PER_BYTE
_DECODED_BYTES_PER_BYTE = 25  # at most, for JSON


def grow_for(request: Request, nanoseconds: float) -> None:
    """Move it to the lane for work of this length."""
    if nanoseconds > _QUICK_NANOSECONDS:
        request.grow_to(LARGE if nanoseconds > _LARGE_NANOSECONDS else MEDIUM)


class Inference:
    """Get one from `start`, and await each step once, in order. All of them use `model`, whatever a refresh does."""

    def __init__(self, request: Request, budgeted: int | None) -> None:
        self._request, self._clock, self._parses_on_loop = request, request.clock, budgeted is not None
        self._budgeted = budgeted or 0  # the nanoseconds of parsing that the loop's budget has already counted
        self.model, self.snapshot = request.current()
        self._clock.mark(PARSING)

    @classmethod
    async def start(cls, request: Request, nanoseconds_per_byte: int = _NANOSECONDS_PER_BYTE) -> Self:
        if (cost := nanoseconds_per_byte * len(request.body)) > _QUICK_PARSING_NANOSECONDS:
            return cls(request, None)
        await request.wait_for_loop(_NANOSECONDS_PER_REQUEST + cost)
        return cls(request, cost)

    async def parse(self, parser: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return parser(*arguments) if self._parses_on_loop else await self._request.in_thread(parser, *arguments)

    async def parse_in_steps(self, steps: Steps[T]) -> T:
        """Steps run on the event loop while they are quick. The rest run as one, so little that is decoded waits."""
        request, spent = self._request, 0.0
        if self._parses_on_loop:
            try:
                while spent + (cost := next(steps)) <= _QUICK_PARSING_NANOSECONDS:
                    spent += cost
            except StopIteration as done:
                return cast(T, done.value)
            finally:
                request.spend_on_loop(max(0.0, spent - self._budgeted))
            request.reserve(_DECODED_BYTES_PER_BYTE * len(request.body))
        return await request.in_thread(finish, steps)

    async def run(self, query: Query) -> Result:
        request, metrics, batch, clock = self._request, self._request.served.metrics, query.batch, self._clock
        request.samples, request.ids = batch.size, len(batch.ids)
        if batch.unknown_values:
            metrics.count_unknown_values(batch.unknown_values)
        encoding_cost = self._prepare_reply(query)
        clock.mark(WAITING)
        if query.nanoseconds == math.inf:
            with request.lane.queue.moved_to(request.service.compiler_queue):
                await request.service.compiler.run(clock.started, query.prepare)
        cost = query.nanoseconds
        on_loop = cost <= _QUICK_NANOSECONDS and not query.waits
        request.spend_on_loop(encoding_cost + (cost if on_loop else 0))
        if on_loop:
            result, merged = await request.served.merger.submit(query)
            clock.move(merged.seconds[LOOKUP], LOOKUP)
            clock.move(merged.seconds[HEAD], HEAD)
        else:
            grow_for(request, cost)
            threads = request.service.io_threads if cost <= _QUICK_NANOSECONDS else request.lane.threads
            result = await request.run_in(threads, query.run)
            metrics.count_run(batch.size)
            metrics.count_ssd_caches(self.model)
        if result.unknown_keys:
            metrics.count_unknown_values(result.unknown_keys)
        return result

    async def reply(self, encoder: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        request = self._request
        self._clock.mark(REPLY)
        reply = encoder(*arguments) if self._encoding_is_quick else await request.in_thread(encoder, *arguments)
        self._clock.mark(WAITING)
        request.served.metrics.count_inference(request.samples, self._clock.seconds)
        return reply

    def revision_fields(self, result: Result) -> dict[str, Any]:
        """For a reply: `revision`, and from a replica `position` and `stale`."""
        return {"revision": result.revision, **stream_fields(self.model, result.revision)}

    def _prepare_reply(self, query: Query) -> int:
        """Refuse a reply that is too large, or reserve its memory. Returns the nanoseconds it takes on the loop."""
        request, batch = self._request, query.batch
        size = BYTES_PER_JSON_FLOAT * query.json_floats + 4 * query.binary_floats
        if size > (limit := request.limits.max_reply_bytes):
            raise TooLarge.beyond(f"the reply could take {size:,} bytes", limit, "max-reply-bytes")
        request.reserve(size + batch.ids.nbytes + batch.offsets.nbytes + batch.weights.nbytes + batch.dense.nbytes)
        cost = _NANOSECONDS_PER_JSON_FLOAT * query.json_floats + query.binary_floats  # a copy takes about 1 ns
        self._encoding_is_quick = cost <= _QUICK_NANOSECONDS
        return cost if self._encoding_is_quick else 0
