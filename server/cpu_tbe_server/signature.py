"""What requests need to know about a model, worked out once. It holds no weights, so it keeps none alive."""

import weakref
from typing import Any

from cpu_tbe.model.batch import Batch
from cpu_tbe.model.model import Model

DENSE, SCORE = "dense", "score"
PACKED = "id_list_features"  # TorchRec's name for all features in one pair of tensors

# Rough costs, only to tell a request that may run on the event loop from one that may not.
_MULTIPLY_ADDS_PER_NANOSECOND = 30
_NANOSECONDS_PER_ID, _NANOSECONDS_PER_VALUE = 20, 0.1


class Signature:
    def __init__(self, model: Model) -> None:
        inputs, head = model.definition.inputs, model.definition.head
        self.features = list(inputs.features)
        self.numbers = {name: number for number, name in enumerate(self.features)}
        self.dims = [model.tbe.tables[own.table].dim for own in inputs.features.values()]
        self.weighted = [own.weights is not None for own in inputs.features.values()]
        self.has_head = head is not None
        self.dense_width = len(inputs.dense_columns) if head else 0
        self.layouts: dict[Any, Any] = {}  # of recent protocol requests
        self.cache_counted: dict[tuple[str, str], int] = {}  # how much of `cache_stats` the metrics already have

        # Each tensor's name -> (its feature's number, or None for all of them; its role).
        self.inputs: dict[str, tuple[int | None, str]] = {DENSE: (None, DENSE)} if self.dense_width else {}
        for role in ("values", "offsets", "weights"):
            for number, name in enumerate(self.features):
                if role != "weights" or self.weighted[number]:
                    self.inputs[f"{name}__{role}"] = number, role
        for number, name in enumerate(self.features):
            self.inputs.setdefault(name, (number, "ids"))
        for role in ("values", "lengths", "weights") if any(self.weighted) else ("values", "lengths"):
            self.inputs.setdefault(f"{PACKED}__{role}", (None, role))

        head_values = sum(tensor.size for tensor in head.tensors.values()) if head else 0
        self._per_sample = head_values / _MULTIPLY_ADDS_PER_NANOSECOND + sum(self.dims) * _NANOSECONDS_PER_VALUE
        self._per_id = _NANOSECONDS_PER_ID + max(self.dims) * _NANOSECONDS_PER_VALUE

    def nanoseconds(self, batch: Batch) -> float:
        return batch.size * self._per_sample + len(batch.ids) * self._per_id


_signatures: weakref.WeakKeyDictionary[Model, Signature] = weakref.WeakKeyDictionary()


def signature_of(model: Model) -> Signature:
    return _signatures.get(model) or _signatures.setdefault(model, Signature(model))
