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
from cpu_tbe.system.stages import OTHER, PARSING, mark
from cpu_tbe_server.protocols.http.routes import HttpRequest, Route
from cpu_tbe_server.protocols.json_codec import decode_json, json_floats
from cpu_tbe_server.protocols.v1 import examples
from cpu_tbe_server.protocols.v1 import write_messages as m
from cpu_tbe_server.protocols.v1.paths import MODEL, at_each_version
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.request import Body

_ROWS, _UPDATE = Decoder(m.RowsRequest), Decoder(m.UpdateRequest)


def rows(request: HttpRequest) -> Any:
    """The row numbers, for an update, of a feature's raw ids."""
    message = decode_json(request.body, _ROWS, request.limits)
    request.limits.check_batch(0, len(message.values))
    model, snapshot = request.current()
    found = model.rows_for(message.feature, message.values)
    table = model.definition.inputs.features[message.feature].table
    return m.RowsReply(table, json_floats(found), snapshot, model.revision)


def update(request: HttpRequest) -> Any:
    """Write rows, keys and head weights, all or nothing, as one revision.

    Answers once they are on disk and served by every worker. The body is JSON or a delta file.
    With `producer` and `sequence`, sending it again is safe.
    """
    mark(PARSING)
    change, options = parse_update(request)
    mark(OTHER)
    return request.served.live.update(change, **options)


def check(request: HttpRequest) -> Any:
    """Refuse an update that a replica could not apply, and change nothing. Publishers to a stream ask this first."""
    change, _ = parse_update(request)
    return request.served.live.check(change)


def parse_update(request: HttpRequest) -> tuple[Change | Body, dict[str, Any]]:
    """The change or a delta's bytes, and the producer, sequence and if_revision."""
    options = parse_update_options(request.scope["query_string"])
    # A delta starts with a 64-bit length, and JSON has no zero byte, so no Content-Type can mislead.
    if b"\0" in bytes(request.body[:8]):
        if options.pop("allow_stale", None):
            return Change.of(read_delta(np.frombuffer(request.body, np.uint8)), allow_stale=True), options
        return request.body, options
    message = decode_json(request.body, _UPDATE, request.limits)
    options = options_with(options, message)
    if message.tables is message.head is msgspec.UNSET:
        raise InvalidInput("an update needs `tables`, `head` or both")
    tables = message.tables or {}
    change = Change.of(
        {name: table.parts() for name, table in tables.items()}, message.head or {}, options.pop("allow_stale", False)
    )
    return change.under({name: table.id_rule for name, table in tables.items()}), options


def options_with(options: dict[str, Any], message: object) -> dict[str, Any]:
    """Those of the query, and of the body."""
    for name in m.UpdateOptions.__struct_fields__:
        if (value := getattr(message, name, None)) is not None and options.setdefault(name, value) != value:
            raise InvalidInput(f"{name} has one value in the query and another in the body")
    return options


def parse_update_options(query_string: bytes) -> dict[str, Any]:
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


def _command(verb: str, request_type: type[m.Write], reply_type: type, doc: str, **more: Any) -> Route:
    """The route that calls the live model's method of this name, with the fields of its body."""
    decoder = Decoder(request_type)

    def handler(request: HttpRequest) -> Any:
        if request.scope["query_string"]:
            raise InvalidInput("this route takes its options in the JSON body, not in the query")
        arguments = msgspec.structs.asdict(decode_json(request.body, decoder, request.limits))
        return getattr(request.served.live, verb)(**arguments)

    handler.__doc__ = doc
    return Route("POST", f"{MODEL}:{verb}", _WRITE, handler, reply_type, request_type, label=verb, **more)


_REFRESH = "Swap in the newest snapshot, or the one named. Answers once it is serving."
_ROLLBACK = "Undo the updates after a revision, as a new revision."
_LOAD_CANARY = """Serve the newest snapshot, or the one named, beside the current, at /labels/canary and /versions/N.

It is served as it is on disk. Updates go on to the current snapshot only, which is pinned if it is the older."""
_PROMOTE = """Refresh to the canary, without loading it again.

As in any refresh, the updates that its snapshot says it lacks are replayed, and the others are superseded."""
_READ, _WRITE = Permission.READ, Permission.WRITE
ROUTES = [
    *at_each_version(Route("POST", f"{MODEL}:rows", _READ, rows, m.RowsReply, m.RowsRequest, examples.rows)),
    Route("POST", f"{MODEL}:update", _WRITE, update, Updated, m.UpdateRequest, examples.update, takes_deltas=True),
    Route("POST", f"{MODEL}:check", _WRITE, check, Checked, m.UpdateRequest, examples.update, takes_deltas=True),
    _command("refresh", m.RefreshRequest, Refreshed, _REFRESH),
    _command("rollback", m.RollbackRequest, RolledBack, _ROLLBACK, example=examples.rollback),
    _command("resume", m.Write, Resumed, "Let publishers go on after a roll-back."),
    _command("export", m.Write, Exported, "Write the live weights as a snapshot under the state folder."),
    _command("load_canary", m.CanaryRequest, CanarySet, _LOAD_CANARY),
    _command("promote", m.PromoteRequest, Refreshed, _PROMOTE),
    _command(
        "drop_canary", m.Write, CanarySet, "Stop serving the canary, and free it. The current snapshot stays pinned."
    ),
]
