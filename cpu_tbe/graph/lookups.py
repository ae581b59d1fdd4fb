"""What comes before the tables: exact arithmetic on ids, and the one lookup that fetches every row a program reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from cpu_tbe.codegen.intrinsics import address, copy_bytes, store_int32
from cpu_tbe.codegen.jit import native, readonly, warm
from cpu_tbe.errors import BadId, InvalidInput
from cpu_tbe.graph.definition import Input
from cpu_tbe.graph.id_arithmetic import NO_ID, OUT, instructions_for, interpret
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


class RequestKind(NamedTuple):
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
    weights: Floats
    dense: Array  # its bits


class _Call(NamedTuple):
    segments: Ints
    ids: Ints
    offsets: Ints
    weights: Floats
    floats: Floats


_Fault: TypeAlias = tuple[
    int, int, int
]  # the source, an instruction after those, or -1; the row; and its id, or _WRONG_LENGTH


@native(inline=True, borrows=True)
def _read(source: Ints, given: _Given, rows: int, out: Ints) -> int:
    """A value for each of `out`'s rows. Returns the first row that has a wrong length, or -1."""
    if source[REGISTER] >= 0:
        copy_bytes(address(out), address(given.registers[source[REGISTER]]), 8 * len(out))
    elif source[DENSE] >= 0:
        column = np.uint64(source[DENSE])
        for row in range(len(out)):
            out[row] = given.dense[row, column]
    else:
        ids, offsets = given.ids, given.offsets[source[FIRST] + source[FIRST_PER_ROW] * rows :]
        position, length, padding = source[POSITION], source[LENGTH], NO_ID if source[NO_ROW] else PADDING
        for row in range(len(out)):
            if offsets[row + 1] - offsets[row] != length:
                return row
            value = ids[np.uint64(offsets[row] + position)]
            out[row] = padding if value == PADDING else value
    return -1


@native(inline=True, borrows=True)
def _fill_bags(first: int, given: _Given, call: _Call, ends: Ints, count: int) -> None:
    offsets = given.offsets[first:]
    start, size = offsets[0], offsets[len(ends)] - offsets[0]
    copy_bytes(address(call.ids) + 8 * count, address(given.ids) + 8 * start, 8 * size)
    if len(given.weights):
        copy_bytes(address(call.weights) + FLOAT * count, address(given.weights) + FLOAT * start, FLOAT * size)
    for bag in range(len(ends)):
        ends[bag] = count + offsets[bag + 1] - start


@native(inline=True, borrows=True)
def _check_ids(new_ids: Ints, limit: int, ends: Ints, count: int) -> int:
    """Makes a bag of each. Returns the first row whose id is outside the table, or -1."""
    for row in range(len(ends)):
        if not 0 <= new_ids[row] < limit:
            if new_ids[row] != NO_ID:
                return row
            new_ids[row] = PADDING
        ends[row] = count + row + 1
    return -1


@native(borrows=True)
def _fill(sources: Ints, instructions: Ints, sizes: Ints, given: _Given, call: _Call, values: Ints) -> _Fault:
    rows, offsets, bags = len(given.dense), call.offsets, 0
    for number in range(sizes[_LOADS_AT], len(sources)):
        source = sources[number]
        row = _read(source, given, rows, given.registers[number - sizes[_LOADS_AT], : 1 if source[SHARED] else rows])
        if row >= 0:
            return number, row, _WRONG_LENGTH
        for row in range(0 if not source[LIMIT] else 1 if source[SHARED] else rows):
            value = given.registers[number - sizes[_LOADS_AT], row]
            if not 0 <= value < source[LIMIT] and value != NO_ID:
                return number, row, value
    at, row = interpret(instructions, given.registers)
    if at >= 0:
        return len(sources) + at, row, 0
    offsets[0] = 0
    for number in range(sizes[_FLOATS_AT]):
        source, count, ends = sources[number], offsets[bags], offsets[bags + 1 : bags + 1 + call.segments[number, BAGS]]
        bags += len(ends)
        if source[POSITION] == _WHOLE_BAG:
            _fill_bags(source[FIRST] + source[FIRST_PER_ROW] * rows, given, call, ends, count)
            continue
        ids = call.ids[count : count + len(ends)]
        row = _read(source, given, rows, ids)
        if row >= 0:
            return number, row, _WRONG_LENGTH
        row = _check_ids(ids, source[LIMIT], ends, count)
        if row >= 0:
            return number, row, ids[row]
    for number in range(sizes[_FLOATS_AT], sizes[_LOADS_AT]):
        source = sources[number]
        bits, at, step = values[: 1 if source[SHARED] else rows], address(call.floats) + source[AT], source[STRIDE]
        row = _read(source, given, rows, bits)
        if row >= 0:
            return number, row, _WRONG_LENGTH
        for row in range(len(bits)):
            store_int32(at + row * step, bits[row])
    return -1, 0, 0


