"""The layout of row numbers, keys and transformed floats, which are read natively; and the choice of a layout."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpu_tbe.errors import BadId, BadOffsets, BadValue, InvalidInput, UnknownName, shown, unknown
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import UINT8
from cpu_tbe_server.protocols.json_codec import join_bytes
from cpu_tbe_server.protocols.v2 import tensors as t
from cpu_tbe_server.protocols.v2.base_layout import Layout
from cpu_tbe_server.protocols.v2.messages import InferRequest, InputTensor
from cpu_tbe_server.protocols.v2.raw_layout import RawLayout
from cpu_tbe_server.protocols.v2.signature import DENSE, PACKED, FeatureTensor, Role, Rule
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

Parts = dict[str, int]  # a part of a feature, such as "values" or "offsets" -> the number of its descriptor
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


class _Described(NamedTuple):
    input: int  # its number in the request
    name: str
    shape: tuple[int, ...]


class TransformedLayout(Layout):
    """`read` fills two arrays, of which the batch takes slices.

    The integers are the ids, the offsets or lengths as they were sent, and then the batch's offsets.
    The floats are the dense values, and then the weights.
    """

    def __init__(self, model: Model, request: InferRequest, limits: Limits) -> None:
        super().__init__(model, request)
        signature = self._signature
        self._is_declared = bool(request.parameters and request.parameters.inputs_are)
        self._descriptors: list[list[int]] = []  # one for each use of an input, with the columns that `tensors` names
        self._described: list[_Described] = []
        self._texts: dict[int, TextInput] = {}  # by descriptor
        by_feature, dense = self._describe_inputs(request.inputs)
        if packed := by_feature.pop(None, None):
            if by_feature:
                raise InvalidInput(f"{PACKED} holds every feature, so it cannot come with a feature's own inputs")
            self._features = tuple(range(len(signature.features)))
            groups = [(PACKED, packed, len(self._features), any(feature.weighted for feature in signature.features))]
        else:
            self._features = tuple(sorted(number for number in by_feature if number is not None))
            groups = [
                (signature.features[n].name, by_feature[n], 1, signature.features[n].weighted) for n in self._features
            ]
        self._dense_by_column = None not in dense
        self._dense_columns = tuple(n for n in range(signature.dense_width) if n in dense or None in dense)
        self._choose_outputs(model, request, [signature.features[number].name for number in self._features])
        self._check_needs(model)

        sizes = [(self._described[at].name, self._dense_samples(number, at)) for number, at in dense.items()]
        sizes += [(name, self._samples(name, parts, count, weighted)) for name, parts, count, weighted in groups]
        first, self._size = sizes[0]
        for name, size in sizes:
            if size != self._size:
                raise InvalidInput(f"{name!r} has {size:,} samples, but {first!r} has {self._size:,}")
        for number, at in dense.items():
            self._descriptors[at][t.DESTINATION] = (
                0 if number is None else self._size * self._dense_columns.index(number)
            )
        self._assign_destinations([(parts, count * self._size) for _, parts, count, _ in groups], limits)
        self._json_numbers = [
            described.input
            for described, row in zip(self._described, self._descriptors, strict=True)
            if row[t.SOURCE] == t.IN_JSON
        ]
        self._texts = {n: x._replace(first_id=self._descriptors[n][t.DESTINATION]) for n, x in self._texts.items()}
        self._tensors = np.array(self._descriptors, np.int64)
        rules = [
            feature.rule._replace(fewest=1) if feature.fills_empty and not self._is_declared else feature.rule
            for feature in map(signature.features.__getitem__, self._features)
        ]
        self._rules = np.array(rules, np.int64) if set(rules) - {Rule()} else None

    def _describe_inputs(self, inputs: Sequence[InputTensor]) -> tuple[dict[int | None, Parts], dict[int | None, int]]:
        """Check and describe each tensor by itself, and sort them by feature and by dense column."""
        by_feature: dict[int | None, Parts] = defaultdict(dict)
        dense: dict[int | None, int] = {}
        for number, tensor in enumerate(inputs):
            name, shape = tensor.name, tensor.shape
            if name not in self._signature.inputs:
                if name in self._signature.raw_inputs:
                    raise UnknownName(
                        f'input {name!r} is a raw column, so set the request parameter inputs_are to "raw"'
                    )
                raise unknown("input", name, self._signature.inputs)
            roles = self._signature.inputs[name]
            types = [self._check_tensor(tensor, role) for role in roles]
            binary = self._place(tensor, types[0][1])
            for role, (kind, item_bytes) in zip(roles, types, strict=True):
                at = len(self._descriptors)
                if at != (
                    dense.setdefault(role.number, at)
                    if role.part == DENSE
                    else by_feature[role.number].setdefault(role.part, at)
                ):
                    raise InvalidInput(f"input {name!r} is given twice")
                source = binary.start if binary else t.IN_JSON
                if tensor.datatype == "BYTES":
                    missing = self._signature.features[role.number or 0].missing
                    self._texts[at], source = TextInput(number, name, shape, binary, 0, missing), t.AS_TEXT
                self._descriptors.append(t.descriptor(kind, item_bytes, shape, source))
                self._described.append(_Described(number, name, shape))
        return by_feature, dense

    def _check_tensor(self, tensor: InputTensor, role: Role) -> tuple[int, int]:
        """Its kind, and the bytes of one value."""
        feature = None if role.number is None or role.part == DENSE else self._signature.features[role.number]
        types = _FLOATS if role.part in (DENSE, "weights") else _INTEGERS
        if feature and role.part in ("ids", "values"):
            types = _VALUE_TYPES[feature.datatype]
        if not self._is_declared and (how := self._signature.transforms.get(role)):
            raise InvalidInput(f"input {tensor.name!r} could hold raw or transformed values, as {how}; {_SAY}")
        if tensor.datatype not in types:
            raise InvalidInput(
                f"input {tensor.name!r} must be {' or '.join(types)}, not {shown(tensor.datatype)}, unless the request "
                'parameter inputs_are is "raw"'
            )
        natural = feature.shape if feature and role.part == "ids" else None
        if len(tensor.shape) > 2 and not (natural and _fits(tensor.shape[1:], natural)):
            wanted = f"shape {[-1, *natural]}" if natural else "one or two axes"
            raise InvalidInput(f"input {tensor.name!r} must have {wanted}, not shape {list(tensor.shape)}")
        return types[tensor.datatype]

    def _dense_samples(self, column: int | None, at: int) -> int:
        (_, name, shape), width = self._described[at], self._signature.dense_width
        if shape[1:] not in ([(width,)] if column is None else [(), (1,)]):
            wanted = f"[batch, {width}]" if column is None else "[batch]"
            raise InvalidInput(f"input {name!r} must have shape {wanted}, not {list(shape)}")
        return shape[0]

    def _samples(self, name: str, parts: Parts, features: int, weighted: bool) -> int:
        """How many samples these tensors hold, if they are a whole set."""
        bounds = "offsets" if "offsets" in parts or name != PACKED else "lengths"
        needed = ["ids"] if "ids" in parts else ["values", bounds]
        for part in [*needed, "weights"] if weighted else needed:
            if part not in parts:
                raise InvalidInput(f"input {f'{name}__{part}'!r} is absent")
        if len(parts) > len(needed) + weighted:
            raise InvalidInput(f"feature {name!r} is given both under its own name and as values and offsets")
        ids = self._descriptors[parts[needed[0]]][t.COUNT]
        if weighted and (weights := self._descriptors[parts["weights"]][t.COUNT]) != ids:
            raise InvalidInput(f"{name!r} has {ids:,} ids but {weights:,} weights")
        if "ids" in parts:
            return self._described[parts["ids"]].shape[0]
        count = self._descriptors[parts[bounds]][t.COUNT]
        if bounds == "offsets" and not count:
            raise BadOffsets(f"input '{name}__offsets' needs batch + 1 entries; for no samples, send [0]")
        if count % features:
            raise BadOffsets(f"input '{name}__lengths' needs {features} features * batch entries, not {count:,}")
        return count - 1 if bounds == "offsets" else count // features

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

    def _assign_destinations(self, groups: list[tuple[Parts, int]], limits: Limits) -> None:
        """Each group is the tensors of one feature, or the packed ones, and the number of bags that they hold."""
        id_tensors = [self._descriptors[parts["ids" if "ids" in parts else "values"]] for parts, _ in groups]
        self._ids, self._dense_values = sum(ids[t.COUNT] for ids in id_tensors), self._size * len(self._dense_columns)
        limits.check_batch(self._size, self._ids)
        described, id_at, bounds_at = [], 0, self._ids
        for (parts, bags), ids in zip(groups, id_tensors, strict=True):
            ids[t.DESTINATION] = id_at
            if "weights" in parts:
                self._descriptors[parts["weights"]][t.DESTINATION] = self._dense_values + id_at
            id_at += ids[t.COUNT]
            if "ids" in parts:
                described.append((t.EQUAL_PARTS, bags, ids[t.COUNT], 0, 0))
                continue
            kind, number = (t.OFFSETS, parts["offsets"]) if "offsets" in parts else (t.LENGTHS, parts["lengths"])
            described.append((kind, bags, ids[t.COUNT], bounds_at, number))
            self._descriptors[number][t.DESTINATION] = bounds_at
            bounds_at += self._descriptors[number][t.COUNT]
        self._groups = np.array(described, np.int64).reshape(-1, t.GROUP_COLUMNS)
        self._weighted = any("weights" in parts for parts, _ in groups)
        self._offsets_at, self._integers = bounds_at, bounds_at + len(self._features) * self._size + 1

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
        error, number, at = t.read_tensors(self._tensors, self._groups, text, raw, integers, floats, self._offsets_at)
        if error != t.OK:
            (kind, message), (_, name, shape) = _ERRORS[error], self._described[number]
            raise kind(f"input {name!r}: {message.format(at=at, shape=list(shape))}")
        ids, offsets, width = integers[: self._ids], integers[self._offsets_at :], len(self._dense_columns)
        keys = read_texts([*self._texts.values()], inputs, binary, ids) if self._texts else None
        if self._rules is not None and (broken := t.check_rules(self._rules, size, ids, offsets))[0] != t.OK:
            error, number, sample, found = broken
            raise _broken_rule(self._signature.features[self._features[number]], error, sample, found)
        if self._dense_by_column and width > 1:
            dense = np.ascontiguousarray(floats[:split].reshape(width, size).T)
        else:
            dense = floats[:split].reshape(size, width)
        batch = Batch(size, self._features, (), ids, offsets, floats[split:], dense, self._dense_columns, keys=keys)
        return self._query(model, batch)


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
