"""Roughly how long a plan takes, to tell a short call from a long one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cpu_tbe.graph.ir.arithmetic import Map, Product
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.sizes import Scope, Size, bound, largest, product, substituted, symbols_of, typical
from cpu_tbe.graph.ir.values import Value, in_order, is_fixed

_PICOSECONDS: dict[type, int] = {Product: 25, Map: 300, Lookup: 300}  # for each turn of their loops
_FOREIGN_PICOSECONDS = 20_000_000
PICOSECONDS_PER_PIECE = 1_500_000  # the least of one step that is worth handing to another thread


class Cost(NamedTuple):
    """In picoseconds, by the lengths. The large steps are those that threads can divide."""

    shared: Size
    row: Size
    shared_in_large_steps: Size
    row_in_large_steps: Size

    def nanoseconds(self, lengths: Mapping[str, int]) -> list[int]:
        numbers = {symbol: lengths[symbol.name] for size in self for symbol in symbols_of(size)}
        return [largest(substituted(size, numbers)) // 1000 for size in self]


def picoseconds(op: type, loops: Sequence[Size]) -> int:
    """Of one step for one row, at usual lengths."""
    return _PICOSECONDS[op] * typical(loops)


def cost_of(roots: Sequence[Value]) -> Cost:
    totals: list[Counter[Size]] = [Counter() for _ in Cost._fields]
    for value in in_order(roots, is_fixed):
        of_row, op = value.scope is Scope.ROW, type(value.op)
        if op is Foreign:
            totals[of_row][1] += _FOREIGN_PICOSECONDS
        elif not is_fixed(value) and op in _PICOSECONDS:
            turns = product(map(bound, (*value.loops, *(step.high + 1 for step in value.steps))))
            is_large = op is not Lookup and picoseconds(op, value.loops) >= 2 * PICOSECONDS_PER_PIECE
            for total in totals[of_row::2][: 1 + is_large]:
                total[turns] += _PICOSECONDS[op]
    return Cost(*(sum(turns * each for turns, each in total.items()) for total in totals))
