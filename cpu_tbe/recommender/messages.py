"""What a recommender is asked and what it answers, in the library and over HTTP alike. Needs no Numba."""

from typing import Any

import msgspec


class RecommendRequest(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    context: dict[str, Any] | None = None
    k: int = 10
    filter: dict[str, Any] | None = None
    exclude: list[int | str] | None = None
    exclude_columns: list[str] | None = None
    fields: list[str] | None = None
    explain: bool = False
    candidates: list[int | str] | None = None
    like: int | str | None = None
    rank: bool = True


class Explanation(msgspec.Struct):
    """`context` and `inputs` make a request for the ranker's `:predict` that gives the same scores."""

    retrieval_scores: list[float | None] | None
    context: dict[str, Any] | None = None
    inputs: dict[str, list[Any]] | None = None


class Recommendations(msgspec.Struct, omit_defaults=True):
    """The best items first. Each list has a value for each item."""

    ids: list[int | str]
    scores: list[float]
    fields: dict[str, list[Any]]
    revisions: dict[str, int]  # of "catalogue", and of "retrieve" and "rank" where they were used
    snapshots: dict[str, int]
    stale_vectors: int  # how many items' vectors may be behind their model
    unknown: list[int | str] = []  # candidates that are not in the catalogue
    unreadable: list[int | str] = []  # candidates that a model can no longer read, as when it has lost their key
    explain: Explanation | None = None
    position: int | None = None  # these two only from a replica
    stale: bool | None = None
    request_id: str | None = None  # only from a `Client`: it finds the request in the server's log


class ItemsUpdated(msgspec.Struct, frozen=True):
    revision: int
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    duplicate: bool = False


class ModelState(msgspec.Struct, frozen=True):
    model: str  # its name
    snapshot: int
    revision: int
    context: list[str]  # the columns that it takes from a request
    columns: list[str]  # and from the catalogue


class RecommenderInfo(msgspec.Struct, frozen=True, kw_only=True):
    key: str
    key_type: str
    columns: dict[str, str]  # each one's type
    items: int
    revision: int
    stale_vectors: int
    items_without_vectors: int
    retrieve: ModelState | None
    rank: ModelState | None
    file: str
    file_changed: bool  # since the catalogue was last filled from it
    reading: dict[str, Any]  # what `cpu-tbe push` needs in order to read a file as the models would
