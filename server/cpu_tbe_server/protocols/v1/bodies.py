"""From the body of a read to a query: to columns, in whichever form they came, and then to a batch."""

import math
import secrets
from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec.json import Decoder

from cpu_tbe.errors import Error, InvalidInput, unknown
from cpu_tbe.model.model import Model
from cpu_tbe_server.protocols.json_codec import check_json_limits, decode_json, join_bytes
from cpu_tbe_server.protocols.v1.arrow.stream import MARKER, read_stream
from cpu_tbe_server.protocols.v1.json_cells import DEPTH, read_json_columns
from cpu_tbe_server.protocols.v1.json_values import (
    columns_of,
    known_columns,
    make_context_plain,
    make_plain,
    tensor_columns,
)
from cpu_tbe_server.protocols.v1.messages import DEFAULT_SIGNATURE, LookupRequest, PredictRequest, SearchRequest
from cpu_tbe_server.service.per_model import feature_dims, output_shapes, padded_values
from cpu_tbe_server.service.query import BYTES_PER_JSON_FLOAT, Query
from cpu_tbe_server.service.request import Body
from cpu_tbe_server.service.settings import Limits
from cpu_tbe_server.service.steps import Steps

PREDICT, LOOKUP = Decoder(PredictRequest), Decoder(LookupRequest)
# Rough costs, in nanoseconds: of a byte or a value that is read natively, by msgspec or in Python.
_NATIVE_BYTE, _MSGSPEC_BYTE, _PYTHON_BYTE, _NATIVE_VALUE, _MSGSPEC_VALUE = 2, 10, 100, 30, 100
USUAL_NANOSECONDS_PER_BYTE = 7  # of all the steps together
# It takes the place of the columns that were read natively. Finding it again proves that they were the message's own.
_PLACEHOLDER = [secrets.randbits(62)]
_PLACEHOLDER_TEXT = str(_PLACEHOLDER).encode()


class Parsed(NamedTuple):
    query: Query
    outputs: tuple[str, ...]  # in the order asked
    by_row: bool
    top: int | None


class _Columns(NamedTuple):
    message: LookupRequest  # for all but its columns
    data: Any  # as `Model.encode` takes them
    names: Collection[str]
    rows: int
    nanoseconds: float  # to encode them


def parse_body(model: Model, limits: Limits, decoder: Decoder[Any], body: Body) -> Steps[Parsed]:
    """Each `yield` names the next step's cost, by which `Inference` runs it on the event loop or in a thread."""
    message, data = yield from read_columns(model, limits, decoder, body)
    return _to_query(model, limits, message, data)


def read_columns(model: Model, limits: Limits, decoder: Decoder[Any], body: Body) -> Steps[tuple[LookupRequest, Any]]:
    """The message, and its columns as `Model.encode` takes them. The last step is the cost of that call."""
    yield _NATIVE_BYTE * len(body)
    body = bytes(body) if isinstance(body, memoryview) else body
    start = body.find(MARKER[0])  # UTF-8 has no such byte, so this is where any JSON ends
    if body.startswith(b"ARROW1"):
        raise InvalidInput("the body is an Arrow file, or Feather; send the stream format, which has no footer")
    if start >= 0 and body.startswith(MARKER, start):
        columns = yield from _read_arrow(model, limits, decoder, memoryview(body), start)
    else:
        plain = yield from _read_plain_json(model, limits, decoder, body)
        columns = plain or (yield from _read_json(model, limits, decoder, body))
    padded = columns.rows * padded_values(model, columns.names)
    limits.check_batch(columns.rows, padded)
    yield columns.nanoseconds + _NATIVE_VALUE * padded
    return columns.message, columns.data


def _decode(model: Model, limits: Limits, decoder: Decoder[Any], text: Body) -> LookupRequest:
    message: LookupRequest = decode_json(text, decoder, limits)
    if message.context:
        make_context_plain(model, message.context)
    return message


