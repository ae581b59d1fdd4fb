"""The callable for users' own Ray Data pipelines. It needs no Ray itself."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import pyarrow as pa

from cpu_tbe.batch.compute import compute
from cpu_tbe.batch.outputs import Outputs, as_arrow
from cpu_tbe.batch.pinned import PinnedModel
from cpu_tbe.datafiles.rows import BadRow, WantedColumns
from cpu_tbe.errors import InvalidInput
from cpu_tbe.inputs.columns import Column, Frame, RawColumns, as_column, checked_column
from cpu_tbe.snapshot.manifest import read_manifest
from cpu_tbe.snapshot.root import Snapshot

Data = TypeVar("Data", bound=Frame | Mapping[str, Column])


class BatchScorer:
    """Adds a model's outputs, its embeddings or both to each batch: an Arrow table, a data frame or {name: array}.

        dataset.map_batches(BatchScorer, fn_constructor_args=("/models/ctr/1",), batch_format="pyarrow")

    The snapshot is mapped, so a node's actors share one copy. `emit` is "scores", "embeddings" or "both", and
    `features` chooses among the embeddings. `outputs` chooses among the outputs, and as a mapping, names their
    columns too. A bad row raises.
    """

    def __init__(
        self,
        snapshot: str | os.PathLike[str],
        *,
        emit: str | None = None,
        features: Sequence[str] = (),
        score_name: str = "score",
        outputs: Sequence[str] | Mapping[str, str] = (),
    ) -> None:
        # Not the newest of a folder of snapshots: an actor that starts later could then choose another.
        pinned = Snapshot(1, Path(snapshot).resolve(), read_manifest(Path(snapshot)))
        self._outputs = Outputs.of(pinned, emit, features, score_name, outputs)
        if twice := [
            name for name, count in Counter(field.name for field in self._outputs.fields).items() if count > 1
        ]:
            raise InvalidInput(f"two of the columns to add are named {twice[0]!r}")
        self._wanted, self._pinned = WantedColumns(self._outputs.config), PinnedModel(pinned, copy=False)

    def __call__(self, batch: Data) -> Data:
        return cast(Data, self._with_outputs(batch))

    def _with_outputs(self, batch: Any) -> object:
        if isinstance(batch, list | tuple):
            raise InvalidInput("a batch is a table of columns, not a list of records")
        names = list(RawColumns(batch, None).names)
        if taken := [field.name for field in self._outputs.fields if field.name in names]:
            raise InvalidInput(f"the batch already has a column named {taken[0]!r}; `outputs` can give another name")
        positions = self._wanted.locate(list(map(str, names)), "the batch")
        columns = {name: _column(name, batch[names[position]]) for name, position in positions.items()}
        values, faults, _ = compute(self._outputs, self._pinned, columns)
        if faults:
            row, (column, problem) = min(faults.items())
            raise BadRow(f"row {row} of a batch{f', column {column!r}' if column else ''}: {problem}")
        if isinstance(batch, Mapping):
            return {**batch, **values}
        if hasattr(batch, "with_columns"):  # Polars
            return batch.with_columns(**values)
        if not isinstance(batch, pa.Table | pa.RecordBatch):
            return batch.assign(**{name: array if array.ndim == 1 else list(array) for name, array in values.items()})
        for name, array in values.items():
            batch = batch.append_column(name, as_arrow(array))
        return batch


def _column(name: str, values: Any) -> Any:
    """In a NumPy batch, Ray has turned each null of a column of numbers into NaN."""
    if type(values).__module__ == "numpy" and values.ndim == 1 and values.dtype.kind == "f":
        return pa.array(values, from_pandas=True)
    if type(values).__module__ == "numpy" and values.dtype != object:
        return checked_column(name, values)
    column = as_column(name, values)
    if getattr(getattr(column, "type", None), "extension_name", "").startswith("ray.data.arrow"):
        return checked_column(name, column.to_numpy(zero_copy_only=False))  # an array in each row
    if isinstance(column, pa.FixedShapeTensorArray):
        return checked_column(name, column.to_numpy_ndarray())
    return column
