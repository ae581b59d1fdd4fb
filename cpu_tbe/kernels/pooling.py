"""Pooling kernels, one for each (format, dim, output type, variant).

A kernel is given the addresses of its rows, not ids: the driver has checked them, applied pruning and
pointed padding at a row of zeros. Column j of a bag is always computed as

    (sum of weight * scale * code[j], in id order  +  sum of weight * bias, in id order) * factor

so neither the variant, the tiling nor the other columns can change its bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

from cpu_tbe.codegen.target import Target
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
from cpu_tbe.system.arrays import CACHE_LINE

OUTPUT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
_SPARE_REGISTERS = 4  # for the scale, the bias sum and the values in flight
_FEW_SUMS = 3

Block: TypeAlias = tuple[int, int]  # a vector's worth of units: the first one within its tile, and how many


class Variant(IntEnum):
    CACHED = 0  # any bags; prefetches each row once
    STREAMING = 1  # any bags; prefetches each row twice, because a CPU that is short of buffers drops prefetches
    WEIGHTED = 2  # STREAMING with a weight for each id
    ONE_ID = 3  # every bag holds exactly one id, so there is no inner loop


@dataclass(frozen=True)
class _Tile:
    """Columns whose sums stay in registers during one pass over a bag."""

    blocks: list[Block]
    columns: int


def _tiles(format: Format, dim: int, target: Target) -> tuple[int, _Tile, _Tile]:
    """A row too wide for the registers is a loop over equal tiles, then a last one: (repeats, tile, last)."""
    blocks = cover(format.units(dim), target.lanes)
    most = (target.registers - _SPARE_REGISTERS) // format.per_unit
    per_tile = math.ceil(len(blocks) / math.ceil(len(blocks) / most))
    repeats = (len(blocks) - 1) // per_tile
    done = repeats * per_tile * target.lanes
    rest = [(unit - done, lanes) for unit, lanes in blocks[repeats * per_tile :]]
    repeated = _Tile(blocks[:per_tile], per_tile * target.lanes * format.per_unit)
    return repeats, repeated, _Tile(rest, dim - done * format.per_unit)


@dataclass(frozen=True)
class _Bag:
    """What a pass over one bag needs. The three lists are indexed by position."""

    rows: Value
    rows_to_prefetch: list[Value]
    weights: Value
    start: Value
    stop: Value | None  # None: one id
    mean: Value  # 0 or 1
    one: Value  # 1.0, where LLVM cannot see it
    out: Value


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
        next_ids: Value,
        id_bytes: Value,
    ) -> None:
        """Pool `bags` bags. `rows` (int64 addresses) and `weights` (float32) are indexed by `offsets` (int64).

        `rows` must be readable `ahead` entries past the last bag: prefetching runs on across bag ends.
        `mean` is 0 or 1. `next_ids` is only prefetched from, so that the driver finds its next chunk in cache.
        """
        b = e.ir
        repeats, repeated, last = _tiles(self.format, self.dim, e.target)
        units_per_tile = self.format.units(repeated.columns)
        twice = self.variant in (Variant.STREAMING, Variant.WEIGHTED)
        later = [e.offset(rows, distance, 8) for distance in ([ahead, b.lshr(ahead, I64(1))] if twice else [ahead])]
        first, one = e.load(offsets, I64), b.sitofp(b.or_(mean, I64(1)), F32)
        with e.loop(0, bags) as number:
            if self.variant is Variant.ONE_ID:
                start, stop = e.offset(first, number), None
            else:
                start, stop = (e.load(e.offset(offsets, e.offset(number, side), 8), I64) for side in (0, 1))
                e.prefetch_span(e.offset(next_ids, start, id_bytes), 2 * CACHE_LINE, CACHE_LINE)
            bag = _Bag(rows, later, weights, start, stop, mean, one, e.offset(out, number, out_stride))
            if repeats:
                with e.loop(0, repeats * units_per_tile, units_per_tile) as first_unit:
                    self._pool_tile(e, bag, repeated, first_unit)
            self._pool_tile(e, bag, last, I64(repeats * units_per_tile))

    def _pool_tile(self, e: Emitter, bag: _Bag, tile: _Tile, first_unit: Value) -> None:
        format, item = self.format, OUTPUT_BYTES[self.output]
        sums = _Sums(e, format, tile, first_unit)
        if bag.stop is None:
            self._add_row(e, bag, sums, bag.start)
            sums.add_biases()
        else:
            with e.loop(bag.start, bag.stop) as position:
                self._add_row(e, bag, sums, position)
            sums.add_biases()
            with e.ir.if_then(e.ir.icmp_signed("!=", bag.mean, I64(0))):
                sums.multiply(_mean_factor(e, e.ir.sub(bag.stop, bag.start)))
        out = e.offset(bag.out, first_unit, format.per_unit * item)
        for block in tile.blocks:
            values, column = _narrow(e, sums.pooled(block), self.output), block[0] * format.per_unit
            if column + lanes_of(values) > tile.columns:  # the last byte of an odd row has unused codes
                values = e.take(values, range(tile.columns - column))
            e.store(e.offset(out, column, item), values)

    def _add_row(self, e: Emitter, bag: _Bag, sums: "_Sums", position: Value) -> None:
        format = self.format
        # Each pass fetches only its own slice of a later row, which keeps requests to memory evenly spread.
        size = format.row_bytes(sums.tile.columns)
        alignment = math.gcd(format.row_bytes(self.dim), size, 0 if sums.tile.columns == self.dim else 8)
        for rows in bag.rows_to_prefetch:
            later = e.load(e.offset(rows, position, 8), I64)
            e.prefetch_span(e.offset(later, sums.first_unit, format.unit_bytes), size, alignment)
        if self.variant is Variant.WEIGHTED:
            weight = e.load(e.offset(bag.weights, position, 4), F32)
        else:
            # On Zen, adds share their ports with conversions, so a multiply-add by 1 runs twice as fast.
            # But it takes longer to finish, which is all that counts where there are few sums.
            by_one = e.target.has_fma and not format.scaled and len(sums.tile.blocks) > _FEW_SUMS
            weight = bag.one if by_one else None
        sums.add(e.load(e.offset(bag.rows, position, 8), I64), weight)


class _Sums:
    """The running sums of one tile. Small codes are summed in planes, and interleaved once at the bag's end."""

    def __init__(self, e: Emitter, format: Format, tile: _Tile, first_unit: Value) -> None:
        self._e, self._format, self.tile, self.first_unit = e, format, tile, first_unit
        self._planes = {block: [e.variable(zeros(block[1])) for _ in range(format.per_unit)] for block in tile.blocks}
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
        units = e.offset(e.offset(row, format.header_bytes), self.first_unit, format.unit_bytes)
        for (unit, lanes), slots in self._planes.items():
            loaded = format.emit_load(e, e.offset(units, unit, format.unit_bytes), lanes)
            for values, slot in zip(loaded, slots, strict=True):
                if scale is None:
                    b.store(b.fadd(values, b.load(slot)), slot)
                else:
                    b.store(e.multiply_add(values, e.splat(scale, lanes), b.load(slot)), slot)

    def add_biases(self) -> None:
        if self._format.scaled:
            self._combine(self._e.ir.fadd, self._e.ir.extract_element(self._e.ir.load(self._headers), I32(1)))

    def multiply(self, factor: Value) -> None:
        self._combine(self._e.ir.fmul, factor)

    def _combine(self, operation: Callable[[Value, Value], Value], scalar: Value) -> None:
        for (_, lanes), slots in self._planes.items():
            for slot in slots:
                self._e.ir.store(operation(self._e.ir.load(slot), self._e.splat(scalar, lanes)), slot)

    def pooled(self, block: Block) -> Value:
        """The columns of a block, in order."""
        return self._e.interleave([self._e.ir.load(slot) for slot in self._planes[block]])


def _mean_factor(e: Emitter, length: Value) -> Value:
    return e.ir.fdiv(F32(1), e.ir.sitofp(e.call("llvm.smax.i64", I64, [length, I64(1)]), F32))


def _narrow(e: Emitter, values: Value, output: str) -> Value:
    if output == "fp32":
        return values
    if output == "fp16":
        return e.to_half(values)
    bits = e.ir.bitcast(values, shaped_like(values, I32))  # ties go away from zero, as in FBGEMM's bf16 output
    rounded = e.ir.lshr(e.ir.add(bits, constant_like(bits, 0x8000)), constant_like(bits, 16))
    return e.ir.trunc(rounded, shaped_like(values, I16))
