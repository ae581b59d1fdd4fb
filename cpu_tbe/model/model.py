"""A model: raw columns in, outputs or embeddings out. Every way of reading one is `encode`, then `run`."""

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.backends.base import SnapshotStore
from cpu_tbe.backends.choose import StoreOptions, open_store
from cpu_tbe.backends.sharding.files import shard_tensors
from cpu_tbe.backends.ssd import SSD
from cpu_tbe.embedding.change import Change, HeadUpdate, Updates
from cpu_tbe.embedding.feature import Feature
from cpu_tbe.embedding.keys import IdLists
from cpu_tbe.embedding.scan import warm_scan
from cpu_tbe.embedding.search import Found, Metric, Search
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.table import Table
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.embedding.updates import warm_updates
from cpu_tbe.errors import ConfigError, InvalidInput, unknown
from cpu_tbe.graph.definition import Input
from cpu_tbe.graph.network import RequestKind
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.inputs.columns import Column, Columns, Context, check_queries
from cpu_tbe.inputs.encoder import Encoder, Needs
from cpu_tbe.inputs.padding import Padding
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.description import Description, describe
from cpu_tbe.model.embeddings import Embeddings
from cpu_tbe.model.executor import Executor, Result
from cpu_tbe.model.files import TableSource, load_contents, write_snapshot
from cpu_tbe.model.head_versions import HeadVersions
from cpu_tbe.model.heads import imported
from cpu_tbe.model.heads.base import SCORE
from cpu_tbe.model.id_rules import IdRules
from cpu_tbe.model.item_tower import ItemTower
from cpu_tbe.model.item_vectors import ItemVectors, check_output, non_items
from cpu_tbe.model.keyed_tables import check_feature, link_tables
from cpu_tbe.model.requests import Requests, given_to_head, kind_of
from cpu_tbe.snapshot.config import FeatureConfig, InputConfig
from cpu_tbe.snapshot.folder import FileLoader, map_file, map_verified
from cpu_tbe.snapshot.manifest import Manifest, fits_in_memory, read_manifest
from cpu_tbe.system.arrays import Array, Floats, Ints
from cpu_tbe.system.memory import Allocator, allocate_zeros

__all__ = ["SCORE", "Model", "Result"]

# Rough costs of a lookup, only to tell a short call from a long one.
_NANOSECONDS_PER_ID, _NANOSECONDS_PER_VALUE = 20, 0.1


