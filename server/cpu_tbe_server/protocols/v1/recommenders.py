"""The routes of a recommender."""

from typing import Annotated, Any

import msgspec
from msgspec.json import Decoder

from cpu_tbe.errors import InvalidInput
from cpu_tbe.live import recommender as live
from cpu_tbe.live.interface import Refreshed
from cpu_tbe.recommender.messages import ItemsUpdated, Recommendations, RecommendRequest
from cpu_tbe.system.stages import OTHER, PARSING, mark
from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.protocols.http.routes import RECOMMENDER, HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.json_codec import decode_json
from cpu_tbe_server.protocols.v1 import examples
from cpu_tbe_server.protocols.v1.messages import Strict
from cpu_tbe_server.protocols.v1.reads import ARROW
from cpu_tbe_server.protocols.v1.writes import options_with, parse_update_options
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.inference import grow_for

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_ARROW_START = b"\xff\xff\xff\xff"


class ItemsRequest(Strict, kw_only=True):
    """Each item is an object with the key. The columns that it leaves out keep their values."""

    items: list[dict[str, Any]] = msgspec.field(default_factory=list)
    delete: list[int | str] = msgspec.field(default_factory=list)
    producer: str | None = None
    sequence: _Count | None = None
    if_revision: _Count | None = None


class RefreshBoth(Strict, kw_only=True):
    """A snapshot's number for either model; the newest by default."""

    retrieve: _Count | None = None
    rank: _Count | None = None
    discard_updates: bool = False


class ItemsChecked(msgspec.Struct):
    position: int | None  # a replica's; the change might not fit after any later entry


_RECOMMEND, _ITEMS, _REFRESH, _NOTHING = map(Decoder, (RecommendRequest, ItemsRequest, RefreshBoth, Strict))


async def recommend(request: HttpRequest) -> Reply:
    """The `k` best items for a `context`, of those that pass the `filter`.

    `candidates` ranks just those items, `like` finds items like that one, and `rank` set to false only retrieves.
    """
    grow_for(request, request.recommender.readers.nanoseconds())
    return await request.in_thread(_recommend, request)


def _recommend(request: HttpRequest) -> Reply:
    mark(PARSING)
    message, limits, readers = (
        decode_json(request.body, _RECOMMEND, request.limits),
        request.limits,
        request.recommender.readers,
    )
    request.samples = max(message.k, len(message.candidates or ()))
    request.ids = sum(len(x) for x in (message.exclude, *(message.context or {}).values()) if isinstance(x, list))
    limits.check_batch(request.samples, request.ids)
    found, words = readers.recommend(message), readers.lock.spare
    if words[live.STREAM_STATE] != live.NOT_A_REPLICA:
        found.position = found.revisions["catalogue"] + words[live.POSITION]
        found.stale = words[live.STREAM_STATE] == live.STALE
    if (size := len((reply := json_reply(found)).body)) > limits.max_reply_bytes:
        raise TooLarge.beyond(f"the reply would take {size:,} bytes", limits.max_reply_bytes, "max-reply-bytes")
    return reply


def _parse_change(request: HttpRequest) -> tuple[Any, dict[str, Any]]:
    from cpu_tbe.catalogue.changes import ItemChange  # a server without a recommender does not import Arrow

    mark(PARSING)
    options, key = (
        parse_update_options(request.scope["query_string"]),
        request.recommender.readers.current().catalogue.key,
    )
    if "allow_stale" in options:
        raise InvalidInput("a recommender's vectors follow their model, so it takes no allow_stale")
    if bytes(request.body[:4]) == _ARROW_START:
        change = ItemChange.from_bytes(key, request.body)
    else:
        message = decode_json(request.body, _ITEMS, request.limits)
        change, options = ItemChange.of(key, message.items, message.delete), options_with(options, message)
    mark(OTHER)
    return change, options


def update(request: HttpRequest) -> Any:
    """Add, change and delete items, all or nothing, as one revision.

    Answers once they are on disk and served by every worker, with their vectors. The body is JSON or an Arrow stream.
    With `producer` and `sequence`, sending it again is safe.
    """
    change, options = _parse_change(request)
    return request.recommender.update(change, *map(options.get, ("producer", "sequence", "if_revision")))


def check(request: HttpRequest) -> Any:
    """Refuse a change that a replica could not apply, and change nothing. Publishers to a stream ask this first."""
    return ItemsChecked(request.recommender.check(_parse_change(request)[0]))


def refresh(request: HttpRequest) -> Any:
    """Swap in both models' newest snapshots, or those named, together. Answers once every vector is computed."""
    message = decode_json(request.body, _REFRESH, request.limits)
    return request.recommender.refresh({"retrieve": message.retrieve, "rank": message.rank}, message.discard_updates)


def export(request: HttpRequest) -> Any:
    """Write the catalogue as a Parquet file in the state folder."""
    decode_json(request.body, _NOTHING, request.limits)
    return request.recommender.export()


def status(request: HttpRequest) -> Any:
    """The catalogue's columns and state, and the columns that each model takes."""
    return request.recommender.status()


def item(request: HttpRequest) -> Any:
    """One item's columns."""
    return request.recommender.readers.item(request.scope["path_params"]["key"])


_READ, _WRITE = Permission.READ, Permission.WRITE
_change: dict[str, Any] = {"example": examples.items, "takes_deltas": True, "binary_types": ARROW}
ROUTES = [
    Route("POST", f"{RECOMMENDER}:recommend", _READ, recommend, Recommendations, RecommendRequest, examples.recommend),
    Route("POST", f"{RECOMMENDER}:update", _WRITE, update, ItemsUpdated, ItemsRequest, **_change),
    Route("POST", f"{RECOMMENDER}:check", _WRITE, check, ItemsChecked, ItemsRequest, **_change),
    Route("POST", f"{RECOMMENDER}:refresh", _WRITE, refresh, dict[str, Refreshed], RefreshBoth),
    Route("POST", f"{RECOMMENDER}:export", _WRITE, export, live.CatalogueExported, Strict),
    Route("GET", RECOMMENDER, _READ, status, live.RecommenderStatus),
    Route("GET", f"{RECOMMENDER}/items/{{key}}", _READ, item, dict[str, Any]),
]
