"""The methods, and their table. Each encodes what the route of the same name answers over HTTP."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import to_builtins

from cpu_tbe.errors import shown
from cpu_tbe_server.errors import Unhealthy, UnknownModel, UnknownService, UnknownVersion
from cpu_tbe_server.protocols.grpc.infer import infer, parameters_in
from cpu_tbe_server.protocols.grpc.messages import DATA_TYPES, MESSAGES, encode
from cpu_tbe_server.protocols.v2 import answers
from cpu_tbe_server.service.access import Permission
from cpu_tbe_server.service.request import Request

_SERVING, _NOT_SERVING = 1, 2


@dataclass(frozen=True)
class Method:
    """An `async def` handler runs on the event loop and must not block. A plain `def` runs in a thread."""

    permission: Permission
    handler: Callable[[Request, Any], Any]  # gives the reply's bytes
    request_type: str | None = None  # None: the request is not even read
    label: str | None = None  # for metrics, if not the handler's name
    names_model: bool = False
    queues: bool = False

    @cached_property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.handler)


async def live(request: Request, _message: None) -> bytes:
    return encode("Flag", value=not request.service.health.why_not_live())


async def ready(request: Request, _message: None) -> bytes:
    return encode("Flag", value=not request.service.health.why_not_ready())


async def standard_health(request: Request, message: Any) -> bytes:
    if message.service not in ("", _INFERENCE[1:]):
        raise UnknownService(f"there is no service {shown(message.service)}; name {_INFERENCE[1:]}, or none")
    return encode("Health", status=_NOT_SERVING if request.service.health.why_not_ready() else _SERVING)


async def model_ready(request: Request, message: Any) -> bytes:
    with contextlib.suppress(UnknownModel, UnknownVersion, Unhealthy):
        request.select_model(message.name, message.version or None)
        return encode("Flag", value=(await answers.model_ready(request)).ready)
    return encode("Flag", value=False)


async def server_metadata(request: Request, _message: None) -> bytes:
    return encode("ServerMetadata", **to_builtins(answers.server_metadata(request)))


async def model_metadata(request: Request, _message: Any) -> bytes:
    return encode("ModelMetadata", **to_builtins(answers.model_metadata(request)))


async def model_config(request: Request, _message: Any) -> bytes:
    config = answers.model_config(request)
    for side in ("input", "output"):
        config[side] = [
            {"name": tensor["name"], "data_type": DATA_TYPES[tensor["data_type"]], f"{side}_dims": tensor["dims"]}
            for tensor in config[side]
        ]
    return encode("ConfigReply", config=config)


def model_statistics(request: Request, message: Any) -> bytes:
    if message.name:
        request.select_model(message.name, message.version or None)
    found = answers.model_statistics(request) if message.name else answers.all_statistics(request)
    fields = MESSAGES["ModelStatistics"].DESCRIPTOR.fields_by_name  # the others are empty
    return encode("Statistics", model_stats=[{name: entry[name] for name in fields} for entry in found.model_stats])


def repository_index(request: Request, message: Any) -> bytes:
    return encode("Index", models=to_builtins(answers.repository_index(request, message.ready)))


def repository_load(request: Request, message: Any) -> bytes:
    request.select_model(message.name, None)
    answers.repository_load(request, parameters_in(message.parameters, request.limits))
    return encode("Empty")


async def repository_unload(request: Request, _message: None) -> bytes:
    answers.repository_unload(request)


_INFERENCE, _READ, _WRITE = "/inference.GRPCInferenceService", Permission.READ, Permission.WRITE
INFER = Method(_READ, infer, "InferRequest", names_model=True, queues=True)
STREAM_INFER_PATH = f"{_INFERENCE}/ModelStreamInfer"
METHODS = {
    "/grpc.health.v1.Health/Check": Method(Permission.OPEN, standard_health, "HealthRequest", label="health"),
    f"{_INFERENCE}/ServerLive": Method(Permission.OPEN, live, label="health"),
    f"{_INFERENCE}/ServerReady": Method(Permission.OPEN, ready, label="health"),
    f"{_INFERENCE}/ServerMetadata": Method(_READ, server_metadata),
    f"{_INFERENCE}/ModelReady": Method(_READ, model_ready, "NamedModel"),
    f"{_INFERENCE}/ModelMetadata": Method(_READ, model_metadata, "NamedModel", names_model=True),
    f"{_INFERENCE}/ModelConfig": Method(_READ, model_config, "NamedModel", names_model=True),
    f"{_INFERENCE}/ModelStatistics": Method(_READ, model_statistics, "NamedModel"),
    f"{_INFERENCE}/ModelInfer": INFER,
    f"{_INFERENCE}/RepositoryIndex": Method(_READ, repository_index, "IndexRequest", queues=True),
    f"{_INFERENCE}/RepositoryModelLoad": Method(_WRITE, repository_load, "LoadRequest", queues=True),
    f"{_INFERENCE}/RepositoryModelUnload": Method(_WRITE, repository_unload),
}
