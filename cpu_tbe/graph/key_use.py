"""Checking that a graph treats all keys alike. A key's row is an accident, and may be another key's tomorrow.

So the graph may use that row only to read the same row of keyed tables, and to tell it from the reserved rows, which
never change hands. This follows every id through the exact steps, as the set of what it can be.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from cpu_tbe.embedding.stored_keys import KeySettings
from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.network import HeadGraph
from cpu_tbe.graph.rewrites import prune
from cpu_tbe.graph.steps import Column, FromBits, Integers, Map, Rows, Step
from cpu_tbe.graph.trace import trace

_MOST_CONSTANTS = 16  # that a value can be; with more, it counts as anything
_Functions: TypeAlias = dict[str, Callable[[int, int], int]]
_COMPARISONS: _Functions = {"equal": operator.eq, "differs": operator.ne, "less": operator.lt, "at_most": operator.le}
_OF_CONSTANTS: _Functions = _COMPARISONS | {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_OF_CONSTANTS |= {"max": max, "min": min, "bit_and": operator.and_, "bit_or": operator.or_, "bit_xor": operator.xor}


class TableNeedsKeys(ConfigError):
    def __init__(self, table: str, keyed_table: str) -> None:
        super().__init__(table, keyed_table)
        self.table, self.keyed_table = table, keyed_table

    def __str__(self) -> str:
        return (
            f"table {self.keyed_table!r} is keyed, and the model reads table {self.table!r} with that id too, so both "
            "need the same rows, keys, capacity and evict"
        )


class KeyedFeature(NamedTuple):
    table: str
    first_row: int
    stand_ins: Sequence[int]  # the ids that it gives in place of a key's


class _Row(NamedTuple):
    """Any row that is not reserved, plus a constant."""

    feature: str
    table: str
    shift: int


_Value: TypeAlias = _Row | int | None  # None: anything that depends on no key's row


def linked_tables(
    dense: HeadGraph, features: Mapping[str, KeyedFeature], tables: Mapping[str, KeySettings]
) -> set[tuple[str, str]]:
    """The pairs of keyed tables that must hold each key in the same row. Raises if keys could be served wrongly."""
    traced = trace(dense.graph, dense.tensors, dense.graph.lengths, list(dense.graph.outputs))
    steps = prune(traced.tracer, np.concatenate([elements.ravel() for elements in traced.outputs.values()]))
    check = _Check(tables)
    check.follow(steps, {name: _Row(name, feature.table, -feature.first_row) for name, feature in features.items()})
    for name, feature in features.items():  # a branch that only padding takes may read rows too
        others: dict[str, _Value] = {other: _Row(other, f.table, -f.first_row) for other, f in features.items()}
        for stand_in in feature.stand_ins:
            check.follow(steps, others | {name: stand_in})
    return check.links


class _Check:
    def __init__(self, tables: Mapping[str, KeySettings]) -> None:
        self._tables, self.links = tables, set[tuple[str, str]]()

    def follow(self, steps: Sequence[Step], keys: Mapping[str, _Value]) -> None:
        values: dict[int, frozenset[_Value]] = {}
        for step in steps:
            if isinstance(step, Column):
                given = {0, 1} if step.input.kind == "bool" else {keys.get(str(step.input.feature))}
                values |= dict.fromkeys(step.out.ravel().tolist(), frozenset(given))
            elif isinstance(step, Integers):
                values |= {out: frozenset([n]) for out, n in zip(step.out.tolist(), step.values.tolist(), strict=True)}
            elif isinstance(step, Map) and step.exact:
                values |= zip(step.out.tolist(), self._results(step, values), strict=True)
            elif isinstance(step, Rows | FromBits):
                for value in {value for element in step.reads()[0].tolist() for value in values[element]}:
                    self._read(step.table if isinstance(step, Rows) else None, value)

    def _results(self, step: Map, values: Mapping[int, frozenset[_Value]]) -> Iterator[frozenset[_Value]]:
        for elements in zip(*(operand.tolist() for operand in step.operands), strict=True):
            if isinstance(step.expression, tuple):
                yield self._apply(step.expression[0], [values[terms[0]] for terms in elements])
                continue
            result = values[elements[0][0]]
            for term in elements[0][1:]:
                result = self._apply(step.reduce or "", [result, values[term]])
            yield result

    def _apply(self, name: str, operands: Sequence[frozenset[_Value]]) -> frozenset[_Value]:
        found = {result for chosen in itertools.product(*operands) for result in self._one(name, *chosen)}
        rows = {value for value in found if isinstance(value, _Row)}
        return frozenset(found if len(found) - len(rows) <= _MOST_CONSTANTS else {*rows, None})

    def _one(self, name: str, x: _Value, y: _Value = 0, z: _Value = 0) -> Collection[_Value]:
        if name == "where" and not isinstance(x, _Row):
            return [y, z] if x is None else [y if x else z]
        name = "max" if name == "relu" else name
        if isinstance(x, _Row) and isinstance(y, _Row) and name in ("equal", "differs") and x.shift == y.shift:
            self.links.add((x.table, y.table))
            return [0, 1]
        if isinstance(x, _Row) or isinstance(y, _Row):
            row, other = (x, y) if isinstance(x, _Row) else (y, x)
            assert isinstance(row, _Row)
            if isinstance(other, int) and (result := self._with_constant(name, row, other, row is x)) is not None:
                return [result]
            against = f" and {other}" if isinstance(other, int) and name in _OF_CONSTANTS else ""
            raise _refusal(row, f"its graph computes {name!r} of that id{against}")
        if x is None or y is None:
            return [0, 1] if name in _COMPARISONS else [None]
        if name == "copy":
            return [x]
        return [int(_OF_CONSTANTS[name](x, y)) if name in _OF_CONSTANTS else None]

    def _with_constant(self, name: str, row: _Row, constant: int, row_first: bool) -> _Value:
        """None unless the result is the row, shifted or not, or is the same for every row."""
        settings = self._tables[row.table]
        low = next(number for number in itertools.count() if number not in settings.reserved) + row.shift
        high = next(n for n in itertools.count(settings.capacity - 1, -1) if n not in settings.reserved) + row.shift
        if name in ("equal", "differs"):
            is_no_key = not low <= constant <= high or constant - row.shift in settings.reserved
            return int(name == "differs") if is_no_key else None
        if compare := _COMPARISONS.get(name):
            ends = {compare(end, constant) if row_first else compare(constant, end) for end in (low, high)}
            return int(ends.pop()) if len(ends) == 1 else None
        if name == "add" or (name == "sub" and row_first):
            return row._replace(shift=row.shift + (constant if name == "add" else -constant))
        if name == "mul":
            return row if constant == 1 else None if constant else 0
        keeps = {"copy": True, "abs": low >= 0, "max": low >= constant, "min": high <= constant}
        return row if keeps.get(name, name in ("mod", "fmod") and row_first and 0 <= low <= high < constant) else None

    def _read(self, table: str | None, value: _Value) -> None:
        """Without a table, the value becomes a float."""
        settings = self._tables.get(table or "")
        if isinstance(value, _Row):
            if table is None:
                raise _refusal(value, "its graph uses that id as a number")
            if settings is None:
                raise TableNeedsKeys(table, value.table)
            if value.shift:
                raise _refusal(value, f"its graph reads table {table!r} at that row plus {value.shift}")
            self.links.add((value.table, table))
        elif settings and (value is None or (0 <= value < settings.capacity and value not in settings.reserved)):
            read = "with ids that are not keys" if value is None else f"at row {value}, which is not reserved"
            raise ConfigError(f"table {table!r} cannot be keyed: the model's graph reads it {read}")


def _refusal(row: _Row, why: str) -> ConfigError:
    return ConfigError(
        f"features.{row.feature} cannot take keys: a key's id is whichever row it was given, but {why}. A row that the "
        "graph treats specially must be the feature's `padding`, `missing` or `unknown`"
    )
