"""The usual update, row numbers and floats in NumPy arrays, without the records that a log needs.

For a hundred rows, building those takes three times as long as the work.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.embedding.table import Table
from cpu_tbe.kernels.resolve import to_stored_rows
from cpu_tbe.kernels.scatter import scatter, scatter_jobs
from cpu_tbe.system.arrays import FLOAT32, INT64, UINT8, is_plain


class PlainUpdates:
    def __init__(self, tables: Iterable[Table], lock: SequenceLock) -> None:
        self._tables = {
            table.name: table
            for table in tables
            # Each rule that `updates.py` has for a table must keep that table out here.
            if table.in_memory and not (table.pruning or table.key_map or table.has_copy)
        }
        self._lock = lock

    def apply(self, updates: Mapping[str, object]) -> int | None:
        """The new revision; or None, with nothing written, for any other update, and for a bad one."""
        writes = []
        for name, pair in updates.items():
            if type(pair) is not tuple or len(pair) != 2 or (table := self._tables.get(name)) is None:
                return None
            (ids, values), codec = pair, table.codec
            if table.vectors:
                return None
            if not (is_plain(ids, INT64, 1) and is_plain(values, FLOAT32, 2)) or values.shape != (len(ids), codec.dim):
                return None
            rows, packed = np.empty(len(ids), INT64), np.empty((len(ids), codec.row_bytes), UINT8)
            if to_stored_rows(table.descriptor, ids, rows) >= 0 or codec.encoder(values, packed) >= 0:
                return None
            writes.append((table.data, rows, packed))
        return self._lock.write(partial(scatter, scatter_jobs(writes)))
