"""The routes under /v1: raw values in, and everything that changes a model."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec.json import Decoder

from cpu_tbe.embedding.change import Change
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.live.interface import Exported, Refreshed, RolledBack, Updated
from cpu_tbe.live.positions import stream_fields
from cpu_tbe.model.batch import Batch
from cpu_tbe.model.model import SCORE, Model
from cpu_tbe_server import examples
from cpu_tbe_server import v1_messages as m
from cpu_tbe_server.bodies import decode_json
from cpu_tbe_server.calls import Call, Needs, Route
from cpu_tbe_server.inference import answer
from cpu_tbe_server.layout import check_size
from cpu_tbe_server.merging import Query, Result
from cpu_tbe_server.replies import Reply, json_floats, json_reply
from cpu_tbe_server.signature import Signature

Message = TypeVar("Message")

_INSTANCES, _ROWS, _UPDATE = Decoder(m.Instances), Decoder(m.RowsRequest), Decoder(m.UpdateRequest)
_REFRESH, _ROLLBACK, _EXPORT = Decoder(m.RefreshRequest), Decoder(m.RollbackRequest), Decoder(m.Write)


async def list_models(call: Call) -> Reply:
    """The names of the models."""
    return json_reply(m.ModelNames(list(call.service.models)))


async def describe(call: Call) -> Reply:
    """Tables, features and live state."""
    while True:
        model, snapshot = call.hosted.live.current()
        status = await asyncio.to_thread(call.hosted.live.status)
        if status.snapshot == snapshot:
            break
        await asyncio.sleep(0.01)  # a refresh is taking over
    inputs, head, tables = model.definition.inputs, model.definition.head, model.tbe.tables
    why_not = call.service.access.why_no_writes or status.why_not_writable
    info = m.ModelInfo(
        name=call.hosted.name,
        snapshot=snapshot,
        revision=status.revision,
        oldest_revision=status.oldest_revision,
        snapshots=status.snapshots,
        pinned=status.pinned,
        digest=status.digest,
        writable=why_not is None,
        why_not_writable=why_not,
        refresh_error=status.refresh_error,
        log_bytes=status.log_bytes,
        last_update_time=status.last_update_time,
        stream=status.stream,
        head=head.kind if head else None,
        dense_columns=inputs.dense_columns,
        id_rules=model.id_rules.describe_all(),
        tables={name: m.TableInfo(t.format, t.rows, t.stored_rows, t.dim, t.nbytes) for name, t in tables.items()},
        features={
            name: m.FeatureInfo(f.table, f.column or name, f.ids, f.pooling, tables[f.table].dim, f.optional, f.weights)
            for name, f in inputs.features.items()
        },
    )
    return json_reply(info)


def _batch(call: Call, transform: Callable[[Any, Any], Batch]) -> Batch:
    request = decode_json(call.body, _INSTANCES, call.limits)
    check_size(len(request.instances), 0, call.limits)
    batch = transform(request.instances, request.context)
    check_size(batch.size, len(batch.ids), call.limits)
    return batch


def parse_predict(call: Call, model: Model, _signature: Signature, snapshot: int) -> Query:
    batch = _batch(call, partial(model.encode, outputs=[SCORE]))

    def reply(result: Result) -> Reply:
        return json_reply(
            m.Predictions(
                json_floats(result.scores), snapshot, result.revision, **stream_fields(model, result.revision)
            )
        )

    return Query(model, batch, True, False, batch.size, 0, reply)


def parse_lookup(call: Call, model: Model, signature: Signature, snapshot: int) -> Query:
    batch = _batch(call, model.encode)

    def reply(result: Result) -> Reply:
        embeddings = {name: json_floats(rows) for name, rows in result.embeddings.items()}
        return json_reply(m.Embeddings(embeddings, snapshot, result.revision, **stream_fields(model, result.revision)))

    return Query(model, batch, False, True, batch.size * sum(signature.dims[n] for n in batch.features), 0, reply)


async def predict(call: Call) -> Reply:
    """One score for each instance. `context` holds the columns that all instances share."""
    return await answer(call, parse_predict)


async def lookup(call: Call) -> Reply:
    """Pooled embeddings of the features whose columns are given."""
    return await answer(call, parse_lookup)


async def rows(call: Call) -> Reply:
    """The row numbers, for an update, of a feature's raw ids."""

    def translate() -> Reply:
        request = decode_json(call.body, _ROWS, call.limits)
        check_size(0, len(request.values), call.limits)
        model, snapshot = call.hosted.live.current()
        found = model.rows_for(request.feature, request.values).tolist()
        return json_reply(
            m.Rows(model.definition.inputs.features[request.feature].table, found, snapshot, model.revision)
        )

    return await call.lane.in_thread(translate)


