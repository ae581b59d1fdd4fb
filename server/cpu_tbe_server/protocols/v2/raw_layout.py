"""A request whose tensors hold raw values. They become columns, which the model encodes as it does for /v1."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from cpu_tbe.errors import BadOffsets, InvalidInput, shown
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array, Ints
from cpu_tbe_server.protocols.v2.base_layout import Group, Layout
from cpu_tbe_server.protocols.v2.messages import InferRequest, InputTensor
from cpu_tbe_server.protocols.v2.signature import Role, signature_of
from cpu_tbe_server.protocols.v2.texts import json_values, split_texts
from cpu_tbe_server.service.per_model import padded_values
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Body
from cpu_tbe_server.service.settings import Limits

_DTYPES = {
    f"{sign}INT{8 * size}": np.dtype(f"<{sign.lower() or 'i'}{size}") for sign in ("", "U") for size in (1, 2, 4, 8)
}
_DTYPES |= {"FP32": np.dtype("<f4"), "FP64": np.dtype("<f8"), "BOOL": np.dtype("?"), "BYTES": np.dtype(object)}
_JSON_TYPES = {"i": list[int], "u": list[int], "f": list[float], "b": list[bool], "O": list[str]}

_Column = tuple[Array, Ints]  # all its values, and each row's offset among them


class RawLayout(Layout):
    def __init__(self, model: Model, request: InferRequest, limits: Limits) -> None:
        self._limits, config = limits, model.definition.inputs
        super().__init__(model, request, signature_of(model).raw_inputs)
        limits.check_batch(self._size, 0)
        self._dense_names, self._columns_of = config.dense_columns, list(map(config.columns_of, config.features))
        given = {self._columns_of[number][0] for group in self._groups for number in group.features}
        given |= {name for number, name in enumerate(self._dense_names) if {number, None} & self._dense.keys()}
        features = zip(config.features.items(), self._columns_of, strict=True)
        self._choose_outputs(model, request, [name for (name, f), read in features if f.table and read[0] in given])

    def _check_tensor(self, tensor: InputTensor, role: Role) -> int:
        if (dtype := _DTYPES.get(tensor.datatype)) is None:
            raise InvalidInput(f"input {tensor.name!r} must be {' or '.join(_DTYPES)}, not {shown(tensor.datatype)}")
        self._limits.check_batch(0, math.prod(filter(None, tensor.shape)))
        return dtype.itemsize * (tensor.datatype != "BYTES")

    def read(self, model: Model, inputs: Sequence[InputTensor], binary: Body) -> Query:
        if len(binary) != self._binary_bytes:
            raise self._wrong_size(binary)
        arrays = [
            _from_binary(self._inputs[number], binary[place]) if place else _from_json(inputs[number])
            for number, place in enumerate(self._places)
        ]
        columns, shared = dict[str, _Column](), set[str]()
        for name, column, is_shared in self._columns(arrays):
            if name in columns and not all(map(np.array_equal, columns[name], column)):
                raise InvalidInput(f"two inputs hold the raw column {name!r}, with different values; send just one")
            columns[name] = column
            shared |= {name} if is_shared else set()
        self._limits.check_batch(0, sum(len(values) for values, _ in columns.values()))
        self._limits.check_batch(0, self._size * padded_values(model, columns.keys() - shared))
        data = {name: _as_rows(*column) for name, column in columns.items()}
        context = {name: _only_row(data.pop(name)) for name in shared}
        batch = model.encode(data, context, self._head_outputs, embeddings=self._embeddings)
        self._limits.check_batch(batch.size, len(batch.ids))
        return self._query(model, batch)

    def _columns(self, arrays: Sequence[Array]) -> Iterator[tuple[str, _Column, bool]]:
        """With whether each is in the context."""
        for number, at in self._dense.items():
            named = (
                zip(self._dense_names, arrays[at].T, strict=True)
                if number is None
                else [(self._dense_names[number], arrays[at])]
            )
            yield from ((name, _even(array), at in self._shared) for name, array in named)
        for group in self._groups:
            values, offsets = _even(arrays[group.values]) if group.bounds is None else _bags(group, arrays)
            parts = [values, *([arrays[group.parts["weights"]].ravel()] if "weights" in group.parts else [])]
            rows = 1 if group.is_shared else self._size
            for place, feature in enumerate(group.features):
                own = offsets[place * rows : (place + 1) * rows + 1]
                for column, array in zip(self._columns_of[feature], parts, strict=False):
                    yield column, (array[own[0] : own[-1]], own - own[0]), group.is_shared


def _even(array: Array) -> _Column:
    return array.ravel(), np.arange(len(array) + 1) * math.prod(array.shape[1:])


def _bags(group: Group, arrays: Sequence[Array]) -> _Column:
    bounds = "lengths" if "lengths" in group.parts else "offsets"
    values, sent = arrays[group.values].ravel(), arrays[group.parts[bounds]].ravel()
    if sent.dtype.kind in "iu" and ((sent >= 0) & (sent <= len(values))).all():
        offsets = np.append(0, sent.cumsum(dtype=np.int64)) if bounds == "lengths" else sent.astype(np.int64)
        if offsets[0] == 0 and offsets[-1] == len(values) and (np.diff(offsets) >= 0).all():
            return values, offsets
    raise BadOffsets(
        f"input '{group.name}__{bounds}' must be integers that divide {len(values):,} values among the bags"
    )


def _only_row(rows: Array) -> Any:
    return (rows.tolist() if rows.dtype == object else rows)[0]


def _from_binary(tensor: InputTensor, data: Body) -> Array:
    if tensor.datatype == "BYTES":
        return np.array(split_texts(tensor.name, tensor.shape, data), object).reshape(tensor.shape)
    return np.frombuffer(bytes(data), _DTYPES[tensor.datatype]).reshape(tensor.shape)


def _from_json(tensor: InputTensor) -> Array:
    values, dtype = json_values(tensor.name, tensor.shape, tensor.data), _DTYPES[tensor.datatype]
    try:
        with np.errstate(over="ignore"):  # the model refuses infinity, by its column and row
            return np.array(msgspec.convert(values, _JSON_TYPES[dtype.kind]), dtype).reshape(tensor.shape)
    except (msgspec.ValidationError, OverflowError) as error:
        raise InvalidInput(f"input {tensor.name!r} has a value that is not {tensor.datatype}: {error}") from None


def _as_rows(values: Array, offsets: Ints) -> Any:
    lengths = np.diff(offsets)
    if len(lengths) and (lengths != lengths[0]).any():
        return [row.tolist() if row.dtype == object else row for row in np.split(values, offsets[1:-1])]
    return values if not len(lengths) or lengths[0] == 1 else values.reshape(len(lengths), lengths[0])
