"""The protocol's messages, by the numbers and types of the fields that we use. Others are passed over.

They are in a pool of their own, so a client's generated code can be in the same process. A request's nested messages
are declared as bytes, which is the same on the wire, so that each level is measured before it is decoded.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from cpu_tbe.errors import InvalidInput
from cpu_tbe_server.errors import TooLarge
from cpu_tbe_server.service.settings import Limits

SMALL_BYTES = 128 * 1024  # whatever such a message holds, decoding it takes little time and memory
MAX_FIELDS = 65_536
_PACKAGE = "cpu_tbe"
_Field = descriptor_pb2.FieldDescriptorProto
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5  # wire types
_OF_VARINTS = (_Field.TYPE_BOOL, _Field.TYPE_INT32, _Field.TYPE_INT64, _Field.TYPE_UINT32, _Field.TYPE_UINT64)

# Each field is its number, its type, with * if it repeats, and its name.
_FIELDS = {
    "Empty": "",
    "Flag": "1 bool value",
    "HealthRequest": "1 string service",
    "Health": "1 int32 status",
    "NamedModel": "1 string name, 2 string version",
    "ServerMetadata": "1 string name, 2 string version, 3 *string extensions",
    "TensorMetadata": "1 string name, 2 string datatype, 3 *int64 shape",
    "ModelMetadata": (
        "1 string name, 2 *string versions, 3 string platform, 4 *TensorMetadata inputs, 5 *TensorMetadata outputs"
    ),
    "Value": "1 bool bool_param, 2 int64 int64_param, 3 string string_param",  # one of these
    "Parameter": "1 string key, 2 Value value",  # an entry of a map
    "Contents": (
        "1 *bool bool_contents, 2 *int32 int_contents, 3 *int64 int64_contents, 4 *uint32 uint_contents, "
        "5 *uint64 uint64_contents, 6 *float fp32_contents, 7 *double fp64_contents, 8 *bytes bytes_contents"
    ),
    "InputTensor": "1 string name, 2 string datatype, 3 *int64 shape, 4 *bytes parameters, 5 *bytes contents",
    "RequestedOutput": "1 string name, 2 *bytes parameters",
    "InferRequest": (
        "1 string name, 2 string version, 3 string id, 4 *bytes parameters, 5 *bytes inputs, 6 *bytes outputs, "
        "7 *bytes raw_input_contents"
    ),
    "InferReply": (
        "1 string model_name, 2 string model_version, 3 string id, 4 *Parameter parameters, "
        "5 *TensorMetadata outputs, 6 *bytes raw_output_contents"
    ),
    "StreamReply": "1 string error_message, 2 bytes infer_response",
    "TensorConfig": "1 string name, 2 int32 data_type, 3 *int64 output_dims, 4 *int64 input_dims",
    "ModelConfig": (
        "1 string name, 2 string platform, 4 int32 max_batch_size, 5 *TensorConfig input, 6 *TensorConfig output, "
        "17 string backend"
    ),
    "ConfigReply": "1 ModelConfig config",
    "Duration": "1 uint64 count, 2 uint64 ns",
    "Durations": (
        "1 Duration success, 2 Duration fail, 3 Duration queue, 4 Duration compute_input, 5 Duration compute_infer, "
        "6 Duration compute_output, 7 Duration cache_hit, 8 Duration cache_miss"
    ),
    "ModelStatistics": (
        "1 string name, 2 string version, 3 uint64 last_inference, 4 uint64 inference_count, "
        "5 uint64 execution_count, 6 Durations inference_stats"
    ),
    "Statistics": "1 *ModelStatistics model_stats",
    "IndexRequest": "2 bool ready",
    "IndexEntry": "1 string name, 2 string version, 3 string state, 4 string reason",
    "Index": "1 *IndexEntry models",
    "LoadRequest": "2 string name, 3 *bytes parameters",
}
DATA_TYPES = {"TYPE_BOOL": 1, "TYPE_INT64": 9, "TYPE_FP32": 11, "TYPE_STRING": 13}  # in a TensorConfig


def _define() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name=f"{_PACKAGE}.proto", package=_PACKAGE, syntax="proto3")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for number, kind, field_name in map(str.split, filter(None, fields.split(","))):
            label = _Field.LABEL_REPEATED if kind.startswith("*") else _Field.LABEL_OPTIONAL
            field, kind = message.field.add(name=field_name, number=int(number), label=label), kind.lstrip("*")
            if kind in _FIELDS:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
            if name == "Value":  # so that 0 and false are sent too
                field.oneof_index = 0
        if name == "Value":
            message.oneof_decl.add(name="choice")
    defined = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(kind) for name, kind in defined.message_types_by_name.items()}


MESSAGES = _define()


def encode(kind: str, /, **fields: Any) -> bytes:
    encoded: bytes = MESSAGES[kind](**fields).SerializeToString()
    return encoded


def decode(kind: str, data: bytes, limits: Limits) -> Any:
    try:
        if len(data) > SMALL_BYTES:
            _check_size(MESSAGES[kind].DESCRIPTOR, data, limits)
        return MESSAGES[kind].FromString(data)
    except DecodeError as error:
        raise InvalidInput(f"the request is not a sound protobuf message: {error}") from None


def _check_size(descriptor: Any, data: bytes, limits: Limits) -> None:
    """A field of two bytes, or a number of one, takes many times that once it is decoded."""
    values = 0
    for count, (number, content) in enumerate(_fields(data)):
        if count == MAX_FIELDS:
            raise TooLarge(f"a message has over {MAX_FIELDS:,} fields; a tensor's values must be packed, or raw")
        if field := descriptor.fields_by_number.get(number):
            if field.type == _Field.TYPE_MESSAGE and len(content) > SMALL_BYTES:
                raise TooLarge(f"a parameter takes over {SMALL_BYTES:,} bytes")
            if field.type in _OF_VARINTS:
                values += int(np.count_nonzero(np.frombuffer(content, np.uint8) < 0x80))
    if values > limits.max_ids:
        raise TooLarge.beyond(f"a tensor has {values:,} integers", limits.max_ids, "max-ids")


def _fields(data: bytes) -> Iterator[tuple[int, memoryview]]:
    """Each one's number and bytes."""
    view, at = memoryview(data), 0
    while at < len(data):
        tag, start = _varint(data, at)
        if tag & 7 == _DELIMITED:
            size, start = _varint(data, start)
        elif tag & 7 == _VARINT:
            size = _varint(data, start)[1] - start
        elif tag & 7 in (_FIXED_32, _FIXED_64):
            size = 4 if tag & 7 == _FIXED_32 else 8
        else:
            raise DecodeError(f"it has a field of wire type {tag & 7}")
        at = start + size
        yield tag >> 3, view[start:at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError("a number does not end")
