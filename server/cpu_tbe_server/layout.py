"""Where a protocol request's tensors go in a batch. Callers repeat names and shapes, so a layout is made once."""

import math
import operator
from collections.abc import Sequence

import numpy as np
from msgspec.json import Decoder

from cpu_tbe.errors import BadId, BadOffsets, BadValue, InvalidInput, shown, unknown
from cpu_tbe.model.batch import Batch
from cpu_tbe.system.arrays import UINT8
from cpu_tbe_server import tensors as t
from cpu_tbe_server.bodies import Body, decode_json
from cpu_tbe_server.errors import TooLarge, Unsupported
from cpu_tbe_server.settings import Limits
from cpu_tbe_server.signature import DENSE, PACKED, SCORE, Signature
from cpu_tbe_server.v2_messages import InferRequest, InputTensor

_INTEGERS = {f"INT{8 * size}": (t.SIGNED, size) for size in (8, 4, 2, 1)}
_INTEGERS |= {f"UINT{8 * size}": (t.UNSIGNED, size) for size in (8, 4, 2, 1)}
_FLOATS = {"FP32": (t.FLOAT, 4), "FP64": (t.FLOAT, 8)}
_FAULTS: dict[int, tuple[type[InvalidInput], str]] = {
    t.WRONG_SHAPE: (InvalidInput, "`data` must be an array that fits shape {shape}, flat or nested"),
    t.NOT_AN_INTEGER: (BadId, "the value at position {at} is not a signed 64-bit integer"),
    t.NOT_FINITE: (BadValue, "the value at position {at} is not a finite float32"),
    t.BAD_OFFSETS: (BadOffsets, "offsets must rise from 0 to the number of values, which fails at position {at}"),
    t.BAD_LENGTHS: (
        BadOffsets,
        "lengths must be 0 or more and add up to the number of values, which fails at position {at}",
    ),
}
_MAX_LAYOUTS, _MAX_VERBATIM_BYTES = 256, 64 * 1024
_REQUEST = Decoder(InferRequest)
_NO_BYTES = np.empty(0, UINT8)
_description = operator.attrgetter("name", "datatype", "shape", "parameters")
_data = operator.attrgetter("data")

Roles = dict[str, int]  # a role -> the number of the tensor that has it


def check_size(samples: int, ids: int, limits: Limits) -> None:
    if samples > limits.max_batch:
        raise TooLarge.beyond(f"the batch has {samples:,} samples", limits.max_batch, "max-batch")
    if ids > limits.max_ids:
        raise TooLarge.beyond(f"the request has {ids:,} ids", limits.max_ids, "max-ids")


def read_request(signature: Signature, text: Body, binary: Body, limits: Limits) -> tuple["Layout", Batch, str | None]:
    """The layout, the batch and the id of a request that is this JSON followed by these tensors' bytes."""
    known: dict[object, Layout] = signature.layouts
    # Where every tensor is binary, the JSON itself repeats, and need not even be decoded.
    verbatim = bytes(text) if binary and len(text) <= _MAX_VERBATIM_BYTES else None
    if layout := known.get(verbatim):
        return layout, layout.read((), binary), None
    request = decode_json(text, _REQUEST, limits)
    if len(known) >= _MAX_LAYOUTS:
        known.clear()
    key = tuple(map(_description, request.inputs)), request.outputs, request.parameters
    layout = known.get(key) or known.setdefault(key, Layout(signature, request, limits))
    if verbatim and request.id is None and not layout.in_json:
        known[verbatim] = layout
    return layout, layout.read(request.inputs, binary), request.id


