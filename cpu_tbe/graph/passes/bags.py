"""Rows that are only added up are added as they are fetched."""

from collections.abc import Sequence
from dataclasses import replace

from cpu_tbe.graph.ir.arithmetic import Map
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.values import Value, make, readers, rewrite
from cpu_tbe.graph.ir.views import arranged, is_whole, under, varying_axes


def sum_rows_as_fetched(roots: Sequence[Value]) -> list[Value]:
    read_by = readers(roots)

    def rule(old: Value, value: Value) -> Value:
        if not old.op == value.op == Map(0, "add"):
            return value
        rows, order = under(x := value.args[0]), varying_axes(x)
        is_alone = len(read_by[old.args[0]]) == len(read_by[under(old.args[0])]) == 1
        if not isinstance(rows.op, Lookup) or rows.op.sums or not is_alone or rows is x or not is_whole(x):
            return value
        if len(order) < len(x.shape) or order[-1] != len(x.shape) - 2:
            return value
        ids = arranged(rows.args[0], [order.index(axis) for axis in (*range(order[-1]), len(value.shape))])
        return make(replace(rows.op, sums=True), [ids], value.shape, value.dtype)

    return rewrite(roots, rule)
