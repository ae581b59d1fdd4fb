"""What requests of raw and of transformed tensors share: the checks of a description, and the choice of outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from cpu_tbe.errors import InvalidInput, UnknownName, shown, unknown
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.model import Model, Result
from cpu_tbe.system.arrays import Array
from cpu_tbe_server.errors import Unsupported
from cpu_tbe_server.protocols.v2.messages import InferRequest, InputTensor, RequestedOutput
from cpu_tbe_server.protocols.v2.signature import signature_of
from cpu_tbe_server.service.query import Query
from cpu_tbe_server.service.request import Body


class Layout(ABC):
    """Where a request's tensors go in a batch. Callers repeat names and shapes, so a layout is made once."""

    def __init__(self, model: Model, request: InferRequest) -> None:
        self._signature = signature_of(model)
        if not request.inputs:
            names = [tensor.name for tensor in self._signature.listed_inputs]
            raise InvalidInput(f"no input was given; they are {shown(names, 300)}")
        self._binary_bytes = 0
        self.has_json = False  # whether any tensor's values are in the JSON

    @abstractmethod
    def read(self, model: Model, inputs: Sequence[InputTensor], binary: Body) -> Query:
        """`binary` is the bytes of the inputs that have a `binary_data_size`, end to end."""

    def _place(self, tensor: InputTensor, item_bytes: int) -> slice | None:
        """Of the next tensor's bytes, unless it is JSON. Those of BYTES have no `item_bytes`."""
        if tensor.parameters and tensor.parameters.shared_memory_region is not None:
            raise Unsupported(f"input {tensor.name!r}: shared memory is not supported")
        if (size := tensor.parameters.binary_data_size if tensor.parameters else None) is None:
            self.has_json = True
            return None
        if item_bytes and size != (needed := math.prod(tensor.shape) * item_bytes):
            raise InvalidInput(
                f"input {tensor.name!r}: shape {list(tensor.shape)} of {tensor.datatype} takes {needed:,} bytes, but "
                f"it has {shown(size)}"
            )
        self._binary_bytes += size
        return slice(self._binary_bytes - size, self._binary_bytes)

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
