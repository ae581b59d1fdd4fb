"""Saying why the driver refused a call. It only reports that it did, which keeps its checks branch-free."""

from collections.abc import Sequence

import numpy as np

from cpu_tbe.embedding.feature import Feature
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.stored_table import StoredTable
from cpu_tbe.errors import BadId, BadOffsets, BadValue, InvalidInput
from cpu_tbe.kernels.driver import BY_KEY, SKIP_BAD_IDS
from cpu_tbe.kernels.hash_map import ABSENT
from cpu_tbe.kernels.resolve import PADDING
from cpu_tbe.system.arrays import Array, Floats, Ints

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


def _check_ids(where: str, table: StoredTable, ids: Ints, start: int, flags: int) -> None:
    key_map = table.key_map if flags & BY_KEY else None
    if key_map and key_map.settings.type == "text" and len(ids):
        raise InvalidInput(f"{where}: its keys are text, which a TBE does not take; use Model.from_tbe(tbe).lookup")
    if flags & SKIP_BAD_IDS or not len(ids) or (key_map and key_map.settings.fallback is not None):
        return
    is_bad = key_map.find(Keys(ids)) == ABSENT if key_map else (ids < PADDING) | (ids >= table.rows)
    for at in np.flatnonzero(is_bad)[:1]:
        found = f"{ids[at]} at position {start + at}"
        if key_map:
            raise BadId(f"{where}: key {found} is not in the table, which has no fallback row")
        raise BadId(f"{where}: id {found} is outside [0, {table.rows}), and is not the padding id -1")


def check_call(runs: Sequence[Run], ids: Array, offsets: Array, weights: Floats, flags: int) -> None:
    """Raise the error for a call's first fault."""
    check_offsets(runs, offsets, len(ids))
    first_bag = 0
    for feature, table, bags in runs:
        start, stop = int(offsets[first_bag]), int(offsets[first_bag + bags])
        first_bag += bags
        where = f"feature {feature.name!r}, table {table.name!r}"
        _check_ids(where, table, ids[start:stop].astype(np.int64), start, flags)
        if (bad := np.flatnonzero(~np.isfinite(weights[start:stop]))).size:
            at = start + bad[0]
            raise BadValue(f"feature {feature.name!r}: weight {weights[at]} at position {at} is not a finite float32")
