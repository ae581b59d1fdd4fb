"""The path of every request for scores or embeddings: small ones on the event loop, large ones off it."""

from collections.abc import Callable
from time import perf_counter

from cpu_tbe.model.model import Model
from cpu_tbe_server.calls import Call
from cpu_tbe_server.errors import NoSuchVersion, TooLarge
from cpu_tbe_server.merging import Query, compute
from cpu_tbe_server.replies import BYTES_PER_JSON_FLOAT, Reply
from cpu_tbe_server.signature import Signature, signature_of

# A hand-over to a thread costs about 0.1 ms, so each step stays on the loop up to about ten times that.
_INLINE_BYTES = 128 * 1024
_INLINE_NANOSECONDS = 1_000_000
_NANOSECONDS_PER_REQUEST, _NANOSECONDS_PER_BYTE, _NANOSECONDS_PER_JSON_FLOAT = 50_000, 20, 80

Parser = Callable[[Call, Model, Signature, int], Query]  # the last is the snapshot's number


def serving(call: Call) -> tuple[Model, int]:
    """The model and its snapshot's number, which must be the version that the path names, if it names one."""
    model, snapshot = call.hosted.live.current()
    if call.version is not None and call.version != str(snapshot):
        raise NoSuchVersion(f"model {call.hosted.name!r} is serving version {snapshot}, not {call.version[:40]!r}")
    return model, snapshot


async def answer(call: Call, parse: Parser) -> Reply:
    arrived, metrics, pacer = perf_counter(), call.hosted.metrics, call.service.pacer
    if is_small := len(call.body) <= _INLINE_BYTES:
        await pacer.wait_for(_NANOSECONDS_PER_REQUEST + _NANOSECONDS_PER_BYTE * len(call.body))
    started, (model, snapshot) = perf_counter(), serving(call)
    signature = signature_of(model)
    if is_small:
        query = parse(call, model, signature, snapshot)
    else:
        query = await call.lane.in_thread(parse, call, model, signature, snapshot)
    parsed, batch = perf_counter(), query.batch
    if batch.unknown_values:
        metrics.count_skipped(batch.unknown_values)

    reply_bytes = BYTES_PER_JSON_FLOAT * query.json_floats + 4 * query.binary_floats
    if reply_bytes > (limit := call.limits.max_reply_bytes):
        raise TooLarge.beyond(f"the reply could take {reply_bytes:,} bytes", limit, "max-reply-bytes")
    call.hold(reply_bytes + batch.ids.nbytes + batch.offsets.nbytes + batch.weights.nbytes + batch.dense.nbytes)

    cost = signature.nanoseconds(batch) + _NANOSECONDS_PER_JSON_FLOAT * query.json_floats
    is_quick, waits = cost <= _INLINE_NANOSECONDS, model.tbe.plan.waits
    if is_quick and not waits:
        pacer.charge(cost)
        result = await call.hosted.merger.submit(query)
        computed, seconds = perf_counter(), result.seconds
        reply = query.reply(result)
    else:
        threads = call.service.while_waiting if is_quick else call.lane.in_thread
        reply, computed, seconds = await threads(_alone, query)
        metrics.count_call(batch.size)
        metrics.count_cache(model.tbe.cache_stats(), signature.cache_counted)
    waited = started - arrived + max(0.0, computed - parsed - seconds)
    metrics.count_answer(batch.size, parsed - started, waited, seconds, perf_counter() - computed)
    return reply


def _alone(query: Query) -> tuple[Reply, float, float]:
    result = compute(query, query.batch)
    computed = perf_counter()
    return query.reply(result), computed, result.seconds
