"""A model's parts, to and from a snapshot folder. The one place that knows the tensors' names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from cpu_tbe.arrays import UINT8, Array, Bytes
from cpu_tbe.errors import Error, SnapshotError
from cpu_tbe.model.config import InputConfig
from cpu_tbe.model.heads import Head
from cpu_tbe.model.id_rules import IdRules
from cpu_tbe.model.inputs.python_values import PACKING_ERRORS, pack
from cpu_tbe.model.inputs.vocabulary import Vocabulary
from cpu_tbe.model.manifest import (
    FORMAT_VERSION,
    HeadRecord,
    Manifest,
    PruningRecord,
    QuantizationRecord,
    TableRecord,
    encode_manifest,
)
from cpu_tbe.pruning import Pruning
from cpu_tbe.sharding.layout import Layout
from cpu_tbe.sharding.store import ShardedStore
from cpu_tbe.store.row_store import RowStore
from cpu_tbe.store.snapshot import MANIFEST, FileLoader, load_tensors, new_folder, write_file
from cpu_tbe.store.tensor_file import Tensor, file_chunks
from cpu_tbe.stream import PRODUCER, Position
from cpu_tbe.table import RowCodec, Table

WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Parts:
    """Everything in a model but its tables."""

    inputs: InputConfig
    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)  # by feature
    head: Head | None = None


@dataclass(frozen=True)
class TableSource:
    """A table to write. Its packed `blocks` may be produced lazily; `quantization` is asked once they all are."""

    codec: RowCodec
    rows: int
    blocks: Iterable[Bytes]
    pruning: Pruning | None = None
    quantization: Callable[[], QuantizationRecord | None] = lambda: None

    def record(self) -> TableRecord:
        codec, pruning = self.codec, self.pruning
        return TableRecord(
            format=codec.format.name,
            rows=self.rows,
            dim=codec.dim,
            method=codec.method,
            pruning=PruningRecord(kind=pruning.kind, rows=pruning.rows) if pruning else None,
            quantization=self.quantization(),
        )


def table_key(table: str) -> str:
    return f"tables/{table}"


def write_snapshot(
    path: Path,
    tables: Sequence[TableSource],
    parts: Parts,
    producers: Mapping[str, int | str] | None = None,
    approve: Callable[[Path], None] = lambda draft: None,
    shards: tuple[Layout, Mapping[str, Sequence[Tensor]]] | None = None,
) -> None:
    """Stream a snapshot to disk. `approve` sees the finished draft, and stops it from appearing by raising.

    With `shards`, a layout and the contents of its files, the rows are taken from those.
    """
    layout, shard_files = shards or (None, {})
    whole = [] if layout else tables
    tensors = [Tensor(table_key(t.codec.table), UINT8, (t.rows, t.codec.row_bytes), t.blocks) for t in whole]
    tensors += [Tensor.of(f"pruning/{t.codec.table}", t.pruning.entries) for t in tables if t.pruning]
    for feature, vocabulary in parts.vocabularies.items():
        tensors += [Tensor.of(f"vocabulary/{feature}/{name}", array) for name, array in vocabulary.tensors.items()]
    if head := parts.head:
        tensors += [Tensor.of(f"head/{name}", array) for name, array in head.tensors.items()]
    sequences, token = _included(producers or {})
    with new_folder(path) as draft:
        contents = {WEIGHTS: tensors, **shard_files}
        files = {name: write_file(draft / name, file_chunks(own)) for name, own in contents.items()}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            tables={table.codec.table: table.record() for table in tables},
            inputs=parts.inputs,
            head=HeadRecord(kind=head.kind, settings=dict(head.settings)) if head else None,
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
        if isinstance(position := given.get(PRODUCER), str):
            given[PRODUCER], token = Position.parse(position)
        return msgspec.msgpack.decode(pack(given), type=dict[str, int]), token
    except (ValueError, msgspec.ValidationError, *PACKING_ERRORS) as error:
        raise SnapshotError(f"producers must map names to whole sequence numbers: {error}") from None


def _tensor(tensors: Mapping[str, Array], key: str, dtype: str, shape: tuple[int | None, ...]) -> Array:
    found = tensors.get(key)
    if found is None:
        raise SnapshotError(f"it lacks tensor {key!r}")
    fits = found.ndim == len(shape) and all(want in (None, has) for want, has in zip(shape, found.shape, strict=True))
    if found.dtype != dtype or not fits:
        raise SnapshotError(f"tensor {key!r} is {found.dtype} {found.shape}, but the manifest implies {dtype} {shape}")
    return found


def load_contents(
    folder: Path, manifest: Manifest, load: FileLoader, store: RowStore | None = None
) -> tuple[list[Table], Parts]:
    """A snapshot's tables and other parts, in whatever memory `load` puts its files."""
    tensors = load_tensors(folder, manifest.files, load)
    try:
        return read_tables(manifest, tensors, store), read_parts(manifest, tensors)
    except Error as error:
        raise SnapshotError(f"snapshot {folder} is unusable: {error}") from None


def read_tables(manifest: Manifest, tensors: Mapping[str, Array], store: RowStore | None = None) -> list[Table]:
    """Tables over the loaded bytes, without a copy, or behind the store if it holds them."""
    if manifest.sharding and not store:
        store = ShardedStore.local(manifest, tensors)
    tables = []
    for name, record in manifest.tables.items():
        codec, pruning = RowCodec(name, record.dim, record.format, record.method), None
        if own := record.pruning:
            dtype, shape = ("int32", (own.rows,)) if own.kind == "array" else ("int64", (None, 2))
            pruning = Pruning.from_entries(_tensor(tensors, f"pruning/{name}", dtype, shape), own.rows, own.kind)
        if not manifest.sharding:  # else each shard checks its own
            _tensor(tensors, table_key(name), "uint8", (record.rows, codec.row_bytes))
        if store and store.holds(name):
            tables.append(Table._in_store(codec, record.rows, pruning, store))
        else:
            tables.append(Table(codec, tensors[table_key(name)], pruning))
    return tables


def _read_vocabularies(manifest: Manifest, tensors: Mapping[str, Array]) -> dict[str, Vocabulary]:
    vocabularies = {}
    for feature, config in manifest.inputs.features.items():
        if config.ids == "vocab":
            keys = {name: f"vocabulary/{feature}/{name}" for name in ("values", "text", "ends")}
            vocabularies[feature] = Vocabulary({name: tensors[key] for name, key in keys.items() if key in tensors})
    return vocabularies


def read_id_rules(manifest: Manifest, tensors: Mapping[str, Array]) -> IdRules:
    rows = {name: table.pruning.rows if table.pruning else table.rows for name, table in manifest.tables.items()}
    return IdRules(manifest.inputs, rows, _read_vocabularies(manifest, tensors))


def read_parts(manifest: Manifest, tensors: Mapping[str, Array]) -> Parts:
    head = None
    if manifest.head:
        own = {key.removeprefix("head/"): np.array(array) for key, array in tensors.items() if key.startswith("head/")}
        head = Head(manifest.head.kind, own, manifest.head.settings)
    return Parts(manifest.inputs, _read_vocabularies(manifest, tensors), head)
