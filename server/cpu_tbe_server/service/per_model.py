"""What is worked out once for each loaded model, such as the shapes of its results."""

import weakref
from collections.abc import Callable, Container
from typing import TypeVar

from cpu_tbe.graph.definition import Input
from cpu_tbe.model.model import Model

T = TypeVar("T")


def per_model(build: Callable[[Model], T]) -> Callable[[Model], T]:
    """Cache a value until its model is freed. It must not refer to the model, or a refresh would free nothing."""
    cache = weakref.WeakKeyDictionary[Model, T]()
    return lambda model: cache.setdefault(model, build(model)) if (value := cache.get(model)) is None else value


@per_model
def output_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Of one sample, for each output that `Model.run` can give."""
    return {name: () if width == 1 else (width,) for name, width in model.outputs.items()}


@per_model
def feature_dims(model: Model) -> list[int]:
    """Of each feature's embedding; 0 for one that reads no table."""
    return [model.tbe.tables[f.table].dim if f.table else 0 for f in model.definition.inputs.features.values()]


@per_model
def sample_inputs(model: Model) -> dict[str, Input]:
    """The type and the shape in which the graph takes each feature that it reads value by value."""
    read = model.graph_inputs
    return {input.feature: input for input in read if isinstance(input.feature, str) and input.kind != "pooled"}


@per_model
def _padded_lengths(model: Model) -> list[tuple[str, int]]:
    return [(f.column or name, f.length or 0) for name, f in model.definition.inputs.features.items() if f.pad]


def padded_values(model: Model, columns: Container[str]) -> int:
    """In one row. A short list that the model pads takes little room in a request, and much in a batch."""
    return sum([length for name, length in _padded_lengths(model) if name in columns])


def has_keys(model: Model) -> bool:
    """Whether it holds raw ids: as a table's keys, or in a vocabulary."""
    return bool(model.definition.vocabularies) or any(table.key_map for table in model.tbe.tables.values())
