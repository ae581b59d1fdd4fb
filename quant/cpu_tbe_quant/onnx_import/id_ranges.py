"""Which rows each value of an input can name, from the arithmetic between it and the lookups."""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from cpu_tbe.graph.ir.arithmetic import Check, Refused, function_of, operands_of
from cpu_tbe.graph.ir.interpreter import Interpreter
from cpu_tbe.graph.ir.leaves import Read
from cpu_tbe.graph.ir.values import Value, in_order
from cpu_tbe.graph.ir.views import Concat, Reshape, View, under, uniform
from cpu_tbe.system.arrays import Array

_MOST_SPECIAL_ROWS = 4  # that a model keeps for padding and the like, by adding to its ids
_GUARDS = ("where", "max", "min", "relu", "mod", "fmod", "mul")
# An element that is `step` * x + `start`, where x is the value of an input that has the number `place`.
_LINE = np.dtype([("place", np.int64), ("step", np.int64), ("start", np.int64), ("is_guarded", bool)])
_UNKNOWN, _CONSTANT = 0, -1  # in place of such a number


class Range(NamedTuple):
    """The value x, from 0 to `rows` - 1, reads row `first_row` + `step` * x."""

    tensor: str
    first_row: int
    step: int
    rows: int
    is_guarded: bool  # by a mask, a clip or a remainder, so that other values may be valid too
    is_field: bool  # other values read other parts of the table


Ranges: TypeAlias = dict[str, dict[int, list[Range]]]  # by input, then by position in a sample


def _mapped(value: Value, operands: Sequence[Array]) -> Array:
    name, lines = function_of(value), np.zeros(operands[0].shape, _LINE)
    if isinstance(name, Check) or (str(name).startswith("to_") and name != "to_bool"):
        return operands[0]
    if value.dtype.kind not in "iu":
        return lines
    x, y = operands[name == "where"], operands[-1]
    x_varies, y_varies = x["place"] > 0, (y["place"] > 0) & (len(operands) > 1)
    if name in _GUARDS:
        lines = np.where(x_varies != y_varies, np.where(x_varies, x, y), lines)
        lines["is_guarded"] = True
    if name == "where" and function_of(under(truth := value.args[0])) == "less" and uniform(operands_of(truth)[1]) == 0:
        return np.where(x_varies & (x["place"] == y["place"]), y, lines)  # Keras counts a negative id from the end
    if name in ("add", "sub", "mul"):
        sign, joined = -1 if name == "sub" else 1, np.where(x_varies, x, y)
        if name == "mul":
            joined["step"], joined["start"] = x["step"] * y["start"] + y["step"] * x["start"], x["start"] * y["start"]
        else:
            joined["step"], joined["start"] = x["step"] + sign * y["step"], x["start"] + sign * y["start"]
        return np.where((x["place"] != _UNKNOWN) & (y["place"] != _UNKNOWN) & ~(x_varies & y_varies), joined, lines)
    return lines


def _is_followed(value: Value) -> bool:
    is_elementwise = function_of(value) and all(arg.shape == value.shape for arg in value.args)
    return value.reads_inputs and bool(is_elementwise or isinstance(value.op, View | Reshape | Concat))


def _lines(ids: Sequence[Value], lengths: Mapping[str, int]) -> tuple[dict[Value, Array], list[tuple[str, int]]]:
    """Also the input and the position that each place stands for."""
    interpreter, found, places = Interpreter({}, lengths=lengths), dict[Value, Array](), [("", 0)]
    for value in in_order(ids, lambda value: not _is_followed(value)):
        shape = interpreter.sizes(value, value.shape)
        found[value] = lines = np.zeros(shape, _LINE)
        if type(value.op) is Read:
            lines["place"], lines["step"] = len(places) + np.arange(lines.size).reshape(shape), 1
            places += [(str(value.op.feature), position) for position in range(lines.size)]
        elif _is_followed(value):
            args = [found[arg] for arg in value.args]
            found[value] = _mapped(value, args) if function_of(value) else interpreter.compute(value, args.copy)
        elif not value.reads_inputs and value.is_cheap and value.dtype.kind in "iu" and not value.steps:
            with contextlib.suppress(Refused):
                lines["start"], lines["place"] = interpreter.run([value])[0], _CONSTANT
    return found, places


def id_ranges(lookups: Mapping[Value, str], table_rows: Mapping[str, int], lengths: Mapping[str, int]) -> Ranges:
    """At these lengths. A field's rows end where the next one's begin."""
    read = [(table, value.args[0]) for value, table in lookups.items()]
    found, places = _lines([ids for _, ids in read], lengths)
    ranges: Ranges = defaultdict(lambda: defaultdict(list))
    for table in dict(read):
        lines = np.concatenate([found[ids].ravel() for other, ids in read if other == table])
        lines = np.unique(lines[(lines["place"] > 0) & (lines["step"] > 0) & (lines["start"] >= 0)])
        starts, lowest = np.unique(lines["start"][lines["step"] == 1]).tolist(), dict[tuple[str, int], int]()
        for place, _, start, _ in lines.tolist():
            lowest[places[place]] = min(start, lowest.get(places[place], start))
        differ_in_a_list = len({(name, start) for (name, _), start in lowest.items()}) > len({n for n, _ in lowest})
        are_fields = len(set(lowest.values())) > 1 and (differ_in_a_list or max(lowest.values()) > _MOST_SPECIAL_ROWS)
        for place, step, start, is_guarded in lines.tolist():
            is_field, end = are_fields and step == 1, table_rows[table]
            if is_field:
                end = min([*starts, end][bisect.bisect_right(starts, start)], end)
            if (rows := -((start - end) // step)) > 0:
                name, position = places[place]
                ranges[name][position].append(Range(table, start, step, rows, is_guarded, is_field))
    return ranges
