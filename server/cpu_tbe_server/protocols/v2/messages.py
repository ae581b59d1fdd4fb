"""The Open Inference Protocol's messages. Its clients add fields of their own, so unknown ones are ignored."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Raw, Struct, field

MAX_AXES = 8
_Length = Annotated[int, Meta(ge=0, lt=2**31)]
DATATYPES = {np.dtype(dtype): name for dtype, name in (("f4", "FP32"), ("f8", "FP64"), ("i8", "INT64"), ("?", "BOOL"))}
_ARRAY = {"type": "array", "items": {"type": ["number", "boolean", "string", "array"]}}


class InputParameters(Struct, frozen=True, gc=False):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    shared_memory_region: Annotated[str, Meta(max_length=256)] | None = None


class InputTensor(Struct, gc=False):
    name: str
    datatype: str
    shape: Annotated[tuple[_Length, ...], Meta(min_length=1, max_length=MAX_AXES)]
    data: Annotated[Raw, Meta(extra_json_schema=_ARRAY)] = field(default_factory=Raw)
    parameters: InputParameters | None = None


class OutputParameters(Struct, frozen=True, gc=False):
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: Annotated[str, Meta(max_length=256)] | None = None


class RequestedOutput(Struct, frozen=True, gc=False):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(Struct, frozen=True, gc=False):
    binary_data_output: bool = False
    outputs_of: Literal["head", "features"] | None = None  # ours: whose names the outputs have, where they could clash
    inputs_are: Literal["raw", "transformed"] | None = None  # ours: needed wherever a tensor could be either
    context: Annotated[str, Meta(max_length=16_384)] = ""  # ours: the inputs that all samples share, between commas


class InferRequest(Struct, gc=False):
    inputs: list[InputTensor]
    outputs: tuple[RequestedOutput, ...] | None = None
    parameters: RequestParameters | None = None
    id: Annotated[str, Meta(max_length=1024)] | None = None


class OutputTensor(Struct, omit_defaults=True):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: list[float | bool] | None = None
    parameters: dict[str, int] | None = None


class ReplyParameters(Struct, omit_defaults=True):
    revision: int
    position: int | None = None  # only a replica gives `position` and `stale`
    stale: bool | None = None


class InferReply(Struct, omit_defaults=True):
    model_name: str
    model_version: str
    parameters: ReplyParameters
    outputs: list[OutputTensor]
    id: str | None = None


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


class Health(Struct):
    live: bool
    ready: bool


class TensorMetadata(Struct):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ModelReady(Struct):
    name: str
    ready: bool


class IndexRequest(Struct):
    ready: bool = False


class IndexEntry(Struct):
    name: str
    version: str
    state: str
    reason: str


class LoadRequest(Struct):
    parameters: dict[str, Any] | None = None


class Statistics(Struct):
    model_stats: list[dict[str, Any]]
