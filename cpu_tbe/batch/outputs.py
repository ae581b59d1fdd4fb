"""Which outputs and embeddings to emit, what they need, and the names of their columns."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from cpu_tbe.batch.for_users import Users
from cpu_tbe.batch.recommending import TopK, result_fields
from cpu_tbe.errors import InvalidInput, check_name, shown, unknown
from cpu_tbe.inputs.encoder import Needs
from cpu_tbe.model.heads import imported
from cpu_tbe.model.item_vectors import check_output
from cpu_tbe.model.model import SCORE, Model
from cpu_tbe.snapshot.config import InputConfig
from cpu_tbe.snapshot.root import Snapshot
from cpu_tbe.system.arrays import FLOAT32, Array

_EMITS = ("scores", "embeddings", "both")
_CHUNK_BYTES = 16 << 20  # of one chunk's values
_CELL_BYTES = 24  # that a sequence takes for each step, on the way to its ids
_RESULT_BYTES = 64  # of a search, with the columns kept beside it
_ROWS_PER_CHUNK = (16, 16384)  # least and most
_USERS_PER_CHUNK = 512
_log = logging.getLogger("cpu_tbe.batch")


class HeadColumn(NamedTuple):
    name: str
    width: int
    dtype: np.dtype[Any] = FLOAT32


@dataclass(frozen=True)
class Outputs:
    config: InputConfig  # what must be read for them
    head: dict[str, HeadColumn]  # by the model's name for the output
    dims: dict[str, int]  # of the features whose embeddings are emitted
    rows_per_chunk: int
    search: TopK | None = None  # by the one output, which is then not emitted
    results: tuple[pa.Field, ...] = ()  # of that search
    users: Users | None = None  # a recommender, which then does the search

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        emit: str | None,
        features: Sequence[str] = (),
        score_name: str = SCORE,
        outputs: Sequence[str] | Mapping[str, str] = (),
    ) -> "Outputs":
        """`outputs` are the model's names, each of which a mapping, or OUTPUT=COLUMN, gives another for its column."""
        manifest, config = snapshot.manifest, snapshot.manifest.inputs
        usual = (
            "both"
            if outputs and features
            else "scores"
            if outputs or (manifest.head and not features)
            else "embeddings"
        )
        if (emit := emit or usual) not in _EMITS:
            raise unknown("output", emit, _EMITS)
        if emit != "embeddings" and not manifest.head:
            raise InvalidInput("this model has no head, so it gives no scores; emit its embeddings")
        if emit == "scores" and features:
            raise InvalidInput("features choose among embeddings, so emit embeddings or both")
        if emit == "embeddings" and outputs:
            raise InvalidInput("the model's outputs are its scores, so emit scores or both")
        dims = {name: manifest.tables[f.table].dim for name, f in config.features.items() if f.table}
        for name in features:
            if name not in dims:
                raise unknown("feature", name, dims)
        chosen = {} if emit == "scores" else {name: dims[name] for name in features or dims}
        head, needs = ({}, Needs(())) if emit == "embeddings" else _head_columns(snapshot, score_name, outputs)
        config = _only(config, needs, chosen)
        size = sum(column.dtype.itemsize * column.width for column in head.values() if column.width > 1)
        for name, feature in config.features.items():
            size += 4 * dims.get(name, 0) + (0 if feature.is_bag else _CELL_BYTES * (feature.length or 1))
        return cls(config, head, chosen, min(max(_CHUNK_BYTES // max(size, 1), _ROWS_PER_CHUNK[0]), _ROWS_PER_CHUNK[1]))

    @classmethod
    def to_search(cls, snapshot: Snapshot, search: TopK, score_name: str, outputs: Sequence[str]) -> "Outputs":
        results, model = search.fields(snapshot.manifest, score_name), _unread(snapshot)
        widths, made = model.outputs, model.describe().vectors.get(search.table)
        if len(outputs) != 1:
            vectors = [name for name, width in widths.items() if width > 1]
            raise InvalidInput(f"--search needs one --model-output to make the queries, out of {shown(vectors)}")
        output = check_output(
            widths, model.output_types, outputs[0], search.table, snapshot.manifest.tables[search.table].dim
        )
        if made and made.stale:
            _log.warning("The vectors of table %r are stale; `cpu-tbe index` makes them afresh.", search.table)
        plain = cls.of(snapshot, None, outputs={output: output})
        rows = max(min(plain.rows_per_chunk, _CHUNK_BYTES // (_RESULT_BYTES * search.k)), _ROWS_PER_CHUNK[0])
        return replace(plain, rows_per_chunk=rows, search=search, results=tuple(results))

    @classmethod
    def for_users(cls, users: Users, score_name: str) -> "Outputs":
        results = tuple(result_fields(users.items.keys.type, score_name))
        return cls(users.inputs, {}, {}, _USERS_PER_CHUNK, users.top, results, users)

    @property
    def fields(self) -> list[pa.Field]:
        if self.search:
            return list(self.results)
        head = [
            pa.field(name, pa.from_numpy_dtype(dtype) if width == 1 else pa.list_(pa.from_numpy_dtype(dtype), width))
            for name, width, dtype in self.head.values()
        ]
        return head + [pa.field(f"{name}_embedding", pa.list_(pa.float32(), dim)) for name, dim in self.dims.items()]

    @property
    def vectors(self) -> frozenset[str]:
        return frozenset(field.name for field in self.fields if field.type.num_fields)

    @property
    def scores(self) -> list[str]:
        """The outputs that are one float for a row, which labels can measure."""
        return [] if self.search else [name for name, x in self.head.items() if x.width == 1 and x.dtype.kind == "f"]


def split_pair(text: str, names: Sequence[str]) -> tuple[str, str | None]:
    """OUTPUT or OUTPUT=COLUMN, where either may hold a = of its own."""
    if text in names:
        return text, None
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, text[len(name) + 1 :]
    raise unknown("output", text.partition("=")[0], names)


def _unread(snapshot: Snapshot) -> Model:
    """To learn its outputs without reading its tables. The model that scores is checked."""
    return Model.load(snapshot.folder, threads=1, verify=False)


def _head_columns(
    snapshot: Snapshot, score_name: str, outputs: Sequence[str] | Mapping[str, str]
) -> tuple[dict[str, HeadColumn], Needs]:
    config, head = snapshot.manifest.inputs, snapshot.manifest.head
    if not outputs and head and head.kind != imported.KIND:  # which the manifest alone can say
        everything = Needs(tuple(range(len(config.features))), tuple(range(len(config.dense_columns))))
        return {SCORE: HeadColumn(score_name, 1)}, everything
    model = _unread(snapshot)
    widths, listed = model.outputs, [outputs] if isinstance(outputs, str) else outputs or model.default_outputs
    pairs = list(listed.items()) if isinstance(listed, Mapping) else [split_pair(text, list(widths)) for text in listed]
    needs, columns = model.needs([name for name, _ in pairs]), {}
    renamed = SCORE if len(pairs) > 1 else pairs[0][0]
    if score_name != SCORE and (renamed, None) not in pairs:
        raise InvalidInput(f"there is no one score to name {shown(score_name)}; name each output as OUTPUT=COLUMN")
    for name, column in pairs:
        if name in columns:
            raise InvalidInput(f"output {name!r} is asked for twice")
        usual = score_name if name == renamed and score_name != SCORE else name
        columns[name] = HeadColumn(
            usual if column is None else check_name("column", column), widths[name], model.output_types[name]
        )
    return columns, needs


def _only(config: InputConfig, needs: Needs, embedded: Mapping[str, int]) -> InputConfig:
    """A file need not have the columns that no output depends on."""
    listed = enumerate(config.features.items())
    features = {name: feature for number, (name, feature) in listed if number in needs.features or name in embedded}
    dense = config.dense if needs.dense else None
    if dense:
        lists = {key: value for key, value in msgspec.structs.asdict(dense).items() if isinstance(value, list)}
        dense = msgspec.structs.replace(dense, **{key: [value[n] for n in needs.dense] for key, value in lists.items()})
    return msgspec.structs.replace(config, features=features, dense=dense)


def as_arrow(values: Array) -> pa.Array:
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values.reshape(-1)
    flat = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, pa.py_buffer(data)])
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
