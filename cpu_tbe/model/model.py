"""A model: raw columns in, embeddings or scores out. The library, the server and the file scorer all come here."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cpu_tbe.arrays import Floats, Ints
from cpu_tbe.errors import BadId, BadValue, ConfigError, InvalidInput
from cpu_tbe.feature import Feature
from cpu_tbe.kernels.driver import BAGS, OWN_BAGS
from cpu_tbe.model.batch import Batch
from cpu_tbe.model.config import FeatureConfig, InputConfig
from cpu_tbe.model.heads import HeadInputs, compile_head
from cpu_tbe.model.id_rules import IdRules
from cpu_tbe.model.inputs.padding import Padding
from cpu_tbe.model.inputs.transforms import Transforms
from cpu_tbe.model.manifest import Manifest, read_manifest
from cpu_tbe.model.storage import Parts, TableSource, load_contents, write_snapshot
from cpu_tbe.sharding.files import shard_tensors
from cpu_tbe.store.row_store import RowStore
from cpu_tbe.store.sequence_lock import SequenceLock
from cpu_tbe.store.snapshot import FileLoader, map_file, read_verified
from cpu_tbe.table import Table
from cpu_tbe.tbe import TBE
from cpu_tbe.updates import warm_updates

if TYPE_CHECKING:
    from cpu_tbe.ssd import SSD


class Model:
    """Get one from `load` or `from_tbe`. Every method is safe to call from any thread.

    `columns` is {column: a value for each row}, a list of {column: value}, an Arrow table, or a pandas or Polars
    frame. `context` is {column: value} for what all rows share; such a feature is pooled once.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        parts: Parts,
        threads: int | None = None,
        lock: SequenceLock | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        tables, inputs = list(tables), parts.inputs
        self._parts, self._manifest = parts, manifest
        self._transforms = Transforms(inputs, {table.name: table.rows for table in tables}, parts.vocabularies)
        self.id_rules = IdRules(inputs, {table.name: table.rows for table in tables}, parts.vocabularies)
        self._padding = Padding(inputs.features.values())
        features = [Feature(name, own.table, own.pooling) for name, own in inputs.features.items()]
        self._tbe = TBE(tables, features, threads, _lock=lock)
        self._all_features = tuple(range(len(features)))
        dims = {feature.name: self._tbe.tables[feature.table].dim for feature in features}
        self._head = compile_head(parts.head, HeadInputs(len(inputs.dense_columns), dims)) if parts.head else None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        storage: "Mapping[str, SSD] | None" = None,
        threads: int | None = None,
        verify: bool = False,
    ) -> "Model":
        """Map a snapshot copy-on-write: no table is read until it is used, and updates stay in this process.

        With `verify`, the files are instead checked against their checksums and copied into memory. The tables
        named in `storage` stay on disk, behind a cache.
        """
        if not storage:
            return open_model(Path(path), read_verified if verify else map_file, threads)
        from cpu_tbe.ssd.store import SsdStore

        manifest = read_manifest(Path(path))
        store = SsdStore.open(Path(path), manifest, storage)
        return open_model(Path(path), store.read_verified if verify else map_file, threads, None, manifest, store)

    @classmethod
    def from_tbe(cls, tbe: TBE) -> "Model":
        """A model without a head over the same tables, whose columns are the features' row numbers."""
        features = {}
        for feature in tbe.features:
            if feature.pooling == "none":
                raise ConfigError(f'feature {feature.name!r}: a model\'s pooling is "sum" or "mean"')
            features[feature.name] = FeatureConfig(table=feature.table, pooling=feature.pooling)
        return cls(tbe.tables.values(), Parts(InputConfig(features=features)), tbe.threads)

    @property
    def tbe(self) -> TBE:
        return self._tbe

    @property
    def revision(self) -> int:
        return self._tbe.revision

    @property
    def unknown_values(self) -> int:
        """How many raw values were not in their vocabulary, and took its rule for unknown ones."""
        return self._transforms.unknown_values

    def predict(self, columns: Any, context: Mapping[str, Any] | None = None) -> Floats:
        """One score for each row, float32 [batch]."""
        self._require_head()
        batch = self._transforms.for_scores(columns, context)
        return finite(self._score(batch, self._pool(batch)[0]), "score")

    def lookup(self, columns: Any, context: Mapping[str, Any] | None = None) -> dict[str, Floats]:
        """{feature: float32 [batch, dim]} for the features whose columns are given."""
        batch = self._transforms.for_lookup(columns, context)
        return self._by_feature(batch, finite(self._pool(batch)[0], "pooled embedding"))

    def rows_for(self, feature: str, raw_values: Any) -> Ints:
        """The row numbers, for `update`, of a feature's raw ids."""
        return self._transforms.rows_for(feature, raw_values)

    def update(self, updates: Mapping[str, tuple[Any, Any]]) -> int:
        """As `TBE.update`."""
        return self._tbe.update(updates)

    def save(self, path: str | os.PathLike[str], *, producers: Mapping[str, int | str] | None = None) -> None:
        """Write one revision as a new snapshot, sharded as this one is. Lookups go on meanwhile, and updates wait.

        `producers` records the last sequence of each producer's updates that these weights include. That of
        "stream" may be text with the entry's token, as `Client.last_published` gives it.
        """
        sources = [TableSource(t._codec, t.stored_rows, t._blocks(), t.pruning) for t in self._tbe.tables.values()]
        layout = self._manifest.sharding if self._manifest else None
        shards = (layout, shard_tensors(self._tbe.tables, layout)) if layout else None
        with self._tbe._plan.lock.without_writers():
            write_snapshot(Path(path), sources, self._parts, producers, shards=shards)

    def _warm(self) -> None:
        """Compile all that requests and updates will need."""
        self._transforms.warm()
        self._padding.warm()
        warm_updates(list(self._tbe.tables.values()))
        if self._head:
            self._head.warm(self._tbe.threads)

    def _require_head(self) -> None:
        if self._head is None:
            raise InvalidInput("this model has no head, so it gives no scores; use lookup for its embeddings")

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
        plan, everything = self._tbe._plan, batch.features == self._all_features
        segments = self._tbe._segments if everything else plan.side_by_side(list(batch.features))
        dims = plan.dims if everything else plan.dims[list(batch.features)]
        out = plan.new_output(batch.size, self._tbe.total_dim if everything else int(dims.sum()))
        if batch.bags is None:
            return out, plan.run(segments, batch.size, batch.ids, batch.offsets, batch.weights, out)
        if len(batch.bags) != len(dims) or not set(batch.bags.tolist()) <= {min(1, batch.size), batch.size}:
            raise InvalidInput(f"each feature needs {batch.size} bags, or 1 that all samples share")
        segments = segments.copy()
        segments[:, BAGS] = batch.bags
        revision = plan.run(segments, OWN_BAGS, batch.ids, batch.offsets, batch.weights, out)
        for stop, dim, bags in zip(dims.cumsum().tolist(), dims.tolist(), batch.bags.tolist(), strict=True):
            if bags < batch.size:
                out[1:, stop - dim : stop] = out[0, stop - dim : stop]
        return out, revision

    def _score(self, batch: Batch, pooled: Floats) -> Floats:
        """The head's output; not finite where the arithmetic overflowed."""
        self._require_head()
        assert self._head is not None
        return self._head(batch.dense, pooled, self._tbe.threads)

    def _by_feature(self, batch: Batch, pooled: Floats) -> dict[str, Floats]:
        plan, arrays, start = self._tbe._plan, {}, 0
        for feature in batch.features:
            stop = start + plan.tables[feature].dim
            arrays[plan.features[feature].name], start = np.ascontiguousarray(pooled[:, start:stop]), stop
        return arrays

    def __repr__(self) -> str:
        return f"Model({self._tbe!r}, head={self._parts.head.kind if self._parts.head else None})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled rules hold addresses, so a copy is built afresh.
        return Model, (list(self._tbe.tables.values()), self._parts, self._tbe.threads)


def finite(results: Floats, what: str) -> Floats:
    """Finite inputs and weights can still overflow float32 on the way."""
    if not np.isfinite(results).all():
        raise BadValue(f"row {np.argwhere(~np.isfinite(results))[0, 0]}: the {what} overflows float32")
    return results


def open_model(
    folder: Path,
    load: FileLoader,
    threads: int | None = None,
    lock: SequenceLock | None = None,
    manifest: Manifest | None = None,
    store: RowStore | None = None,
) -> Model:
    """A model over a snapshot's files, in whatever memory `load` puts them."""
    manifest = manifest or read_manifest(folder)
    tables, parts = load_contents(folder, manifest, load, store)
    return Model(tables, parts, threads, lock, manifest)
