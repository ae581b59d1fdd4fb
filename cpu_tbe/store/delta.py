"""Deltas: an update as a safetensors file. docs/live-updates.md gives the format. Clients use this without Numba."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpu_tbe.arrays import FLOAT32, UINT8, Array, Bytes, as_array, as_floats, as_integers, from_bfloat16
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.store.tensor_file import Header, Tensor, file_chunks, read_header

FORMAT_VERSION = 1
_TYPES = {
    "ids": ("I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8"),
    "rows": ("F32", "F16", "BF16", "F64"),
    "packed": ("U8",),
}


@dataclass(frozen=True)
class Delta:
    tables: Mapping[str, tuple[Array, Array]]  # ids, and rows that are packed if they are uint8
    formats: Mapping[str, str] = field(default_factory=dict)  # of packed rows, where the file says
    base: str | None = None  # the digest of the snapshot that it applies to
    result: str | None = None  # and of the one that it then equals
    id_rules: Mapping[str, str] = field(default_factory=dict)  # that its row numbers were made under, where known

    @classmethod
    def of(cls, updates: Mapping[str, tuple[Any, Any]]) -> "Delta":
        """From {table: (ids, rows)}, as `TBE.update` takes it."""
        if not isinstance(updates, Mapping):
            raise InvalidInput(f"an update maps table names to (ids, rows); got {type(updates).__name__}")
        tables = {}
        for name, change in updates.items():
            if not isinstance(name, str) or not isinstance(change, tuple | list) or len(change) != 2:
                raise InvalidInput(f"table {shown(name)}: an update maps a table's name to a pair, (ids, rows)")
            ids, rows = change
            empty = isinstance(rows, list | tuple) and not rows
            rows = np.empty((0, 0), FLOAT32) if empty else as_array(rows, f"table {shown(name)}: rows", 2)
            tables[name] = as_integers(ids, f"table {shown(name)}: ids"), rows
        return cls(tables)


def wire_rows(table: str, rows: Array) -> Array:
    """Contiguous, and either packed or float32."""
    return np.ascontiguousarray(rows) if rows.dtype == UINT8 else as_floats(rows, f"table {shown(table)}: rows", 2)


def delta_chunks(
    tensors: Sequence[Tensor],
    formats: Mapping[str, str],
    id_rules: Mapping[str, str],
    base: str | None = None,
    result: str | None = None,
) -> Iterator[bytes | memoryview]:
    metadata = {"format_version": str(FORMAT_VERSION), "base": base, "result": result}
    metadata |= {f"{table}/format": format for table, format in formats.items()}
    metadata |= {f"{table}/id_rule": rule for table, rule in id_rules.items()}
    return file_chunks(tensors, {key: value for key, value in metadata.items() if value})


def encode_delta(updates: Mapping[str, tuple[Any, Any]], id_rules: Mapping[str, str] | None = None) -> bytes:
    """{table: (ids, rows)} as the body of a binary update. uint8 rows are taken as packed, all others as values."""
    tensors = []
    for name, (ids, rows) in Delta.of(updates).tables.items():
        part = "packed" if rows.dtype == UINT8 else "rows"
        tensors += [Tensor.of(f"{name}/ids", ids), Tensor.of(f"{name}/{part}", wire_rows(name, rows))]
    return b"".join(
        delta_chunks(tensors, {}, {name: rule for name, rule in (id_rules or {}).items() if name in updates})
    )


def read_delta(file: Bytes) -> Delta:
    """Views into a whole file's bytes. Whether they fit a model is for the update to check."""
    try:
        return _parse(file, read_header(file))
    except InvalidInput as error:
        raise InvalidInput(f"cannot read the delta: {error}") from None


def _parse(file: Bytes, header: Header) -> Delta:
    metadata = header.metadata
    if (version := metadata.get("format_version", "1")) != str(FORMAT_VERSION):
        raise InvalidInput(f"it has format version {shown(version)}, and this cpu-tbe reads {FORMAT_VERSION}")
    found: dict[str, dict[str, Array]] = {}
    for key, entry in header.entries.items():
        table, _, part = key.rpartition("/")
        if not table or part not in _TYPES:
            raise InvalidInput(f"tensor {shown(key)} is not named <table>/ids, <table>/rows or <table>/packed")
        if entry.dtype not in _TYPES[part]:
            raise InvalidInput(f"tensor {shown(key)} is {entry.dtype}; it must be one of {', '.join(_TYPES[part])}")
        array = header.tensor(file, key)
        if entry.dtype == "BF16":
            array = from_bfloat16(array)
        found.setdefault(table, {})[part] = array
    tables = {}
    for table, parts in found.items():
        if "ids" not in parts or len(parts) != 2:
            raise InvalidInput(f"table {shown(table)} needs ids, and either rows or packed; it has {', '.join(parts)}")
        tables[table] = parts["ids"], parts["rows" if "rows" in parts else "packed"]
    formats = {t: metadata[f"{t}/format"] for t in found if "packed" in found[t] and f"{t}/format" in metadata}
    id_rules = {table: metadata[f"{table}/id_rule"] for table in found if f"{table}/id_rule" in metadata}
    return Delta(Delta.of(tables).tables, formats, metadata.get("base"), metadata.get("result"), id_rules)
