"""Leaving padding out of bags. It works on row numbers, so raw values and tensors of ids are treated alike."""

from collections.abc import Iterable
from dataclasses import replace

import numba
import numpy as np

from cpu_tbe.codegen.jit import native, readonly, warm
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.snapshot.config import FeatureConfig
from cpu_tbe.system.arrays import Floats, Ints

_NONE = -2  # -1 can be the padding id
_LAYOUTS_KEPT = 256


@native(readonly("int64", 2), numba.int64, readonly("int64"), readonly("int64"), readonly("float32"), hold_gil=True)
def _drop(features: Ints, rows: int, ids: Ints, offsets: Ints, weights: Floats) -> tuple[Ints, Ints, Floats]:
    """Each of `features` is its two padding ids, and whether all rows share its bag."""
    kept_ids, kept_offsets = np.empty(len(ids), np.int64), np.empty(len(offsets), np.int64)
    kept_weights = np.empty(len(weights), np.float32)
    kept_offsets[0] = bag = count = 0
    for feature in range(len(features)):
        padding, other = features[feature, 0], features[feature, 1]
        for _ in range(1 if features[feature, 2] else rows):
            for at in range(offsets[bag], offsets[bag + 1]):
                kept_ids[count] = ids[at]
                if len(weights):
                    kept_weights[count] = weights[at]
                count += (ids[at] != padding and ids[at] != other) or ids[at] == _NONE
            bag += 1
            kept_offsets[bag] = count
    return kept_ids[:count], kept_offsets, kept_weights[:count]


def _left_out(config: FeatureConfig | None, is_imported: bool) -> tuple[int, int]:
    """An imported mean never counted -1, so it does only if the config makes that a row of zeros."""
    if config is None:
        return _NONE, _NONE
    also = is_imported and config.pooling == "mean" and -1 not in (config.missing, config.unknown)
    return _NONE if config.padding is None else config.padding, -1 if also else _NONE


class Padding:
    """The ids that each feature leaves out. False if no feature has any."""

    def __init__(self, features: Iterable[FeatureConfig | None], is_imported: bool) -> None:
        self._ids = np.array([_left_out(config, is_imported) for config in features], np.int64)
        self._is_used = bool((self._ids != _NONE).any())
        self._layouts: dict[object, Ints] = {}

    def __bool__(self) -> bool:
        return self._is_used

    def warm(self) -> None:
        if self._is_used:
            warm(_drop)

    def removed_from(self, batch: Batch) -> Batch:
        """The batch's offsets must have been checked; its ids need not."""
        if (features := self._layouts.get(key := (batch.features, batch.shared))) is None:
            features = np.array([(*self._ids[n], n in batch.shared) for n in batch.features], np.int64).reshape(-1, 3)
            if len(self._layouts) < _LAYOUTS_KEPT:
                self._layouts[key] = features
        ids, offsets, weights = _drop(features, batch.size, batch.ids, batch.offsets, batch.weights)
        return replace(batch, ids=ids, offsets=offsets, weights=weights)
