"""Which rows a model reads for some batches. A graph may compute its ids, so the model itself is asked."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Protocol, TypeAlias

import numpy as np

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.plan import Plan, PlanSpec
from cpu_tbe.embedding.row_store import MemoryStore
from cpu_tbe.embedding.table import Table
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array, Floats, Ints


class _Shape(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def dim(self) -> int: ...


Shapes: TypeAlias = Mapping[str, _Shape]  # by table


class _RecordingPlan(Plan):
    read: dict[str, list[Array]]

    def _pool(
        self, segments: Ints, batch: int, ids: Array, offsets: Array, weights: Floats, out: Array, flags: int
    ) -> tuple[int, int]:
        first = 0
        for _, table, bags in self.runs(segments, batch):
            wanted, first = ids[offsets[first] : offsets[first + bags]], first + bags
            self.read[table.name].append(wanted[(wanted >= 0) & (wanted < table.rows)])
        out[...] = 0
        return 0, self.lock.revision


class RowRecorder(MemoryStore):
    """A row store that has no rows: it notes each id, and gives zeros."""

    def __init__(self, shapes: Shapes, definition: Definition) -> None:
        self._read: dict[str, list[Array]] = defaultdict(list)
        tables = [Table(RowCodec(name, shape.dim, "fp32"), shape.rows, store=self) for name, shape in shapes.items()]
        self.model = Model(tables, definition, threads=1)

    def plan(self, spec: PlanSpec) -> Plan:
        plan = _RecordingPlan(spec)
        plan.read = self._read
        return plan

    def run(self, batch: Batch) -> None:
        outputs = self.model.default_outputs if self.model.definition.head else ()
        self.model.run(batch, outputs, embeddings=not outputs, check=False)

    def ids(self) -> dict[str, Ints]:
        """By table, sorted: all that have been read so far."""
        empty = np.empty(0, np.int64)
        return {name: np.unique(np.concatenate([empty, *self._read[name]])) for name in self.model.tbe.tables}


def rows_read(shapes: Shapes, definition: Definition, batches: Iterable[Batch]) -> dict[str, Ints]:
    recorder = RowRecorder(shapes, definition)
    for batch in batches:
        recorder.run(batch)
    return recorder.ids()
