"""The messages that read a model under /v1. An unknown field is refused: a misspelt one must not be passed over."""

from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct

from cpu_tbe.embedding.search import MAX_K, Metric

DEFAULT_SIGNATURE = "serving_default"
_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_BYTES = {"type": "object", "properties": {"b64": {"type": "string"}}, "required": ["b64"]}
_VALUE = {"anyOf": [_SCALAR, _BYTES, {"type": "array", "items": {"anyOf": [_SCALAR, _BYTES, {"type": "array"}]}}]}
_NUMBER = {"type": ["number", "boolean"]}
_NUMBERS = {"anyOf": [_NUMBER, {"type": "array", "items": _NUMBER}]}


def _any_of(*schemas: Any) -> Meta:
    return Meta(extra_json_schema={"anyOf": list(schemas)})


def _by_name(schema: Any) -> Any:
    return {"type": "object", "additionalProperties": schema}


def _list_of(schema: Any) -> Any:
    return {"type": "array", "items": schema}


# `Model.encode` checks values, as its errors can name the column.
RawValue: TypeAlias = Annotated[Any, Meta(extra_json_schema=_VALUE)]
_Instance: TypeAlias = Annotated[Any, _any_of(_by_name(_VALUE), _VALUE)]


class Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class LookupRequest(Strict, kw_only=True):
    """Give either `instances`, by row, or `inputs`, by column."""

    instances: list[_Instance] | None = None
    inputs: dict[str, Annotated[Any, Meta(extra_json_schema=_list_of(_VALUE))]] | list[RawValue] | None = None
    context: dict[str, RawValue] | None = None


class PredictRequest(LookupRequest, kw_only=True):
    """Give either `instances`, by row, or `inputs`, by column."""

    outputs: Annotated[list[str], Meta(min_length=1)] | None = None
    signature_name: str = ""
    top: Annotated[int, Meta(ge=1)] | None = None  # only so many rows, those with the highest first output


class SearchRequest(LookupRequest, kw_only=True):
    """Give either `vectors`, or `instances` or `inputs` with an `output`. A filter has a list for each query."""

    table: str
    k: Annotated[int, Meta(ge=1, le=MAX_K)] = 100
    metric: Metric = "dot"
    vectors: list[list[float]] | None = None
    output: str | None = None
    exclude: list[list[int | str] | None] | None = None
    allow: list[list[int | str] | None] | None = None


class _Origin(Struct, kw_only=True, omit_defaults=True):
    snapshot: int
    revision: int
    position: int | None = None  # only a replica gives `position` and `stale`
    stale: bool | None = None


class Predictions(_Origin, kw_only=True):
    """`predictions` answers `instances`, and `outputs` answers `inputs`."""

    predictions: list[Annotated[Any, _any_of(_NUMBERS, _by_name(_NUMBERS))]] | None = None
    outputs: Annotated[Any, _any_of(_list_of(_NUMBERS), _by_name(_list_of(_NUMBERS)))] = None
    output_names: tuple[str, ...] | None = None  # unless there is only the score
    output_types: list[str] | None = None  # in that order, unless all are float32
    indices: list[int] | None = None  # with `top`: the position in the request of each row given


class Matches(_Origin):
    """For each query `k`, or as many as there are."""

    ids: list[list[int | str]]
    scores: list[list[float]]
    unmatched: int = 0  # how many keys of the filters the table does not hold
    unmatched_keys: list[int | str] = []  # the first of those


class Embeddings(_Origin):
    embeddings: dict[str, list[list[float]]]
