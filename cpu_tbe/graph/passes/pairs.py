"""Of all pairs' dot products, a DLRM picks those on one side of the diagonal. Most of the others are not computed."""

from collections.abc import Sequence

import numpy as np

from cpu_tbe.graph.ir.arithmetic import TAKE, Product, function_of, is_layer, take
from cpu_tbe.graph.ir.leaves import Constant
from cpu_tbe.graph.ir.values import Value, rewrite
from cpu_tbe.graph.ir.views import Reshape, array_of, concat, constant, cut, merged, under, view

_ROWS_IN_A_BAND = 6  # fewer would skip more, but in smaller tiles


def _band(pairs: Value, rows: tuple[int, int], columns: tuple[int, int]) -> Value:
    box = rows, columns, pairs.loop_box[-1]
    parts = [cut(arg, read) for arg, read in zip(pairs.args, pairs.op.reads(pairs, box), strict=True)]
    return merged(pairs.op.within(pairs, box, parts), 0)


def _in_bands(_: Value, value: Value) -> Value:
    if function_of(value) != TAKE or len(value.shape) != 1 or value.symbols:
        return value
    flat, index = under(value.args[0]), value.args[1]
    if not isinstance(flat.op, Reshape) or len(flat.shape) != 1 or not isinstance(under(index).op, Constant):
        return value
    pairs = flat.args[0]
    is_whole = value.args[0] is view(flat, (*value.shape, *flat.shape), (1,))
    if not is_whole or not isinstance(pairs.op, Product) or is_layer(pairs) or pairs.symbols:
        return value
    rows, columns = np.divmod(array_of(index), np.int64(pairs.shape[1]))  # type: ignore[arg-type]
    numbers, places, bands, size = (rows - rows.min()) // _ROWS_IN_A_BAND, np.empty_like(rows), [], 0
    for mine in (numbers == number for number in np.unique(numbers)):
        (top, bottom), (left, right) = ((int(x[mine].min()), int(x[mine].max()) + 1) for x in (rows, columns))
        places[mine] = size + (rows[mine] - top) * (right - left) + columns[mine] - left
        bands.append(_band(pairs, (top, bottom), (left, right)))
        size += (bottom - top) * (right - left)
    return take(view(concat(bands, 0), (*value.shape, size), (1,)), constant(places))


def skip_unpicked_pairs(roots: Sequence[Value]) -> list[Value]:
    return rewrite(roots, _in_bands)
