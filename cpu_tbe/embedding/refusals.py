"""Saying why the driver refused a call. It only reports that it did, which keeps its checks branch-free."""

from collections.abc import Sequence

import numpy as np

from cpu_tbe.embedding.feature import Feature
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.errors import BadId, BadOffsets, BadValue, InvalidInput
from cpu_tbe.kernels.resolve import PADDING
from cpu_tbe.system.arrays import Array, Floats

Run = tuple[Feature, StoredTable, int]  # so many bags of one feature, in input order


def check_offsets(runs: Sequence[Run], offsets: Array, ids: int) -> None:
    bags = np.cumsum([count for _, _, count in runs])
    if len(offsets) != bags[-1] + 1:
        raise BadOffsets(f"{bags[-1]} bags need {bags[-1] + 1} offsets, not {len(offsets)}")
    if offsets[0] != 0:
        raise BadOffsets(f"offsets must start at 0, not {offsets[0]}")
    if (descending := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        at = descending[0]
        feature = runs[int(np.searchsorted(bags, at, "right"))][0]
        raise BadOffsets(
            f"feature {feature.name!r}: offsets must not decrease, but {offsets[at + 1]} follows {offsets[at]} "
            f"at position {at + 1}"
        )
    if offsets[-1] != ids:
        raise BadOffsets(f"offsets must end at the number of ids, {ids}, not {offsets[-1]}")


def refusal(runs: Sequence[Run], ids: Array, offsets: Array, weights: Floats, skip_bad_ids: bool) -> InvalidInput:
    """The error for the first fault in a refused call."""
    try:
        check_offsets(runs, offsets, len(ids))
    except BadOffsets as error:
        return error
    first_bag = 0
    for feature, table, bags in runs:
        start, stop = int(offsets[first_bag]), int(offsets[first_bag + bags])
        first_bag += bags
        given = ids[start:stop].astype(np.int64)
        if not skip_bad_ids and (bad := np.flatnonzero((given < PADDING) | (given >= table.rows))).size:
            return BadId(
                f"feature {feature.name!r}, table {table.name!r}: id {given[bad[0]]} at position {start + bad[0]} "
                f"is outside [0, {table.rows}), and is not the padding id -1"
            )
        if (bad := np.flatnonzero(~np.isfinite(weights[start:stop]))).size:
            at = start + bad[0]
            return BadValue(f"feature {feature.name!r}: weight {weights[at]} at position {at} is not a finite float32")
    return InvalidInput("the ids, offsets or weights changed during the lookup")
