"""The messages under /v1. An unknown field is refused: a misspelt `if_revision` must not be passed over."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from cpu_tbe.live.interface import StreamStatus

_SCALAR = {"type": ["string", "number", "boolean", "null"]}
# `Model.encode` checks values, as its errors can name the column.
RawValue = Annotated[Any, Meta(extra_json_schema={"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]})]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Instances(_Strict):
    instances: list[dict[str, RawValue]]
    context: dict[str, RawValue] | None = None


class RowsRequest(_Strict):
    feature: str
    values: list[RawValue]


class Write(_Strict, kw_only=True):
    if_revision: Count | None = None


class UpdateOptions(Write, kw_only=True):
    producer: str | None = None
    sequence: Count | None = None


class TableRows(_Strict):
    ids: list[int]
    rows: list[list[float]]
    id_rule: str | None = None


class UpdateRequest(UpdateOptions, kw_only=True):
    tables: dict[str, TableRows]


class RefreshRequest(Write, kw_only=True):
    snapshot: Count | None = None
    discard_updates: bool = False


class RollbackRequest(Write, kw_only=True):
    revision: Count


class _Origin(Struct, kw_only=True, omit_defaults=True):
    snapshot: int
    revision: int
    position: int | None = None  # only a replica gives `position` and `stale`
    stale: bool | None = None


class Predictions(_Origin):
    predictions: list[float]


class Embeddings(_Origin):
    embeddings: dict[str, list[list[float]]]


class RowsReply(Struct):
    table: str
    rows: list[int]
    snapshot: int
    revision: int


class TableInfo(Struct):
    format: str
    rows: int
    stored_rows: int
    dim: int
    bytes: int


class FeatureInfo(Struct):
    table: str
    column: str
    ids: str
    pooling: str
    dim: int
    optional: bool
    weights: str | None


class ModelInfo(Struct, kw_only=True):
    name: str
    snapshot: int
    revision: int
    oldest_revision: int
    snapshots: list[int]
    pinned: bool
    digest: str | None
    writable: bool
    why_not_writable: str | None
    refresh_error: str | None
    log_bytes: int
    last_update_time: float | None
    stream: StreamStatus | None
    head: str | None
    dense_columns: list[str]
    tables: dict[str, TableInfo]
    features: dict[str, FeatureInfo]
    id_rules: dict[str, str]


class ModelNames(Struct):
    models: list[str]
