"""`:digests`, which says what a table holds, in 8 bytes for each row."""

from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.json import Decoder

from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, unknown
from cpu_tbe.live.positions import stream_fields
from cpu_tbe.model.digests import row_digests
from cpu_tbe.model.heads.source_weights import has_state_dict_names
from cpu_tbe.model.model import Model
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.json_codec import decode_json
from cpu_tbe_server.protocols.v1.messages import Strict
from cpu_tbe_server.protocols.v1.paths import MODEL
from cpu_tbe_server.protocols.v1.write_messages import Count
from cpu_tbe_server.service.access import Permission

# Of a page. Updates wait while one is read.
_MOST_ROWS, _MOST_TEXT_KEYS, _MOST_BYTES = 1 << 16, 1 << 13, 4 << 20


class DigestsRequest(Strict):
    table: str
    start: Count = 0


class DigestsReply(Struct, omit_defaults=True):
    digests: bytes  # 8 for each row from `start` on, little-endian
    next: int | None  # the start of the next page
    method: str  # by which the table quantizes new rows
    snapshot: int
    revision: int
    has_copy: bool  # in the head, so that the table takes no updates
    state_dict_names: bool  # whether the head's weights, if any, are those of a state dict
    keys: list[int | str | None] | None = None  # of each row, if the table is keyed
    reserved: list[int] | None = None  # its rows that stand in for missing, unknown and padding values
    position: int | None = None
    stale: bool | None = None


_REQUEST = Decoder(DigestsRequest)


async def digests(request: HttpRequest) -> Reply:
    """A page of a table: the XXH64 of each packed row, and each row's key."""
    message = await request.in_thread(decode_json, request.body, _REQUEST, request.limits)
    model, snapshot = request.current()
    if (table := model.tbe.tables.get(message.table)) is None:
        raise unknown("table", message.table, model.tbe.tables)
    if table.pruning:
        raise InvalidInput(f"table {table.name!r} is pruned, so its rows cannot be matched with a trainer's")
    count = min(_MOST_TEXT_KEYS if table.key_type == "text" else _MOST_ROWS, _MOST_BYTES // table.codec.row_bytes)
    request.reserve(min(count, table.rows) * table.codec.row_bytes)
    return await request.in_thread(_page, model, snapshot, table, message.start, count)


def _page(model: Model, snapshot: int, table: Table, start: int, count: int) -> Reply:
    with model.tbe.plan.lock.without_writers():
        end, revision = _rows_in_use(table), model.revision
        rows = range(min(start, end), min(start + count, end))
        found = row_digests(np.ascontiguousarray(table.block(rows))).tobytes() if rows else b""
        fields = _key_fields(table, rows) | stream_fields(model, revision)
    following = rows.stop if rows.stop < end else None
    named = (head := model.definition.head) is None or has_state_dict_names(head)
    return json_reply(DigestsReply(found, following, table.method, snapshot, revision, table.has_copy, named, **fields))


def _rows_in_use(table: Table) -> int:
    key_map = table.key_map
    return table.rows if key_map is None else max(key_map.end, int(key_map.reserved.max(initial=-1)) + 1)


def _key_fields(table: Table, rows: range) -> dict[str, Any]:
    if (key_map := table.key_map) is None:
        return {}
    numbers, keys = np.arange(rows.start, rows.stop), np.full(len(rows), None, object)
    held = key_map.holds(numbers)
    keys[held] = key_map.keys_at(numbers[held]).tolist()
    return {"keys": keys.tolist(), "reserved": key_map.reserved.tolist()}


def _example(model: Model) -> Any:
    return {"table": min(model.tbe.tables.values(), key=lambda table: table.pruning is not None).name}


ROUTES = [Route("POST", f"{MODEL}:digests", Permission.KEYS, digests, DigestsReply, DigestsRequest, _example)]
