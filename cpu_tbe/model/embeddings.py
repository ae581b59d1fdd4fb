"""From a batch to its features' pooled embeddings."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cpu_tbe.embedding.plan import Plan
from cpu_tbe.errors import BadId
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.inputs.padding import Padding
from cpu_tbe.kernels.driver import BAGS, BAGS_PER_SEGMENT, FEATURE, OUT_AT, OUT_STRIDE
from cpu_tbe.snapshot.config import FeatureConfig
from cpu_tbe.system.arrays import Floats


class Embeddings:
    def __init__(
        self, features: Mapping[str, FeatureConfig], in_tbe: Mapping[str, int], plan: Plan, is_imported: bool
    ) -> None:
        """`in_tbe` has the number in the plan of each feature that reads a table."""
        self._names, self._plan = list(features), plan
        self._numbers = np.array([in_tbe.get(name, -1) for name in features])
        self._first_rows = np.array([config.first_row for config in features.values()])
        self._has_offsets = bool(self._first_rows.any())
        self._padding = Padding(features.values(), is_imported)

    def warm(self) -> None:
        self._padding.warm()

    def pool(self, batch: Batch) -> tuple[dict[str, Floats], int, bool]:
        """Each feature's [batch, dim]; the revision that all of it is from; and whether all of it is finite."""
        if not self._padding:
            return self._pool(batch)
        try:
            return self._pool(self._padding.removed_from(batch))
        except BadId:
            self.check_ids(batch)
            raise

    def check_ids(self, batch: Batch) -> None:
        self._pool(batch)

    def _pool(self, batch: Batch) -> tuple[dict[str, Floats], int, bool]:
        numbers = self._numbers[list(batch.features)]
        if (numbers < 0).any():  # an imported model's columns that are not ids
            with_tables = tuple(feature for feature in batch.features if self._numbers[feature] >= 0)
            return self._pool(batch.take(features=with_tables)) if with_tables else ({}, self._plan.lock.revision, True)
        dims, bags = self._plan.dims[numbers], batch.bags if batch.shared else batch.size
        if self._has_offsets:
            counts = np.diff(batch.offsets[np.concatenate([[0], batch.bags.cumsum()])])
            shift = np.repeat(self._first_rows[list(batch.features)], counts)
            batch = replace(batch, ids=np.where(batch.ids >= 0, batch.ids + shift, batch.ids))
        ends = (dims * bags).cumsum()
        segments = np.empty((len(numbers), 4), np.int64)
        segments[:, FEATURE], segments[:, BAGS], segments[:, OUT_STRIDE] = numbers, bags, 4 * dims
        segments[:, OUT_AT] = 4 * (ends - dims * bags)
        flat = self._plan.new_output(1, int(ends[-1]) if len(ends) else 0)
        revision = self._plan.run(segments, BAGS_PER_SEGMENT, batch.ids, batch.offsets, batch.weights, flat)
        named, start = {}, 0
        for feature, dim, end in zip(batch.features, dims.tolist(), ends.tolist(), strict=True):
            rows, start = flat[0, start:end].reshape(-1, dim), end
            named[self._names[feature]] = rows if len(rows) == batch.size else rows.repeat(batch.size, axis=0)
        return named, revision, bool(np.isfinite(flat).all())