def _query_options(query: bytes) -> dict[str, Any]:
    try:
        pairs = parse_qsl(query.decode(), keep_blank_values=True, errors="strict")
        given = dict(pairs)
        if len(given) < len(pairs):
            raise ValueError("a parameter is given twice")
        for name in given.keys() & {"sequence", "if_revision"}:
            if not (given[name].isascii() and given[name].isdigit()):
                raise ValueError(f"{name} must be a whole number, not {shown(given[name])}")
        typed = {name: int(text) if name in ("sequence", "if_revision") else text for name, text in given.items()}
        msgspec.convert(typed, m.UpdateOptions)
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidInput(f"in the query: {error}") from None
    return typed


def parse_update(call: Call) -> tuple[Any, dict[str, Any]]:
    """The change, and its producer, sequence and if_revision."""
    options = _query_options(call.query)
    # A delta starts with a 64-bit length, and JSON has no zero byte, so no Content-Type can mislead.
    if b"\0" in bytes(call.body[:8]):
        return call.body, options
    request = decode_json(call.body, _UPDATE, call.limits)
    for name in m.UpdateOptions.__struct_fields__:
        if (value := getattr(request, name)) is not None and options.setdefault(name, value) != value:
            raise InvalidInput(f"{name} has one value in the query and another in the body")
    change = Change.of({name: (table.ids, table.rows) for name, table in request.tables.items()})
    return change.under({name: table.id_rule for name, table in request.tables.items()}), options


async def update(call: Call) -> Reply:
    """Overwrite rows, all or nothing, as one revision. Answers once they are on disk and every worker serves them.

    The body is JSON or a delta file. With `producer` and `sequence`, sending it again is safe.
    """

    def apply() -> Updated:
        change, options = parse_update(call)
        return call.hosted.live.update(change, **options)

    return json_reply(await call.lane.in_thread(apply))


async def _write(call: Call, decoder: Decoder[Message], change: Callable[..., Any]) -> Reply:
    """Call `change` with the body's fields as its arguments."""
    if call.query:
        raise InvalidInput("this route takes its options in the JSON body, not in the query")

    def apply() -> Any:
        request: Any = decode_json(call.body, decoder, call.limits)
        return change(**msgspec.structs.asdict(request))

    return json_reply(await call.lane.in_thread(apply))


async def refresh(call: Call) -> Reply:
    """Swap in the newest snapshot, or the one named. Answers once it is serving."""
    return await _write(call, _REFRESH, call.hosted.live.refresh)


async def rollback(call: Call) -> Reply:
    """Undo the updates after a revision, as a new revision."""
    return await _write(call, _ROLLBACK, call.hosted.live.rollback)


async def export(call: Call) -> Reply:
    """Write the live weights as a snapshot under the state folder."""
    return await _write(call, _EXPORT, call.hosted.live.export)


_MODEL = "/v1/models/{name}"
ROUTES = [
    Route("POST", f"{_MODEL}:predict", Needs.READ, predict, m.Predictions, m.Instances, examples.predict),
    Route("POST", f"{_MODEL}:lookup", Needs.READ, lookup, m.Embeddings, m.Instances, examples.lookup),
    Route("POST", f"{_MODEL}:rows", Needs.READ, rows, m.Rows, m.RowsRequest, examples.rows),
    Route("POST", f"{_MODEL}:update", Needs.WRITE, update, Updated, m.UpdateRequest, examples.update, True),
    Route("POST", f"{_MODEL}:refresh", Needs.WRITE, refresh, Refreshed, m.RefreshRequest, examples.nothing),
    Route("POST", f"{_MODEL}:rollback", Needs.WRITE, rollback, RolledBack, m.RollbackRequest, examples.rollback),
    Route("POST", f"{_MODEL}:export", Needs.WRITE, export, Exported, m.Write, examples.nothing),
    Route("GET", _MODEL, Needs.READ, describe, m.ModelInfo),
    Route("GET", "/v1/models", Needs.READ, list_models, m.ModelNames),
]
