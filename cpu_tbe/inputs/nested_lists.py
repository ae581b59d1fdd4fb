"""Columns in which one sample has several axes. A model reads each one's values as one list, in order."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from cpu_tbe.graph.definition import Input
from cpu_tbe.snapshot.config import InputConfig


def nested_shapes(config: InputConfig, inputs: Iterable[Input]) -> dict[str, list[int]]:
    """Each such column's shape for one sample, with -1 for a length that varies."""
    return {
        config.columns_of(input.feature)[0]: [size if isinstance(size, int) else -1 for size in input.shape]
        for input in inputs
        if isinstance(input.feature, str) and input.kind != "pooled" and len(input.shape) > 1
    }


def flattened(value: Any, shape: Sequence[int]) -> Any:
    """Lists of lists as one list, and anything else as it is. Raises ValueError if they have another shape."""
    if not (type(value) is list and value and type(value[0]) is list):
        return value
    items = [value]
    for size in shape:
        if any(type(item) is not list or len(item) != (len(items[0]) if size < 0 else size) for item in items):
            raise ValueError(f"nested lists must have shape {list(shape)}")
        items = list(itertools.chain.from_iterable(items))
    return items
