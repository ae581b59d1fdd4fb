"""Leaving padding out of bags. It works on row numbers, so raw values and tensors of ids are treated alike."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from cpu_tbe.codegen.jit import native, readonly, warm
from cpu_tbe.model.batch import Batch
from cpu_tbe.system.arrays import Floats, Ints

_NONE = -2  # -1 can be the padding id


@native(*[readonly("int64")] * 4, readonly("float32"), hold_gil=True)
def _drop(padding: Ints, bags: Ints, ids: Ints, offsets: Ints, weights: Floats) -> tuple[Ints, Ints, Floats]:
    kept_ids, kept_weights = np.empty(len(ids), np.int64), np.empty(len(weights), np.float32)
    kept_offsets = np.zeros(len(offsets), np.int64)
    bag = count = 0
    for feature in range(len(bags)):
        for _ in range(bags[feature]):
            for at in range(offsets[bag], offsets[bag + 1]):
                kept_ids[count] = ids[at]
                if len(weights):
                    kept_weights[count] = weights[at]
                count += ids[at] != padding[feature] or padding[feature] == _NONE
            bag += 1
            kept_offsets[bag] = count
    return kept_ids[:count], kept_offsets, kept_weights[:count]


class Padding:
    """Each feature's padding id. False if no feature has one."""

    def __init__(self, ids: Iterable[int | None]) -> None:
        self._ids = np.array([_NONE if padding is None else padding for padding in ids], np.int64)
        self._is_used = bool((self._ids != _NONE).any())

    def __bool__(self) -> bool:
        return self._is_used

    def warm(self) -> None:
        if self._is_used:
            warm(_drop)

    def removed_from(self, batch: Batch) -> Batch:
        """The batch's offsets must have been checked; its ids need not."""
        ids, offsets, weights = _drop(
            self._ids[list(batch.features)], batch.bags, batch.ids, batch.offsets, batch.weights
        )
        return replace(batch, ids=ids, offsets=offsets, weights=weights)
