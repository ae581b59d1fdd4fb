"""NumPy, pandas, Polars and Arrow columns as Arrow arrays of a few plain types. Clients use this without Numba."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.inputs.cells import (
    BOOLEAN,
    FLOAT,
    FLOAT_PRECISION,
    INTEGER,
    TAG_BITS,
    TAG_MASK,
    TEXT,
    UNSIGNED,
    mark_rounded,
)
from cpu_tbe.system.arrays import Ints

_types = pa.types


def arrow_or_list(name: str, column: Any) -> Any:
    """One contiguous Arrow array; or a list, where no one Arrow type holds the values, as with mixed ones."""
    try:
        return _to_arrow(column)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        if hasattr(column, "isna"):  # pandas, where NaN means null
            return [None if null else value for value, null in zip(column.tolist(), column.isna(), strict=True)]
        for method in ("to_pylist", "to_list", "tolist"):
            if hasattr(column, method):
                return getattr(column, method)()
        raise InvalidInput(f"column {name!r} is not a list or an array of values: {shown(str(error), 200)}") from None


def _to_arrow(column: Any) -> Any:
    """A 2-D NumPy array is a list for each row."""
    if isinstance(column, np.ndarray):
        column = column.astype(column.dtype.newbyteorder("="), copy=False)
        if column.ndim == 2:
            bounds = np.arange(len(column) + 1) * column.shape[1]
            return pa.LargeListArray.from_arrays(bounds, pa.array(column.ravel()))
    elif hasattr(column, "to_arrow"):  # Polars
        if str(getattr(column, "dtype", None)) == "Object":
            raise TypeError("Polars would export the objects' addresses")
        column = column.to_arrow()
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        holds_objects, column = str(getattr(column, "dtype", None)) == "object", pa.array(column)
        if holds_objects and _types.is_decimal(column.type):
            raise TypeError("Arrow would give each decimal the places of the longest, which changes its hash")
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _is_list(kind: Any) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def _readable(name: str, values: Any) -> tuple[Any, int]:
    """The values as 64-bit numbers or as text with offsets, and the head of their cells."""
    kind = values.type
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return values, TEXT
    if _types.is_dictionary(kind):
        return _readable(name, _readable(name, values.dictionary)[0].take(values.indices))
    if kind == pa.uint64():
        return values, UNSIGNED
    if _types.is_integer(kind) or _types.is_boolean(kind) or _types.is_null(kind):
        return values.cast(pa.int64()), BOOLEAN if _types.is_boolean(kind) else INTEGER
    if _types.is_floating(kind):
        return values.cast(pa.float64()), FLOAT | FLOAT_PRECISION[kind.bit_width] << TAG_BITS
    if _types.is_decimal(kind):
        import pyarrow.compute as pc

        # With more than six places, zero is spelled 0E-10, which is no integer.
        return pc.replace_substring_regex(values.cast(pa.large_string()), r"^0E.*", "0"), TEXT
    if _types.is_string_view(kind):
        return values.cast(pa.large_string()), TEXT
    if _types.is_binary_view(kind) or _types.is_fixed_size_binary(kind):
        return values.cast(pa.large_binary()), TEXT
    raise InvalidInput(f"column {name!r} holds {kind}; a model reads numbers, text, and lists of either")


def _flatten(name: str, lists: Any) -> tuple[Any, int, Ints]:
    """A list column's readable items, their head, and each row's count of them. A null list becomes one null item."""
    import pyarrow.compute as pc  # slow to import, and few columns need it

    counts = np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)
    items, head = _readable(name, lists.flatten())
    if not lists.null_count:
        return items, head, counts
    null = np.asarray(lists.is_null())
    counts = counts + null
    stands_in = np.repeat(null, counts)
    return items.take(pa.array(np.cumsum(~stands_in) - 1, mask=stands_in)), head, counts


def items_of(name: str, column: Any) -> tuple[Any, int, Ints | None]:
    """A column's readable items, the head of their cells, and for a list column, each row's count of them."""
    return _flatten(name, column) if _is_list(column.type) else (*_readable(name, column), None)


def as_python(name: str, column: Any) -> list[Any]:
    """Python values that read as the Arrow array does."""
    items, head, counts = items_of(name, column)
    values: list[Any] = (items.cast(pa.bool_()) if head == BOOLEAN else items).to_pylist()
    if head & TAG_MASK == FLOAT and head >> TAG_BITS < FLOAT_PRECISION[64]:
        values = mark_rounded(values, head >> TAG_BITS)
    if counts is None:
        return values
    return [values[start:stop] for start, stop in itertools.pairwise([0, *counts.cumsum().tolist()])]
