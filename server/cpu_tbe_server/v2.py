"""The Open Inference Protocol, with Triton's extensions for binary tensors, the repository and statistics."""

import asyncio
import dataclasses
from collections import defaultdict
from typing import Any

from msgspec.json import Decoder

import cpu_tbe
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.live.interface import Refreshed
from cpu_tbe.live.positions import stream_fields
from cpu_tbe.model.model import Model
from cpu_tbe_server import examples
from cpu_tbe_server import v2_messages as m
from cpu_tbe_server.bodies import Body, decode_json
from cpu_tbe_server.calls import Call, Needs, Route, Service
from cpu_tbe_server.errors import Unsupported
from cpu_tbe_server.inference import answer, serving
from cpu_tbe_server.layout import read_request
from cpu_tbe_server.merging import Query, Result
from cpu_tbe_server.metrics import STAGES
from cpu_tbe_server.replies import Problem, Reply, encode, json_floats, json_reply
from cpu_tbe_server.signature import DENSE, SCORE, Signature, signature_of

_JSON_LENGTH = b"inference-header-content-length"
_BINARY = (b"content-type", b"application/octet-stream")
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "statistics"]
_PLATFORM = "cpu_tbe"
_INFERENCE_ROUTES = ("predict", "lookup", "infer")
_INDEX, _LOAD = Decoder(m.IndexRequest), Decoder(m.LoadRequest)


async def server_metadata(_call: Call) -> Reply:
    """The server's name, version and protocol extensions."""
    return json_reply(m.ServerMetadata("cpu-tbe", cpu_tbe.__version__, _EXTENSIONS))


async def health(_call: Call) -> Reply:
    """Needs no token and never queues. The server listens only once every model is loaded and compiled."""
    return json_reply(m.Health(live=True, ready=True))


async def model_ready(call: Call) -> Reply:
    """Whether this model, or this version of it, is being served."""
    serving(call)
    return json_reply(m.ModelReady(call.hosted.name, True))


def _tensors(signature: Signature) -> tuple[list[m.TensorMetadata], list[m.TensorMetadata]]:
    inputs = [m.TensorMetadata(DENSE, "FP32", [-1, signature.dense_width])] if signature.dense_width else []
    outputs = [m.TensorMetadata(SCORE, "FP32", [-1])] if signature.has_head else []
    for name, dim, weighted in zip(signature.features, signature.dims, signature.weighted, strict=True):
        inputs += [m.TensorMetadata(f"{name}__{role}", "INT64", [-1]) for role in ("values", "offsets")]
        inputs += [m.TensorMetadata(f"{name}__weights", "FP32", [-1])] * weighted
        outputs += [] if signature.has_head and name == SCORE else [m.TensorMetadata(name, "FP32", [-1, dim])]
    return inputs, outputs


async def model_metadata(call: Call) -> Reply:
    """The model's input and output tensors."""
    model, snapshot = serving(call)
    return json_reply(m.ModelMetadata(call.hosted.name, [str(snapshot)], _PLATFORM, *_tensors(signature_of(model))))


async def model_config(call: Call) -> Reply:
    """The same as Triton's ModelConfig. Values and offsets have no batch axis, so `max_batch_size` is 0."""
    inputs, outputs = (
        [{"name": tensor.name, "data_type": f"TYPE_{tensor.datatype}", "dims": tensor.shape} for tensor in tensors]
        for tensors in _tensors(signature_of(serving(call)[0]))
    )
    config = {"name": call.hosted.name, "platform": _PLATFORM, "backend": _PLATFORM, "max_batch_size": 0}
    return json_reply(config | {"input": inputs, "output": outputs})


def _split(call: Call) -> tuple[Body, Body]:
    """The JSON, and the tensors' bytes that follow it."""
    length = call.headers.get(_JSON_LENGTH)
    if length is None:
        return call.body, b""
    if not (length.isdigit() and len(length) < 20 and 0 < int(length) <= len(call.body)):
        raise InvalidInput(
            f"Inference-Header-Content-Length must be the length of the JSON, from 1 to the body's "
            f"{len(call.body):,} bytes, not {shown(length.decode('latin-1'))}"
        )
    view = memoryview(call.body)
    return view[: int(length)], view[int(length) :]


def parse_infer(call: Call, model: Model, signature: Signature, snapshot: int) -> Query:
    (layout, batch, request_id), name = read_request(signature, *_split(call), call.limits), call.hosted.name

    def reply(result: Result) -> Reply:
        outputs, blobs = [], []
        for output, feature, as_bytes in layout.outputs:
            array = result.scores if feature is None else result.embeddings[output]
            if as_bytes:
                outputs.append(m.OutputTensor(output, "FP32", array.shape, None, {"binary_data_size": array.nbytes}))
                blobs.append(array.ravel().data)
            else:
                outputs.append(m.OutputTensor(output, "FP32", array.shape, json_floats(array.ravel())))
        parameters = m.ReplyParameters(result.revision, **stream_fields(model, result.revision))
        head = encode(m.InferReply(name, str(snapshot), parameters, outputs, request_id))
        if not blobs:
            return Reply(head)
        return Reply(b"".join([head, *blobs]), (_BINARY, (_JSON_LENGTH, b"%d" % len(head))))

    return Query(model, batch, layout.scores, layout.embeddings, layout.json_floats, layout.binary_floats, reply)