class Model:
    """Tables, input transforms and an optional dense head. Make one with `load` or `from_tbe`.

    Methods take `columns` as {column: a value for each row}, a list of {column: value}, an Arrow table, or a pandas or
    Polars frame. `context` is {column: value} for what all rows share, and whatever depends only on it is computed
    once.

    A bad id raises `BadId`, a bad number `BadValue`, and an unknown column or output `UnknownName`. All are kinds of
    `InvalidInput`, and name the cause. Every method is safe to call from any thread.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        definition: Definition,
        threads: int | None = None,
        lock: SequenceLock | None = None,
        manifest: Manifest | None = None,
        allocator: Allocator = allocate_zeros,
    ) -> None:
        tables, inputs, head = list(tables), definition.inputs, definition.head
        self.definition, self.manifest = definition, manifest
        rows = {table.name: table.rows for table in tables}
        key_maps = {table.name: table.key_map for table in tables if table.key_map}
        self.encoder = Encoder(inputs, rows, definition.vocabularies, key_maps)
        for name, key_map in self.encoder.key_maps.items():
            check_feature(name, inputs.features[name], key_map)
        self.id_rules = IdRules(inputs, rows, definition.vocabularies)
        features = [
            Feature(name, config.table, config.pooling if config.is_bag else "sum")
            for name, config in inputs.features.items()
            if config.table
        ]
        pooled = {feature.name: number for number, feature in enumerate(features)}
        self._is_imported = definition.is_imported
        if not self._is_imported and (
            plain := [name for name, config in inputs.features.items() if name not in pooled or not config.is_bag]
        ):
            raise ConfigError(f'features.{plain[0]} needs a table, and a pooling of "sum" or "mean"')
        if self._is_imported:  # its graph reads single rows of any table
            features += [Feature(f"rows of table {number}", name) for number, name in enumerate(rows)]
        copied = head.parsed(imported.Imported).copied if head and self._is_imported else ()
        for table in tables:
            table.has_copy |= table.name in copied
            table.non_items = table.non_items or non_items(table, inputs, definition.vocabularies)
        dims = {table.name: table.dim for table in tables}
        self.head_versions = HeadVersions(head, *given_to_head(definition, dims), allocator) if head else None
        self._requests = Requests(definition, self.head_versions.network if self.head_versions else None)
        self._tbe = tbe = TBE(tables, features, threads, _lock=lock, _head=self.head_versions)
        if self.head_versions and key_maps and self._is_imported:
            link_tables(self.head_versions.network.trace, inputs, tbe.tables)
        self._embeddings = Embeddings(inputs.features, pooled, tbe.plan, self._is_imported)
        bags = {input.feature for input in self.graph_inputs if input.kind == "pooled"}
        padding = Padding((c if name in bags else None for name, c in inputs.features.items()), self._is_imported)
        self._executor = Executor(self.encoder, self._embeddings, tbe.plan, tbe.threads, self.head_versions, padding)
        self._nanoseconds_per_id = _NANOSECONDS_PER_ID + int(tbe.plan.dims.max()) * _NANOSECONDS_PER_VALUE
        self.vectors = ItemVectors(definition.vectors, inputs, tbe, self.head_versions)
        self._towers: dict[str, ItemTower] = {}

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        storage: Mapping[str, SSD] | None = None,
        threads: int | None = None,
        verify: bool = True,
    ) -> "Model":
        """Check the snapshot at `path` and copy it into memory. Raises `SnapshotError` if it is missing or damaged.

        A snapshot that needs over half of the free memory is mapped instead. With `verify=False` it is mapped
        unchecked, so no table is read until it is used. A mapped file must not be overwritten. The tables named in
        `storage` stay on disk, behind a cache. `threads` is the most that one call may use, by default every core.
        """
        store = open_store(Path(path), read_manifest(Path(path)), StoreOptions(storage or {}))
        checked = store.read_verified if storage or fits_in_memory(store.manifest) else map_verified
        return cls.open(store, checked if verify else map_file, threads)

    @classmethod
    def open(
        cls, store: SnapshotStore, load: FileLoader, threads: int | None = None, lock: SequenceLock | None = None
    ) -> "Model":
        """A model over a snapshot's files, in whatever memory `load` puts them."""
        return cls(*load_contents(store, load), threads, lock, store.manifest, store.allocator)

    @classmethod
    def from_tbe(cls, tbe: TBE) -> "Model":
        """A model without a head over the same tables, whose columns are the features' row numbers or keys."""
        features = {}
        for feature in tbe.features:
            if feature.pooling == "none":
                raise ConfigError(f'feature {feature.name!r}: a model\'s pooling is "sum" or "mean"')
            features[feature.name] = config = FeatureConfig(table=feature.table, pooling=feature.pooling)
            if key_map := tbe.tables[feature.table].key_map:
                fallback = "error" if key_map.settings.fallback is None else key_map.settings.fallback
                features[feature.name] = msgspec.structs.replace(config, ids="key", unknown=fallback)
        return cls(tbe.tables.values(), Definition(InputConfig(features=features)), tbe.threads)

    @property
    def tbe(self) -> TBE:
        return self._tbe

    @property
    def revision(self) -> int:
        return self._tbe.revision

    @property
    def unknown_values(self) -> int:
        """How many raw values were outside their vocabulary or their table's keys, and took the rule for those."""
        return self.encoder.unknown_values

    @property
    def outputs(self) -> dict[str, int]:
        """Each output's name, and how many values it has for one row."""
        return dict(self.head_versions.network.widths) if self.head_versions else {}

    @property
    def output_types(self) -> dict[str, np.dtype[np.generic]]:
        """Each output's NumPy type: float32, float64, int64 or bool."""
        return dict(self.head_versions.network.dtypes) if self.head_versions else {}

    @property
    def default_outputs(self) -> tuple[str, ...]:
        """What a server or a job gives unless it is told: all of an imported model's, or else the score."""
        return self._requests.default_outputs

    @property
    def graph_inputs(self) -> list[Input]:
        """What the head's graph takes from each sample, with its type and shape."""
        return self.head_versions.network.graph.inputs if self.head_versions else []

    def describe(self) -> Description:
        """Describe the columns and their rules, the outputs' shapes, the head's engine and any item vectors."""
        network = self.head_versions.current().network if self.head_versions else None
        described = describe(self.definition, network, self._tbe.tables.values())
        return msgspec.structs.replace(described, vectors=self.vectors.describe())

    def wide_layers(self) -> list[str]:
        """The head's layers that could gain from integers, by their weights' names."""
        return self._requests.network.wide_layers()

    def predict(self, columns: Columns, context: Context | None = None) -> Array:
        """Compute the first output for each row, as [batch], or as [batch, k] if it has several values."""
        outputs = self._requests.first_output
        return self._executor.run(self.encode(columns, context, outputs), outputs).outputs[outputs[0]]

    def predict_all(
        self, columns: Columns, context: Context | None = None, outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Compute {output: array} for all outputs, or only for `outputs`, which need only the columns that they use."""
        names = tuple(
            self._requests.network.widths
            if outputs is None
            else dict.fromkeys([outputs] if isinstance(outputs, str) else outputs)
        )
        if not names:
            raise InvalidInput("outputs is empty; leave it out to get them all")
        return self.run(self.encode(columns, context, names), names).outputs

    def lookup(self, columns: Columns, context: Context | None = None) -> dict[str, Floats]:
        """{feature: float32 [batch, dim]} for the features whose columns are given."""
        return self.run(self.encode(columns, context), embeddings=True).embeddings

    def search(
        self,
        table: str,
        columns: Columns | None = None,
        context: Context | None = None,
        *,
        output: str | None = None,
        vectors: ArrayLike | None = None,
        k: int = 100,
        metric: Metric = "dot",
        exclude: IdLists | None = None,
        allow: IdLists | None = None,
    ) -> Found:
        """As `TBE.search`, for `vectors`, or for the `output` of each row of `columns`, from the same revision."""
        check_queries(columns, context, output, vectors)
        if columns is None:
            assert vectors is not None
            return self._tbe.search(table, vectors, k, metric, exclude, allow)
        if table not in (tables := self._tbe.tables):
            raise unknown("table", table, tables)
        output = check_output(self._requests.network.widths, self.output_types, output, table, tables[table].dim)
        batch = self.encode(columns, context, (output,))
        return self.run_search(Search(tables[table], batch.size, k, metric, exclude, allow), (batch, output))[0]

    def run_search(self, search: Search, queries: Floats | tuple[Batch, str]) -> tuple[Found, Result]:
        """`queries` are checked vectors, or a batch and the output that makes them. Updates wait meanwhile."""
        threads, lock = self._tbe.threads, self._tbe.plan.lock
        search.warm(threads)
        if not isinstance(queries, tuple):
            with lock.without_writers():
                return search.run(queries, threads), Result({}, {}, self.revision)
        batch, output = queries
        self.prepare(batch, (output,))  # now, so that no writer waits for that
        with lock.without_writers():
            result = self.run(batch, (output,))
            vectors = result.outputs[output].reshape(batch.size, self._requests.network.widths[output])
            return search.run(search.checked(vectors), threads), result

    def add_items(
        self, table: str, keys: Collection[int | str], columns: Columns, context: Context | None = None
    ) -> int:
        """Compute items' vectors from their raw columns, and insert or overwrite them. Returns the new revision."""
        tower = self.item_tower(self.vectors.output_of(table))
        batch = tower.encode(columns, context)

        def compute() -> Updates:
            vectors, faults, _ = tower.compute(batch)
            if faults:
                raise faults[0].error()
            return {table: {"keys": keys, "rows": vectors}}

        return self._tbe.update_with(compute)

    def item_tower(self, output: str) -> ItemTower:
        if output not in self._towers:
            self.needs([output])  # refuses a name that the model lacks
            head = self.head_versions
            assert head
            self._towers[output] = ItemTower(output, self.encoder, self._requests, self._executor, self._tbe, head)
        return self._towers[output]

    def encode(
        self,
        columns: Columns,
        context: Context | None = None,
        outputs: Sequence[str] = (),
        keep_faults: bool = False,
        embeddings: bool = False,
    ) -> Batch:
        """Raw values as the batch that `outputs` need. Without any, or with `embeddings`, it has every feature given.

        With `keep_faults`, bad rows are listed in the batch instead of raised.
        """
        if not outputs:
            return self.encoder.encode(columns, context, None, keep_faults)
        needs = self._requests.needs(outputs)
        batch = self.encoder.encode(
            columns, context, needs._replace(and_given=True) if embeddings else needs, keep_faults
        )
        if batch.size == 1 and not self._is_imported:  # a built-in head gives the same bits either way
            batch.shared = ()
        return batch

    def needs(self, outputs: Sequence[str]) -> Needs:
        """The features and the dense columns that a batch must have for these outputs."""
        return self._requests.needs(outputs)

    def run(
        self,
        batch: Batch,
        outputs: Sequence[str] = (),
        embeddings: bool = False,
        check: bool = True,
        keep_faults: bool = False,
    ) -> Result:
        """The one read: the `outputs`, and the batch's `embeddings` if asked, all from one revision.

        Without `check`, a result that overflowed is returned as it is. With `keep_faults`, a row that is refused for
        its keys, its lengths or one of the model's own checks is listed in the result instead of raised.
        """
        return self._executor.run(batch, tuple(outputs), embeddings, check, keep_faults)

    def nanoseconds(self, batch: Batch, outputs: Sequence[str] = (), as_if_ready: bool = False) -> float:
        """Roughly how long `run` will take: infinite if it must compile first, unless it is asked `as_if_ready`."""
        lookups = len(batch.ids) * self._nanoseconds_per_id + batch.size * self._tbe.total_dim * _NANOSECONDS_PER_VALUE
        head = self._executor.nanoseconds(batch, tuple(outputs), as_if_ready) if outputs and batch.size else 0.0
        return lookups + head

    def prepare(self, batch: Batch, outputs: Sequence[str]) -> None:
        """Compile and pack all that `run` would, for a caller that must choose when."""
        if self.nanoseconds(batch, outputs) == math.inf:
            self._executor.prepare(kind_of(batch, tuple(outputs)))

    def rows_for(self, feature: str, raw_values: Column) -> Ints:
        """Find the int64 row numbers of a feature's raw values, for `update`.

        A missing or unknown value raises `InvalidInput`, and so does a keyed table, which is updated by key.
        """
        return self.encoder.rows_for(feature, raw_values)

    def update(
        self, updates: Updates | Change | None = None, *, head: HeadUpdate | None = None, allow_stale: bool = False
    ) -> int:
        """Apply `updates` as `TBE.update` does, in this process only, and return the new revision.

        `head` is {name: array} of new weights for the same revision, with the names and shapes in `head_weights`.
        """
        tables = {} if updates is None else updates
        return self._tbe.update(tables if head is None else Change.of(tables, head), allow_stale=allow_stale)

    @property
    def head_weights(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that an update may replace, by its name in the source."""
        return self.head_versions.source.shapes() if self.head_versions else {}

    @property
    def source_tables(self) -> dict[str, str]:
        """The table that each embedding of the source became. It is empty if the snapshot does not record that."""
        return dict(self.head_versions.source.tables) if self.head_versions else {}

    def _updated_definition(self) -> Definition:
        """`definition` stays as the model started."""
        head = self.head_versions.current().head if self.head_versions else None
        return replace(self.definition, head=head, vectors=self.vectors.records())

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        producers: Mapping[str, int | str] | None = None,
        capacity: Mapping[str, int] | None = None,
    ) -> None:
        """Write the current revision as a new snapshot at `path`, which must not exist. Updates wait meanwhile.

        `producers` is {producer: the last sequence that these weights include}, so that a refresh can replay the later
        ones. For "stream", give `Client.last_published`. `capacity` is {keyed table: a larger number of rows}.
        """
        tables, layout = self._tbe.tables, self.manifest.sharding if self.manifest else None
        with self._tbe.plan.lock.without_writers():
            sources = {name: TableSource.of(table) for name, table in tables.items()}
            for name, rows in (capacity or {}).items():
                if name not in sources:
                    raise unknown("table", name, sources)
                sources[name] = sources[name].with_capacity(rows)
                layout = layout and layout.with_rows(name, rows)
            shards = (layout, shard_tensors(tables, layout)) if layout else None
            write_snapshot(Path(path), list(sources.values()), self._updated_definition(), producers, shards=shards)

    def warm(self) -> None:
        """Compile all that updates and the usual requests will need."""
        self.encoder.warm()
        self._embeddings.warm()
        warm_updates(self._tbe.tables.values())
        indexed = {record.table for record in self.definition.vectors}
        for name, table in self._tbe.tables.items():  # a ranker's tables are seldom searched
            if name in indexed or (table.in_memory and (not self.head_versions or self._query_outputs(table))):
                self.warm_search(name)
        if self.head_versions:
            network = self.head_versions.network
            network.usual = self.warm_for(self.default_outputs)
            network.pack(self.head_versions.current().weights)  # the programs that a refresh has handed on

    def warm_search(self, table: str) -> None:
        """Compile for searches of this table: by either metric, and by any output that can be a query."""
        for cosine in (False, True):
            warm_scan(self._tbe.tables[table].codec, cosine, self._tbe.threads)
        for output in self._query_outputs(self._tbe.tables[table]):
            self.warm_for((output,))

    def _query_outputs(self, table: Table) -> list[str]:
        types = self.output_types
        return [name for name, width in self.outputs.items() if 1 < width == table.dim and types[name].kind == "f"]

    def warm_for(self, outputs: tuple[str, ...], context: Collection[str] = ()) -> RequestKind:
        """Compile for requests that have these columns in `context`."""
        request = self._requests.kind(outputs, context)
        self._executor.prepare(request, for_every_row=True)
        return request

    def __repr__(self) -> str:
        return f"Model({self._tbe!r}, head={self.definition.head.kind if self.definition.head else None})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled rules hold addresses, so a copy is built afresh.
        return Model, (list(self._tbe.tables.values()), self._updated_definition(), self._tbe.threads)
