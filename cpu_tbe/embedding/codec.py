"""Making and checking the packed rows of one table."""

from collections.abc import Callable, Iterator

import numpy as np

from cpu_tbe.errors import BadValue, InvalidInput, check_name, unknown
from cpu_tbe.formats import DEFAULT_METHOD, MAX_DIM, format_named
from cpu_tbe.system.arrays import FLOAT32, UINT8, Array, Bytes, as_count, as_floats

_VALUES_PER_BLOCK = 1 << 20  # bounds the temporary arrays of a conversion


def row_blocks(rows: int, dim: int) -> Iterator[slice]:
    """Slices that cover `rows` rows, a few megabytes at a time."""
    step = max(1, _VALUES_PER_BLOCK // dim)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class RowCodec:
    """Makes and checks the rows of one table. Its errors name the table and the row."""

    def __init__(self, table: str, dim: int, format: str, method: str = DEFAULT_METHOD) -> None:
        self.table = check_name("table", table)
        self.dim = as_count(dim, f"table {table!r}: dim", 1, MAX_DIM)
        self.format = format_named(format)
        if not isinstance(method, str) or method not in self.format.encoders:
            raise unknown(f"method for {format}", method, self.format.encoders)
        if not self.format.suits(self.dim):
            raise InvalidInput(f"table {table!r} has dim {dim}, but {format} needs a multiple of {self.format.block}")
        self.method, self.encoder = method, self.format.encoders[method]
        self.row_bytes = self.format.row_bytes(self.dim)

    def warm(self) -> None:
        """Compile all that `encode` needs."""
        self.encoder(np.empty((0, self.dim), FLOAT32), np.empty((0, self.row_bytes), UINT8))

    def encode(self, values: Array, packed: Bytes, row_number: Callable[[int], int | str] = int) -> None:
        """Quantize numbers [n, dim] into `packed`. `row_number` turns a position into the row to blame."""
        if values.shape[1] != self.dim:
            raise InvalidInput(f"table {self.table!r}: rows have {values.shape[1]} values, but its dim is {self.dim}")
        for block in row_blocks(len(values), self.dim):
            floats = as_floats(values[block], f"table {self.table!r}: rows", 2)
            if (bad := self.encoder(floats, packed[block])) >= 0:
                row = values[block.start + bad]
                finite = np.isfinite(row)
                found = f"spans {row.min():g} to {row.max():g}" if finite.all() else f"holds {row[~finite][0]}"
                raise BadValue(
                    f"table {self.table!r}: row {row_number(block.start + bad)} {found}; "
                    f"{self.format.name} holds {self.format.holds}"
                )

    def copy(self, source: Array, packed: Bytes, row_number: Callable[[int], int | str] = int) -> None:
        """Copy already packed rows into `packed`, refusing any with NaN or infinity."""
        if source.dtype != UINT8 or source.shape[1] != self.row_bytes:
            raise InvalidInput(
                f"table {self.table!r}: a packed {self.format.name} row of dim {self.dim} is {self.row_bytes} uint8 "
                f"values without padding, not {source.shape[1]} of {source.dtype}"
            )
        for block in row_blocks(len(source), self.dim):
            packed[block] = source[block]
            if (bad := self.format.first_non_finite(packed[block])) >= 0:
                part = "scale or bias" if self.format.scaled else "value"
                raise BadValue(f"table {self.table!r}: row {row_number(block.start + bad)} has a non-finite {part}")
