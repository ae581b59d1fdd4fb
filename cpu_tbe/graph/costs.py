"""Roughly how long a plan takes, to tell a short call from a long one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cpu_tbe.graph.ir.arithmetic import Map, Product
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.sizes import Scope, Size, bound, largest, product, substituted, symbols_of
from cpu_tbe.graph.ir.values import Value, in_order, is_fixed

_PICOSECONDS: dict[type, int] = {Product: 25, Map: 300, Lookup: 300}  # for each turn of their loops
_FOREIGN_PICOSECONDS = 20_000_000


class Cost(NamedTuple):
    """In picoseconds, by the lengths."""

    shared: Size
    row: Size

    def nanoseconds(self, rows: int, lengths: Mapping[str, int]) -> tuple[float, float]:
        """For the context, and for all the rows."""
        shared, row = self
        if lengths:
            numbers = {symbol: lengths[symbol.name] for symbol in symbols_of(shared) | symbols_of(row)}
            shared, row = largest(substituted(shared, numbers)), largest(substituted(row, numbers))
        return shared / 1000, rows * row / 1000  # type: ignore[operator]


def cost_of(roots: Sequence[Value]) -> Cost:
    totals: Counter[tuple[bool, Size]] = Counter()
    for value in in_order(roots, is_fixed):
        if isinstance(value.op, Foreign):
            totals[value.scope is Scope.ROW, 1] += _FOREIGN_PICOSECONDS
        elif not is_fixed(value) and (each := _PICOSECONDS.get(type(value.op))):
            turns = product(map(bound, (*value.loops, *(step.high + 1 for step in value.steps))))
            totals[value.scope is Scope.ROW, turns] += each
    return Cost(*(sum(n * each for (own, n), each in totals.items() if own == of_row) for of_row in (False, True)))
