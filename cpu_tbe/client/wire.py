"""Arguments into request bodies, and replies into arrays or errors."""

import itertools
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.client.connections import Response
from cpu_tbe.client.errors import ServerError
from cpu_tbe.errors import (
    BadId,
    BadOffsets,
    BadValue,
    Error,
    InvalidInput,
    StaleVectors,
    TableFull,
    UnknownItem,
    UnknownName,
    shown,
)
from cpu_tbe.inputs.python_values import PACKING_ERRORS, pack
from cpu_tbe.system.arrays import Array, as_array, as_floats, as_integers

Ids = Mapping[str, ArrayLike | tuple[ArrayLike, ...]]  # by feature; `Client.predict` gives the shapes
Dense = ArrayLike | Mapping[str, ArrayLike] | None

JSON, BINARY = {"Content-Type": "application/json"}, {"Content-Type": "application/octet-stream"}
ARROW = {"Content-Type": "application/vnd.apache.arrow.stream"}
_JSON_LENGTH = "inference-header-content-length"
_DATATYPES = {"int32": "INT32", "int64": "INT64", "float32": "FP32", "float64": "FP64", "bool": "BOOL"}
_DTYPES = {datatype: np.dtype(name) for name, datatype in _DATATYPES.items()}
_LIBRARY_ERRORS = {
    kind.code: kind
    for kind in (InvalidInput, BadId, BadOffsets, BadValue, UnknownName, UnknownItem, TableFull, StaleVectors)
}
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Scalar = str | int | _Finite | bool | None


class _Plain(msgspec.Struct, array_like=True):
    """Lists of values that are in JSON what they are to the library. msgspec prepares a struct's check only once."""

    lists: list[list[_Scalar | list[_Scalar]]]


def encode_request(content: Mapping[str, Any]) -> bytes:
    """As `encode_json`, but many times as fast for the values that most callers have."""
    return msgspec.json.encode({field: msgspec.Raw(_encode_field(field, value)) for field, value in content.items()})


def _encode_field(field: str, content: Any) -> bytes:
    try:
        if field == "instances":
            lists = [list(itertools.chain.from_iterable(map(dict.values, content)))]
        elif field == "inputs":
            lists = list(content.values())
        else:
            lists = [list(content.values()) if field == "context" else content]
        msgspec.convert([lists], _Plain)
        return msgspec.json.encode(content)
    except (msgspec.ValidationError, ValueError, *PACKING_ERRORS):
        return encode_json(content)


def encode_json(content: object) -> bytes:
    """Reads values as the library does. msgspec's JSON would turn NaN into null, and bytes into base64."""
    try:
        plain = msgspec.msgpack.decode(pack(content))
        return json.dumps(plain, allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=_text).encode()
    except (*PACKING_ERRORS, ValueError) as error:
        raise InvalidInput(f"cannot send this as JSON: {error}") from None


def _text(value: object) -> str:
    if not isinstance(value, bytes):
        raise TypeError(f"{type(value).__name__} is not a number, text or a list of them")
    return value.decode()


def encode_tensors(ids: Ids, dense: Dense, outputs: list[str], source: str) -> tuple[bytes, dict[str, str]]:
    """A request for `/infer`, and its headers. `source` says what the outputs' names stand for."""
    arrays = dict(_tensors(ids, dense))
    inputs = [
        {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}
        | {"parameters": {"binary_data_size": array.nbytes}}
        for name, array in arrays.items()
    ]
    wanted = [{"name": name} for name in outputs]
    parameters = {"binary_data_output": True, "outputs_of": source, "inputs_are": "transformed"}
    header = msgspec.json.encode({"inputs": inputs, "outputs": wanted, "parameters": parameters})
    body = b"".join([header, *(array.ravel().data for array in arrays.values())])
    return body, BINARY | {_JSON_LENGTH: str(len(header))}


class Reply(dict[str, Any]):
    """A server's JSON. `request_id` finds the request in that server's log."""

    def __init__(self, response: Response) -> None:
        self.request_id = response.headers.get("x-request-id")
        length = int(response.headers.get(_JSON_LENGTH, len(response.content)))
        text, self._binary = response.content[:length], response.content[length:]
        try:
            super().__init__(_decode_object(text))
        except (msgspec.DecodeError, UnicodeError):
            raise ServerError(f"the reply is not from a cpu-tbe server: {shown(text)}") from None

    def tensors(self) -> dict[str, Array]:
        """The outputs of a reply from `/infer`."""
        results, at = {}, 0
        for output in self["outputs"]:
            size, dtype = output["parameters"]["binary_data_size"], _DTYPES[output["datatype"]]
            values = np.frombuffer(self._binary, dtype, size // dtype.itemsize, at)
            results[output["name"]], at = values.reshape(output["shape"]).copy(), at + size
        return results


def error_from(response: Response) -> Error:
    try:
        problem = msgspec.json.decode(response.content, type=dict[str, str])
        message, code = problem["error"], problem["code"]
    except (msgspec.DecodeError, UnicodeError, KeyError):  # from a proxy
        message, code = f"HTTP {response.status}: {shown(response.content.decode(errors='replace'), 200)}", "http_error"
    error = _LIBRARY_ERRORS[code](message) if code in _LIBRARY_ERRORS else ServerError(message, code, response.status)
    error.request_id = response.headers.get("x-request-id")
    return error


def _axes(values: Any) -> int:
    return 1 + _axes(values[0]) if isinstance(values, list | tuple) and values else int(getattr(values, "ndim", 0))


def _tensors(ids: Ids, dense: Dense) -> Iterator[tuple[str, Array]]:
    if isinstance(dense, Mapping):
        for name, values in dense.items():
            given = as_array(values, what := f"input {name!r}", _axes(values) or 1)
            floats = as_floats(given, what, None)  # the model may take doubles, so only it may round them
            yield (
                name,
                floats if given.itemsize < 4 or given.dtype == floats.dtype else np.ascontiguousarray(given, "f8"),
            )
    elif dense is not None:
        yield "dense", as_floats(dense, "dense", 2)
    for feature, bags in ids.items():
        what = f"feature {feature!r}"
        if str(getattr(bags, "dtype", None)) in ("bool", "torch.bool"):  # a mask, which an imported model may take
            yield feature, np.ascontiguousarray(bags)
            continue
        if not isinstance(bags, tuple):
            yield feature, as_integers(bags, f"{what}: ids", _axes(bags) or 1)
            continue
        if len(bags) not in (2, 3):
            raise InvalidInput(f"{what}: a tuple is (values, offsets) or (values, offsets, weights)")
        yield f"{feature}__values", as_integers(bags[0], f"{what}: values")
        yield f"{feature}__offsets", as_integers(bags[1], f"{what}: offsets", 1, BadOffsets)
        if len(bags) == 3:
            yield f"{feature}__weights", as_floats(bags[2], f"{what}: weights", 1)
