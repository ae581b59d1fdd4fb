"""Deltas: an update as a safetensors file. docs/formats.md gives the format. Clients use this without Numba."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec
import numpy as np

from cpu_tbe.embedding.change import Change, TableChange, Updates
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.snapshot.tensor_file import Header, Tensor, file_chunks, read_header
from cpu_tbe.system.arrays import FLOAT32, INT64, UINT8, Array, Bytes, as_array, as_integers, from_bfloat16

FORMAT_VERSION = 2
Delta = bytes | bytearray | memoryview  # a file's contents
_INTEGERS = ("I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8")
_TYPES = {"ids": _INTEGERS, "rows": ("F32", "F16", "BF16", "F64"), "packed": ("U8",)}
_TYPES |= {"keys": _INTEGERS, "keys_text": ("U8",), "keys_ends": _INTEGERS}
_TYPES |= {"delete": _INTEGERS, "delete_text": ("U8",), "delete_ends": _INTEGERS}
_TYPES["head"] = _TYPES["rows"]  # after the name of a weight, not of a table
_SUFFIXES = {"values": "", "text": "_text", "ends": "_ends"}  # of the tensors of a list of keys


def key_parts(change: TableChange) -> dict[str, Array]:
    """The tensors of its keys and its deletions, by the last part of their names. The log uses them too."""
    lists = {name: keys for name, keys in (("keys", change.keys), ("delete", change.deleted)) if keys is not None}
    return {name + _SUFFIXES[part]: array for name, keys in lists.items() for part, array in keys.tensors.items()}


def keys_from_parts(parts: Mapping[str, Array], name: str, where: str) -> Keys | None:
    """The inverse, for "keys" or "delete"."""
    what = f"{where}: {name}"
    found = {part: parts[name + end] for part, end in _SUFFIXES.items() if name + end in parts}
    if found.keys() == {"values"} and found["values"].dtype == np.uint64:
        return Keys.of(found["values"], what)
    for part in found.keys() - {"text"}:
        found[part] = as_integers(found[part], what).astype(INT64, copy=False)
    return Keys.from_tensors(found, what) if found else None


def naming_tensors(table: str, change: TableChange) -> list[Tensor]:
    """All of a table's tensors but its rows."""
    ids = {"ids": change.ids} if len(change.ids) or not change.is_by_key else {}
    return [Tensor.of(f"{table}/{part}", array) for part, array in (ids | key_parts(change)).items()]


def delta_chunks(tensors: Sequence[Tensor], change: Change) -> Iterator[bytes | memoryview]:
    """A file of these tensors, with all that `change` says besides its ids, keys and rows."""
    tensors = [*tensors, *(Tensor.of(f"{name}/head", values) for name, values in change.head.items())]
    metadata = {"format_version": str(change.format_version), "base": change.base, "result": change.result}
    metadata["allow_stale"] = "true" * change.allow_stale
    metadata["stale_vectors"] = None if change.stale is None else msgspec.json.encode(change.stale).decode()
    metadata |= {f"{table}/format": rows.format for table, rows in change.tables.items()}
    metadata |= {f"{table}/id_rule": rows.id_rule for table, rows in change.tables.items()}
    return file_chunks(tensors, {key: value for key, value in metadata.items() if value})


def encode_delta(updates: Updates | Change) -> bytes:
    change, tensors = Change.of(updates), []
    for name, rows in change.tables.items():
        part = "packed" if rows.rows.dtype == UINT8 else "rows"
        tensors += [*naming_tensors(name, rows), Tensor.of(f"{name}/{part}", rows.wire_rows(name))]
    return b"".join(delta_chunks(tensors, change))


def read_delta(file: Bytes) -> Change:
    """Views into a whole file's bytes. Whether they fit a model is for the update to check."""
    try:
        return _parse(file, read_header(file))
    except InvalidInput as error:
        raise InvalidInput(f"cannot read the delta: {error}") from None


def _parse(file: Bytes, header: Header) -> Change:
    metadata = header.metadata
    if (version := metadata.get("format_version", "1")) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InvalidInput(f"it has format version {shown(version)}, and this cpu-tbe reads up to {FORMAT_VERSION}")
    found: dict[str, dict[str, Array]] = {}
    for key, entry in header.entries.items():
        table, _, part = key.rpartition("/")
        if not table or part not in _TYPES:
            raise InvalidInput(f"tensor {shown(key)} is not named <table>/ids, or with {', '.join([*_TYPES][1:])}")
        if entry.dtype not in _TYPES[part]:
            raise InvalidInput(f"tensor {shown(key)} is {entry.dtype}; it must be one of {', '.join(_TYPES[part])}")
        array = header.tensor(file, key)
        found.setdefault(table, {})[part] = from_bfloat16(array) if entry.dtype == "BF16" else array
    head = {name: parts.pop("head") for name, parts in found.items() if "head" in parts}
    tables = {table: _table_change(table, parts, metadata) for table, parts in found.items() if parts}
    base, stale = metadata.get("base"), metadata.get("stale_vectors")
    try:  # only under a base is it known what the model becomes
        stale_after = msgspec.json.decode(stale, type=tuple[str, ...]) if base and stale else None
    except msgspec.DecodeError:
        raise InvalidInput(f"stale_vectors must be a JSON list of tables, not {shown(stale)}") from None
    change = Change(tables, base, metadata.get("result"), stale=stale_after)
    return Change.of(change, head, metadata.get("allow_stale") == "true")


def _table_change(table: str, parts: Mapping[str, Array], metadata: Mapping[str, str]) -> TableChange:
    where, given = f"table {shown(table)}", [parts[part] for part in ("rows", "packed") if part in parts]
    keys, deleted = (keys_from_parts(parts, name, where) for name in ("keys", "delete"))
    names_rows = "ids" in parts or keys is not None
    if len(given) > 1 or (not given if names_rows else deleted is None):
        raise InvalidInput(f"{where} needs ids or keys, and either rows or packed; it has {', '.join(parts)}")
    return TableChange(
        as_integers(parts.get("ids", ()), f"{where}: ids"),
        as_array(given[0], f"{where}: rows", 2) if given else np.empty((0, 0), FLOAT32),
        metadata.get(f"{table}/format") if "packed" in parts else None,
        id_rule=metadata.get(f"{table}/id_rule"),
        keys=keys and keys.checked(f"{where}: keys"),
        deleted=deleted and deleted.checked(f"{where}: delete"),
    )
