"""What kernels and row stores know of a table: its shape, its format, and the map from ids to stored rows."""

from typing import TypeAlias

import numpy as np

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.key_map import KeyMap
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.errors import BadId, InvalidInput
from cpu_tbe.formats import MAX_DIM
from cpu_tbe.kernels.hash_map import ABSENT
from cpu_tbe.kernels.resolve import MAX_STORED_ROWS, NO_MAP, to_stored_rows
from cpu_tbe.system.arrays import UINT8, Bytes, Ints, address_of, as_count

IdMap: TypeAlias = Pruning | KeyMap | None
ZERO_ROW = np.zeros(4 * MAX_DIM, np.uint8)  # zeros in every format: what padding and pruned ids read


class StoredTable:
    def __init__(self, codec: RowCodec, data: Bytes | int, id_map: IdMap = None) -> None:
        """`data` is valid packed rows, which are not copied; or just their number, if they are not in memory."""
        name, self.in_memory = codec.table, not isinstance(data, int)
        self.key_map: KeyMap | None = id_map if isinstance(id_map, KeyMap) else None
        pruning = None if isinstance(id_map, KeyMap) else id_map
        self.data: Bytes = np.empty((0, codec.row_bytes), UINT8) if isinstance(data, int) else data
        if self.data.dtype != UINT8 or self.data.shape[1:] != (codec.row_bytes,) or not self.data.flags.carray:
            raise InvalidInput(f"table {name!r}: rows must be writable, contiguous uint8 [n, {codec.row_bytes}]")
        if pruning is not None and not isinstance(pruning, Pruning):
            raise InvalidInput(f"table {name!r}: pruning must be a cpu_tbe.Pruning, not {type(pruning).__name__}")
        count = data if isinstance(data, int) else len(data)
        as_count(count, f"table {name!r}: the number of rows", 0 if pruning else 1, MAX_STORED_ROWS)
        if pruning and (needed := pruning.stored_rows_needed) > count:
            raise BadId(f"table {name!r}: the pruning map names row {needed - 1}, outside [0, {count})")
        self.codec, self._stored_rows, self._pruning = codec, count, pruning
        mapped = pruning.descriptor() if pruning else (NO_MAP, 0)
        fallback = self.key_map.settings.fallback if self.key_map else None
        keys = address_of(self.key_map.descriptor) if self.key_map else 0, ABSENT if fallback is None else fallback
        columns = address_of(self.data), codec.row_bytes, count, self.rows, *mapped, address_of(ZERO_ROW), *keys
        self.descriptor: Ints = np.array(columns, np.int64)  # as `kernels.resolve` names them

    @property
    def name(self) -> str:
        return self.codec.table

    @property
    def format(self) -> str:
        return self.codec.format.name

    @property
    def method(self) -> str:
        """How float rows are quantized, in updates too."""
        return self.codec.method

    @property
    def dim(self) -> int:
        return self.codec.dim

    @property
    def rows(self) -> int:
        """Ids run from 0 to one less than this, pruned ones included."""
        return self._pruning.rows if self._pruning else self._stored_rows

    @property
    def stored_rows(self) -> int:
        return self._stored_rows

    @property
    def nbytes(self) -> int:
        """Of the stored rows."""
        return self._stored_rows * self.codec.row_bytes

    @property
    def pruning(self) -> Pruning | None:
        return self._pruning

    def stored_rows_for(self, ids: Ints) -> Ints:
        """Where each id's row is stored, or PRUNED. Padding is refused like any id out of range."""
        rows = np.empty(len(ids), np.int64)
        if (bad := to_stored_rows(self.descriptor, ids, rows)) >= 0:
            raise BadId(f"table {self.name!r}: id {ids[bad]} is outside [0, {self.rows})")
        return rows
