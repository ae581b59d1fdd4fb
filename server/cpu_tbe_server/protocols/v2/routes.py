"""The protocol over HTTP, with Triton's extensions for binary tensors, the repository and statistics."""

import dataclasses
from typing import Any

from msgspec.json import Decoder

import cpu_tbe
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.live.interface import Refreshed
from cpu_tbe.model.model import Model, Result
from cpu_tbe.system.arrays import UINT8
from cpu_tbe_server.errors import Unhealthy, Unsupported
from cpu_tbe_server.protocols.http.routes import ErrorReply, HttpRequest, Reply, Route, json_reply
from cpu_tbe_server.protocols.json_codec import decode_json, encode_json, join_bytes, json_floats
from cpu_tbe_server.protocols.v2 import messages as m
from cpu_tbe_server.protocols.v2.layout import Layout, cached_layouts, layout_for, remember_layout
from cpu_tbe_server.protocols.v2.signature import example_request, signature_of
from cpu_tbe_server.protocols.v2.statistics import statistics
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.inference import Inference
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Body

_JSON_LENGTH, _BINARY = b"inference-header-content-length", (b"content-type", b"application/octet-stream")
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "statistics"]
_PLATFORM = "cpu_tbe"
_MAX_CACHED_JSON_BYTES = 64 * 1024
_INFER, _INDEX, _LOAD = Decoder(m.InferRequest), Decoder(m.IndexRequest), Decoder(m.LoadRequest)


async def infer(request: HttpRequest) -> Reply:
    """Outputs or embeddings from row numbers and transformed dense values, as JSON or binary tensors."""
    inference = await Inference.start(request)
    query, layout, request_id = await inference.parse(parse_infer, request, inference.model)
    result = await inference.run(query)
    return await inference.encode(encode_infer, inference, result, layout, request.served.name, request_id)


def parse_infer(request: HttpRequest, model: Model) -> tuple[Query, Layout, str | None]:
    """The query, the layout of its tensors, and the id that the caller gave it."""
    text, binary = _split_body(request)
    # Where every tensor is binary, the JSON itself repeats. It is then the key to the layout, and is not decoded.
    key = bytes(text) if binary and len(text) <= _MAX_CACHED_JSON_BYTES else None
    if key and (layout := cached_layouts(model).get(key)):
        return layout.read(model, (), binary), layout, None
    message = decode_json(text, _INFER, request.limits)
    layout = layout_for(model, message, request.limits)
    if key and message.id is None and not layout.json_inputs:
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
        if is_binary:
            outputs.append(m.OutputTensor(output, "FP32", array.shape, None, {"binary_data_size": array.nbytes}))
            binary.append(array.ravel().view(UINT8).data)
        else:
            outputs.append(m.OutputTensor(output, "FP32", array.shape, json_floats(array.ravel())))
    parameters = m.ReplyParameters(**inference.revision_fields(result))
    text = encode_json(m.InferReply(name, str(inference.snapshot), parameters, outputs, request_id))
    return Reply(join_bytes([text, *binary]), (_BINARY, (_JSON_LENGTH, b"%d" % len(text)))) if binary else Reply(text)


async def server_metadata(_request: HttpRequest) -> Reply:
    """The server's name, version and protocol extensions."""
    return json_reply(m.ServerMetadata("cpu-tbe", cpu_tbe.__version__, _EXTENSIONS))


async def health(request: HttpRequest) -> Reply:
    """Needs no token and never queues. The server listens only once every model is loaded and compiled."""
    if why := request.service.health.why_not_ready():
        raise Unhealthy(why)
    return json_reply(m.Health(live=True, ready=True))


async def live(request: HttpRequest) -> Reply:
    """Needs no token and never queues. It fails only where a restart would help."""
    if why := request.service.health.why_not_live():
        raise Unhealthy(why)
    return json_reply(m.Health(live=True, ready=not request.service.health.why_not_ready()))


async def model_ready(request: HttpRequest) -> Reply:
    """Whether this model, or this version of it, is being served."""
    request.current()  # refuses any other version
    if why := request.service.health.why_not_ready(request.served.name):
        raise Unhealthy(why)
    return json_reply(m.ModelReady(request.served.name, True))


