"""A model: raw columns in, embeddings or scores out. The library, the server and the file scorer all come here."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpu_tbe.backends.base import SnapshotStore
from cpu_tbe.backends.choose import StoreOptions, open_store
from cpu_tbe.backends.sharding.files import shard_tensors
from cpu_tbe.backends.ssd import SSD
from cpu_tbe.embedding.change import Change, Updates
from cpu_tbe.embedding.feature import Feature
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.table import Table
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.embedding.updates import warm_updates
from cpu_tbe.errors import BadId, BadValue, ConfigError, InvalidInput
from cpu_tbe.kernels.driver import BAGS, BAGS_PER_SEGMENT
from cpu_tbe.model.batch import Batch
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.files import TableSource, load_contents, write_snapshot
from cpu_tbe.model.heads import HeadInputs, compile_head
from cpu_tbe.model.id_rules import IdRules
from cpu_tbe.model.inputs.columns import Column, Columns, Context
from cpu_tbe.model.inputs.encoder import Encoder
from cpu_tbe.model.inputs.padding import Padding
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe.snapshot.folder import FileLoader, map_file
from cpu_tbe.snapshot.manifest import Manifest, read_manifest
from cpu_tbe.system.arrays import Floats, Ints

SCORE = "score"


class Result(NamedTuple):
    outputs: dict[str, Floats]
    embeddings: dict[str, Floats]  # by feature, each [batch, dim]
    revision: int  # that all of it comes from


class Model:
    """Get one from `load` or `from_tbe`. Every method is safe to call from any thread.

    `columns` is {column: a value for each row}, a list of {column: value}, an Arrow table, or a pandas or Polars
    frame. `context` is {column: value} for what all rows share; such a feature is pooled once.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        definition: Definition,
        threads: int | None = None,
        lock: SequenceLock | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        tables, inputs = list(tables), definition.inputs
        self.definition, self.manifest = definition, manifest
        self.encoder = Encoder(inputs, {table.name: table.rows for table in tables}, definition.vocabularies)
        self.id_rules = IdRules(inputs, {table.name: table.rows for table in tables}, definition.vocabularies)
        self._padding = Padding(inputs.features.values())
        features = [Feature(name, own.table, own.pooling) for name, own in inputs.features.items()]
        self._tbe = TBE(tables, features, threads, _lock=lock)
        self._all_features = tuple(range(len(features)))
        self._segments = self._tbe.plan.side_by_side(range(len(features)))
        dims = {feature.name: self._tbe.tables[feature.table].dim for feature in features}
        self._head = (
            compile_head(definition.head, HeadInputs(len(inputs.dense_columns), dims)) if definition.head else None
        )

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        storage: Mapping[str, SSD] | None = None,
        threads: int | None = None,
        verify: bool = False,
    ) -> "Model":
        """Map a snapshot copy-on-write: no table is read until it is used, and updates stay in this process.

        With `verify`, the files are instead checked against their checksums and copied into memory. The tables
        named in `storage` stay on disk, behind a cache.
        """
        store = open_store(Path(path), read_manifest(Path(path)), StoreOptions(storage or {}))
        return cls.open(store, store.read_verified if verify else map_file, threads)

    @classmethod
    def open(
        cls, store: SnapshotStore, load: FileLoader, threads: int | None = None, lock: SequenceLock | None = None
    ) -> "Model":
        """A model over a snapshot's files, in whatever memory `load` puts them."""
        return cls(*load_contents(store, load), threads, lock, store.manifest)

    @classmethod
    def from_tbe(cls, tbe: TBE) -> "Model":
        """A model without a head over the same tables, whose columns are the features' row numbers."""
        features = {}
        for feature in tbe.features:
            if feature.pooling == "none":
                raise ConfigError(f'feature {feature.name!r}: a model\'s pooling is "sum" or "mean"')
            features[feature.name] = FeatureConfig(table=feature.table, pooling=feature.pooling)
        return cls(tbe.tables.values(), Definition(InputConfig(features=features)), tbe.threads)

    @property
    def tbe(self) -> TBE:
        return self._tbe

    @property
    def revision(self) -> int:
        return self._tbe.revision

    @property
    def unknown_values(self) -> int:
        """How many raw values were not in their vocabulary, and took its rule for unknown ones."""
        return self.encoder.unknown_values

    def predict(self, columns: Columns, context: Context | None = None) -> Floats:
        """One score for each row, float32 [batch]."""
        return self.run(self.encode(columns, context, [SCORE]), [SCORE]).outputs[SCORE]

    def lookup(self, columns: Columns, context: Context | None = None) -> dict[str, Floats]:
        """{feature: float32 [batch, dim]} for the features whose columns are given."""
        return self.run(self.encode(columns, context), embeddings=True).embeddings

    def encode(
        self, columns: Columns, context: Context | None = None, outputs: Sequence[str] = (), keep_faults: bool = False
    ) -> Batch:
        """Raw values as the batch that `outputs` need; without any, as the features whose columns are given.

        With `keep_faults`, bad rows are listed in the batch instead of raised.
        """
        if outputs and self._head is None:
            raise InvalidInput("this model has no head, so it gives no scores; use lookup for its embeddings")
        return (self.encoder.for_scores if outputs else self.encoder.for_lookup)(columns, context, keep_faults)

    def run(self, batch: Batch, outputs: Sequence[str] = (), embeddings: bool = False, check: bool = True) -> Result:
        """The one read: the `outputs`, and the batch's `embeddings` if asked, all from one revision.

        Without `check`, a result that overflowed is returned as it is.
        """
        pooled, revision = self._pool(batch)
        result = Result({}, self._by_feature(batch, pooled) if embeddings else {}, revision)
        if embeddings and check:
            _finite(pooled, "pooled embedding")
        if outputs and self._head:
            scores = self._head(batch.dense, pooled, self._tbe.threads)
            result.outputs[SCORE] = _finite(scores, "score") if check else scores
        return result

    def rows_for(self, feature: str, raw_values: Column) -> Ints:
        """The row numbers, for `update`, of a feature's raw ids."""
        return self.encoder.rows_for(feature, raw_values)

    def update(self, updates: Updates | Change) -> int:
        """As `TBE.update`."""
        return self._tbe.update(updates)

    def save(self, path: str | os.PathLike[str], *, producers: Mapping[str, int | str] | None = None) -> None:
        """Write one revision as a new snapshot, sharded as this one is. Lookups go on meanwhile, and updates wait.

        `producers` records the last sequence of each producer's updates that these weights include. That of
        "stream" may be text with the entry's token, as `Client.last_published` gives it.
        """
        sources = [TableSource(t.codec, t.stored_rows, t.blocks(), t.pruning) for t in self._tbe.tables.values()]
        layout = self.manifest.sharding if self.manifest else None
        shards = (layout, shard_tensors(self._tbe.tables, layout)) if layout else None
        with self._tbe.plan.lock.without_writers():
            write_snapshot(Path(path), sources, self.definition, producers, shards=shards)

    def warm(self) -> None:
        """Compile all that requests and updates will need."""
        self.encoder.warm()
        self._padding.warm()
        warm_updates(list(self._tbe.tables.values()))
        if self._head:
            self._head.warm(self._tbe.threads)

    def _pool(self, batch: Batch) -> tuple[Floats, int]:
        """The batch's features side by side, [size, their total dim], and the revision that all of it is from."""
        if not self._padding:
            return self._pool_bags(batch)
        try:
            return self._pool_bags(self._padding.removed_from(batch))
        except BadId:
            self._pool_bags(batch)  # raises too, with the id's position in the caller's own bags
            raise

    def _pool_bags(self, batch: Batch) -> tuple[Floats, int]:
        plan, everything = self._tbe.plan, batch.features == self._all_features
        segments = self._segments if everything else plan.side_by_side(list(batch.features))
        dims = plan.dims if everything else plan.dims[list(batch.features)]
        out = plan.new_output(batch.size, self._tbe.total_dim if everything else int(dims.sum()))
        if batch.bags is None:
            return out, plan.run(segments, batch.size, batch.ids, batch.offsets, batch.weights, out)
        if len(batch.bags) != len(dims) or not set(batch.bags.tolist()) <= {min(1, batch.size), batch.size}:
            raise InvalidInput(f"each feature needs {batch.size} bags, or 1 that all samples share")
        segments = segments.copy()
        segments[:, BAGS] = batch.bags
        revision = plan.run(segments, BAGS_PER_SEGMENT, batch.ids, batch.offsets, batch.weights, out)
        for stop, dim, bags in zip(dims.cumsum().tolist(), dims.tolist(), batch.bags.tolist(), strict=True):
            if bags < batch.size:
                out[1:, stop - dim : stop] = out[0, stop - dim : stop]
        return out, revision

    def _by_feature(self, batch: Batch, pooled: Floats) -> dict[str, Floats]:
        plan, arrays, start = self._tbe.plan, {}, 0
        for feature in batch.features:
            stop = start + plan.tables[feature].dim
            arrays[plan.features[feature].name], start = np.ascontiguousarray(pooled[:, start:stop]), stop
        return arrays

    def __repr__(self) -> str:
        return f"Model({self._tbe!r}, head={self.definition.head.kind if self.definition.head else None})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled rules hold addresses, so a copy is built afresh.
        return Model, (list(self._tbe.tables.values()), self.definition, self._tbe.threads)


def _finite(results: Floats, what: str) -> Floats:
    """Finite inputs and weights can still overflow float32 on the way."""
    if not np.isfinite(results).all():
        raise BadValue(f"row {np.argwhere(~np.isfinite(results))[0, 0]}: the {what} overflows float32")
    return results
