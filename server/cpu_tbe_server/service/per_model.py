"""What is worked out once for each loaded model: the shapes of its results, and the cost of a batch."""

import weakref
from collections.abc import Callable
from typing import TypeVar

from cpu_tbe.model.batch import Batch
from cpu_tbe.model.model import SCORE, Model

T = TypeVar("T")
_MULTIPLY_ADDS_PER_NANOSECOND, _NANOSECONDS_PER_ID, _NANOSECONDS_PER_VALUE = 30, 20, 0.1


def per_model(build: Callable[[Model], T]) -> Callable[[Model], T]:
    """Cache a value until its model is freed. It must not refer to the model, or a refresh would free nothing."""
    cache = weakref.WeakKeyDictionary[Model, T]()
    return lambda model: cache.setdefault(model, build(model)) if (value := cache.get(model)) is None else value


@per_model
def output_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Of one sample, for each output that `Model.run` can give."""
    return {SCORE: ()} if model.definition.head else {}


@per_model
def feature_dims(model: Model) -> list[int]:
    return [model.tbe.tables[feature.table].dim for feature in model.tbe.features]


@per_model
def _unit_costs(model: Model) -> tuple[float, float]:
    head, dims = model.definition.head, feature_dims(model)
    head_values = sum(tensor.size for tensor in head.tensors.values()) if head else 0
    per_sample = head_values / _MULTIPLY_ADDS_PER_NANOSECOND + sum(dims) * _NANOSECONDS_PER_VALUE
    return per_sample, _NANOSECONDS_PER_ID + max(dims) * _NANOSECONDS_PER_VALUE


def run_nanoseconds(model: Model, batch: Batch) -> float:
    """A rough time for `Model.run`, only to tell a batch that may run on the event loop from one that may not."""
    per_sample, per_id = _unit_costs(model)
    return batch.size * per_sample + len(batch.ids) * per_id
