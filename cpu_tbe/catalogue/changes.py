"""A change to a catalogue: the one record that updates, the log and the stream all carry. Needs no Numba.

It is an Arrow table with a row for each item, whose bytes docs/formats.md gives.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cpu_tbe.catalogue.types import CAST_ERRORS, TEXT, fitted, from_python
from cpu_tbe.embedding.keys import SPACES, Keys, KeyType, listed
from cpu_tbe.errors import BadId, InvalidInput, check_name, shown
from cpu_tbe.system.arrays import Array, Bytes

MAX_COLUMNS = 4096
_DELETE, _GIVEN, _VECTOR = "$delete", "$given:", "$vector"
_MISSING: Any = object()


@dataclass(frozen=True)
class ItemChange:
    """Applied whole or not at all. An item is added if its key is new, and keeps the columns that it is not given."""

    keys: Keys
    columns: Mapping[str, pa.Array]  # without the key's
    given: Mapping[str, Array] = field(default_factory=dict)  # which items have a column, where not all do
    deleted: Keys = field(default_factory=lambda: Keys.none("int64"))
    replaces: bool = False  # the whole catalogue, and its columns
    file: str = ""  # the digest of the file that it came from
    vectors: Bytes | None = None  # packed; only a server's own log has them

    @classmethod
    def of(cls, key: str, items: Any = None, delete: Any = None) -> "ItemChange":
        """`items` are a list of {column: value}, a mapping of columns, or a data frame."""
        deleted = Keys.of([] if delete is None else list(delete) if isinstance(delete, Set) else delete, "delete")
        if items is None or isinstance(items, list | tuple):
            return cls(*_from_records(key, items or ()), deleted)
        try:
            keys, columns = _split(key, _as_table(items))
        except InvalidInput:
            raise
        except CAST_ERRORS as error:
            raise InvalidInput(f"items must be a list of objects or a table of columns: {error}") from None
        return cls(keys, {name: fitted(name, values) for name, values in columns.items()}, {}, deleted)

    def to_bytes(self, key: str) -> memoryview:
        """An Arrow IPC stream. The rows that are deleted come last."""
        columns = dict(self.columns) | {_GIVEN + name: pa.array(mask) for name, mask in self.given.items()}
        if self.vectors is not None:
            buffers = [None, pa.py_buffer(np.ascontiguousarray(self.vectors).reshape(-1))]
            columns[_VECTOR] = pa.Array.from_buffers(pa.binary(self.vectors.shape[1]), len(self.keys), buffers)
        keys, count = keys_as_arrow(self.keys), len(self.deleted)
        if count:
            key_type: KeyType = "text" if "text" in (self.keys.type, self.deleted.type) else "int64"
            keys = keys_as_arrow(Keys.joined([some.as_type(key_type, key) for some in (self.keys, self.deleted)]))
            columns = {name: pa.concat_arrays([x, pa.nulls(count, x.type)]) for name, x in columns.items()}
            columns[_DELETE] = pa.array(np.arange(len(keys)) >= len(self.keys))
        metadata = {"cpu_tbe.replace": "true" * self.replaces, "cpu_tbe.file": self.file}
        batch, sink = pa.record_batch({key: keys} | columns, metadata=metadata), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return memoryview(sink.getvalue()).cast("B")

    @classmethod
    def from_bytes(cls, key: str, content: Any) -> "ItemChange":
        try:
            table = pa.ipc.open_stream(pa.py_buffer(content)).read_all()
            table.validate(full=True)
            own = {name: table[name] for name in table.column_names if name.startswith("$")}
            doomed = own.pop(_DELETE).fill_null(False) if _DELETE in own else None
            deleted = Keys.none("int64")
            if doomed is not None and key in table.column_names:
                deleted, table = keys_from_arrow(key, table[key].filter(doomed)), table.filter(pc.invert(doomed))
            vectors = None
            if own.pop(_VECTOR, None) is not None:
                packed = table[_VECTOR].combine_chunks()
                vectors = np.frombuffer(packed.buffers()[1] or b"", np.uint8)[: len(packed) * packed.type.byte_width]
                vectors = vectors.reshape(len(packed), packed.type.byte_width)
            masks = [name for name in own if name.startswith(_GIVEN)]
            given = {name.removeprefix(_GIVEN): np.asarray(table[name].fill_null(False), bool) for name in masks}
        except InvalidInput:
            raise
        except (*CAST_ERRORS, OSError) as error:
            raise InvalidInput(f"the items are not a readable Arrow stream: {shown(str(error), 200)}") from None
        metadata = table.schema.metadata or {}
        columns = table.drop_columns([name for name in (_DELETE, _VECTOR, *masks) if name in table.column_names])
        replaces, file = metadata.get(b"cpu_tbe.replace") == b"true", metadata.get(b"cpu_tbe.file", b"")[:64]
        return cls(*_split(key, columns), given, deleted, replaces, file.decode(errors="replace"), vectors)


def keys_as_arrow(keys: Keys) -> pa.Array:
    if keys.text is None:
        return pa.array(keys.words)
    offsets = np.concatenate([[0], keys.words])
    return pa.Array.from_buffers(TEXT, len(keys), [None, pa.py_buffer(offsets), pa.py_buffer(keys.text)])


def keys_from_arrow(key: str, values: Any) -> Keys:
    what = f"column {key!r}"
    if values.null_count:
        raise BadId(f"{what}: item {pc.index(values.is_null(), True).as_py()} has no key")
    if not len(values):  # unless they are known to be integers, any key must be able to follow
        return Keys.none("int64" if pa.types.is_integer(values.type) else "text")
    if pa.types.is_integer(values.type):
        return Keys.of(values.to_numpy(zero_copy_only=False), what)
    if (values := fitted(key, values)).type != TEXT:
        raise BadId(f"{what} is {values.type}, and a key is an integer or text")
    return Keys(*spans_of(pc.ascii_trim(values, SPACES.decode()))).checked(what)


def spans_of(texts: pa.Array) -> tuple[Array, Bytes]:
    """Where each one ends, and their bytes."""
    _, offsets, content = texts.buffers()
    ends = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return ends[1:] - ends[0], np.frombuffer(content or b"", np.uint8)[ends[0] : ends[-1]]


def check_column_names(names: Sequence[Any]) -> None:
    if len(names) > MAX_COLUMNS:
        raise InvalidInput(f"the items have {len(names):,} columns, and the limit is {MAX_COLUMNS:,}")
    for name in names:
        if check_name("column", name).startswith("$"):
            raise InvalidInput(f"column {shown(name)} starts with $, as only a filter's operators may")
    if len(set(names)) < len(names):
        raise InvalidInput(f"two columns are named {shown(max(names, key=names.count))}")


def _as_table(items: Any) -> pa.Table:
    if hasattr(items, "reset_index") and hasattr(items, "columns"):  # pandas, where a named index is a column too
        named = [name for name in items.index.names if name is not None and name not in items.columns]
        items = items.reset_index(named) if named else items
        check_column_names(list(items.columns))
        items = {name: list(x) if x.dtype == object else pa.array(x) for name, x in items.items()}
    if isinstance(items, Mapping):
        for name, values in items.items():  # Arrow would take a text for its letters, and a mapping for its keys
            if isinstance(values, str | bytes | Mapping | Set) or not hasattr(values, "__len__"):
                raise InvalidInput(f"column {shown(name)} needs a list of values; a single item goes in a list too")
        items = {name: from_python(name, x) if isinstance(x, list | tuple) else x for name, x in items.items()}
    return pa.table(items)


def _split(key: str, table: pa.Table) -> tuple[Keys, dict[str, pa.Array]]:
    check_column_names(table.column_names)
    if key not in table.column_names:
        raise InvalidInput(f"the items lack their key, column {key!r}")
    return keys_from_arrow(key, table[key]), {n: table[n].combine_chunks() for n in table.column_names if n != key}


def _from_records(key: str, items: Sequence[Any]) -> tuple[Keys, dict[str, pa.Array], dict[str, Array]]:
    """Of an item that is named twice, each column's last value wins."""
    merged: dict[Any, Mapping[str, Any]] = {}
    for number, item in enumerate(items):
        if not isinstance(item, dict | Mapping) or not isinstance(name := item.get(key), int | str | np.integer):
            raise InvalidInput(
                f"item {number} must be an object with an integer or a text under {key!r}: {shown(item)}"
            )
        merged[name] = {**merged[name], **item} if name in merged else item
    records = list(merged.values())
    names = list({name: None for shape in dict.fromkeys(map(tuple, records)) for name in shape if name != key})
    check_column_names(names)
    columns, given = {}, {}
    for name in names:
        values = [record.get(name, _MISSING) for record in records]
        if not (has := np.array([value is not _MISSING for value in values])).all():
            values, given[name] = [None if value is _MISSING else value for value in values], has
        columns[name] = from_python(name, values)
    return Keys.of(listed(list(merged), key), f"column {key!r}"), columns, given