async def model_metadata(request: HttpRequest) -> Reply:
    """The model's input and output tensors."""
    model, snapshot = request.current()
    tensors = signature_of(model).listed_inputs, signature_of(model).listed_outputs
    return json_reply(m.ModelMetadata(request.served.name, [str(snapshot)], _PLATFORM, *tensors))


async def model_config(request: HttpRequest) -> Reply:
    """The same as Triton's ModelConfig. Values and offsets have no batch axis, so `max_batch_size` is 0."""
    signature = signature_of(request.current().model)
    inputs, outputs = (
        [{"name": tensor.name, "data_type": f"TYPE_{tensor.datatype}", "dims": tensor.shape} for tensor in tensors]
        for tensors in (signature.listed_inputs, signature.listed_outputs)
    )
    config = {"name": request.served.name, "platform": _PLATFORM, "backend": _PLATFORM, "max_batch_size": 0}
    return json_reply(config | {"input": inputs, "output": outputs})


def all_statistics(request: HttpRequest) -> Reply:
    """Counts and times for every model, since the server started."""
    snapshots = {name: served.live.current().snapshot for name, served in request.service.models.items()}
    return json_reply(statistics(request.service.metrics, snapshots))


def model_statistics(request: HttpRequest) -> Reply:
    """Counts and times for one model, since the server started."""
    return json_reply(statistics(request.service.metrics, {request.served.name: request.current().snapshot}))


def repository_index(request: HttpRequest) -> Reply:
    """Every snapshot of every model. Only the one being served is READY."""
    only_ready, entries = decode_json(request.body, _INDEX, request.limits).ready, []
    for name, served in request.service.models.items():
        status = served.live.status()
        for number in sorted({status.snapshot, *(() if only_ready else status.snapshots)}):
            state = ("READY", "") if number == status.snapshot else ("UNAVAILABLE", "not being served")
            entries.append(m.IndexEntry(name, str(number), *state))
    return json_reply(entries)


def repository_load(request: HttpRequest) -> Reply:
    """Refresh the model to its newest snapshot."""
    for name in decode_json(request.body, _LOAD, request.limits).parameters or ():
        raise Unsupported(f"a load takes no parameter {shown(name)}: models come only from the server's folders")
    return json_reply(request.served.live.refresh())


async def repository_unload(_request: HttpRequest) -> Reply:
    """Always refused: the server's models are fixed at its start."""
    raise Unsupported("a model cannot be unloaded; restart the server without it")


_MODEL, _READ, _WRITE = "/v2/models/{name}", Permission.READ, Permission.WRITE
_MODEL_ROUTES = [
    Route("POST", f"{_MODEL}/infer", _READ, infer, m.InferReply, m.InferRequest, example_request),
    Route("GET", _MODEL, _READ, model_metadata, m.ModelMetadata),
    Route("GET", f"{_MODEL}/ready", _READ, model_ready, m.ModelReady),
    Route("GET", f"{_MODEL}/config", _READ, model_config, dict[str, Any]),
    Route("GET", f"{_MODEL}/stats", _READ, model_statistics, m.Statistics),
]
ROUTES = [
    Route("GET", "/v2", _READ, server_metadata, m.ServerMetadata),
    Route("GET", "/v2/health/live", Permission.NONE, live, m.Health, label="health"),
    Route("GET", "/v2/health/ready", Permission.NONE, health, m.Health),
    Route("GET", "/v2/models/stats", _READ, all_statistics, m.Statistics),
    *_MODEL_ROUTES,
    *(dataclasses.replace(r, path=r.path.replace(_MODEL, _MODEL + "/versions/{version}")) for r in _MODEL_ROUTES),
    Route("POST", "/v2/repository/index", _READ, repository_index, list[m.IndexEntry], m.IndexRequest),
    Route("POST", "/v2/repository/models/{name}/load", _WRITE, repository_load, Refreshed, m.LoadRequest),
    Route("POST", "/v2/repository/models/{name}/unload", _WRITE, repository_unload, ErrorReply),
]
