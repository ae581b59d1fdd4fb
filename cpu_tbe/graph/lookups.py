"""What comes before the tables: exact arithmetic on ids, and the one lookup that fetches every row a program reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpu_tbe.codegen.jit import native, readonly, warm
from cpu_tbe.errors import BadId, InvalidInput
from cpu_tbe.graph.definition import Input
from cpu_tbe.graph.id_arithmetic import NO_ID, instructions_for, interpret
from cpu_tbe.graph.kernels.base import FLOAT
from cpu_tbe.graph.steps import Column, Elements, Flags, FromBits, Map, Rows, Step
from cpu_tbe.kernels.driver import BAGS, BAGS_PER_SEGMENT, FEATURE, OUT_AT, OUT_STRIDE
from cpu_tbe.kernels.resolve import PADDING
from cpu_tbe.system.arrays import Array, Floats, Ints

# One value for each sample, or for all. It is in a register, a DENSE column, or at POSITION in a feature's bags of
# LENGTH values. A feature's first bag is FIRST + FIRST_PER_ROW * rows. With NO_ROW, -1 reads no row.
SHARED, REGISTER, DENSE, FIRST, FIRST_PER_ROW, POSITION, LENGTH, NO_ROW = range(8)
# A lookup has more: the TBE's feature, its table's rows, and where its result goes, in bytes.
TBE_FEATURE, LIMIT, AT, STRIDE, SOURCE_COLUMNS = range(8, 13)
# The sources are those of the lookups, then of the floats, then of the first registers.
_FLOATS_AT, _LOADS_AT, _REGISTERS, _SHARED_FLOATS, _FLOATS_PER_ROW = range(5)
_WHOLE_BAG = -1  # as POSITION
_WRONG_LENGTH = NO_ID + 1


@dataclass(frozen=True)
class Sources:
    """How a graph's names are found in a model."""

    features: Sequence[str]
    no_row: frozenset[str]  # the features whose -1 stands for a missing or unknown value
    pooled: Mapping[str, int]  # a feature -> its number in the TBE
    tables: Mapping[str, tuple[int, int]]  # a table -> the number of a TBE feature that sums it, and its rows


class Request(NamedTuple):
    """All that decides which program a batch needs. Features and dense columns go by their numbers in the model."""

    features: tuple[int, ...]
    shared: tuple[int, ...]
    dense: tuple[int, ...]
    lengths: tuple[tuple[str, int], ...]
    outputs: tuple[str, ...]


class _Given(NamedTuple):
    registers: Ints
    ids: Ints
    offsets: Ints
    dense: Array  # its bits


@native(inline=True, borrows=True)
def _value(source: Ints, given: _Given, rows: int, row: int) -> int:
    if source[REGISTER] >= 0:
        return int(given.registers[source[REGISTER], row])
    if source[DENSE] >= 0:
        return int(given.dense[row, source[DENSE]])
    ids, offsets = given.ids, given.offsets
    bag = source[FIRST] + source[FIRST_PER_ROW] * rows + row
    if offsets[bag + 1] - offsets[bag] != source[LENGTH]:
        return _WRONG_LENGTH
    value = ids[offsets[bag] + source[POSITION]]
    return int(NO_ID if value == PADDING and source[NO_ROW] else value)


@native(borrows=True)
def _load(sources: Ints, given: _Given, rows: int) -> tuple[int, int]:
    """Fill the first registers. Returns the source and the row that has a wrong length, or -1."""
    for number in range(len(sources)):
        source = sources[number]
        for row in range(1 if source[SHARED] else rows):
            given.registers[number, row] = value = _value(source, given, rows, row)
            if value == _WRONG_LENGTH:
                return number, row
    return -1, 0


@native(borrows=True)
def _fill_bags(first: int, ids: Ints, offsets: Ints, weights: Floats, to: Any, count: int) -> None:
    new_ids, ends, new_weights = to
    start, size = offsets[first], offsets[first + len(ends)] - offsets[first]
    for at in range(size):
        new_ids[count + at] = ids[start + at]
    for at in range(size if len(weights) else 0):
        new_weights[count + at] = weights[start + at]
    for bag in range(len(ends)):
        ends[bag] = count + offsets[first + bag + 1] - start


@native(borrows=True)
def _fill_ids(source: Ints, given: _Given, rows: int, new_ids: Ints, ends: Ints, count: int) -> int:
    for row in range(len(ends)):
        value = _value(source, given, rows, row)
        new_ids[count + row], ends[row] = PADDING if value == NO_ID else value, count + row + 1
        if not 0 <= value < source[LIMIT] and value != NO_ID:
            return row
    return -1


