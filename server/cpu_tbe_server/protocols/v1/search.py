"""The route that finds a table's best rows, for vectors or for raw columns."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from msgspec.json import Decoder

from cpu_tbe.embedding.search import Found, Search
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import InvalidInput, unknown
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.item_vectors import check_output
from cpu_tbe.model.model import Model, Result
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe_server.errors import Forbidden, TooLarge
from cpu_tbe_server.protocols.http.routes import HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.json_codec import json_floats
from cpu_tbe_server.protocols.v1.bodies import USUAL_NANOSECONDS_PER_BYTE, read_columns
from cpu_tbe_server.protocols.v1.messages import Matches, SearchRequest
from cpu_tbe_server.protocols.v1.paths import MODEL, at_each_version
from cpu_tbe_server.protocols.v1.reads import ARROW
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.inference import Inference
from cpu_tbe_server.service.query import BYTES_PER_JSON_FLOAT, Query
from cpu_tbe_server.service.settings import Limits
from cpu_tbe_server.service.steps import LONG_STEP, Steps

_SEARCH = Decoder(SearchRequest)
_FLOATS_PER_RESULT = {"int64": 2, "text": 5}  # the room that an id, or a usual key, and its score take in a reply


@dataclass(slots=True, kw_only=True)
class _SearchQuery(Query):
    search: Search
    vectors: Floats | None = None  # or else its one output makes them
    found: Found = field(init=False)

    def estimate(self) -> None:
        tower = self.model.nanoseconds(self.batch, self.outputs) if self.outputs else 0.0
        self.nanoseconds = tower + self.search.nanoseconds

    @property
    def waits(self) -> bool:
        """For the writers that are ahead of it."""
        return True

    def run(self, merged: Batch | None = None) -> Result:
        queries = (self.batch, self.outputs[0]) if self.vectors is None else self.vectors
        self.found, result = self.model.run_search(self.search, queries)
        return result


async def search(request: HttpRequest) -> Reply:
    """The `k` best rows of a table for each query, the best first.

    The queries are `vectors`, or else the model's `output` for raw columns, which come as they do for `:predict`.
    """
    inference = await Inference.start(request, USUAL_NANOSECONDS_PER_BYTE)
    query = await inference.parse_in_steps(_parse(inference.model, request))
    result = await inference.run(query)
    return await inference.reply(_reply, inference, request.limits, query.found, result)


def _check_keys_may_be_seen(model: Model, table: Table, request: HttpRequest) -> None:
    """A search gives keys, and a table of users would list them all. The vectors of `index` are there to be found."""
    offered = {record.table for record in model.definition.vectors} | request.service.settings.searchable
    if table.key_map and table.name not in offered and not request.may_list_keys():
        raise Forbidden(
            f"a search would show the keys of table {table.name!r}; send the write token, or start the server with "
            "--allow-search and the table's name"
        )


def _parse(model: Model, request: HttpRequest) -> Steps[_SearchQuery]:
    limits = request.limits
    message, data = yield from read_columns(model, limits, _SEARCH, request.body)
    assert isinstance(message, SearchRequest)
    yield LONG_STEP  # filters, and the first search of a pruned table, can take long
    if message.table not in model.tbe.tables:
        raise unknown("table", message.table, model.tbe.tables)
    table, outputs = model.tbe.tables[message.table], tuple[str, ...]()
    _check_keys_may_be_seen(model, table, request)
    if message.vectors is None:
        outputs = (check_output(model.outputs, model.output_types, message.output, table.name, table.dim),)
        batch = model.encode(data, message.context, outputs)
    elif any(part is not None for part in (data, message.instances, message.inputs, message.context, message.output)):
        raise InvalidInput("give either `vectors`, or raw columns with the `output` to search by")
    else:
        none, count = np.empty(0, np.int64), len(message.vectors)
        batch = Batch(count, (), (), none, none, np.empty(0, np.float32), np.empty((count, 0), np.float32))
    filtered = sum(len(ids or ()) for lists in (message.exclude, message.allow) for ids in lists or ())
    limits.check_batch(batch.size, len(batch.ids) + filtered)
    found = Search(table, batch.size, message.k, message.metric, message.exclude, message.allow)
    if found.scores > limits.max_search_scores:
        work = f"{batch.size:,} queries over table {table.name!r} make {found.scores:,} scores"
        raise TooLarge.beyond(work, limits.max_search_scores, "max-search-scores")
    vectors = None if message.vectors is None else found.checked(message.vectors or np.empty((0, table.dim)))
    size = batch.size * message.k * _FLOATS_PER_RESULT[table.key_type or "int64"]
    return _SearchQuery(model, batch, outputs, json_floats=size, search=found, vectors=vectors)


def _reply(inference: Inference, limits: Limits, found: Found, result: Result) -> Reply:
    counts, size = np.count_nonzero(found.scores > -np.inf, axis=1).tolist(), 0

    def lists(array: Array) -> Any:
        nonlocal size
        if array.dtype != object and min(counts, default=0) == array.shape[1]:
            size += BYTES_PER_JSON_FLOAT * array.size
            return json_floats(array)
        rows = []
        for row, count in zip(array, counts, strict=True):
            rows.append(msgspec.Raw(msgspec.json.encode(row[:count].tolist())))
            if (size := size + len(rows[-1])) > limits.max_reply_bytes:  # keys can be far longer than usual
                what = f"the reply would take {size:,} bytes or more"
                raise TooLarge.beyond(what, limits.max_reply_bytes, "max-reply-bytes")
        return rows

    scores, ids = lists(found.scores), lists(found.ids)
    origin = {"snapshot": inference.snapshot, **inference.revision_fields(result)}
    return json_reply(Matches(ids, scores, found.unmatched, list(found.unmatched_keys), **origin))


def _example(model: Model) -> Any:
    tables, vectors = model.tbe.tables, [record.table for record in model.definition.vectors]
    table = tables[vectors[0]] if vectors else min(tables.values(), key=lambda table: table.dim)
    return {"table": table.name, "k": 3, "vectors": np.eye(1, table.dim).tolist()}


ROUTES = at_each_version(
    Route("POST", f"{MODEL}:search", Permission.READ, search, Matches, SearchRequest, _example, binary_types=ARROW)
)
