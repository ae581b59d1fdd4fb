"""What requests of raw and of transformed tensors share: sorting and checking them, and the choice of outputs."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cpu_tbe.errors import BadOffsets, InvalidInput, UnknownName, shown, unknown
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.model import Model, Result
from cpu_tbe.system.arrays import Array
from cpu_tbe_server.errors import Unsupported
from cpu_tbe_server.protocols.v2.messages import InferRequest, InputTensor, RequestedOutput
from cpu_tbe_server.protocols.v2.signature import DENSE, PACKED, Role, signature_of
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Body


class Group(NamedTuple):
    """The tensors of one feature, or of all of them if they are packed."""

    name: str
    features: Sequence[int]
    parts: dict[str, int]  # such as "values" or "offsets" -> the number of that input
    values: int  # the number of the input that has its ids
    bounds: int | None  # and of its offsets or lengths
    is_shared: bool  # it is in the context, so it has one sample


class Layout(ABC):
    """Where a request's tensors go in a batch. Callers repeat names and shapes, so a layout is made once."""

    def __init__(self, model: Model, request: InferRequest, names: Mapping[str, Sequence[Role]]) -> None:
        """`names` are those of the inputs that it takes."""
        self._signature = signature_of(model)
        if not request.inputs:
            listed = [tensor.name for tensor in self._signature.listed_inputs]
            raise InvalidInput(f"no input was given; they are {shown(listed, 300)}")
        self._inputs = [InputTensor(tensor.name, tensor.datatype, tensor.shape) for tensor in request.inputs]
        self._places: list[slice | None] = []  # of each one's bytes, unless it is JSON
        self._binary_bytes = 0
        by_feature: dict[int | None, dict[str, int]] = defaultdict(dict)
        self._dense: dict[int | None, int] = {}  # a dense column's number, or None for all -> its input's
        for number, tensor in enumerate(request.inputs):
            if tensor.name not in names:
                if tensor.name in self._signature.raw_inputs:
                    raise UnknownName(
                        f'input {tensor.name!r} is a raw column, so set the request parameter inputs_are to "raw"'
                    )
                raise unknown("input", tensor.name, names)
            for role in names[tensor.name]:
                item_bytes = self._check_tensor(tensor, role)
                found = (
                    self._dense.setdefault(role.number, number)
                    if role.part == DENSE
                    else by_feature[role.number].setdefault(role.part, number)
                )
                if found != number:
                    raise InvalidInput(f"input {tensor.name!r} is given twice")
            self._places.append(self._place(tensor, item_bytes))
        self.has_json = None in self._places  # whether any tensor's values are in the JSON
        self._shared = self._context_inputs(request.parameters.context if request.parameters else "")
        self._groups = [self._group(number, by_feature[number]) for number in sorted(by_feature, key=lambda n: n or 0)]
        self._size = self._count_samples()

    @abstractmethod
    def _check_tensor(self, tensor: InputTensor, role: Role) -> int:
        """Returns the bytes of one value, or 0 for BYTES."""

    @abstractmethod
    def read(self, model: Model, inputs: Sequence[InputTensor], binary: Body) -> Query:
        """`binary` is the bytes of the inputs that have a `binary_data_size`, end to end."""

    def _place(self, tensor: InputTensor, item_bytes: int) -> slice | None:
        if tensor.parameters and tensor.parameters.shared_memory_region is not None:
            raise Unsupported(f"input {tensor.name!r}: shared memory is not supported")
        if (size := tensor.parameters.binary_data_size if tensor.parameters else None) is None:
            return None
        if item_bytes and size != (needed := math.prod(tensor.shape) * item_bytes):
            raise InvalidInput(
                f"input {tensor.name!r}: shape {list(tensor.shape)} of {tensor.datatype} takes {needed:,} bytes, but "
                f"it has {shown(size)}"
            )
        self._binary_bytes += size
        return slice(self._binary_bytes - size, self._binary_bytes)

    def _count(self, input: int) -> int:
        return math.prod(self._inputs[input].shape)

    def _context_inputs(self, context: str) -> set[int]:
        """A bag goes by its own name, or by that of its values."""
        numbers = {tensor.name.removesuffix("__values"): number for number, tensor in enumerate(self._inputs)}
        numbers |= {tensor.name: number for number, tensor in enumerate(self._inputs)}
        names = {name.strip() for name in context.split(",")} - {""}
        if absent := names - numbers.keys():
            raise unknown("input for the parameter context:", min(absent), numbers)
        return {numbers[name] for name in names}

    def _group(self, feature: int | None, parts: dict[str, int]) -> Group:
        features = self._signature.features
        name, numbers = (PACKED, range(len(features))) if feature is None else (features[feature].name, [feature])
        bounds = "lengths" if feature is None else "offsets"
        if "ids" in parts and parts.keys() - {"ids", "weights"}:
            raise InvalidInput(f"feature {name!r} is given both under its own name and as values and offsets")
        for part in () if "ids" in parts else ("values", bounds):
            if part not in parts:
                raise InvalidInput(f"input {f'{name}__{part}'!r} is absent")
        values = parts["ids" if "ids" in parts else "values"]
        if "weights" in parts and (ids := self._count(values)) != (weights := self._count(parts["weights"])):
            raise InvalidInput(f"{name!r} has {ids:,} ids but {weights:,} weights")
        return Group(name, numbers, parts, values, parts.get(bounds), values in self._shared)

    def _count_samples(self) -> int:
        found = [
            (self._inputs[at].name, self._dense_samples(n, at), at in self._shared) for n, at in self._dense.items()
        ]
        found += [(group.name, self._samples(group), group.is_shared) for group in self._groups]
        first, size = next(((name, samples) for name, samples, is_shared in found if not is_shared), ("", 1))
        for name, samples, is_shared in found:
            if is_shared and not (samples == 1 <= size):
                raise InvalidInput(f"{name!r} is in the context, so it needs 1 sample, and the other inputs at least 1")
            if not is_shared and samples != size:
                raise InvalidInput(f"{name!r} has {samples:,} samples, but {first!r} has {size:,}")
        return size

    def _dense_samples(self, column: int | None, input: int) -> int:
        tensor, width = self._inputs[input], self._signature.dense_width
        if tensor.shape[1:] not in ([(width,)] if column is None else [(), (1,)]):
            wanted = f"[batch, {width}]" if column is None else "[batch]"
            raise InvalidInput(f"input {tensor.name!r} must have shape {wanted}, not {list(tensor.shape)}")
        return tensor.shape[0]

    def _samples(self, group: Group) -> int:
        if group.bounds is None:
            return self._inputs[group.values].shape[0]
        name, count, features = self._inputs[group.bounds].name, self._count(group.bounds), len(group.features)
        if "offsets" in group.parts and not count:
            raise BadOffsets(f"input {name!r} needs batch + 1 entries; for no samples, send [0]")
        if count % features:
            raise BadOffsets(f"input {name!r} needs {features} features * batch entries, not {count:,}")
        return count - 1 if "offsets" in group.parts else count // features

    def _wrong_size(self, binary: Body) -> InvalidInput:
        return InvalidInput(
            f"the inputs' binary_data_size add up to {self._binary_bytes:,} bytes, but {len(binary):,} follow the "
            "JSON, whose length Inference-Header-Content-Length gives"
        )

    def _choose_outputs(self, model: Model, request: InferRequest, given: Sequence[str]) -> None:
        """`given` are the features that the request has."""
        signature, default = self._signature, bool(request.parameters and request.parameters.binary_data_output)
        source = request.parameters.outputs_of if request.parameters else None
        self._offered = signature.outputs_of[source] if source else signature.outputs
        if source == "head" and not signature.default_outputs:
            raise UnknownName("this model has no head, so it has no output 'score'; ask for its features' embeddings")
        usual = given if source == "features" else signature.default_outputs or given
        self._asked: dict[str, bool] = {}  # each name -> whether it is sent as binary
        self._json_floats = self._binary_floats = 0  # in the reply, for each sample
        for output in request.outputs or map(RequestedOutput, usual):
            options = output.parameters
            if output.name not in self._offered:
                raise unknown("output", output.name, self._offered)
            if options and (options.classification or options.shared_memory_region is not None):
                raise Unsupported(f"output {output.name!r}: classification and shared memory are not supported")
            if output.name in self._asked:
                raise InvalidInput(f"output {output.name!r} is asked for twice")
            name, is_embedding, shape = self._offered[output.name]
            if is_embedding and name not in given:
                raise InvalidInput(f"feature {name!r} is absent, and output {output.name!r} needs it")
            is_binary = default if options is None or options.binary_data is None else options.binary_data
            self._asked[output.name] = is_binary
            self._json_floats += math.prod(shape) * (not is_binary)
            is_wide = not is_embedding and model.output_types[name].itemsize == 8
            self._binary_floats += math.prod(shape) * is_binary * (1 + is_wide)
        in_head = {output.source for output in map(self._offered.__getitem__, self._asked) if not output.is_embedding}
        self._head_outputs = tuple(name for name in model.outputs if name in in_head)  # in any order, one program
        self._embeddings = len(self._asked) > len(in_head)

    def _query(self, model: Model, batch: Batch) -> Query:
        floats = batch.size * self._json_floats, batch.size * self._binary_floats
        return Query(model, batch, self._head_outputs, self._embeddings, *floats)

    def results(self, result: Result) -> Iterator[tuple[str, Array, bool]]:
        """Each output that was asked for: its name, its values, and whether they are sent as binary."""
        for name, is_binary in self._asked.items():
            source, is_embedding, _ = self._offered[name]
            yield name, (result.embeddings if is_embedding else result.outputs)[source], is_binary
