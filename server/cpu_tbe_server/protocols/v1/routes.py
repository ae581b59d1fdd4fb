"""The handlers under /v1, and their table."""

import math
import time
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from msgspec.json import Decoder

from cpu_tbe.embedding.change import Change
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.live.interface import Exported, Refreshed, RolledBack, Updated
from cpu_tbe.model.model import SCORE, Model, Result
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.json_codec import decode_json, json_floats
from cpu_tbe_server.protocols.v1 import examples
from cpu_tbe_server.protocols.v1 import messages as m
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.inference import Inference
from cpu_tbe_server.service.per_model import feature_dims, output_shapes
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Body

_INSTANCES, _ROWS, _UPDATE = Decoder(m.Instances), Decoder(m.RowsRequest), Decoder(m.UpdateRequest)


async def predict(request: HttpRequest) -> Reply:
    """One score for each instance. `context` holds the columns that all instances share."""
    inference = await Inference.start(request)
    query = await inference.parse(parse_instances, request, inference.model, (SCORE,))
    result = await inference.run(query)
    return await inference.encode(encode_predictions, inference, result)


async def lookup(request: HttpRequest) -> Reply:
    """Pooled embeddings of the features whose columns are given."""
    inference = await Inference.start(request)
    query = await inference.parse(parse_instances, request, inference.model, ())
    result = await inference.run(query)
    return await inference.encode(encode_embeddings, inference, result)


def parse_instances(request: HttpRequest, model: Model, outputs: tuple[str, ...]) -> Query:
    """A query for these outputs or, without any, for embeddings."""
    message = decode_json(request.body, _INSTANCES, request.limits)
    request.limits.check_batch(len(message.instances), 0)
    batch = model.encode(message.instances, message.context, outputs)  # repacks them as MessagePack, to read natively
    request.limits.check_batch(batch.size, len(batch.ids))
    if outputs:
        width = sum([math.prod(output_shapes(model)[name]) for name in outputs])
    else:
        width = sum(map(feature_dims(model).__getitem__, batch.features))
    return Query(model, batch, outputs, embeddings=not outputs, json_floats=batch.size * width)


def encode_predictions(inference: Inference, result: Result) -> Reply:
    scores = json_floats(result.outputs[SCORE])
    return json_reply(m.Predictions(scores, snapshot=inference.snapshot, **inference.revision_fields(result)))


def encode_embeddings(inference: Inference, result: Result) -> Reply:
    embeddings = {name: json_floats(array) for name, array in result.embeddings.items()}
    return json_reply(m.Embeddings(embeddings, snapshot=inference.snapshot, **inference.revision_fields(result)))


def rows(request: HttpRequest) -> Reply:
    """The row numbers, for an update, of a feature's raw ids."""
    message = decode_json(request.body, _ROWS, request.limits)
    request.limits.check_batch(0, len(message.values))
    model, snapshot = request.current()
    found = model.rows_for(message.feature, message.values).tolist()
    table = model.definition.inputs.features[message.feature].table
    return json_reply(m.RowsReply(table, found, snapshot, model.revision))


def update(request: HttpRequest) -> Reply:
    """Overwrite rows, all or nothing, as one revision. Answers once they are on disk and every worker serves them.

    The body is JSON or a delta file. With `producer` and `sequence`, sending it again is safe.
    """
    change, options = parse_update(request)
    return json_reply(request.served.live.update(change, **options))


def parse_update(request: HttpRequest) -> tuple[Change | Body, dict[str, Any]]:
    """The change or a delta's bytes, and the producer, sequence and if_revision."""
    options = _parse_update_options(request.query_string)
    # A delta starts with a 64-bit length, and JSON has no zero byte, so no Content-Type can mislead.
    if b"\0" in bytes(request.body[:8]):
        return request.body, options
    message = decode_json(request.body, _UPDATE, request.limits)
    for name in m.UpdateOptions.__struct_fields__:
        if (value := getattr(message, name)) is not None and options.setdefault(name, value) != value:
            raise InvalidInput(f"{name} has one value in the query and another in the body")
    change = Change.of({name: (table.ids, table.rows) for name, table in message.tables.items()})
    return change.under({name: table.id_rule for name, table in message.tables.items()}), options


