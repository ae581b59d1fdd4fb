"""What a row format must say about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from cpu_tbe.codegen.jit import readonly, writable
from cpu_tbe.codegen.vectors import I16, I32, Emitter, Value
from cpu_tbe.system.arrays import Array, Bytes, Floats

MAX_DIM = 8192
HEADER_BYTES = 4  # of a scaled row: fp16 scale, then fp16 bias
DEFAULT_METHOD = "minmax"

# Fills packed [rows, bytes] from floats [rows, dim]. Returns the first row that it cannot hold, or -1.
Encoder: TypeAlias = Callable[[Floats, Bytes], int]
ENCODER_TYPES = (readonly("float32", 2), writable("uint8", 2))


class Header(NamedTuple):
    """In a kernel. Each format has the scale, and the pair, in fewer steps than one could be made from the other."""

    scale: Value  # float32
    pair: Value  # a vector of the scale and the bias


def _read_halves(packed: Bytes) -> tuple[Floats, Floats]:
    header = packed[:, :HEADER_BYTES].view("<f2").astype(np.float32)
    return header[:, :1], header[:, 1:]


def _emit_halves(e: Emitter, row: Value) -> Header:
    header = e.from_half(e.load(row, I16, 2))
    return Header(e.ir.extract_element(header, I32(0)), header)


@dataclass(frozen=True)
class Format:
    """One row layout. A row is an optional header, then units: a unit is one value, or one byte of small codes.

    A format with a `block` has no bytes of header. Each block of its row hides a header of its own in its codes.
    """

    name: str
    bits: int = field(repr=False)
    # With a header, a value is scale * code + bias.
    scaled: bool = field(repr=False)
    # What `encoders` accept, to complete "the format holds ...".
    holds: str = field(repr=False)
    encoders: Mapping[str, Encoder] = field(repr=False, compare=False)
    # Units [rows, bytes] -> their codes or values, [rows, at least dim].
    unpack: Callable[[Bytes], Array] = field(repr=False, compare=False)
    # (emitter, address, lanes) -> `per_unit` float32 vectors from that many units; vector k has each one's k-th code.
    emit_load: Callable[[Emitter, Value, int], list[Value]] = field(repr=False, compare=False)
    # The exponent field, in a value or a header entry, that is all ones for NaN and infinity; 0 if there are none.
    exponent_mask: int = field(repr=False)
    # Values in a block. 0: the row is one block, of any dim.
    block: int = field(default=0, repr=False)
    # Rows -> their scales and their biases, each [rows, blocks].
    read_headers: Callable[[Bytes], tuple[Floats, Floats]] = field(default=_read_halves, repr=False, compare=False)
    # (emitter, the address of a block) -> its scale and bias.
    emit_header: Callable[[Emitter, Value], Header] = field(default=_emit_halves, repr=False, compare=False)

    @property
    def header_bytes(self) -> int:
        return HEADER_BYTES if self.scaled and not self.block else 0

    @property
    def per_unit(self) -> int:
        return max(1, 8 // self.bits)

    @property
    def unit_bytes(self) -> int:
        return max(1, self.bits // 8)

    @property
    def column_step(self) -> int:
        """A row can be cut at the multiples of this."""
        return self.block or self.per_unit

    def suits(self, dim: int) -> bool:
        return not self.block or dim % self.block == 0

    def units(self, dim: int) -> int:
        return -(-dim // self.per_unit)

    def row_bytes(self, dim: int) -> int:
        return self.header_bytes + self.units(dim) * self.unit_bytes

    def decode(self, packed: Bytes, dim: int) -> Floats:
        """float32 [rows, dim] from contiguous rows."""
        values = self.unpack(packed[:, self.header_bytes :])[:, :dim].astype(np.float32, order="C")
        if self.scaled:
            scales, biases = self.read_headers(packed)
            blocks = values.reshape(*scales.shape, self.block or dim)
            blocks *= scales[:, :, None]
            blocks += biases[:, :, None]
        return values

    def first_non_finite(self, packed: Bytes) -> int:
        """The first of these contiguous rows that holds NaN or infinity, or -1."""
        if not self.exponent_mask:
            return -1
        numbers = packed[:, :HEADER_BYTES].view("<u2") if self.scaled else packed.view(f"<u{self.unit_bytes}")
        bad = numbers & self.exponent_mask == self.exponent_mask
        return int(bad.any(axis=1).argmax()) if bad.any() else -1
