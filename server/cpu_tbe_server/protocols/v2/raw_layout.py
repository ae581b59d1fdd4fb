"""A request whose tensors hold raw values. They become columns, which the model encodes as it does for /v1."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from cpu_tbe.errors import BadOffsets, InvalidInput, shown, unknown
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array, Ints
from cpu_tbe_server.protocols.v2.base_layout import Layout
from cpu_tbe_server.protocols.v2.messages import InferRequest, InputTensor
from cpu_tbe_server.protocols.v2.signature import DENSE, PACKED, Role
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
        super().__init__(model, request)
        self._limits, self._config = limits, model.definition.inputs
        self._columns_of = list(map(self._config.columns_of, self._config.features))
        self._tensors: list[tuple[InputTensor, slice | None]] = []
        self._dense: dict[int | None, int] = {}  # a dense column's number, or None for all -> its tensor's
        self._parts: dict[int | None, dict[str, int]] = defaultdict(dict)  # likewise for each part of a feature
        names = self._signature.raw_inputs
        for number, tensor in enumerate(request.inputs):
            if tensor.name not in names:
                raise unknown("input", tensor.name, names)
            if (dtype := _DTYPES.get(tensor.datatype)) is None:
                raise InvalidInput(
                    f"input {tensor.name!r} must be {' or '.join(_DTYPES)}, not {shown(tensor.datatype)}"
                )
            limits.check_batch(0, math.prod(filter(None, tensor.shape)))
            place = self._place(tensor, dtype.itemsize * (tensor.datatype != "BYTES"))
            self._tensors.append((InputTensor(tensor.name, tensor.datatype, tensor.shape), place))
            for role in names[tensor.name]:
                if self._take(role, number) != number:
                    raise InvalidInput(f"input {tensor.name!r} is given twice")
        given = self._given_columns()
        features = zip(self._config.features.items(), self._columns_of, strict=True)
        self._choose_outputs(model, request, [name for (name, f), read in features if f.table and read[0] in given])

    def _take(self, role: Role, tensor: int) -> int:
        if role.part == DENSE:
            return self._dense.setdefault(role.number, tensor)
        return self._parts[role.number].setdefault(role.part, tensor)

    def _given_columns(self) -> set[str]:
        given = {read[0] for number, read in enumerate(self._columns_of) if {number, None} & self._parts.keys()}
        return given | {name for n, name in enumerate(self._config.dense_columns) if {n, None} & self._dense.keys()}

    def read(self, model: Model, inputs: Sequence[InputTensor], binary: Body) -> Query:
        if len(binary) != self._binary_bytes:
            raise self._wrong_size(binary)
        arrays = [
            _from_binary(tensor, binary[place]) if place else _from_json(inputs[number])
            for number, (tensor, place) in enumerate(self._tensors)
        ]
        columns: dict[str, _Column] = {}
        for name, column in self._columns(arrays):
            if (first := columns.setdefault(name, column)) is not column and not all(
                map(np.array_equal, first, column)
            ):
                raise InvalidInput(f"two inputs hold the raw column {name!r}, with different values; send just one")
        rows = max(len(offsets) - 1 for _, offsets in columns.values())
        self._limits.check_batch(rows, sum(len(values) for values, _ in columns.values()))
        self._limits.check_batch(rows, rows * padded_values(model, columns))
        for name, (_, offsets) in columns.items():
            if len(offsets) - 1 != rows:
                raise InvalidInput(f"column {name!r} has {len(offsets) - 1:,} samples, but another has {rows:,}")
        data = {name: _as_rows(*column) for name, column in columns.items()}
        batch = model.encode(data, None, self._head_outputs, embeddings=self._embeddings)
        self._limits.check_batch(batch.size, len(batch.ids))
        return self._query(model, batch)

    def _columns(self, arrays: Sequence[Array]) -> Iterator[tuple[str, _Column]]:
        names = self._config.dense_columns
        for number, at in self._dense.items():
            if number is not None:
                yield names[number], self._even(arrays[at])
            elif arrays[at].shape[1:] != (len(names),):
                raise InvalidInput(f"input {DENSE!r} must have shape [batch, {len(names)}], not {[*arrays[at].shape]}")
            else:
                yield from zip(names, map(self._even, arrays[at].T), strict=True)
        for number, tensors in self._parts.items():
            parts = {part: arrays[at] for part, at in tensors.items()}
            readers = self._columns_of if number is None else [self._columns_of[number]]
            name = PACKED if number is None else self._signature.features[number].name
            values, offsets = self._bags(name, parts, len(readers))
            weights, rows = parts["weights"].ravel() if "weights" in parts else None, (len(offsets) - 1) // len(readers)
            if weights is not None and len(weights) != len(values):
                raise InvalidInput(f"{name!r} has {len(values):,} ids but {len(weights):,} weights")
            for place, columns in enumerate(readers):
                own = offsets[place * rows : (place + 1) * rows + 1]
                for column, array in zip(columns, [values] if weights is None else [values, weights], strict=False):
                    yield column, (array[own[0] : own[-1]], own - own[0])

    def _even(self, array: Array) -> _Column:
        self._limits.check_batch(len(array), 0)
        return array.ravel(), np.arange(len(array) + 1) * math.prod(array.shape[1:])

    def _bags(self, name: str, parts: dict[str, Array], features: int) -> _Column:
        bounds = "lengths" if name == PACKED else "offsets"
        if (given := parts.keys() - {"weights"}) == {"ids"}:
            return self._even(parts["ids"])
        if given != {"values", bounds}:
            raise InvalidInput(f"give {name!r} either under its own name, or as {name}__values and {name}__{bounds}")
        values, sent = parts["values"].ravel(), parts[bounds].ravel()
        if sent.dtype.kind in "iu" and (sent <= len(values)).all():
            offsets = np.append(0, sent.cumsum(dtype=np.int64)) if name == PACKED else sent.astype(np.int64)
            is_whole = len(offsets) and offsets[0] == 0 and offsets[-1] == len(values) and (sent >= 0).all()
            if is_whole and (np.diff(offsets) >= 0).all() and not (len(offsets) - 1) % features:
                return values, offsets
        raise BadOffsets(f"input '{name}__{bounds}' must be integers that divide {len(values):,} values among the bags")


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
