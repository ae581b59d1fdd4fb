"""Packed rows cut and joined by columns. Cuts fall between bytes, and each part carries the whole row's header."""

import numpy as np

from cpu_tbe.formats import Format
from cpu_tbe.system.arrays import Array, Bytes


def _bytes_of(format: Format, columns: range) -> slice:
    return slice(format.row_bytes(columns.start), format.row_bytes(columns.stop))


def cut(format: Format, packed: Bytes, columns: range) -> Bytes:
    """These columns of wider rows, as packed rows."""
    if packed.shape[1] == format.row_bytes(len(columns)):
        return packed
    return np.hstack([packed[:, : format.header_bytes], packed[:, _bytes_of(format, columns)]])


def paste(format: Format, part: Bytes, columns: range, packed: Bytes, rows: slice | Array) -> None:
    """Undo `cut`, into some `rows` of `packed`."""
    packed[rows, : format.header_bytes] = part[:, : format.header_bytes]
    packed[rows, _bytes_of(format, columns)] = part[:, format.header_bytes :]
