"""What the protocol answers to all but an inference, over HTTP and gRPC alike. Docstrings go into /docs."""

from collections.abc import Iterable
from typing import Any, NoReturn

import cpu_tbe
from cpu_tbe.errors import shown
from cpu_tbe.live.interface import Refreshed
from cpu_tbe_server.errors import Unhealthy, Unsupported
from cpu_tbe_server.protocols.v2 import messages as m
from cpu_tbe_server.protocols.v2.signature import signature_of
from cpu_tbe_server.protocols.v2.statistics import statistics
from cpu_tbe_server.service.request import Request

_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository", "statistics"]
_PLATFORM = "cpu_tbe"


def server_metadata(_request: Request) -> m.ServerMetadata:
    """The server's name, version and protocol extensions."""
    return m.ServerMetadata("cpu-tbe", cpu_tbe.__version__, _EXTENSIONS)


async def model_ready(request: Request) -> m.ModelReady:
    """Whether this model, or this version of it, is being served."""
    request.current()  # refuses any other version
    if why := request.service.health.why_not_ready(request.served.name):
        raise Unhealthy(why)
    return m.ModelReady(request.served.name, True)


def model_metadata(request: Request) -> m.ModelMetadata:
    """The model's input and output tensors."""
    signature = signature_of(request.current().model)
    versions = list(map(str, request.served.numbers()))
    return m.ModelMetadata(request.served.name, versions, _PLATFORM, signature.listed_inputs, signature.listed_outputs)


def _config_type(datatype: str) -> str:
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


def model_config(request: Request) -> dict[str, Any]:
    """The same as Triton's ModelConfig. Values and offsets have no batch axis, so `max_batch_size` is 0."""
    signature = signature_of(request.current().model)
    inputs, outputs = (
        [{"name": tensor.name, "data_type": _config_type(tensor.datatype), "dims": tensor.shape} for tensor in tensors]
        for tensors in (signature.listed_inputs, signature.listed_outputs)
    )
    config = {"name": request.served.name, "platform": _PLATFORM, "backend": _PLATFORM, "max_batch_size": 0}
    return config | {"input": inputs, "output": outputs}


def all_statistics(request: Request) -> m.Statistics:
    """Counts and times for every model, since the server started."""
    snapshots = {name: served.live.current().snapshot for name, served in request.service.models.items()}
    return statistics(request.service.metrics, snapshots)


def model_statistics(request: Request) -> m.Statistics:
    """Counts and times for one model, since the server started."""
    return statistics(request.service.metrics, {request.served.name: request.current().snapshot})


def repository_index(request: Request, only_ready: bool) -> list[m.IndexEntry]:
    entries = []
    for name, served in request.service.models.items():
        ready = set(served.numbers())
        for number in sorted(ready.union(() if only_ready else served.live.status().snapshots)):
            state = ("READY", "") if number in ready else ("UNAVAILABLE", "not being served")
            entries.append(m.IndexEntry(name, str(number), *state))
    return entries


def repository_load(request: Request, parameters: Iterable[str]) -> Refreshed:
    for name in parameters:
        raise Unsupported(f"a load takes no parameter {shown(name)}: models come only from the server's folders")
    return request.served.live.refresh()


def repository_unload(_request: Request) -> NoReturn:
    """Always refused: the server's models are fixed at its start."""
    raise Unsupported("a model cannot be unloaded; restart the server without it")
