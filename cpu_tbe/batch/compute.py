"""Computing a chunk's outputs and embeddings, with bad rows listed and not raised."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cpu_tbe.batch.outputs import Outputs
from cpu_tbe.batch.pinned import PinnedModel
from cpu_tbe.datafiles.rows import Faults
from cpu_tbe.inputs.columns import Column
from cpu_tbe.inputs.nested_lists import flattened, nested_shapes
from cpu_tbe.model.faults import describe_not_finite
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array


class Computed(NamedTuple):
    values: dict[str, Array]  # by the names of their columns
    faults: Faults
    unknown_values: int  # that were outside a vocabulary, or their table's keys


def compute(outputs: Outputs, pinned: PinnedModel, columns: dict[str, Column]) -> Computed:
    model, faults, names = pinned.model, Faults(), list(outputs.head)
    columns = with_flat_lists(model, _with_empty_bags(outputs, model, columns), faults)
    batch = model.encode(columns, None, names, keep_faults=True, embeddings=bool(outputs.dims))
    result = pinned.sharing.run(batch, names, embeddings=bool(outputs.dims))
    values = {column.name: result.outputs[name] for name, column in outputs.head.items()}
    values |= {f"{name}_embedding": result.embeddings[name] for name in outputs.dims}
    faults = {fault.row: (fault.column or None, fault.problem) for fault in result.faults} | faults
    pinned.check_unchanged()
    for name, array in values.items():
        if not np.isfinite(array).all():
            for row in np.nonzero(~np.isfinite(array))[0].tolist():
                faults.setdefault(row, (None, describe_not_finite(f"its {name}", array[row])))
    return Computed(values, faults, batch.unknown_values + result.unknown_keys)


def _with_empty_bags(outputs: Outputs, model: Model, named: dict[str, Column]) -> dict[str, Column]:
    """A lookup leaves out a feature that has no column, but every chunk's output must have it."""
    in_head = model.needs(list(outputs.head)).features if outputs.head else ()
    for number, (name, feature) in enumerate(model.definition.inputs.features.items()):
        needed = model.definition.inputs.columns_of(name)
        if name in outputs.dims and number not in in_head and feature.optional and needed[0] not in named:
            named = dict.fromkeys(needed, [()] * len(next(iter(named.values())))) | named
    return named


def with_flat_lists(model: Model, columns: dict[str, Column], faults: Faults) -> dict[str, Column]:
    shapes = nested_shapes(model.definition.inputs, model.graph_inputs)
    return columns | {name: _flat(name, columns[name], shapes[name], faults) for name in shapes if name in columns}


def _flat(name: str, column: Any, shape: Sequence[int], faults: Faults) -> Any:
    if isinstance(column, pa.Array) and column.type.num_fields == 1 and column.type.field(0).type.num_fields:
        column = column.to_pylist()
    if not isinstance(column, list):
        return column
    flat = []
    for row, value in enumerate(column):
        try:
            flat.append(flattened(value.tolist() if isinstance(value, np.ndarray) else value, shape))
        except ValueError as error:
            flat.append([])
            faults[row] = name, str(error)
    return flat
