"""A model, to and from a snapshot folder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from cpu_tbe.backends.base import SnapshotStore
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.stored_keys import MAX_CAPACITY, StoredKeys
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import Error, InvalidInput, SnapshotError
from cpu_tbe.inputs.python_values import PACKING_ERRORS, pack
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.model.id_rules import IdRules
from cpu_tbe.snapshot.folder import MANIFEST, FileLoader, load_tensors, new_folder, tensors_under, write_file
from cpu_tbe.snapshot.key_file import KEYS, key_tensors
from cpu_tbe.snapshot.manifest import FORMAT_VERSION, HeadRecord, Manifest, encode_manifest, table_key
from cpu_tbe.snapshot.position import STREAM, Position
from cpu_tbe.snapshot.shard_layout import ShardLayout
from cpu_tbe.snapshot.table_record import KeysRecord, PruningRecord, QuantizationRecord, TableRecord
from cpu_tbe.snapshot.tensor_file import Tensor, file_chunks
from cpu_tbe.system.arrays import UINT8, Array, Bytes, as_count
from cpu_tbe.system.background import in_background

WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class TableSource:
    """A table to write. Its packed `blocks` may be produced lazily; `quantization` is asked once they all are."""

    codec: RowCodec
    rows: int
    blocks: Iterable[Bytes]
    pruning: Pruning | None = None
    quantization: Callable[[], QuantizationRecord | None] = lambda: None
    keys: StoredKeys | None = None

    @classmethod
    def of(cls, table: Table) -> "TableSource":
        """The caller keeps writers out until it is written."""
        keys = table.key_map.stored() if table.key_map else None
        return cls(table.codec, table.rows_to_save(), table.blocks(), table.pruning, keys=keys)

    def with_capacity(self, rows: int) -> "TableSource":
        name = self.codec.table
        if self.keys is None:
            raise InvalidInput(f"table {name!r} has no keys, and so no capacity")
        rows = as_count(rows, f"table {name!r}: its new capacity", self.keys.settings.capacity, MAX_CAPACITY)
        return replace(self, keys=replace(self.keys, settings=replace(self.keys.settings, capacity=rows)))

    def record(self) -> TableRecord:
        codec, pruning = self.codec, self.pruning
        return TableRecord(
            format=codec.format.name,
            rows=self.keys.settings.capacity if self.keys else self.rows,
            dim=codec.dim,
            method=codec.method,
            pruning=PruningRecord(kind=pruning.kind, rows=pruning.rows) if pruning else None,
            keys=KeysRecord.of(self.keys) if self.keys else None,
            quantization=self.quantization(),
        )


def write_snapshot(
    path: Path,
    tables: Sequence[TableSource],
    definition: Definition,
    producers: Mapping[str, int | str] | None = None,
    approve: Callable[[Path], None] = lambda draft: None,
    shards: tuple[ShardLayout, Mapping[str, Sequence[Tensor]]] | None = None,
) -> None:
    """Stream a snapshot to disk. `approve` sees the finished draft, and stops it from appearing by raising.

    With `shards`, a layout and the contents of its files, the rows are taken from those.
    """
    layout, shard_files = shards or (None, {})
    whole = [] if layout else tables
    tensors = [Tensor(table_key(t.codec.table), UINT8, (t.rows, t.codec.row_bytes), t.blocks) for t in whole]
    tensors += [Tensor.of(f"pruning/{t.codec.table}", t.pruning.entries) for t in tables if t.pruning]
    for feature, vocabulary in definition.vocabularies.items():
        tensors += [Tensor.of(f"vocabulary/{feature}/{name}", array) for name, array in vocabulary.tensors.items()]
    if head := definition.head:
        tensors += [Tensor.of(f"head/{name}", array) for name, array in head.tensors.items()]
    keys = key_tensors({table.codec.table: table.keys for table in tables if table.keys})
    sequences, token = _included(producers or {})
    with new_folder(path) as draft:
        contents = {WEIGHTS: tensors, **({KEYS: keys} if keys else {}), **shard_files}
        files = {name: write_file(draft / name, file_chunks(held)) for name, held in contents.items()}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            tables={table.codec.table: table.record() for table in tables},
            inputs=definition.inputs,
            head=HeadRecord(kind=head.kind, settings=dict(head.settings)) if head else None,
            vectors=definition.vectors,
            producers=sequences,
            stream_token=token,
            sharding=layout,
            files=files,
            digest="",
        )
        write_file(draft / MANIFEST, [encode_manifest(manifest)])
        approve(draft)


def _included(producers: Mapping[str, int | str]) -> tuple[dict[str, int], str]:
    """Each producer's sequence, and the token of the stream's entry."""
    given, token = dict(producers), ""
    try:
        if isinstance(position := given.get(STREAM), str):
            given[STREAM], token = Position.parse(position)
        elif position:
            raise SnapshotError(
                f"entry {position} of the stream needs its token, as in {position}:9f2c41d07ab35e68, or a replica "
                "could not tell the stream from a rebuilt one; `client.last_published` and `push --json` give both"
            )
        return msgspec.msgpack.decode(pack(given), type=dict[str, int]), token
    except (ValueError, msgspec.ValidationError, *PACKING_ERRORS) as error:
        raise SnapshotError(f"producers must map names to whole sequence numbers: {error}") from None


def load_contents(store: SnapshotStore, load: FileLoader) -> tuple[list[Table], Definition]:
    """A snapshot's tables and the rest, in whatever memory `load` puts its files."""
    return read_contents(store, load_tensors(store.folder, store.files, load))


def read_contents(store: SnapshotStore, tensors: Mapping[str, Array]) -> tuple[list[Table], Definition]:
    try:
        return store.open_tables(tensors), replace(_read_definition(store, tensors), vectors=store.manifest.vectors)
    except Error as error:
        raise SnapshotError(f"snapshot {store.folder} is unusable: {error}") from None


def _read_vocabularies(
    manifest: Manifest, tensors: Mapping[str, Array], memory: Callable[[str], Bytes | None] = lambda feature: None
) -> dict[str, Vocabulary]:
    return {
        feature: in_background(Vocabulary, tensors_under(tensors, f"vocabulary/{feature}"), memory(feature))
        for feature, config in manifest.inputs.features.items()
        if config.ids == "vocab"
    }


def read_id_rules(manifest: Manifest, tensors: Mapping[str, Array]) -> IdRules:
    rows = {name: table.pruning.rows if table.pruning else table.rows for name, table in manifest.tables.items()}
    return IdRules(manifest.inputs, rows, _read_vocabularies(manifest, tensors))


def read_head(manifest: Manifest, tensors: Mapping[str, Array]) -> Head | None:
    stored = {key.removeprefix("head/"): np.array(array) for key, array in tensors.items() if key.startswith("head/")}
    return Head(manifest.head.kind, stored, manifest.head.settings) if manifest.head else None


def _read_definition(store: SnapshotStore, tensors: Mapping[str, Array]) -> Definition:
    manifest, head = store.manifest, read_head(store.manifest, tensors)
    return Definition(manifest.inputs, _read_vocabularies(manifest, tensors, store.id_maps.vocabulary_memory), head)
