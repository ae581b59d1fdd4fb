"""Python values of any library as MessagePack, which has only plain ones. Clients use this without Numba."""

from typing import Any

import msgspec
import numpy as np

from cpu_tbe.errors import shown
from cpu_tbe.inputs.cells import FLOAT_PRECISION, mark_rounded
from cpu_tbe.inputs.columns import as_column, as_list

PACKING_ERRORS = (TypeError, OverflowError, UnicodeError, RecursionError, msgspec.EncodeError)
_BFLOAT16_PRECISION = 8


def _plain(value: Any) -> Any:
    if type(value) is np.int64:  # the usual ids, in a tenth of the time
        return int(value)
    if type(value) is np.ndarray and value.dtype.kind == "i":
        return value.tolist()
    if hasattr(value, "to_list") or hasattr(value, "to_pylist"):  # one bag as a pandas, Polars or Arrow column
        return as_list("<a bag>", as_column("<a bag>", value))
    if hasattr(value, "tolist"):  # NumPy and PyTorch scalars and arrays
        if (width := 8 * getattr(value, "itemsize", 8)) not in (16, 32):
            return value.tolist()
        is_bfloat = width == 16 and "bfloat" in str(getattr(value, "dtype", ""))
        return mark_rounded(value.tolist(), _BFLOAT16_PRECISION if is_bfloat else FLOAT_PRECISION[width])
    if type(value).__name__ == "NAType":  # pandas' null, as `tolist` leaves it
        return None
    if isinstance(value, range):
        return list(value)
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"{type(value).__name__} is not a number, text or a list of them")


pack = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def why_unpackable(value: Any, error: Exception) -> str:
    found = "a deeply nested value" if isinstance(error, RecursionError) else shown(value)
    reason = "integers must fit 64 bits" if isinstance(error, OverflowError) else shown(str(error), 200)
    return f"cannot read {found}: {reason}"
