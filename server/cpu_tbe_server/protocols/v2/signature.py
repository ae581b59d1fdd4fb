"""A model's input and output tensors, by the protocol's names."""

from typing import Any

import numpy as np

from cpu_tbe.model.model import Model
from cpu_tbe_server.protocols.v2.messages import TensorMetadata
from cpu_tbe_server.service.per_model import feature_dims, output_shapes, per_model

DENSE = "dense"
PACKED = "id_list_features"  # TorchRec's name for all features in one pair of tensors


class Signature:
    def __init__(self, model: Model) -> None:
        config = model.definition.inputs
        self.features = list(config.features)
        self.weighted = [feature.weights is not None for feature in config.features.values()]
        self.dense_width = len(config.dense_columns) if model.definition.head else 0

        # Each output's name -> its shape for one sample. The head's come first, and hide a feature of the same name.
        self.head_outputs = {n: s for n, s in output_shapes(model).items() if n in model.default_outputs}
        embeddings = {name: (dim,) for name, dim in zip(self.features, feature_dims(model), strict=True)}
        self.outputs = self.head_outputs | embeddings | self.head_outputs

        # Each input's name -> (its feature's number, or None for all of them; its role).
        self.inputs: dict[str, tuple[int | None, str]] = {DENSE: (None, DENSE)} if self.dense_width else {}
        for role in ("values", "offsets", "weights"):
            for number, name in enumerate(self.features):
                if role != "weights" or self.weighted[number]:
                    self.inputs[f"{name}__{role}"] = number, role
        for number, name in enumerate(self.features):
            self.inputs.setdefault(name, (number, "ids"))
        for role in ("values", "lengths", "weights") if any(self.weighted) else ("values", "lengths"):
            self.inputs.setdefault(f"{PACKED}__{role}", (None, role))

    def metadata(self) -> tuple[list[TensorMetadata], list[TensorMetadata]]:
        """The inputs, with each feature as values and offsets, and the outputs."""
        inputs = [TensorMetadata(DENSE, "FP32", [-1, self.dense_width])] if self.dense_width else []
        for name, weighted in zip(self.features, self.weighted, strict=True):
            inputs += [TensorMetadata(f"{name}__{role}", "INT64", [-1]) for role in ("values", "offsets")]
            inputs += [TensorMetadata(f"{name}__weights", "FP32", [-1])] * weighted
        return inputs, [TensorMetadata(name, "FP32", [-1, *shape]) for name, shape in self.outputs.items()]


signature_of = per_model(Signature)


def example_request(model: Model) -> dict[str, Any]:
    """For /docs: one sample, with row 0 of each feature."""
    signature, inputs = signature_of(model), []
    data = {DENSE: [[1.0] * signature.dense_width], "values": [0], "offsets": [0, 1], "weights": [1.0]}
    for tensor in signature.metadata()[0]:
        values = np.array(data[signature.inputs[tensor.name][1]])
        inputs.append(
            {"name": tensor.name, "datatype": tensor.datatype, "shape": values.shape, "data": values.tolist()}
        )
    return {"inputs": inputs}