class Layout:
    """Its integers are ids, given offsets or lengths, and the batch's offsets; its floats, dense and weights."""

    def __init__(self, signature: Signature, request: InferRequest, limits: Limits) -> None:
        inputs = request.inputs
        self._rows: list[list[int]] = []
        self._binary_bytes = 0
        groups = self._sort(signature, inputs)
        dense = groups[None].pop(DENSE, None)
        if packed := groups.pop(None):
            if groups:
                raise InvalidInput(f"{PACKED} holds every feature, so it cannot come with a feature's own inputs")
            self.features = tuple(range(len(signature.features)))
            runs = [(PACKED, packed, len(self.features), any(signature.weighted))]
        else:
            self.features = tuple(sorted(number for number in groups if number is not None))
            runs = [(signature.features[n], groups[n], 1, signature.weighted[n]) for n in self.features]
        self._choose_outputs(signature, request)
        if self.scores and signature.dense_width and dense is None:
            raise InvalidInput(f"input {DENSE!r} is absent, and {SCORE!r} needs it")

        sizes = {name: self._samples(name, roles, count, weighted, inputs) for name, roles, count, weighted in runs}
        if dense is not None:
            if inputs[dense].shape[1:] != (signature.dense_width,):
                found = list(inputs[dense].shape)
                raise InvalidInput(f"input {DENSE!r} must have shape [batch, {signature.dense_width}], not {found}")
            sizes = {f"input {DENSE}": inputs[dense].shape[0]} | sizes
        first, self.size = next(iter(sizes.items()))
        for name, size in sizes.items():
            if size != self.size:
                raise InvalidInput(f"{name!r} has {size:,} samples, but {first!r} has {self.size:,}")
        self._dense_shape = self.size, 0 if dense is None else signature.dense_width
        self._place([(roles, count * self.size) for _, roles, count, _ in runs], limits)
        self.in_json = [number for number, row in enumerate(self._rows) if row[t.BYTE_AT] == t.IN_JSON]
        self._shapes = [(tensor.name, tensor.shape) for tensor in inputs]
        self._tensors = np.array(self._rows, np.int64)

        floats = [0, 0]
        for _, number, binary in self.outputs:
            floats[binary] += self.size * (1 if number is None else signature.dims[number])
        self.json_floats, self.binary_floats = floats

    def _sort(self, signature: Signature, inputs: Sequence[InputTensor]) -> dict[int | None, Roles]:
        """Check each tensor by itself, and group them by feature."""
        groups: dict[int | None, Roles] = {None: {}}
        for number, tensor in enumerate(inputs):
            name, shape = tensor.name, tensor.shape
            if name not in signature.inputs:
                raise unknown("input", name, signature.inputs)
            feature, role = signature.inputs[name]
            if groups.setdefault(feature, {}).setdefault(role, number) != number:
                raise InvalidInput(f"input {name!r} is given twice")
            types = _FLOATS if role in (DENSE, "weights") else _INTEGERS
            if tensor.datatype not in types:
                raise InvalidInput(f"input {name!r} must be {' or '.join(types)}, not {shown(tensor.datatype)}")
            (kind, item_bytes), count, byte_at = types[tensor.datatype], math.prod(shape), t.IN_JSON
            if tensor.parameters and tensor.parameters.shared_memory_region is not None:
                raise Unsupported(f"input {name!r}: shared memory is not supported")
            if tensor.parameters and (size := tensor.parameters.binary_data_size) is not None:
                if size != count * item_bytes:
                    raise InvalidInput(
                        f"input {name!r}: shape {list(shape)} of {tensor.datatype} takes {count * item_bytes:,} "
                        f"bytes, but binary_data_size is {shown(size)}"
                    )
                byte_at, self._binary_bytes = self._binary_bytes, self._binary_bytes + size
            self._rows.append([kind, item_bytes, count, shape[1] if len(shape) == 2 else t.FLAT, 0, byte_at])
        return groups

    def _samples(self, name: str, roles: Roles, features: int, weighted: bool, inputs: Sequence[InputTensor]) -> int:
        """How many samples these tensors hold, if they are a whole set."""
        bounds = "offsets" if "offsets" in roles or name != PACKED else "lengths"
        needed = ["ids"] if "ids" in roles else ["values", bounds]
        for role in [*needed, "weights"] if weighted else needed:
            if role not in roles:
                raise InvalidInput(f"input {f'{name}__{role}'!r} is absent")
        if len(roles) > len(needed) + weighted:
            raise InvalidInput(f"feature {name!r} is given both under its own name and as values and offsets")
        ids = self._rows[roles[needed[0]]][t.COUNT]
        if weighted and (weights := self._rows[roles["weights"]][t.COUNT]) != ids:
            raise InvalidInput(f"{name!r} has {ids:,} ids but {weights:,} weights")
        if "ids" in roles:
            return inputs[roles["ids"]].shape[0]
        count = self._rows[roles[bounds]][t.COUNT]
        if bounds == "offsets" and not count:
            raise BadOffsets(f"input '{name}__offsets' needs batch + 1 entries; for no samples, send [0]")
        if count % features:
            raise BadOffsets(f"input '{name}__lengths' needs {features} features * batch entries, not {count:,}")
        return count - 1 if bounds == "offsets" else count // features

    def _choose_outputs(self, signature: Signature, request: InferRequest) -> None:
        default = bool(request.parameters and request.parameters.binary_data_output)
        given = [signature.features[number] for number in self.features]
        if not given:
            raise InvalidInput(f"no feature was given; they are {shown(signature.features, 300)}")
        asked = {} if request.outputs else dict.fromkeys([SCORE] if signature.has_head else given, default)
        for output in request.outputs or ():
            own = output.parameters
            if own and (own.classification or own.shared_memory_region is not None):
                raise Unsupported(f"output {shown(output.name)}: classification and shared memory are not supported")
            if output.name in asked:
                raise InvalidInput(f"output {shown(output.name)} is asked for twice")
            asked[output.name] = default if own is None or own.binary_data is None else own.binary_data
        self.scores = signature.has_head and SCORE in asked
        self.embeddings = len(asked) > self.scores
        self.outputs: list[tuple[str, int | None, bool]] = []  # name, feature or None for the score, whether binary
        present = set(given)
        for name, binary in asked.items():
            is_score = self.scores and name == SCORE
            if not is_score and name not in signature.numbers:
                raise unknown("output", name, [SCORE] * signature.has_head + signature.features)
            for feature in signature.features if is_score else [name]:
                if feature not in present:
                    raise InvalidInput(f"feature {feature!r} is absent, and output {name!r} needs it")
            self.outputs.append((name, None if is_score else signature.numbers[name], binary))

    def _place(self, runs: list[tuple[Roles, int]], limits: Limits) -> None:
        values = [self._rows[roles["ids" if "ids" in roles else "values"]] for roles, _ in runs]
        self._ids, self._dense_values = sum(row[t.COUNT] for row in values), math.prod(self._dense_shape)
        check_size(self.size, self._ids, limits)
        placed, id_at, bounds_at = [], 0, self._ids
        for (roles, bags), row in zip(runs, values, strict=True):
            row[t.AT] = id_at
            if "weights" in roles:
                self._rows[roles["weights"]][t.AT] = self._dense_values + id_at
            id_at += row[t.COUNT]
            if "ids" in roles:
                placed.append((t.EQUAL_PARTS, bags, row[t.COUNT], 0, 0))
                continue
            kind, number = (t.OFFSETS, roles["offsets"]) if "offsets" in roles else (t.LENGTHS, roles["lengths"])
            placed.append((kind, bags, row[t.COUNT], bounds_at, number))
            self._rows[number][t.AT] = bounds_at
            bounds_at += self._rows[number][t.COUNT]
        self._runs = np.array(placed, np.int64)
        self._weighted = any("weights" in roles for roles, _ in runs)
        self._offsets_at, self._integers = bounds_at, bounds_at + len(self.features) * self.size + 1

    def read(self, inputs: Sequence[InputTensor], binary: Body) -> Batch:
        if len(binary) != self._binary_bytes:
            raise InvalidInput(
                f"the inputs' binary_data_size add up to {self._binary_bytes:,} bytes, but {len(binary):,} follow "
                "the JSON, whose length Inference-Header-Content-Length gives"
            )
        text = _NO_BYTES
        if self.in_json:
            in_json = inputs if len(self.in_json) == len(inputs) else [inputs[number] for number in self.in_json]
            text = np.frombuffer(t.END.join([*map(_data, in_json), b""]), UINT8)
        integers, split = np.empty(self._integers, np.int64), self._dense_values
        floats = np.ones(split + self._ids, np.float32) if self._weighted else np.empty(split, np.float32)
        raw = np.frombuffer(binary, UINT8) if self._binary_bytes else _NO_BYTES
        fault, number, at = t.read_tensors(self._tensors, self._runs, text, raw, integers, floats, self._offsets_at)
        if fault != t.OK:
            (kind, problem), (name, shape) = _FAULTS[fault], self._shapes[number]
            raise kind(f"input {name!r}: {problem.format(at=at, shape=list(shape))}")
        ids, offsets = integers[: self._ids], integers[self._offsets_at :]
        dense = floats[:split].reshape(self._dense_shape)
        return Batch(self.size, self.features, None, ids, offsets, floats[split:], dense)
