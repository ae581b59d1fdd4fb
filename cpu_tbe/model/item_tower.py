"""The output of a model that is each item's vector. `index`, `add_items` and recommenders all use this."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from cpu_tbe.embedding.key_index import KeyIndex
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.embedding.updates import Prepared
from cpu_tbe.errors import BadValue, InvalidInput, shown
from cpu_tbe.graph.reach import features_naming_rows, tables_read, tensors_read
from cpu_tbe.inputs.batch import Batch, Fault, by_row
from cpu_tbe.inputs.columns import Columns, Context
from cpu_tbe.inputs.encoder import Encoder
from cpu_tbe.model.executor import Executor
from cpu_tbe.model.head_versions import HeadVersions
from cpu_tbe.model.requests import Requests
from cpu_tbe.snapshot.table_record import VectorsRecord
from cpu_tbe.system.arrays import Array, Floats, Ints

_MOST_ROWS = 1 << 22  # that are told apart


def digest_of(tensors: Mapping[str, Array], names: Iterable[str]) -> str:
    digest = xxhash.xxh3_128()
    for name in names:
        digest.update(np.ravel(tensors.get(name, ())).tobytes())
    return digest.hexdigest()


def check_floats(output: str, dtype: np.dtype[np.generic]) -> None:
    if dtype.kind != "f":
        raise InvalidInput(f"output {output!r} is {dtype}, but a vector must be floats; name another output")


@dataclass
class TowerChange:
    """What some updates did to a tower: `everything` may have changed, or only the items that read these `rows`."""

    everything: bool = False
    rows: dict[str, list[Ints]] = field(default_factory=dict)  # by table
    _count: int = 0

    def __bool__(self) -> bool:
        return self.everything or bool(self.rows)

    def add(self, other: "TowerChange") -> None:
        for table, parts in other.rows.items():
            self.rows.setdefault(table, []).extend(parts)
            self._count += sum(len(part) + 16 for part in parts)
        if self.everything or other.everything or self._count > _MOST_ROWS:
            self.everything, self.rows = True, {}

    @cached_property
    def indexes(self) -> dict[str, KeyIndex]:
        return {table: KeyIndex(Keys(np.concatenate(parts))) for table, parts in self.rows.items()}


class Computed(NamedTuple):
    vectors: Floats  # [items, dim]; zeros for an item that has a fault
    faults: Sequence[Fault]
    unknown_values: int


class ItemTower:
    def __init__(
        self, output: str, encoder: Encoder, requests: Requests, executor: Executor, tbe: TBE, head: HeadVersions
    ) -> None:
        self.output, self.needs, network = output, requests.needs([output]), head.network
        self._encoder, self._executor, self._tbe, self._head = encoder, executor, tbe, head
        check_floats(output, network.dtypes[output])
        self.dim, table_of = network.widths[output], {name: f.table for name, f in encoder.config.features.items()}
        self.tables, self.tensors = tables_read(network, output, table_of), tensors_read(network, output)

    def check_searchable(self) -> None:
        head, widths = self._head.current().head, self._head.network.widths
        if head.kind == "two_tower" and head.settings["scale"] < 0:
            raise InvalidInput("head.scale is negative, so a search would find the items that the model scores lowest")
        if self.dim == 1:
            vectors = [output for output, width in widths.items() if width > 1]
            raise InvalidInput(f"output {self.output!r} is one number; the model's vectors are {shown(vectors)}")

    def encode(self, columns: Columns, context: Context | None = None) -> Batch:
        return self._encoder.encode(columns, context, self.needs, keep_faults=True)

    def compute(self, batch: Batch) -> Computed:
        """All from one revision."""
        result = self._executor.run(batch, (self.output,), check=False, keep_faults=True)
        vectors, faults = np.asarray(result.outputs[self.output], np.float32).reshape(-1, self.dim), result.faults
        if not result.is_finite and (bad := np.flatnonzero(~np.isfinite(vectors).all(axis=1))).size:
            faults = by_row(faults, [Fault(row, "", "its vector is not finite", BadValue) for row in bad.tolist()])
        vectors[[fault.row for fault in faults]] = 0
        return Computed(vectors, faults, batch.unknown_values + result.unknown_keys)

    def record(self, table: str) -> VectorsRecord:
        """For a table of vectors that are computed now."""
        tables, tensors = tuple(self.tables), tuple(self.tensors)
        return VectorsRecord(table=table, output=self.output, tables=tables, tensors=tensors, digest=self.digest())

    def digest(self) -> str:
        """Of the head weights that it reads, as they are now."""
        return digest_of(self._head.current().weights.tensors, self.tensors)

    def change_by(self, placed: Prepared) -> TowerChange:
        """Of an update that has yet to be applied."""
        head = placed.head_write
        found = TowerChange(head is not None and digest_of(head.tensors, self.tensors) != self.digest())
        for name in placed.change.tables.keys() & self.tables:
            table, change = placed.tables[name], placed.change.tables[name]
            rows, is_exact = change.ids, self._readers[name] is not None and not table.pruning
            if table.key_map and change.keys is not None and change.placement:
                # An item whose key has gone reads no row that tells so.
                at, counts = change.placement.rows, placed.key_counts
                is_taken = table.key_map.holds(at) & (table.key_map.find(change.keys) != at)
                is_exact &= not (len(change.placement.freed) or is_taken.any() or (counts and sum(counts[1:])))
                rows = np.concatenate([rows, at])
            found.add(TowerChange(not is_exact, {name: [rows.astype(np.int64)]}))
        return found

    def affected(self, batch: Batch, change: TowerChange) -> Array:
        """Whether each item reads something that has changed."""
        found = np.full(batch.size, change.everything)
        if change.everything:
            return found
        if self._encoder.key_maps:
            batch = self._tbe.plan.lock.read_or_refuse(self._encoder.with_rows, replace(batch), True)[0]
        for table, index in change.indexes.items():
            for feature, shift in self._readers[table] or ():
                offsets = batch.offsets_of(feature)
                hits = np.flatnonzero(index.find(Keys(batch.ids[offsets[0] : offsets[-1]] + shift)) >= 0)
                found[np.searchsorted(offsets, offsets[0] + hits, "right") - 1] = True
        return found

    @cached_property
    def _readers(self) -> dict[str, list[tuple[int, int]] | None]:
        """For each table, the features whose ids plus a shift are all the rows that it is read at, if that is known."""
        features = self._encoder.config.features
        numbers, table_of = {name: n for n, name in enumerate(features)}, {n: f.table for n, f in features.items()}
        found = features_naming_rows(self._head.network, self.output, table_of)
        readers: dict[str, list[tuple[int, int]] | None] = dict.fromkeys(found)
        for table, pairs in found.items():
            if pairs is not None:  # a bag's `first_row` is added outside the graph
                readers[table] = [(numbers[n], shift + x) for n, shift in pairs for x in {0, features[n].first_row}]
        return readers