def _read_plain_json(model: Model, limits: Limits, decoder: Decoder[Any], body: Body) -> Steps[_Columns | None]:
    """The usual request, read natively. None for any other, a bad one included, which `_read_json` then explains."""
    if len(body) > min(limits.max_json_values, limits.max_body_bytes) or limits.max_depth < DEPTH:
        check_json_limits(body, limits)
    if not (found := read_json_columns(body, len(known_columns(model)), limits.max_json_values)):
        return None
    columns, start, stop = found
    yield 2 * _MSGSPEC_BYTE * (len(body) - stop + start)
    try:
        message = _decode(model, limits, decoder, join_bytes([body[:start], _PLACEHOLDER_TEXT, body[stop:]]))
    except Error:
        return None
    if (message.instances, message.inputs) != ((_PLACEHOLDER, None) if columns.by_row else (None, _PLACEHOLDER)):
        return None
    cost = _NATIVE_VALUE * len(columns.cells.bounds) + _NATIVE_BYTE * len(body)
    return _Columns(message, columns, columns.names, columns.rows, cost)


def _read_json(model: Model, limits: Limits, decoder: Decoder[Any], body: bytes | bytearray) -> Steps[_Columns]:
    yield _MSGSPEC_BYTE * len(body)
    message = _decode(model, limits, decoder, body)
    if isinstance(message, SearchRequest) and message.vectors is not None:
        return _Columns(message, None, (), len(message.vectors), 0)
    data, names, rows = columns_of(model, message, limits)
    if unusual := names if b'"b64"' in body else names & tensor_columns(model).keys():
        yield _PYTHON_BYTE * len(body)
        make_plain(model, data, unusual)
    return _Columns(message, data, names, rows, _MSGSPEC_VALUE * rows * len(names) + _MSGSPEC_BYTE * len(body))


def _read_arrow(model: Model, limits: Limits, decoder: Decoder[Any], body: memoryview, start: int) -> Steps[_Columns]:
    yield 2 * _MSGSPEC_BYTE * start
    message = _decode(model, limits, decoder, body[:start])
    if message.instances is not None or message.inputs is not None:
        raise InvalidInput(
            "the columns are in the Arrow stream, so the JSON before it takes no `instances` or `inputs`"
        )
    columns, text_bytes = yield from read_stream(body[start:], known_columns(model), limits)
    cost = _NATIVE_VALUE * (len(columns.cells.cells) + len(columns.cells.bounds)) / 2 + _NATIVE_BYTE * text_bytes
    return _Columns(message, columns, columns.names, columns.rows, cost)


def _output_names(model: Model, message: PredictRequest) -> tuple[str, ...]:
    if message.signature_name not in ("", DEFAULT_SIGNATURE):
        raise unknown("signature_name", message.signature_name, [DEFAULT_SIGNATURE])
    if message.outputs is None or not model.definition.head:
        return model.default_outputs
    for name in message.outputs:
        if name not in output_shapes(model):
            raise unknown("output", name, output_shapes(model))
    return tuple(dict.fromkeys(message.outputs))


def _to_query(model: Model, limits: Limits, message: LookupRequest, data: Any) -> Parsed:
    names = _output_names(model, message) if isinstance(message, PredictRequest) else ()
    shapes, by_row = output_shapes(model), message.instances is not None
    outputs = names if len(names) < 2 else tuple(name for name in shapes if name in names)  # in any order, one program
    batch, top = model.encode(data, message.context, outputs), getattr(message, "top", None)
    if top and math.prod(shapes[names[0]]) != 1:
        raise InvalidInput(f"`top` goes by the first output, and {names[0]!r} is not one number; put another first")
    limits.check_batch(batch.size, len(batch.ids))
    if outputs:
        width = sum([math.prod(shapes[name]) for name in outputs])
        if by_row and len(outputs) > 1:  # each row repeats their names
            width += sum(2 + len(name.encode()) // BYTES_PER_JSON_FLOAT for name in outputs)
    else:
        width = sum(map(feature_dims(model).__getitem__, batch.features))
    floats = min(batch.size, top) * (width + 1) if top else batch.size * width
    return Parsed(Query(model, batch, outputs, embeddings=not outputs, json_floats=floats), names, by_row, top)
