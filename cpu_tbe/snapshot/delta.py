"""Deltas: an update as a safetensors file. docs/formats.md gives the format. Clients use this without Numba."""

from collections.abc import Iterator, Sequence

from cpu_tbe.embedding.change import Change, TableChange, Updates
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.snapshot.tensor_file import Header, Tensor, file_chunks, read_header
from cpu_tbe.system.arrays import UINT8, Array, Bytes, as_array, as_integers, from_bfloat16

FORMAT_VERSION = 1
Delta = bytes | bytearray | memoryview  # a file's contents
_TYPES = {
    "ids": ("I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8"),
    "rows": ("F32", "F16", "BF16", "F64"),
    "packed": ("U8",),
}


def delta_chunks(tensors: Sequence[Tensor], change: Change) -> Iterator[bytes | memoryview]:
    """A file of these tensors, with all that `change` says besides its ids and rows."""
    metadata = {"format_version": str(FORMAT_VERSION), "base": change.base, "result": change.result}
    metadata |= {f"{table}/format": rows.format for table, rows in change.tables.items()}
    metadata |= {f"{table}/id_rule": rows.id_rule for table, rows in change.tables.items()}
    return file_chunks(tensors, {key: value for key, value in metadata.items() if value})


def encode_delta(updates: Updates | Change) -> bytes:
    change, tensors = Change.of(updates), []
    for name, rows in change.tables.items():
        part = "packed" if rows.rows.dtype == UINT8 else "rows"
        tensors += [Tensor.of(f"{name}/ids", rows.ids), Tensor.of(f"{name}/{part}", rows.wire_rows(name))]
    return b"".join(delta_chunks(tensors, change))


def read_delta(file: Bytes) -> Change:
    """Views into a whole file's bytes. Whether they fit a model is for the update to check."""
    try:
        return _parse(file, read_header(file))
    except InvalidInput as error:
        raise InvalidInput(f"cannot read the delta: {error}") from None


def _parse(file: Bytes, header: Header) -> Change:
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
        found.setdefault(table, {})[part] = from_bfloat16(array) if entry.dtype == "BF16" else array
    tables = {}
    for table, parts in found.items():
        if "ids" not in parts or len(parts) != 2:
            raise InvalidInput(f"table {shown(table)} needs ids, and either rows or packed; it has {', '.join(parts)}")
        packed, where = "packed" in parts, f"table {shown(table)}"
        ids = as_integers(parts["ids"], f"{where}: ids")
        rows = as_array(parts["packed" if packed else "rows"], f"{where}: rows", 2)
        format = metadata.get(f"{table}/format") if packed else None
        tables[table] = TableChange(ids, rows, format, id_rule=metadata.get(f"{table}/id_rule"))
    return Change(tables, metadata.get("base"), metadata.get("result"))
