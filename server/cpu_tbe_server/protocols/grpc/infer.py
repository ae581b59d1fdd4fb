"""ModelInfer: from its request to the layout that HTTP uses too, and from a result to its reply."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.model.model import Model, Result
from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.protocols.grpc.messages import SMALL_BYTES, decode, encode
from cpu_tbe_server.protocols.v2 import messages as v2
from cpu_tbe_server.protocols.v2.base_layout import Layout
from cpu_tbe_server.protocols.v2.layout import cached_layouts, layout_for, remember_layout
from cpu_tbe_server.protocols.v2.signature import signature_of
from cpu_tbe_server.service.inference import Inference
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Request
from cpu_tbe_server.service.settings import Limits

MAX_PARAMETERS, MAX_ID_LENGTH = 64, 1024
_FEW_NUMBERS = 64
_MAX_CACHED_BYTES = SMALL_BYTES // 2
# For a tensor that is not raw: each datatype's field, and the datatype of the values there.
_CONTENTS = {
    "BOOL": ("bool_contents", "BOOL", "?"),
    "INT64": ("int64_contents", "INT64", "q"),
    "UINT64": ("uint64_contents", "UINT64", "Q"),
    "FP32": ("fp32_contents", "FP32", "f"),
    "FP64": ("fp64_contents", "FP64", "d"),
}
_CONTENTS |= dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "INT32", "i"))
_CONTENTS |= dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "UINT32", "I"))


async def infer(request: Request, message: Any) -> bytes:
    inference = await Inference.start(request)
    query, layout = await inference.parse(parse_infer, inference.model, message, request.limits)
    result = await inference.run(query)
    return await inference.reply(encode_infer, inference, result, layout, request.served.name, message.id)


def parse_infer(model: Model, message: Any, limits: Limits) -> tuple[Query, Layout]:
    signature, inputs, raw = signature_of(model), message.inputs, message.raw_input_contents
    if len(inputs) > len(signature.raw_inputs) or len(message.outputs) > len(signature.outputs):
        raise InvalidInput(
            f"the request has {len(inputs):,} inputs and {len(message.outputs):,} outputs, which is more than the "
            "model has"
        )
    if len(raw) not in (0, len(inputs)):
        raise InvalidInput(f"there are {len(inputs):,} inputs, but {len(raw):,} entries of raw_input_contents")
    if len(message.id) > MAX_ID_LENGTH:
        raise InvalidInput(f"the request's id has over {MAX_ID_LENGTH:,} characters")
    options = parameters_in(message.parameters, limits) if message.parameters else {}
    ours: dict[str, Any] = {name: options[name] for name in ("outputs_of", "inputs_are", "context") if name in options}
    # Callers repeat their tensors' descriptions. Those are the key to the layout, and raw tensors' are not decoded.
    described, outputs, pieces = tuple(inputs[:]), tuple(message.outputs[:]), raw[:]
    if described and not pieces:
        described, pieces = zip(*[_without_contents(data, limits) for data in described], strict=True)
    key = (described, outputs, *ours.items(), *map(len, pieces))
    if not (layout := cached_layouts(model).get(key)):
        content: dict[str, Any] = {
            "inputs": [_input(data, len(piece), limits) for data, piece in zip(described, pieces, strict=True)],
            "outputs": [_output(data, limits) for data in outputs],
            "parameters": {"binary_data_output": True, **ours},
        }
        try:
            layout = layout_for(model, msgspec.convert(content, v2.InferRequest), limits)
        except msgspec.ValidationError as error:
            raise InvalidInput(str(error)) from None
        if sum(map(len, described + outputs)) <= _MAX_CACHED_BYTES:
            remember_layout(model, key, layout)
    return layout.read(model, (), b"".join(pieces)), layout


def parameters_in(entries: Sequence[bytes], limits: Limits) -> dict[str, Any]:
    if len(entries) > MAX_PARAMETERS:
        raise TooLarge(f"there are {len(entries):,} parameters in one place; the limit is {MAX_PARAMETERS}")
    found = {}
    for entry in (decode("Parameter", data, limits) for data in entries):
        choice = entry.value.WhichOneof("choice")
        found[entry.key] = getattr(entry.value, choice) if choice else None
    return found


def _without_contents(data: bytes, limits: Limits) -> tuple[bytes, bytes]:
    """A tensor as it would be if it were raw, and its values' bytes."""
    tensor, values = decode("InputTensor", data, limits), b""
    contents = decode("Contents", b"".join(tensor.contents[:]), limits)
    if (datatype := tensor.datatype) == "BYTES":
        values = b"".join([len(text).to_bytes(4, "little") + text for text in contents.bytes_contents])
    elif datatype in _CONTENTS:
        field, tensor.datatype, code = _CONTENTS[datatype]
        numbers = getattr(contents, field)  # NumPy takes a while to start, and Python an object for each number
        few = len(numbers) < _FEW_NUMBERS
        values = struct.pack(f"<{len(numbers)}{code}", *numbers[:]) if few else np.array(numbers, f"<{code}").tobytes()
    tensor.ClearField("contents")
    return tensor.SerializeToString(), values


def _input(data: bytes, size: int, limits: Limits) -> dict[str, Any]:
    """As HTTP would describe a binary tensor."""
    tensor = decode("InputTensor", data, limits)
    if any(tensor.contents):
        raise InvalidInput(f"input {shown(tensor.name)} has `contents`, and the request has raw_input_contents too")
    parameters = parameters_in(tensor.parameters, limits) | {"binary_data_size": size}
    shape = tensor.shape[: v2.MAX_AXES + 1]
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": shape, "parameters": parameters}


def _output(data: bytes, limits: Limits) -> dict[str, Any]:
    output = decode("RequestedOutput", data, limits)
    return {"name": output.name, "parameters": parameters_in(output.parameters, limits) | {"binary_data": True}}


def encode_infer(inference: Inference, result: Result, layout: Layout, name: str, request_id: str) -> bytes:
    results = list(layout.results(result))
    outputs = tuple([(output, v2.DATATYPES[array.dtype], array.shape) for output, array, _ in results])
    start = _start_of_reply(name, inference.snapshot, tuple(inference.revision_fields(result).items()), outputs)
    return start + encode("InferReply", id=request_id, raw_output_contents=[array.tobytes() for _, array, _ in results])


@functools.lru_cache(256)
def _start_of_reply(
    name: str, snapshot: int, parameters: tuple[tuple[str, Any], ...], outputs: tuple[tuple[str, str, Any], ...]
) -> bytes:
    """The fields that repeat from one reply to the next. Two messages end to end read as one."""
    return encode(
        "InferReply",
        model_name=name,
        model_version=str(snapshot),
        parameters=[
            {"key": key, "value": {"bool_param" if isinstance(value, bool) else "int64_param": value}}
            for key, value in parameters
            if value is not None
        ],
        outputs=[{"name": output, "datatype": datatype, "shape": shape} for output, datatype, shape in outputs],
    )
