"""Where a request's tensors go in a batch. Callers repeat names and shapes, so a layout is made once."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from cpu_tbe.errors import BadId, BadOffsets, BadValue, InvalidInput, shown, unknown
from cpu_tbe.model.batch import Batch
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import UINT8
from cpu_tbe_server.errors import Unsupported
from cpu_tbe_server.protocols.v2 import tensors as t
from cpu_tbe_server.protocols.v2.messages import InferRequest, InputTensor
from cpu_tbe_server.protocols.v2.signature import DENSE, PACKED, Signature, signature_of
from cpu_tbe_server.service.per_model import per_model
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Body
from cpu_tbe_server.service.settings import Limits

_INTEGERS = {f"INT{8 * size}": (t.SIGNED, size) for size in (8, 4, 2, 1)}
_INTEGERS |= {f"UINT{8 * size}": (t.UNSIGNED, size) for size in (8, 4, 2, 1)}
_FLOATS = {"FP32": (t.FLOAT, 4), "FP64": (t.FLOAT, 8)}
_TOTAL = "the number of values, which fails at position {at}"
_ERRORS: dict[int, tuple[type[InvalidInput], str]] = {
    t.WRONG_SHAPE: (InvalidInput, "`data` must be an array that fits shape {shape}, flat or nested"),
    t.NOT_AN_INTEGER: (BadId, "the value at position {at} is not a signed 64-bit integer"),
    t.NOT_FINITE: (BadValue, "the value at position {at} is not a finite float32"),
    t.BAD_OFFSETS: (BadOffsets, f"offsets must rise from 0 to {_TOTAL}"),
    t.BAD_LENGTHS: (BadOffsets, f"lengths must be 0 or more and add up to {_TOTAL}"),
}
_MAX_LAYOUTS = 256
_NO_BYTES = np.empty(0, UINT8)
_description = operator.attrgetter("name", "datatype", "shape", "parameters")
_data = operator.attrgetter("data")

Roles = dict[str, int]  # a role, such as "values" or "offsets" -> the number of the tensor that has it
cached_layouts = per_model(lambda _: dict[object, "Layout"]())


def layout_for(model: Model, request: InferRequest, limits: Limits) -> "Layout":
    layouts = cached_layouts(model)
    if len(layouts) >= _MAX_LAYOUTS:
        layouts.clear()
    key = tuple(map(_description, request.inputs)), request.outputs, request.parameters
    return layouts.get(key) or layouts.setdefault(key, Layout(signature_of(model), request, limits))


class Layout:
    """`read` fills two arrays, of which the batch takes slices.

    The integers are the ids, the offsets or lengths as they were sent, and then the batch's offsets.
    The floats are the dense values, and then the weights.
    """

    def __init__(self, signature: Signature, request: InferRequest, limits: Limits) -> None:
        inputs = request.inputs
        self._descriptors: list[list[int]] = []  # one for each input, with the columns that `tensors` names
        self._binary_bytes = 0
        by_feature = self._describe_inputs(signature, inputs)
        dense = by_feature[None].pop(DENSE, None)
        if packed := by_feature.pop(None):
            if by_feature:
                raise InvalidInput(f"{PACKED} holds every feature, so it cannot come with a feature's own inputs")
            self._features = tuple(range(len(signature.features)))
            groups = [(PACKED, packed, len(self._features), any(signature.weighted))]
        else:
            self._features = tuple(sorted(number for number in by_feature if number is not None))
            groups = [(signature.features[n], by_feature[n], 1, signature.weighted[n]) for n in self._features]
        self.outputs = self._choose_outputs(signature, request)  # each name -> whether it is sent as binary
        self._head_outputs = tuple(name for name in self.outputs if name in signature.head_outputs)
        self._embeddings = len(self.outputs) > len(self._head_outputs)
        if self._head_outputs and signature.dense_width and dense is None:
            raise InvalidInput(f"input {DENSE!r} is absent, and {self._head_outputs[0]!r} needs it")

        sizes = {name: self._samples(name, roles, count, weighted, inputs) for name, roles, count, weighted in groups}
        if dense is not None:
            if inputs[dense].shape[1:] != (signature.dense_width,):
                found = list(inputs[dense].shape)
                raise InvalidInput(f"input {DENSE!r} must have shape [batch, {signature.dense_width}], not {found}")
            sizes = {f"input {DENSE}": inputs[dense].shape[0]} | sizes
        first, self._size = next(iter(sizes.items()))
        for name, size in sizes.items():
            if size != self._size:
                raise InvalidInput(f"{name!r} has {size:,} samples, but {first!r} has {self._size:,}")
        self._dense_shape = self._size, 0 if dense is None else signature.dense_width
        self._assign_destinations([(roles, count * self._size) for _, roles, count, _ in groups], limits)
        self.json_inputs = [number for number, row in enumerate(self._descriptors) if row[t.SOURCE] == t.IN_JSON]
        self._shapes = [(tensor.name, tensor.shape) for tensor in inputs]
        self._tensors = np.array(self._descriptors, np.int64)
        self._reply_floats = [0, 0]  # as JSON, and as binary
        for name, is_binary in self.outputs.items():
            self._reply_floats[is_binary] += self._size * math.prod(signature.outputs[name])

    def _describe_inputs(self, signature: Signature, inputs: Sequence[InputTensor]) -> dict[int | None, Roles]:
        """Check and describe each tensor by itself, and sort them by feature."""
        by_feature: dict[int | None, Roles] = {None: {}}
        for number, tensor in enumerate(inputs):
            name, shape = tensor.name, tensor.shape
            if name not in signature.inputs:
                raise unknown("input", name, signature.inputs)
            feature, role = signature.inputs[name]
            if by_feature.setdefault(feature, {}).setdefault(role, number) != number:
                raise InvalidInput(f"input {name!r} is given twice")
            types = _FLOATS if role in (DENSE, "weights") else _INTEGERS
            if tensor.datatype not in types:
                raise InvalidInput(f"input {name!r} must be {' or '.join(types)}, not {shown(tensor.datatype)}")
            (kind, item_bytes), count, source = types[tensor.datatype], math.prod(shape), t.IN_JSON
            if tensor.parameters and tensor.parameters.shared_memory_region is not None:
                raise Unsupported(f"input {name!r}: shared memory is not supported")
            if tensor.parameters and (size := tensor.parameters.binary_data_size) is not None:
                if size != count * item_bytes:
                    raise InvalidInput(
                        f"input {name!r}: shape {list(shape)} of {tensor.datatype} takes {count * item_bytes:,} "
                        f"bytes, but binary_data_size is {shown(size)}"
                    )
                source, self._binary_bytes = self._binary_bytes, self._binary_bytes + size
            self._descriptors.append([kind, item_bytes, count, shape[1] if len(shape) == 2 else t.FLAT, 0, source])
        return by_feature

    def _samples(self, name: str, roles: Roles, features: int, weighted: bool, inputs: Sequence[InputTensor]) -> int:
        """How many samples these tensors hold, if they are a whole set."""
        bounds = "offsets" if "offsets" in roles or name != PACKED else "lengths"
        needed = ["ids"] if "ids" in roles else ["values", bounds]
        for role in [*needed, "weights"] if weighted else needed:
            if role not in roles:
                raise InvalidInput(f"input {f'{name}__{role}'!r} is absent")
        if len(roles) > len(needed) + weighted:
            raise InvalidInput(f"feature {name!r} is given both under its own name and as values and offsets")
        ids = self._descriptors[roles[needed[0]]][t.COUNT]
        if weighted and (weights := self._descriptors[roles["weights"]][t.COUNT]) != ids:
            raise InvalidInput(f"{name!r} has {ids:,} ids but {weights:,} weights")
        if "ids" in roles:
            return inputs[roles["ids"]].shape[0]
        count = self._descriptors[roles[bounds]][t.COUNT]
        if bounds == "offsets" and not count:
            raise BadOffsets(f"input '{name}__offsets' needs batch + 1 entries; for no samples, send [0]")
        if count % features:
            raise BadOffsets(f"input '{name}__lengths' needs {features} features * batch entries, not {count:,}")
        return count - 1 if bounds == "offsets" else count // features

    def _choose_outputs(self, signature: Signature, request: InferRequest) -> dict[str, bool]:
        default = bool(request.parameters and request.parameters.binary_data_output)
        given = dict.fromkeys(signature.features[number] for number in self._features)
        if not given:
            raise InvalidInput(f"no feature was given; they are {shown(signature.features, 300)}")
        asked = {} if request.outputs else dict.fromkeys(signature.head_outputs or given, default)
        for output in request.outputs or ():
            options = output.parameters
            if options and (options.classification or options.shared_memory_region is not None):
                raise Unsupported(f"output {shown(output.name)}: classification and shared memory are not supported")
            if output.name in asked:
                raise InvalidInput(f"output {shown(output.name)} is asked for twice")
            asked[output.name] = default if options is None or options.binary_data is None else options.binary_data
        for name in asked:
            if name not in signature.outputs:
                raise unknown("output", name, signature.outputs)
            for feature in signature.features if name in signature.head_outputs else [name]:
                if feature not in given:
                    raise InvalidInput(f"feature {feature!r} is absent, and output {name!r} needs it")
        return asked

    def _assign_destinations(self, groups: list[tuple[Roles, int]], limits: Limits) -> None:
        """Each group is the tensors of one feature, or the packed ones, and the number of bags that they hold."""
        id_tensors = [self._descriptors[roles["ids" if "ids" in roles else "values"]] for roles, _ in groups]
        self._ids, self._dense_values = sum(ids[t.COUNT] for ids in id_tensors), math.prod(self._dense_shape)
        limits.check_batch(self._size, self._ids)
        described, id_at, bounds_at = [], 0, self._ids
        for (roles, bags), ids in zip(groups, id_tensors, strict=True):
            ids[t.DESTINATION] = id_at
            if "weights" in roles:
                self._descriptors[roles["weights"]][t.DESTINATION] = self._dense_values + id_at
            id_at += ids[t.COUNT]
            if "ids" in roles:
                described.append((t.EQUAL_PARTS, bags, ids[t.COUNT], 0, 0))
                continue
            kind, number = (t.OFFSETS, roles["offsets"]) if "offsets" in roles else (t.LENGTHS, roles["lengths"])
            described.append((kind, bags, ids[t.COUNT], bounds_at, number))
            self._descriptors[number][t.DESTINATION] = bounds_at
            bounds_at += self._descriptors[number][t.COUNT]
        self._groups = np.array(described, np.int64)
        self._weighted = any("weights" in roles for roles, _ in groups)
        self._offsets_at, self._integers = bounds_at, bounds_at + len(self._features) * self._size + 1

    def read(self, model: Model, inputs: Sequence[InputTensor], binary: Body) -> Query:
        """`binary` is the bytes of the inputs that have a `binary_data_size`, end to end."""
        if len(binary) != self._binary_bytes:
            raise InvalidInput(
                f"the inputs' binary_data_size add up to {self._binary_bytes:,} bytes, but {len(binary):,} follow "
                "the JSON, whose length Inference-Header-Content-Length gives"
            )
        text = _NO_BYTES
        if numbers := self.json_inputs:
            in_json = inputs if len(numbers) == len(inputs) else [inputs[number] for number in numbers]
            text = np.frombuffer(t.END.join([*map(_data, in_json), b""]), UINT8)
        integers, split = np.empty(self._integers, np.int64), self._dense_values
        floats = np.ones(split + self._ids, np.float32) if self._weighted else np.empty(split, np.float32)
        raw = np.frombuffer(binary, UINT8) if self._binary_bytes else _NO_BYTES
        error, number, at = t.read_tensors(self._tensors, self._groups, text, raw, integers, floats, self._offsets_at)
        if error != t.OK:
            (kind, message), (name, shape) = _ERRORS[error], self._shapes[number]
            raise kind(f"input {name!r}: {message.format(at=at, shape=list(shape))}")
        ids, offsets = integers[: self._ids], integers[self._offsets_at :]
        dense = floats[:split].reshape(self._dense_shape)
        batch = Batch(self._size, self._features, (), ids, offsets, floats[split:], dense, tuple(range(dense.shape[1])))
        return Query(model, batch, self._head_outputs, self._embeddings, *self._reply_floats)