@native(borrows=True)
def _fill_floats(sources: Ints, given: _Given, rows: int, bits: Array) -> tuple[int, int]:
    for number in range(len(sources)):
        source = sources[number]
        for row in range(1 if source[SHARED] else rows):
            value = _value(source, given, rows, row)
            if value == _WRONG_LENGTH:
                return number, row
            bits[(source[AT] + row * source[STRIDE]) // FLOAT] = value
    return -1, 0


@native(*[readonly("int64", 2)] * 2, *[readonly("int64")] * 3, readonly("float32"), readonly("float32", 2))
def _assemble(
    sources: Ints, instructions: Ints, sizes: Ints, ids: Ints, offsets: Ints, weights: Floats, dense: Floats
) -> tuple[Ints, Ints, Ints, Floats, Floats, int, int]:
    """Segments, ids, offsets and weights for the driver; the floats; and the source and the row at fault, or -1."""
    lookups, numbers, rows = sources[: sizes[_FLOATS_AT]], sources[sizes[_FLOATS_AT] : sizes[_LOADS_AT]], len(dense)
    given = _Given(np.empty((sizes[_REGISTERS], rows), np.int64), ids, offsets, dense.view(np.int32))
    floats = np.empty(sizes[_SHARED_FLOATS] + rows * sizes[_FLOATS_PER_ROW], np.float32)
    segments, count, bags = np.empty((len(lookups), 4), np.int64), 0, 0
    for number in range(len(lookups)):
        source, segment = lookups[number], segments[number]
        first, size = source[FIRST] + source[FIRST_PER_ROW] * rows, 1 if source[SHARED] else rows
        segment[FEATURE], segment[BAGS], segment[OUT_AT], segment[OUT_STRIDE] = (
            source[TBE_FEATURE],
            size,
            source[AT],
            source[STRIDE],
        )
        count, bags = (
            count + (offsets[first + size] - offsets[first] if source[POSITION] == _WHOLE_BAG else size),
            bags + size,
        )
    new_ids, new_offsets = np.empty(count, np.int64), np.empty(bags + 1, np.int64)
    new_weights = np.ones(count if len(weights) else 0, np.float32)
    number, row = _load(sources[sizes[_LOADS_AT] :], given, rows)
    if number >= 0:
        return segments, new_ids, new_offsets, new_weights, floats, sizes[_LOADS_AT] + number, row
    interpret(instructions, given.registers)
    new_offsets[0] = bags = 0
    for number in range(len(lookups)):
        source, ends = lookups[number], new_offsets[bags + 1 : bags + 1 + segments[number, BAGS]]
        if source[POSITION] == _WHOLE_BAG:
            first = source[FIRST] + source[FIRST_PER_ROW] * rows
            _fill_bags(first, ids, offsets, weights, (new_ids, ends, new_weights), new_offsets[bags])
        else:
            row = _fill_ids(source, given, rows, new_ids, ends, new_offsets[bags])
            if row >= 0:
                return segments, new_ids[new_offsets[bags] + row :], new_offsets, new_weights, floats, number, row
        bags += len(ends)
    number, row = _fill_floats(numbers, given, rows, floats.view(np.int32))
    return segments, new_ids, new_offsets, new_weights, floats, number if number < 0 else len(lookups) + number, row


def warm_lookups() -> None:
    warm(_assemble)


def _column_name(input: Input) -> str:
    return input.feature if isinstance(input.feature, str) else input.name


class Lookups:
    """Turns a batch into the driver's call. `pooled` and `floats` are each (the shared steps, a sample's steps)."""

    def __init__(
        self,
        exact: Sequence[Step],
        pooled: tuple[Sequence[Step], Sequence[Step]],
        floats: tuple[Sequence[Step], Sequence[Step]],
        varies: Flags,
        request: Request,
        sources: Sources,
    ) -> None:
        self._varies, self._sources, self._dense = varies, sources, request.dense
        self._firsts: dict[str, tuple[int, int]] = {}
        self._bags_fixed = self._bags_per_row = 0
        for feature in request.features:
            self._firsts[sources.features[feature]] = self._bags_fixed, self._bags_per_row
            self._bags_fixed += feature in request.shared
            self._bags_per_row += feature not in request.shared
        self._columns = {
            element: (step, position)
            for step in exact
            if isinstance(step, Column)
            for position, element in enumerate(step.out.tolist())
        }
        loaded, registers = self._plan_registers(exact)
        self._instructions = instructions_for(exact, self._register_of, varies)
        self._origins: list[tuple[str, str]] = []  # the column and the table of each source
        lookups, numbers = self._plan_sources(*pooled), self._plan_sources(*floats)
        self._origins += [(self._blamed[element], "") for element in loaded]
        loads = np.array([self._direct(element) for element in loaded], np.int64).reshape(-1, SOURCE_COLUMNS)
        self._all_sources = np.concatenate([lookups, numbers, loads])
        float_sizes = [sum(step.out.size for step in steps) for steps in floats]
        self._sizes = np.array([len(lookups), len(lookups) + len(numbers), registers, *float_sizes])
        # A batch of plain bags, all of them needed, is already in the driver's form.
        whole = [
            feature
            for (feature, _), source in zip(self._origins, lookups, strict=False)
            if source[POSITION] == _WHOLE_BAG
        ]
        plain = len(whole) == len(lookups) and whole == list(self._firsts) and not request.shared
        self._segments = None
        if plain and numbers[:, DENSE].tolist() == list(range(len(request.dense))):
            self._segments = np.zeros((len(whole), 4), np.int64)
            self._segments[:, [FEATURE, OUT_AT, OUT_STRIDE]] = lookups[:, [TBE_FEATURE, AT, STRIDE]]

    def _plan_registers(self, exact: Sequence[Step]) -> tuple[list[int], int]:
        """The inputs' elements that instructions read, which take the first registers; and the number of registers."""
        maps = [step for step in exact if isinstance(step, Map)]
        read = {element for step in maps for operand in step.operands for element in operand.ravel().tolist()}
        loaded = [element for element in self._columns if element in read]
        order = np.concatenate(
            [np.array(loaded, np.int32), *(step.out for step in exact if not isinstance(step, Column))]
        )
        self._register_of = np.full(len(self._varies), -1, np.int32)
        self._register_of[order] = np.arange(len(order))
        # The first input that each element comes from, for messages.
        self._blamed = {element: _column_name(step.input) for element, (step, _) in self._columns.items()}
        for step in maps:
            for out, *operands in zip(step.out.tolist(), *(x[:, 0].tolist() for x in step.operands), strict=True):
                self._blamed[out] = next(filter(None, map(self._blamed.get, operands)), "")
        return loaded, len(order)

    def _bags(self, feature: str, shared: bool, position: int, length: int, no_row: bool = False) -> list[int]:
        if feature not in self._firsts:
            raise InvalidInput(f"feature {feature!r} is absent, and the outputs need it")
        return [shared, -1, -1, *self._firsts[feature], position, length, no_row, 0, 0, 0, 0]

    def _direct(self, element: int) -> list[int]:
        step, position = self._columns[element]
        if isinstance(step.input.feature, int):
            if step.input.feature not in self._dense:
                raise InvalidInput(f"the dense column for {step.input.name!r} is absent, and the outputs need it")
            return [not self._varies[element], -1, self._dense.index(step.input.feature), *[0] * (SOURCE_COLUMNS - 3)]
        no_row = step.input.kind == "int" and step.input.feature in self._sources.no_row
        return self._bags(step.input.feature, not self._varies[element], position, step.out.size, no_row)

    def _source(self, element: int) -> list[int]:
        if element in self._columns:
            return self._direct(element)
        return [not self._varies[element], int(self._register_of[element]), -1, *[0] * (SOURCE_COLUMNS - 3)]

    def _plan_sources(self, shared: Sequence[Step], varying: Sequence[Step]) -> Ints:
        stride, at, listed = FLOAT * sum(step.out.size for step in varying), 0, []
        for step in (*shared, *varying):
            if isinstance(step, Column):
                feature = str(step.input.feature)
                found = [(self._bags(feature, step in shared, _WHOLE_BAG, 0), feature)]
                table, (number, limit) = "", (self._sources.pooled[feature], 0)
            else:
                assert isinstance(step, Rows | FromBits)
                elements: Elements = step.reads()[0]
                found = [(self._source(element), self._blamed.get(element, "")) for element in elements.tolist()]
                table = step.table if isinstance(step, Rows) else ""
                number, limit = self._sources.tables[table] if table else (0, 0)
            for source, feature in found:
                source[TBE_FEATURE:] = number, limit, at, stride
                at += FLOAT * step.out.size // len(found)
                listed.append(source)
                self._origins.append((feature, table))
        return np.array(listed, np.int64).reshape(-1, SOURCE_COLUMNS)

    def call(
        self, rows: int, ids: Ints, offsets: Ints, weights: Floats, dense: Floats
    ) -> tuple[tuple[Ints, int, Ints, Ints, Floats], Floats]:
        """What `Plan.run` takes before its output; and the floats that the batch carried beside its ids."""
        if (
            len(dense) != rows
            or dense.shape[1] != len(self._dense)
            or len(offsets) != self._bags_fixed + self._bags_per_row * rows + 1
        ):
            raise InvalidInput(f"the batch's arrays do not fit its {rows} rows")
        if self._segments is not None:
            return (self._segments, rows, ids, offsets, weights), dense.reshape(-1)
        segments, ids, offsets, weights, floats, number, row = _assemble(
            self._all_sources, self._instructions, self._sizes, ids, offsets, weights, dense
        )
        if number < 0:
            return (segments, BAGS_PER_SEGMENT, ids, offsets, weights), floats
        (column, table), source = self._origins[number], self._all_sources[number]
        where = f"context column {column!r}" if source[SHARED] else f"column {column!r}, row {row}"
        if not table or ids[0] == _WRONG_LENGTH:
            raise InvalidInput(
                f"{where}: the model takes exactly {'one value' if source[LENGTH] == 1 else f'{source[LENGTH]} values'}"
            )
        raise BadId(f"{where}: it leads to row {ids[0]} of table {table!r}, outside [0, {source[LIMIT]})")
