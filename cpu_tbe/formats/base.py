"""What a row format must say about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from cpu_tbe.codegen.jit import readonly, writable
from cpu_tbe.codegen.vectors import Emitter, Value
from cpu_tbe.system.arrays import Array, Bytes, Floats

MAX_DIM = 8192
HEADER_BYTES = 4  # of a scaled row: fp16 scale, then fp16 bias
DEFAULT_METHOD = "minmax"

# Fills packed [rows, bytes] from floats [rows, dim]. Returns the first row that it cannot hold, or -1.
Encoder: TypeAlias = Callable[[Floats, Bytes], int]
ENCODER_TYPES = (readonly("float32", 2), writable("uint8", 2))


@dataclass(frozen=True)
class Format:
    """One row layout. A row is an optional header, then units: a unit is one value, or one byte of small codes."""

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

    @property
    def header_bytes(self) -> int:
        return HEADER_BYTES if self.scaled else 0

    @property
    def per_unit(self) -> int:
        return max(1, 8 // self.bits)

    @property
    def unit_bytes(self) -> int:
        return max(1, self.bits // 8)

    def units(self, dim: int) -> int:
        return -(-dim // self.per_unit)

    def row_bytes(self, dim: int) -> int:
        return self.header_bytes + self.units(dim) * self.unit_bytes

    def decode(self, packed: Bytes, dim: int) -> Floats:
        """float32 [rows, dim] from contiguous rows."""
        values = self.unpack(packed[:, self.header_bytes :])[:, :dim].astype(np.float32)
        if self.scaled:
            header = packed[:, :HEADER_BYTES].view("<f2").astype(np.float32)
            values *= header[:, :1]
            values += header[:, 1:]
        return values

    def first_non_finite(self, packed: Bytes) -> int:
        """The first of these contiguous rows that holds NaN or infinity, or -1."""
        if not self.exponent_mask:
            return -1
        numbers = packed[:, :HEADER_BYTES].view("<u2") if self.scaled else packed.view(f"<u{self.unit_bytes}")
        bad = numbers & self.exponent_mask == self.exponent_mask
        return int(bad.any(axis=1).argmax()) if bad.any() else -1
