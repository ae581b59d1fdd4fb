"""The routes that change a model, and `:rows`, which finds the rows to change."""

from typing import Any
from urllib.parse import parse_qsl

import msgspec
import numpy as np
from msgspec.json import Decoder

from cpu_tbe.embedding.change import Change
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.live.interface import CanarySet, Checked, Exported, Refreshed, Resumed, RolledBack, Updated
from cpu_tbe.snapshot.delta import read_delta
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.json_codec import decode_json, json_floats
from cpu_tbe_server.protocols.v1 import examples
from cpu_tbe_server.protocols.v1 import write_messages as m
from cpu_tbe_server.protocols.v1.paths import MODEL, at_each_version
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.request import Body

_ROWS, _UPDATE = Decoder(m.RowsRequest), Decoder(m.UpdateRequest)


def rows(request: HttpRequest) -> Reply:
    """The row numbers, for an update, of a feature's raw ids."""
    message = decode_json(request.body, _ROWS, request.limits)
    request.limits.check_batch(0, len(message.values))
    model, snapshot = request.current()
    found = model.rows_for(message.feature, message.values)
    table = model.definition.inputs.features[message.feature].table
    return json_reply(m.RowsReply(table, json_floats(found), snapshot, model.revision))


def update(request: HttpRequest) -> Reply:
    """Write rows, keys and head weights, all or nothing, as one revision.

    Answers once they are on disk and served by every worker. The body is JSON or a delta file.
    With `producer` and `sequence`, sending it again is safe.
    """
    change, options = parse_update(request)
    return json_reply(request.served.live.update(change, **options))


def check(request: HttpRequest) -> Reply:
    """Refuse an update that a replica could not apply, and change nothing. Publishers to a stream ask this first."""
    change, _ = parse_update(request)
    return json_reply(request.served.live.check(change))


def parse_update(request: HttpRequest) -> tuple[Change | Body, dict[str, Any]]:
    """The change or a delta's bytes, and the producer, sequence and if_revision."""
    options = _parse_update_options(request.query_string)
    # A delta starts with a 64-bit length, and JSON has no zero byte, so no Content-Type can mislead.
    if b"\0" in bytes(request.body[:8]):
        if options.pop("allow_stale", None):
            return Change.of(read_delta(np.frombuffer(request.body, np.uint8)), allow_stale=True), options
        return request.body, options
    message = decode_json(request.body, _UPDATE, request.limits)
    for name in m.UpdateOptions.__struct_fields__:
        if (value := getattr(message, name)) is not None and options.setdefault(name, value) != value:
            raise InvalidInput(f"{name} has one value in the query and another in the body")
    if message.tables is message.head is msgspec.UNSET:
        raise InvalidInput("an update needs `tables`, `head` or both")
    tables = message.tables or {}
    change = Change.of(
        {name: table.parts() for name, table in tables.items()}, message.head or {}, options.pop("allow_stale", False)
    )
    return change.under({name: table.id_rule for name, table in tables.items()}), options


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
        if "allow_stale" in options:
            options["allow_stale"] = {"true": True, "false": False}.get(options["allow_stale"], "")
        msgspec.convert(options, m.UpdateOptions)
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidInput(f"in the query: {error}") from None
    return options


def refresh(request: HttpRequest) -> Reply:
    """Swap in the newest snapshot, or the one named. Answers once it is serving."""
    return json_reply(request.served.live.refresh(**_parse_arguments(request, m.RefreshRequest)))


def load_canary(request: HttpRequest) -> Reply:
    """Serve the newest snapshot, or the one named, beside the current one, at /labels/canary and /versions/N.

    It is served as it is on disk. Updates go on to the current snapshot only, which is pinned if it is the older.
    """
    return json_reply(request.served.live.load_canary(**_parse_arguments(request, m.CanaryRequest)))


def promote(request: HttpRequest) -> Reply:
    """Refresh to the canary, without loading it again.

    As in any refresh, the updates that its snapshot says it lacks are replayed, and the others are superseded.
    """
    return json_reply(request.served.live.promote(**_parse_arguments(request, m.PromoteRequest)))


def drop_canary(request: HttpRequest) -> Reply:
    """Stop serving the canary, and free its memory. The current snapshot stays pinned."""
    return json_reply(request.served.live.drop_canary(**_parse_arguments(request, m.Write)))


def rollback(request: HttpRequest) -> Reply:
    """Undo the updates after a revision, as a new revision."""
    return json_reply(request.served.live.rollback(**_parse_arguments(request, m.RollbackRequest)))


def resume(request: HttpRequest) -> Reply:
    """Let publishers go on after a roll-back."""
    return json_reply(request.served.live.resume(**_parse_arguments(request, m.Write)))


def export(request: HttpRequest) -> Reply:
    """Write the live weights as a snapshot under the state folder."""
    return json_reply(request.served.live.export(**_parse_arguments(request, m.Write)))


def _parse_arguments(request: HttpRequest, kind: type[m.Write]) -> dict[str, Any]:
    if request.query_string:
        raise InvalidInput("this route takes its options in the JSON body, not in the query")
    return msgspec.structs.asdict(decode_json(request.body, Decoder(kind), request.limits))


_READ, _WRITE = Permission.READ, Permission.WRITE
ROUTES = [
    *at_each_version(Route("POST", f"{MODEL}:rows", _READ, rows, m.RowsReply, m.RowsRequest, examples.rows)),
    Route("POST", f"{MODEL}:update", _WRITE, update, Updated, m.UpdateRequest, examples.update, takes_deltas=True),
    Route("POST", f"{MODEL}:check", _WRITE, check, Checked, m.UpdateRequest, examples.update, takes_deltas=True),
    Route("POST", f"{MODEL}:refresh", _WRITE, refresh, Refreshed, m.RefreshRequest),
    Route("POST", f"{MODEL}:rollback", _WRITE, rollback, RolledBack, m.RollbackRequest, examples.rollback),
    Route("POST", f"{MODEL}:resume", _WRITE, resume, Resumed, m.Write),
    Route("POST", f"{MODEL}:export", _WRITE, export, Exported, m.Write),
    Route("POST", f"{MODEL}:load_canary", _WRITE, load_canary, CanarySet, m.CanaryRequest),
    Route("POST", f"{MODEL}:promote", _WRITE, promote, Refreshed, m.PromoteRequest),
    Route("POST", f"{MODEL}:drop_canary", _WRITE, drop_canary, CanarySet, m.Write),
]
