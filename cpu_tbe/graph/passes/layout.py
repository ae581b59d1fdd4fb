"""A product reads its second operand a vector of columns at a time, so that is transposed where it must be."""

from collections.abc import Sequence

from cpu_tbe.graph.ir.arithmetic import Product, is_layer
from cpu_tbe.graph.ir.sizes import Size, symbols_of
from cpu_tbe.graph.ir.values import Value, make, rewrite
from cpu_tbe.graph.ir.views import Copy, View, arranged, cut, varying_axes, view


def _is_steady(size: Size) -> bool:
    return not any(symbol.kind == "step" or (symbol.source and symbol.source.steps) for symbol in symbols_of(size))


def _with_columns_last(y: Value, column: int) -> Value:
    """What a loop reads in parts is copied once, before the loop."""
    assert isinstance(y.op, View)
    (x,), own = y.args, y.op.axes.index(column)
    reads = y.op.reads(y, y.box)[0]
    box = tuple(each if all(map(_is_steady, each)) else whole for each, whole in zip(reads, x.box, strict=True))
    order = [*(axis for axis in range(len(box)) if axis != own), own]
    dense = arranged(cut(x, box), order)
    places = [(y.op.axes[axis], y.starts[axis] - box[axis][0], y.op.steps[axis]) for axis in order]
    return view(make(Copy(), [dense], dense.shape, x.dtype), y.shape, *zip(*places, strict=True))


def lay_out(roots: Sequence[Value]) -> list[Value]:
    def rule(_: Value, value: Value) -> Value:
        if not isinstance(value.op, Product) or is_layer(value) or not value.shape:
            return value
        (x, y, start), column = value.args, len(value.shape) - 1
        order = [axis for axis in varying_axes(y) if y.shape[axis] != 1]
        if column not in order[:-1] or column in varying_axes(x) or not isinstance(y.op, View):
            return value
        return value.rebuilt([x, _with_columns_last(y, column), start])

    return rewrite(roots, rule)