async def infer(call: Call) -> Reply:
    """Scores or embeddings from row numbers and transformed dense values, as JSON or binary tensors."""
    return await answer(call, parse_infer)


async def repository_index(call: Call) -> Reply:
    """Every snapshot of every model. Only the one being served is READY."""

    def index() -> list[m.IndexEntry]:
        only_ready, entries = decode_json(call.body, _INDEX, call.limits).ready, []
        for name, hosted in call.service.models.items():
            status = hosted.live.status()
            for number in sorted({status.snapshot, *(() if only_ready else status.snapshots)}):
                state = ("READY", "") if number == status.snapshot else ("UNAVAILABLE", "not being served")
                entries.append(m.IndexEntry(name, str(number), *state))
        return entries

    return json_reply(await call.lane.in_thread(index))


async def repository_load(call: Call) -> Reply:
    """Refresh the model to its newest snapshot."""

    def load() -> Refreshed:
        for name in decode_json(call.body, _LOAD, call.limits).parameters or ():
            raise Unsupported(f"a load takes no parameter {shown(name)}: models come only from the server's folders")
        return call.hosted.live.refresh()

    return json_reply(await call.lane.in_thread(load))


async def repository_unload(_call: Call) -> Reply:
    """Always refused: the server's models are fixed at its start."""
    raise Unsupported("a model cannot be unloaded; restart the server without it")


def _statistics(service: Service, snapshots: dict[str, int]) -> Reply:
    """From the metrics, which are the sum over all workers."""
    totals: dict[tuple[str, str, str], float] = defaultdict(float)
    for family in service.metrics.registry.collect():
        for sample in family.samples:
            labels, part = sample.labels, sample.labels.get("stage", "")
            if labels.get("route") in _INFERENCE_ROUTES:
                part = "success" if labels.get("status") == "200" else "fail"
            totals[labels["model"], sample.name.removeprefix("cpu_tbe_"), part] += sample.value

    def entry(name: str) -> dict[str, Any]:
        def total(metric: str, part: str = "", scale: float = 1) -> int:
            return round(totals[name, metric, part] * scale)

        times = {
            part: {"count": total("request_seconds_count", part), "ns": total("request_seconds_sum", part, 1e9)}
            for part in ("success", "fail")
        }
        for stage in STAGES:
            times[stage] = {"count": total("batch_size_count"), "ns": total("stage_seconds_total", stage, 1e9)}
        return {
            "name": name,
            "version": str(snapshots[name]),
            "last_inference": total("last_inference_timestamp_seconds", scale=1e3),
            "inference_count": total("batch_size_sum"),
            "execution_count": total("merged_batch_size_count"),
            "inference_stats": times | {part: {"count": 0, "ns": 0} for part in ("cache_hit", "cache_miss")},
            "response_stats": {},
            "batch_stats": [],
            "memory_usage": [],
        }

    return json_reply(m.Statistics([entry(name) for name in snapshots]))


async def all_statistics(call: Call) -> Reply:
    """Counts and times for every model, since the server started."""
    snapshots = {name: hosted.live.current()[1] for name, hosted in call.service.models.items()}
    return await asyncio.to_thread(_statistics, call.service, snapshots)


async def model_statistics(call: Call) -> Reply:
    """Counts and times for one model, since the server started."""
    return await asyncio.to_thread(_statistics, call.service, {call.hosted.name: serving(call)[1]})


_MODEL, _REPOSITORY = "/v2/models/{name}", "/v2/repository/models/{name}"
_OF_A_MODEL = [
    Route("POST", f"{_MODEL}/infer", Needs.READ, infer, m.InferReply, m.InferRequest, examples.infer),
    Route("GET", _MODEL, Needs.READ, model_metadata, m.ModelMetadata),
    Route("GET", f"{_MODEL}/ready", Needs.READ, model_ready, m.ModelReady),
    Route("GET", f"{_MODEL}/config", Needs.READ, model_config, dict[str, Any]),
    Route("GET", f"{_MODEL}/stats", Needs.READ, model_statistics, m.Statistics),
]
ROUTES = [
    Route("GET", "/v2", Needs.READ, server_metadata, m.ServerMetadata),
    Route("GET", "/v2/health/live", Needs.NOTHING, health, m.Health),
    Route("GET", "/v2/health/ready", Needs.NOTHING, health, m.Health),
    Route("GET", "/v2/models/stats", Needs.READ, all_statistics, m.Statistics),
    *_OF_A_MODEL,
    *(dataclasses.replace(r, path=r.path.replace(_MODEL, _MODEL + "/versions/{version}")) for r in _OF_A_MODEL),
    Route(
        "POST",
        "/v2/repository/index",
        Needs.READ,
        repository_index,
        list[m.IndexEntry],
        m.IndexRequest,
        examples.nothing,
    ),
    Route("POST", f"{_REPOSITORY}/load", Needs.WRITE, repository_load, Refreshed, m.LoadRequest, examples.nothing),
    Route("POST", f"{_REPOSITORY}/unload", Needs.WRITE, repository_unload, Problem),
]
