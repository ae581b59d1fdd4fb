"""Pooling kernels, one for each (format, dim, output type, variant).

A kernel is given the addresses of its rows, not ids: the driver has checked them, applied pruning and
pointed padding at a row of zeros. Column j of a bag is always computed as

    (sum of weight * scale * code[j], in id order  +  sum of weight * bias, in id order) * factor

so neither the variant, the tiling nor the other columns can change its bits.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from cpu_tbe.codegen.jit import compile_kernel
from cpu_tbe.codegen.vectors import (
    F32,
    I16,
    I32,
    I64,
    Emitter,
    Value,
    constant_like,
    cover,
    lanes_of,
    shaped_like,
    zeros,
)
from cpu_tbe.formats import Format
import os
KNOB = lambda n, d: int(os.environ.get(n, d))

OUTPUT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
_OUTPUT_BAGS_AHEAD = KNOB("OUTAHEAD", 4)


class Variant(IntEnum):
    GENERAL = 0
    WEIGHTED = 1
    ONE_ID = 2  # every bag holds exactly one id, and there are no weights


@dataclass(frozen=True)
class _Tile:
    """Columns whose sums stay in registers during one pass over a bag."""

    first_unit: Value | int
    blocks: list[tuple[int, int]]  # (first unit within the tile, lanes)
    columns: int  # how many of the columns from its first unit on exist


@dataclass(frozen=True)
class Pooling:
    format: Format
    dim: int
    output: str
    variant: Variant

    def emit(
        self,
        e: Emitter,
        rows: Value,
        offsets: Value,
        bags: Value,
        weights: Value,
        out: Value,
        out_stride: Value,
        ahead: Value,
        mean: Value,
    ) -> None:
        """Pool `bags` bags. `rows` (int64 addresses) and `weights` (float32) are indexed by `offsets` (int64).

        `rows` must be readable `ahead` entries past the last bag: prefetching runs on across bag ends.
        """
        later_rows = e.offset(rows, ahead, 8)
        first = e.load(offsets, I64)
        with e.loop(0, bags) as bag:
            if self.variant is Variant.ONE_ID:
                start, stop, factor = e.ir.add(first, bag), None, None
            else:
                start, stop = (e.load(e.offset(offsets, e.offset(bag, side), 8), I64) for side in (0, 1))
                factor = _mean_factor(e, e.ir.sub(stop, start), mean)
            bag_out = e.offset(out, bag, out_stride)

            def pool(tile: _Tile) -> None:
                tile_out = e.offset(bag_out, tile.first_unit, self.format.per_unit * OUTPUT_BYTES[self.output])
                if _OUTPUT_BAGS_AHEAD:
                    size = tile.columns * OUTPUT_BYTES[self.output]
                    e.prefetch_span(e.offset(tile_out, _OUTPUT_BAGS_AHEAD, out_stride), size, 4, write=True)
                sums = _Sums(e, self.format, tile)
                if stop is None:
                    self._add_row(e, sums, tile, start, rows, later_rows, weights)
                else:
                    with e.loop(start, stop) as position:
                        self._add_row(e, sums, tile, position, rows, later_rows, weights)
                self._store(e, sums, tile, factor, tile_out)

            repeats, repeated, last = self._tiles(e)
            if repeats:
                with e.loop(0, repeats * self.format.units(repeated.columns), self.format.units(repeated.columns)) as u:
                    pool(_Tile(u, repeated.blocks, repeated.columns))
            pool(last)

    def _tiles(self, e: Emitter) -> tuple[int, _Tile, _Tile]:
        """A row too wide for the registers is a loop over equal tiles, then a last one."""
        lanes, per_unit = e.target.lanes, self.format.per_unit
        blocks = cover(self.format.units(self.dim), lanes)
        most = KNOB("REGS", e.target.registers) // per_unit
        per_tile = math.ceil(len(blocks) / math.ceil(len(blocks) / most))
        repeats = (len(blocks) - 1) // per_tile
        done = repeats * per_tile * lanes
        rest = [(unit - done, width) for unit, width in blocks[repeats * per_tile :]]
        repeated = _Tile(0, blocks[:per_tile], per_tile * lanes * per_unit)
        return repeats, repeated, _Tile(done, rest, self.dim - done * per_unit)

    def _add_row(
        self, e: Emitter, sums: "_Sums", tile: _Tile, position: Value, rows: Value, later_rows: Value, weights: Value
    ) -> None:
        format = self.format
        # Each pass fetches only its own slice of the later row, which keeps requests to memory evenly spread.
        later = e.offset(e.load(e.offset(later_rows, position, 8), I64), tile.first_unit, format.unit_bytes)
        size = format.row_bytes(tile.columns)
        if KNOB("PF", 1):
            e.prefetch_span(later, size, math.gcd(size, format.row_bytes(self.dim)))
        weight = e.load(e.offset(weights, position, 4), F32) if self.variant is Variant.WEIGHTED else None
        sums.add(e.load(e.offset(rows, position, 8), I64), weight)

    def _store(self, e: Emitter, sums: "_Sums", tile: _Tile, factor: Value | None, out: Value) -> None:
        for (unit, _), planes in zip(tile.blocks, sums.totals(), strict=True):
            if factor is not None:
                planes = [e.ir.fmul(plane, e.splat(factor, lanes_of(plane))) for plane in planes]
            values = _narrow(e, e.interleave(planes), self.output)
            column = unit * self.format.per_unit
            if column + lanes_of(values) > tile.columns:  # the last byte of an odd row has unused codes
                values = e.take(values, range(tile.columns - column))
            e.store(e.offset(out, column, OUTPUT_BYTES[self.output]), values)


class _Sums:
    """The running sums of one tile. Small codes are summed in planes and interleaved once, at the bag's end."""

    def __init__(self, e: Emitter, format: Format, tile: _Tile) -> None:
        self._e, self._format, self._tile = e, format, tile
        self._blocks = [[e.variable(zeros(lanes)) for _ in range(format.per_unit)] for _, lanes in tile.blocks]
        self._headers = e.variable(zeros(2))  # lane 1 sums the biases; extracting it first would cost a shuffle

    def add(self, row: Value, weight: Value | None) -> None:
        e, b, format = self._e, self._e.ir, self._format
        scale = weight
        if format.scaled:
            header = e.from_half(e.load(row, I16, 2))
            if weight is not None:
                header = b.fmul(header, e.splat(weight, 2))
            b.store(b.fadd(b.load(self._headers), header), self._headers)
            scale = b.extract_element(header, I32(0))
        units = e.offset(e.offset(row, format.header_bytes), self._tile.first_unit, format.unit_bytes)
        for (unit, lanes), slots in zip(self._tile.blocks, self._blocks, strict=True):
            planes = format.emit_load(e, e.offset(units, unit, format.unit_bytes), lanes)
            for plane, slot in zip(planes, slots, strict=True):
                total = b.load(slot)
                b.store(b.fadd(plane, total) if scale is None else e.multiply_add(plane, e.splat(scale, lanes), total), slot)

    def totals(self) -> list[list[Value]]:
        e = self._e
        totals = [[e.ir.load(slot) for slot in slots] for slots in self._blocks]
        if not self._format.scaled:
            return totals
        headers = e.ir.load(self._headers)
        return [[e.ir.fadd(plane, e.take(headers, [1] * lanes_of(plane))) for plane in planes] for planes in totals]


def _mean_factor(e: Emitter, length: Value, mean: Value) -> Value:
    divides = e.ir.and_(e.ir.icmp_signed("!=", mean, I64(0)), e.ir.icmp_signed(">", length, I64(0)))
    return e.ir.fdiv(F32(1), e.ir.sitofp(e.ir.select(divides, length, I64(1)), F32))


def _narrow(e: Emitter, values: Value, output: str) -> Value:
    if output == "fp32":
        return values
    if output == "fp16":
        return e.to_half(values)
    bits = e.ir.bitcast(values, shaped_like(values, I32))  # ties go away from zero, as in FBGEMM's bf16 output
    rounded = e.ir.lshr(e.ir.add(bits, constant_like(bits, 0x8000)), constant_like(bits, 16))
    return e.ir.trunc(rounded, shaped_like(values, I16))


@cache
def pooling_kernel(format: Format, dim: int, output: str, variant: Variant) -> int:
    return compile_kernel(Pooling(format, dim, output, variant).emit)
