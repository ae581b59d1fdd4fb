"""Turning callers' arrays into ones that native code may read: right type, contiguous, aligned."""

import ctypes
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cpu_tbe.errors import BadId, InvalidInput, shown

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]

CACHE_LINE = 64
INT32, INT64, FLOAT32, UINT8 = (np.dtype(name) for name in ("int32", "int64", "float32", "uint8"))
_CONTIGUOUS_AND_ALIGNED = 0x101  # NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
MAX_INT64 = 2**63 - 1
_LISTED_AT_ONCE = 16_384, 256  # numbers, or rows: NumPy holds the GIL while it reads a list


def is_plain(value: Any, dtype: np.dtype[Any], ndim: int) -> bool:
    """Whether native code can read it as it is."""
    return (
        type(value) is np.ndarray
        and value.dtype is dtype
        and value.ndim == ndim
        and value.flags.num & _CONTIGUOUS_AND_ALIGNED == _CONTIGUOUS_AND_ALIGNED
    )


def as_array(value: object, what: str, ndim: int | None) -> Array:
    """`value` as an array with `ndim` axes, or any number, without a copy where it already is one."""
    if type(value) is np.ndarray and value.ndim == ndim:
        return value
    if hasattr(value, "detach"):  # a PyTorch tensor; NumPy refuses gradients and has no bfloat16
        tensor = value.detach()
        value = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
    if np.ma.is_masked(value):
        raise InvalidInput(f"{what} has masked entries; fill them first")
    try:
        if type(value) is list and len(value) > (step := _LISTED_AT_ONCE[ndim != 1]):
            array = np.concatenate([np.asarray(value[at : at + step]) for at in range(0, len(value), step)])
        else:
            array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInput(f"{what} is not a rectangular array of numbers: {error}") from None
    if ndim is not None and array.ndim != ndim:
        raise InvalidInput(f"{what} must have {ndim} {'axis' if ndim == 1 else 'axes'}, not shape {array.shape}")
    return array


def as_integers(value: object, what: str, ndim: int = 1, too_large: type[InvalidInput] = BadId) -> Array:
    """A contiguous int32 or int64 array. Nothing is wrapped, rounded or truncated on the way."""
    if (
        type(value) is np.ndarray
        and (value.dtype is INT64 or value.dtype is INT32)
        and value.ndim == ndim
        and value.flags.num & _CONTIGUOUS_AND_ALIGNED == _CONTIGUOUS_AND_ALIGNED
    ):
        return value
    array = as_array(value, what, ndim)
    if array.size and not np.can_cast(array.dtype, INT64):
        # NumPy reads a list that holds a huge integer as uint64, float64 or objects.
        exact = array if array.dtype.kind == "u" else np.asarray(value, dtype=object)
        if array.dtype.kind != "u" and not all(isinstance(item, int | np.integer) for item in exact.flat):
            raise InvalidInput(f"{what} must be integers, not {array.dtype}")
        for extreme in (int(exact.max()), int(exact.min())):
            if not -MAX_INT64 - 1 <= extreme <= MAX_INT64:
                raise too_large(f"{what}: {shown(extreme)} does not fit a signed 64-bit integer")
        array = exact
    elif array.size and array.dtype.kind == "b":
        raise InvalidInput(f"{what} must be integers, not bool")
    return np.require(array, INT32 if array.dtype == INT32 else INT64, ["C", "A", "E"])


def as_floats(value: object, what: str, ndim: int | None) -> Floats:
    """A contiguous float32 array. What overflows becomes infinite, for the caller's finiteness check to name."""
    array = as_array(value, what, ndim)
    if array.dtype is FLOAT32 and array.flags.num & _CONTIGUOUS_AND_ALIGNED == _CONTIGUOUS_AND_ALIGNED:
        return array
    if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":
        raise InvalidInput(f"{what} must be numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        return np.require(array, FLOAT32, ["C", "A", "E"])


def from_bfloat16(bits: Array) -> Floats:
    """NumPy has no such type, so its values come as uint16."""
    return (bits.astype(np.uint32) << 16).view(FLOAT32)


def as_count(value: object, what: str, low: int, high: int) -> int:
    """A whole number from `low` to `high`, inclusive."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        raise InvalidInput(f"{what} must be a whole number from {low:,} to {high:,}, not {shown(value)}")
    return int(value)


def address_of(array: Array) -> int:
    """Where the array's first element is. The caller keeps the array alive while the address is in use."""
    if array.size and array.flags.carray:  # three times as fast
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data
