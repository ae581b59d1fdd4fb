"""The layout of row numbers, keys and transformed floats, which are read natively; and the choice of a layout."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_tbe.errors import BadId, BadOffsets, BadValue, InvalidInput, shown
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import UINT8
from cpu_tbe_server.protocols.json_codec import join_bytes
from cpu_tbe_server.protocols.v2 import tensors as t
from cpu_tbe_server.protocols.v2.base_layout import Layout
from cpu_tbe_server.protocols.v2.messages import InferRequest, InputTensor
from cpu_tbe_server.protocols.v2.raw_layout import RawLayout
from cpu_tbe_server.protocols.v2.signature import DENSE, PACKED, FeatureTensor, Role, Rule, signature_of
from cpu_tbe_server.protocols.v2.texts import TextInput, read_texts
from cpu_tbe_server.service.per_model import per_model
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Body
from cpu_tbe_server.service.settings import Limits

_INTEGERS = {f"INT{8 * size}": (t.SIGNED, size) for size in (8, 4, 2, 1)}
_INTEGERS |= {f"UINT{8 * size}": (t.UNSIGNED, size) for size in (8, 4, 2, 1)}
_FLOATS = {"FP32": (t.FLOAT, 4), "FP64": (t.FLOAT, 8)}
# What a feature's values may come as, by the datatype that the model lists.
_VALUE_TYPES = {
    "INT64": _INTEGERS,
    "BYTES": {"BYTES": (t.SIGNED, 0)},
    "BOOL": {"BOOL": (t.BOOLEAN, 1)} | _INTEGERS,
    "FP32": {name: (t.FLOAT_BITS, size) for name, (_, size) in _FLOATS.items()},
    "FP64": {name: (t.DOUBLE_BITS, size) for name, (_, size) in _FLOATS.items()},
}
_TOTAL = "the number of values, which fails at position {at}"
_ERRORS: dict[int, tuple[type[InvalidInput], str]] = {
    t.WRONG_SHAPE: (InvalidInput, "`data` must be an array that fits shape {shape}, flat or nested"),
    t.NOT_AN_INTEGER: (BadId, "the value at position {at} is not a signed 64-bit integer"),
    t.NOT_FINITE: (BadValue, "the value at position {at} is not a finite float32"),
    t.NOT_A_DOUBLE: (BadValue, "the value at position {at} is not a finite float64"),
    t.BAD_OFFSETS: (BadOffsets, f"offsets must rise from 0 to {_TOTAL}"),
    t.BAD_LENGTHS: (BadOffsets, f"lengths must be 0 or more and add up to {_TOTAL}"),
}
_SAY = 'set the request parameter inputs_are to "raw" or "transformed"'
_MAX_LAYOUTS = 256
_NO_BYTES = np.empty(0, UINT8)
_description = operator.attrgetter("name", "datatype", "shape", "parameters")
_data = operator.attrgetter("data")

cached_layouts = per_model(lambda _: dict[object, Layout]())


def remember_layout(model: Model, key: object, layout: Layout) -> Layout:
    layouts = cached_layouts(model)
    if len(layouts) >= _MAX_LAYOUTS:
        layouts.clear()
    return layouts.setdefault(key, layout)


def layout_for(model: Model, request: InferRequest, limits: Limits) -> Layout:
    key = tuple(map(_description, request.inputs)), request.outputs, request.parameters
    if layout := cached_layouts(model).get(key):
        return layout
    is_raw = request.parameters and request.parameters.inputs_are == "raw"
    return remember_layout(model, key, (RawLayout if is_raw else TransformedLayout)(model, request, limits))


class TransformedLayout(Layout):
    """`read` fills two arrays, of which the batch takes slices.

    The integers are the ids, the offsets or lengths as they were sent, and then the batch's offsets.
    The floats are the dense values, and then the weights.
    """

    def __init__(self, model: Model, request: InferRequest, limits: Limits) -> None:
        self._is_declared = bool(request.parameters and request.parameters.inputs_are)
        super().__init__(model, request, signature_of(model).inputs)
        features, groups, dense = self._signature.features, self._groups, self._dense
        if len(groups) > 1 and any("lengths" in group.parts for group in groups):
            raise InvalidInput(f"{PACKED} holds every feature, so it cannot come with a feature's own inputs")
        self._features = tuple(number for group in groups for number in group.features)
        self._dense_columns = tuple(n for n in range(self._signature.dense_width) if n in dense or None in dense)
        self._shared_dense = [
            at for at, n in enumerate(self._dense_columns) if dense.get(n, dense.get(None)) in self._shared
        ]
        shared = [number for group in groups if group.is_shared for number in group.features]
        self._in_context = tuple(sorted([*shared, *(~self._dense_columns[at] for at in self._shared_dense)]))
        self._choose_outputs(model, request, [features[number].name for number in self._features])
        self._check_needs(model)
        self._ids = sum(self._count(group.values) for group in groups)
        limits.check_batch(self._size, self._ids)
        self._describe_tensors()
        rules = [features[number].rule for number in self._features]
        for at, number in enumerate(self._features):
            if features[number].fills_empty and not self._is_declared:
                rules[at] = rules[at]._replace(fewest=1)
        bags = [1 if number in shared else self._size for number in self._features]
        self._rules = np.column_stack([rules, bags]) if set(rules) - {Rule()} else None
        self._integers = self._offsets_at + sum(bags) + 1

    def _types(self, role: Role) -> dict[str, tuple[int, int]]:
        """The datatypes that it may have, each with its kind and the bytes of one value."""
        if role.number is not None and role.part in ("ids", "values"):
            return _VALUE_TYPES[self._signature.features[role.number].datatype]
        return _FLOATS if role.part in (DENSE, "weights") else _INTEGERS

    def _check_tensor(self, tensor: InputTensor, role: Role) -> int:
        if not self._is_declared and (how := self._signature.transforms.get(role)):
            raise InvalidInput(f"input {tensor.name!r} could hold raw or transformed values, as {how}; {_SAY}")
        if tensor.datatype not in (types := self._types(role)):
            raise InvalidInput(
                f"input {tensor.name!r} must be {' or '.join(types)}, not {shown(tensor.datatype)}, unless the request "
                'parameter inputs_are is "raw"'
            )
        natural = self._signature.features[role.number or 0].shape if role.part == "ids" else None
        if len(tensor.shape) > 2 and not (natural and _fits(tensor.shape[1:], natural)):
            wanted = f"shape {[-1, *natural]}" if natural else "one or two axes"
            raise InvalidInput(f"input {tensor.name!r} must have {wanted}, not shape {list(tensor.shape)}")
        return types[tensor.datatype][1]

    def _check_needs(self, model: Model) -> None:
        signature = self._signature
        for name in self._asked:
            source, is_embedding, _ = self._offered[name]
            features, dense = ((), ()) if is_embedding else model.needs((source,))[:2]
            if absent := set(features).difference(self._features):
                raise InvalidInput(
                    f"feature {signature.features[min(absent)].name!r} is absent, and output {name!r} needs it"
                )
            if absent := set(dense).difference(self._dense_columns):
                raise InvalidInput(f"input {signature.dense_names[min(absent)]!r} is absent, and {name!r} needs it")

    def _describe_tensors(self) -> None:
        """For `read_tensors`: a descriptor for each use of an input, and one for each group."""
        descriptors, groups = list[list[int]](), []
        self._used, self._json_numbers, self._texts = list[InputTensor](), list[int](), list[TextInput]()

        def describe(number: int, role: Role, destination: int) -> int:
            tensor, place = self._inputs[number], self._places[number]
            source = t.AS_TEXT if tensor.datatype == "BYTES" else place.start if place else t.IN_JSON
            if source == t.AS_TEXT:
                missing = self._signature.features[role.number or 0].missing
                self._texts.append(TextInput(number, tensor.name, tensor.shape, place, destination, missing))
            elif source == t.IN_JSON:
                self._json_numbers.append(number)
            self._used.append(tensor)
            descriptors.append(t.descriptor(*self._types(role)[tensor.datatype], destination, source, tensor.shape))
            return len(descriptors) - 1

        for column, number in self._dense.items():
            describe(
                number, Role(column, DENSE), 0 if column is None else self._size * self._dense_columns.index(column)
            )
        self._dense_values, id_at, self._offsets_at = self._size * len(self._dense_columns), 0, self._ids
        for name, features, parts, values, bounds, is_shared in self._groups:
            feature, ids = None if "lengths" in parts else features[0], self._count(values)
            describe(values, Role(feature, "values"), id_at)
            if "weights" in parts:
                describe(parts["weights"], Role(feature, "weights"), self._dense_values + id_at)
            elif any(self._signature.features[number].weighted for number in features):
                raise InvalidInput(f"input {f'{name}__weights'!r} is absent")
            bags, id_at = len(features) * (1 if is_shared else self._size), id_at + ids
            if bounds is None:
                groups.append((t.EQUAL_PARTS, bags, ids, 0, 0))
            else:
                tensor = describe(bounds, Role(feature, "offsets"), self._offsets_at)
                groups.append((t.LENGTHS if feature is None else t.OFFSETS, bags, ids, self._offsets_at, tensor))
                self._offsets_at += self._count(bounds)
        self._tensors, self._bags = (
            np.array(descriptors, np.int64),
            np.array(groups, np.int64).reshape(-1, t.GROUP_COLUMNS),
        )
        self._weighted = any("weights" in group.parts for group in self._groups)

    def read(self, model: Model, inputs: Sequence[InputTensor], binary: Body) -> Query:
        if len(binary) != self._binary_bytes:
            raise self._wrong_size(binary)
        text = _NO_BYTES
        if numbers := self._json_numbers:
            parts: list[Any] = [t.END] * (2 * len(numbers))
            parts[::2] = map(_data, map(inputs.__getitem__, numbers))
            text = np.frombuffer(join_bytes(parts), UINT8)
        size, integers, split = self._size, np.empty(self._integers, np.int64), self._dense_values
        floats = np.ones(split + self._ids, np.float32) if self._weighted else np.empty(split, np.float32)
        raw = np.frombuffer(binary, UINT8) if self._binary_bytes else _NO_BYTES
        error, number, at = t.read_tensors(self._tensors, self._bags, text, raw, integers, floats, self._offsets_at)
        if error != t.OK:
            (kind, message), tensor = _ERRORS[error], self._used[number]
            raise kind(f"input {tensor.name!r}: {message.format(at=at, shape=list(tensor.shape))}")
        ids, offsets, width = integers[: self._ids], integers[self._offsets_at :], len(self._dense_columns)
        keys = read_texts(self._texts, inputs, binary, ids) if self._texts else None
        if self._rules is not None and (broken := t.check_rules(self._rules, ids, offsets))[0] != t.OK:
            error, number, sample, found = broken
            raise _broken_rule(self._signature.features[self._features[number]], error, sample, found)
        if None not in self._dense and width > 1:
            dense = np.ascontiguousarray(floats[:split].reshape(width, size).T)
        else:
            dense = floats[:split].reshape(size, width)
        if self._shared_dense:
            dense[1:, self._shared_dense] = dense[0, self._shared_dense]
        arrays = ids, offsets, floats[split:], dense
        return self._query(
            model, Batch(size, self._features, self._in_context, *arrays, self._dense_columns, keys=keys)
        )


def _fits(shape: tuple[int, ...], natural: tuple[int, ...]) -> bool:
    return len(shape) == len(natural) and all(wanted in (size, -1) for size, wanted in zip(shape, natural, strict=True))


def _broken_rule(feature: FeatureTensor, error: int, sample: int, found: int) -> InvalidInput:
    where, rule = f"feature {feature.name!r}, sample {sample}", feature.rule
    if error == t.OUT_OF_RANGE:
        return BadId(f"{where}: {found} is outside [{rule.lowest}, {rule.highest}]")
    if not found and not rule.fewest:
        return InvalidInput(f"{where} is empty, which reads its `missing` row if raw, and no row otherwise; {_SAY}")
    wanted = f"{'exactly' if rule.fewest else 'at most'} {'one' if rule.most == 1 else rule.most}"
    return InvalidInput(f"{where}: it has {found} values, and the model takes {wanted}")
