"""Decoded JSON as columns that a model reads, from each of the forms that TensorFlow Serving takes."""

import base64
from collections.abc import Sequence, Set
from typing import Any

from cpu_tbe.errors import BadValue, InvalidInput, shown, unknown
from cpu_tbe.inputs.nested_lists import flattened, nested_shapes
from cpu_tbe.model.model import Model
from cpu_tbe_server.protocols.v1.messages import LookupRequest
from cpu_tbe_server.service.per_model import per_model
from cpu_tbe_server.service.settings import Limits

_NESTED = frozenset([dict, list])


@per_model
def known_columns(model: Model) -> frozenset[str]:
    config = model.definition.inputs
    return frozenset([*config.used_columns(), *(config.columns or ())])


@per_model
def tensor_columns(model: Model) -> dict[str, list[int]]:
    """The columns in which a sample has several axes, with their sizes; -1 for one that varies."""
    return nested_shapes(model.definition.inputs, model.graph_inputs)


def columns_of(model: Model, message: LookupRequest, limits: Limits) -> tuple[Any, set[str], int]:
    """A list of records or a mapping of columns; the columns' names; and the number of rows."""
    if (message.instances is None) == (message.inputs is None):
        raise InvalidInput("give either `instances`, a list of rows, or `inputs`, an object of columns")
    data: Any = message.inputs if message.instances is None else message.instances
    if type(data) is list and (message.instances is None or (data and not _is_record(data[0]))):
        data = {_lone_column(model, message): data}
    if type(data) is dict:
        rows = max((len(column) for column in data.values() if type(column) is list), default=1)
        return data, _names_in(model, [data]), rows
    limits.check_batch(len(data), 0)
    return data, _names_in(model, data), len(data)


def _names_in(model: Model, records: Sequence[Any]) -> set[str]:
    known, names = known_columns(model), set[str]()
    for row, record in enumerate(records):
        if type(record) is not dict:
            raise InvalidInput(f"row {row} must map column names to values, as row 0 does, not {shown(record)}")
        if not known.issuperset(record):
            raise unknown("column", next(name for name in record if name not in known), sorted(known))
        names.update(record)
    return names


def _lone_column(model: Model, message: LookupRequest) -> str:
    """The column that bare values are for."""
    others = [name for name in model.definition.inputs.used_columns() if name not in (message.context or ())]
    if len(others) != 1:
        raise InvalidInput(
            "values need the names of their columns, unless the model has just one outside the context; it has "
            f"{shown(others, 300)}"
        )
    return others[0]


def make_plain(model: Model, data: Any, names: Set[str]) -> None:
    """In these columns, decode base64 and put each tensor's values in order. The rest is for the model to refuse."""
    shapes = tensor_columns(model)
    if type(data) is list:
        places = ((record, name, name, row) for row, record in enumerate(data) for name in names & record.keys())
    else:
        places = (
            (data[name], row, name, row) for name in names if type(data[name]) is list for row in range(len(data[name]))
        )
    for holder, key, name, row in places:
        if type(holder[key]) in _NESTED:
            holder[key] = _plain(holder[key], shapes.get(name), name, row)


def make_context_plain(model: Model, context: dict[str, Any]) -> None:
    _names_in(model, [context])
    for name, value in context.items():
        if type(value) is dict or (type(value) is list and not _NESTED.isdisjoint(map(type, value))):
            context[name] = _plain(value, tensor_columns(model).get(name), name, None)


def _is_record(value: Any) -> bool:
    return type(value) is dict and not (len(value) == 1 and type(value.get("b64")) is str)


def _plain(value: Any, shape: Sequence[int] | None, column: str, row: int | None) -> Any:
    try:
        if type(value) is not list:
            return _decoded(value)
        return list(map(_decoded, flattened(value, shape) if shape else value))
    except ValueError as error:
        where = f"context column {column!r}" if row is None else f"column {column!r}, row {row}"
        raise BadValue(f"{where}: {error}") from None


def _decoded(value: Any) -> Any:
    if type(value) is not dict or _is_record(value):
        return value
    try:
        return base64.b64decode(value["b64"] + "=" * (-len(value["b64"]) % 4), validate=True)
    except ValueError:
        raise ValueError(f"{shown(value['b64'])} is not base64") from None
