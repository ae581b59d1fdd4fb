"""Opening an ONNX file without loading its weights, which may be inside it or in files beside it."""

import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from cpu_tbe.errors import shown
from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor, item_type, read_rows
from cpu_tbe_quant.errors import CheckpointError

MAX_GRAPH_BYTES = 256 << 20  # of the file, less its large tensors
MAX_NESTING = 16  # of loops, branches and functions
_MAX_FIELDS = 500_000  # that the scan steps over
_SMALL = 1 << 14  # bytes of a message that is not worth looking into
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
# By their numbers in onnx.proto: the fields of each message that may lead to a tensor.
_PARTS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_VALUES = (4, 9, 10)  # float_data, raw_data and double_data, which are all plain little-endian arrays
# By their codes in onnx.proto.
DTYPES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16", 9: "bool"}
DTYPES |= {3: "int8", 5: "int16", 6: "int32", 7: "int64", 2: "uint8", 4: "uint16", 12: "uint32", 13: "uint64"}


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)


class _Scanner:
    """Copies a message, with each large tensor's values replaced by their place in the file, as external data."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._fields = self._copied = 0

    def _number(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            number |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return number
        raise ValueError("it is cut short or damaged")

    def _fields_until(self, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Each one's number, where it starts, and where its contents start and end."""
        while (start := self._file.tell()) < end:
            number, kind = divmod(self._number(), 8)
            self._fields += 1
            if self._fields > _MAX_FIELDS:
                raise ValueError(f"it has over {_MAX_FIELDS:,} parts")
            if kind not in (_VARINT, _FIXED_64, _SIZED, _FIXED_32) or not number:
                raise ValueError("it is damaged")
            size = {_FIXED_64: 8, _FIXED_32: 4}.get(kind) or self._number() * (kind == _SIZED)
            if (stop := self._file.tell() + size) > end:
                raise ValueError("it is cut short or damaged")
            yield number, start, stop - size, stop
            self._file.seek(stop)

    def message(self, kind: str, end: int, depth: int = 0) -> bytes:
        if depth > 3 * (MAX_NESTING + 2):  # a graph, a node and an attribute for each level
            raise ValueError(f"its graphs nest over {MAX_NESTING} deep")
        parts: list[bytes] = []
        for number, start, contents, stop in self._fields_until(end):
            if stop - contents > _SMALL and kind == "tensor" and number in _VALUES:
                place = TensorProto(data_location=TensorProto.EXTERNAL)
                for key, value in (("location", self._name), ("offset", contents), ("length", stop - contents)):
                    place.external_data.add(key=key, value=str(value))
                # It goes last, as a later `data_location` would override it.
                return b"".join([*parts, self._copy(stop, end), place.SerializeToString()])
            if stop - contents > _SMALL and (inner := _PARTS.get(kind, {}).get(number)):
                copy = self.message(inner, stop, depth + 1)
                parts += [_encoded(number * 8 + _SIZED), _encoded(len(copy)), copy]
            else:
                parts.append(self._copy(start, stop))
        return b"".join(parts)

    def _copy(self, start: int, stop: int) -> bytes:
        self._copied += stop - start
        if self._copied > MAX_GRAPH_BYTES:
            raise ValueError(f"its graph takes over {MAX_GRAPH_BYTES:,} bytes, weights apart")
        self._file.seek(start)
        return self._file.read(stop - start)


def read_graph(path: Path) -> ModelProto:
    """The model, in which every large tensor is external."""
    try:
        with path.open("rb") as file:
            copy = _Scanner(file, path.name).message("model", os.fstat(file.fileno()).st_size)
        return onnx.load_from_string(copy)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # protobuf's errors and ours share no base class
        raise CheckpointError(f"cannot read {path} as ONNX: {error}") from None


def stored_tensor(proto: TensorProto, key: str, model: Path | None) -> StoredTensor:
    """`model` is the file that external data is beside."""
    shape, where = tuple(proto.dims), f"tensor {shown(key, 200)}"
    if proto.data_type not in DTYPES:
        raise CheckpointError(f"{where} has ONNX type {proto.data_type}; only floats, integers and booleans are read")
    if min(shape, default=0) < 0 or len(shape) > 32 or math.prod(filter(None, shape)) >= 2**59:
        raise CheckpointError(f"{where} has the impossible shape {shown(list(shape))}")
    dtype = item_type(name := DTYPES[proto.data_type])
    nbytes = math.prod(shape) * dtype.itemsize
    if proto.data_location != TensorProto.EXTERNAL:
        try:
            values = onnx.numpy_helper.to_array(proto).view(dtype)
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"{where} does not fill its shape, {list(shape)}: {error}") from None
        return StoredTensor(key, name, shape, nbytes, lambda: [values], take=values.__getitem__)
    path, offset = _external(proto, where, nbytes, model)
    read = partial(read_rows, lambda: path.open("rb"), offset, key, dtype, shape)
    return StoredTensor(key, name, shape, nbytes, read, take=partial(_take_rows, path, offset, dtype, shape))


def _external(proto: TensorProto, where: str, nbytes: int, model: Path | None) -> tuple[Path, int]:
    place = {entry.key: entry.value for entry in proto.external_data}
    location = place.get("location", "")
    try:
        if model is None:
            raise ValueError("there is no folder to look in")
        path, offset = (model.parent / location).resolve(), int(place.get("offset") or 0)
        if path != model.resolve() and not path.is_relative_to(model.parent.resolve()):
            raise ValueError("that leads out of the model's folder")
        if not path.is_file():
            raise ValueError("there is no such file; copy it along with the model")
        if int(place.get("length") or nbytes) != nbytes:
            raise ValueError(f"its shape takes {nbytes:,} bytes, not {shown(place['length'])}")
        if offset < 0 or offset + nbytes > path.stat().st_size:
            raise ValueError(f"its {nbytes:,} bytes from {shown(offset)} on are not all in that file")
    except (ValueError, TypeError, OSError, RuntimeError) as error:  # the last is a loop of links
        raise CheckpointError(f"{where} is kept in {shown(location, 200)}, but {error}") from None
    return path, offset


def _take_rows(path: Path, offset: int, dtype: np.dtype[np.generic], shape: tuple[int, ...], rows: Array) -> Array:
    size = math.prod(shape[1:]) * dtype.itemsize
    with path.open("rb") as file:
        data = b"".join(os.pread(file.fileno(), size, offset + row * size) for row in rows.tolist())
    return np.frombuffer(data, dtype).reshape(len(rows), *shape[1:])
