"""Checking that a graph treats all keys alike. A key's row is an accident, and may be another key's tomorrow.

So the graph may use that row only to read the same row of keyed tables, and to tell it from the reserved rows, which
never change hands. This follows every id through the graph, as the set of what it can be.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from cpu_tbe.embedding.stored_keys import KeySettings
from cpu_tbe.errors import ConfigError
from cpu_tbe.graph.ir.arithmetic import TAKE, Map, function_of
from cpu_tbe.graph.ir.elements import follow, members, sets_of
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.functions import FUNCTIONS
from cpu_tbe.graph.ir.leaves import Count, Read
from cpu_tbe.graph.ir.lookups import Lookup
from cpu_tbe.graph.ir.values import BOOL, DType, Value
from cpu_tbe.graph.ir.views import Concat, Reshape, View
from cpu_tbe.graph.tracing.trace import Trace
from cpu_tbe.system.arrays import Array

_COMPARISONS: dict[str, Callable[[int, int], bool]] = {"less": operator.lt, "at_most": operator.le}
_AS_A_NUMBER = "its graph uses that id as a number"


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
    trace: Trace, features: Mapping[str, KeyedFeature], tables: Mapping[str, KeySettings], is_stored: bool = False
) -> set[tuple[str, str]]:
    """The pairs of keyed tables that must hold each key in the same row. Raises if keys could be served wrongly.

    What onnxruntime does with an id cannot be followed, so it may read one only in a snapshot that exists already.
    """
    check, outputs = _Check(tables, is_stored), list(trace.outputs.values())
    keys: dict[str, _Value] = {name: _Row(name, each.table, -each.first_row) for name, each in features.items()}
    check.follow(outputs, keys)
    for name, feature in features.items():  # a branch that only padding takes may read rows too
        for stand_in in feature.stand_ins:
            check.follow(outputs, keys | {name: stand_in})
    return check.links


class _Check:
    def __init__(self, tables: Mapping[str, KeySettings], is_stored: bool) -> None:
        self._tables, self._is_stored, self.links = tables, is_stored, set[tuple[str, str]]()

    def follow(self, outputs: Sequence[Value], keys: Mapping[str, _Value]) -> None:
        def of_input(value: Value) -> Array:
            assert isinstance(value.op, Read)
            key = None if value.op.kind == "pooled" else keys.get(str(value.op.feature))
            return sets_of([[0, 1] if value.op.kind == "bool" else [key]], (1,) * len(value.shape))

        sets = follow(outputs, of_input, self._apply)

        def forbid(values: Sequence[Value], why: str) -> None:
            if rows := [row for value in values for row in members(sets[value]) if isinstance(row, _Row)]:
                raise _refusal(min(rows), why)

        for value in sets:
            if isinstance(value.op, Lookup):
                for id in sorted(members(sets[value.args[0]]), key=str):
                    self._read(value.op.table, id, value.args[0])
            elif function_of(value) == TAKE:
                forbid(value.args[1:], "its graph picks from a fixed list by that id")
            elif isinstance(value.op, Foreign):
                forbid(() if self._is_stored else value.args, "onnxruntime runs a part of its graph that reads that id")
            elif not isinstance(value.op, Map | View | Reshape | Concat):
                forbid(value.args, _AS_A_NUMBER)
        forbid(outputs, "an output holds that id")

    def _apply(self, name: str, dtype: DType, x: _Value, y: _Value = 0, z: _Value = 0) -> Collection[_Value]:
        """One of the operands is a row."""
        if name == "where":
            return [y, z] if x is None else [y if x else z]
        name = {"relu": "max", "to_bool": "differs"}.get(name, name)
        if isinstance(x, _Row) and isinstance(y, _Row) and name in ("equal", "differs") and x.shift == y.shift:
            self.links.add((x.table, y.table))
            return [0, 1]
        row, other = (x, y) if isinstance(x, _Row) else (y, x)
        assert isinstance(row, _Row)
        result = self._with_constant(name, row, other, row is x) if isinstance(other, int) else None
        dtype = dtype if FUNCTIONS[name].result == BOOL else FUNCTIONS[name].result or dtype
        if isinstance(result, int) or (result and _holds(dtype, self._ends(result))):
            return [result]
        against = f" and {other}" if isinstance(other, int) and not name.startswith("to_") and name != "abs" else ""
        raise _refusal(row, _AS_A_NUMBER if dtype.kind == "f" else f"its graph computes {name!r} of that id{against}")

    def _ends(self, row: _Row) -> tuple[int, int]:
        settings = self._tables[row.table]
        low = next(number for number in itertools.count() if number not in settings.reserved)
        high = next(number for number in itertools.count(settings.capacity - 1, -1) if number not in settings.reserved)
        return low + row.shift, high + row.shift

    def _with_constant(self, name: str, row: _Row, constant: int, row_first: bool) -> _Value:
        """None unless the result is the row, shifted or not, or is the same for every row."""
        low, high = self._ends(row)
        if name in ("equal", "differs"):
            is_no_key = not low <= constant <= high or constant - row.shift in self._tables[row.table].reserved
            return int(name == "differs") if is_no_key else None
        if compare := _COMPARISONS.get(name):
            ends = {compare(end, constant) if row_first else compare(constant, end) for end in (low, high)}
            return int(ends.pop()) if len(ends) == 1 else None
        if name == "add" or (name == "sub" and row_first):
            return row._replace(shift=row.shift + (constant if name == "add" else -constant))
        if name == "mul":
            return row if constant == 1 else None if constant else 0
        if name in ("mod", "fmod"):
            return row if row_first and 0 <= low <= high < constant else None
        keeps = {"abs": low >= 0, "max": low >= constant, "min": high <= constant}
        return row if keeps.get(name, name.startswith("to_")) else None

    def _read(self, table: str, id: _Value, ids: Value) -> None:
        settings = self._tables.get(table)
        if isinstance(id, _Row):
            if settings is None:
                raise TableNeedsKeys(table, id.table)
            if id.shift:
                raise _refusal(id, f"its graph reads table {table!r} at that row plus {id.shift}")
            self.links.add((id.table, table))
        elif settings and (id is None or (0 <= id < settings.capacity and id not in settings.reserved)):
            read = "with ids that are not keys" if id is None else f"at row {id}, which is not reserved"
            read = "whole, as a tied output layer does" if isinstance(ids.op, Count) else read
            raise ConfigError(f"table {table!r} cannot be keyed: the model's graph reads it {read}")


def _holds(dtype: DType, numbers: Sequence[int]) -> bool:
    """Whether it has every whole number between those."""
    if dtype.kind == "f":
        return max(map(abs, numbers)) <= 1 << (np.finfo(dtype).nmant + 1)
    return np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max


def _refusal(row: _Row, why: str) -> ConfigError:
    return ConfigError(
        f"features.{row.feature} cannot take keys: a key's id is whichever row it was given, but {why}. A row that the "
        "graph treats specially must be the feature's `padding`, `missing` or `unknown`"
    )
