"""A stream's schema, as the descriptors that `batches` reads by."""

import struct
from itertools import islice
from typing import NamedTuple

import numpy as np

from cpu_tbe.errors import InvalidInput, unknown
from cpu_tbe.system.arrays import Ints
from cpu_tbe_server.errors import TooLarge, Unsupported
from cpu_tbe_server.protocols.v1.arrow import batches as b
from cpu_tbe_server.protocols.v1.arrow.flatbuffers import Table

MAX_METADATA_ENTRIES = 64  # of one field
_LONGEST_NAME = 1 << 16
_INT, _FLOAT, _LIST, _FIXED_SIZE_LIST, _LARGE_LIST = 2, 3, 12, 16, 21
# Null, Binary, Utf8, Bool, LargeBinary, LargeUtf8, BinaryView and Utf8View: each one's kind, and an offset's bytes.
_OTHER_TYPES = {
    1: (b.NULLS, 0),
    4: (b.BYTES, 4),
    5: (b.UTF8, 4),
    6: (b.BITS, 0),
    19: (b.BYTES, 8),
    20: (b.UTF8, 8),
    23: (b.BYTES, b.VIEW_BYTES),
    24: (b.UTF8, b.VIEW_BYTES),
}


class Schema(NamedTuple):
    names: tuple[str, ...]
    columns: Ints  # a descriptor for each
    dictionaries: dict[int, Ints]  # by id, the descriptor of its values, as a batch of one column
    readers: dict[int, list[int]]  # by id, the columns that read it


def read_schema(header: bytes, known: frozenset[str]) -> Schema:
    """Each column's name must be `known`, which bounds the work too."""
    schema = Table(memoryview(header)).table(2)
    if schema is None or schema.number(0, "<h"):
        raise struct.error("it has no schema, or is big-endian")
    columns: dict[str, list[int]] = {}
    dictionaries: dict[int, Ints] = {}
    readers: dict[int, list[int]] = {}
    for number, field in enumerate(schema.tables(1)):
        name = bytes(field.view(0)[:_LONGEST_NAME]).decode(errors="replace")
        if name not in known:
            raise unknown("column", name, sorted(known))
        if name in columns:
            raise InvalidInput(f"two columns are named {name!r}")
        lists, field = _lists_of(name, field)
        values = _values_of(name, field)
        if encoding := field.table(4):
            id, indices, of_values = encoding.number(0, "<q"), encoding.table(1), np.array([[*values, b.NO_LISTS, 0]])
            if (dictionaries.setdefault(id, of_values) != of_values).any():
                raise struct.error("a dictionary has two types")
            readers.setdefault(id, []).append(number)
            values = _integers(indices) if indices else (b.SIGNED, 4)
        columns[name] = [*values, *lists]
    if not columns:
        raise InvalidInput("the Arrow stream has no column")
    return Schema(tuple(columns), np.array([*columns.values()], np.int64), dictionaries, readers)


def _unsupported(name: str) -> Unsupported:
    return Unsupported(
        f"column {name!r} has an Arrow type that is not taken; send numbers, booleans, text or bytes, dictionaries of "
        "them, or flat lists of either"
    )


def _refuse_extensions(name: str, field: Table) -> None:
    """An extension's stored values need not be what it means by them."""
    for number, entry in enumerate(field.tables(6)):
        if number == MAX_METADATA_ENTRIES:
            raise TooLarge(f"column {name!r} has over {MAX_METADATA_ENTRIES} entries of metadata")
        if bytes(entry.view(0)[:64]) == b"ARROW:extension:name":
            raise _unsupported(name)


def _lists_of(name: str, field: Table) -> tuple[tuple[int, int], Table]:
    """Its descriptor's LISTS and LIST_SIZE, and the field of its values."""
    kind, details = field.number(2, "B"), field.table(3)
    if kind not in (_LIST, _FIXED_SIZE_LIST, _LARGE_LIST):
        return (b.NO_LISTS, 0), field
    _refuse_extensions(name, field)
    children, size = list(islice(field.tables(5), 2)), 8 if kind == _LARGE_LIST else 4
    if len(children) != 1 or field.table(4):
        raise _unsupported(name)
    if kind != _FIXED_SIZE_LIST:
        return (b.BY_OFFSETS, size), children[0]
    if not details or (size := details.number(0, "<i")) < 0:
        raise struct.error("a list has no size")
    return (b.FIXED_SIZE, size), children[0]


def _integers(details: Table) -> tuple[int, int]:
    if (bits := details.number(0, "<i")) not in (8, 16, 32, 64):
        raise struct.error(f"an integer has {bits} bits")
    return b.SIGNED if details.number(1, "B") else b.UNSIGNED, bits // 8


def _values_of(name: str, field: Table) -> tuple[int, int]:
    """Its descriptor's KIND and WIDTH."""
    _refuse_extensions(name, field)
    kind, details = field.number(2, "B"), field.table(3)
    if not len(field.view(5, 4)):
        if kind == _INT and details:
            return _integers(details)
        if kind == _FLOAT and details and 0 <= (precision := details.number(0, "<h")) <= 2:
            return b.FLOATS, 2 << precision
        if kind in _OTHER_TYPES:
            return _OTHER_TYPES[kind]
    raise _unsupported(name)