def _parse_update_options(query_string: bytes) -> dict[str, Any]:
    try:
        pairs = parse_qsl(query_string.decode(), keep_blank_values=True, errors="strict")
        options: dict[str, Any] = dict(pairs)
        if len(options) < len(pairs):
            raise ValueError("a parameter is given twice")
        for name in options.keys() & {"sequence", "if_revision"}:
            if not (options[name].isascii() and options[name].isdigit()):
                raise ValueError(f"{name} must be a whole number, not {shown(options[name])}")
            options[name] = int(options[name])
        msgspec.convert(options, m.UpdateOptions)
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidInput(f"in the query: {error}") from None
    return options


def refresh(request: HttpRequest) -> Reply:
    """Swap in the newest snapshot, or the one named. Answers once it is serving."""
    return json_reply(request.served.live.refresh(**_parse_arguments(request, m.RefreshRequest)))


def rollback(request: HttpRequest) -> Reply:
    """Undo the updates after a revision, as a new revision."""
    return json_reply(request.served.live.rollback(**_parse_arguments(request, m.RollbackRequest)))


def export(request: HttpRequest) -> Reply:
    """Write the live weights as a snapshot under the state folder."""
    return json_reply(request.served.live.export(**_parse_arguments(request, m.Write)))


def _parse_arguments(request: HttpRequest, kind: type[m.Write]) -> dict[str, Any]:
    if request.query_string:
        raise InvalidInput("this route takes its options in the JSON body, not in the query")
    return msgspec.structs.asdict(decode_json(request.body, Decoder(kind), request.limits))


def describe(request: HttpRequest) -> Reply:
    """Tables, features and live state."""
    while (current := request.current()).snapshot != (status := request.served.live.status()).snapshot:
        time.sleep(0.01)  # a refresh is taking over
    definition, tables = current.model.definition, current.model.tbe.tables
    why_not = request.service.access.why_no_writes or status.why_not_writable
    info = msgspec.structs.asdict(status) | {
        "name": request.served.name,
        "writable": why_not is None,
        "why_not_writable": why_not,
        "head": definition.head.kind if definition.head else None,
        "dense_columns": definition.inputs.dense_columns,
        "id_rules": current.model.id_rules.describe_all(),
        "tables": {name: m.TableInfo(t.format, t.rows, t.stored_rows, t.dim, t.nbytes) for name, t in tables.items()},
        "features": {
            name: m.FeatureInfo(f.table, f.column or name, f.ids, f.pooling, tables[f.table].dim, f.optional, f.weights)
            for name, f in definition.inputs.features.items()
        },
    }
    return json_reply(msgspec.convert(info, m.ModelInfo))  # which leaves out the rest of the status


async def list_models(request: HttpRequest) -> Reply:
    """The names of the models."""
    return json_reply(m.ModelNames(list(request.service.models)))


_MODEL, _READ, _WRITE = "/v1/models/{name}", Permission.READ, Permission.WRITE
ROUTES = [
    Route("POST", f"{_MODEL}:predict", _READ, predict, m.Predictions, m.Instances, examples.predict),
    Route("POST", f"{_MODEL}:lookup", _READ, lookup, m.Embeddings, m.Instances, examples.lookup),
    Route("POST", f"{_MODEL}:rows", _READ, rows, m.RowsReply, m.RowsRequest, examples.rows),
    Route("POST", f"{_MODEL}:update", _WRITE, update, Updated, m.UpdateRequest, examples.update, takes_deltas=True),
    Route("POST", f"{_MODEL}:refresh", _WRITE, refresh, Refreshed, m.RefreshRequest),
    Route("POST", f"{_MODEL}:rollback", _WRITE, rollback, RolledBack, m.RollbackRequest, examples.rollback),
    Route("POST", f"{_MODEL}:export", _WRITE, export, Exported, m.Write),
    Route("GET", _MODEL, _READ, describe, m.ModelInfo),
    Route("GET", "/v1/models", _READ, list_models, m.ModelNames),
]