@native(borrows=True)
def _lay_out(sources: Ints, offsets: Ints, rows: int, segments: Ints) -> tuple[int, int]:
    """Returns the numbers of ids and of bags."""
    count = bags = 0
    for number in range(len(segments)):
        source, segment = sources[number], segments[number]
        first, size = source[FIRST] + source[FIRST_PER_ROW] * rows, 1 if source[SHARED] else rows
        segment[FEATURE], segment[BAGS] = source[TBE_FEATURE], size
        segment[OUT_AT], segment[OUT_STRIDE] = source[AT], source[STRIDE]
        count += offsets[first + size] - offsets[first] if source[POSITION] == _WHOLE_BAG else size
        bags += size
    return count, bags


@native(*[readonly("int64", 2)] * 2, *[readonly("int64")] * 3, readonly("float32"), readonly("float32", 2))
def assemble(
    sources: Ints, instructions: Ints, sizes: Ints, ids: Ints, offsets: Ints, weights: Floats, dense: Floats
) -> tuple[Ints, Ints, Ints, Floats, Floats, _Fault]:
    """Segments, ids, offsets and weights for the driver; the floats; and what is wrong, if anything is."""
    rows, segments = len(dense), np.empty((sizes[_FLOATS_AT], 4), np.int64)
    count, bags = _lay_out(sources, offsets, rows, segments)
    registers = np.empty((sizes[_REGISTERS] + 1, rows), np.int64)  # the last is spare
    new_weights = np.ones(count if len(weights) else 0, np.float32)
    floats = np.empty(sizes[_SHARED_FLOATS] + rows * sizes[_FLOATS_PER_ROW], np.float32)
    call = _Call(segments, np.empty(count, np.int64), np.empty(bags + 1, np.int64), new_weights, floats)
    given = _Given(registers, ids, offsets, weights, dense.view(np.int32))
    fault = _fill(sources, instructions, sizes, given, call, registers[-1])
    return segments, call.ids, call.offsets, new_weights, floats, fault


def warm_lookups() -> None:
    warm(assemble)


def _limit(input: Input, position: int, as_stored: bool = False) -> int:
    """Floats are stored as their bits, which have the same order."""
    limit = input.limits[position % len(input.limits)] if input.limits else 0
    return int(np.float32(limit).view(np.int32)) if as_stored and input.kind == "float" else limit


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
        request: RequestKind,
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
        self._exact = exact  # the instructions point into the constants of these
        self._instructions = instructions_for(exact, self._register_of, varies)
        self._origins: list[tuple[str, str]] = []  # the column and the table of each source
        lookups, numbers = self._plan_sources(*pooled), self._plan_sources(*floats)
        self._origins += [(self._blamed[element], "") for element in loaded]
        loads = np.array([self._direct(element) for element in loaded], np.int64).reshape(-1, SOURCE_COLUMNS)
        self._limited = [self._columns[element] for element in loaded]
        loads[:, LIMIT] = [_limit(step.input, position, as_stored=True) for step, position in self._limited]
        self._all_sources = np.concatenate([lookups, numbers, loads])
        float_sizes = [sum(step.out.size for step in steps) for steps in floats]
        self._sizes = np.array([len(lookups), len(lookups) + len(numbers), registers, *float_sizes])
        # What `assemble` takes before a batch.
        self.arguments: tuple[Ints, Ints, Ints] = self._all_sources, self._instructions, self._sizes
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
        loaded = [element for element, (step, at) in self._columns.items() if element in read or _limit(step.input, at)]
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

    def check_shapes(self, rows: int, offsets: Ints, dense: Floats) -> None:
        if dense.shape != (rows, len(self._dense)) or len(offsets) != self._bags_fixed + self._bags_per_row * rows + 1:
            raise InvalidInput(f"the batch's arrays do not fit its {rows} rows")

    def call(
        self, rows: int, ids: Ints, offsets: Ints, weights: Floats, dense: Floats
    ) -> tuple[tuple[Ints, int, Ints, Ints, Floats], Floats]:
        """What `Plan.run` takes before its output; and the floats that the batch carried beside its ids."""
        self.check_shapes(rows, offsets, dense)
        if self._segments is not None:
            return (self._segments, rows, ids, offsets, weights), dense.reshape(-1)
        segments, ids, offsets, weights, floats, (number, row, value) = assemble(
            self._all_sources, self._instructions, self._sizes, ids, offsets, weights, dense
        )
        if number < 0:
            return (segments, BAGS_PER_SEGMENT, ids, offsets, weights), floats
        if number >= len(self._all_sources):
            element = int((self._register_of == self._instructions[number - len(self._all_sources), OUT]).argmax())
            column = self._blamed[element]
            where = f"column {column!r}, row {row}" if self._varies[element] else f"context column {column!r}"
            raise BadId(f"{where}: it leads to a position that the model does not have")
        (column, table), source = self._origins[number], self._all_sources[number]
        where = f"context column {column!r}" if source[SHARED] else f"column {column!r}, row {row}"
        if value == _WRONG_LENGTH:
            raise InvalidInput(
                f"{where}: the model takes exactly {'one value' if source[LENGTH] == 1 else f'{source[LENGTH]} values'}"
            )
        if not table:
            step, position = self._limited[number - self._sizes[_LOADS_AT]]
            raise BadId(f"{where}: the id at position {position} is outside [0, {_limit(step.input, position)})")
        raise BadId(f"{where}: it leads to row {value} of table {table!r}, outside [0, {source[LIMIT]})")
