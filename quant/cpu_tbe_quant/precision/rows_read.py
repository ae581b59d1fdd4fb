"""Which rows a model reads for some batches. A graph may compute its ids, so the model itself is asked."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.embedding.row_store import MemoryStore
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.embedding.table import Table
from cpu_tbe.graph.ir.values import in_order
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array, Floats, Ints
from cpu_tbe.system.memory import allocate_scattered
from cpu_tbe_quant.tables.original_table import OriginalTable

Shapes: TypeAlias = Mapping[str, OriginalTable]  # by name


class _RecordingPlan(Plan):
    recorder: "RowRecorder"

    def _pool(
        self, segments: Ints, batch: int, ids: Array, offsets: Array, weights: Floats, out: Array, flags: int
    ) -> tuple[int, int]:
        first = 0
        for _, table, bags in self.runs(segments, batch):
            wanted, first = ids[offsets[first] : offsets[first + bags]], first + bags
            self.recorder.note(table, wanted[(wanted >= 0) & (wanted < table.rows)])
        if self.recorder.loads_rows:
            return super()._pool(segments, batch, ids, offsets, weights, out, flags)
        out[...] = 0
        return 0, self.lock.revision


class RowRecorder(MemoryStore):
    """A row store that notes each id. It gives zeros, unless the graph computes integers, such as ids, from rows."""

    def __init__(self, shapes: Shapes, definition: Definition) -> None:
        self._originals, self._read, self.loads_rows = shapes, defaultdict[str, list[Array]](list), False
        self.model = self._model(definition)
        if self.model.head_versions:
            values = in_order(self.model.head_versions.network.trace.outputs.values())
            self.loads_rows = any(value.dtype.kind in "iu" and not value.is_cheap for value in values)
        if self.loads_rows:
            self.model = self._model(definition)

    def _model(self, definition: Definition) -> Model:
        tables = []
        for name, x in self._originals.items():
            data = allocate_scattered(4 * x.rows * x.dim).reshape(x.rows, -1) if self.loads_rows else x.rows
            tables.append(Table(RowCodec(name, x.dim, "fp32"), data, store=self))
        return Model(tables, definition, threads=1)

    def plan(self, spec: PlanSpec) -> Plan:
        plan = _RecordingPlan(spec)
        plan.recorder = self
        return plan

    def note(self, table: StoredTable, ids: Ints) -> None:
        self._read[table.name].append(ids := np.unique(ids))
        if self.loads_rows and len(lacking := ids[~table.data[ids].any(axis=1)]):
            table.data[lacking] = self._originals[table.name].rows_at(lacking).view(np.uint8)

    def ids(self) -> dict[str, Ints]:
        """By table, sorted: all that have been read so far."""
        empty = np.empty(0, np.int64)
        return {name: np.unique(np.concatenate([empty, *self._read[name]])) for name in self.model.tbe.tables}


def rows_read(shapes: Shapes, definition: Definition, batches: Iterable[Batch]) -> dict[str, Ints]:
    recorder = RowRecorder(shapes, definition)
    outputs = recorder.model.default_outputs if definition.head else ()
    for batch in batches:
        recorder.model.run(batch, outputs, embeddings=not outputs, check=False)
    return recorder.ids()
