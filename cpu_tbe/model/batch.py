"""A batch: what encoding produces, and what `Model.run` takes."""

from dataclasses import dataclass, field, replace

import numpy as np

from cpu_tbe.errors import InvalidInput
from cpu_tbe.system.arrays import Floats, Ints


@dataclass(frozen=True)
class Fault:
    """Why one row cannot be scored."""

    row: int
    column: str
    problem: str  # names the value
    kind: type[InvalidInput]
    shared: bool = False  # the value is in the context, so it spoils every row

    def error(self) -> InvalidInput:
        where = f"context column {self.column!r}" if self.shared else f"column {self.column!r}, row {self.row}"
        return self.kind(f"{where}: {self.problem}")


@dataclass(slots=True)
class Batch:
    """Row numbers and transformed dense values for `size` samples. Arrays are contiguous and aligned.

    Features and dense columns go by their positions in the model, in ascending order.
    """

    size: int
    features: tuple[int, ...]
    shared: tuple[int, ...]  # what all samples share: features, which then have one bag, and dense column n as ~n
    ids: Ints  # feature-major; a feature of numbers has each float32's bits here
    offsets: Ints  # known to rise from 0 to the number of ids
    weights: Floats  # empty, or one for each id
    dense: Floats  # [size, dense columns]
    dense_columns: tuple[int, ...] = ()
    faults: list[Fault] = field(default_factory=list)  # by row; such a row's result is meaningless
    unknown_values: int = 0  # how many took a vocabulary's rule for unknown ones

    @property
    def bags(self) -> Ints:
        """How many each feature has."""
        return np.array([1 if feature in self.shared else self.size for feature in self.features], np.int64)

    def offsets_of(self, feature: int) -> Ints:
        at = self.features.index(feature)
        first = at * self.size + sum(other in self.shared for other in self.features[:at]) * (1 - self.size)
        return self.offsets[first : first + (1 if feature in self.shared else self.size) + 1]

    def take(self, rows: Ints | None = None, features: tuple[int, ...] | None = None) -> "Batch":
        """Only these rows, and only these of its features."""
        rows, features = np.arange(self.size) if rows is None else rows, self.features if features is None else features
        counts = self.bags
        firsts = dict(zip(self.features, (counts.cumsum() - counts).tolist(), strict=True))
        bags = np.concatenate([firsts[f] + (np.zeros(1, np.int64) if f in self.shared else rows) for f in features])
        lengths = self.offsets[bags + 1] - self.offsets[bags]
        offsets = np.concatenate([[0], lengths.cumsum()])
        picks = np.repeat(self.offsets[bags] - offsets[:-1], lengths) + np.arange(offsets[-1])
        return replace(
            self,
            size=len(rows),
            features=features,
            shared=tuple(number for number in self.shared if number < 0 or number in features),
            ids=self.ids[picks],
            offsets=offsets,
            weights=self.weights[picks] if len(self.weights) else self.weights,
            dense=self.dense[rows],
            faults=[],
        )
