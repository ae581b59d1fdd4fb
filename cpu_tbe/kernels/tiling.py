"""How a pooling kernel divides a row: into passes whose sums fit the registers, and what each of them prefetches."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from cpu_tbe.codegen.target import Target
from cpu_tbe.codegen.vectors import cover, line_offsets
from cpu_tbe.formats import Format
from cpu_tbe.system.arrays import CACHE_LINE

_SPARE_REGISTERS = 4  # for the scale, the bias sum and the values in flight

Vector: TypeAlias = tuple[int, int]  # of units: the first one within its tile, and how many


@dataclass(frozen=True)
class Tile:
    """Columns whose sums stay in registers during one pass over a bag."""

    vectors: list[Vector]
    columns: int
    lines: list[int]  # what it prefetches of a later row, in bytes from the tile's own start


@dataclass(frozen=True)
class Tiling:
    """A row too wide for the registers is a loop over equal tiles, then a last one."""

    repeats: int
    repeated: Tile
    last: Tile
    step_bytes: int
    shares_lines: bool  # each cache line has several passes


def tiling_for(format: Format, dim: int, target: Target) -> Tiling:
    lanes, per_unit = target.lanes, format.per_unit
    vectors = cover(format.units(dim), lanes)
    most = (target.registers - _SPARE_REGISTERS) // per_unit
    if format.block:  # a tile has one header
        most = min(1 << most.bit_length() - 1, format.block // (per_unit * lanes))
    per_tile = math.ceil(len(vectors) / math.ceil(len(vectors) / most))
    repeats, units = (len(vectors) - 1) // per_tile, per_tile * lanes
    rest = [(unit - repeats * units, width) for unit, width in vectors[repeats * per_tile :]]
    size, step = format.row_bytes(dim), units * format.unit_bytes
    shares_lines = 2 * len(line_offsets(size, size)) <= repeats + 1 and size % step == 0 == CACHE_LINE % step
    lines, last_lines = ([0], [0]) if shares_lines else _lines(size, step, repeats)
    repeated = Tile(vectors[:per_tile], units * per_unit, lines)
    last = Tile(rest, dim - repeats * units * per_unit, last_lines)
    return Tiling(repeats, repeated, last, step, shares_lines)


def _lines(size: int, step: int, repeats: int) -> tuple[list[int], list[int]]:
    """Each pass fetches its share of a row's cache lines, and none that another does.

    Memory is kept busy only if the requests are evenly spread, and a repeated request is wasted time.
    """
    if not repeats:
        return [], line_offsets(size, size)
    lines = list(range(0, step, CACHE_LINE))
    latest = (repeats - 1) * step + lines[-1]
    return lines, [
        latest + offset - repeats * step for offset in line_offsets(size - latest, math.gcd(size, latest))[1:]
    ]
