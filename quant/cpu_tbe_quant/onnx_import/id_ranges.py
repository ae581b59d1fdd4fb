"""Which rows each value of an input can name, from the arithmetic between it and the lookups."""

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, cast

from cpu_tbe.graph.ir.elements import follow, is_fact, members, sets_of
from cpu_tbe.graph.ir.leaves import Read
from cpu_tbe.graph.ir.values import DType, Value
from cpu_tbe.system.arrays import Array

_MOST_SPECIAL_ROWS = 4  # that a model keeps for padding and the like, by adding to its ids
_GUARDS = ("where", "max", "min", "relu", "mod", "fmod", "mul")


class Range(NamedTuple):
    """The value x, from 0 to `rows` - 1, reads row `first_row` + `step` * x."""

    tensor: str
    first_row: int
    step: int
    rows: int
    is_guarded: bool  # by a mask, a clip or a remainder, so that other values may be valid too
    is_field: bool  # other values read other parts of the table


# By input, and by position among the values of a sample, or of one step where its length varies.
Ranges: TypeAlias = dict[tuple[str, int], list[Range]]


class _Line(NamedTuple):
    """`step` * x + `start`, where x is the value at one place of the inputs."""

    place: tuple[str, int]
    step: int = 1
    start: int = 0
    is_guarded: bool = False


def _of_input(value: Value) -> Array:
    shape, name = [size if isinstance(size, int) else 1 for size in value.shape], str(cast(Read, value.op).feature)
    return sets_of([[_Line((name, position))] for position in range(math.prod(shape))], shape)


def _applied(name: str, dtype: DType, *operands: Any) -> list[_Line | None]:
    x, y = operands[name == "where"], operands[-1]
    lines = [each for each in operands[name == "where" :] if is_fact(each)]
    if name.startswith("to_") and name != "to_bool":
        return [x]
    if name == "where" and len(lines) == 2 and x.place == y.place and not y.start:
        wraps = x.start > 0 and not x.is_guarded  # as Keras counts a negative id from the end
        return [y if wraps else y._replace(is_guarded=True)]
    if dtype.kind not in "iu" or len(lines) != 1:
        return [None]
    (line,), other = lines, y if is_fact(x) else x
    if name in ("add", "mul") and other is not None and not (name == "mul" and other in (0, 1)):
        times, more = (1, other) if name == "add" else (other, 0)
        return [line._replace(step=line.step * times, start=line.start * times + more)]
    if name == "sub" and isinstance(y, int):
        return [line._replace(start=line.start - y)]
    return [line._replace(is_guarded=True) if name in _GUARDS else None]


def id_ranges(lookups: Mapping[Value, str], table_rows: Mapping[str, int]) -> Ranges:
    """`lookups` has each one's tensor. A field's rows end where the next one's begin."""
    found, by_table = follow([x.args[0] for x in lookups], _of_input, _applied), defaultdict[str, set[_Line]](set)
    for lookup, table in lookups.items():
        by_table[table].update(x for x in members(found[lookup.args[0]]) if is_fact(x) and x.step > 0 <= x.start)
    ranges: Ranges = defaultdict(list)
    for table, lines in by_table.items():
        starts = sorted({line.start for line in lines if line.step == 1})
        lowest = {line.place: line.start for line in sorted(lines, key=lambda line: -line.start)}
        differ_in_a_list = len({(name, start) for (name, _), start in lowest.items()}) > len({n for n, _ in lowest})
        are_fields = len(set(lowest.values())) > 1 and (differ_in_a_list or max(lowest.values()) > _MOST_SPECIAL_ROWS)
        for place, step, start, is_guarded in sorted(lines):
            is_field, end = are_fields and step == 1, table_rows[table]
            if is_field:
                end = min([*starts, end][bisect.bisect_right(starts, start)], end)
            if (rows := -((start - end) // step)) > 0:
                ranges[place].append(Range(table, start, step, rows, is_guarded, is_field))
    return ranges
