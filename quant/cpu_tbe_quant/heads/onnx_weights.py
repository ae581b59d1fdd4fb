"""Finding a checkpoint's dense tensors in an ONNX head. They go by value, as exporters rename and transpose them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.stored_tensor import FLOAT_TYPES, StoredTensor
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.heads.batch_norm import norm_tensors, norms_in, read_norm

_ROUNDING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_FLOAT32_ROUNDING = 2.0**-18  # with room for an exporter's own arithmetic
_USUAL_EPS = [10.0**-power for power in (5, 3, 1, 2, 4, 6, 7, 8, 12)]


class GraphWeights:
    def __init__(self, graph: bytes) -> None:
        import onnx

        model = onnx.load_from_string(graph)
        self._constants: dict[int, list[Array]] = defaultdict(list)  # by size
        for body in (model.graph, *model.functions):
            for array in map(onnx.numpy_helper.to_array, _constants_of(body)):
                if array.dtype != object:
                    self._constants[array.size].append(array)
        everything = (array.ravel().astype(np.float32) for arrays in self._constants.values() for array in arrays)
        self._values = np.unique(np.concatenate([[0, 1], *everything]))  # adding 0 and scaling by 1 are optimized away
        self._size = sum(size * len(arrays) for size, arrays in self._constants.items())
        self._matched: set[int] = set()

    def find(self, tensors: Mapping[str, StoredTensor]) -> set[str]:
        """The keys of those that the graph holds."""
        small = {key: tensor for key, tensor in tensors.items() if 0 < np.prod(tensor.shape) <= self._size}
        found = {key for key, tensor in small.items() if self._holds_tensor(tensor)}
        for norm in norms_in(small):
            if f"{norm}.running_var" not in found:
                found |= self._fused(norm, small)
        return found

    def has_other_values_for(self, tensor: StoredTensor) -> bool:
        """After `find`: whether the graph has floats of this shape that no tensor accounts for."""
        return any(
            id(array) not in self._matched and array.dtype.name in FLOAT_TYPES
            for array in self._constants.get(int(np.prod(tensor.shape)), ())
            if array.shape in (tensor.shape, tensor.shape[::-1])
        )

    def _holds_tensor(self, tensor: StoredTensor) -> bool:
        if tensor.parts and all(map(self._holds_tensor, tensor.parts)):  # the graph computes it too
            return True
        if tensor.dtype not in FLOAT_TYPES and not tensor.dtype.startswith(("int", "uint", "bool")):
            return False
        try:
            values = tensor.values().astype(np.float32)
        except CheckpointError:  # such as a parametrization that we cannot compute
            return False
        if self._holds(values, _ROUNDING.get(tensor.dtype, _FLOAT32_ROUNDING)):
            return True
        # Split, joined or reordered, as attention's and recurrent layers' are. Fewer bits would match by chance.
        return tensor.dtype not in _ROUNDING and bool(np.isin(values, self._values).all())

    def _holds(self, values: Array, rounding: float) -> bool:
        found = False
        for array in self._constants.get(values.size, ()):
            relative = max(rounding, _ROUNDING.get(array.dtype.name, 0.0))
            absolute = 1e-6 * np.abs(values[np.isfinite(values)]).max(initial=0.1)
            theirs = array.ravel().astype(np.float32)
            if any(np.allclose(theirs, ours.ravel(), relative, absolute) for ours in (values, values.T)):
                self._matched.add(id(array))
                found = True
        return found

    def _fused(self, norm: str, tensors: Mapping[str, StoredTensor]) -> set[str]:
        """The keys of a BatchNorm and a linear layer that the exporter made into one layer, if it did."""
        for key, tensor in tensors.items():
            is_matrix = key.endswith("weight") and len(tensor.shape) == 2 and tensor.dtype in FLOAT_TYPES
            if not is_matrix or tensor.shape[:1] != tensors[f"{norm}.running_mean"].shape:
                continue
            bias_key, weight = key.removesuffix("weight") + "bias", tensor.floats(2)
            bias = tensors[bias_key].floats(1) if bias_key in tensors else np.zeros(len(weight))
            rounding = 4 * _ROUNDING.get(tensor.dtype, _FLOAT32_ROUNDING)
            for eps in _USUAL_EPS:
                if all(self._holds(part, rounding) for part in read_norm(norm, tensors, eps).after(weight, bias)):
                    return {key, bias_key, *(f"{norm}.{part}" for part in norm_tensors(norm, tensors))} & tensors.keys()
        return set()


def _constants_of(graph: Any) -> Iterator[Any]:
    yield from getattr(graph, "initializer", ())  # a function has none
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _constants_of(attribute.g)
