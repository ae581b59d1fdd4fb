"""A batch: what encoding produces, and what `Model.run` takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from cpu_tbe.errors import InvalidInput
from cpu_tbe.kernels.hash_map import SPAN_BITS
from cpu_tbe.system.arrays import Bytes, Floats, Ints

NOT_A_KEY, INTEGER_KEY, TEXT_KEY = range(3)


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


class BatchKeys(NamedTuple):
    """Which of a batch's ids are keys. A text key's id is its span in `text`."""

    kinds: Ints  # one for each id
    text: Bytes

    @classmethod
    def joined(cls, parts: Sequence["BatchKeys"], ids: Ints) -> "BatchKeys":
        """For batches laid end to end. The spans among their `ids` are moved to match."""
        kinds = np.concatenate([part.kinds for part in parts])
        starts = np.cumsum([0, *(len(p.text) for p in parts[:-1])])
        ids += np.repeat(starts << SPAN_BITS, [len(part.kinds) for part in parts]) * (kinds == TEXT_KEY)
        return cls(kinds, np.concatenate([part.text for part in parts]))


@dataclass(slots=True)
class Batch:
    """Row numbers and transformed dense values for `size` samples. Arrays are contiguous and aligned.

    Features and dense columns go by their positions in the model, in ascending order. A feature of a keyed table has
    keys in place of row numbers, as only `Model.run` may look them up. Without `keys`, each of its ids is an int64 key.
    """

    size: int
    features: tuple[int, ...]
    shared: tuple[int, ...]  # what all samples share: features, which then have one bag, and dense column n as ~n
    ids: Ints  # feature-major; a feature of numbers has each float32's bits here, and one of doubles each float64's
    offsets: Ints  # known to rise from 0 to the number of ids
    weights: Floats  # empty, or one for each id
    dense: Floats  # [size, dense columns]
    dense_columns: tuple[int, ...] = ()
    faults: list[Fault] = field(default_factory=list)  # by row; such a row's result is meaningless
    unknown_values: int = 0  # how many took a vocabulary's rule for unknown ones
    keys: BatchKeys | None = None

    @property
    def bags(self) -> Ints:
        """How many each feature has."""
        return np.array([1 if feature in self.shared else self.size for feature in self.features], np.int64)

    def offsets_of(self, feature: int) -> Ints:
        at = self.features.index(feature)
        first = at * self.size + sum(other in self.shared for other in self.features[:at]) * (1 - self.size)
        return self.offsets[first : first + (1 if feature in self.shared else self.size) + 1]

    def take(
        self, rows: Ints | None = None, features: tuple[int, ...] | None = None, shared: tuple[int, ...] = ()
    ) -> "Batch":
        """Only these rows, and only these of its features. What they all repeat can become `shared` too."""
        rows, features = np.arange(self.size) if rows is None else rows, self.features if features is None else features
        counts = self.bags
        firsts = dict(zip(self.features, (counts.cumsum() - counts).tolist(), strict=True))
        bags = np.concatenate(
            [
                firsts[f] + (np.zeros(1, np.int64) if f in self.shared else rows[:1] if f in shared else rows)
                for f in features
            ]
        )
        lengths = self.offsets[bags + 1] - self.offsets[bags]
        offsets = np.concatenate([[0], lengths.cumsum()])
        picks = np.repeat(self.offsets[bags] - offsets[:-1], lengths) + np.arange(offsets[-1])
        return replace(
            self,
            size=len(rows),
            features=features,
            shared=tuple(number for number in sorted({*self.shared, *shared}) if number < 0 or number in features),
            ids=self.ids[picks],
            offsets=offsets,
            weights=self.weights[picks] if len(self.weights) else self.weights,
            dense=self.dense[rows],
            faults=[],
            keys=self.keys and BatchKeys(self.keys.kinds[picks], self.keys.text),
        )


def by_row(*faults: Iterable[Fault]) -> list[Fault]:
    """One for each row, in order. An earlier list goes first."""
    first = {fault.row: fault for each in reversed(faults) for fault in each}
    return [first[row] for row in sorted(first)]
