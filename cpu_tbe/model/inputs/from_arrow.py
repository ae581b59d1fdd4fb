"""Cells from Arrow arrays, and so from NumPy, pandas and Polars columns. Text is pointed to, never copied."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pyarrow as pa

from cpu_tbe.arrays import Ints
from cpu_tbe.codegen.intrinsics import load_int64, load_uint8
from cpu_tbe.codegen.jit import native, writable
from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.kernels.resolve import load_integer
from cpu_tbe.model.inputs.cells import BOOLEAN, FLOAT, INTEGER, NULL, TAG_BITS, TEXT, UNSIGNED, Cells

_types = pa.types
_PRECISION = {16: 11, 32: 24, 64: 53}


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
        column = pa.array(column)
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
        return values.cast(pa.float64()), FLOAT | _PRECISION[kind.bit_width] << TAG_BITS
    if _types.is_decimal(kind):
        import pyarrow.compute as pc

        # With more than six places, zero is spelled 0E-10, which is no integer.
        return pc.replace_substring_regex(values.cast(pa.large_string()), r"^0E.*", "0"), TEXT
    if _types.is_string_view(kind):
        return values.cast(pa.large_string()), TEXT
    if _types.is_binary_view(kind) or _types.is_fixed_size_binary(kind):
        return values.cast(pa.large_binary()), TEXT
    raise InvalidInput(f"column {name!r} holds {kind}; a model reads numbers, text, and lists of either")


@native(writable("int64", 2), *[numba.int64] * 6)
def fill(cells: Ints, head: int, first: int, validity: int, values: int, width: int, text: int) -> None:
    """`values` is the address of 64-bit numbers, or of `width`-byte offsets into `text`."""
    for cell in range(len(cells)):
        at = first + cell
        if validity and not load_uint8(validity + (at >> 3)) >> (at & 7) & 1:
            cells[cell, 0], cells[cell, 1] = NULL, 0
        elif head == TEXT:
            start = load_integer(values, width, at)
            cells[cell, 0], cells[cell, 1] = (
                TEXT | load_integer(values, width, at + 1) - start << TAG_BITS,
                text + start,
            )
        else:
            cells[cell, 0], cells[cell, 1] = head, load_int64(values + 8 * at)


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


def cells_from_arrow(columns: Sequence[Any], names: Sequence[str]) -> Cells:
    """The slots of equally long arrays, one column after another."""
    rows = len(columns[0])
    bounds, readable, total = np.empty(len(columns) * rows + 1, np.int64), [], 0
    steps = np.arange(1, rows + 1)
    bounds[0] = 0
    for number, (name, column) in enumerate(zip(names, columns, strict=True)):
        values, head, counts = _flatten(name, column) if _is_list(column.type) else (*_readable(name, column), None)
        np.add(steps if counts is None else counts.cumsum(), total, out=bounds[number * rows + 1 :][:rows])
        readable.append((values, head))
        total += len(values)
    cells, start = np.empty((total, 2), np.int64), 0
    for values, head in readable:
        validity, data, text, *_ = [buffer.address if buffer else 0 for buffer in (*values.buffers(), None)]
        width = 4 if values.type in (pa.string(), pa.binary()) else 8
        fill(cells[start : start + len(values)], head, values.offset, validity, data, width, text)
        start += len(values)
    return Cells(cells, bounds, readable)
