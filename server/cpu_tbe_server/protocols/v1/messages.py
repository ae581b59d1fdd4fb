"""The messages under /v1. An unknown field is refused: a misspelt `if_revision` must not be passed over."""

from typing import Annotated, Any

from msgspec import Meta, Struct

_SCALAR = {"type": ["string", "number", "boolean", "null"]}
# `Model.encode` checks values, as its errors can name the column.
RawValue = Annotated[Any, Meta(extra_json_schema={"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]})]


class Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Instances(Strict):
    instances: list[dict[str, RawValue]]
    context: dict[str, RawValue] | None = None


class _Origin(Struct, kw_only=True, omit_defaults=True):
    snapshot: int
    revision: int
    position: int | None = None  # only a replica gives `position` and `stale`
    stale: bool | None = None


class Predictions(_Origin):
    predictions: list[float]


class Embeddings(_Origin):
    embeddings: dict[str, list[list[float]]]
