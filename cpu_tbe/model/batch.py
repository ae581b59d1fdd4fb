"""A batch: what the transforms produce, and what pooling and the head consume."""

from dataclasses import dataclass, field

from cpu_tbe.errors import InvalidInput
from cpu_tbe.system.arrays import Array, Floats, Ints


@dataclass(frozen=True)
class Fault:
    """Why one row cannot be scored."""

    row: int
    column: str
    problem: str  # names the value
    kind: type[InvalidInput]
    shared: bool  # the value is in the context, so it spoils every row

    def error(self) -> InvalidInput:
        where = f"context column {self.column!r}" if self.shared else f"column {self.column!r}, row {self.row}"
        return self.kind(f"{where}: {self.problem}")


@dataclass(slots=True)
class Batch:
    """Row numbers and transformed dense values for `size` samples. Arrays are contiguous and aligned."""

    size: int
    features: tuple[int, ...]  # positions among the model's features; scoring needs all, in order
    bags: Ints | None  # for each of them `size`, or 1 for a bag that all samples share; None if all have `size`
    ids: Array  # int32 or int64, feature-major
    offsets: Array
    weights: Floats  # empty, or one for each id
    dense: Floats  # [size, dense width]
    faults: list[Fault] = field(default_factory=list)  # by row; such a row's result is meaningless
    unknown_values: int = 0  # how many took a vocabulary's rule for unknown ones
