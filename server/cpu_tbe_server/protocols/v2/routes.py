"""The protocol over HTTP, with Triton's extensions for binary tensors, the repository and statistics."""

import dataclasses
from typing import Any

from msgspec.json import Decoder

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.live.interface import Refreshed
from cpu_tbe.model.model import Model, Result
from cpu_tbe.system.arrays import UINT8
from cpu_tbe_server.errors import Unhealthy
from cpu_tbe_server.protocols.http.routes import ErrorReply, HttpRequest, Reply, Route
from cpu_tbe_server.protocols.json_codec import decode_json, encode_json, join_bytes, json_floats
from cpu_tbe_server.protocols.v2 import answers
from cpu_tbe_server.protocols.v2 import messages as m
from cpu_tbe_server.protocols.v2.base_layout import Layout
from cpu_tbe_server.protocols.v2.layout import cached_layouts, layout_for, remember_layout
from cpu_tbe_server.protocols.v2.signature import example_request
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.inference import Inference
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Body

_JSON_LENGTH, _BINARY = b"inference-header-content-length", (b"content-type", b"application/octet-stream")
_MAX_CACHED_JSON_BYTES = 64 * 1024
_INFER, _INDEX, _LOAD = Decoder(m.InferRequest), Decoder(m.IndexRequest), Decoder(m.LoadRequest)


async def infer(request: HttpRequest) -> Reply:
    """Outputs or embeddings for JSON or binary tensors, of raw values or of row numbers and transformed floats."""
    inference = await Inference.start(request)
    query, layout, request_id = await inference.parse(parse_infer, request, inference.model)
    result = await inference.run(query)
    return await inference.reply(encode_infer, inference, result, layout, request.served.name, request_id)


def parse_infer(request: HttpRequest, model: Model) -> tuple[Query, Layout, str | None]:
    """The query, the layout of its tensors, and the id that the caller gave it."""
    text, binary = _split_body(request)
    # Where every tensor is binary, the JSON itself repeats. It is then the key to the layout, and is not decoded.
    key = bytes(text) if binary and len(text) <= _MAX_CACHED_JSON_BYTES else None
    if key and (layout := cached_layouts(model).get(key)):
        return layout.read(model, (), binary), layout, None
    message = decode_json(text, _INFER, request.limits)
    layout = layout_for(model, message, request.limits)
    if key and message.id is None and not layout.has_json:
        remember_layout(model, key, layout)
    return layout.read(model, message.inputs, binary), layout, message.id


def _split_body(request: HttpRequest) -> tuple[Body, Body]:
    """The JSON, and the tensors' bytes that follow it."""
    length, body = request.headers.get(_JSON_LENGTH), request.body
    if length is None:
        return body, b""
    if not (length.isdigit() and len(length) < 20 and 0 < int(length) <= len(body)):
        raise InvalidInput(
            f"Inference-Header-Content-Length must be the length of the JSON, from 1 to the body's "
            f"{len(body):,} bytes, not {shown(length.decode('latin-1'))}"
        )
    view = memoryview(body)
    return view[: int(length)], view[int(length) :]


def encode_infer(inference: Inference, result: Result, layout: Layout, name: str, request_id: str | None) -> Reply:
    outputs, binary = [], []
    for output, array, is_binary in layout.results(result):
        datatype = m.DATATYPES[array.dtype]
        if is_binary:
            outputs.append(m.OutputTensor(output, datatype, array.shape, None, {"binary_data_size": array.nbytes}))
            binary.append(array.ravel().view(UINT8).data)
        else:
            outputs.append(m.OutputTensor(output, datatype, array.shape, json_floats(array.ravel())))
    parameters = m.ReplyParameters(**inference.revision_fields(result))
    text = encode_json(m.InferReply(name, str(inference.snapshot), parameters, outputs, request_id))
    return Reply(join_bytes([text, *binary]), (_BINARY, (_JSON_LENGTH, b"%d" % len(text)))) if binary else Reply(text)


async def health(request: HttpRequest) -> m.Health:
    """Needs no token and never queues. The server listens only once every model is loaded and compiled."""
    if why := request.service.health.why_not_ready():
        raise Unhealthy(why)
    return m.Health(live=True, ready=True)


async def live(request: HttpRequest) -> m.Health:
    """Needs no token and never queues. It fails only where a restart would help."""
    if why := request.service.health.why_not_live():
        raise Unhealthy(why)
    return m.Health(live=True, ready=not request.service.health.why_not_ready())


def repository_index(request: HttpRequest) -> list[m.IndexEntry]:
    """Every snapshot of every model. Only those being served are READY."""
    return answers.repository_index(request, decode_json(request.body, _INDEX, request.limits).ready)


def repository_load(request: HttpRequest) -> Refreshed:
    """Refresh the model to its newest snapshot."""
    parameters = decode_json(request.body, _LOAD, request.limits).parameters
    return answers.repository_load(request, parameters or ())


_MODEL, _READ, _WRITE = "/v2/models/{name}", Permission.READ, Permission.WRITE
_MODEL_ROUTES = [
    Route("POST", f"{_MODEL}/infer", _READ, infer, m.InferReply, m.InferRequest, example_request),
    Route("GET", _MODEL, _READ, answers.model_metadata, m.ModelMetadata),
    Route("GET", f"{_MODEL}/ready", _READ, answers.model_ready, m.ModelReady),
    Route("GET", f"{_MODEL}/config", _READ, answers.model_config, dict[str, Any]),
    Route("GET", f"{_MODEL}/stats", _READ, answers.model_statistics, m.Statistics),
]
ROUTES = [
    Route("GET", "/v2", _READ, answers.server_metadata, m.ServerMetadata),
    Route("GET", "/v2/health/live", Permission.OPEN, live, m.Health, label="health"),
    Route("GET", "/v2/health/ready", Permission.OPEN, health, m.Health),
    Route("GET", "/v2/models/stats", _READ, answers.all_statistics, m.Statistics),
    *_MODEL_ROUTES,
    *(dataclasses.replace(r, path=r.path.replace(_MODEL, _MODEL + "/versions/{version}")) for r in _MODEL_ROUTES),
    dataclasses.replace(_MODEL_ROUTES[0], path=_MODEL + "/labels/{label}/infer"),
    Route("POST", "/v2/repository/index", _READ, repository_index, list[m.IndexEntry], m.IndexRequest),
    Route("POST", "/v2/repository/models/{name}/load", _WRITE, repository_load, Refreshed, m.LoadRequest),
    Route("POST", "/v2/repository/models/{name}/unload", _WRITE, answers.repository_unload, ErrorReply),
]
