"""Which rows each value of an input can name, from the arithmetic that a trace does between it and the lookups."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from cpu_tbe.graph.steps import Column, Integers, Map, Rows, Take
from cpu_tbe.graph.tracer import Tracer

_MOST_SPECIAL_ROWS = 4  # that a model keeps for padding and the like, by adding to its ids
_GUARDS = ("where", "max", "min", "relu", "mod", "fmod", "mul")


class Range(NamedTuple):
    """The value x, from 0 to `rows` - 1, reads row `first_row` + `step` * x."""

    tensor: str  # "" for a constant list of integers
    first_row: int
    step: int
    rows: int
    is_guarded: bool  # by a mask, a clip or a remainder, so that other values may be valid too
    is_field: bool  # other values read other parts of the table


Ranges: TypeAlias = dict[str, dict[int, list[Range]]]  # by input, then by position in a sample


class _Line(NamedTuple):
    """`step` * x + `start`, where x is an element of an input; or a constant, whose element is 0."""

    element: int
    step: int
    start: int
    is_guarded: bool = False


def _combined(name: str, operands: list[_Line | None]) -> _Line | None:
    if name in ("to_bits", "from_bits"):
        return operands[0]
    x, y = operands[0], operands[-1]
    if x and y and not (x.element and y.element) and name in ("add", "sub", "mul"):
        sign, element, is_guarded = -1 if name == "sub" else 1, x.element or y.element, x.is_guarded or y.is_guarded
        if name == "mul":
            return _Line(element, x.step * y.start + y.step * x.start, x.start * y.start, is_guarded)
        return _Line(element, x.step + sign * y.step, x.start + sign * y.start, is_guarded)
    varying = [line for line in operands[name == "where" :] if line and line.element]
    return varying[0]._replace(is_guarded=True) if name in _GUARDS and len(varying) == 1 else None


def _reads(tracer: Tracer) -> dict[str | int, dict[tuple[str, int], set[_Line]]]:
    """By table, or by the length of a constant list; then by input and position."""
    lines, places = dict[int, _Line](), dict[int, tuple[str, int]]()
    found: dict[str | int, dict[tuple[str, int], set[_Line]]] = defaultdict(lambda: defaultdict(set))
    for step in tracer.steps:
        if isinstance(step, Column):
            for position, element in enumerate(step.out.tolist()):
                lines[element], places[element] = _Line(element, 1, 0), (str(step.input.feature), position)
        elif isinstance(step, Integers):
            lines |= {out: _Line(0, 0, n) for out, n in zip(step.out.tolist(), step.values.tolist(), strict=True)}
        elif isinstance(step, Rows | Take):
            table = step.table if isinstance(step, Rows) else len(step.values)
            for line in filter(None, map(lines.get, step.reads()[0].ravel().tolist())):
                if line.element and line.step > 0 and line.start >= 0:
                    found[table][places[line.element]].add(line)
        elif isinstance(step, Map) and step.exact and isinstance(step.expression, tuple):
            for out, *operands in zip(step.out.tolist(), *(x[:, 0].tolist() for x in step.operands), strict=True):
                if result := _combined(step.expression[0], [lines.get(element) for element in operands]):
                    lines[out] = result
    return found


def id_ranges(tracer: Tracer, table_rows: Mapping[str, int]) -> Ranges:
    """A field's rows end where the next one's begin."""
    ranges: Ranges = defaultdict(lambda: defaultdict(list))
    for table, by_place in _reads(tracer).items():
        if isinstance(table, str) and table not in table_rows:
            continue
        tensor = table if isinstance(table, str) else ""
        starts = sorted({line.start for lines in by_place.values() for line in lines if line.step == 1})
        lowest = {place: min(line.start for line in lines) for place, lines in by_place.items()}
        differ_in_a_list = len({(name, start) for (name, _), start in lowest.items()}) > len({n for n, _ in lowest})
        are_fields = len(set(lowest.values())) > 1 and (differ_in_a_list or max(lowest.values()) > _MOST_SPECIAL_ROWS)
        for (name, position), lines in by_place.items():
            for line in sorted(lines):
                is_field, end = are_fields and line.step == 1, table if isinstance(table, int) else table_rows[table]
                if is_field:
                    end = min([*starts, end][np.searchsorted(starts, line.start, "right")], end)
                if (rows := -((line.start - end) // line.step)) > 0:
                    ranges[name][position].append(Range(tensor, line.start, line.step, rows, line.is_guarded, is_field))
    return ranges
